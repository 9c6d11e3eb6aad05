"""`compile=True`: torch.compile's graph breaks."""

import copy
import inspect

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pytest_graphsnap import CaptureError, capture, diff, fake_world, weightless
from pytest_graphsnap.capture.pytorch import private
from tests.support import OLDEST_TORCH, Net, both, chain, compared, floats, parse

X = floats(2, 4)
pytestmark = pytest.mark.skipif(OLDEST_TORCH, reason="`compile=` is refused")


class Block(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        self.noisy, self.proj = noisy, nn.Linear(4, 4)

    def forward(self, x):
        x = self.proj(x)
        if self.noisy:
            print(end="")
        return x.relu()


def stack(*noisy):
    def body(m, x):
        for layer in m.layers:
            x = layer(x)
        return x

    return Net(body, layers=nn.ModuleList(map(Block, noisy)))


def breaks(model, inputs=X):
    return capture(model, inputs, compile=True)._snapshot.main.measures.compile.breaks


@pytest.mark.slow
def test_a_new_break_is_told_with_its_module_line_and_reason(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (change,) = both(lambda new: stack(False, new, new), X, compile=True).changes
    assert (change.where, change.kinds, change.failed) == ("layers.1", ("cost",), True)
    assert change.source == (__file__, inspect.getsourcelines(Block.forward)[1] + 3)
    reason, line = (text for _, text in change.lines)
    assert reason.startswith("a new graph break: ") and "builtin" in reason
    assert line == 'at `print(end="")`'


@pytest.mark.slow
def test_a_break_that_goes_is_a_note_and_one_that_spreads_fails():
    found = compared(stack(True), stack(False), X, compile=True)
    assert not found and found.kinds == ("inert",)
    found = compared(stack(True, False, False), stack(True, True, True), X, compile=True)
    assert "graph breaks are met more often: 4 -> 6 graphs run" in str(found) and found


def test_the_file_has_no_place_and_either_wording_may_change():
    live = capture(stack(True, True), X, compile=True)
    (place,) = live._snapshot.main.measures.compile.breaks
    assert "test_compile" not in live.code
    reworded = live.code.replace(place.reason, "In other words")
    edited = live.code.replace("print(end", "print(sep")
    assert live.code not in (reworded, edited)
    assert not diff(parse(reworded), live).changes and not diff(parse(edited), live).changes
    assert diff(parse(reworded.replace("print(end", "print(sep")), live)


def test_breaks_before_any_operation_in_a_branch_and_in_torchs_layers_are_found():
    def first(m, x):
        print(end="")
        return x.exp() if x.sum() > 0 else x.sin()

    assert [one.code for one in breaks(Net(first))] == [
        'print(end="")',
        "return x.exp() if x.sum() > 0 else x.sin()",
    ]
    assert len(breaks(nn.LSTM(4, 4))) == 1
    assert breaks(nn.Linear(4, 4)) == ()


def test_a_part_that_is_compiled_already_needs_no_compiler():
    def never(graph, inputs):
        raise AssertionError("the model's own backend ran")

    model = chain(inner=torch.compile(Block(True), backend=never))
    assert [one.module for one in breaks(model)] == ["inner"]


@pytest.mark.slow
def test_dynamo_is_left_as_it_was():
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return graph.forward

    def state():
        frames, counters = torch._dynamo.convert_frame, torch._dynamo.utils.counters
        known = len(frames.input_codes.seen), len(torch._dynamo.utils.graph_break_reasons)
        return copy.deepcopy(counters), frames.FRAME_COUNTER, known, len(compilations)

    def entries(code):
        return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(code))

    model = Block(True)
    torch._dynamo.reset()
    first = breaks(model)
    assert entries(Block.forward.__code__) == 0
    compiled = torch.compile(model, backend=backend)
    compiled(X)
    before = state()
    for _ in range(torch._dynamo.config.recompile_limit + 1):
        assert breaks(model) == first
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(X)
    assert state() == before
    compiled(X.double().float()[:1])
    assert len(compilations) > before[-1]
    torch._dynamo.reset()


def test_the_compiled_run_is_undone():
    outside = torch.zeros(1)

    def body(m, x):
        outside.add_(1)
        m.calls += 1
        return m.norm(x.mul_(2)) + torch.rand(1)

    model, x = Net(body, norm=nn.BatchNorm1d(4), calls=0), X.clone()
    random = torch.get_rng_state()
    capture(model, x, compile=True)
    assert (model.calls, int(model.norm.num_batches_tracked), float(outside)) == (0, 0, 0)
    assert torch.equal(x, X) and torch.equal(random, torch.get_rng_state())
    assert not model.norm.running_mean.any()


@pytest.mark.slow
def test_a_training_step_is_compiled_and_undone():
    model = Block(True)
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1, 0.9), model.proj.weight.clone()

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    assert 'print(end="")' in [one.code for one in breaks(step)]
    assert torch.equal(model.proj.weight, weight) and model.proj.weight.grad is None
    assert not optimizer.state


def test_a_sharded_model():
    with fake_world(2):
        model = fully_shard(Block(True), mesh=init_device_mesh("cpu", (2,)))
        assert 'print(end="")' in [one.code for one in breaks(model)]


def test_where_it_cannot_work():
    with pytest.raises(CaptureError, match="Pass a list in its place"):
        breaks(next, iter([X]))
    with weightless():
        model = Block(False)
    with pytest.raises(CaptureError, match="small configuration with real weights"):
        breaks(model)
    with torch._dynamo.config.patch(disable=True), pytest.raises(CaptureError, match="turned off"):
        breaks(Block(False))
    unfit = Net(lambda m, x: x @ x if torch.compiler.is_compiling() else x + 1)
    with pytest.raises(CaptureError, match="compile fails on this model: "):
        breaks(unfit)


def test_a_schema_tells_which_tensors_are_written():
    a, b, aten = torch.ones(1), torch.ones(1), torch.ops.aten
    assert private.written_by(aten.add.Tensor, (a, b), {}) == []
    assert list(map(id, private.written_by(aten.add.out, (a, a), {"out": b}))) == [id(b)]
    assert list(map(id, private.written_by(aten._foreach_add_.List, ([a], [b]), {}))) == [id(a)]
