"""Trials that agree give a pass only if they could have disagreed."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, diff, weightless
from pytest_graphsnap.diff.explain.evaluator import Evaluator
from pytest_graphsnap.verify.answer import Aspect, Case, Reason, Same, Unknown
from tests.support import Net, compared, effect, floats

X = floats(2, 6, 8)


def windowed(size, inclusive=False):
    def attend(x):
        distance = torch.arange(6)[:, None] - torch.arange(6)
        return (x @ x.mT) * (distance <= size - 1 if inclusive else distance < size)

    return attend


@pytest.mark.parametrize(
    ("old", "new", "subject"),
    [
        (windowed(4096), windowed(2048), "4096"),
        (windowed(4096), lambda x: x @ x.mT * 1, "4096"),
        (lambda x: x[:, :1].sum(1), lambda x: x[:, :1].mean(1), "torch.mean"),
        (lambda x: x[:1, :1].sum((0, 1)), lambda x: x[:1, :1].mean((0, 1)), "torch.mean"),
        (lambda x: x.sin().clamp(-1, 1), lambda x: -(-x).sin(), "torch.clamp"),
    ],
    ids=["another window", "no window", "an axis of one", "two", "a clamp that never acts"],
)
def test_what_the_trials_cannot_see_is_unknown(old, new, subject):
    assert torch.equal(old(X), new(X))
    assert effect(compared(old, new, X)) == Unknown(Reason.BLIND, subject)


def test_entries_of_a_table_that_no_trial_looks_up_may_not_be_swapped():
    def lookup(entries):
        return lambda ids: torch.tensor(entries)[ids % 5]

    entries = [1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5]
    found = compared(lookup(entries), lookup([*entries[:5], 7.5, 6.5]), torch.arange(16))
    assert effect(found) == Unknown(Reason.BLIND)


def test_an_idle_number_may_be_respelled():
    assert isinstance(effect(compared(windowed(4096), windowed(4096, True), X)), Same)


@pytest.mark.parametrize(("fill", "passes"), [(-1e9, True), (-9.0, False)])
def test_a_fill_that_saturates_may_become_an_infinity(fill, passes):
    def spelled_out(x):
        future = torch.ones(6, 6, dtype=torch.bool).triu(1)
        return (x @ x.mT).masked_fill(future, fill).softmax(-1) @ x

    def fused(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=1.0)

    found = effect(compared(spelled_out, fused, X))
    assert isinstance(found, Same) if passes else found.aspect is Aspect.VALUES


def test_a_write_is_not_made_before_the_region_that_makes_it():
    def polar(swapped):
        def body(size, angle):
            z = torch.complex(size, angle)
            pair = torch.view_as_real(z)[..., 0], size * angle.cos()
            torch.Tensor.copy_(*(pair[::-1] if swapped else pair))
            torch.view_as_real(z)[..., 1].copy_(size * angle.sin())
            return z

        return body

    assert effect(compared(polar(False), polar(True), (X, X.flip(0)))).aspect is Aspect.VALUES


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda x, y: x.relu().argmax(-1), lambda x, y: x.argmax(-1)),
        (lambda x, y: (x * y).relu().amax(-1), lambda x, y: (x * y).amax(-1)),
        (lambda x, y: F.max_pool1d(F.pad(x, (1, 1)), 34), lambda x, y: F.max_pool1d(x, 32)),
    ],
    ids=["argmax", "of a product", "zero padding"],
)
def test_a_whole_row_may_be_negative(old, new):
    x, y = floats(3, 5, 32), floats(3, 5, 32, seed=2)
    assert not torch.equal(old(-x.abs(), y.abs()), new(-x.abs(), y.abs()))
    found = compared(old, new, (x, y))
    assert found.failed and effect(found).aspect is Aspect.VALUES


def test_a_large_number_absorbs_what_it_does_in_the_recorded_dtype():
    def old(x, mask):
        return (x - 1e9 * ~mask).softmax(-1)

    def new(x, mask):
        return (x - 1e9 * (~mask & mask.any(-1, keepdim=True))).softmax(-1)

    assert effect(compared(old, new, (X[0], X[1] > 0))).case is Case.EMPTY_ROW


def test_an_amount_comes_from_values_that_the_models_can_have():
    def tempered(value):
        return Net(lambda m, x: x / m.temperature, temperature=nn.Buffer(torch.tensor(value)))

    assert effect(compared(tempered(0.07), tempered(0.1), X)).amount == pytest.approx(0.3)
    norms = (nn.BatchNorm1d(6).train(mode) for mode in (False, True))
    assert effect(compared(*norms, X)).amount < 10


def test_a_weight_and_its_transpose_are_not_independent():
    old, new = (
        Net(body, c=nn.Parameter(floats(6, 8)))
        for body in (lambda m, x: x @ m.c.T @ m.c, lambda m, x: F.linear(F.linear(x, m.c), m.c.T))
    )
    assert isinstance(effect(compared(old, new, X)), Same)


def test_few_elements_get_more_trials():
    found = compared(lambda x: x.bool().sum(0) != 0, lambda x: x.sum(0) != 0, floats(3, 4))
    assert effect(found).case is Case.ZEROS


def test_labels_that_were_all_0_or_1_may_be_ignored():
    def by_hand(x, labels):
        return -(x.log_softmax(1) * (torch.arange(2) == labels[:, None])).sum(1).mean()

    inputs = floats(16, 2), torch.arange(16) % 2
    found = effect(compared(F.cross_entropy, by_hand, inputs))
    assert found.case is Case.IGNORED_LABELS or found.magnitude == -100


@pytest.mark.parametrize(("limit", "passes"), [(8, True), (4096, False)])
def test_a_guard_that_no_index_can_trip(limit, passes):
    def guarded(x):
        return x.masked_fill(x.topk(1, dim=-1)[1] >= limit, 0) * 2

    found = effect(compared(lambda x: x * 2, guarded, X))
    assert isinstance(found, Same) if passes else found.reason is Reason.BLIND


def test_a_raw_view_of_an_input_is_not_evaluated():
    found = compared(lambda x: x.flatten(0, 1) * 2, lambda x: x.as_strided((12, 8), (8, 1)) * 2, X)
    assert effect(found) == Unknown(Reason.NOT_PURE, "torch.as_strided")


RECTIFIER = """
import torch

