"""Finds the statements of a function that a recording can run and pin."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef
_MESSAGE = re.compile(
    r"print|warnings\.warn|(.*\.)?_?log(ger|ging)?\.(debug|info|warn|error|exception)\w*",
    re.IGNORECASE,
)


def statements(block: list[ast.stmt]) -> Iterator[range]:
    """Yield the lines of each statement. A block that ends by raising gives no recording."""
    for node in () if _raises(block) else block:
        if isinstance(node, Definition | ast.ClassDef) or _says_nothing(node):
            continue
        if not hasattr(node, "body") and not isinstance(node, ast.Match):
            yield range(node.lineno, (node.end_lineno or node.lineno) + 1)
            continue
        yield range(node.lineno, node.lineno + 1)
        for name in ("body", "orelse", "finalbody"):
            yield from statements(getattr(node, name, []))
        for branch in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            yield from statements(branch.body)


def _raises(block: list[ast.stmt]) -> bool:
    """Whether it raises for certain. One that may return first does not."""
    leaves = ast.Return | ast.Yield | ast.YieldFrom | ast.Break | ast.Continue
    if not block or not isinstance(block[-1], ast.Raise):
        return False
    return not any(isinstance(node, leaves) for part in block for node in ast.walk(part))


def _says_nothing(node: ast.stmt) -> bool:
    """Whether a statement is an import, a check or a message, or only decides on one."""
    if isinstance(node, ast.If):
        return all(_raises(b) or all(map(_says_nothing, b)) for b in (node.body, node.orelse))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return bool(_MESSAGE.fullmatch(ast.unparse(node.value.func)))
    return isinstance(node, ast.Import | ast.ImportFrom | ast.Pass | ast.Assert | ast.Raise)
