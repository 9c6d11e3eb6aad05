"""Counts what a file unfolds to, and stops at the limits."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..graph.paths import parent_of
from . import limits

#: A comment or blank space, a string, or any other token.
_TOKEN = re.compile(
    r"""(?P<free>(?:\#[^\n]*+\s*+|\s++))|(?P<code>[rR]?[fFtT][rR]?)?"""
    r"""(?P<quote>\"\"\"|'''|"|')(?:[^"'\\]++|\\.|(?!(?P=quote))["'])*+(?P=quote)?|\w++|.""",
    re.DOTALL,
)


class Malformed(Exception):
    def __init__(self, where: ast.AST | int, cause: str) -> None:
        self.line: int = where if isinstance(where, int) else getattr(where, "lineno", 1)
        self.cause = cause

    @staticmethod
    @contextmanager
    def at(where: ast.AST) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise Malformed(where, str(error)[:200]) from None


class TooLarge(Malformed):
    def __init__(self, where: ast.AST | int, limit: int, what: str) -> None:
        super().__init__(where, f"the snapshot is past the limit of {limit:,} {what}")


def row_size(text: str) -> float:
    """Return the size of a table's row. It may list numbers, which are compared one by one."""
    return limits.ROW + (len(text) >> 4) * limits.VALUE


class ReadBudget:
    """What is left of the limits, for one file."""

    def __init__(self) -> None:
        self._left = float(limits.MAX_SIZE)
        self._modules = {""}

    @property
    def max_statements(self) -> int:
        return limits.MAX_STEPS

    def check_tokens(self, text: str) -> None:
        """Bound the memory of `ast.parse`. An f-string holds code, so each character counts."""
        count, most = 0, limits.MAX_TOKENS
        for token in _TOKEN.finditer(text) if len(text) > most else ():
            count += len(token[0]) if token["code"] else not token["free"]
            if count > most:
                raise TooLarge(text.count("\n", 0, token.start()) + 1, most, "tokens")

    def check_steps(self, steps: int, where: ast.AST) -> None:
        if steps > self.max_statements:
            raise TooLarge(where, self.max_statements, "statements")

    def check(self, size: float, where: ast.AST) -> None:
        """Refuse work that is known to be too much, before it is begun."""
        if size > self._left:
            what = "nodes, towards which its tensors, modules, arguments and paths count too"
            raise TooLarge(where, limits.MAX_SIZE, what)

    def spend(self, size: float, where: ast.AST) -> None:
        self._left -= size
        if self._left < 0:
            self.check(0, where)

    def check_nodes(self, count: int, where: ast.AST) -> None:
        """Refuse a graph that is known to have so many nodes, before any is built."""
        self.check(count, where)

    def spend_node(self, index: int, where: ast.AST) -> None:
        self.spend(1, where)

    def spend_tensors(self, count: int, text: str, where: ast.AST) -> None:
        """Count the tensors that one row of STATE stands for."""
        self.spend(min(count, 2**64) * row_size(text), where)

    def check_length(self, path: str, where: ast.AST) -> None:
        if len(path) > limits.MAX_PATH:
            raise TooLarge(where, limits.MAX_PATH, "characters in one path")

    def spend_path(self, path: str, where: ast.AST, times: int = 1) -> None:
        self.check_length(path, where)
        parts = path.count(".") + 1
        if parts > limits.MAX_DEPTH:
            raise TooLarge(where, limits.MAX_DEPTH, "parts in one path")
        self.spend(times * (parts * limits.PATH_PART + len(path) * limits.PATH_CHARACTER), where)

    def meet_module(self, path: str, where: ast.AST) -> None:
        """Count a module and those above it, each the first time."""
        while path not in self._modules:
            self.spend_path(path, where)
            self.spend(limits.MODULE, where)
            self._modules.add(path)
            path = parent_of(path)
