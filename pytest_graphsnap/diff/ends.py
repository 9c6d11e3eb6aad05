"""Compares the two ends of the call: the inputs, and the structure of the output."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..graph.syntax import fill, input_text, template, value_text
from ..graph.types import type_text
from ..graph.values import (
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
from .match import Matching
from .modules import ModuleMap
from .nodes import NodeFindings, same_type
from .result import Finding, Line
from .side import Side, shorten

_KIND_WORDS = {"fields": "an object", "row": "a named tuple", "dict": "a dict", "list": "a list"}


def input_findings(matching: Matching, others_differ: bool) -> list[Finding]:
    old, new = matching.old, matching.new
    lines: list[Line] = []
    found = []
    for sign, side, matched in (("-", old, matching.to_new), ("+", new, matching.to_old)):
        for index in side.sequence:
            if (node := side.nodes[index]).op == "input" and index not in matched:
                lines.append((sign, f"{template(node)}: {type_text(node.type, long=True)}"))
    renamed = {}
    for j in (j for j in new.sequence if new.nodes[j].op == "input" and j in matching.to_old):
        a, b = old.nodes[matching.to_old[j]], new.nodes[j]
        if not same_type(a.type, b.type):
            types = (type_text(node.type, long=True) for node in (a, b))
            lines.append((" ", "{}: {} -> {}".format(template(b), *types)))
        if a.args[0] != b.args[0]:
            renamed[a.args[0]] = b.args[0]
    before, after = (side.draft.graph.arguments for side in (old, new))
    for was, now in renamed.items():
        line = (" ", f"the positional argument `{was}` is now called `{now}`")
        found.append(Finding("layout", "", (line,), line, -2))
    order = [
        [renamed.get(a.name, a.name) for a in side if not a.keyword] for side in (before, after)
    ]
    if any(a != b and (a in order[1] or b in order[0]) for a, b in zip(*order)):
        lines.append((" ", "the positional arguments: ({}) -> ({})".format(*map(", ".join, order))))
    plain = {argument.name: argument.plain for argument in before if argument.plain}
    for argument in after if others_differ else ():  # Alone, another flag is another input value.
        if argument.plain and plain.get(argument.name, argument.plain) != argument.plain:
            lines.append((" ", f"{argument.name}: {plain[argument.name]} -> {argument.plain}"))
    if lines:
        found.append(Finding("interface", "", tuple(lines), "inputs", -2, title="inputs changed"))
    return found


def _flatten(
    value: Value, path: str, belongs: Callable[[Value], bool], depth: int = 0
) -> Iterator[tuple[str, Value]]:
    """Yield each container's kind and each leaf, by path."""
    if type(value) is Make and value.kind in KEYED:
        pairs = pairs_of(value)
        ordered = value.kind != "dict"
        yield path, _KIND_WORDS[value.kind] + (f" of {[k for k, _ in pairs]}" if ordered else "")
        for key, item in pairs:
            step = Make("attr", (key,)) if ordered and type(key) is str else key
            name = (
                input_text(path, [step]) if type(key) is str else f"{path}[{value_text(key, str)}]"
            )
            yield from _flatten(item, name, belongs, depth + 1)
    elif type(value) is tuple or (type(value) is Make and value.kind == "list"):
        items = items_of(value)
        yield path, "a tuple" if type(value) is tuple else "a list"
        for at, item in enumerate(item for item in items if not depth or belongs(item)):
            yield from _flatten(item, f"{path}[{at}]", belongs, depth + 1)
    else:
        yield path, value if type(value) in (Ref, State) else value_text(value, str)


def output_findings(matching: Matching, nodes: NodeFindings, modules: ModuleMap) -> list[Finding]:
    old, new = matching.old, matching.new

    def leaves(side: Side, root: Callable[[str], str | None]) -> dict[str, Value]:
        def belongs(item: Value) -> bool:
            """A layer's entry in a cache comes and goes with the layer."""
            refs = [o for o in collect_operands([item], []) if isinstance(o, Ref)]
            return not (refs and all(root(side.nodes[ref.index].module) for ref in refs))

        return dict(_flatten(side.nodes[side.sequence[-1]].args[0], "output", belongs))

    before, after = leaves(old, modules.removed_root), leaves(new, modules.added_root)

    def agree(a: Value, b: Value) -> bool:
        if type(a) is str or type(b) is str or a is None or b is None:
            return bool(a == b)
        return matching.same(a, b) or nodes.explained(a, b)

    differing = [path for path in before | after if not agree(before.get(path), after.get(path))]
    if not differing:
        return []
    whole = [(sign, "return " + _returned(side)) for sign, side in (("-", old), ("+", new))]
    if any(len(text) > 100 for _, text in whole) or whole[0][1] == whole[1][1]:
        whole = [
            (sign, f"{path}: {_leaf_text(side, found[path])}")
            for path in differing
            for sign, side, found in (("-", old, before), ("+", new, after))
            if path in found
        ]
    pairs = [(before.get(path), after.get(path)) for path in differing]
    kind = "compute" if all(type(a) is type(b) is Ref for a, b in pairs) else "interface"
    numbers = all(type(v) is str and v.isdigit() for pair in pairs for v in pair)
    ends = {"old": old.sequence[-1], "new": new.sequence[-1]}
    title = "the output changed"
    return [Finding(kind, "", tuple(whole), "output", 1.0, title=title, sizes_only=numbers, **ends)]  # type: ignore[arg-type]


def _returned(side: Side) -> str:
    node = side.nodes[side.sequence[-1]]
    return fill(template(node), (side.operand_text(o, "") for o in node.operands))[7:-1]


def _leaf_text(side: Side, leaf: str | Operand) -> str:
    if isinstance(leaf, str):
        return shorten(leaf)
    return side.nodes[leaf.index].name if isinstance(leaf, Ref) else leaf.path
