"""What ten times the nodes costs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from pytest_graphsnap import Graph, capture, diff
from pytest_graphsnap.text.parse import parse
from pytest_graphsnap.text.write import write

from .timing import cpu_seconds, interleaved, paired, row


class Layer(nn.Module):
    """Ten operations."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.down(self.up(x.tanh() * self.scale).relu())
        return (x + y.sigmoid() * y.cos()).sin()


class Unrolled(nn.Module):
    """Five operations a step, all in one module."""

    def __init__(self, steps: int, edited: bool) -> None:
        super().__init__()
        self.weight, self.steps, self.edited = nn.Parameter(torch.eye(4)), steps, edited

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for step in range(self.steps):
            scale = 3 if self.edited and step == self.steps // 2 else 2
            x = (x + (x @ self.weight).tanh() * scale).sin()
        return x


def stack(nodes: int, edited: bool) -> nn.Module:
    depth = nodes // 10
    return nn.Sequential(*(Layer(3 if edited and at == depth // 2 else 2) for at in range(depth)))


def loop(nodes: int, edited: bool) -> nn.Module:
    return Unrolled(nodes // 5, edited)


def _steps(build: Callable[[int, bool], nn.Module], nodes: int) -> dict[str, Callable[[], object]]:
    model, x = build(nodes, False), torch.ones(2, 4)
    old, new = capture(model, x), capture(build(nodes, True), x)
    assert len(diff(old, new).changes) == 1
    return {
        "capture": partial(capture, model, x),
        "write": partial(write, parse(old.code)),
        "parse": partial(parse, old.code),
        "diff": partial(diff, old, new),
        "diff with a parsed file": partial(diff, Graph(parse(old.code)), new),
    }


def _ten_times(work: Callable[[], object]) -> None:
    """Both sides then run as long, and a short one cannot slip into a quiet moment."""
    for _ in range(10):
        work()


@torch.no_grad()
def run() -> bool:
    met = []
    for build in (stack, loop):
        small, large = _steps(build, 10_000), _steps(build, 100_000)
        for step in small:
            tenfold, more = interleaved([partial(_ten_times, small[step]), large[step]], runs=2)
            less = tenfold / 10
            label = f"{step}, a {build.__name__} of 100,000 nodes ({more:.1f} s) over 10,000"
            met.append(row(label, more / less, "<= 12", more <= 12 * less))
        share = paired(large["diff"], large["capture"], rounds=5).ratio
        label = f"diff of a {build.__name__} with one edit over its capture, 100,000 nodes"
        met.append(row(label, share, "<= 0.5", share <= 0.5))
    x = torch.ones(2, 4)
    unrelated = partial(diff, capture(stack(100_000, False), x), capture(loop(100_000, False), x))
    print(f"diff of two unrelated graphs of 100,000 nodes: {cpu_seconds(unrelated, 1):.1f} s")
    return all(met)
