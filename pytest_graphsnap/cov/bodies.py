"""Reads from a file's syntax tree what each function calls, and what kind of work it does."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..graph.facts import UNKNOWN, facts_by_name
from .statements import Definition, statements

#: These are operations of torch too, but say nothing of whether their operand is a tensor.
_AMBIGUOUS = {"to", "size", *dir(str), *dir(list), *dir(dict), *dir(set)}
_OTHER_LIBRARIES = ("math", "np", "numpy", "random", "operator")


@dataclass(frozen=True)
class NamesUsed:
    """The names that a body uses."""

    #: Called by a bare name or on `self`, and so most likely the package's own.
    own_calls: set[str]
    calls: set[str]
    #: Passed on or stored.
    mentions: set[str]


@dataclass(frozen=True, eq=False)
class Body:
    """A function, or the top level of a file. A function inside it is a body of its own."""

    file: str
    name: str
    #: Its statements, each with all the lines that it spans.
    statements: list[range]
    uses: NamesUsed
    parameters: frozenset[str] = frozenset()
    #: Whether it is declared to take a tensor, or calls one of torch's operations.
    uses_tensors: bool = False
    has_arithmetic: bool = False
    is_property: bool = False


def bodies_of(file: str, tree: ast.Module) -> Iterator[Body]:
    yield Body(file, "", [], _names(tree.body))
    for function in ast.walk(tree):
        if not isinstance(function, Definition):
            continue
        inside = [node for part in function.body for node in ast.walk(part)]
        parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        typed = any(p.annotation and "Tensor" in ast.unparse(p.annotation) for p in parameters)
        yield Body(
            file,
            function.name,
            list(statements(function.body)),
            _names(function.body),
            parameters=frozenset(parameter.arg for parameter in parameters),
            uses_tensors=typed or any(map(_is_operation, inside)),
            has_arithmetic=any(isinstance(node, ast.BinOp | ast.AugAssign) for node in inside),
            is_property=any(ast.unparse(d).endswith("property") for d in function.decorator_list),
        )


def imports_torch(tree: ast.Module) -> bool:
    modules: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            modules.append(node.module or "")
        elif isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
    return any(module.partition(".")[0] == "torch" for module in modules)


def attributes_set(tree: ast.Module) -> set[str]:
    """Return each `name` of an assignment to `something.name`. Submodules are among them."""
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}


def _is_operation(node: ast.AST) -> bool:
    """Whether a node is `a @ b`, or a call such as `F.relu(x)` or `x.mean()`.

    In-place calls do not count: a function that has no others most likely initialises weights.
    """
    match node:
        case ast.MatMult() | ast.Call(ast.Attribute(attr="backward")):
            return True
        case ast.Call(ast.Attribute(ast.Name(library))) if library in _OTHER_LIBRARIES:
            return False
        case ast.Call(ast.Name(name)) if hasattr(builtins, name):
            return False
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            listed = facts_by_name(name) is not UNKNOWN
            return listed and name not in _AMBIGUOUS and not name.endswith("_")
    return False


def _own_nodes(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield a body's nodes, without what is inside its functions and lambdas."""
    for node in body:
        yield node
        if not isinstance(node, Definition | ast.Lambda):
            yield from _own_nodes(ast.iter_child_nodes(node))


def _names(body: Iterable[ast.AST]) -> NamesUsed:
    mentions: set[str] = set()
    called: set[ast.AST] = set()
    aliases: dict[ast.AST, str] = {}
    loads: dict[ast.AST, str] = {}
    for node in _own_nodes(body):
        match node:
            case ast.Lambda():  # It runs later.
                later = _names([node.body])
                mentions |= later.calls | later.mentions
            case ast.Call(func=ast.Attribute(attr="apply")):
                called.update(node.args)
            case ast.Call():
                called.add(node.func)
            case ast.Assign(targets=[ast.Name(id=alias)]) | ast.AnnAssign(ast.Name(id=alias)):
                aliases[node.value or node] = alias
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
                loads[node] = name

    def names_of(nodes: Iterable[ast.AST]) -> set[str]:
        return {loads[node] for node in nodes if node in loads}

    # After `make = self.table`, `make()` is a call of `table`.
    only_called = names_of(called) - names_of(loads.keys() - called)
    called.update(node for node, alias in aliases.items() if alias in only_called)
    mentions |= names_of(loads.keys() - called)
    return NamesUsed(names_of(filter(_is_own, called)), names_of(called), mentions)


def _is_own(node: ast.AST) -> bool:
    return not isinstance(node, ast.Attribute) or ast.unparse(node.value) in ("self", "cls")
