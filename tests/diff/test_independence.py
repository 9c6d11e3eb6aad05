"""A harmless, allowed or ignored edit never changes what is said of the rest."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_graphsnap import capture, diff
from tests.programs import Interpreter, inputs, mutated, programs, rewritten
from tests.support import Net, parse

#: What the module `side` does before and after, and the policy under which that passes.
EDITS = {
    "respelled": (lambda m, x: x / 2, lambda m, x: x * 0.5, {}),
    "fused": (lambda m, x: x * x.sigmoid(), lambda m, x: F.silu(x), {}),
    "idle copy": (lambda m, x: x * 3, lambda m, x: x.clone() * 3, {}),
    "allowed": (lambda m, x: x * 3, lambda m, x: (x.double() * 3).float(), {"allow": "dtype"}),
    "ignored": (lambda m, x: x.sin(), lambda m, x: x.cos() * 2, {"ignore": "side"}),
}
PLACES = {
    "before": lambda m, x, y: [*m.main(m.side(m.first(x)) + 1, y + 1), m.first(y)],
    "beside": lambda m, x, y: [*m.main(m.first(x) + 1, y + 1), m.side(m.first(y))],
    "after": lambda m, x, y: [m.side(m.first(z)) for z in m.main(m.first(x) + 1, y + 1)],
}
WRAPPERS = {
    "none": lambda model: model,
    "DataParallel": nn.DataParallel,
    "compile": lambda model: torch.compile(model, backend="eager"),
}


def record(program, side, place, wrapper, **options):
    model = Net(PLACES[place], first=nn.Linear(3, 3), main=Interpreter(program), side=Net(side))
    return capture(WRAPPERS[wrapper](model), inputs(), **options)


def can_train(program):
    try:
        x, y = (value.requires_grad_() + 1 for value in inputs())
        sum(result.sum() for result in (x, *Interpreter(program)(x, y))).backward()
    except RuntimeError:
        return False
    return True


def failures(found):
    failing = [change for change in found.changes if change.failed]
    return bool(found), {module for change in failing for module in change.modules} - {"side"}


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(
    data=st.data(),
    edit=st.sampled_from(list(EDITS)),
    place=st.sampled_from(list(PLACES)),
    wrapper=st.sampled_from(list(WRAPPERS)),
    backward=st.booleans(),
    focus=st.sampled_from([None, "main", ["main", "side"]]),
)
def test_an_edit_that_passes_leaves_the_verdict_on_the_rest(
    data, edit, place, wrapper, backward, focus
):
    old = data.draw(programs(depth=1))
    new = data.draw(st.one_of(mutated(old), rewritten(old)))
    assume(not backward or (can_train(old) and can_train(new)))
    before, after, policy = EDITS[edit]
    options = {"backward": backward, "focus": focus}
    stored = parse(record(old, before, place, "none", **options).code)
    alone, together = (
        diff(stored, record(new, side, place, wrapper, **options), **policy)
        for side in (before, after)
    )
    assert failures(together) == failures(alone), f"{alone}\n\n{together}"
