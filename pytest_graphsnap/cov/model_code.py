"""Tells a package's model code from the code that builds, loads and describes a model.

Functions are matched by name alone. Where that leaves a doubt, a function is model code: a line
too many is seen and can be excluded, and a line too few is not.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field

_Definition = ast.FunctionDef | ast.AsyncFunctionDef
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__"}
#: What Python, torch and its libraries call outside a model's run.
_SET_UP = re.compile(
    r"__(repr|str|getstate|setstate|reduce|copy|deepcopy)__|extra_repr|train|eval|to|_apply"
    r"|.*(state_dict|extra_state|pretrained|from_config).*"
    r"|_?(init|reset|initiali[sz]e|tie)_(weights|parameters)"
)
_MESSAGE = re.compile(
    r"print|warnings\.warn|(.*\.)?_?log(ger|ging)?\.(debug|info|warn|error|exception)\w*",
    re.IGNORECASE,
)


@dataclass(eq=False)
class _Scope:
    """A function, or the top level of a file. A function inside it is a scope of its own."""

    file: str
    name: str
    #: Its statements, each with all the lines that it spans.
    statements: list[range] = field(default_factory=list)
    #: The names that it calls, and those that it only passes on or stores.
    calls: set[str] = field(default_factory=set)
    mentions: set[str] = field(default_factory=set)
    #: Whether it could be computing with tensors, for all that its own text says.
    computes: bool = False


def model_lines(
    trees: Mapping[str, ast.Module], ran: Mapping[str, Set[int]]
) -> dict[str, set[int]]:
    """Return the lines of model code in each file, given those that snapshots ran."""
    scopes = [scope for file, tree in trees.items() for scope in _scopes(file, tree)]
    functions = [scope for scope in scopes if scope.name and scope.name not in _CONSTRUCTORS]
    named: dict[str, list[_Scope]] = defaultdict(list)
    for function in functions:
        named[function.name].append(function)
    builders = {s for s in scopes if s.name in _CONSTRUCTORS or _SET_UP.fullmatch(s.name)}
    set_up = _reachable(builders, named, through_mentions=False)
    # A constructor that stores a function has chosen it for the model to call.
    stored = {name for scope in scopes for name in scope.mentions}
    seeds = [
        function
        for function in functions
        if function.name in ("forward", "__call__")
        or any(not ran.get(function.file, set()).isdisjoint(s) for s in function.statements)
        or (function.computes and function not in set_up)
        or (function.computes and function.name in stored and function not in builders)
    ]
    # `x.to(...)` and `mode.eval()` are no calls of the package's own methods of those names.
    others = {name: found for name, found in named.items() if not _SET_UP.fullmatch(name)}
    lines: dict[str, set[int]] = defaultdict(set)
    for function in _reachable(seeds, others, through_mentions=True):
        lines[function.file].update(*function.statements)
    return lines


def _reachable(
    start: Iterable[_Scope], named: Mapping[str, list[_Scope]], through_mentions: bool
) -> set[_Scope]:
    found, waiting = set(start), list(start)
    while waiting:
        scope = waiting.pop()
        for name in scope.calls | scope.mentions if through_mentions else scope.calls:
            new = [other for other in named.get(name, ()) if other not in found]
            found.update(new)
            waiting += new
    return found


def _scopes(file: str, tree: ast.Module) -> Iterator[_Scope]:
    uses_torch = any(map(_imports_torch, ast.walk(tree)))
    yield _with_names(_Scope(file, ""), tree)
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            statements = list(_statements(node.body))
            scope = _Scope(file, node.name, statements, computes=uses_torch and _does_work(node))
            yield _with_names(scope, node)


def _imports_torch(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").split(".")[0] == "torch"
    return isinstance(node, ast.Import) and any(a.name.split(".")[0] == "torch" for a in node.names)


def _does_work(function: _Definition) -> bool:
    """A getter or a setter does not."""
    working = ast.Call | ast.BinOp | ast.UnaryOp | ast.AugAssign | ast.Compare | ast.Subscript
    return any(isinstance(node, working) for part in function.body for node in ast.walk(part))


def _with_names(scope: _Scope, owner: ast.Module | _Definition) -> _Scope:
    waiting: list[ast.AST] = list(owner.body)
    called: set[ast.AST] = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Call):
            applies = isinstance(node.func, ast.Attribute) and node.func.attr == "apply"
            called.update([node.func, *(node.args if applies else ())])
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            name = node.id if isinstance(node, ast.Name) else node.attr
            (scope.calls if node in called else scope.mentions).add(name)
        elif isinstance(node, ast.Lambda):  # It runs later, so its calls are not this scope's.
            scope.mentions |= _with_names(
                _Scope("", ""), ast.Module([ast.Expr(node.body)], [])
            ).calls
        if not isinstance(node, _Definition):
            waiting += ast.iter_child_nodes(node)
    return scope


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
