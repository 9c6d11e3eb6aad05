"""Compares the two ends of the call: the inputs, and the structure of the output."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...graph.model import Argument
from ...graph.syntax import input_text, value_text
from ...graph.values import (
    KEYED,
    Make,
    Operand,
    Ref,
    State,
    Value,
    collect_operands,
    items_of,
    pairs_of,
)
from ..differences import (
    ArgumentRenamed,
    ArgumentsReordered,
    Container,
    Difference,
    FlagChanged,
    InputChanged,
    OutputChanged,
    Plain,
    Slot,
)
from ..match.matching import Matching
from ..match.module_map import ModuleMap
from ..match.side import Side
from .node_diff import NodeDifferences, same_type

_INTERFACE = frozenset({"interface"})


def input_differences(matching: Matching) -> Iterator[Difference]:
    old, new = matching.sides
    for i in old.inputs:
        if i not in matching.to_new:
            yield InputChanged(kinds=_INTERFACE, before=old.nodes[i], after=None)
    renamed = {}
    for j in new.inputs:
        a, b = old.nodes[matching.to_old[j]] if j in matching.to_old else None, new.nodes[j]
        if a is None or not same_type(a.type, b.type):
            yield InputChanged(kinds=_INTERFACE, before=a, after=b)
        if a and a.args[0] != b.args[0]:
            renamed[a.args[0]] = b.args[0]
    yield from _argument_differences(old.draft.graph.arguments, new.draft.graph.arguments, renamed)


def _argument_differences(
    before: Sequence[Argument], after: Sequence[Argument], renamed: Mapping[str, str]
) -> Iterator[Difference]:
    for was, now in renamed.items():
        yield ArgumentRenamed(kinds=frozenset({"layout"}), before=was, after=now)
    first, second = (
        tuple(renamed.get(a.name, a.name) for a in side if not a.keyword)
        for side in (before, after)
    )
    if any(a != b and (a in second or b in first) for a, b in zip(first, second)):
        yield ArgumentsReordered(kinds=_INTERFACE, before=first, after=second)
    plain = {argument.name: argument.plain for argument in before if argument.plain}
    for name, value in ((argument.name, argument.plain) for argument in after):
        if value and plain.get(name, value) != value:
            yield FlagChanged(kinds=frozenset(), name=name, before=plain[name], after=value)


class Outputs:
    """What differs between the values that two graphs return, in `found`."""

    def __init__(self, nodes: NodeDifferences, modules: ModuleMap) -> None:
        matching = nodes.matching
        self.ends = matching.old.sequence[-1], matching.new.sequence[-1]
        before, after = (_slots(matching, side, modules) for side in matching.sides)
        #: The values that stand in the same place of both outputs.
        self.pairs: dict[str, tuple[Operand, Operand]] = {}
        self.found: list[OutputChanged] = []
        for path in before | after:
            a, b = before.get(path), after.get(path)
            if isinstance(a, Ref | State) and isinstance(b, Ref | State):
                self.pairs[path] = (a, b)
                if matching.same(a, b) or nodes.explained(a, b):
                    continue
            elif a == b:
                continue
            kind = "compute" if type(a) is type(b) is Ref else "interface"
            counts = all(isinstance(slot, Plain) and slot.is_count for slot in (a, b))
            where: dict[str, Any] = {"path": path, "before": a, "after": b, "sizes_only": counts}
            self.found.append(nodes.make(OutputChanged, [kind], *self.ends, **where))


def _slots(matching: Matching, side: Side, modules: ModuleMap) -> dict[str, Slot]:
    """Return one graph's output by path.

    Inner lists, such as a cache, leave out the entries of a layer that came or went with its
    weights. The table of state reports that layer.
    """
    is_old = side is matching.old
    root = modules.removed_root if is_old else modules.added_root
    tree = modules.old if is_old else modules.new

    def belongs(item: Value) -> bool:
        made = [o.index for o in collect_operands([item], []) if isinstance(o, Ref)]
        lone = (i for i in made if matching.pair_of(side, i) is None)
        in_layer = [i for i in lone if root(side.nodes[i].module) in tree.stateful]
        return not made or in_layer != made

    return dict(_flatten(side.nodes[side.sequence[-1]].args[0], "output", belongs))


def _flatten(
    value: Value, path: str, belongs: Callable[[Value], bool], depth: int = 0
) -> Iterator[tuple[str, Slot]]:
    """Yield each container and each leaf, by path."""
    if type(value) is Make and value.kind in KEYED:
        pairs = pairs_of(value)
        ordered = value.kind != "dict"
        yield path, Container(value.kind, tuple(key for key, _ in pairs if ordered))
        for key, item in pairs:
            step = Make("attr", (key,)) if ordered and type(key) is str else key
            name = (
                input_text(path, [step]) if type(key) is str else f"{path}[{value_text(key, str)}]"
            )
            yield from _flatten(item, name, belongs, depth + 1)
    elif type(value) is tuple or (type(value) is Make and value.kind in ("list", "slice")):
        yield path, Container(value.kind if isinstance(value, Make) else "tuple")
        for at, item in enumerate(item for item in items_of(value) if not depth or belongs(item)):
            yield from _flatten(item, f"{path}[{at}]", belongs, depth + 1)
    elif type(value) in (Ref, State):
        yield path, value
    else:
        yield path, Plain(value_text(value, str), type(value) is int)
