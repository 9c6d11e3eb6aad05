"""Tells a statement that only checks a value from one that branches on it."""

from __future__ import annotations

import ast
from functools import lru_cache
from types import CodeType

from ..model.source_code import syntax_tree
from ..pytorch.frames import testing_frame

_REPORTING = ("print", "warn", "warning", "warning_once", "info", "debug", "error")


def only_asserts() -> bool:
    """Return whether the statement that is testing a value is one that `is_assertion` accepts."""
    frame = testing_frame()
    return frame.f_lineno in _asserting_lines(frame.f_code)


def is_assertion(node: ast.AST) -> bool:
    """Return whether a node is an `assert`, or a lone `if` that ends by raising or only reports."""
    if isinstance(node, ast.If) and not node.orelse:
        return isinstance(node.body[-1], ast.Raise) or all(map(_reports, node.body))
    return isinstance(node, ast.Assert)


@lru_cache(maxsize=256)
def _asserting_lines(code: CodeType) -> frozenset[int]:
    """Return the lines of the assertions' tests. Without source there are none, which is safe."""
    found: set[int] = set()
    for node in ast.walk(tree) if (tree := syntax_tree(code)) else ():
        if isinstance(node, ast.Assert | ast.If) and is_assertion(node):
            found.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return frozenset(found)


def _reports(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(func=ast.Name(name) | ast.Attribute(attr=name))):
            return name in _REPORTING
    return False
