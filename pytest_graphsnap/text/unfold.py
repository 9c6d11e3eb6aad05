"""Follows a file's functions and loops, without running them, to get the flat graph back."""

from __future__ import annotations

import ast
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ..graph.model import Argument
from ..graph.modes import (
    BACKWARD,
    CUSTOM_GRAD,
    KERNEL,
    NO_GRAD,
    ROLES,
    Autocast,
    Autograd,
    Mode,
    Modes,
    OtherAutocast,
)
from ..graph.names import NodeNamer, is_safe, stem
from ..graph.node import Calls, Node
from ..graph.paths import join, unescape
from ..graph.types import Type
from ..graph.values import Ref, State, Value
from . import helpers, limits
from .annotation import parse_annotation
from .annotation_formulas import worked_out
from .expression import ArgumentPath, ExpressionReader, Scope, dotted, loop_range
from .read_budget import Malformed, ReadBudget


@dataclass(frozen=True, slots=True)
class _Place:
    """The module, the module calls and the modes that a statement runs in."""

    module: str = ""
    calls: Calls = ()
    modes: Modes = ()


@dataclass(frozen=True, slots=True)
class _Size:
    nodes: int = 0
    #: Statements that run, and how deep they nest.
    steps: int = 0
    height: int = 0


def unfold(
    functions: dict[str, ast.FunctionDef], root: str, budget: ReadBudget
) -> tuple[tuple[Node, ...], tuple[Argument, ...]]:
    """Return the nodes and the arguments of the function `root`. Raises Malformed on bad code."""
    unfolder = _Unfolder(functions, budget)
    unfolder.measure(functions[root].body, 0)
    arguments = unfolder.run_root(functions[root])
    return tuple(unfolder.nodes), arguments


