"""Turns a flat graph into bodies: one for each distinct thing that a module call does."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ...graph.model import Graph
from ...graph.modes import Modes
from ...graph.names import stem
from ...graph.node import Node
from ...graph.syntax import template
from ...graph.tags import Tags
from ...graph.types import type_text
from ...graph.values import Operand, Ref, State


class Local(NamedTuple):
    """A result of an earlier statement in the same body."""

    statement: int
    output: int
    item: tuple[int, ...]


#: An operand as a body sees it: a local, a parameter's position, or a path below `self`.
BodyOperand = Local | int | str


class Statement(NamedTuple):
    """One node, or one call of the body numbered `callee`, whose first hole is the module."""

    text: str
    holes: tuple[BodyOperand, ...]
    modes: Modes
    outputs: int
    callee: int = -1
    op: str = ""
    result: str = ""
    tags: Tags = ()
    #: Below `self`, or from the root of the model where `absolute`.
    module: str = ""
    absolute: bool = False
    stem: str = ""


@dataclass
class Body:
    """The statements that one or more module calls run."""

    statements: tuple[Statement, ...]
    returns: list[Local]
    #: Of its first call: the first node, and those that it returns.
    start: int
    results: list[int]
    #: The module path and the arguments of each call.
    callers: list[tuple[str, list[Operand]]] = field(default_factory=list)


def fold(graph: Graph) -> list[Body]:
    """Return the bodies, each after those that it calls. The last is the model's own."""
    folder = _Folder(graph.nodes)
    folder.fold(0, 0, "")
    return folder.bodies


class _Folder:
    """Most calls repeat an earlier one, so statements are plain tuples until a body is new."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.nodes = nodes
        self.bodies: list[Body] = []
        self._numbers: dict[object, int] = {}
        self._types: dict[int, str] = {id(None): ""}
        #: By module and number of nodes: where its latest call starts, and the nodes it returns.
        self._latest: dict[tuple[str, int], tuple[int, list[int]]] = {}
        self._last_use = [0] * len(nodes)
        for index, node in enumerate(nodes):
            for operand in node.operands:
                if type(operand) is Ref:
                    self._last_use[operand.index] = index

    def fold(
        self, start: int, depth: int, path: str
    ) -> tuple[int, int, list[Operand], list[int], Modes]:
        """Fold the call that starts at a node.

        Return its body's number, where it ends, its arguments, the nodes that it returns, and the
        modes that all of it runs in.
        """
        nodes, index, types = self.nodes, start, self._types
        calls, prefix = nodes[start].calls[:depth], path and path + "."
        rows: list[tuple[Any, ...]] = []
        firsts: list[int] = []
        defined: dict[int, tuple[int, int]] = {}
        parameters: dict[Operand, int] = {}

        holes_of = partial(_holes, start, path, defined, parameters)
        while index < len(nodes):
            node = nodes[index]
            if node.calls == calls:
                if (result := types.get(id(node.type))) is None:
                    result = types[id(node.type)] = type_text(node.type)
                absolute = not (node.module == path or node.module.startswith(prefix))
                module = node.module if absolute else node.module[len(prefix) :]
                defined[index] = (len(rows), 0)
                firsts.append(index)
                rows.append(
                    (template(node), holes_of(node.operands), node.modes,
                     int(node.type is not None), -1, node.op, result, node.tags, module, absolute)
                )  # fmt: skip
                index += 1
            elif node.calls[:depth] == calls:
                child = node.calls[depth][0]
                firsts.append(index)
                number, index, arguments, results, modes = self.fold(index, depth + 1, child)
                for position, returned in enumerate(results):
                    defined[returned] = (len(rows), position)
                rows.append(("", holes_of((State(child), *arguments)), modes, len(results), number))
            else:
                break

        shared, rows = _hoist_modes(rows) if depth else ((), rows)
        results = self._results(path, start, index, defined)
        returns = tuple([defined[at] for at in results])
        number = self._numbers.setdefault((tuple(rows), returns), len(self.bodies))
        if number == len(self.bodies):
            statements = tuple([_statement(row, nodes[at]) for row, at in zip(rows, firsts)])
            self.bodies.append(
                Body(statements, [Local(*one, ()) for one in returns], start, results)
            )
        self.bodies[number].callers.append((path, list(parameters)))
        return number, index, list(parameters), results, shared

    def _results(self, path: str, start: int, end: int, defined: Collection[int]) -> list[int]:
        """Return the nodes that a call returns: those that are read after it.

        If the module's previous call ran the same operations and returned more, so does this one.
        Then the last step of a generation, whose cache nothing reads, needs no blocks of its own.
        """
        nodes, last_use = self.nodes, self._last_use
        results = [at for at in defined if last_use[at] >= end]
        before, returned = self._latest.get((path, end - start), (start, results))
        if len(returned) > len(results):
            more = [at - before + start for at in returned]
            pairs = zip(nodes[before : before + end - start], nodes[start:end])
            alike = all(a.op == b.op and type(a.type) is type(b.type) for a, b in pairs)
            if alike and set(results) <= set(more) <= set(defined):
                results = more
        self._latest[path, end - start] = (start, results)
        return results


def _holes(
    start: int,
    path: str,
    defined: dict[int, tuple[int, int]],
    parameters: dict[Operand, int],
    operands: Iterable[Operand],
) -> tuple[Any, ...]:
    """Return the operands as the call of `path` sees them. One from outside becomes a parameter."""
    holes: list[Any] = []
    prefix = path and path + "."
    for one in operands:
        if type(one) is Ref and one.index >= start:
            holes.append((*defined[one.index], one.item))
        elif type(one) is State and (one.path.startswith(prefix) or one.path == path):
            holes.append(one.path[len(prefix) :])
        else:
            holes.append(parameters.setdefault(one, len(parameters)))
    return tuple(holes)


def _hoist_modes(rows: list[tuple[Any, ...]]) -> tuple[Modes, list[tuple[Any, ...]]]:
    """Return the modes that all statements run in, and the statements without those."""
    shared: Modes = rows[0][2]
    for modes in {row[2] for row in rows} if shared else ():
        shared = tuple([mode for mode in shared if mode in modes])
    if not shared:
        return (), rows
    return shared, [(*r[:2], tuple([m for m in r[2] if m not in shared]), *r[3:]) for r in rows]


def _statement(row: tuple[Any, ...], node: Node) -> Statement:
    """Return a row as a Statement. `tuple.__new__` is faster than a named tuple's constructor."""
    holes = tuple([tuple.__new__(Local, hole) if type(hole) is tuple else hole for hole in row[1]])
    if not row[0]:
        return Statement(row[0], holes, *row[2:])
    return tuple.__new__(Statement, (row[0], holes, *row[2:], stem(node)))