def test_it(graph_snapshot):
    x = torch.full((4, 8), float("{value}"))
    graph_snapshot(lambda x: torch.where(x > 0, x, 0), x)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("value", "outcome"), [("1", "passed"), ("nan", "failed")])
def test_the_last_look_is_on_the_tests_own_input(project, value, outcome):
    """The two spellings differ only for NaN, which no trial gives them."""
    project.write("test_model.py", RECTIFIER.format(value=value))
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit("test_model.py", "torch.where(x > 0, x, 0)", "x.relu()")
    result = project.run()
    result.assert_outcomes(**{outcome: 1})
    assert ("outputs differ" in result.stdout.str()) == (outcome == "failed")


EDITS = {
    "an epsilon": lambda eps, x, m: m.conv(F.group_norm(x, 1, eps=eps)),
    "a scale": lambda eps, x, m: m.conv(x * (1 + eps)),
    "an activation": lambda eps, x, m: m.conv(x.relu() if eps < 1e-3 else x.tanh()),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_failing_edit_is_not_followed_through_the_model(name, monkeypatch):
    def model(eps):
        with weightless():
            convs = [nn.Conv2d(a, b, 3) for a, b in pairwise([4, 8, 16, 32, 64, 128, 256])]
        blocks = (Net(lambda m, x: EDITS[name](eps, x, m), conv=conv) for conv in convs)
        return capture(nn.Sequential(*blocks), torch.zeros(1, 4, 128, 128))

    asked, answer = [], Evaluator.answer

    def counted(self, rewrite, quick=False):
        asked.append(rewrite)
        return answer(self, rewrite, quick)

    monkeypatch.setattr(Evaluator, "answer", counted)
    assert effect(diff(model(1e-5), model(1e-2))).aspect is Aspect.VALUES
    assert len(asked) <= 3


def test_a_scale_may_move_past_a_full_size_convolution():
    def model(before):
        with weightless():
            conv = nn.Conv2d(512, 512, 3, bias=False)
        net = Net(lambda m, x: m.conv(x * 2) if before else m.conv(x) * 2, conv=conv)
        return capture(net, torch.zeros(8, 512, 14, 14))

    found = diff(model(True), model(False))
    assert not found and "shortened" in str(found)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda x: x.half().view(torch.int16)[0], lambda x: x[0].bfloat16().view(torch.int16)),
        (
            lambda x: x.half().view(torch.uint8).view(torch.int16),
            lambda x: x.bfloat16().view(torch.int16),
        ),
    ],
    ids=["sliced first", "by way of bytes"],
)
def test_the_bits_of_another_dtype_are_not_equal_in_exact_arithmetic(old, new):
    found = compared(old, new, X, policy={"allow": "dtype"})
    assert found and effect(found) == Unknown(Reason.NOT_PURE, "view(dtype=...)")


def test_a_loss_of_accuracy_is_found_where_the_old_side_refuses_noise():
    def old(x):
        return F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x), reduction="none")

    def new(x):
        return 1000 - x.sigmoid().log().clamp(min=-100) - 1000

    x = torch.ones(4, 8)
    assert "loses accuracy to cancellation" in str(diff(capture(old, x), capture(new, x)))
