"""Turns a flat graph into bodies: one for each distinct thing that a module call does."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph.model import Graph
from ..graph.modes import Modes
from ..graph.names import stem
from ..graph.node import Node
from ..graph.paths import relative, within
from ..graph.syntax import template
from ..graph.tags import Tags
from ..graph.types import type_text
from ..graph.values import Operand, Ref, State


class Local(NamedTuple):
    """A result of an earlier statement in the same body."""

    statement: int
    output: int
    item: tuple[int, ...]


#: An operand as a body sees it: a local, a parameter's position, or a path below `self`.
Hole = Local | int | str


class Statement(NamedTuple):
    """One node, or one call of the body numbered `callee`, whose first hole is the module."""

    text: str
    holes: tuple[Hole, ...]
    modes: Modes
    outputs: int
    callee: int = -1
    op: str = ""
    stem: str = ""
    result: str = ""
    tags: Tags = ()
    #: Below `self`, or from the root of the model where `absolute`.
    module: str = ""
    absolute: bool = False


@dataclass
class Body:
    statements: tuple[Statement, ...]
    returns: tuple[Local, ...]
    #: The module path and the arguments of each call.
    callers: list[tuple[str, list[Operand]]] = field(default_factory=list)


def fold(graph: Graph) -> list[Body]:
    """Return the bodies, each after those that it calls. The last is the model's own."""
    folder = _Folder(graph.nodes)
    folder.fold(0, 0, "")
    return folder.bodies


class _Folder:
    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.nodes = nodes
        self.bodies: list[Body] = []
        self._numbers: dict[object, int] = {}
        self._types: dict[int, str] = {id(None): ""}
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
        nodes, index = self.nodes, start
        calls = nodes[start].calls[:depth]
        statements: list[Statement] = []
        defined: dict[int, tuple[int, int]] = {}
        parameters: dict[Operand, int] = {}

        def hole(operand: Operand) -> Hole:
            if isinstance(operand, Ref):
                if operand.index >= start:
                    return Local(*defined[operand.index], operand.item)
            elif within(operand.path, path):
                return relative(operand.path, path)
            return parameters.setdefault(operand, len(parameters))

        while index < len(nodes):
            node = nodes[index]
            if node.calls == calls:
                holes = tuple([hole(operand) for operand in node.operands])
                defined[index] = (len(statements), 0)
                statements.append(self._statement(node, holes, path))
                index += 1
            elif node.calls[:depth] == calls:
                child = node.calls[depth][0]
                number, index, arguments, results, modes = self.fold(index, depth + 1, child)
                holes = tuple([hole(operand) for operand in (State(child), *arguments)])
                for position, result in enumerate(results):
                    defined[result] = (len(statements), position)
                statements.append(Statement("", holes, modes, len(results), number))
            else:
                break

        shared = statements[0].modes if depth else ()
        for statement in statements if shared else ():
            shared = tuple([mode for mode in shared if mode in statement.modes])
        if shared:
            statements = [
                s._replace(modes=tuple([m for m in s.modes if m not in shared])) for s in statements
            ]
        results = [result for result in defined if self._last_use[result] >= index]
        key = (tuple(statements), tuple([Local(*defined[result], ()) for result in results]))
        number = self._numbers.setdefault(key, len(self.bodies))
        if number == len(self.bodies):
            self.bodies.append(Body(*key))
        self.bodies[number].callers.append((path, list(parameters)))
        return number, index, list(parameters), results, shared

    def _statement(self, node: Node, holes: tuple[Hole, ...], path: str) -> Statement:
        result = self._types.get(id(node.type))
        if result is None:
            result = self._types[id(node.type)] = type_text(node.type)
        inside = within(node.module, path)
        return Statement(
            template(node), holes, node.modes, int(node.type is not None), -1, node.op, stem(node),
            result, node.tags, relative(node.module, path) if inside else node.module, not inside,
        )  # fmt: skip
