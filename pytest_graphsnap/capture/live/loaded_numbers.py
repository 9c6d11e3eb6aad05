"""Tells a Python number that came from data, such as a reward or a label, from a setting.

Its value does not say which it is, so the source is read. A variable is *loaded* if a loop over a
collection binds it, as in `for r in rewards`, if it is unpacked from a call, as in
`state, r = env.step(a)`, or if it is computed from an item of a sequence or another such variable.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import FrameType

import torch

from ..pytorch import frames

_Place = tuple[int | None, ...]


def is_loaded(number: float) -> bool:
    """Return whether the operand of the running arithmetic is data, and not typed in the source."""
    frame, tree, node = _running()
    if number in _literals(tree) or not isinstance(node, ast.BinOp | ast.AugAssign):
        return False
    sides = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
    return any(_reads_data(side, frame) for side in sides if not _names_a_tensor(side, frame))


def writes_at_loaded_places() -> bool:
    """Return whether the running `tensor[index] = ...` has its index from data."""
    frame, _, node = _running()
    return isinstance(node, ast.Subscript) and _reads_data(node.slice, frame)


def _running() -> tuple[FrameType, ast.AST, ast.AST | None]:
    """Return the program's innermost frame, its file's tree, and the node that is running."""
    frame = sys._getframe()
    while frame.f_back and not frames.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame, *_parsed(frame)


def _parsed(frame: FrameType) -> tuple[ast.AST, ast.AST | None]:
    tree, nodes = _syntax("".join(linecache.getlines(frame.f_code.co_filename)))
    return tree, nodes.get(next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)))


@lru_cache(maxsize=16)
def _syntax(source: str) -> tuple[ast.AST, dict[_Place, ast.AST]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The file was edited while the program ran.
        tree = ast.parse("")
    kinds = ast.BinOp | ast.AugAssign | ast.Subscript | ast.Call
    nodes = (node for node in ast.walk(tree) if isinstance(node, kinds))
    return tree, {(n.lineno, n.end_lineno, n.col_offset, n.end_col_offset): n for n in nodes}


@lru_cache(maxsize=16)
def _literals(tree: ast.AST) -> set[object]:
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {sign * each for each in values if isinstance(each, int | float) for sign in (1, -1)}


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _names_a_tensor(node: ast.AST, frame: FrameType) -> bool:
    values = (frame.f_locals.get(name) for name in _names(node))
    return any(isinstance(value, torch.Tensor) for value in values)


def _reads_data(node: ast.AST, frame: FrameType, seen: frozenset[str] = frozenset()) -> bool:
    """Return whether an expression reads a loaded variable, or an item by a variable index."""
    indices = (each.slice for each in ast.walk(node) if isinstance(each, ast.Subscript))
    if any(_names(index) for index in indices):  # `config["rate"]` and `shape[0]` are no items.
        return True
    tree, code = _parsed(frame)[0], frame.f_code
    for name in _names(node) - seen:
        if isinstance(frame.f_locals.get(name), torch.Tensor):  # Only its size can be meant.
            continue
        for source in _bindings(_function_around(tree, frame.f_lineno), name):
            if source is None or _reads_data(source, frame, seen | {name}):
                return True
        if name in code.co_varnames[: code.co_argcount] and _is_given_data(frame, name):
            return True
    return False


def _is_given_data(frame: FrameType, name: str) -> bool:
    """Return whether the caller passed a number from data for a parameter."""
    caller, value = frame.f_back, frame.f_locals.get(name)
    call = _parsed(caller)[1] if caller and isinstance(value, int | float) else None
    if not (caller and isinstance(call, ast.Call)):
        return False
    given = [*call.args, *(each.value for each in call.keywords)]
    named = (each for each in given if caller.f_locals.get(getattr(each, "id", "")) is value)
    return any(_reads_data(each, caller) for each in named)


def _function_around(tree: ast.AST, line: int) -> ast.AST:
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    return [tree, *(f for f in functions if f.lineno <= line <= (f.end_lineno or 0))][-1]


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.AST | None]:
    """Yield each expression that a variable is assigned, or None where it is loaded."""
    for node in ast.walk(scope):
        if isinstance(node, ast.For | ast.comprehension) and name in _names(node.target):
            if "range" not in _names(node.iter):
                yield None
        elif isinstance(node, ast.Assign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                if isinstance(target, ast.Name) and target.id == name:
                    yield node.value
                elif isinstance(target, ast.Tuple) and name in _names(target):
                    yield None if isinstance(node.value, ast.Call) else node.value
