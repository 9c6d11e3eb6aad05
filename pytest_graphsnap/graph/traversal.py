"""Walks and slices of a list of nodes in topological order."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Generic, Literal, TypeVar

from . import ops
from .modes import KERNEL
from .node import Node
from .values import Operand, Ref, Value

Item = TypeVar("Item", bound=Hashable)


def reachable(starts: Iterable[Item], step: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """Yield `starts` and all that `step` leads to from them, each once, breadth first.

    It is lazy, so `itertools.islice` bounds the search.
    """
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for item in queue:
        yield item
        for neighbour in step(item):
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)


def post_order(starts: Iterable[Item], needs: Mapping[Item, Iterable[Item]]) -> list[Item]:
    """Return `starts` and all that they need, depth first, each after the items that it needs."""
    order: list[Item] = []
    seen: set[Item] = set()
    stack: list[tuple[Item | None, Iterator[Item]]] = [(None, iter(starts))]
    while stack:
        item, rest = stack[-1]
        for need in rest:
            if need not in seen:
                seen.add(need)
                stack.append((need, iter(needs[need])))
                break
        else:
            stack.pop()
            if item is not None:
                order.append(item)
    return order


def producers(node: Node) -> list[int]:
    """Return the indices of the nodes whose results a node reads."""
    return [operand.index for operand in node.operands if type(operand) is Ref]


def used(nodes: Iterable[Node]) -> set[int]:
    """Return the indices of the nodes whose results any of these read."""
    return {index for node in nodes for index in producers(node)}


def ancestors(
    nodes: Sequence[Node], roots: Iterable[int], excluding: Container[int] = ()
) -> set[int]:
    """Return `roots` and the nodes that they are computed from, never entering `excluding`."""
    return set(reachable(roots, lambda at: (i for i in producers(nodes[at]) if i not in excluding)))


def descendants(
    nodes: Sequence[Node], sources: Iterable[int], through_writes: bool = False
) -> set[int]:
    """Return `sources` and the nodes that are computed from them.

    With `through_writes`, a tensor that one of those writes to in place becomes a source too.
    """
    found = set(sources)
    for index, node in enumerate(nodes):
        if not found.isdisjoint(producers(node)):
            found.add(index)
            if through_writes:
                found.update(target.index for target in ops.written(node) if type(target) is Ref)
    return found


def sliced(
    nodes: Sequence[Node], kept: Iterable[int], start: int, outside: Callable[[Operand], Value]
) -> tuple[list[Node], dict[int, int]]:
    """Return the `kept` nodes, renumbered from `start`, and the new index of each.

    `outside` gives what stands for an operand that is state, or the result of a node not kept.
    """
    position = {index: at for at, index in enumerate(kept, start)}

    def moved(operand: Operand) -> Value:
        if type(operand) is Ref and operand.index in position:
            return Ref(position[operand.index], operand.item)
        return outside(operand)

    return [nodes[index].rewired(moved) for index in position], position


def without(nodes: Iterable[Node], dropped: Container[int]) -> tuple[Node, ...]:
    """Return the nodes with a no-op in place of each dropped one, so that no index changes.

    The canonical form removes the no-ops.
    """
    return tuple(
        replace(node.calling("unused"), tags=()) if index in dropped else node
        for index, node in enumerate(nodes)
    )


def without_kernels(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """As `without`, for the insides of custom operators. A constant that is read later stays."""
    inside = {at for at, node in enumerate(nodes) if KERNEL in node.modes}
    shared = inside & ancestors(nodes, set(range(len(nodes))) - inside) if inside else inside
    kept = (replace(node, modes=()) if at in shared else node for at, node in enumerate(nodes))
    return without(kept, inside - shared)


class Groups(Generic[Item]):
    """Disjoint sets, also known as union-find. An item that was never joined is alone."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """Return the representative of an item's group."""
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = grandparent = self._parents.get(parent, parent)
            item = grandparent
        return item

    def join(self, first: Item, *others: Item) -> None:
        for other in others:
            self._parents[self.find(other)] = self.find(first)


class Upstream(Generic[Item]):
    """The set of items from which a source can be reached, worked out lazily and cached.

    `step` returns True for a source, or else the items to search next. A query stops at the first
    source, so its cost does not grow with the graph.
    """

    def __init__(self, step: Callable[[Item], Literal[True] | Iterable[Item]]) -> None:
        self._step = step
        self._known: dict[Item, bool] = {}

    def __contains__(self, start: Item) -> bool:
        known, path = self._known, list[Item]()
        stack: list[Iterator[Item]] = [iter([start])]
        while stack:
            item = next(stack[-1], None)
            if item is None:
                stack.pop()
                del path[-1:]
            elif known.get(item) is not False:
                path.append(item)
                further = True if item in known else self._step(item)
                if further is True:
                    known.update(dict.fromkeys(path, True))
                    return True
                known[item] = False
                stack.append(iter(further))
        return False
