"""Turns a matching into findings: what was added, removed, altered, rewired or moved."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import takewhile

from ..graph import ops
from ..graph.modes import CUSTOM_GRAD, NO_GRAD, Autocast, Mode, Modes
from ..graph.node import Node
from ..graph.paths import without_indices
from ..graph.types import TensorType, Type, tensors_in, type_text
from ..graph.values import Operand, Ref, State
from ..text.annotation import tag_text
from . import arguments
from .equivalence import counted_modes, counted_tags
from .match import Matching
from .modules import GONE
from .result import Finding, Line
from .side import Side, role_of

_SHARDING = ops.words("from_local to_local redistribute full_tensor wait_tensor wait collective")
_MODE_WORDS: dict[Mode, str] = {
    NO_GRAD: "no_grad",
    CUSTOM_GRAD: "a custom autograd.Function (its own gradient)",
}
_SIZED = arguments.SIZE_KEYS | {"dtype", "pad", "length", "start"}
#: How far to look through added or removed nodes for where an operand comes from.
_REACH = 64


def same_type(a: Type, b: Type) -> bool:
    """A size that depends on values agrees with any, and so does an unknown type."""
    if a == b or "any" in (a, b):
        return True
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same_type, a, b))
    if not (isinstance(a, TensorType) and isinstance(b, TensorType)):
        return False
    sizes = len(a.shape) == len(b.shape) and all(
        x == y or None in (x, y) for x, y in zip(a.shape, b.shape)
    )
    return sizes and (a.dtype, a.layout) == (b.dtype, b.layout)


def type_kind(a: Type, b: Type) -> str:
    before, after = tensors_in(a), tensors_in(b)
    if [t.shape for t in before] != [t.shape for t in after]:
        return "shape"
    return "dtype" if [t.dtype for t in before] != [t.dtype for t in after] else "sharding"


def _only_for_its_gradient(node: Node) -> bool:
    return CUSTOM_GRAD in node.modes and node.op in ("torch.reshape", "torch.clone")


def op_kind(node: Node) -> str:
    name = ops.base_name(node.op)
    if name in _SHARDING or (
        node.op.startswith(("torch.ops.", "torch.distributed.")) and ops.collectives(node)
    ):
        return "sharding"
    if node.op in ("keep", "input"):
        return "interface"
    if name in ("detach", "detach_", "requires_grad_") or _only_for_its_gradient(node):
        return "gradient"
    return "dtype" if node.op == "Tensor.to" and "dtype" in node.kwargs else "compute"


def _modes_text(modes: Modes) -> str:
    return " and ".join(_MODE_WORDS.get(mode, str(mode).replace(":", " to ")) for mode in modes)


def _comm_text(node: Node) -> str:
    parts = [
        f"{c.name} of {c.size or 0:,} bytes in a group of {c.group}" for c in ops.collectives(node)
    ]
    return ", ".join(parts) or "none"


class NodeFindings:
    def __init__(self, matching: Matching) -> None:
        self._matching, self.old, self.new = matching, matching.old, matching.new
        #: How many results have another shape or dtype only because an operand has.
        self.followed = 0
        #: Sizes in a call that went along with its operand's.
        self.resized: list[Finding] = []
        #: Checks that came out another way.
        self.flipped: list[tuple[int, int]] = []
        self._edited: set[int] = set()
        old, new = self.old, self.new
        matched = [index for index in new.checks if index in matching.to_old]
        binding = [i for i in old.checks if i in matching.to_new or old.nodes[i].op == "branch"]
        self._idle_new = new.only_checked - new.feeding(matched) if new.checks else set()
        self._idle_old = old.only_checked - old.feeding(binding) if old.checks else set()
        self.found = [
            *self._unmatched(old, "-", matching.to_new),
            *self._unmatched(new, "+", matching.to_old),
            *(f for j in new.sequence[:-1] if j in matching.to_old for f in self._compare(j)),
        ]
        self.found += self._order()

    def _finding(
        self, kind: str, lines: list[Line], key: Hashable, old: int | None, new: int | None
    ) -> Finding:
        side, index = (self.old, old) if new is None else (self.new, new)
        assert index is not None
        node = side.nodes[index]
        module = (
            node.module if new is not None or GONE in side.places[index] else side.places[index]
        )
        source = self._source_near(index) if new is None else node.source
        role = role_of(node)
        position = side.progress[index]
        return Finding(kind, module, tuple(lines), (key, role), position, source, old=old, new=new)

    def _source_near(self, old: int) -> tuple[str, int] | None:
        """A removed node has no line any more, so point at what used it."""
        for user in self.old.draft.users.get(old, ()):
            if user in self._matching.to_new:
                return self.new.nodes[self._matching.to_new[user]].source
        return None

    def _unmatched(self, side: Side, sign: str, matched: dict[int, int]) -> Iterator[Finding]:
        idle = self._idle_old if side is self.old else self._idle_new
        for index in side.sequence:
            node = side.nodes[index]
            if index in matched or node.op == "input":
                continue
            pair = (index, None) if side is self.old else (None, index)
            if index in idle:
                if node.op in ops.CHECKS:
                    verb = "removed" if sign == "-" else "added"
                    what = (
                        node.args[0]
                        if node.op == "escape" and node.args
                        else "a check that steers nothing"
                    )
                    yield self._finding("inert", [(" ", f"{verb}: {what}")], (sign, "check"), *pair)
                continue
            lines = [(sign, side.line(index))]
            if node.tags and ops.collectives(node):
                lines.append((" ", f"collectives: {_comm_text(node)}"))
            if _only_for_its_gradient(node):
                lines.append((" ", f"in {_MODE_WORDS[CUSTOM_GRAD]}"))
            lines += self._write_remark(side, index)
            key = (sign, side.calls[index], counted_tags(node))
            found = self._finding(op_kind(node), lines, key, *pair)
            yield replace(found, sizes_only=node.op in ("torch.reshape", "Tensor.expand"))

    def _write_remark(self, side: Side, index: int) -> list[Line]:
        memory = side.draft.memory
        if index not in memory.writes or side is self.old:
            return []
        inputs = takewhile(lambda i: side.nodes[i].op == "input", side.sequence)
        given = {memory.storage(Ref(i)) for i in inputs}
        mutates = any(memory.storage(target) in given for target in memory.writes[index])
        if mutates:
            return [(" ", "this mutates the caller's input in place")]
        saved = index in side.draft.overwrites_saved
        return [(" ", "this overwrites a tensor that a backward pass may need")] * saved

    def _compare(self, j: int) -> Iterator[Finding]:
        old, new, matching = self.old, self.new, self._matching
        i = matching.to_old[j]
        a, b = old.nodes[i], new.nodes[j]
        if a.op == "input":
            return
        if old.calls[i] == "check" == new.calls[j] and a.args[1:] != b.args[1:]:
            self.flipped.append((i, j))
        pairs = matching.operand_pairs(i, j, old.keys, new.keys)
        strays = [(x, y) for x, y in pairs if not matching.same(x, y)]
        retyped = not same_type(a.type, b.type)
        altered = old.calls[i] != new.calls[j] and not arguments.close_constants(a, b)
        inherited = (retyped or altered or a.tags != b.tags) and self._resized(pairs)
        found = [*self._context(i, j, inherited)]
        rewired = [(x, y) for x, y in strays if not self.explained(x, y)]
        if altered:
            finding = self._altered(i, j)
            if finding.kind == "shape" and inherited and not rewired:
                self.resized.append(finding)
            else:
                found.insert(0, replace(finding, sizes_only=finding.sizes_only and not rewired))
        elif rewired:
            swaps = [
                (old.operand_key(x, a.module), new.operand_key(y, b.module)) for x, y in rewired
            ]
            lines = [("-", old.line(i)), ("+", new.line(j))]
            if lines[0][1] == lines[1][1]:
                was, now = _origin(old, rewired[0][0]), _origin(new, rewired[0][1])
                at = new.nodes[j].operands.index(rewired[0][1]) + 1
                lines = [(" ", lines[0][1]), (" ", f"operand {at} now comes from {now}, not {was}")]
            found.append(self._finding("compute", lines, (new.calls[j], *swaps), i, j))
        elif retyped and not found and not inherited:
            text = f"{type_text(a.type, long=True)} -> {type_text(b.type, long=True)}"
            lines = [(" ", new.line(j)), (" ", f"its result: {text}")]
            found.append(self._finding(type_kind(a.type, b.type), lines, text, i, j))
        elif retyped and not found:
            self.followed += 1
        if found:
            self._edited.add(j)
        elif old.places[i] != new.places[j]:
            text = f"`{ops.base_name(b.op)}` moved here from {a.module or 'the model itself'}"
            key = ("moved", without_indices(a.module), without_indices(b.module))
            found.append(self._finding("layout", [(" ", text)], key, i, j))
        yield from found

    def _resized(self, pairs: list[tuple[Operand, Operand]]) -> bool:
        return any(
            not same_type(self.old.draft.type_of(x), self.new.draft.type_of(y)) for x, y in pairs
        )

    def _altered(self, i: int, j: int) -> Finding:
        old, new = self.old, self.new
        a, b = old.nodes[i], new.nodes[j]
        lines = [("-", old.line(i)), ("+", new.line(j))]
        kind = op_kind(b) if op_kind(a) == op_kind(b) else "compute"
        differing = arguments.differences(a, b) if a.op == b.op else ()
        if differing:
            named = [d for d in differing if not d[0].startswith("argument ")]
            lines += [(" ", f"{name}: {before} -> {after}") for name, before, after in named[:4]]
            kind = (
                arguments.kind_of({d[0] for d in differing})
                if kind in ("compute", "dtype")
                else kind
            )
        if (i in old.draft.memory.writes) != (j in new.draft.memory.writes):
            lines += self._write_remark(new, j)
        finding = self._finding(kind, lines, (old.calls[i], new.calls[j]), i, j)
        sizes = kind in ("shape", "dtype") or arguments.only_sizes_differ(
            old.calls[i], new.calls[j]
        )
        return replace(
            finding, sizes_only=sizes and all(d[0] in _SIZED or " " in d[0] for d in differing)
        )

    def _context(self, i: int, j: int, inherited: bool) -> Iterator[Finding]:
        a, b = self.old.nodes[i], self.new.nodes[j]
        if a.modes != b.modes:
            was, now = set(counted_modes(a)), set(counted_modes(b))
            for kind in ("dtype", "gradient"):
                lost, gained = (
                    tuple(
                        sorted(
                            (m for m in modes if isinstance(m, Autocast) == (kind == "dtype")),
                            key=str,
                        )
                    )
                    for modes in (was - now, now - was)
                )
                words = [f"no longer runs under {_modes_text(lost)}"] * bool(lost)
                words += [f"now runs under {_modes_text(gained)}"] * bool(gained)
                if words:
                    text = ", and ".join(words)
                    yield self._finding(kind, [(" ", f"{self.new.line(j)} {text}")], text, i, j)
        if a.tags != b.tags and counted_tags(a) != counted_tags(b):
            lines = [(" ", self.new.line(j))]
            before, after = ops.collectives(a), ops.collectives(b)
            if before == after:
                lines.append(
                    (
                        " ",
                        " -> ".join(str(list(map(tag_text, counted_tags(n)))) for n in (a, b)),
                    )
                )
                yield self._finding("sharding" if after else "compute", lines, lines[1], i, j)
            elif inherited and [(c.name, c.group) for c in before] == [
                (c.name, c.group) for c in after
            ]:
                self.followed += 1
            else:
                lines.append((" ", f"collectives: {_comm_text(a)} -> {_comm_text(b)}"))
                yield self._finding("sharding", lines, lines[1], i, j)

    def explained(self, a: Operand, b: Operand) -> bool:
        """Whether an operand differs only because nodes were put into its path, or taken out."""
        matching = self._matching
        lost = isinstance(a, Ref) and a.index not in matching.to_new
        gained = isinstance(b, Ref) and b.index not in matching.to_old
        if not (lost or gained):
            return False
        before = self._sources(self.old, a, matching.to_new, True)
        after = self._sources(self.new, b, matching.to_old, False)
        if before is None or after is None:
            return True
        return bool(before & after) or (lost and gained and not (before or after))

    def _sources(
        self, side: Side, start: Operand, matched: dict[int, int], translate: bool
    ) -> set[Hashable] | None:
        found: set[Hashable] = set()
        pending, seen = [start], set()
        while pending:
            operand = pending.pop()
            if isinstance(operand, State):
                found.add(side.state_key(operand.path))
            elif operand.index in matched:
                found.add((matched[operand.index] if translate else operand.index, operand.item))
            elif operand.index not in seen:
                seen.add(operand.index)
                pending += side.operands[operand.index]
                if len(seen) > _REACH:
                    return None
        return found

    def _order(self) -> Iterator[Finding]:
        """Find the reads that changed sides with a write, and draws or collectives that swapped."""
        old, new, matching = self.old, self.new, self._matching
        steady_new = matching.to_old.keys() - self._edited
        steady_old = {matching.to_old[j] for j in steady_new}
        before, after = _seen_writes(old, steady_old), _seen_writes(new, steady_new)
        latest = -1.0
        for j in new.sequence:
            if j not in steady_new:
                continue
            i, text = matching.to_old[j], ""
            if before or after:
                was = {matching.to_new[write] for write in before.get(i, ())}
                if moved := was ^ after.get(j, frozenset()):
                    write = new.nodes[min(moved)].name
                    side = "before" if min(moved) in was else "after"
                    text = f"now runs {side} the in-place write {write}"
            if ops.ordered(new.nodes[j]) and ops.ordered(old.nodes[i]):
                if old.progress[i] < latest:
                    text = "now runs in another order among the random draws and collectives"
                latest = old.progress[i]
            if text:
                kind = "sharding" if ops.collectives(new.nodes[j]) else "compute"
                yield self._finding(kind, [(" ", f"{new.line(j)} {text}")], text[:14], i, j)


def _origin(side: Side, operand: Operand) -> str:
    """Name the nearest thing upstream that has a name of its own: a module, an input, a tensor."""
    start = operand
    for _ in range(_REACH):
        if isinstance(operand, State):
            return operand.path
        node = side.nodes[operand.index]
        if node.module != side.nodes[start.index].module or not node.operands:  # type: ignore[union-attr]
            return node.module or node.name
        operand = node.operands[0]
    return side.operand_text(start, "")


def _seen_writes(side: Side, steady: set[int]) -> dict[int, frozenset[int]]:
    """Return the last writes that each node sees, looking past those that are reported anyway."""
    found: dict[int, frozenset[int]] = {}
    for index, writes in side.sees.items():
        parts = ([write] if write in steady else found.get(write, ()) for write in writes)
        found[index] = frozenset(write for part in parts for write in part)
    return found
