"""Reads the model's source, for what one run cannot show."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import textwrap
import tokenize
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from ...graph import ops
from ...graph.facts import Draws, facts
from ...graph.traversal import reachable
from ..pytorch.functions import is_cast
from . import walk
from .reachability import referenced

#: A method with one of these in its name sets a module up, as its constructor does.
_SETUP_WORDS = ("init", "reset", "setup")


@functools.lru_cache(maxsize=1024)
def syntax_tree(code: CodeType) -> ast.Module | None:
    """Return a function's syntax tree, with its file's line numbers; None if there is no source."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        tree = ast.parse(textwrap.dedent("".join(inspect.getblock(lines))))
    except (SyntaxError, tokenize.TokenError):  # A fragment, such as a lambda in a longer call.
        return None
    return ast.increment_lineno(tree, code.co_firstlineno - 1) if lines else None


def functions_of(value: Any) -> frozenset[FunctionType]:
    """Return a function, or an object's methods and own functions, and all that those name."""
    if isinstance(value, functools.partial):
        return functions_of(value.func)
    if isinstance(value, MethodType):
        return functions_of(value.__func__) | functions_of(value.__self__)
    if isinstance(value, FunctionType):
        return _with_named([value])
    return _functions_of_class(type(value)) | _with_named(walk.attributes(value).values())


@walk.by_type
def _functions_of_class(kind: type) -> frozenset[FunctionType]:
    return _with_named(_methods_of(kind.__mro__))


def _methods_of(classes: Iterable[type]) -> list[FunctionType]:
    members = (member for base in classes for member in vars(base).values())
    functions = (getattr(m, "__func__", None) or getattr(m, "fget", m) for m in members)
    return [each for each in functions if type(each) is FunctionType]


def _with_named(values: Iterable[Any]) -> frozenset[FunctionType]:
    """Return the functions among some values, and all functions that those refer to."""

    def functions(some: Iterable[Any]) -> list[FunctionType]:
        return [each for each in some if type(each) is FunctionType]

    return frozenset(reachable(functions(values), lambda f: functions(referenced(f).values())))


def reads_attribute(functions: Iterable[FunctionType], name: str) -> bool:
    """Return whether code reads an attribute or a key of this name, other than by `+=`."""
    codes = reachable((function.__code__ for function in functions), _inner_codes)
    for code in (code for code in codes if name in code.co_names or name in code.co_consts):
        for before, now in pairwise(dis.get_instructions(code)):
            loads = now.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and now.argval == name
            if loads and before.opname != "COPY":
                return True
    return False


def _inner_codes(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def is_state_by_code(kind: type, name: str) -> bool:
    """Return whether a class draws this attribute at random, or updates it once it is built."""
    methods = _methods_of(base for base in kind.__mro__ if base not in nn.Module.__mro__)
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    return _draws_or_updates(tuple(filter(None, codes)), name)


@functools.lru_cache(maxsize=1024)
def _draws_or_updates(codes: tuple[CodeType, ...], name: str) -> bool:
    setup = [code for code in codes if any(word in code.co_name for word in _SETUP_WORDS)]
    building = set(reachable(setup, lambda code: (c for c in codes if c.co_name in code.co_names)))
    for code in codes:
        if name not in (*code.co_names, *code.co_consts) or not (tree := syntax_tree(code)):
            continue
        for value in _values_stored(tree, f"self.{name}"):
            if _is_random(value, tree) if code in building else not _is_cast(value):
                return True
    return False


def _values_stored(tree: ast.AST, variable: str) -> Iterator[ast.AST]:
    """Yield each expression that is assigned to a variable, or that writes to it in place."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets, value) if variable in map(_root, targets):
                yield value
            case ast.AugAssign(target) | ast.AnnAssign(target) if _root(target) == variable:
                yield node
            case ast.Call() if variable in _written_by(node):
                yield node


def _written_by(call: ast.Call) -> list[str]:
    """Return the variables that a call sets: `x.mul_(2)`, `normal_(x)`, or `register_buffer`."""
    name, first = _called(call), call.args[:1]
    if name == "register_buffer":
        return [f"self.{arg.value!s}" for arg in first if isinstance(arg, ast.Constant)]
    written = [keyword.value for keyword in call.keywords if keyword.arg == "out"]
    in_place = name.endswith(("_", "inplace")) and not name.endswith("__")
    if in_place and not facts(f"torch.{name}").keeps_data:
        owner = ast.unparse(call.func).rpartition(".")[0]  # As `nn.init`, or `self.initial_state`.
        is_method = owner.startswith("self.") or (owner and "init" not in owner)
        written += [call.func] if is_method else first
    return list(map(_root, written))


def _root(node: Any) -> str:
    """Return "self.x" for `self.x.data[0].mul_`, "x" for `x[0]`, and "" for `x.clone()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            return f"self.{node.attr}"
        if (name := _called(node)) and not (name.endswith("_") or ops.is_view(f"torch.{name}")):
            return ""
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def _called(node: ast.AST) -> str:
    """Return the last name of the function that a node calls, or "" if it is no call."""
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _is_cast(value: ast.AST) -> bool:
    """Return whether an expression only converts an attribute, as `self.mask.to(device)` does."""
    receiver: Any = getattr(getattr(value, "func", None), "value", None)
    return is_cast(_called(value)) and (isinstance(receiver, ast.Attribute) or _is_cast(receiver))


def _is_random(value: ast.AST, tree: ast.AST) -> bool:
    """Return whether an expression draws, itself or through the local variables that it reads."""

    def sources(expression: ast.AST) -> Iterator[ast.AST]:
        for node in ast.walk(expression):
            if isinstance(node, ast.Name):
                yield from _values_stored(tree, node.id)

    nodes = (node for expression in reachable([value], sources) for node in ast.walk(expression))
    return any(facts(f"torch.{_called(node)}").draws is Draws.ALWAYS for node in nodes)
