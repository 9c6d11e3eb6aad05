"""`vary=`: what it records, what the file says, and what the gate makes of it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_graphsnap import SettingsError, SnapshotError, capture, diff, weightless
from pytest_graphsnap.facade import Graph
from pytest_graphsnap.report.wording.uncovered import blind_spots
from pytest_graphsnap.text.parse import parse

KEYS = ["sizes", "thresholds", "train", "no_grad", "bfloat16", "float16", "autocast", "masks"]
OFF = dict.fromkeys(KEYS, False)
SIZES = OFF | {"sizes": True, "thresholds": True}


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.proj, self.body = nn.Linear(8, 8), body
        self.eval()

    def forward(self, x, mask=None):
        return self.body(self, x) if mask is None else self.body(self, x, mask)


def hidden(batch=2, length=5):
    return torch.randn(batch, length, 8)


def stored(model, inputs, vary=True, **options):
    return Graph(parse(capture(model, inputs, vary=vary, **options).code))


def compared(old, new, inputs=None, vary=True):
    inputs = hidden() if inputs is None else inputs
    return diff(stored(Net(old), inputs, vary), capture(Net(new), inputs, vary=vary))


def replay(graph):
    scope = {}
    exec(graph.code, scope)
    return scope["forward"]


def flatten(m, x):
    return m.proj(x).reshape(len(x) * x.size(1), 8) / (x.size(1) + 1)


def test_one_file_serves_every_size():
    model = Net(flatten)
    graph = capture(model, hidden(), vary=True)
    assert 'x: "f32[batch, length, 8]"' in graph.code
    assert "shape=(SIZE.batch * SIZE.length, 8)" in graph.code
    assert capture(model, hidden(8, 8), vary=True).code == graph.code
    x = hidden(9, 50)
    torch.testing.assert_close(replay(graph)(model, x), model(x))
    assert Graph(parse(graph.code)).code == graph.code


def exempt(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.proj(x)


def stretched(factor, limit=4096):
    return lambda m, x: m.proj(x) * (factor if x.size(1) > limit else 1.5)


def positions(dtype):
    return lambda m, x: x * torch.arange(x.size(1), dtype=dtype(x)).cos().to(x.dtype)[:, None]


CHANGES = {
    "at batch 1": (
        lambda m, x: m.proj(x).sum((1, 2), keepdim=True).squeeze((1, 2)),
        lambda m, x: m.proj(x).sum((1, 2), keepdim=True).squeeze(),
    ),
    "in train mode": (
        lambda m, x: m.proj(x) * (0.9 if m.training else 2),
        lambda m, x: m.proj(x) * (0.8 if m.training else 2),
    ),
    "in bfloat16": (positions(lambda x: torch.float32), positions(lambda x: x.dtype)),
    "in float16": tuple(
        lambda m, x, n=n: m.proj(x) * (n if x.dtype is torch.float16 else 2) for n in (3, 4)
    ),
    "under no_grad": tuple(
        lambda m, x, n=n: m.proj(x) * (2 if torch.is_grad_enabled() else n) for n in (3, 4)
    ),
    "under autocast": (exempt, lambda m, x: m.proj(x)),
    "above length 4,096": (stretched(4), stretched(8)),
    "below length 9": tuple(
        lambda m, x, n=n: m.proj(x) * (n if x.size(1) == 8 or 6 < x.size(1) < 9 else 2)
        for n in (3, 4)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("condition", CHANGES)
def test_a_report_names_the_condition(condition):
    old, new = CHANGES[condition]
    assert not diff(capture(Net(old), hidden()), capture(Net(new), hidden()))
    (change,) = (change for change in compared(old, new).changes if change.failed)
    assert change.lines[0][1].startswith(("only ", "for example "))
    assert condition in change.lines[0][1]


def test_a_change_that_shows_everywhere_is_one_entry():
    found = compared(lambda m, x: m.proj(x).relu(), lambda m, x: m.proj(x).tanh())
    assert len(found.changes) == 1
    assert "only" not in str(found)


def test_an_index_is_told_from_the_last_one():
    assert compared(lambda m, x: m.proj(x)[:, -1], lambda m, x: m.proj(x)[:, 4], vary=SIZES)


def test_a_rewrite_is_evaluated_under_each_condition():
    found = compared(lambda m, x: m.proj(x).sum(1) / x.size(1), lambda m, x: m.proj(x).mean(1))
    assert (found.failed, found.kinds) == (False, ("inert",))


@pytest.mark.slow
@pytest.mark.parametrize("more", [torch.detach, lambda y: y.half().float(), None])
def test_a_rewrite_covers_nothing_else_at_size_one(more):
    def old(m, x):
        h = m.proj(x)
        return (h @ h.mT * 8**-0.5).softmax(-1) @ h

    def new(m, x):
        y = F.scaled_dot_product_attention(*[m.proj(x)] * 3)
        return more(y) if more and x.size(1) == 1 else y

    assert compared(old, new, vary=SIZES).failed == bool(more)


@pytest.mark.parametrize(("last", "condition"), [(0, "without padding"), (1, "with padding")])
def test_the_other_mask_is_recorded(last, condition):
    def scaled(factor):
        return lambda m, x, mask: m.proj(x) * (2 if bool(mask.all()) == last else factor)

    inputs = hidden(), torch.tensor([[1] * 5, [1] * 4 + [last]])
    (change,) = compared(scaled(3), scaled(4), inputs, OFF | {"masks": True}).changes
    assert change.lines[0][1].startswith(f"only {condition}")


def test_a_mask_without_its_padding_is_still_evaluated_as_a_mask():
    inputs = hidden(), torch.tensor([[1] * 5, [1] * 4 + [0]])
    old, new = (
        capture(body, inputs, vary=OFF | {"masks": True})
        for body in (
            lambda x, keep: x * keep[..., None],
            lambda x, keep: x * keep[..., None].bool(),
        )
    )
    assert diff(old, new).kinds == ("inert",)


def test_the_file_does_not_depend_on_which_row_is_padded():
    model = Net(lambda m, x, mask: m.proj(x) if mask.all() else m.proj(x) * mask[..., None])
    mask = torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    first, second = (capture(model, (hidden(), m), vary=SIZES) for m in (mask, mask.flip(0, 1)))
    assert first.code == second.code


def test_beginning_to_raise_is_a_change():
    def cast(dtype):
        return lambda m, x: m.proj(x.float().to(dtype(x)))

    found = compared(
        cast(lambda x: x.dtype), cast(lambda x: torch.float32), vary={"float16": False}
    )
    assert [change.lines for change in found.changes if change.failed] == [
        ((" ", "only in bfloat16"), ("-", "the call runs"), ("+", "the call raises RuntimeError"))
    ]
    assert '"in bfloat16": "raises RuntimeError"' in found.new.code


@pytest.mark.slow
@pytest.mark.parametrize("new", [stretched(4, 4095), stretched(1.5)], ids=["moved", "dropped"])
def test_a_threshold_is_pinned(new):
    assert compared(stretched(4), new, vary=SIZES)
    assert compared(new, stretched(4), vary=SIZES)


TURNS = {
    "above batch 64": lambda m, x: len(x) > 64,
    "above batch 96": lambda m, x: x.numel() > 10_000,
    "above batch 38": lambda m, x: x.flatten(0, 1).size(0) > 500,
    "above length 501": lambda m, x: x[:, 1:].shape[1] > 500,
    "above length 100": lambda m, x: x.size(1) * x.size(1) > 10_000,
    "above length 403": lambda m, x: x.size(1) // 4 > 100,
    "above length 1,000": lambda m, x: x.size(1) > 100 and x.size(1) > 1000,
    "above length 512": lambda m, x: (x.size(1) + 511) // 512 > 1,
    "above length 256": lambda m, x: len(x.split(256, dim=1)) > 1,
    "above length 128": lambda m, x: len([x[:, i : i + 128] for i in range(0, x.size(1), 128)]) > 1,
    "above length 4,096": lambda m, x: torch.arange(x.size(1)).max() + 1 > 4096,
    "above length 2,048": lambda m, x: torch.arange(x.size(1)).max().item() >= 2048,
    "at length 64": lambda m, x: not x.size(1) % 64,
    "at batch 1, length 1": lambda m, x: len(x) == 1 and x.size(1) == 1,
    "above length 50 in train mode": lambda m, x: m.training and x.size(1) > 50,
    "above length 60 in train mode": lambda m, x: x.size(1) > 60 and m.training,
}


@pytest.mark.slow
@pytest.mark.parametrize("condition", TURNS)
def test_a_threshold_is_found_however_it_is_written(condition):
    def body(factor):
        def scaled(m, x):
            x = x + x[:, 1:].sum()
            return m.proj(x) * (factor if TURNS[condition](m, x) else 2)

        return scaled

    (change,) = compared(body(3), body(4), vary=SIZES | {"train": "train" in condition}).changes
    assert change.lines[0][1] in (f"only {condition}", f"for example {condition}")


def test_thresholds_beyond_those_recorded_are_said():
    def bucketed(m, x):
        return m.proj(x) * next(n for n in range(50, 999, 50) if x.size(1) <= n)

    assert (
        "thresholds: more lie above length 150" in capture(Net(bucketed), hidden(), vary=SIZES).code
    )


def test_a_comparison_that_changes_nothing_is_not_stored():
    assert not compared(stretched(1.5), lambda m, x: m.proj(x) * 1.5, vary=SIZES).changes


def test_the_file_refuses_to_run_past_a_threshold():
    model = Net(stretched(4, 50))
    with pytest.raises(AssertionError):
        replay(capture(model, hidden(), vary=SIZES))(model, hidden(1, 51))


def test_a_huge_threshold_needs_no_memory():
    def body(m, x):
        mask = torch.ones(x.size(1), x.size(1)).tril()  # It would take 4 TB.
        return mask @ m.proj(x) * (2 if x.size(1) > 10**6 else 3)

    graph = capture(Net(body), hidden(), vary=SIZES)
    assert '"above length 1,000,000": {' in graph.code
    assert "f32[1000001, 1000001]" not in graph.code  # The formulas give that part.


def test_what_shows_only_at_the_tests_own_size_is_kept():
    def special(factor):
        return lambda m, x: m.proj(x) * {23: factor}.get(x.size(1), 2)

    x = hidden(2, 23)
    assert compared(special(2), special(3), x, SIZES)
    assert compared(special(3), special(2), x, SIZES)
    assert not compared(special(3), special(3), x, SIZES).changes
    assert not compared(special(2), special(3), vary=SIZES)
    assert compared(special(2), special(3), vary=SIZES | {"length": [23]})


def test_what_was_not_varied_is_said():
    model = Net(lambda m, x: sum(m.proj(step) for step in x.unbind(1)))
    graph = stored(model, hidden(), SIZES | {"width": [4]})
    assert blind_spots(graph._snapshot) == [
        "not varied: x.shape[2]: the model takes no other size",
        "not varied: length: no formula gives the graph at every size, so it is pinned at the "
        "test's 5 and a few others",
        "not varied: width: no free axis has this name",
    ]
    x = hidden(7)
    torch.testing.assert_close(replay(graph)(model, x), model(x))
    graph = capture(lambda xs: next(xs).exp(), iter([hidden()]), vary=True)
    assert "an iterator among the inputs" in graph.code


def test_two_lengths_part_and_a_square_mask_follows():
    def attend(source, target, mask):
        return F.scaled_dot_product_attention(target, target, target, mask) + source.mean()

    inputs = hidden(), hidden(), torch.ones(5, 5, dtype=torch.bool).tril()
    inputs = inputs[0].sum(2), *inputs[1:]
    code = capture(attend, inputs, vary=SIZES).code
    assert 'source: "f32[batch, length]"' in code
    assert 'mask: "bool[length_2, length_2]"' in code


def test_a_cache_of_many_layers_has_one_length():
    def decode(x, cache):
        return torch.cat([x[:, None].expand(-1, 2, -1, -1), sum(cache)], 2) @ torch.ones(8)

    graph = capture(decode, (hidden(2, 1), [torch.ones(2, 2, 6, 8) for _ in range(30)]), vary=SIZES)
    assert graph._snapshot.varied.sizes == {"batch": 3, "length": 13, "length_2": 11}
    assert "too many axes" not in graph.code


def test_lost_gradients_show_in_train_mode():
    def body(reentrant):
        return lambda m, x: checkpoint(m.proj, x, use_reentrant=reentrant) * 2

    with pytest.warns(UserWarning, match="requires_grad"):
        found = compared(body(False), body(True), vary=OFF | {"train": True})
    assert "gradient" in found.kinds


@pytest.mark.parametrize(
    ("above", "said"), [(0, "not varied: sizes and precision"), (5000, "not recorded above")]
)
def test_a_kernel_is_given_no_address_that_it_could_overrun(above, said):
    given = set()

    def launching(m, x):
        if x.size(1) > above:
            given.add((bool(int(x.data_ptr())), x.dtype, x.numel()))
        return m.proj(x)

    graph = capture(Net(launching), hidden(), vary=True)
    assert given <= {(True, torch.float32, 80)}
    assert any(line.startswith(said) for line in blind_spots(graph._snapshot))


def test_nothing_is_harmed():
    class Merging(nn.Sequential):
        def train(self, mode=True):
            self[0].weight.data += 1 if mode else -1
            return super().train(mode)

    model = Merging(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), Net(stretched(2))).eval()
    model[0].bias.grad = gradient = torch.ones(8)
    x = torch.randn(4, 8, requires_grad=True)
    before, weights = copy.deepcopy(model.state_dict()), list(model.parameters())
    generators = torch.get_rng_state(), random.getstate()
    capture(model, x, vary={"batch": [5000]})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert not any(module.training for module in model.modules())
    assert model[0].bias.grad is gradient
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


@pytest.mark.parametrize(
    "options",
    [{"backward": True}, {"focus": "proj"}, {"numerics": True, "cost": True}],
    ids=lambda options: next(iter(options)),
)
def test_it_goes_with_other_options(options):
    model, x = Net(flatten), hidden()
    graph = capture(model, x, vary=True, **options)
    assert "f32[batch, length, 8]" in graph.code
    assert "raises" not in graph.code
    assert not diff(Graph(parse(graph.code)), graph).changes


def test_it_works_without_weights():
    with weightless():
        model = Net(stretched(4))
    real = stored(Net(stretched(4)), hidden())
    assert not diff(real, capture(model, hidden(), vary=True))


def test_turning_it_on_is_one_entry():
    model, x = Net(flatten), hidden()
    (change,) = diff(capture(model, x), capture(model, x, vary=SIZES)).changes
    assert change.failed
    assert change.lines[0] == ("-", "recorded without `vary=`")


@pytest.mark.parametrize("vary", ["yes", {"trian": False}, {"train": 1}, {"length": [0]}])
def test_a_bad_argument_is_refused(vary):
    with pytest.raises(SettingsError, match="vary="):
        capture(nn.ReLU(), hidden(), vary=vary)


@pytest.fixture(scope="module")
def code():
    return capture(Net(CHANGES["in train mode"][0]), hidden(), vary=True).code


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"in train mode"', '"in some mode"'),
        ('"forward: mul"', '"forward: nothing"'),
        ('"forward: mul": "', '"forward: mul": "(('),
        ('"forward: mul": "', '"forward: mul": "pass\\nimport os; '),
        ('"at batch 1": {}', '"at batch 1": 3'),
        ('"at batch 1": {}', '"at batch 1": {"forward": []}'),
        ('"batch": 3', '"batch": -3'),
        ('x: "f32[batch', 'x: "f32[batch ** batch'),
        ("SIZES = {", "SIZES = {print(): 1, "),
    ],
)
def test_a_damaged_file_is_refused(code, right, wrong):
    assert right in code
    with pytest.raises(SnapshotError):
        parse(code.replace(right, wrong))


def test_the_setting_turns_it_on(pytester):
    pytester.makepyprojecttoml("[tool.graphsnap]\nvary = { bfloat16 = false }")
    pytester.makepyfile(
        test_it="""
        import torch

        def test_a(graph_snapshot):
            code = graph_snapshot(torch.nn.Linear(8, 2), torch.ones(4, 8)).code
            assert "under autocast" in code and "in bfloat16" not in code

        def test_b(graph_snapshot):
            assert "CONDITIONS" not in graph_snapshot(torch.exp, torch.ones(4), vary=False).code
        """
    )
    pytester.runpytest("--snapshot-update").assert_outcomes(passed=2)
    result = pytester.runpytest()
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*not varied: input.shape[[]1[]]: the model takes no other size"])


def stepping(clip):
    model = nn.Linear(8, 2).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip(model, x))
        optimizer.step()

    return step


def test_a_steps_events_are_pinned_under_each_condition():
    def clipping(usual, training):
        return stepping(lambda model, _: training if model.training else usual)

    vary = OFF | {"train": True, "bfloat16": True}
    old = stored(clipping(1.0, 2.0), hidden(), vary)
    assert old.code.count('"STEP"') == 1
    (change,) = diff(old, capture(clipping(1.0, 3.0), hidden(), vary=vary)).changes
    assert change.lines[0][1] == "only in train mode"
    assert len(diff(old, capture(clipping(4.0, 4.0), hidden(), vary=vary)).changes) == 1
    with pytest.raises(SnapshotError):
        parse(old.code.replace('"STEP": [', '"STEP": ["print()", '))


def test_a_condition_may_have_no_backward_pass():
    model = nn.Linear(8, 2)

    def step(x):
        loss = model(x).sum()
        return loss.backward() if model.training else loss

    graph = capture(step, hidden(), vary=OFF | {"train": True})
    assert not diff(Graph(parse(graph.code)), graph).changes


def test_a_model_that_is_only_met_is_varied():
    def through_a_table(factor):
        table = {"nets": {"first": [Net(lambda m, x: m.proj(x) * (factor if m.training else 2))]}}
        return lambda x: table["nets"]["first"][0](x)

    vary = OFF | {"train": True}
    old, new = (capture(through_a_table(factor), hidden(), vary=vary) for factor in (3, 4))
    assert "only in train mode" in str(diff(old, new))


def test_measures_and_to_fx_are_at_the_tests_sizes():
    model, x = Net(flatten), hidden(2, 50)
    plain, varied = (capture(model, x, vary=v, cost=True, numerics=True) for v in (False, SIZES))
    assert varied._snapshot.main.measures == plain._snapshot.main.measures
    assert varied._snapshot.main.numerics == plain._snapshot.main.numerics
    torch.testing.assert_close(varied.to_fx(model)(x), model(x))


def test_allowing_other_inputs_lets_no_change_at_other_sizes_through():
    def limited(m, x):
        return m.proj(x) * {10: 2, 15: 3}.get(x.size(1), 1.5)

    def pinned(factor):
        return Net(lambda m, x: limited(m, x) * (factor if len(x) == 1 else 2))

    old, new = (capture(Net(body), hidden(), vary=SIZES) for body in (stretched(1.5), limited))
    assert diff(old, new, allow=["interface", "shape"])
    old, new = (capture(pinned(n), hidden(2, n), vary=SIZES) for n in (5, 6))
    assert "for example at batch 1" in str(diff(old, new, allow=["interface", "shape"]))


def test_a_condition_that_raises_and_a_mask_that_stays_are_said():
    model = Net(lambda m, x, mask: m.proj(x.float()) + mask[..., None])
    inputs = hidden(), torch.full((2, 5), -1e9)
    graph = stored(model, inputs, OFF | {"bfloat16": True, "masks": True, "length": [9]})
    assert blind_spots(graph._snapshot) == [
        "not varied: length: no free axis has this name",
        "not varied: mask: only a mask of zeros and ones can be padded",
        "not recorded in bfloat16: the call raises RuntimeError",
    ]


def test_a_training_step_is_varied_and_undone():
    model, x = nn.Linear(8, 2), hidden()
    optimizer = torch.optim.Adam(model.parameters())
    before = copy.deepcopy(model.state_dict())

    def step(x):
        model(x).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    graph = capture(step, x, vary=True)
    assert "f32[batch, length, 8]" in graph.code
    assert not diff(Graph(parse(graph.code)), graph).changes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_a_loop_over_what_the_weights_chose_fails_without_a_crash():
    def choosing(count):
        def body(m, x):
            hit = m.proj.bias.gt(2.5).nonzero()
            return sum(x * m.proj.weight[index[0]] for index in hit)

        model = Net(body)
        nn.init.constant_(model.proj.bias[:count], 3.0)
        return capture(model, hidden())

    assert diff(choosing(8), choosing(7)) and diff(choosing(2), choosing(3))


def test_a_model_that_a_function_reaches_beside_its_loss_is_put_into_train_mode():
    def captured(rate):
        model = Net(lambda m, x: F.dropout(m.proj(x), rate) if m.training else m.proj(x))
        parts, loss = {"student": {"model": model}}, nn.MSELoss().eval()
        vary = OFF | {"train": True}
        return capture(lambda x: loss(parts["student"]["model"](x), x), hidden(), vary=vary)

    assert "dropout" in str(diff(captured(0.1), captured(0.5)))


def test_a_model_that_a_function_reaches_indirectly_has_its_lost_gradients_marked():
    parts = {"student": {"model": Net(lambda m, x: F.linear(x, m.proj.weight))}}
    vary = OFF | {"train": True}
    code = capture(lambda x: parts["student"]["model"](x), hidden(), vary=vary).code
    marked = [line for line in code.splitlines() if "no-gradient" in line]
    assert len(marked) == 1 and "proj.bias" in marked[0]
