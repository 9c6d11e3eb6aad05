"""Works out what an expression of a snapshot file stands for."""

from __future__ import annotations

import ast
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..graph.names import is_safe
from ..graph.paths import join
from ..graph.values import ELLIPSIS, Make, Ref, State, Sym, Value, keyed
from . import helpers, limits
from .read_budget import Malformed, ReadBudget

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
}
_NAMES_NOTHING = "this does not name anything in the model or its inputs"
_NO_EXPRESSION = "this expression is no part of a snapshot"
NAMESPACES = ("torch", "F", "operator", "math")


@dataclass(frozen=True, slots=True)
class ArgumentPath:
    """An argument of the call that is not itself a tensor, and the steps taken into it."""

    steps: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Table:
    """Numbers, or further tables, that a block was passed for its loop."""

    items: tuple[Value, ...]


#: What each variable holds: an operand, an ArgumentPath, a number, a Table or collected values.
Scope = dict[str, Any]


def dotted(node: ast.expr) -> str | None:
    """Return an expression such as `torch.nn.init.ones_` as text, or None for any other."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    known = isinstance(node, ast.Name) and node.id in NAMESPACES and parts
    return ".".join([node.id, *reversed(parts)]) if known else None  # type: ignore[attr-defined]


def loop_range(target: ast.expr, source: ast.expr) -> tuple[str, range]:
    """Return a loop's counter, and its values."""
    match target, source:
        case ast.Name(name), ast.Call(ast.Name("range"), args, []) if name == "i" or is_safe(name):
            bounds = [_bound(arg) for arg in args]
            if 1 <= len(bounds) <= 3 and bounds[2:] != [0]:
                return name, range(*bounds)
    raise Malformed(source, "a loop is `for i in range(...)`")


def _bound(node: ast.expr) -> int:
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))) if value < 10**9:
            return -value
        case ast.Constant(value=int(value)) if value < 10**9:
            return value
    raise Malformed(
        node, f"a loop takes plain numbers, within the limit of {limits.MAX_SIZE:,} nodes"
    )


