"""Describes an edit to a node, without its sizes and module paths."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache

from ...graph import ops
from ...graph.paths import relative, within, without_indices
from ...graph.traversal import producers
from ...graph.values import Operand, Ref, State
from .. import differences as d
from ..detect.node_diff import counted_tags
from ..match.module_map import layers_around
from ..match.side import role_of
from .call_splitter import CallSplitter
from .forms import Signature, module_name, type_change, unordered
from .node_context import NodeContext


class NodeForms:
    def __init__(self) -> None:
        self._around = cache(NodeContext)

    def signature(self, one: d.NodeDifference) -> Signature:
        """Return a signature that takes each number as it stands, unless it is a size."""
        name, role = type(one).__name__, role_of(one.node)
        if not isinstance(one, d.Added | d.Removed | d.Replaced | d.ArgumentChanged):
            op = one.node.op if isinstance(one, d.Rewired) else ""
            return Signature((name, op), (role, self._around_the_call(one)))
        splitter, (side, index) = CallSplitter(), one.ends[-1]
        if isinstance(one, d.ArgumentChanged):
            calls = splitter.changed_arguments(one)
        else:
            calls = tuple(splitter.whole_call(*end) for end in one.ends)
        form: Hashable = role, calls, self._around(side).submodules_read(index)
        if isinstance(one, d.Added | d.Removed):
            modes, tags = ops.counted_modes(one.node), counted_tags(one.node)
            form = form, modes, tags, _unmatched_operands(one)
        return Signature((name, one.node.op), form, tuple(splitter.numbers), tuple(splitter.sizes))

    def position(self, one: d.NodeDifference) -> Hashable:
        """Return where in its module an edit is: `q * 2` and `k * 2` differ only in this."""
        side, index = one.ends[0]
        if isinstance(one, d.Added | d.Removed):
            state = (side.draft.state.get(o.path) for o in one.node.operands if type(o) is State)
            digests = tuple(entry.digest for entry in state if entry)
            return self._around(side).operands(index), self._around(side).uses(index), digests
        if isinstance(one, d.ArgumentChanged | d.Replaced):
            return self._around(side).equal_calls_before(index)
        return one.node.op

    def _around_the_call(self, one: d.NodeDifference) -> Hashable:
        """Return the form of a difference that leaves the operation and its literals alone."""
        (old, i), (new, j) = one.ends[0], one.ends[-1]
        a, b = old.nodes[i], new.nodes[j]
        match one:
            case d.Rewired(operands=operands):
                return tuple(_rewiring(one, was, now) for was, now in operands)
            case d.Retyped():
                return type_change(a.type, b.type)
            case d.ModeChanged(lost=lost, gained=gained):
                return lost, gained
            case d.EffectsChanged():
                return counted_tags(a), counted_tags(b)
            case d.Moved():
                return module_name(a.module), module_name(b.module)
            case d.Reordered(write=write, now_before=first):
                return write is not None and new.nodes[write].op, first
            case d.OutputChanged(path=path, before=before, after=after):
                return path, self._around(old).label(before, i), self._around(new).label(after, j)
            case d.CheckChanged():
                return one.old is None, b.op, new.calls[j]
        return repr((a.args[1:], b.args[1:]))  # The old and the new outcome of a check.


def _unmatched_operands(one: d.NodeDifference) -> Hashable:
    """Return the operations of those operands that came or went too, in the same module."""
    (side, _), node = one.ends[-1], one.node
    sources = (at for at in producers(node) if one.matching.pair_of(side, at) is None)
    return unordered(side.nodes[at].op for at in sources if side.nodes[at].module == node.module)


def _rewiring(one: d.Rewired, was: Operand, now: Operand) -> Hashable:
    """Return which operand was replaced, and the old and the new one's name within the layer.

    If just one of them is from outside the layer, it gets no name: in the first layer it is the
    embedding, and in the others the layer before.
    """
    names, inside = [], []
    for (side, reader), operand in zip(one.ends, (was, now)):
        layer = ["", *layers_around(side.nodes[reader].module)][-1]
        path = operand.path if isinstance(operand, State) else side.nodes[operand.index].name
        inside.append(within(path, layer))
        name = without_indices(relative(path, layer) if inside[-1] else path)
        names.append((name, operand.item if isinstance(operand, Ref) else None))
    if any(inside):
        names = [name if is_inside else ("", None) for name, is_inside in zip(names, inside)]
    return None if ops.commutes(one.node) else one.node.operands.index(now), *names
