"""Cuts a graph down to some of its submodules, for `focus=`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import SettingsError, suggest
from ..graph import ops
from ..graph.model import Argument, Entry, Graph
from ..graph.names import RESERVED, Namer, identifier
from ..graph.node import Node
from ..graph.paths import covers, matches, natural
from ..graph.snapshot import Recording, Snapshot
from ..graph.tags import Flag
from ..graph.traversal import sliced
from ..graph.values import ELLIPSIS, Make, Operand, Ref, State, Value, keyed
from .form import canonical_snapshot

#: The tags of the `keep` nodes by which capture marks a focused module's arguments and results.
_MARKS = ((Flag.BY_POSITION,), (Flag.BY_NAME,), (Flag.RESULT,))


def check_focus(graph: Graph, globs: Sequence[str]) -> None:
    modules = sorted(graph.modules(), key=lambda path: (path.count("."), natural(path)))
    for glob in globs:
        if not any(matches(path, [glob]) for path in modules):
            raise SettingsError(
                f"focus {glob!r} matches no module that runs an operation or holds a tensor. "
                + suggest(glob, modules)
            )


def focused(snapshot: Snapshot, globs: Sequence[str]) -> Snapshot:
    """Return a snapshot of only these submodules. The values that cross become its interface."""
    graph = snapshot.graph
    check_focus(graph, globs)
    running = {n.module for n in graph.nodes if not (_is_mark(n) or _is_structure_only(n))}
    for glob in globs:
        if not any(covers(path, [glob]) for path in running):
            raise SettingsError(
                f"focus {glob!r} matches only modules that run no operation in this call, so it "
                "would pin nothing. Name the module that uses them. An exported program shows its "
                "modules only if it is passed without inputs."
            )
    recordings = tuple(_focused(recording, globs) for recording in snapshot.recordings)
    options = replace(snapshot.options, focus=tuple(sorted(set(globs))))
    return canonical_snapshot(replace(snapshot, recordings=recordings, options=options))


def _focused(whole: Recording, globs: Sequence[str]) -> Recording:
    part = _part(whole.forward, globs)
    joint = whole.joint and _part(whole.joint, globs, as_dict=True)
    nodes = (*part.nodes, *(joint.nodes if joint else ()))
    read = {o.path for node in nodes for o in node.operands if isinstance(o, State)}
    state = {p: e for p, e in whole.state.items() if p in read or matches(p, globs)}
    numerics = whole.numerics and replace(
        whole.numerics, samples=tuple(s for s in whole.numerics.samples if matches(s.path, globs))
    )
    step = whole.step and whole.step.renamed(lambda path: path if matches(path, globs) else None)
    cut = Recording(part, joint, numerics, step=step, measures=whole.measures.within(globs))
    return cut.with_state(_tied_to_the_rest(state, whole.state))


def _tied_to_the_rest(part: dict[str, Entry], whole: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return `part`, with each tensor that is shared with the rest of the model tied to it."""
    outside: dict[str, str] = {}
    for path in sorted(whole.keys() - part.keys(), key=natural):
        outside.setdefault(whole[path].tied or path, path)
    return {p: replace(e, tied=outside.get(e.tied or p, e.tied)) for p, e in part.items()}


