"""A persistent buffer is part of the computation, unless it is a statistic or was drawn."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import prune, spectral_norm

from pytest_graphsnap import capture, weightless
from pytest_graphsnap.capture.pytorch.digests import values_of
from pytest_graphsnap.capture.pytorch.value_patterns import looks_drawn
from tests.support import Net, both, compared, floats

X = torch.ones(())


def holding(table):
    return Net(lambda m, x: x * m.table, table=nn.Buffer(table))


def entry(model, path="table"):
    return capture(model, X)._snapshot.graph.state[path]


def sinusoids(length, width, base):
    angles = torch.arange(length)[:, None] * base ** -(torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def distances(size):
    return torch.arange(size)[:, None] - torch.arange(size)


TABLES = {
    "small causal mask": lambda new: torch.ones(3, 3).tril(new),
    "causal mask": lambda new: torch.ones(1, 1, 64, 64, dtype=torch.bool).tril(new),
    "additive mask": lambda new: torch.full((8, 8), -math.inf).triu(1 + new),
    "dilated mask": lambda new: distances(12) % (3 + new) == 0,
    "identity": lambda new: torch.eye(8).roll(new, 0),
    "frequencies": lambda new: (10_000 + new * 40_000) ** -(torch.arange(6) / 6),
    "rotations": lambda new: torch.polar(torch.ones(()), sinusoids(16, 8, 100 + new)),
    "sinusoids": lambda new: sinusoids(5, 8, 10_000 / (1 + new)),
    "long sinusoids": lambda new: sinusoids(512, 256, 10_000 / (1 + new)),
    "half sinusoids": lambda new: sinusoids(16, 16, 10_000 / (1 + new)).bfloat16(),
    "noise schedule": lambda new: (1 - torch.linspace(1e-4, 0.02 + new / 100, 1000)).cumprod(0),
    "window": lambda new: torch.hann_window(16, periodic=bool(new)),
    "cosine basis": lambda new: (
        torch.arange(32)[:, None] * (torch.arange(32) + new / 2) * math.pi / 32
    ).cos(),
    "slopes of 12 heads": lambda new: (
        0.5 ** torch.cat([torch.arange(1, 9), torch.arange(4) + 0.5 + new])
    ),
    "channel means": lambda new: torch.tensor([0.485, 0.456, 0.406]).roll(new),
    "anchors": lambda new: torch.tensor([10.0, 13, 16, 30, 33, 23 + new]),
    "relative positions": lambda new: distances(16).clamp(-4 - new, 4),
    "scale": lambda new: torch.tensor((8 + new) ** -0.5),
    "fill": lambda new: torch.full((1000,), 1.0 + new),
    "table or noise": lambda new: floats(64) if new else torch.linspace(0, 1, 64),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_changed_table_fails_and_is_named(name):
    found = both(lambda new: holding(TABLES[name](int(new))), X)
    assert found.failed and "table" in str(found) and "values changed" in str(found)


DRAWS = {
    "normal": lambda: torch.randn(8),
    "uniform": lambda: torch.rand(4, 4),
    "scaled rows": lambda: torch.randn(64, 64) * torch.rand(64, 1),
    "half": lambda: torch.randn(32, 32).bfloat16(),
    "orthogonal": lambda: torch.linalg.qr(torch.randn(16, 16)).Q,
    "signs": lambda: torch.randn(16, 16).sign(),
    "codes": lambda: torch.randint(-128, 128, (16, 16), dtype=torch.int8),
    "permutation": lambda: torch.randperm(100),
}


@pytest.mark.parametrize("name", DRAWS)
def test_drawn_values_are_state_under_any_seed(name):
    for seed in range(50):
        torch.manual_seed(seed)
        assert looks_drawn(DRAWS[name]())
    assert not compared(holding(DRAWS[name]()), holding(DRAWS[name]()), X).changes


def test_a_buffer_that_starts_filled_may_be_learned():
    for size in (8, 1000):
        assert not compared(holding(torch.zeros(size)), holding(floats(size)), X).changes


class Tiny(nn.Module):
    """Its buffers are too small for their values to tell what they are."""

    def __init__(self, level, diagonal=0):
        super().__init__()
        noise = torch.randn(2)
        self.register_buffer("phase", noise * 2)
        self.register_buffer("level", torch.tensor(level))
        self.register_buffer("mask", torch.ones(2, 2).tril(diagonal))

    def forward(self, x):
        self.mask = self.mask.to(x.device)
        if self.training:
            self.level.data.lerp_(x.mean(), 0.1)
        return (x + self.phase - self.level) * self.mask


def test_the_class_tells_what_it_draws_and_what_it_updates():
    assert not compared(Tiny(0.5).eval(), Tiny(0.7).eval(), X).changes
    assert "mask" in str(compared(Tiny(0.5).eval(), Tiny(0.5, 1).eval(), X))


@pytest.mark.parametrize(
    "wrap",
    [
        spectral_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5) and layer,
        lambda layer: nn.Sequential(layer, nn.BatchNorm1d(3)),
    ],
)
def test_buffers_that_follow_from_weights_are_state(wrap):
    def trained():
        model = wrap(nn.Linear(3, 3))
        with torch.no_grad():
            model(torch.randn(4, 3))
        return model.eval()

    assert not compared(trained(), trained(), floats(4, 3)).changes


def test_a_buffer_that_the_run_writes_or_never_reads_is_not_compared():
    def counting(count):
        count, idle = nn.Buffer(torch.tensor(count)), nn.Buffer(torch.tensor(count))
        return Net(lambda m, x: x * m.count.add_(1), count=count, idle=idle)

    assert not compared(counting(0), counting(7), X).changes


def test_a_plain_average_of_the_weights_is_state():
    def averaging():
        layer = nn.Linear(2, 2)
        body = lambda m, x: x * m.average.lerp_(m.layer.bias.detach(), 0.1)  # noqa: E731
        return Net(body, layer=layer, average=layer.bias.detach().clone())

    assert not compared(averaging(), averaging(), X).changes


@pytest.mark.parametrize("rows", [4, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.complex64])
def test_the_number_that_fills_a_cache_is_pinned(rows, dtype):
    def caching(fill):
        def body(m, x):
            m.cache[0] = x
            return m.cache.sum(0)

        return Net(body, cache=nn.Buffer(torch.full((rows, 4), fill).to(dtype), persistent=False))

    assert not compared(caching(0), caching(0), X).changes
    [change] = compared(caching(0), caching(1), X).changes
    assert change.failed and "cache" in str(change.lines)


def test_what_may_be_data_is_only_fingerprinted():
    code = capture(holding(torch.tensor([101, 20231, 7592, 102])), X).code
    assert "20231" not in code and "exact #" in code


@pytest.mark.parametrize("labels", [[0, 1, 1, 0], [2, 0, 3, 1], [[1, 0, 0, 1], [1, 1, 1, 0]]])
def test_a_few_labels_are_compared_and_not_written_out(labels):
    labels = torch.tensor(labels)
    assert "exact #" in capture(holding(labels), X).code
    assert compared(holding(labels), holding(labels.roll(1)), X).failed


@pytest.mark.parametrize("mask", [[0, 1, 0, 1], [0, 0, 1, 1], [[1, 1, 0, 0], [0, 1, 1, 0]]])
def test_a_small_mask_is_written_out(mask):
    assert "values [" in capture(holding(torch.tensor(mask)), X).code


@pytest.mark.parametrize(
    "table",
    [
        torch.ones(1, 1, 40, 40).tril(),
        torch.ones(40, 40, dtype=torch.bool).triu(1),
        torch.full((40, 40), -math.inf).triu(1),
        torch.arange(512)[None],
        torch.full((300,), 0.1),
        torch.linspace(0.99, 0.01, 50),
    ],
)
def test_common_tables_are_rebuilt_from_their_digests(table):
    assert torch.equal(values_of(entry(holding(table))), table)


def test_another_table_is_not_taken_for_a_common_one():
    assert values_of(entry(holding(torch.ones(40, 40).tril().triu(-8)))) is None


def frozen(values, name="freqs"):
    table = {name: nn.Parameter(values, requires_grad=False)}
    return Net(lambda m, x: x * getattr(m, name), **table)


def test_a_table_in_a_frozen_parameter_is_compared():
    old, new = (theta ** -(torch.arange(0, 8, 2) / 8) for theta in (1e4, 5e5))
    assert compared(frozen(old), frozen(new), X).kinds == ("compute",)
    assert not compared(frozen(old), frozen(old.clone()), X).changes
    assert not compared(frozen(old, "weight"), frozen(new, "weight"), X).changes


@pytest.mark.parametrize("first", [floats(16, seed=2), torch.zeros(16)])
def test_a_frozen_parameter_may_take_learned_values_but_not_those_of_a_table(first):
    assert not compared(frozen(first), frozen(floats(16)), X).changes
    table = frozen(torch.arange(16.0).div(5).sin())
    assert compared(table, frozen(first), X).failed and compared(frozen(first), table, X).failed


def test_a_frozen_table_is_compared_without_weights():
    def built(scale, context=weightless):
        with context():
            model = frozen(torch.arange(4.0) * scale)
            return nn.Sequential(model, nn.Linear(4, 2))

    assert built(1)[1].weight.is_meta and compared(built(1), built(2), X).kinds == ("compute",)
    assert capture(built(1), X).code == capture(built(1, nullcontext), X).code


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("beside", [lambda table: table[:, 0], lambda table: table])
def test_a_table_that_shares_memory_with_another_buffer_is_compared(beside, persistent):
    def build(new):
        table = torch.arange(6.0)[:, None] * torch.tensor([1.0, 2.0 + new])
        sin = nn.Buffer(table[:, 1], persistent=persistent)
        return Net(lambda m, x: x * m.sin, cos=nn.Buffer(beside(table)), sin=sin)

    assert "values changed" in str(both(build, X))


def test_a_buffer_that_is_written_through_a_held_view_is_state():
    def write_and_read(m, x):
        m.keys.copy_(x)
        return m.cache.sum()

    model = Net(write_and_read, cache=nn.Buffer(torch.zeros(2, 3)))
    model.keys = model.cache[0]
    assert not compared(model, model, torch.ones(3), torch.zeros(3)).changes


def test_only_the_addmm_family_ignores_a_constant_at_beta_0():
    def build(new):
        target = torch.full((), 1.0 + new)
        return Net(lambda m, x: nn.functional.smooth_l1_loss(m.target, x, beta=0.0), target=target)

    assert "values changed" in str(both(build, X))


READS = {
    "rows": lambda table, x: table[torch.arange(4)].add_(x),
    "cast": lambda table, x: table.double().add_(x),
    "repeated": lambda table, x: table.expand(2, 5, 8).contiguous().add_(x),
    "flag of a view": lambda table, x: x + table[:4].requires_grad_(False),
    "shape of a view": lambda table, x: x + table[:4].unsqueeze_(0),
}


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("name", READS)
def test_a_write_that_does_not_reach_a_table_leaves_it_compared(name, persistent):
    def build(new):
        table = nn.Buffer(sinusoids(5, 8, 100 + 100 * new), persistent=persistent)
        return Net(lambda m, x: READS[name](m.table, x), table=table)

    found = both(build, X)
    assert found.failed and "values changed" in str(found)


class Positions(nn.Module):
    def __init__(self, new):
        super().__init__()
        self.token = nn.Parameter(torch.empty(8).normal_(std=0.02))
        self.register_buffer("table", torch.linspace(0, 1 + new, 8))

    def forward(self, x):
        self.table = self.table.to(x.device).type_as(x)
        x = self.table.clone().add_(x)
        return x + self.token + self.table[:8].requires_grad_(False)


def test_code_that_neither_draws_nor_updates_a_table_leaves_it_compared():
    found = both(Positions, X)
    assert found.failed and "values changed" in str(found)


class BuiltInSteps(nn.Module):
    def __init__(self, new):
        super().__init__()
        self.build(new)

    def build(self, new):
        self.make_table(1 + new)

    def make_table(self, end):
        self.register_buffer("table", torch.linspace(0, end, 8))

    def forward(self, x):
        return x + self.table


def test_a_table_that_a_helper_of_a_helper_builds_is_compared():
    found = both(BuiltInSteps, X)
    assert found.failed and "values changed" in str(found)


def test_a_write_to_rows_picked_from_an_outside_table_leaves_it_compared():
    def build(new):
        table = torch.arange(12.0).view(3, 4).sin() * (1 + new)

        def body(m, x):
            rows = table[torch.arange(2)]
            rows += m.fc(x)
            return rows

        return Net(body, fc=nn.Linear(4, 4))

    assert both(build, floats(2, 4)).failed


class Remembering(nn.Module):
    def __init__(self, new):
        super().__init__()
        self.register_buffer("initial_state", torch.linspace(0, 1 + new, 8))

    def decay(self):
        self.initial_state.mul_(0.9)

    def forward(self, x):
        return x + self.initial_state


def test_a_buffer_that_its_class_updates_is_state_although_its_name_has_init():
    assert not both(Remembering, X).changes