class ExpressionReader:
    """Reads expressions in a scope without running them, and charges the budget for each part."""

    def __init__(self, budget: ReadBudget) -> None:
        self._budget = budget

    def spend(self, values: int, where: ast.AST) -> None:
        self._budget.spend(values * limits.VALUE, where)

    def value(self, node: ast.expr, scope: Scope, depth: int = 0) -> Value:
        """Return an argument of an operation."""
        result = self.read(node, scope, depth)
        if type(result) is ArgumentPath or type(result) is dict:
            raise Malformed(node, "this is not a value that an operation can take")
        if type(result) is Table:
            raise Malformed(node, "an operation takes one number of a table, not all")
        if type(result) is State:
            self._budget.spend_path(result.path, node)
        return result

    def values(self, nodes: list[ast.expr], scope: Scope, depth: int = 0) -> tuple[Value, ...]:
        if ast.Starred in map(type, nodes):
            return tuple([self.value(n, s, depth + 1) for n, s in self.spread(nodes, scope)])
        return tuple([self.value(node, scope, depth + 1) for node in nodes])

    def spread(self, nodes: list[ast.expr], scope: Scope) -> Iterator[tuple[ast.expr, Scope]]:
        """Yield each item with its scope. `*(... for i in range(...))` gives one for each round."""
        for node in nodes:
            if type(node) is ast.Starred and type(node.value) is ast.GeneratorExp:
                yield from ((node.value.elt, inner) for inner in self._rounds(node.value, scope))
            else:
                yield node, scope

    def variable(self, node: ast.expr, scope: Scope) -> Any:
        """Return what is assigned to a variable or passed to a block.

        It is never a nested value, which could double in size with each assignment.
        """
        match node:
            case ast.Dict(keys, items) if None not in keys:
                self.spend(1, node)
                pairs = zip(filter(None, keys), items)
                return {self.integer(key, scope): self._single(item, scope) for key, item in pairs}
            case ast.DictComp(key, item):
                rounds = self._rounds(node, scope)
                return {self.integer(key, inner): self._single(item, inner) for inner in rounds}
        return self._single(node, scope)

    def _single(self, node: ast.expr, scope: Scope) -> Any:
        value = self.read(node, scope)
        if type(value) is tuple:
            return Table(value)
        if type(value) not in (Ref, State, int, float, dict, Table):
            raise Malformed(node, "this is neither a result, a number nor a part of the model")
        return value

    def integer(self, node: ast.expr, scope: Scope, depth: int = 0) -> int:
        value = self.read(node, scope, depth)
        if type(value) is not int or not abs(value) < 2**63:
            raise Malformed(node, "this is not a size or an index")
        return value

    def keywords(self, call: ast.Call, scope: Scope, depth: int = 0) -> dict[str, Value]:
        found = {}
        for keyword in call.keywords:
            match keyword.arg, keyword.value:
                case (str(key), value) | (None, ast.Dict([ast.Constant(str(key))], [value])):
                    self.spend(len(key) >> 4, call)
                    found[key] = self.value(value, scope, depth + 1)
                case _:
                    raise Malformed(call, "this keyword argument has no plain name")
        return found

    def read(self, node: ast.expr, scope: Scope, depth: int = 0) -> Any:
        """Return what an expression stands for: a value, or anything else that a scope may hold."""
        self._budget.spend(limits.VALUE, node)
        if depth > limits.MAX_NESTING:
            raise Malformed(node, f"a value is nested past the limit of {limits.MAX_NESTING}")
        depth += 1
        if type(node) is ast.Name:
            if node.id not in scope:
                raise Malformed(node, f"`{node.id[:80]}` is not defined")
            return scope[node.id]
        if type(node) is ast.Constant:
            return self._constant(node)
        if type(node) is ast.Attribute:
            if name := dotted(node):
                self.spend(len(name) >> 4, node)
                return Sym(name)
            return _step(self.read(node.value, scope, depth), node.attr, node, attribute=True)
        if type(node) is ast.Tuple:
            return self.values(node.elts, scope, depth - 1)
        return self._compound(node, scope, depth)

    def _constant(self, node: ast.Constant) -> Value:
        value = node.value
        if isinstance(value, str):
            self.spend(len(value) >> 4, node)
        elif value is ...:
            return ELLIPSIS
        elif isinstance(value, bytes | complex) or (value and not abs(value) < 2**1024):
            raise Malformed(node, "this constant is no part of a snapshot")
        return value

    def _compound(self, node: ast.expr, scope: Scope, depth: int) -> Any:
        match node:
            case ast.Subscript(value=ast.Tuple(elts=choices), slice=key):
                at = self.value(key, scope, depth)
                if type(at) is int and 0 <= at < len(choices):
                    return self.read(choices[at], scope, depth)
            case ast.Subscript(value=base, slice=key):
                return _step(self.read(base, scope, depth), self.value(key, scope, depth), node)
            case ast.Slice(lower=start, upper=stop, step=step):
                ends = [e and self.value(e, scope, depth) for e in (start, stop, step)]
                return Make("slice", tuple(ends))
            case ast.List(elts=items):
                return Make("list", self.values(items, scope, depth - 1))
            case ast.ListComp():
                return Make("list", self._each(node, scope, depth))
            case ast.Dict(keys=keys, values=items) if None not in keys:
                flat = [part for pair in zip(keys, items) for part in pair if part]
                return Make("dict", tuple([self.value(part, scope, depth) for part in flat]))
            case ast.UnaryOp() | ast.BinOp():
                return self._arithmetic(node, scope, depth)
            case ast.JoinedStr(values=pieces):
                return "".join([self._piece(piece, scope, depth) for piece in pieces])
            case ast.Call(func=ast.Name(id=name)):
                return self._built(name, node, scope, depth)
        raise Malformed(node, _NO_EXPRESSION)

    def _arithmetic(self, node: ast.expr, scope: Scope, depth: int) -> Value:
        """Return a negated number, or the value of a loop's formula of integers."""
        match node:
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                value = self.value(operand, scope, depth)
                if type(value) in (int, float):
                    return -value
                if value == Sym("torch.inf"):
                    return Sym("-torch.inf")
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                a, b = self.value(left, scope, depth), self.value(right, scope, depth)
                defined = b or type(op) not in (ast.Mod, ast.FloorDiv)
                if type(a) is type(b) is int and defined and max(abs(a), abs(b)) < 2**127:
                    return _ARITHMETIC[type(op)](a, b)
        raise Malformed(node, _NO_EXPRESSION)

    def _piece(self, node: ast.expr, scope: Scope, depth: int) -> str:
        """Return one part of an f-string."""
        match node:
            case ast.Constant(str()):
                return str(self._constant(node))
            case ast.FormattedValue(value, -1, None):
                return str(self.integer(value, scope, depth))
        raise Malformed(node, "a string can only be filled with plain indices")

    def _built(self, name: str, call: ast.Call, scope: Scope, depth: int) -> Any:
        """Return the value of a call that is no operation, such as `dict(...)` or `slice(...)`."""
        match name, call.args, call.keywords:
            case "dict" | "row", [], _:
                fields = self.keywords(call, scope, depth - 1).items()
                return keyed("fields" if name == "dict" else name, fields)
            case "tuple", [ast.GeneratorExp() as each], []:
                return self._each(each, scope, depth)
            case "getattr", [base, ast.Constant(value=str(key))], []:
                return _step(self.read(base, scope, depth), key, call, attribute=True)
            case "nth", [base, position], []:
                step = Make("nth", (self.integer(position, scope, depth),))
                return _step(self.read(base, scope, depth), step, call)
            case _, args, [] if name in helpers.BUILDERS:
                items = self.values(args, scope, depth - 1)
                if name != "slice" or len(items) == 3:
                    return Make(name, items)
        raise Malformed(call, f"`{name[:80]}` cannot be called here")

    def _each(self, node: ast.ListComp | ast.GeneratorExp, scope: Scope, depth: int) -> Value:
        return tuple([self.value(node.elt, inner, depth) for inner in self._rounds(node, scope)])

    def _rounds(
        self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp, scope: Scope
    ) -> Iterator[Scope]:
        """Yield the scope of each round of a comprehension."""
        match node.generators:
            case [ast.comprehension(target=target, iter=source, ifs=[], is_async=0)]:
                counter, indices = loop_range(target, source)
                self.spend(1, node)
                self._budget.check(len(indices) * limits.VALUE, node)
                inner: Any = ChainMap({}, scope)
                for index in indices:
                    inner[counter] = index
                    yield inner
                return
        raise Malformed(node, "a comprehension is `... for i in range(...)`")


