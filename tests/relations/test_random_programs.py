"""Random programs with views and writes in place, each with one line edited.

Plain torch runs both versions. Whatever it can tell apart has to fail the gate. To try more than
the suite does, set GRAPHSNAP_PROGRAMS to their number.
"""

import os
import random
from collections import Counter

import pytest
import torch
from torch import nn

from tests.support import Net, compared, floats

PROGRAMS = int(os.environ.get("GRAPHSNAP_PROGRAMS", 120))
#: Each line is one of a family of spellings that mean the same. `new` is a float that the line
#: defines, `a` and `b` are earlier ones, and `n` holds integers. All have the shape (4, 4).
LINES = [
    ("{new} = {a} + {b}", "{new} = {a} - {b}.neg()"),
    ("{new} = {a} - {b}", "{new} = -({b} - {a})"),
    ("{new} = {a} * {b}", "{new} = {a}.clone().mul_({b})"),
    ("{new} = {a} * 2", "{new} = {a} + {a}"),
    ("{new} = {a}.tanh()", "{new} = -(-{a}).tanh()"),
    ("{new} = {a}.relu()", "{new} = {a}.clamp(min=0)"),
    ("{new} = {a}.t()", "{new} = {a}.transpose(0, 1)"),
    ("{new} = {a}[:]", "{new} = {a}.narrow(0, 0, 4)"),
    ("{new} = {a}.clone()", "{new} = {a} * 1"),
    ("{new} = {a}.flip(0)", "{new} = {a}[[3, 2, 1, 0]]"),
    ("{new} = torch.where({a} > 0, {a}, {b})", "{new} = torch.where({a} <= 0, {b}, {a})"),
    ("{new} = {a}.sort(1)[0]", "{new} = {a}.gather(1, {a}.argsort(1))"),
    ("{new} = m.layer({a})", "{new} = {a} @ m.layer.weight.t() + m.layer.bias"),
    ("{new} = {a} * n", "{new} = {a} * n.to({a}.dtype)"),
    ("{a}.add_({b}.clone())", "{a}.copy_({a} + {b})"),
    ("{a}.mul_(3)", "{a}.add_({a} * 2)"),
    ("{a}[:2] += 1", "{a}.narrow(0, 0, 2).add_(1)"),
    ("{a}[2:] -= {b}[:2].clone()", "{a}[2:] = {a}[2:] - {b}[:2]"),
    ("{a}[:, 0] = 0", "{a}.select(1, 0).zero_()"),
    ("{a}.masked_fill_(n > 2, 0.5)", "{a}[n > 2] = 0.5"),
    ("{a}.chunk(2)[1].neg_()", "{a}[2:].mul_(-1)"),
    ("n.add_(1)", "n.sub_(-1)"),
    ("n[0] = 1", "n[0].fill_(1)"),
    ("n = n.t()", "n = n.transpose(0, 1)"),
    ("n = n + ({a} > 0)", "n = n + ({a} > 0).long()"),
]


def program_and_edit(rng):
    """Return the lines of a program, those of an edited one, and whether that is a respelling."""
    names, steps = ["x", "y", "h", "m.memory"], []
    for at in range(rng.randint(3, 7)):
        family = rng.choice(LINES)
        operands = {"new": f"v{at}", "a": rng.choice(names[-4:]), "b": rng.choice(names)}
        steps.append((family, operands, [*names]))
        if "{new}" in family[0]:
            names.append(operands["new"])
    old = [family[0].format(**operands) for family, operands, _ in steps]
    at, kind = (
        rng.randrange(len(steps)),
        rng.choice(["respelling", "operation", "operand", "order"]),
    )
    (family, operands, known), new = steps[at], [*old]
    if kind == "respelling":
        new[at] = family[1].format(**operands)
    elif kind == "operation":
        alike = [other for other in LINES if ("{new}" in other[0]) == ("{new}" in family[0])]
        new[at] = rng.choice(rng.choice(alike)).format(**operands)
    elif kind == "operand":
        new[at] = rng.choice(family).format(**operands | {rng.choice("ab"): rng.choice(known)})
    else:
        new[at - 1], new[at] = new[at], new[at - 1]
    first = ["h = x.sin()", "n = ids + 1"]
    last = [f"return {names[-1]} + {rng.choice(names)}, {rng.choice(names)} * n"]
    return first + old + last, first + new + last, kind == "respelling"


def model_of(lines):
    scope = {"torch": torch}
    exec("\n    ".join(["def body(m, x, y, ids):", *lines]), scope)
    torch.manual_seed(0)
    model = Net(scope["body"], layer=nn.Linear(4, 4).requires_grad_(False))
    model.register_buffer("memory", floats(4, 4, seed=9))
    return model


def inputs(seed):
    ids = torch.randint(4, (4, 4), generator=torch.Generator().manual_seed(seed))
    return floats(4, 4, seed=2 * seed), floats(4, 4, seed=2 * seed + 1), ids


def observed(lines):
    """Return all that a caller could see after each of some calls."""
    found = []
    for seed in range(4):
        model, (x, y, ids) = model_of(lines).double(), inputs(seed)
        x, y = x.double(), y.double()
        found += [*model(x, y, ids), x, y, model.memory]
    return torch.stack(found)


@pytest.mark.slow
def test_what_running_tells_apart_fails():
    counts = Counter()
    for seed in range(PROGRAMS):
        old, new, is_respelling = program_and_edit(random.Random(seed))
        try:
            differ = not torch.allclose(observed(old), observed(new), rtol=1e-9, atol=1e-12)
        except (NameError, RuntimeError):
            continue  # A name is read too early, or a write overlaps its source.
        found = compared(model_of(old), model_of(new), inputs(0), inputs(0))
        assert found.failed or not differ, "\n".join([f"seed {seed}", *old, "", *new])
        counts["differ"] += differ
        if is_respelling:
            counts["respelled"] += 1
            counts["passed"] += not found.failed
    assert counts["differ"] > PROGRAMS / 4
    assert counts["passed"] > 0.9 * counts["respelled"] > 0, counts
