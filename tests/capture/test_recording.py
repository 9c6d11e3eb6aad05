import functools
import math
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from pytest_graphsnap import CaptureError, capture
from tests.support import Net, chain, compared, floats, parse, replay

TABLE = torch.arange(4.0)


def test_a_node_knows_its_name_module_type_and_line():
    def forward(self, x):
        return self.mlp(x).double()

    graph = capture(Net(forward, mlp=chain(up=nn.Linear(4, 6), act=nn.GELU())), floats(2, 4))
    rows = [(n.name, n.op, n.module, n.shape, n.dtype) for n in graph.nodes[1:-1]]
    assert rows == [
        ("mlp.up.linear", "F.linear", "mlp.up", (2, 6), "float32"),
        ("mlp.act.gelu", "F.gelu", "mlp.act", (2, 6), "float32"),
        ("to", "Tensor.to", "", (2, 6), "float64"),
    ]
    assert graph.nodes[2].source == (__file__, forward.__code__.co_firstlineno + 1)


def test_the_file_runs_with_runpy(tmp_path):
    model, x = chain(up=nn.Linear(4, 6), act=nn.GELU()), floats(2, 4)
    (tmp_path / "a.gsnap").write_text(capture(model, x).code)
    assert torch.equal(runpy.run_path(tmp_path / "a.gsnap")["forward"](model, x), model(x))


def test_replay_raises_where_another_branch_is_due():
    model = Net(lambda self, x: x * 2 if x.sum() > 0 else x * 3)
    forward = replay(capture(model, torch.ones(2)))
    assert forward(model, torch.full((2,), 5.0)).tolist() == [10, 10]
    with pytest.raises(RuntimeError, match="another branch"):
        forward(model, -torch.ones(2))


