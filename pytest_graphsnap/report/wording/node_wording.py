"""Words for what differs between two nodes."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property

from ...diff.detect.arguments import sources
from ...diff.detect.node_diff import counted_modes, counted_tags
from ...diff.detect.node_kinds import only_for_its_gradient
from ...diff.differences import (
    Added,
    ArgumentChanged,
    CheckChanged,
    EffectsChanged,
    ModeChanged,
    Moved,
    NodeDifference,
    Reordered,
    Replaced,
    Retyped,
    Rewired,
)
from ...diff.judge import Judged
from ...diff.match.matching import Matching
from ...diff.match.side import Side, role_of
from ...graph import ops
from ...graph.modes import CUSTOM_GRAD, NO_GRAD, Autocast, Modes
from ...graph.node import Node, Source
from ...graph.paths import without_indices
from ...graph.types import type_text
from ...graph.values import Operand, Ref
from ...text.annotation import tag_text
from ..verdict import Line
from .finding import Finding
from .value_names import Lines, Names, origin, shorten

_FUNCTION = "a custom autograd.Function (its own gradient)"
#: The lines, and what they have in common with those of the same edit in another layer.
Worded = tuple[list[Line], Hashable]


class NodeWording:
    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        names = Names(matching)
        self.old, self.new = Lines(matching.old, names), Lines(matching.new, names)

    def finding(self, judged: Judged, one: NodeDifference) -> Finding:
        old, new = self._matching.sides
        side, index = (old, one.old) if one.new is None else (new, one.new)
        assert index is not None
        if one.old is None or one.new is None:
            lines, key = self._unmatched(one, side, index)
        else:
            lines, key = self._matched(one, one.old, one.new)
        source = self._source_near(index) if one.new is None else one.node.source
        position = (self._gaps[index] if side is old else new.order[index]) / len(new.sequence)
        key = key, role_of(one.node)
        return Finding((judged,), one.module, tuple(lines), key, position, source, about=one)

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
        """A removed node has no line any more, so point at what used it."""
        matching = self._matching
        users = (u for u in matching.old.draft.users(old) if u in matching.to_new)
        return next((matching.new.nodes[matching.to_new[user]].source for user in users), None)

    def _unmatched(self, one: NodeDifference, side: Side, index: int) -> Worded:
        node, sign = one.node, "-" if one.new is None else "+"
        text = (self.old if one.new is None else self.new).line(index)
        if isinstance(one, CheckChanged):
            what = {
                "escape": str(node.args[0]) if node.args else text,
                "branch": "a branch, whose other way is not recorded",
                "keep": text,
            }.get(node.op, "a check that steers nothing")
            return [(" ", f"{'removed' if one.new is None else 'added'}: {what}")], (sign, what)
        lines = [(sign, text)]
        lines += [(" ", f"collectives: {_collectives(node)}")] * bool(ops.collectives(node))
        lines += [(" ", f"in {_FUNCTION}")] * only_for_its_gradient(node)
        modes = _own_modes(side, index) if isinstance(one, Added) else ()
        lines += [(" ", f"under {_modes(modes)}")] * bool(modes)
        lines += self._write_remark(index) if isinstance(one, Added) else []
        return lines, (sign, side.calls[index], counted_tags(node), modes)

    def _write_remark(self, index: int) -> list[Line]:
        side = self._matching.new
        memory = side.draft.memory
        targets = set(map(memory.storage, memory.writes.get(index, ())))
        if targets and any(memory.storage(Ref(i)) in targets for i in side.inputs):
            return [(" ", "this mutates the caller's input in place")]
        saved = index in side.draft.overwrites_saved
        return [(" ", "this overwrites a tensor that a backward pass may need")] * saved

    def _matched(self, one: NodeDifference, i: int, j: int) -> Worded:
        old, new = self._matching.sides
        a, b, line = old.nodes[i], new.nodes[j], self.new.line(j)
        both = [("-", self.old.line(i)), ("+", line)]
        match one:
            case Replaced() | ArgumentChanged():
                writes = (i in old.draft.memory.writes) != (j in new.draft.memory.writes)
                more = [*_arguments(one, a, b), *(self._write_remark(j) if writes else [])]
                return both + more, (old.calls[i], new.calls[j])
            case Rewired(operands=[(was, now), *_] as operands):
                swaps = [
                    (self.old.operand_key(x, a.module), self.new.operand_key(y, b.module))
                    for x, y in operands
                ]
                shown = both if both[0][1] != line else [(" ", line)]
                # What came or went has a line of its own.
                kept = all(
                    not isinstance(o, Ref) or self._matching.pair_of(side, o.index) is not None
                    for side, o in ((old, was), (new, now))
                )
                whence = self._whence(i, j, was, now) if kept or shown is not both else []
                return shown + whence, (new.calls[j], *swaps)
            case Retyped():
                text = f"{type_text(a.type, long=True)} -> {type_text(b.type, long=True)}"
                return [(" ", line), (" ", f"its result: {text}")], text
            case ModeChanged(lost=lost, gained=gained):
                words = [f"no longer runs under {_modes(lost)}"] * bool(lost)
                words += [f"now runs under {_modes(gained)}"] * bool(gained)
                return [(" ", f"{line} {', and '.join(words)}")], (lost, gained)
            case EffectsChanged():
                text = f"collectives: {_collectives(a)} -> {_collectives(b)}"
                if ops.collectives(a) == ops.collectives(b):
                    text = " -> ".join(str(list(map(tag_text, counted_tags(n)))) for n in (a, b))
                return [(" ", line), (" ", text)], text
            case Moved():
                text = f"`{ops.base_name(b.op)}` moved here from {a.module or 'the model itself'}"
                return [(" ", text)], (
                    "moved",
                    without_indices(a.module),
                    without_indices(b.module),
                )
            case Reordered(write=int(write), now_before=first):
                text = f"now runs {'before' if first else 'after'} the in-place write"
                return [(" ", f"{line} {text} {new.nodes[write].name}")], text
            case Reordered():
                text = "now runs in another order among the random draws and collectives"
                return [(" ", f"{line} {text}")], text
        text = "a value read into Python differs, and the operations are the same"
        return [(" ", text)], text

    def _whence(self, i: int, j: int, was: Operand, now: Operand) -> list[Line]:
        """Say what an operand was and is, where names such as `add` and `add_1` do not."""
        matching, (old, new) = self._matching, self._matching.sides
        at = new.nodes[j].operands.index(now) + 1
        a, b = origin(old, was, i), origin(new, now, j)
        names = self.old.operand_text(a, i), self.new.operand_text(b, j)
        direct = self.old.operand_text(was, i), self.new.operand_text(now, j)
        if names == direct and names[0] != names[1]:
            return []
        if names[0] != names[1] and not matching.same(a, b):
            return [(" ", f"operand {at} now comes from {names[1]}, not {names[0]}")]
        calls = [
            shorten(lines.call(o.index, reader), 80) if isinstance(o, Ref) else name
            for lines, o, reader, name in zip((self.old, self.new), (was, now), (i, j), direct)
        ]
        if calls[0] != calls[1]:
            return [(" ", f"operand {at}: {calls[0]} -> {calls[1]}")]
        same_line = direct[0] == direct[1]
        return [(" ", f"operand {at} is now computed from other values")] * same_line


def _arguments(one: NodeDifference, a: Node, b: Node) -> list[Line]:
    if not isinstance(one, ArgumentChanged):
        return []
    sides = [dict(sources(node)) for node in (a, b)]
    named = [key for key in one.arguments if isinstance(key, str) or b.op == "torch.tensor"]
    return [
        (
            " ",
            "{}{}: {} -> {}".format(
                "element " * (type(key) is int),
                key,
                *(shorten(s.get(key, "default"), 80) for s in sides),
            ),
        )
        for key in named[:4]
    ]


def _own_modes(side: Side, index: int) -> Modes:
    """Return the precision and the `no_grad` that a node runs under, and its readers do not."""
    shared = {mode for user in side.readers(index) for mode in side.nodes[user].modes}
    modes = (m for m in counted_modes(side.nodes[index]) if m not in shared)
    return tuple(m for m in modes if m == NO_GRAD or isinstance(m, Autocast))


def _modes(modes: Modes) -> str:
    return " and ".join(
        f"autocast to {mode.dtype}"
        if type(mode) is Autocast
        else _FUNCTION
        if mode == CUSTOM_GRAD
        else str(mode)
        for mode in modes
    )


def _collectives(node: Node) -> str:
    parts = (
        f"{c.name} of {c.size or 0:,} bytes in a group of {c.group}" for c in ops.collectives(node)
    )
    return ", ".join(parts) or "none"
