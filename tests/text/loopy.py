"""Generates models that repeat themselves, and break off here and there."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

#: Each takes two square tensors and the round's number.
OPERATIONS = {
    "add": lambda a, b, n: a + b,
    "sub": lambda a, b, n: torch.sub(a, b, alpha=n).sin(),
    "scale": lambda a, b, n: a * (n / 7),
    "grow": lambda a, b, n: torch.cat([a] + [b] * (n % 3)).cumsum(0)[-3:].cos(),
    "pad": lambda a, b, n: a + nn.functional.pad(b, (0, abs(n)), value=1).mean(1),
    "row": lambda a, b, n: a - b.unbind()[n % 3],
    "sort": lambda a, b, n: a * b.sort(0)[0].cos(),
    "poke": lambda a, b, n: (c := a.clone(), c.__setitem__(n % 3, b[0]))[0],
    "quiet": torch.no_grad()(lambda a, b, n: (a - b).tanh()),
}
NUMBERS = {
    "same": lambda i: 2,
    "up": lambda i: i + 1,
    "down": lambda i: 9 - 2 * i,
    "turns": lambda i: 2 + i % 2,
    "any": lambda i: i * i % 7 + 2,
}


@dataclass(frozen=True)
class Step:
    op: str
    #: Operands, by how many results back they are. Those from before the first are inputs.
    a: int
    b: int
    number: str
    #: For "layer", "cell" and "inline": what a module for each round, one for all, or none does.
    inner: "Rounds | None" = None


@dataclass(frozen=True)
class Rounds:
    steps: tuple[Step, ...]
    count: int
    #: A round with one more operation.
    odd: int
    #: A layer with one more operation.
    odd_layer: int
    backwards: bool
    #: Whether each round reads and renews a slot of the cache.
    cached: bool
    collects: bool


class Repeater(nn.Module):
    def __init__(self, rounds, odd=False):
        super().__init__()
        self.rounds, self.odd = rounds, odd
        for at, step in enumerate(rounds.steps):
            if step.inner:
                count = rounds.count if step.op == "layer" else 1
                parts = nn.ModuleList(
                    Repeater(step.inner, i == rounds.odd_layer) for i in range(count)
                )
                self.add_module(f"part{at}", parts)

    def forward(self, x, y, cache, shift=0):
        rounds, values, ends = self.rounds, [y, x.cos() if self.odd else x], []
        for i in range(rounds.count)[:: -1 if rounds.backwards else 1]:
            if rounds.cached:
                cache[i] = cache[i] - values[-1]
                values.append(cache[i].sin())
            for at, step in enumerate(rounds.steps):
                a, b = (values[max(-n, -len(values))] for n in (step.a, step.b))
                number = NUMBERS[step.number](i) + shift
                if step.inner:
                    part = getattr(self, f"part{at}")[i * (step.op == "layer")]
                    call = part.forward if step.op == "inline" else part
                    values += call(a, b, cache, number)[:2]
                else:
                    values.append(OPERATIONS[step.op](a, b, number))
            if i == rounds.odd:
                values[-1] = values[-1].tanh()
            ends.append(values[-1])
        if rounds.collects:
            return [torch.stack(ends).mean(0), values[-1], *ends]
        return values[-2:]


@st.composite
def rounds(draw, depth=2):
    steps = []
    for _ in range(draw(st.integers(1, 3))):
        nests = depth and not any(step.inner for step in steps)
        op = draw(st.sampled_from([*OPERATIONS, *["layer", "cell", "inline"] * 3 * bool(nests)]))
        inner = None if op in OPERATIONS else draw(rounds(depth - 1))
        back = st.sampled_from([1, 1, 1, 2, 2, 3, 4, 6, 9, 999])
        steps.append(Step(op, draw(back), draw(back), draw(st.sampled_from([*NUMBERS])), inner))
    count = draw(st.sampled_from([[1, 1, 3], [1, 2, 4], [2, 3, 5, 7]][depth]))
    flags = [draw(st.booleans()) for _ in range(3)]
    return Rounds(tuple(steps), count, draw(st.integers(0, 20)), draw(st.integers(0, 9)), *flags)


def inputs():
    generator = torch.Generator().manual_seed(0)
    x, y, *cache = (torch.randn(3, 3, generator=generator) for _ in range(9))
    return x, y, cache
