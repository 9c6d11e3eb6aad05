"""Words for what differs between two nodes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import zip_longest

from ...diff import differences as d
from ...diff.detect.arguments import sources
from ...diff.detect.node_diff import counted_tags
from ...diff.detect.node_kinds import only_for_its_gradient
from ...diff.judge import Judged
from ...diff.match.matching import Matching
from ...diff.match.side import Side
from ...graph import ops
from ...graph.modes import CUSTOM_GRAD, NO_GRAD, Autocast, Modes
from ...graph.node import Node, Source
from ...graph.types import type_text
from ...graph.values import Operand, Ref, State
from ...text.annotation import tag_text
from ..schema import Line
from .finding import Finding, remarks
from .value_names import Lines, Names
from .words import shorten

_FUNCTION = "a custom autograd.Function (its own gradient)"
_ONE_SIDE = (
    "the other side of this branch was never recorded, so it cannot be compared; where a mask "
    "decides, `vary=True` records it"
)
_MOST_ARGUMENTS = 4
_LONGEST_ARGUMENT = 80
#: How far upstream to look for where an operand comes from.
_REACH = 64


class NodeWording:
    """Words the differences between the nodes of two matched graphs."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        names = Names(matching)
        self.old, self.new = Lines(matching.old, names), Lines(matching.new, names)

    def finding(self, judged: Judged, one: d.NodeDifference) -> Finding:
        new, (side, index) = self._matching.new, one.ends[-1]
        if one.old is None or one.new is None:
            lines = self._unmatched(one, side, index)
        else:
            lines = self._matched(one, one.old, one.new)
        source = one.node.source if side is new else self._source_near(index)
        order = (new.order[index] if side is new else self._gaps[index]) / len(new.sequence)
        return Finding((judged,), one.module, lines, order, source)

    @cached_property
    def _gaps(self) -> dict[int, float]:
        """Where each removed node would stand among the new ones: after the last that stayed."""
        matching, found, last = self._matching, dict[int, float](), 0
        for at, index in enumerate(matching.old.sequence):
            if index in matching.to_new:
                last = matching.new.order[matching.to_new[index]]
            else:
                found[index] = last + at / len(matching.old.sequence)
        return found

    def _source_near(self, old: int) -> Source | None:
        """Return the line of what used a removed node, which has no line any more."""
        matching = self._matching
        users = (u for u in matching.old.draft.users(old) if u in matching.to_new)
        return next((matching.new.nodes[matching.to_new[user]].source for user in users), None)

    def _unmatched(self, one: d.NodeDifference, side: Side, index: int) -> tuple[Line, ...]:
        node, removed = one.node, one.new is None
        text = (self.old if removed else self.new).line(index)
        if isinstance(one, d.CheckChanged):
            what = {
                "escape": str(node.args[0]) if node.args else text,
                "branch": "a branch, whose other way is not recorded",
                "keep": text,
            }.get(node.op, "a check that steers nothing")
            return remarks([f"{'removed' if removed else 'added'}: {what}"])
        said = []
        if ops.collectives(node):
            said.append(f"collectives: {_collectives(node)}")
        if only_for_its_gradient(node):
            said.append(f"in {_FUNCTION}")
        if node.op == "branch":
            said.append(_ONE_SIDE)
        if not removed:
            if modes := _own_modes(side, index):
                said.append(f"under {_modes(modes)}")
            said += self._on_write(index)
        return ("-" if removed else "+", text), *remarks(said)

    def _on_write(self, index: int) -> Iterator[str]:
        """Say what is wrong with a new in-place write."""
        side = self._matching.new
        memory = side.draft.memory
        targets = set(map(memory.storage, memory.writes.get(index, ())))
        if targets and any(memory.storage(Ref(i)) in targets for i in side.inputs):
            yield "this mutates the caller's input in place"
        elif index in side.draft.overwrites_saved:
            yield "this overwrites a tensor that a backward pass may need"

    def _matched(self, one: d.NodeDifference, i: int, j: int) -> tuple[Line, ...]:
        old, new = self._matching.sides
        was, now = self.old.line(i), self.new.line(j)
        if isinstance(one, d.Replaced | d.ArgumentChanged):
            said = list(_arguments(one)) if isinstance(one, d.ArgumentChanged) else []
            if (i in old.draft.memory.writes) != (j in new.draft.memory.writes):
                said += self._on_write(j)
            return ("-", was), ("+", now), *remarks(said)
        if isinstance(one, d.Rewired):
            a, b = one.operands[0]
            if was == now:
                return remarks([now, *self._whence(i, j, a, b)])
            # An operand that came or went has a line of its own.
            kept = self._is_kept(old, a) and self._is_kept(new, b)
            return ("-", was), ("+", now), *remarks(self._whence(i, j, a, b) if kept else ())
        return remarks(_context(one, old.nodes[i], now))

    def _is_kept(self, side: Side, operand: Operand) -> bool:
        return isinstance(operand, State) or self._matching.pair_of(side, operand.index) is not None

    def _whence(self, i: int, j: int, was: Operand, now: Operand) -> list[str]:
        """Say what an operand was and is, where names such as `add` and `add_1` do not."""
        matching, (old, new) = self._matching, self._matching.sides
        operands = list(zip_longest(old.nodes[i].operands, new.nodes[j].operands))
        in_place = (was, now) in operands  # A tensor may be read twice, as in `x * x`.
        at = 1 + (operands.index((was, now)) if in_place else new.nodes[j].operands.index(now))
        # Name them by what they are views of; failing that, by the calls that made them.
        a, b = _origin(old, was, i), _origin(new, now, j)
        names = self.old.operand_text(a, i), self.new.operand_text(b, j)
        direct = self.old.operand_text(was, i), self.new.operand_text(now, j)
        if names == direct and names[0] != names[1]:
            return []
        if names[0] != names[1] and not matching.same(a, b):
            return [f"operand {at} now comes from {names[1]}, not {names[0]}"]
        calls = [
            shorten(lines.call(o.index, reader), _LONGEST_ARGUMENT) if isinstance(o, Ref) else name
            for lines, o, reader, name in zip((self.old, self.new), (was, now), (i, j), direct)
        ]
        if calls[0] != calls[1]:
            return [f"operand {at}: {calls[0]} -> {calls[1]}"]
        return [f"operand {at} is now computed from other values"] if direct[0] == direct[1] else []


