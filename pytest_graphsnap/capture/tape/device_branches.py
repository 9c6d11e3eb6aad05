"""Finds code that branches on the device, of which a run shows only one side."""

from __future__ import annotations

import ast
from functools import lru_cache
from types import CodeType

from ..model.source_code import syntax_tree
from ..pytorch.frames import device_readers
from .assertions import is_assertion
from .node_list import NodeList

_DEVICES = frozenset({"cpu", "cuda", "mps", "xpu"})
_TESTS = frozenset({"is_available", *(f"is_{device}" for device in _DEVICES)})
_REASON = "the code branches on the device, and only this device's side is recorded"


def note_device_read(tape: NodeList) -> None:
    """Declare a gap if the function that has just asked about a device branches on one."""
    if any(map(_branches_on_device, device_readers())):
        tape.declare_gap(_REASON)


@lru_cache(maxsize=1024)
def _branches_on_device(code: CodeType) -> bool:
    constants = (c for each in code.co_consts for c in (each if _is_collection(each) else [each]))
    if _TESTS.isdisjoint(code.co_names) and not any(map(_names_device, constants)):
        return False
    tree = syntax_tree(code)
    if tree and code.co_name == "<lambda>":  # Its tree is that of the statement around it.
        lambdas = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
        return not lambdas or any(map(_decides, lambdas))
    return tree is None or _decides(tree)


def _decides(node: ast.AST) -> bool:
    """Return whether code tests the device, other than to raise, to warn or to name a device."""
    if is_assertion(node) or (isinstance(node, ast.IfExp) and _picks_device(node)):
        return False
    if isinstance(node, ast.Attribute) and node.attr in _TESTS:
        return True
    if isinstance(node, ast.Compare | ast.MatchValue) and any(map(_is_device, ast.walk(node))):
        return True
    return any(map(_decides, ast.iter_child_nodes(node)))


def _picks_device(choice: ast.IfExp) -> bool:
    """Whether a conditional expression gives a device, as `"cuda" if x.is_cuda else "cpu"` does."""
    return _is_device(choice.body) or _is_device(choice.orelse)


def _is_device(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and _names_device(node.value)


def _names_device(value: object) -> bool:
    return type(value) is str and value.partition(":")[0] in _DEVICES


def _is_collection(value: object) -> bool:
    return type(value) in (tuple, frozenset)