FOLLOWED = {
    "item": lambda x: x / x.max().item(),
    "float": lambda x: x / float(x.max()),
    "arithmetic": lambda x: x * (2 - x.max().item() / 3) ** 2,
    "tolist": lambda x: torch.tensor([v * 2 for v in x[0].tolist()]),
    "slice bound": lambda x: x[: (x > 0).sum().item() % 5 + 1].sum(0),
    "tensor bound": lambda x: x[: (x > 0).sum() % 5 + 1].exp(),
    "mask": lambda x: x[x > 0].view(-1, 1).t() * 2,
    "size": lambda x: x[x > 0].sum() / x[x > 0].shape[0],
    "size as shape": lambda x: torch.ones(x[x > 0].shape) * x[x > 0],
    "arange": lambda x: torch.arange((x > 0).sum()) + 1,
    "nonzero": lambda x: torch.cat([x.gt(0).nonzero(), x.lt(0).nonzero()[:3]]).float().mean(0),
    "unique": lambda x: x.round().unique(return_counts=True)[1].cumsum(0),
    "split": lambda x: x.flatten().split([(n := (x > 0).sum().item()), 64 - n])[0] * 2,
    "repeat": lambda x: x.repeat_interleave(x[:, 0].gt(0).long() + 1, dim=0).relu(),
    "rows": lambda x: x[x[:, 0] > 0].unflatten(1, (2, 4)).transpose(1, 2).flatten(1),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_depends_on_values_holds_for_other_values(name):
    function = FOLLOWED[name]
    graph = capture(function, floats(8, 8))
    assert not graph.gaps
    for seed in range(2, 8):
        x = floats(8, 8, seed=seed)
        assert capture(function, x).code == graph.code
        torch.testing.assert_close(replay(graph)(None, x), function(x))


@pytest.mark.parametrize("rows", [0, 1, 4, 8])
def test_a_selected_count_is_not_mistaken_for_an_equal_width(rows):
    model = Net(lambda self, x, keep: self.proj(x[keep]).view(-1, 2, 2), proj=nn.Linear(8, 4))
    graph = capture(model, (floats(8, 8), torch.arange(8) < rows))
    assert [node.shape for node in graph.nodes[2:-1]] == [(None, 8), (None, 4), (None, 2, 2)]


@pytest.mark.parametrize("count", [lambda n: range(n.item()), lambda n: range(int(n)), range])
def test_a_number_used_by_python_is_pinned(count):
    def repeat(x, n):
        for _ in count(n):
            x = x * 2
        return x

    with pytest.raises(RuntimeError, match="holds for 2"):
        replay(capture(repeat, (floats(2), torch.tensor(2))))(None, floats(2), torch.tensor(3))


def test_a_float_lost_in_python_is_a_gap_unless_only_printed():
    assert capture(lambda x: x / math.sqrt(x.var().item()), floats(4)).gaps
    assert not capture(lambda x: (print(f"{x.var().item():.2f}"), x / 3**0.5)[1], floats(4)).gaps


def test_an_operation_that_returns_its_operand_does_not_take_its_place():
    def drop(x):
        return F.dropout(x, 0.1, training=False)

    assert compared(lambda x: x + drop(x), lambda x: (y := drop(x)) + y, floats(3))


def test_work_in_another_thread_is_a_gap_that_keeps_what_fed_it():
    def threaded(scale):
        def forward(x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(torch.exp, x * scale).result() + 1

        return forward

    assert "out of sight" in capture(threaded(2), floats(3)).gaps[0].reason
    assert not compared(threaded(2), threaded(2), floats(3), floats(3, seed=2))
    assert compared(threaded(2), threaded(3), floats(3))


@pytest.mark.parametrize(
    "constant",
    [
        lambda: TABLE,
        lambda: torch.from_numpy(np.arange(4, dtype="float32")),
        lambda: torch.as_tensor(np.arange(4, dtype="float32")),
        lambda: torch.Tensor([0, 1, 2, 3]),
    ],
)
def test_a_constant_from_outside_is_written_out(constant):
    graph = capture(lambda x: x + constant(), floats(4))
    assert "torch.tensor([0.0, 1.0, 2.0, 3.0]" in graph.code and not graph.gaps


def test_callables_find_their_modules():
    model, other, x = chain(proj=nn.Linear(4, 4)), nn.Linear(4, 4), floats(4)
    code = capture(model, x).code
    assert capture(model.forward, x).code == code
    assert capture(lambda input: model(input), x).code == code
    assert capture(functools.partial(lambda m, input: m(input), model), x).code == code
    both = capture(lambda x: other(model(x)), x)
    assert [node.module for node in both.nodes[1:-1]] == ["model.proj", "other"]
    assert torch.equal(replay(both)({"model": model, "other": other}, x), other(model(x)))


@pytest.mark.parametrize("ambient", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_neither_shows_nor_hides_the_models_own(ambient):
    def forward(self, x):
        with torch.no_grad():
            frozen = self.proj(x)
        return frozen + torch.no_grad()(self.proj)(x) + self.proj(x)

    model, x = Net(forward, proj=nn.Linear(4, 4)), floats(4)
    with ambient():
        quiet = capture(model, x)
    assert quiet.code == capture(model, x).code
    assert sum("no_grad" in node.modes for node in quiet.nodes) == 2


def test_the_callers_autocast_is_recorded_and_replayed():
    model, x = nn.Linear(4, 4), floats(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        graph, expected = capture(model, x), model(x)
    assert torch.equal(replay(graph)(model, x), expected)
    assert torch.equal(graph.to_fx(model)(x), expected)


def test_compiled_parts_add_nothing():
    plain = chain(a=nn.Linear(4, 4), b=nn.ReLU())
    wrapped = chain(a=torch.compile(plain.a), b=nn.ReLU())
    wrapped.b.compile()
    graph = capture(wrapped, floats(4))
    assert graph.nodes == capture(plain, floats(4)).nodes
    assert torch.equal(replay(graph)(wrapped, floats(4)), plain(floats(4)))


def test_tensors_left_on_the_model_or_in_an_input_are_outputs():
    def model(weight):
        def forward(self, x, cache):
            self.aux_loss = x.mean() * weight
            cache.append(x * weight)
            return x

        return Net(forward)

    found = compared(model(1.5), model(2.5), (floats(3), []))
    assert sum(node.op == "keep" for node in found.new.nodes) == 2
    assert "2.5" in str(found)


def test_a_scratch_buffers_values_are_not_stored():
    def model(junk):
        buffer = torch.full((8,), junk)
        return Net(
            lambda self, x: torch.mm(x, x, out=self.buffer[:4].view(2, 2)) + 1, buffer=buffer
        )

    assert capture(model(1.0), floats(2, 2)).code == capture(model(2.0), floats(2, 2)).code


def test_torch_cond_is_recorded_as_the_branch_that_it_takes():
    def model(scale):
        return lambda x: torch.cond(x.sum() > 0, lambda x: x * scale, lambda x: x - 1, (x,))

    assert compared(model(2.0), model(3.0), torch.ones(2))


def test_seeding_inside_forward_is_recorded():
    def model(seed, own):
        def forward(x, given):
            torch.manual_seed(seed)
            mine = torch.Generator().manual_seed(own)
            return (
                x + torch.rand(2) + torch.rand(2, generator=mine) + torch.rand(2, generator=given)
            )

        return forward

    torch.manual_seed(0)
    inputs = (floats(2), torch.Generator())
    graph = capture(model(5, 6), inputs)
    got = replay(graph)(None, floats(2), torch.Generator())
    assert torch.equal(got, model(5, 6)(floats(2), torch.Generator())) and not graph.gaps
    assert compared(model(5, 6), model(7, 6), inputs) and compared(model(5, 6), model(5, 7), inputs)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(torch.int32),
        lambda x: torch.randint(0, 1, (3,)) + torch.randint(1, (3,)),
        lambda x: torch.sparse_coo_tensor([[0, 1]], x[0, :2], (3,)).to_dense(),
        lambda x: torch.add(x, 2, x.exp()),
        lambda x: torch.nested.nested_tensor([x, x[:2]]).to_padded_tensor(0.0),
        lambda x: torch.func.jacrev(torch.sin)(x[0]),
        lambda x: x // 2 + 2 % x + 2 / x + 2**x + (3 & x.long()),
        lambda x: x[[True, False, True]][np.int64(1), range(2), None],
    ],
)
def test_unusual_calls_replay(function):
    graph = capture(function, floats(3, 4))
    torch.testing.assert_close(replay(graph)(None, floats(3, 4)), function(floats(3, 4)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "edit",
    [
        {"scale": 0.25},
        {"score_mod": lambda score, b, h, row, column: score + (column - row)},
        {"score_mod": lambda score, b, h, row, column: score * 2 + (row - column)},
        {"score_mod": lambda score, b, h, row, column: score + (row - h)},
        {"mask_mod": lambda b, h, row, column: row > column},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_flex_attention_is_compared_although_it_cannot_be_replayed(edit):
    def model(
        scale=0.5,
        score_mod=lambda score, b, h, row, column: score + (row - column),
        mask_mod=lambda b, h, row, column: row >= column,
    ):
        def forward(self, x):
            mask = create_block_mask(mask_mod, None, None, 8, 8, device="cpu")
            return flex_attention(x, x, x, score_mod, mask, scale)

        return Net(forward)

    x = floats(1, 2, 8, 16)
    same = compared(model(), model(), x, floats(1, 2, 8, 16, seed=2))
    assert not same.changes and len(same.new.gaps) == 1
    changes = compared(model(), model(**edit), x).changes
    assert [change.kinds for change in changes if change.failed] == [("compute",)]


def test_making_a_jagged_tensor_is_a_gap_and_what_follows_is_compared():
    def model(function):
        return lambda x: function(
            torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged)
        ).values()

    assert capture(model(torch.sin), floats(3, 4)).gaps
    assert not compared(model(torch.sin), model(torch.sin), floats(3, 4))
    assert compared(model(torch.sin), model(torch.cos), floats(3, 4))


def test_there_is_a_limit_on_recorded_operations(monkeypatch):
    monkeypatch.setattr("pytest_graphsnap.text.limits.MAX_NODES", 50)
    with pytest.raises(CaptureError, match="limit of 50 recorded operations"):
        capture(lambda x: functools.reduce(torch.add, [x] * 100), floats(2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "bert", "resnet", "vit"])
def test_cpu_and_cuda_give_the_same_snapshot(name):
    from tests.corpus import zoo

    model, _, inputs = zoo.build(name)
    on_cpu = capture(model, inputs)
    assert capture(model.cuda(), {k: v.cuda() for k, v in inputs.items()}).code == on_cpu.code


def test_a_gap_names_its_line_in_a_live_run_and_not_in_the_file():
    def run(x):
        return torch.from_numpy(x.numpy() * 2)

    graph, line = capture(run, floats(3)), run.__code__.co_firstlineno + 1
    assert {gap.source for gap in graph.gaps} == {(__file__, line)}
    assert str(graph.gaps[0]).endswith(f"test_recording.py:{line})")
    assert "test_recording" not in graph.code and parse(graph.code).gaps == graph.gaps


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (x.mean().item() * np.sqrt(2)),
        lambda x: x * (x.argmax().item() / np.sqrt(2)),
        lambda x: torch.masked_select(input=x, mask=x > 0),
        lambda x: torch.nonzero(input=x > 0),
        lambda x: torch.repeat_interleave(input=x, repeats=2),
        lambda x: x.repeat_interleave((x > 0).long(), 0),
    ],
)
def test_numpy_factors_and_each_spelling_of_a_selection_hold_for_other_values(function):
    mostly_negative, mostly_positive = torch.arange(-3.0, 2), torch.arange(-1.0, 4)
    assert not compared(function, function, mostly_negative, mostly_positive).changes