def _origin(side: Side, operand: Operand, reader: int) -> Operand:
    """Follow first operands upstream, to the first that the reader's own module did not compute."""
    for _ in range(_REACH):
        if isinstance(operand, State):
            break
        node = side.nodes[operand.index]
        if node.module != side.nodes[reader].module or not node.operands:
            break
        operand = node.operands[0]
    return operand


def _context(one: d.NodeDifference, a: Node, line: str) -> list[str]:
    """Word a difference that leaves the call as it is. `a` is the old node, `line` the new one."""
    b = one.node
    match one:
        case d.Retyped() if a.type == b.type:
            return [line, "it reads the bits of another dtype"]
        case d.Retyped():
            was, now = type_text(a.type, long=True), type_text(b.type, long=True)
            return [line, f"its result: {was} -> {now}"]
        case d.ModeChanged(lost=lost, gained=gained):
            ways = {"no longer": lost, "now": gained}
            said = (f"{way} runs under {_modes(modes)}" for way, modes in ways.items() if modes)
            return [f"{line} {', and '.join(said)}"]
        case d.EffectsChanged() if ops.collectives(a) != ops.collectives(b):
            return [line, f"collectives: {_collectives(a)} -> {_collectives(b)}"]
        case d.EffectsChanged():
            tags = (", ".join(map(tag_text, counted_tags(node))) or "none" for node in (a, b))
            return [line, "its tags: {} -> {}".format(*tags)]
        case d.Moved():
            return [f"`{ops.base_name(b.op)}` moved here from {a.module or 'the model itself'}"]
        case d.Reordered(write=int(write), now_before=first):
            name = one.matching.new.nodes[write].name
            return [f"{line} now runs {'before' if first else 'after'} the in-place write {name}"]
        case d.Reordered():
            return [f"{line} now runs in another order among the random draws and collectives"]
    return ["a value read into Python differs, and the operations are the same"]


def _arguments(one: d.ArgumentChanged) -> Iterator[str]:
    """Name the keywords that differ, and the elements of a written-out tensor."""
    sides = [sources(side.nodes[index]) for side, index in one.ends]
    named = [key for key in one.arguments if isinstance(key, str) or one.node.op == "torch.tensor"]
    for key in named[:_MOST_ARGUMENTS]:
        was, now = (shorten(side.get(key, "default"), _LONGEST_ARGUMENT) for side in sides)
        yield f"{key if isinstance(key, str) else f'element {key}'}: {was} -> {now}"


def _own_modes(side: Side, index: int) -> Modes:
    """Return the precision and the `no_grad` that a node runs under, and its readers do not."""
    shared = {mode for user in side.readers(index) for mode in side.nodes[user].modes}
    modes = (m for m in ops.counted_modes(side.nodes[index]) if m not in shared)
    return tuple(m for m in modes if m == NO_GRAD or isinstance(m, Autocast))


def _modes(modes: Modes) -> str:
    return " and ".join(map(_mode, modes))


def _mode(mode: object) -> str:
    if type(mode) is Autocast:
        return f"autocast to {mode.dtype}"
    return _FUNCTION if mode == CUSTOM_GRAD else str(mode)


def _collectives(node: Node) -> str:
    parts = (
        f"{c.name} of {c.size or 0:,} bytes in a group of {c.group}" for c in ops.collectives(node)
    )
    return ", ".join(parts) or "none"
