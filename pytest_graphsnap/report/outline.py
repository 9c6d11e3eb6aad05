"""Whether a change that one condition shows is the one that another has shown already."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..diff import differences as d
from ..diff.detect.arguments import flat_numbers
from ..graph.node import Node
from .verdict import Change, Edit

#: Stands for the largest number of any precision, and for what is no number.
_HUGE, _FLOAT16_MAX = 1e38, 65504


def outlined(one: d.Difference) -> Edit:
    name = type(one).__name__
    if not isinstance(one, d.NodeDifference):
        return Edit((name, ""))
    before, after = (
        Counter(() if index is None or one.inherited else _numbers(side.nodes[index]))
        for side, index in zip(one.matching.sides, (one.old, one.new))
    )
    numbers = (*(before - after), *(after - before))
    return Edit((name, one.node.op), one.sizes_only, numbers, one.node.source)


def _numbers(node: Node) -> Iterator[float]:
    for value in flat_numbers((*node.args, *node.kwargs.values())):
        if type(value) is int or type(value) is float:
            yield value if abs(value) < _HUGE and abs(value) != _FLOAT16_MAX else _HUGE


def does_no_more(change: Change, known: Change) -> bool:
    steps = [Counter(e.form for e in one.outline if not e.sizes_only) for one in (change, known)]
    return steps[0] <= steps[1]


def in_no_other_lines(change: Change, known: Change) -> bool:
    """One line of the model can run other operations at another size or precision."""
    lines = [{e.source for e in one.outline if e.source} for one in (change, known)]
    return bool(known.source) and known.source == change.source and lines[0] <= lines[1]


def has_no_other_numbers(change: Change, known: Change, resized: bool) -> bool:
    """With `resized`, they are of runs at different sizes, and any whole number may be a size."""
    numbers = [
        {(e.form, n) for e in one.outline for n in e.numbers if not (resized and type(n) is int)}
        for one in (change, known)
    ]
    return numbers[0] <= numbers[1]
