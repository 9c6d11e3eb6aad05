"""Tells a statement that only checks a value from one that branches on it."""

from __future__ import annotations

import ast
import inspect
import linecache
import textwrap
from functools import lru_cache
from types import CodeType

from ..pytorch.frames import testing_frame

_REPORTING = ("print", "warn", "warning", "warning_once", "info", "debug", "error")


def only_asserts() -> bool:
    """Whether the statement that is testing a value can do nothing but raise or report."""
    frame = testing_frame()
    return frame.f_lineno in _asserting_lines(frame.f_code)


@lru_cache(maxsize=256)
def _asserting_lines(code: CodeType) -> frozenset[int]:
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        tree = ast.parse(textwrap.dedent("".join(inspect.getblock(lines))))
    except Exception:  # No source, or a fragment. A branch is the safe reading.
        return frozenset()
    found: set[int] = set()
    for node in ast.walk(tree):
        guard = isinstance(node, ast.If) and not node.orelse and _harmless(node.body)
        if isinstance(node, ast.Assert | ast.If) and (guard or isinstance(node, ast.Assert)):
            found.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return frozenset(line + code.co_firstlineno - 1 for line in found)


def _harmless(body: list[ast.stmt]) -> bool:
    def reports(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Call(func=ast.Name(name) | ast.Attribute(attr=name))):
                return name in _REPORTING
        return False

    return isinstance(body[-1], ast.Raise) or all(map(reports, body))