class _Unfolder:
    def __init__(self, functions: dict[str, ast.FunctionDef], budget: ReadBudget) -> None:
        self.nodes: list[Node] = []
        self._functions = functions
        self._sizes: dict[str, _Size] = {}
        self._calls: Counter[str] = Counter()
        self._name = NodeNamer()
        self._budget, self._expressions = budget, ExpressionReader(budget)

    def _callee(self, statement: ast.stmt) -> ast.FunctionDef | None:
        call = getattr(statement, "value", None)
        if type(call) is ast.Call and type(call.func) is ast.Name:
            return self._functions.get(call.func.id)
        return None

    def measure(self, body: list[ast.stmt], depth: int) -> _Size:
        """Work out what a body would unfold to, and stop as soon as that is too much."""
        nodes = steps = height = 0
        for statement in body:
            inner, times = _Size(), 1
            callee = self._callee(statement)
            if depth <= limits.MAX_NESTING and callee:
                if callee.name not in self._sizes:
                    self._sizes[callee.name] = self.measure(callee.body, depth + 1)
                inner = self._sizes[callee.name]
            elif depth <= limits.MAX_NESTING and isinstance(statement, ast.For | ast.With):
                inner = self.measure(statement.body, depth + 1)
                if isinstance(statement, ast.For):
                    times = len(loop_range(statement.target, statement.iter)[1])
            else:
                nodes += _is_operation(statement)
            nodes, steps = nodes + times * inner.nodes, steps + times * inner.steps + 1
            height = max(height, inner.height + 1)
            if depth + height > limits.MAX_NESTING:
                raise Malformed(statement, f"calls nest past the limit of {limits.MAX_NESTING}")
            self._budget.check_nodes(nodes, statement)
            self._budget.check_steps(steps, statement)
        return _Size(nodes, steps, height)

    def run_root(self, function: ast.FunctionDef) -> tuple[Argument, ...]:
        """Add the nodes of `forward` or `joint`, and return its arguments."""
        spec = function.args
        if spec.posonlyargs or spec.vararg or [arg.arg for arg in spec.args[:1]] != ["self"]:
            raise Malformed(function, "this is not the signature of a snapshot")
        scope: Scope = {"self": State("")}
        arguments = []
        for position, arg in enumerate([*spec.args[1:], *spec.kwonlyargs], 1):
            annotation = _string_of(arg.annotation) if arg.annotation else ""
            if not is_safe(arg.arg) or arg.arg in scope:
                raise Malformed(arg, f"an argument cannot be called `{arg.arg[:80]}`")
            plain = annotation[2:] if annotation.startswith("= ") else ""
            arguments.append(Argument(arg.arg, position >= len(spec.args), plain))
            scope[arg.arg] = ArgumentPath((arg.arg,))
            if annotation and not plain:
                scope[arg.arg] = self._add(
                    "input", (arg.arg,), {}, annotation, scope, _Place(), arg
                )
        if spec.kwarg:
            arguments.append(Argument("**others", True))
            scope["others"] = ArgumentPath(("others",))
        *body, last = function.body
        if not isinstance(last, ast.Return) or last.value is None:
            raise Malformed(last, f"`{function.name}` does not end with a return")
        self._run(body, scope, _Place())
        match last.value:
            case ast.Call(func=ast.Name(id="gradients"), args=[_, output]) | output:
                value = self._expressions.value(output, scope)
        self._add("return", (value,), {}, "", scope, _Place(), last)
        return tuple(arguments)

    def _run(self, body: list[ast.stmt], scope: Scope, place: _Place) -> None:
        for statement in body:
            if isinstance(statement, ast.AnnAssign) and statement.value:
                annotation = _string_of(statement.annotation)
                self._node(statement.target, statement.value, annotation, scope, place)
            elif callee := self._callee(statement):
                self._call(callee, statement, scope, place)
            else:
                self._other(statement, scope, place)

    def _other(self, statement: ast.stmt, scope: Scope, place: _Place) -> None:
        """Follow a statement that is neither an annotated operation nor the call of a block."""
        expressions = self._expressions
        match statement:
            case ast.For(target=target, iter=source, body=body, orelse=[]):
                counter, indices = loop_range(target, source)
                for index in indices:
                    scope[counter] = index
                    self._run(body, scope, place)
            case ast.With(items=items, body=body):
                expressions.spend(len(items), statement)
                modes = {*place.modes, *(_mode(item.context_expr) for item in items)}
                self._run(body, scope, replace(place, modes=tuple(sorted(modes, key=str))))
            case ast.Expr(value=ast.Constant(value=str())):
                pass
            case ast.Expr(value=value):
                self._node(None, value, "", scope, place)
            case ast.Assign([ast.Name("self")], ast.Call(ast.Name("Tree"), [ast.Name("self")])):
                pass
            case ast.Assign(targets=[ast.Name() as target], value=value):
                _bind(scope, target, expressions.variable(value, scope))
            case ast.Assign([ast.Subscript(ast.Name(name), ast.Name(counter))], value) if (
                type(scope.get(name)) is dict and type(scope.get(counter)) is int
            ):
                scope[name][scope[counter]] = expressions.variable(value, scope)
            case ast.Assign(targets=[ast.Subscript() as target], value=value):
                self._node(target, value, "", scope, place)
            case _:
                raise Malformed(statement, "this statement is no part of a snapshot")

    def _operand(self, node: ast.expr, scope: Scope) -> Any:
        value = self._expressions.read(node, scope)
        if type(value) is not Ref and type(value) is not State:
            raise Malformed(node, "this is neither a result nor a part of the model")
        return value

    def _call(self, callee: ast.FunctionDef, statement: Any, scope: Scope, place: _Place) -> None:
        """Follow the call of a block, and bind its results."""
        call, names = statement.value, [arg.arg for arg in callee.args.args]
        variable, keywords = self._expressions.variable, [arg.arg for arg in callee.args.kwonlyargs]
        values = [variable(*item) for item in self._expressions.spread(call.args, scope)]
        fits = len(values) == len(names) and [one.arg for one in call.keywords] == keywords
        names += keywords
        if not (fits and values and names[0] == "self" and type(values[0]) is State) or not all(
            map(is_safe, names[1:])
        ):
            raise Malformed(call, f"these arguments do not fit `{callee.name[:80]}`")
        values += [variable(one.value, scope) for one in call.keywords]
        path, inner = values[0].path, dict(zip(names, values))
        self._expressions.spend(len(place.calls), call)
        self._budget.spend_path(path, call)
        calls = (*place.calls, (path, self._calls[path]))
        self._calls[path] += 1
        body, last = callee.body, callee.body[-1]
        returned = _parts(last.value) if isinstance(last, ast.Return) and last.value else []
        self._run(body[:-1] if returned else body, inner, _Place(path, calls, place.modes))
        targets = _parts(statement.targets[0]) if isinstance(statement, ast.Assign) else []
        if len(targets) != len(returned) or not isinstance(statement, ast.Assign | ast.Expr):
            raise Malformed(call, f"`{callee.name[:80]}` returns {len(returned)} values")
        for target, result in zip(targets, returned):
            _bind(scope, target, variable(result, inner))

    def _node(
        self,
        target: ast.expr | None,
        source: ast.expr,
        annotation: str,
        scope: Scope,
        place: _Place,
    ) -> None:
        """Add the node that a statement computes."""
        expressions = self._expressions
        kwargs: dict[str, Value] = {}
        if isinstance(target, ast.Subscript):
            rest = [expressions.value(part, scope, 1) for part in (target.slice, source)]
            op, args, target = "setitem", (self._operand(target.value, scope), *rest), None
        elif _is_in_argument(source, scope):
            op, args = "input", expressions.read(source, scope).steps
            if place.calls or place.modes or len(args) < 2:
                raise Malformed(source, "an input is named at the top of the function")
        elif isinstance(source, ast.Subscript):
            op = "getitem"
            args = (self._operand(source.value, scope), expressions.value(source.slice, scope))
        elif isinstance(source, ast.Call):
            op, receiver = self._operation(source.func, scope)
            args = (*receiver, *expressions.values(source.args, scope))
            kwargs = expressions.keywords(source, scope)
        else:
            raise Malformed(source, "this is not an operation")
        result = self._add(op, args, kwargs, annotation, scope, place, source)
        if target is not None and self.nodes[-1].type is not None:
            _bind(scope, target, result)

    def _operation(self, function: ast.expr, scope: Scope) -> tuple[str, tuple[Value, ...]]:
        """Return the called operation's name, and the tensor that it is a method of, if any."""
        if name := dotted(function):
            return ("Tensor." + name[13:] if name.startswith("torch.Tensor.") else name), ()
        if isinstance(function, ast.Attribute):
            return "Tensor." + function.attr, (self._operand(function.value, scope),)
        if isinstance(function, ast.Name) and function.id in helpers.OPERATIONS:
            return function.id, ()
        raise Malformed(function, "this function is not defined; the file may be cut off")

    def _add(
        self,
        op: str,
        args: tuple[Value, ...],
        kwargs: dict[str, Value],
        annotation: str,
        scope: Scope,
        place: _Place,
        where: ast.AST,
    ) -> Ref:
        self._expressions.spend(len(annotation) >> 4, where)
        try:
            annotation = worked_out(
                annotation, lambda formula: self._expressions.integer(formula, scope)
            )
            result, tags, module = parse_annotation(annotation)
        except Malformed as error:
            error.line = Malformed(where, "").line
            raise
        except ValueError as error:
            raise Malformed(where, str(error)[:200]) from None
        budget = self._budget
        self._expressions.spend(_size_of(result) + (len(op) >> 4), where)
        module = unescape(module[1:]) if module[:1] == "/" else join(place.module, unescape(module))
        budget.spend_node(len(self.nodes), where)
        budget.spend_path(module, where)
        budget.meet_module(module, where)
        node = Node(op, args, kwargs, result, module, place.calls, place.modes, tags)
        if any(type(o) is Ref and self.nodes[o.index].type is None for o in node.operands):
            raise Malformed(where, "this reads an operation that has no result")
        object.__setattr__(node, "name", self._name(module, stem(node)))
        self.nodes.append(node)
        return Ref(len(self.nodes) - 1)