def _step(base: Any, key: Value, where: ast.AST, attribute: bool = False) -> Any:
    """Return an attribute or an item of a module, an argument, a result or a collection."""
    kind, is_position = type(base), type(key) is int and key >= 0
    found: Any = None
    if kind is State and (type(key) is str or is_position):
        found = State(join(base.path, str(key)))
        if len(found.path) > limits.MAX_PATH or key == "":
            raise Malformed(where, f"a path is empty or over the limit of {limits.MAX_PATH}")
    elif kind is ArgumentPath:
        return _inside_argument(base, key, where, attribute)
    elif kind is Ref and is_position and len(base.item) < limits.MAX_NESTING:
        return Ref(base.index, (*base.item, key))
    elif kind is dict and type(key) is int:
        found = base.get(key)
    elif kind in (Table, tuple) and is_position:
        found = _table_item(base.items if kind is Table else base, key)
    if found is None:
        raise Malformed(where, _NAMES_NOTHING)
    return found


def _inside_argument(
    base: ArgumentPath, key: Value, where: ast.AST, attribute: bool
) -> ArgumentPath:
    if key is None or type(key) in (str, int, float, bool):
        return ArgumentPath((*base.steps, Make("attr", (key,)) if attribute else key))
    if type(key) is Make and key.kind == "nth":
        return ArgumentPath((*base.steps, key))
    raise Malformed(where, _NAMES_NOTHING)


def _table_item(items: tuple[Value, ...], position: int) -> Any:
    item = items[position] if position < len(items) else None
    if type(item) is tuple:
        return Table(item)
    return item if type(item) in (int, float) else None
