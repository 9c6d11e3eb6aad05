"""The nodes of both sides as lines of code, under names that tell their values apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby

from ...diff.group_by import group_by
from ...diff.match.matching import Matching
from ...diff.match.side import Side
from ...graph.names import identifier, path_stem
from ...graph.node import Node
from ...graph.paths import is_index, lineage, relative, within
from ...graph.syntax import fill, item_text, state_text, template
from ...graph.values import Operand, Ref, State
from .words import shorten

#: A side and a node of it. One that both sides have goes by the new side's.
_Value = tuple[Side, int]


class Names:
    """Within the lines of one module, a value has one name on both sides, and no other has it.

    Only a removed value and an added one may share a name, as they do in any diff.
    """

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._scopes: dict[str, dict[_Value, str]] = {}

    def __call__(self, side: Side, index: int, reader: str) -> str:
        if reader not in self._scopes:
            self._scopes[reader] = self._scope(reader)
        value = self._value(side, index)
        return self._scopes[reader].get(value) or self._choices(value, reader)[0]

    def _value(self, side: Side, index: int) -> _Value:
        old, new = self._matching.sides
        pair = self._matching.to_new.get(index) if side is old else None
        kept = pair is not None and old.nodes[index].op == new.nodes[pair].op
        return (new, pair) if pair is not None and kept else (side, index)

    @cached_property
    def _members(self) -> dict[tuple[Side, str], list[int]]:
        return self._by_home({self._matching.new: self._matching.new.sequence})

    @cached_property
    def _open(self) -> dict[tuple[Side, str], list[int]]:
        return self._by_home(self._matching.open)

    @staticmethod
    def _by_home(nodes: dict[Side, list[int]]) -> dict[tuple[Side, str], list[int]]:
        found: dict[tuple[Side, str], list[int]] = {}
        for side, sequence in nodes.items():
            for _, run in groupby(sequence, side.places.__getitem__):
                indices = list(run)
                found.setdefault((side, side.home(indices[0])), []).extend(indices)
        return found

    @cached_property
    def _calls_in(self) -> dict[tuple[Side, str], set[str]]:
        """The operations of each module that the file writes inline."""
        found: dict[tuple[Side, str], set[str]] = defaultdict(set)
        for side in self._matching.sides:
            for node in side.nodes:
                if node.module and not (node.calls and node.module == node.calls[-1][0]):
                    found[side, node.module].add(node.op)
        return found

    def _choices(self, value: _Value, reader: str) -> list[str]:
        """Return the names that a value can go by, from the shortest to one that is its own."""
        side, index = value
        node = side.nodes[index]
        if not node.module or node.op == "input":
            return [node.local_name]
        stems = _stems(node.module)
        full = [f"{stem}.{node.local_name}" for stem in stems]
        if self._calls_in[side, node.module] == {node.op}:  # The module does only this.
            number = _number(node)
            return [*(stem + number for stem in stems), full[-1], node.name]
        short = [node.local_name] if side.home(index) == reader else []
        return [*short, *full, node.name]

    def _strangers(self, reader: str) -> Iterator[_Value]:
        """Yield what a module's lines name besides its own new nodes, whose names are unique.

        Nodes that matching has set aside have no lines.
        """
        (old, new), to_new = self._matching.sides, self._matching.to_new
        for side in (new, old):
            own = self._open.get((side, reader), ())
            read = {o.index for at in own for o in side.nodes[at].operands if type(o) is Ref}
            yield from (self._value(side, at) for at in sorted(read) if side.home(at) != reader)
        for at in self._open.get((old, reader), ()):
            pair = to_new.get(at)
            if pair is None or new.home(pair) != reader or old.nodes[at].op != new.nodes[pair].op:
                yield self._value(old, at)

    def _scope(self, reader: str) -> dict[_Value, str]:
        """Name the values in a module's lines. A clash gets longer paths, or else `old_`."""
        new = self._matching.new
        choices = {value: self._choices(value, reader) for value in self._strangers(reader)}
        wanted = {name for its in choices.values() for name in its}
        inline = bool(self._calls_in.get((new, reader)))
        for at in self._members.get((new, reader), ()) if inline or wanted else ():
            if inline or new.nodes[at].local_name in wanted:
                choices[new, at] = self._choices((new, at), reader)
        while longer := [
            value
            for same in self._clashes({value: its[0] for value, its in choices.items()})
            for value in _to_lengthen(same, reader)
            if len(choices[value]) > 1
        ]:
            choices |= {value: choices[value][1:] for value in longer}
        names = {value: its[0] for value, its in choices.items()}
        for same in self._clashes(names):
            names |= {v: f"old_{names[v]}" for v in same if v[0] is self._matching.old}
        return names

    def _clashes(self, names: dict[_Value, str]) -> list[list[_Value]]:
        bearers = group_by(names, names.__getitem__)
        return [same for same in bearers.values() if same[1:] and not self._succeeds(same)]

    def _succeeds(self, same: list[_Value]) -> bool:
        """Whether these are a value that is gone, and a new one in its module."""
        old, new = self._matching.sides
        indices = dict(same)
        if len(same) != 2 or len(indices) != 2 or old.home(indices[old]) != new.home(indices[new]):
            return False
        return self._matching.to_old.get(indices[new], indices[old]) == indices[old]


def _to_lengthen(same: list[_Value], reader: str) -> Iterable[_Value]:
    """Return the values whose clash a longer path can end: those from other modules."""
    homes = {value: value[0].home(value[1]) for value in same}
    return [v for v in same if homes[v] != reader] if len(set(homes.values())) > 1 else ()


def _stems(module: str) -> list[str]:
    """Return "down", "mlp.down", "layers_3.mlp.down"."""
    ends = [p for p in lineage(module) if p == module or not is_index(_after(module, p))]
    steps = [path_stem(path) for path in ends]
    return [".".join(steps[at:]) for at in reversed(range(len(steps)))]


def _after(module: str, above: str) -> str:
    return relative(module, above).partition(".")[0]


def _number(node: Node) -> str:
    """Return "_1" for the second call of a module."""
    number = node.local_name.rpartition("_")[2]
    return identifier(number) if is_index(number) else ""


class Lines:
    """Writes the nodes of one side as lines of code."""

    def __init__(self, side: Side, names: Names) -> None:
        self.nodes, self._side, self._names = side.nodes, side, names

    def operand_text(self, operand: Operand, reader: int) -> str:
        """Name an operand as the node `reader` sees it."""
        if isinstance(operand, Ref):
            match self.nodes[operand.index]:  # "self.weight.grad" says more than "getattr_1".
                case Node(op="getattr", args=(State() as owner, str(attribute))):
                    return f"{self.operand_text(owner, reader)}.{attribute}"
            name = self._names(self._side, operand.index, self._side.home(reader))
            return name + item_text(operand.item)
        if within(operand.path, module := self.nodes[reader].module):
            return state_text(relative(operand.path, module))
        return "model" + state_text(operand.path)[4:]

    def call(self, index: int, reader: int | None = None) -> str:
        node, reader = self.nodes[index], index if reader is None else reader
        return fill(template(node), (self.operand_text(o, reader) for o in node.operands))

    def line(self, index: int, reader: int | None = None) -> str:
        name = self._names(self._side, index, self._side.home(index if reader is None else reader))
        call = self.call(index, reader)
        return shorten(f"{name} = {call}" if self.nodes[index].type else call)

    def returned(self) -> str:
        return self.call(self._side.sequence[-1]).removeprefix("return(").removesuffix(")")