def _is_operation(statement: ast.stmt) -> bool:
    """Return whether a statement is sure to give a node. Others are counted when they do."""
    plain = isinstance(statement, ast.Expr) and not isinstance(statement.value, ast.Constant)
    return plain or isinstance(statement, ast.AnnAssign)


def _size_of(result: Type) -> int:
    return len(result) + sum(map(_size_of, result)) if type(result) is tuple else 0


def _parts(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _bind(scope: Scope, target: ast.expr, value: Any) -> None:
    if not isinstance(target, ast.Name) or not is_safe(target.id):
        raise Malformed(target, "a result cannot be kept under this name")
    scope[target.id] = value


def _string_of(node: ast.expr) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    raise Malformed(node, "an annotation is a string")


def _is_in_argument(node: ast.expr, scope: Scope) -> bool:
    """Return whether an expression names something inside an argument of the call."""
    while True:
        if isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        elif (
            type(node) is ast.Call and type(node.func) is ast.Name and node.func.id in _STEPS
        ) and node.args:
            node = node.args[0]
        else:
            return type(node) is ast.Name and type(scope.get(node.id)) is ArgumentPath


_STEPS = ("getattr", "nth")


def _mode(node: ast.expr) -> Mode:
    match node:
        case ast.Call(func=ast.Attribute() as function, args=[], keywords=[]) if (
            dotted(function) == "torch.no_grad"
        ):
            return NO_GRAD
        case ast.Call(func=ast.Name(id="custom_grad"), args=[], keywords=[]):
            return CUSTOM_GRAD
        case ast.Call(func=ast.Name(id="operator_kernel"), args=[], keywords=[]):
            return KERNEL
        case ast.Call(ast.Name("autocast"), [ast.Attribute(ast.Name("torch"), dtype)], []) if (
            len(dtype) < 40
        ):
            return Autocast(dtype)
        case ast.Call(ast.Name("region"), [ast.Constant(str(name))], []) if (
            name == BACKWARD or name in ROLES
        ):
            return Autograd(name)
        case ast.Call(ast.Name("region"), [ast.Constant(str(name))], []) if (
            other := OtherAutocast.parse(name)
        ):
            return other
    raise Malformed(node, "this region is no part of a snapshot")