def _part(graph: Graph, globs: Sequence[str], as_dict: bool = False) -> Graph:
    """Return the graph of the focused modules alone. A joint graph returns a dict."""
    chosen = {path: covers(path, globs) for path in {n.module for n in graph.nodes}}
    inside = [chosen[node.module] and not _is_mark(node) for node in graph.nodes]
    kept = [index for index, yes in enumerate(inside) if yes]
    by_module = sorted(kept, key=lambda index: natural(graph.nodes[index].module))
    marks = sorted(filter(_is_mark, graph.nodes), key=lambda n: (natural(n.module), n.calls, n.uid))
    results = _results(graph, inside, by_module, marks)
    entering = _arguments([*_reads(graph, by_module), *results], marks, inside)
    inputs = [
        Node("input", (argument.name,), {}, graph.type_of(ref) or "any")
        for ref, argument in entering.items()
    ]
    as_input: dict[Operand, Value] = {ref: Ref(at) for at, ref in enumerate(entering)}

    def from_outside(operand: Operand) -> Value:
        # A value that is no input is only passed along.
        return operand if type(operand) is State else as_input.get(operand, ELLIPSIS)

    values = tuple(ref for _, ref in results)
    end = Node(
        "return", (keyed("dict", enumerate(values)) if as_dict else Make("list", values),), {}
    )
    nodes, _ = sliced((*graph.nodes, end), [*kept, len(graph.nodes)], len(inputs), from_outside)
    return replace(graph, nodes=(*inputs, *nodes), arguments=tuple(entering.values()))


def _reads(graph: Graph, indices: list[int]) -> list[tuple[str, Ref]]:
    """Return the results that these nodes read, each with the module that reads it."""
    readers = (graph.nodes[at] for at in indices if not _is_structure_only(graph.nodes[at]))
    return [(node.module, ref) for node in readers for ref in ops.value_refs(node)]


def _is_mark(node: Node) -> bool:
    return node.op == "keep" and node.tags in _MARKS


def _is_structure_only(node: Node) -> bool:
    """Whether a `keep` only records the structure of a call's arguments, and reads no value."""
    return node.op == "keep" and (Flag.GIVEN in node.tags or type(node.args[1]) is not Ref)


def _results(
    graph: Graph, inside: list[bool], by_module: list[int], marks: list[Node]
) -> list[tuple[str, Ref]]:
    """Return each value that leaves the focus, with its module. Returned values come first.

    A module's only result is left out if nothing but another focused module takes it.
    """
    leaving: dict[int, set[Ref]] = defaultdict(set)
    for node, yes in zip(graph.nodes, inside):
        for ref in () if yes or _is_mark(node) else ops.value_refs(node):
            leaving[ref.index].add(ref)
    handed_on = {mark.args[1] for mark in marks if Flag.RESULT not in mark.tags}
    returned = [mark for mark in marks if Flag.RESULT in mark.tags]
    returned.sort(key=lambda mark: (natural(mark.module), mark.calls, natural(mark.args[0])))
    counts = Counter((mark.module, mark.calls) for mark in returned)
    found = [
        (mark.module, ref)
        for mark in returned
        if (ref := mark.args[1]) not in handed_on
        or ref in leaving[ref.index]
        or counts[mark.module, mark.calls] > 1
    ]
    known = {ref for _, ref in found}
    for index in by_module:
        others = sorted(leaving.get(index, set()) - known, key=lambda ref: ref.item)
        found += [(graph.nodes[index].module, ref) for ref in others]
    return found


def _arguments(
    reads: list[tuple[str, Ref]], marks: list[Node], inside: list[bool]
) -> dict[Ref, Argument]:
    """Return the values that enter the focus, each named after the argument that it came in by.

    Two values that trade places then show as a change.
    """
    needed = [(module, ref) for module, ref in reads if not inside[ref.index]]
    namer, used = Namer(RESERVED), {ref for _, ref in needed}
    found: dict[Ref, Argument] = {}
    for mark in marks:
        name, ref = mark.args
        # An unused positional argument stays, or the next one would look like a rename of it.
        wanted = Flag.BY_POSITION in mark.tags or (Flag.BY_NAME in mark.tags and ref in used)
        if wanted and not inside[ref.index] and ref not in found:
            label = namer(identifier(f"{mark.module[-35:]}.{name[-24:]}"))
            found[ref] = Argument(label, Flag.BY_NAME in mark.tags)
    for module, ref in needed:
        if ref not in found:
            found[ref] = Argument(namer(identifier(module[-50:]) + "_in"))
    return dict(sorted(found.items(), key=lambda pair: pair[1].keyword))
