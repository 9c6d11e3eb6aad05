"""Changes that leave the list of operations, or the outputs' values, almost as they were."""

import itertools
from collections import deque

import pytest
import torch
from torch import nn
from torch.distributions import Laplace, Normal, SigmoidTransform, TanhTransform
from torch.distributions import TransformedDistribution as Transformed

from pytest_graphsnap import CaptureError, capture, diff
from tests.support import Net, both, chain, compared, floats, replay

X = floats(3, 4)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, new: (lambda h: h.add_(x) if new else h + x)(self.a(x).relu()),
        lambda self, x, new: (lambda h: h.add_(self.a(h)) if new else h + self.a(h))(x + 1),
        lambda self, x, new: nn.functional.dropout(self.a(x).tanh(), inplace=new),
    ],
)
def test_a_write_that_breaks_the_backward_pass(forward):
    def build(new):
        return Net(lambda self, x: forward(self, x, new), a=nn.Linear(4, 4))

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        build(True)(X).sum().backward()
    assert "a backward pass may need" in str(both(build, X))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, copy: (setattr(self, "previous", copy(x.detach())), x * 2)[1],
        lambda self, x, copy: copy(self.weight[:2]),
        lambda self, x, copy: ((h := x.exp()), copy(h)),
    ],
)
def test_a_result_that_now_shares_memory(forward):
    def build(new):
        copy = (lambda t: t) if new else torch.clone
        return Net(lambda self, x: forward(self, x, copy), weight=nn.Parameter(floats(4)))

    assert both(build, X)


def rotary(new):
    frequencies = 5e5 ** -torch.linspace(0, 1, 512)
    return torch.where(frequencies < 1e-3, frequencies / (32 if new else 8), frequencies)


def leaky_mask(new):
    mask = torch.full((1024, 1024), -3e38).triu(1)
    mask[0, 1] *= not new
    return mask


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "table",
    [rotary, leaky_mask, lambda new: torch.linspace(0, 1, 1000).clamp(1e-5 if new else 1e-8)],
)
def test_a_few_small_elements_of_a_large_constant(table, dtype):
    assert both(lambda new: Net(lambda self, x: x + self.t.sum(), t=table(new).to(dtype)), X)


def test_a_positive_constant_may_differ_by_rounding():
    table = rotary(False)
    models = (Net(lambda self, x: x + self.t.sum(), t=t) for t in (table, table * (1 + 2e-7)))
    assert not compared(*models, X).changes


def test_the_part_of_a_buffer_that_is_not_overwritten():
    def forward(self, x):
        self.padded[:3].copy_(x)
        return self.padded

    assert both(lambda new: Net(forward, padded=torch.full((5, 4), -100.0 * new)), X)


def test_a_key_that_a_hook_takes_out_of_the_checkpoint():
    def drop(module, state, prefix, metadata):
        del state["a.weight"]

    whole, partial = chain(a=nn.Linear(4, 4)), chain(a=nn.Linear(4, 4))
    partial.register_state_dict_post_hook(drop)
    assert "weight: no longer saved" in str(compared(whole, partial, X))
    assert compared(whole, partial, X).checkpoints_load
    assert not compared(partial, whole, X).checkpoints_load


def stream(x, scale):
    for _ in range(2):
        yield (x := x * scale)


LOSSES = []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "gaps"),
    [
        (lambda x, new: stream(x, 2 + new), False),
        (lambda x, new: deque([x * (2 + new)]), False),
        (lambda x, new: (Laplace if new else Normal)(x, x.exp(), validate_args=False), False),
        (
            lambda x, new: Transformed(
                Normal(x, x.exp()), SigmoidTransform() if new else TanhTransform()
            ),
            False,
        ),
        (lambda x, new: (lambda keys: lambda query: query @ keys)(x * (2 + new)), True),
        (lambda x, new: (LOSSES.append(x.mean() * (2 + new)), x + 1)[1], True),
    ],
)
def test_an_output_that_is_no_plain_container(output, gaps):
    found = both(lambda new: lambda x: output(x, new), X)
    assert found and bool(found.new.gaps) == gaps


def test_what_only_autograd_keeps_is_no_gap():
    assert not capture(Net(lambda self, x: self.a(x).max(-1)[0], a=nn.Linear(4, 4)), X).gaps


def test_an_endless_generator_is_an_error():
    with pytest.raises(CaptureError, match="Snapshot a function that takes the first few"):
        capture(lambda x: (x for _ in itertools.count()), X)


def test_reseeding_the_models_own_generator():
    def build(new):
        def forward(self, x):
            return x + torch.rand(4, generator=self.noise.manual_seed(1 + new))

        return Net(forward, noise=torch.Generator())

    found = both(build, X)
    assert found and torch.equal(replay(found.new)(build(True), X), build(True)(X))


