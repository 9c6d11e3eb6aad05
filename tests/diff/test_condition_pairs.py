"""Snapshots whose conditions are not the same ones: lost formulas, other sizes, dropped guards."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, diff
from pytest_graphsnap.facade import Graph
from tests.support import Net, floats, parse

KEYS = ["sizes", "thresholds", "train", "no_grad", "bfloat16", "float16", "autocast", "masks"]
MASK = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])


def only(*keys):
    return {key: key in keys for key in KEYS}


def stored(body, inputs, *keys, **parts):
    return parse(capture(Net(body, **parts).eval(), inputs, vary=only(*keys)).code)


def failures(old, new):
    return "\n".join(str(c.lines) for c in diff(old, new).changes if c.failed)


def in_chunks(in_training=2, at_36=1):
    def body(self, x):
        x = torch.cat([part.exp() for part in x.split(4, 1)], 1) * {36: at_36}.get(x.size(1), 1)
        return x * (in_training if self.training else 3)

    return body


def whole(self, x):
    return x.exp() * 1 * (2 if self.training else 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (in_chunks(), ""),
        (in_chunks(in_training=5), "train mode"),
        (in_chunks(at_36=7), "length 36"),
    ],
    ids=["same", "mode", "sample"],
)
def test_conditions_are_compared_when_an_axis_loses_its_formulas(body, shown):
    old, new = (stored(b, floats(2, 5), "sizes", "train") for b in (whole, body))
    assert "length: no formula" in new.code and "no formula" not in old.code
    found = failures(old, new)
    assert shown in found and bool(found) == bool(shown)
    assert bool(failures(new, old)) == bool(shown)


def test_a_lost_formula_is_no_change_of_its_own():
    old, new = (
        stored(body, floats(2, 5), "sizes")
        for body in (lambda _, x: x * 2, lambda _, x: x * math.log(x.size(1)))
    )
    assert [change.kinds for change in diff(old, new).changes] == [("compute",)]


def convolved(sides):
    def body(self, x):
        y = self.patches(x)
        return F.avg_pool2d(y.flatten(2).unflatten(2, sides(y.shape[2:])), 2).amax((2, 3))

    return lambda n: stored(body, floats(2, 3, n, n), "sizes", patches=nn.Conv2d(3, 4, 4, 4))


def test_an_oblong_image_tells_height_from_width_after_a_stride():
    assert "for example at width 64" in failures(
        convolved(tuple)(32), convolved(lambda s: s[::-1])(32)
    )


def test_the_size_of_the_tests_image_does_not_matter():
    assert not diff(convolved(tuple)(32), convolved(tuple)(48)).changes


def positions(part):
    return stored(lambda m, x: x + m.pos[part(x)], floats(2, 6, 8), "sizes", pos=floats(6, 8))


def test_a_shorter_input_is_tried_where_a_longer_one_is_refused():
    old = positions(lambda x: slice(x.size(1)))
    assert "for example at length" in failures(old, positions(lambda x: slice(6 - x.size(1), None)))
    assert "length 6" in failures(old, positions(lambda x: slice(None)))


def test_batch_1_is_tried_where_2_is_the_largest():
    def pooled(squeeze):
        body = lambda m, x: squeeze((x + m.rows[: len(x)]).sum(1, keepdim=True))  # noqa: E731
        return stored(body, floats(2, 5, 2), "sizes", rows=torch.ones(2, 5, 2))

    old = pooled(lambda y: y.squeeze(1))
    assert "at batch 1" in failures(old, pooled(torch.squeeze))
    assert old._snapshot.varied.sizes == {"batch": 2}  # Its other axes take 1 only by broadcasting.


def test_what_format_2_did_not_try_is_not_compared():
    def body(m, x, mask):
        return (x + m.pos[: x.size(1)] if mask.any() else x) * mask[..., None]

    new = stored(body, (floats(2, 5, 8), MASK), *KEYS, pos=floats(5, 8))
    snapshot, untried = new._snapshot, ("no_grad", "float16 ", "empty row", "other side", "length")
    kept = [
        r for r in snapshot.recordings if not any(f" {w}" in f" {r.condition} " for w in untried)
    ]
    assert len(kept) <= len(snapshot.recordings) - len(untried)
    old = replace(
        snapshot, recordings=tuple(kept), varied=replace(snapshot.varied, sizes={"batch": 3})
    )
    assert not diff(Graph(replace(old, format=2)), new).changes
    assert diff(Graph(old), new).failed


def filling(guarded, value=0.0, memory=False):
    """With `memory`, a position is always kept, so that no mask has an empty row."""

    def body(_, x, mask):
        empty = ~(F.pad(mask, (1, 0), value=True) if memory else mask).any(-1)
        y = x.exp()
        return y.masked_fill(empty[:, None, None], value) if not guarded or empty.any() else y

    return body


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "condition"), [(False, "empty row"), (True, "other side")])
def test_a_guard_may_go_or_come_once_both_sides_are_recorded(memory, condition):
    def side(guarded, value=0.0):
        return stored(filling(guarded, value, memory), (floats(2, 5, 8), MASK), "masks")

    for old, new in ((side(True), side(False)), (side(False), side(True))):
        assert diff(old, new).kinds == ("inert",)
    assert "masked_fill" in side(True).code.partition(condition)[2]


@pytest.mark.parametrize("guarded", [True, False])
def test_the_other_side_of_a_guard_is_pinned(guarded):
    old, new = (
        stored(body, (floats(2, 5, 8), MASK), "masks")
        for body in (filling(True), filling(guarded, 1))
    )
    assert "masked_fill" in failures(old, new)


def test_a_guard_whose_other_side_was_not_recorded_may_not_go():
    old, new = (stored(filling(guarded), (floats(2, 5, 8), MASK), "train") for guarded in (1, 0))
    assert "branch" in failures(old, new)


def test_a_guard_may_not_take_another_test():
    def shortcut(test):
        return lambda _, x, mask: x.exp() if test(mask) else x.exp() * mask[..., None]

    old, new = (
        stored(shortcut(test), (floats(2, 5, 8), MASK), "masks")
        for test in (torch.all, lambda mask: mask[:, -1].sum() == len(mask))
    )
    assert failures(old, new)


def test_a_loop_on_a_mask_is_not_forced_for_ever():
    def body(_, x, mask):
        while not mask.any():
            pass
        return x.exp()

    assert "its other side could not be run" in stored(body, (floats(2, 5, 8), MASK), "masks").code
