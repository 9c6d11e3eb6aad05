"""Tells a package's model code from the code that builds, loads and describes a model.

Model code is what a snapshot ran, each `forward`, each other function that computes on tensors and
is not set-up code, and whatever those use. Functions are matched by name alone.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set

from ..graph.traversal import reachable
from .bodies import Body, attributes_set, bodies_of, imports_torch

_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__"}
#: What Python, torch and its libraries call outside a model's run.
_SET_UP = re.compile(
    r"__(repr|str|getstate|setstate|reduce|copy|deepcopy)__|extra_repr|[gs]et_extra_state"
    r"|.*state_dict(_.*hook)?|_?(from|save)_(pretrained|config)"
    r"|_?(init|reset|initiali[sz]e|tie)_(weights|parameters)"
)
#: These are that too, but only where they extend the module's own. A trainer has a `train`.
_SWITCHES = {"train", "eval", "to", "_apply"}
#: A function of such a name edits a model, unless model code turns out to use it.
_EDITING = re.compile(r"_?(init|reset|set|prune|fuse|reparameteri[sz]e|switch_to)(_.*)?")
#: A function that uses such a name reads, converts or writes weights or files.
_LOADING = re.compile(r".*state_dict.*|.*download.*|open|urlopen|load|load_file|save|save_file")


def model_lines(
    trees: Mapping[str, ast.Module], ran: Mapping[str, Set[int]]
) -> dict[str, set[int]]:
    """Return the lines of model code in each file, given those that snapshots ran."""
    package = _Package(trees)

    def is_surely_model_code(function: Body) -> bool:
        lines = ran.get(function.file, set())
        has_run = any(not lines.isdisjoint(statement) for statement in function.statements)
        return has_run or function.name in ("forward", "backward")

    seeds = [*filter(is_surely_model_code, package.functions), *package.computing()]
    lines: dict[str, set[int]] = defaultdict(set)
    for function in reachable(seeds, lambda f: package.named(f.uses.calls | f.uses.mentions)):
        lines[function.file].update(*function.statements)
    return lines


class _Package:
    """The functions of a package, and which of them call which."""

    def __init__(self, trees: Mapping[str, ast.Module]) -> None:
        self._bodies = [body for file, tree in trees.items() for body in bodies_of(file, tree)]
        self._with_torch = {file for file, tree in trees.items() if imports_torch(tree)}
        self._attributes = set[str]().union(*map(attributes_set, trees.values()))
        self.functions = [s for s in self._bodies if s.name and s.name not in _CONSTRUCTORS]
        self._by_name: dict[str, list[Body]] = defaultdict(list)
        self._callers: dict[str, list[Body]] = defaultdict(list)
        for function in self.functions:
            # `x.to(...)` and `config.size` are seldom the package's own method or property.
            if not _builds(function) and not function.is_property:
                self._by_name[function.name].append(function)
            for name in function.uses.own_calls:
                self._callers[name].append(function)

    def named(self, names: Iterable[str]) -> list[Body]:
        return [function for name in names for function in self._by_name.get(name, ())]

    def computing(self) -> set[Body]:
        """Return the functions that compute on tensors or wrap one that does, but for set-up."""
        loading = self._with_callers(filter(_loads, self.functions), lambda _: True)
        preparing = loading | {f for f in self.functions if _EDITING.fullmatch(f.name)}
        builders = [*filter(_builds, self._bodies), *preparing]
        set_up = set(reachable(builders, lambda body: self.named(body.uses.own_calls)))

        def is_candidate(function: Body) -> bool:
            return function.file in self._with_torch and function not in set_up

        direct = filter(self._computes, filter(is_candidate, self.functions))
        found = self._with_callers(direct, lambda f: is_candidate(f) and not _constructs(f))
        # Code that stores a function or passes it on has chosen it for the model to call.
        with_torch = (body for body in self._bodies if body.file in self._with_torch)
        chosen = set(self.named({name for body in with_torch for name in body.uses.mentions}))
        return found | {f for f in chosen - preparing if self._computes(f) or _is_formula(f)}

    def _computes(self, function: Body) -> bool:
        """Whether it calls an operation, a submodule, or a model that it is given."""
        modules = function.uses.own_calls & self._attributes - self._by_name.keys()
        given = function.uses.own_calls & function.parameters
        return function.uses_tensors or (bool(modules or given) and not _constructs(function))

    def _with_callers(self, start: Iterable[Body], may: Callable[[Body], bool]) -> set[Body]:
        """Return `start` and the functions that lead to them through those that `may` accepts."""
        return set(reachable(start, lambda f: filter(may, self._callers.get(f.name, ()))))


def _builds(body: Body) -> bool:
    switches = body.name in _SWITCHES and "super" in body.uses.calls
    return switches or body.name in _CONSTRUCTORS or bool(_SET_UP.fullmatch(body.name))


def _loads(function: Body) -> bool:
    return any(map(_LOADING.fullmatch, function.uses.calls | function.parameters))


def _constructs(function: Body) -> bool:
    """Whether it calls a class, as a factory does. Raising an error does not count."""
    return any(name[0].isupper() and not name.endswith("Error") for name in function.uses.calls)


def _is_formula(function: Body) -> bool:
    """Whether it does arithmetic, which may be on tensors, and builds nothing."""
    return function.has_arithmetic and not _constructs(function)