def test_a_seed_that_now_outlasts_the_call():
    def build(new):
        def forward(x):
            with torch.random.fork_rng(enabled=not new):
                torch.manual_seed(123)
                return x + torch.rand(4)

        return forward

    found = both(build, X)
    assert found and not found.old.gaps


def scaling(factor, forward):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * factor

    return Net(lambda self, x: Scale.apply(x))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("identity", [torch.clone, lambda x: x.view_as(x), lambda x: x])
def test_an_added_gradient_reversal(identity, backward):
    def build(new):
        return chain(a=nn.Linear(4, 4), **{"reverse": scaling(-1, identity)} if new else {})

    changes = both(build, X, backward=backward).changes
    assert [change.kinds for change in changes if change.failed] == [("gradient",)]


def test_a_custom_backward_that_changes_as_its_module_is_renamed():
    def build(name, factor):
        return chain(a=nn.Linear(4, 4), **{name: scaling(factor, torch.exp)})

    assert not compared(build("act", 2), build("renamed", 2), X, backward=True)
    assert compared(build("act", 2), build("renamed", -2), X, backward=True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda x: x[..., :2], lambda x: x.narrow(-1, 0, 2)),
        (lambda x: torch.mul(*x.chunk(2, -1)), lambda x: torch.mul(*x.split([2, 2], -1))),
        (lambda x: x.clamp(min=0), lambda x: x.clamp_min(0)),
        (lambda x: x.mean((0, 1)), lambda x: x.mean()),
    ],
)
def test_another_spelling_passes_with_the_backward_pass_and_another_loss_does_not(before, after):
    old, new = (Net(lambda m, x, f=f: f(m.a(x)), a=nn.Linear(4, 4)) for f in (before, after))
    assert not compared(old, new, X, backward=True)
    stored = capture(old, X, backward=True)
    assert diff(stored, capture(new, X, backward=lambda out: out.square().sum()))


@pytest.mark.parametrize("enabled", [True, False])
def test_grad_mode_is_put_back(enabled):
    with torch.set_grad_enabled(enabled):
        capture(lambda x: (x + 1, torch.set_grad_enabled(not enabled))[0], X)
        assert torch.is_grad_enabled() == enabled


@pytest.mark.parametrize(
    ("listed", "fails"),
    [
        (lambda h, x: [h, x.tanh()], False),
        (lambda h, x: [x.tanh(), h], True),
        (lambda h, x: [x.tanh()], True),
    ],
)
@pytest.mark.parametrize("relu", [nn.ReLU(), torch.relu])
def test_a_listed_output_is_compared_when_its_module_is_gone(relu, listed, fails):
    old = Net(lambda self, x: (h := self.act(x), [h, x.tanh()]), act=nn.ReLU())
    new = Net(lambda self, x: (h := self.relu(x), listed(h, x)), relu=relu)
    found = compared(old, new, X)
    assert found.failed == ("the output changed" in str(found)) == fails


def test_a_returned_slice_is_compared_by_its_tensors():
    def span(copy):
        return lambda x: (copy(x).relu(), slice(x.argmax(), None))

    assert not compared(span(lambda x: x), span(torch.clone), X)


def test_an_update_forgets_the_values_of_a_table_that_is_now_on_meta(project):
    source = """
import torch

def test_it(graph_snapshot):
    with torch.device("cpu"):
        model, x = torch.nn.Linear(8, 8), torch.ones(2, 8)
        model.register_buffer("table", torch.arange(8.0).sin(), persistent=False)
    model.register_forward_hook(lambda self, _, out: out * self.table)
    graph_snapshot(model, x)
"""
    project.write("test_m.py", source)
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit("test_m.py", '"cpu"', '"meta"')
    assert "its values are no longer compared" in project.run().stdout.str()
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)


def with_table(table, read, persistent=True):
    model = Net(lambda self, x: x * read(self.table))
    model.register_buffer("table", table, persistent)
    return capture(model, floats(8, 8))


def test_a_rewrite_does_not_excuse_another_shape_of_a_persistent_buffer():
    row = with_table(torch.arange(8.0), lambda table: table.view(8, 1))
    found = diff(row, with_table(torch.arange(8.0).view(8, 1).clone(), lambda table: table))
    assert found.failed
    assert "table: shape [8] -> [8, 1]" in str(found)
    assert "computes the same" in str(found)


def test_allowing_dtypes_passes_a_cast_table_but_not_other_values():
    table = torch.arange(8.0) / 3
    tables = table, table.half(), table.half() * 2
    old, cast, doubled = (with_table(one, torch.Tensor.float, persistent=False) for one in tables)
    assert not diff(old, cast, allow="dtype").failed
    assert "values changed" in str(found := diff(old, doubled, allow="dtype"))
    assert found.failed
