"""The module tree with its parameter counts, in which equal layers are one branch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from ...graph.model import Entry, Graph
from ...graph.ops import base_name
from ...graph.paths import fold, is_index, last_part, lineage, matches, natural, parent_of
from ...graph.syntax import template
from ..schema import Change
from ..wording.words import count

_MOST_OPERATIONS = 3


class Branch(TypedDict):
    name: str
    #: Counts and operations, in words.
    facts: str
    #: "added", "removed", "changed", "within" (something below it changed) or "".
    mark: str
    children: list[Branch]


@dataclass
class _Module:
    #: In the module and all below it, before and after.
    parameters: list[int] = field(default_factory=lambda: [0, 0])
    state: dict[str, Entry] = field(default_factory=dict)
    operations: list[str] = field(default_factory=list)
    calls: list[Hashable] = field(default_factory=list)
    children: list[str] = field(default_factory=list)
    mark: str = ""


def graph_tree(graph: Graph, focus: Sequence[str] = ()) -> Branch:
    """With a focus, the tree has only those modules and the way to them."""
    paths = graph.modules()
    if focus:
        paths = {above for path in paths if matches(path, focus) for above in lineage(path)}
    return _grow(_modules(graph, graph, paths))


def diff_tree(old: Graph, new: Graph, changes: Sequence[Change]) -> Branch:
    before, after = old.modules(), new.modules()
    modules = _modules(old, new, before | after)
    for path in (path for change in changes for path in change.modules):
        for above in ("", *lineage(path)):
            if above in modules and modules[above].mark != "changed":
                modules[above].mark = "changed" if above == path else "within"
    for path in before ^ after:
        modules[path].mark = "added" if path in after else "removed"
        for above in ("", *lineage(parent_of(path))):
            modules[above].mark = modules[above].mark or "within"
    return _grow(modules)


def _modules(old: Graph, new: Graph, paths: Iterable[str]) -> dict[str, _Module]:
    """Siblings are in the order in which they run, and those that do not run come last."""
    running = dict.fromkeys(node.module for node in new.nodes)
    first = {p: at for at, p in enumerate(dict.fromkeys(p for m in running for p in lineage(m)))}
    order = sorted(paths, key=lambda path: (first.get(path, len(first)), natural(path)))
    modules = {path: _Module() for path in ("", *order)}
    for path in order:
        modules[parent_of(path)].children.append(path)
    for side, graph in enumerate((old, new)):
        for path, size in graph.parameter_sizes().items():
            for above in ("", *lineage(parent_of(path))):
                if above in modules:
                    modules[above].parameters[side] += size
    for path, entry in new.state.items():
        if module := modules.get(parent_of(path)):
            module.state[last_part(path)] = entry
    for node in new.nodes:
        if node.op not in ("input", "return") and (module := modules.get(node.module)):
            module.operations.append(base_name(node.op))
            module.calls.append((template(node), node.type))
    return modules


def _grow(modules: dict[str, _Module]) -> Branch:
    """Build the tree from its leaves. Numbered siblings with equal contents become one branch."""
    branches: dict[str, Branch] = {}
    kinds: dict[Hashable, int] = {}
    kind_of: dict[str, int] = {}
    for path in sorted(modules, key=lambda path: -len(lineage(path))):
        module = modules[path]
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for child in module.children:
            alike[kind_of[child] if is_index(branches[child]["name"]) else child].append(child)
        children = [_stack([branches[child] for child in group]) for group in alike.values()]
        facts = _facts(module)
        below = tuple((branches[child]["name"], kind_of[child]) for child in module.children)
        key = facts, module.mark, tuple(module.calls), frozenset(module.state.items()), below
        kind_of[path] = kinds.setdefault(key, len(kinds))
        name = last_part(path) or "(model)"
        branches[path] = Branch(name=name, facts=facts, mark=module.mark, children=children)
    return branches[""]


def _stack(layers: list[Branch]) -> Branch:
    first = layers[0]
    if len(layers) == 1:
        return first
    facts = f"{len(layers):,} equal layers" + (
        f", each: {first['facts']}" if first["facts"] else ""
    )
    return {**first, "name": fold(layer["name"] for layer in layers)[0], "facts": facts}


def _facts(module: _Module) -> str:
    before, after = module.parameters
    facts = [count(after, "parameter")] if after else []
    if before != after and module.mark != "added":
        gone = module.mark == "removed"
        facts = [count(before, "parameter") if gone else f"{before:,} -> {after:,} parameters"]
    for name, entry in module.state.items():
        if entry.tied:
            facts.append(f"{name} tied to {entry.tied}")
        if entry.frozen:
            facts.append(f"{name} frozen")
        if entry.unreached:
            facts.append(f"{name} gets no gradient")
    operations = module.operations
    if len(operations) > _MOST_OPERATIONS:
        facts.append(count(len(operations), "own operation"))
    elif operations:
        facts.append(" ".join(operations))
    return ", ".join(facts)
