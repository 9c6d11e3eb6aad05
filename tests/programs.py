"""Generates small programs with views, writes, draws and nested modules, and edits of them."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

#: Each operation takes two square tensors and a number, in spellings that mean the same.
OPERATIONS = {
    "add": (lambda a, b, c: a + b, lambda a, b, c: torch.add(b, a)),
    "mul": (lambda a, b, c: a * b, lambda a, b, c: b.mul(a)),
    "sub": (lambda a, b, c: a - b, lambda a, b, c: torch.subtract(a, b)),
    "matmul": (lambda a, b, c: a @ b, lambda a, b, c: torch.mm(a, b)),
    "scale": (lambda a, b, c: a * c, lambda a, b, c: float(c) * a),
    "tanh": (lambda a, b, c: a.tanh(), lambda a, b, c: F.tanh(a[None].squeeze(0))),
    "softmax": (lambda a, b, c: a.softmax(c % 2), lambda a, b, c: F.softmax(a, c % 2 - 2)),
    "transpose": (lambda a, b, c: a.t(), lambda a, b, c: a.permute(1, 0)),
    "copy": (lambda a, b, c: a.clone(), lambda a, b, c: torch.clone(a)),
    "row": (lambda a, b, c: a + b[c % 3], lambda a, b, c: b.select(0, c % 3) + a),
    "piece": (lambda a, b, c: a * b.chunk(3)[c % 3], lambda a, b, c: a * b.split(1, -2)[c % 3]),
    "write": (lambda a, b, c: a.add_(c), lambda a, b, c: a.__iadd__(float(c))),
    "poke": (lambda a, b, c: (a.__setitem__(c % 3, 0), a)[1],
             lambda a, b, c: (a.__setitem__((c % 3, ...), 0.0), a)[1]),
    "noise": (lambda a, b, c: a + torch.rand(3, 3), lambda a, b, c: torch.rand((3, 3)) + a),
}  # fmt: skip
EFFECTS = ("write", "poke", "noise", "child")


@dataclass(frozen=True)
class Step:
    op: str
    a: int
    b: int
    number: int
    spelling: int = 0
    #: For "child": the program of a submodule, and how many of them run in a row.
    inner: "Program | None" = None


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    #: The order to run the steps in. Values 0 and 1 are the inputs, and 2 is a weight.
    order: tuple[int, ...]
    results: tuple[int, ...]


class Interpreter(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.register_buffer("weight", torch.linspace(-1, 1, 9).view(3, 3))
        for at, step in enumerate(program.steps):
            if step.inner:
                layers = (Interpreter(step.inner) for _ in range(step.number))
                self.add_module(f"stack{at}", nn.ModuleList(layers))

    def forward(self, x, y):
        values = {0: x, 1: y, 2: self.weight}
        for at in self.program.order:
            step = self.program.steps[at]
            a, b = values[step.a], values[step.b]
            if step.inner:
                for layer in getattr(self, f"stack{at}"):
                    a, *rest = layer(a, b)
                    b = rest[0] if rest else b
            else:
                a = OPERATIONS[step.op][step.spelling](a, b, step.number)
            values[at + 3] = a
        return [values[result] for result in self.program.results]


@st.composite
def programs(draw, depth=2):
    steps = []
    for at in range(draw(st.integers(1, 7))):
        op = draw(st.sampled_from([*OPERATIONS, *["child"] * 4 * bool(depth)]))
        a, b = (at + 2 - draw(st.integers(0, at + 2)) for _ in "ab")
        inner = draw(programs(depth - 1)) if op == "child" else None
        steps.append(Step(op, a, b, draw(st.integers(2, 4)), 0, inner))
    others = draw(st.lists(st.integers(0, len(steps) + 2), max_size=2))
    return Program(tuple(steps), tuple(range(len(steps))), (len(steps) + 2, *others))


@st.composite
def rewritten(draw, program):
    """Respell the steps, and swap neighbours that do not depend on each other."""
    steps = tuple(
        replace(s, spelling=draw(st.integers(0, 1)), inner=s.inner and draw(rewritten(s.inner)))
        for s in program.steps
    )
    order = list(program.order)
    for at in draw(st.lists(st.integers(0, 6), max_size=8)):
        if at + 1 < len(order):
            first, second = steps[order[at]], steps[order[at + 1]]
            pure = first.op not in EFFECTS and second.op not in EFFECTS
            if pure and order[at] + 3 not in (second.a, second.b):
                order[at : at + 2] = order[at + 1], order[at]
    return replace(program, steps=steps, order=tuple(order))


@st.composite
def mutated(draw, program):
    at = draw(st.integers(0, len(program.steps) - 1))
    step = program.steps[at]
    edits = [
        st.builds(lambda a: replace(step, a=a), st.integers(0, at + 2)),
        st.builds(lambda b: replace(step, b=b), st.integers(0, at + 2)),
        st.just(replace(step, a=step.b, b=step.a)),
        st.just(replace(step, number=step.number + 1)),
        st.builds(lambda op: replace(step, op=op, inner=None), st.sampled_from(list(OPERATIONS))),
    ]
    if step.inner:
        edits.append(st.builds(lambda inner: replace(step, inner=inner), mutated(step.inner)))
    return replace(
        program, steps=(*program.steps[:at], draw(st.one_of(edits)), *program.steps[at + 1 :])
    )


def inputs():
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(3, 3, generator=generator) for _ in "xy")


def outcome(program, forward=None):
    """Return all that a run can be told by: its results, and the inputs after it."""
    model, given = Interpreter(program), inputs()
    torch.manual_seed(0)
    return [*(forward(model, *given) if forward else model(*given)), *given]
