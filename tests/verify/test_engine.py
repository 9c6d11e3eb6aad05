"""The engine by itself, on relations between plain functions."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from pytest_graphsnap.graph.types import TensorType
from pytest_graphsnap.verify import agreement
from pytest_graphsnap.verify.answer import Aspect, Case, Different, Reason, Same, Unknown
from pytest_graphsnap.verify.checks.accuracy import as_accurate
from pytest_graphsnap.verify.checks.exact import EXACT
from pytest_graphsnap.verify.computation import Raised, Run, begin, off_by
from pytest_graphsnap.verify.leaves import Leaf, Role
from pytest_graphsnap.verify.relation import Relation
from pytest_graphsnap.verify.samples import values_for
from pytest_graphsnap.verify.search import verify
from pytest_graphsnap.verify.trials import Hints, Trial, hostile_trials, plain_trials

X = Leaf(TensorType("float32", (4, 8)), Role.ACTIVATION, learns=True)
HELD = replace(X, held=True)
WEIGHT = replace(X, role=Role.WEIGHT, name="weight")
MASK = Leaf(TensorType("bool", (4, 8)), Role.MASK)
IDS = Leaf(TensorType("int64", (4, 8)), Role.INTEGER)


def computation_of(function):
    def run(values, settings):
        noise = begin(settings)
        leaves = [off_by(value, settings.noise, noise).clone() for value in values]
        try:
            result = function(*leaves)
        except Exception as error:
            raise Raised(type(error).__name__) from error
        return Run([result], leaves, random_state=torch.get_rng_state().tolist())

    return run


def answer(reference, other, *leaves, checks=EXACT, **more):
    relation = Relation(leaves, computation_of(reference), computation_of(other), checks, **more)
    return verify(relation, hostile_trials(leaves, relation.hints))


def test_equal_functions_pass_every_trial():
    found = answer(F.silu, lambda x: x * x.sigmoid(), X)
    assert found == Same(1 + len(hostile_trials([X], Hints())))


@pytest.mark.parametrize(
    ("reference", "other", "leaf", "aspect", "case"),
    [
        (torch.relu, torch.abs, X, Aspect.VALUES, Case.ORDINARY),
        (lambda x: x.sum(0), lambda x: x.sum(1), X, Aspect.SHAPES, Case.ORDINARY),
        (lambda x: x, lambda x: x.clamp(-500, 500), X, Aspect.VALUES, Case.LARGE),
        (lambda x: x > 0, lambda x: x >= 0, X, Aspect.VALUES, Case.ZEROS),
        (lambda x: x * x, lambda x: x * x.detach(), X, Aspect.GRADIENTS, Case.ORDINARY),
        (lambda x: x * 2, lambda x: x.mul_(2), HELD, Aspect.WRITES, Case.ORDINARY),
        (lambda x: x, lambda x: x + 0 * torch.rand(()), X, Aspect.DRAWS, Case.ORDINARY),
        (lambda m: m.any(1), lambda m: m[:, 0], MASK, Aspect.VALUES, Case.LEFT_PADDING),
        (lambda n: n, torch.abs, IDS, Aspect.VALUES, Case.NEGATIVE),
        (lambda n: n, lambda n: torch.arange(9)[n], IDS, Aspect.RAISES, Case.OTHER_INTEGERS),
    ],
)
def test_a_witness_says_what_differs_and_where(reference, other, leaf, aspect, case):
    found = answer(reference, other, leaf)
    assert (found.aspect, found.case) == (aspect, case)


def test_weights_get_hostile_magnitudes_too():
    found = answer(lambda x, w: x * w, lambda x, w: x * w.clamp(max=50), X, WEIGHT)
    assert (found.case, found.of_weights) == (Case.LARGE, True)


def test_trials_aim_at_the_numbers_that_are_named():
    sides = (lambda n: n == 31_337), (lambda n: n != n)
    assert isinstance(answer(*sides, IDS), Same)
    assert answer(*sides, IDS, hints=Hints(numbers=(31_337.0,))).case is Case.NAMED


def test_accuracy_is_checked_in_the_leaves_own_dtype():
    sides = (lambda x: x.var(1, False)), (lambda x: (x * x).mean(1) - x.mean(1) ** 2)
    assert isinstance(answer(*sides, X), Same)
    found = answer(*sides, X, checks=(*EXACT, as_accurate))
    assert (found.aspect, found.case) == (Aspect.CANCELLATION, Case.OFFSET)


def test_a_trial_that_cannot_run_is_not_tried():
    def fussy(x):
        if x.abs().max() > 100:
            raise ValueError
        return x

    calls = iter(range(2))

    def only_once(x):
        return x + next(calls) * 0

    assert answer(fussy, fussy, X).trials < answer(abs, abs, X).trials
    assert answer(only_once, only_once, X) == Unknown(Reason.CANNOT_RUN, "StopIteration")


def test_nan_on_both_sides_earns_no_pass():
    assert answer(lambda x: x * nan, lambda x: x + nan, X).reason is Reason.CANNOT_RUN


def test_any_value_may_follow_a_nan_only_if_the_relation_says_so():
    def mean(least):
        return lambda x, mask: (x * mask).sum(1) / mask.sum(1).clamp(min=least)

    assert answer(mean(0), mean(1), X, MASK).case is Case.EMPTY_ROW
    assert isinstance(answer(mean(0), mean(1), X, MASK, nan_is_undefined=True), Same)
    assert answer(mean(1), mean(0), X, MASK, nan_is_undefined=True).case is Case.EMPTY_ROW


def test_a_final_check_can_withhold_a_pass():
    blind = Unknown(Reason.BLIND, "4096")
    assert answer(abs, abs, X, final_checks=(lambda relation, tried: blind,)) == blind


def test_a_quick_answer_compares_only_values():
    sides = computation_of(lambda x: x * x), computation_of(lambda x: x * x.detach())
    relation = Relation((X,), *sides, EXACT)
    assert verify(relation, plain_trials([X]), quick=True) == Same(1)
    assert isinstance(verify(relation, plain_trials([X])), Different)


def test_torch_is_left_as_it_was():
    state = torch.get_rng_state()
    with torch.no_grad():
        assert isinstance(answer(F.dropout, F.dropout, X), Same)
        assert not torch.is_grad_enabled()
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_default_dtype() is torch.float32


def test_values_stay_in_their_domains():
    probabilities, flags = replace(X, role=Role.PROBABILITY), replace(IDS, role=Role.MASK)
    leaves = [probabilities, flags, replace(IDS, below=7)]
    for trial in hostile_trials(leaves, Hints(numbers=(-3.0, 1e4), piecewise=True, loss=True)):
        probability, mask, ids = values_for(leaves, trial)
        assert 0 <= probability.min() <= probability.max() <= 1, trial
        assert set(mask.unique().tolist()) <= {0, 1}, trial
        assert 0 <= ids.min() <= ids.max() < 7, trial


def test_values_follow_from_the_seed():
    first, again, other = (values_for([X], Trial(Case.ORDINARY, seed=n))[0] for n in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ([1.0, nan, inf], [1 + 1e-10, nan, inf], True),
        ([1.0, -3e38], [1 + 1e-8, -3e38], False),
        ([inf], [-inf], False),
        ([inf], [1e308], False),
        ([0.0], [1e-30], False),
    ],
)
def test_each_element_has_to_agree(a, b, same):
    tensors = (torch.tensor(values, dtype=torch.float64) for values in (a, b))
    assert agreement.agree(*tensors, agreement.RTOL) is same
