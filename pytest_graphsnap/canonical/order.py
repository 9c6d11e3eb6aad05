"""One order for independent statements and for the operands of commutative ones.

Each module call stays in one piece and is ordered by what is inside it, so equal layers come out
equal and an edit in one place moves nothing in another.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import cmp_to_key, lru_cache, partial
from typing import Any

from ..graph import ops
from ..graph.node import Calls, Node
from ..graph.paths import natural, relative, within, without_indices
from ..graph.syntax import template
from ..graph.traversal import post_order
from ..graph.values import KEYED, Make, Ref, State, Value, collect_operands, items_of, pairs_of
from .draft import Draft

#: How many pairs of ancestors a tie-break looks at before it leaves the order as it is.
_MOST_PAIRS = 64
_HERE = natural("")
#: The first part of a value's label, by which values of different kinds sort.
_OUTSIDE, _COMPUTED, _STATE, _LITERAL = range(4)
_order = lru_cache(maxsize=1024)(natural)


class CallBlock:
    """A module call: the nodes and the further calls directly in it."""

    def __init__(self, calls: Calls, parent: CallBlock | None) -> None:
        self.calls, self.parent = calls, parent
        self.path = calls[-1][0] if calls else ""
        self.items: list[Item] = []
        #: The nodes outside that it reads, in the order of their first use.
        self.needs: list[int] = []
        #: The index of its last node.
        self.last = -1


Item = int | CallBlock


class _Comparer:
    """Orders values by what produced them, looking further upstream only to break a tie."""

    def __init__(self, nodes: list[Node], calls: dict[int, Calls]) -> None:
        self._nodes, self._calls = nodes, calls

    def __call__(self, a: Value, b: Value, calls: Calls) -> int:
        first, second = self._local(a, calls), self._local(b, calls)
        if first != second:  # As nearly always.
            return -1 if first < second else 1
        return self._upstream(a, b, calls)

    def _upstream(self, a: Value, b: Value, calls: Calls) -> int:
        """Compare pairs of ancestors, breadth first, by ever more specific labels."""
        for label in (self._local, self._general, self._exact):
            queue = deque([(a, b)])
            seen: set[tuple[Value, Value]] = set()
            while queue and len(seen) < _MOST_PAIRS:
                x, y = pair = queue.popleft()
                if x == y or pair in seen:
                    continue
                seen.add(pair)
                mine, theirs = label(x, calls), label(y, calls)
                if mine != theirs:
                    return -1 if mine < theirs else 1
                if mine[0] == _COMPUTED:
                    first, second = self._nodes[x.index], self._nodes[y.index]
                    mine, theirs = (_spelling(first), x.item), (_spelling(second), y.item)
                    if mine != theirs:
                        return -1 if mine < theirs else 1
                    queue.extend(zip(first.operands, second.operands))
        return 0

    def _local(self, value: Value, calls: Calls) -> tuple[Any, ...]:
        """Return a sort key relative to the current module call. All outside values get one key."""
        path = calls[-1][0] if calls else ""
        if type(value) is Ref:
            node, around = self._nodes[value.index], self._calls[value.index]
            if around is not calls and around[: len(calls)] != calls:
                return (_OUTSIDE,)
            if node.module == path and not node.modes and node.op != "input":
                return (_COMPUTED, _HERE, node.op)
        return self._label(value, lambda p: _order(relative(p, path) if within(p, path) else p))

    def _general(self, value: Value, calls: Calls) -> tuple[Any, ...]:
        return self._label(value, without_indices)

    def _exact(self, value: Value, calls: Calls) -> tuple[Any, ...]:
        return self._label(value, natural)

    def _label(self, value: Value, place: Callable[[str], Any]) -> tuple[Any, ...]:
        if type(value) is State:
            return (_STATE, place(value.path))
        if type(value) is not Ref:
            return (_LITERAL, repr(value))
        node = self._nodes[value.index]
        if node.op == "input":
            return (_OUTSIDE, template(node))
        return (_COMPUTED, place(node.module), node.op, *map(str, node.modes))


def _spelling(node: Node) -> str:
    """Return a call's text as a sort key. A cache's slots sort by number, so that they fold."""
    text = template(node)
    return re.sub(r"\d+", lambda found: found[0].zfill(9), text) if node.op == "keep" else text


def arrange(draft: Draft, calls_of: dict[int, Calls]) -> CallBlock:
    """Sort commutative operands in `draft`, and return its calls with their items in order."""
    nodes, compare = draft.nodes, _Comparer(draft.nodes, calls_of)
    root = CallBlock((), None)
    blocks: dict[Calls, CallBlock] = {(): root}
    home: dict[int, CallBlock] = {}
    after: dict[int, list[int]] = {}
    sees, waits = draft.memory.dependencies()
    block, last_effect = root, None
    for index in draft.sequence:
        node, calls = nodes[index], calls_of[index]
        if calls is not block.calls:
            block = blocks.get(calls) or _open_block(calls, blocks)
        block.items.append(index)
        home[index] = block
        if len(node.operands) > 1 and ops.commutes(node) and _all_dense_operands(node, draft):
            node = nodes[index] = _sorted_operands(node, compare, calls)
        needs = after[index] = []
        for operand in _returned(node.args) if node.op == "return" else node.operands:
            if type(operand) is Ref:
                needs.append(operand.index)
        if index in sees or index in waits:
            readers = _sorted_nodes(waits.get(index, ()), compare, calls)
            # Not in the operands' order, which may just have changed.
            writes = _sorted_nodes(sorted(sees.get(index, ())), compare, calls)
            needs[:0] = [*writes, *readers]
        if ops.ordered(node):
            needs[:0] = [] if last_effect is None else [last_effect]
            last_effect = index
    for block in reversed(blocks.values()):  # A call was opened after the one around it.
        _arrange_block(block, nodes, home, after, compare)
    for block in blocks.values():
        block.parent = None  # No cycle is left for the collector.
    return root


def _open_block(calls: Calls, blocks: dict[Calls, CallBlock]) -> CallBlock:
    parent = blocks.get(calls[:-1]) or _open_block(calls[:-1], blocks)
    block = blocks[calls] = CallBlock(calls, parent)
    parent.items.append(block)
    return block


def _all_dense_operands(node: Node, draft: Draft) -> bool:
    """Whether all arguments are dense operands. torch adds sparse to dense, not the reverse."""
    for operand in node.operands:
        if (tensor := draft.tensor(operand)) and tensor.layout and not tensor.strided:
            return False
    return len(node.operands) == len(node.args)


def _sorted_operands(node: Node, compare: _Comparer, calls: Calls) -> Node:
    if len(node.args) == 2:
        a, b = node.args
        return node.calling(node.op, b, a) if compare(a, b, calls) > 0 else node
    key = cmp_to_key(partial(compare, calls=calls))
    return node.calling(node.op, *sorted(node.args, key=key))


def _sorted_nodes(indices: Collection[int], compare: _Comparer, calls: Calls) -> list[int]:
    if len(indices) < 2:
        return list(indices)
    key = cmp_to_key(partial(compare, calls=calls))
    return sorted(indices, key=lambda index: key(Ref(index)))


def _returned(values: Iterable[Value]) -> list[Any]:
    """Return the operands of an output, with the items of each dict sorted by key."""
    found: list[Any] = []
    for value in values:
        if type(value) is Make and value.kind in KEYED:
            found += _returned(v for _, v in sorted(pairs_of(value), key=lambda p: repr(p[0])))
        elif type(value) in (Make, tuple):
            found += _returned(items_of(value))
        else:
            collect_operands([value], found)
    return found


def _arrange_block(
    block: CallBlock,
    nodes: list[Node],
    home: dict[int, CallBlock],
    after: dict[int, list[int]],
    compare: _Comparer,
) -> None:
    """Order a block's items. `home` has each node's block, and `after` the nodes it follows."""
    depth = len(block.calls)
    inner: dict[Item, list[Item]] = {}
    outer: dict[Item, list[int]] = {}
    for item in block.items:
        inside, outside = inner[item], outer[item] = [], []
        for need in after[item] if isinstance(item, int) else item.needs:
            where: Any = home[need]
            if where is block:
                inside.append(need)
                continue
            while len(where.calls) > depth + 1:
                where = where.parent
            if where.parent is block:
                inside.append(where)
            else:
                outside.append(need)
    if len(block.items) > 1:
        needed = {need for needs in inner.values() for need in needs}
        block.items = post_order(_starts(block, needed, nodes, compare), inner)
    block.needs = list(dict.fromkeys([need for item in block.items for need in outer[item]]))
    last = block.items[-1]
    block.last = last if isinstance(last, int) else last.last


def _starts(
    block: CallBlock, needed: set[Item], nodes: list[Node], compare: _Comparer
) -> list[Item]:
    """Return the roots of the depth-first order: inputs, checks as they ran, then results."""
    inputs: list[Item] = []
    checks: list[Item] = []
    returns: list[Item] = []
    reductions: list[Item] = []
    results: dict[int, Item] = {}
    for item in block.items:
        op = nodes[item].op if isinstance(item, int) else ""
        if op == "input":
            inputs.append(item)
        elif op in ops.CHECKS:
            checks.append(item)
        elif op == "collective":  # A wrapper gathers before the work, and reduces after it.
            reduces = any("reduce" in c.name for c in ops.collectives(nodes[item]))  # type: ignore[index]
            (reductions if reduces else checks).append(item)
        elif op == "return":
            returns.append(item)
        elif item not in needed:
            results[item if isinstance(item, int) else item.last] = item
    ordered = [results[index] for index in _sorted_nodes(results, compare, block.calls)]
    return [*inputs, *checks, *returns, *ordered, *reductions]
