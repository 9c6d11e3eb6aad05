"""Tells a package's model code from the code that builds, loads and describes a model.

Functions are matched by name alone. Where that leaves a doubt, a function is model code: a line
too many is seen and can be excluded, and a line too few is not.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

_Definition = ast.FunctionDef | ast.AsyncFunctionDef
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__"}
#: What Python, torch and its libraries call outside a model's run.
_SET_UP = re.compile(
    r"__(repr|str|getstate|setstate|reduce|copy|deepcopy)__|extra_repr|[gs]et_extra_state"
    r"|.*state_dict(_.*hook)?|_?(from|save)_(pretrained|config)"
    r"|_?(init|reset|initiali[sz]e|tie)_(weights|parameters)"
)
#: These are that too, but only where they extend the module's own. A trainer has a `train`.
_SWITCHES = {"train", "eval", "to", "_apply"}
_MESSAGE = re.compile(
    r"print|warnings\.warn|(.*\.)?_?log(ger|ging)?\.(debug|info|warn|error|exception)\w*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Names:
    """The names that a body uses."""

    #: Called by a bare name or on `self`, and so most likely the package's own.
    own_calls: set[str]
    calls: set[str]
    #: Passed on or stored.
    mentions: set[str]


@dataclass(frozen=True, eq=False)
class _Scope:
    """A function, or the top level of a file. A function inside it is a scope of its own."""

    file: str
    name: str
    #: Its statements, each with all the lines that it spans.
    statements: list[range]
    uses: _Names
    #: False for a getter or a setter.
    does_work: bool = False
    is_property: bool = False

    def builds(self) -> bool:
        switches = self.name in _SWITCHES and "super" in self.uses.calls
        return switches or self.name in _CONSTRUCTORS or bool(_SET_UP.fullmatch(self.name))


def model_lines(
    trees: Mapping[str, ast.Module], ran: Mapping[str, Set[int]]
) -> dict[str, set[int]]:
    """Return the lines of model code in each file, given those that snapshots ran."""
    scopes = [scope for file, tree in trees.items() for scope in _scopes(file, tree)]
    with_torch = {file for file, tree in trees.items() if any(map(_imports_torch, ast.walk(tree)))}
    functions = [scope for scope in scopes if scope.name and scope.name not in _CONSTRUCTORS]
    builders = {scope for scope in scopes if scope.builds()}
    # `x.to(...)` and `config.size` are seldom the package's own method or property of that name.
    named: dict[str, list[_Scope]] = defaultdict(list)
    for function in functions:
        if function not in builders and not function.is_property:
            named[function.name].append(function)
    set_up = _reachable(builders, named, lambda uses: uses.own_calls)
    # A constructor that stores a function has chosen it for the model to call.
    stored = {name for scope in scopes if scope.file in with_torch for name in scope.uses.mentions}
    chosen = {function for name in stored for function in named.get(name, ())}
    seeds = [
        f
        for f in functions
        if f.name == "forward"
        or any(not ran.get(f.file, set()).isdisjoint(lines) for lines in f.statements)
        or (f.does_work and (f in chosen or (f.file in with_torch and f not in set_up)))
    ]
    lines: dict[str, set[int]] = defaultdict(set)
    for function in _reachable(seeds, named, lambda uses: uses.calls | uses.mentions):
        lines[function.file].update(*function.statements)
    return lines


def _reachable(
    start: Iterable[_Scope], named: Mapping[str, list[_Scope]], follow: Callable[[_Names], set[str]]
) -> set[_Scope]:
    found, waiting = set(start), list(start)
    while waiting:
        scope = waiting.pop()
        for name in follow(scope.uses):
            new = [other for other in named.get(name, ()) if other not in found]
            found.update(new)
            waiting += new
    return found


def _scopes(file: str, tree: ast.Module) -> Iterator[_Scope]:
    yield _Scope(file, "", [], _names(tree.body))
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            statements = list(_statements(node.body))
            is_property = any(ast.unparse(d).endswith("property") for d in node.decorator_list)
            yield _Scope(
                file, node.name, statements, _names(node.body), _does_work(node), is_property
            )


def _imports_torch(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").split(".")[0] == "torch"
    return isinstance(node, ast.Import) and any(a.name.split(".")[0] == "torch" for a in node.names)


def _does_work(function: _Definition) -> bool:
    working = ast.Call | ast.BinOp | ast.UnaryOp | ast.AugAssign | ast.Compare | ast.Subscript
    return any(isinstance(node, working) for part in function.body for node in ast.walk(part))


def _names(body: Iterable[ast.AST]) -> _Names:
    mentions: set[str] = set()
    called: set[ast.AST] = set()
    aliases: dict[ast.AST, str] = {}
    waiting, loads = list(body), []
    while waiting:
        match node := waiting.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                continue
            case ast.Lambda():  # It runs later.
                later = _names([node.body])
                mentions |= later.calls | later.mentions
                continue
            case ast.Call(func=ast.Attribute(attr="apply")):
                called.update(node.args)
            case ast.Call():
                called.add(node.func)
            case ast.Assign(targets=[ast.Name(id=alias)]) | ast.AnnAssign(ast.Name(id=alias)):
                aliases[node.value or node] = alias
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
                loads.append((node, name))
        waiting += ast.iter_child_nodes(node)
    calls = {name for node, name in loads if node in called}
    # After `make = self.table`, `make()` is a call of `table`.
    only_called = calls - {name for node, name in loads if node not in called}
    called.update(node for node, alias in aliases.items() if alias in only_called)
    return _Names(
        {name for node, name in loads if node in called and _is_own(node)},
        {name for node, name in loads if node in called},
        mentions | {name for node, name in loads if node not in called},
    )


def _is_own(node: ast.AST) -> bool:
    return not isinstance(node, ast.Attribute) or ast.unparse(node.value) in ("self", "cls")


def _statements(block: list[ast.stmt]) -> Iterator[range]:
    """Yield what a recording can run and pin. A block that ends by raising gives no recording."""
    for node in () if _raises(block) else block:
        if isinstance(node, _Definition | ast.ClassDef) or _says_nothing(node):
            continue
        if not hasattr(node, "body") and not isinstance(node, ast.Match):
            yield range(node.lineno, (node.end_lineno or node.lineno) + 1)
            continue
        yield range(node.lineno, node.lineno + 1)
        for name in ("body", "orelse", "finalbody"):
            yield from _statements(getattr(node, name, []))
        for branch in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            yield from _statements(branch.body)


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
