"""Runs in each process of a checkout: leads imports there, and reports what came from elsewhere.

An editable install, PYTHONPATH or a path in the code may all lead into the user's work tree.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from typing import Any

from . import journal
from .journal import Entry, Orders, What

#: Holds the paths of the work tree and of its checkout. boot/sitecustomize.py looks for it too.
VARIABLE = "GRAPHSNAP_CHECKOUT"
_STARTERS = ("__main__", "__mp_main__", "sitecustomize", __name__.partition(".")[0])
_NOT_THE_PROJECTS = {*sys.stdlib_module_names, *_STARTERS}
_reported: set[str] = set()


def start() -> None:
    redirect = _Redirect(*json.loads(os.environ[VARIABLE]))
    redirect.mend(sys.path)
    sys.meta_path.insert(0, redirect)
    sys.addaudithook(redirect.audit)


def report_imports() -> None:
    if VARIABLE not in os.environ:
        return
    fresh = {name: module for name, module in sys.modules.copy().items() if name not in _reported}
    _reported.update(fresh)
    # Asking a module for an attribute would wake a lazy one.
    files = {n: _attributes(m).get("__file__") for n, m in fresh.items()}
    entries = (
        Entry(What.IMPORTED, name, file)
        for name, file in files.items()
        if type(file) is str and name.partition(".")[0] not in _NOT_THE_PROJECTS
    )
    journal.add(Orders.given().folder, *entries)


def _attributes(module: Any) -> dict[str, Any]:
    is_module = issubclass(type(module), type(sys))
    return object.__getattribute__(module, "__dict__") if is_module else {}


class _Redirect:
    def __init__(self, top: str, checkout: str) -> None:
        self._top, self._checkout = os.path.join(top, ""), checkout
        self._journals = Orders.given().folder
        # An environment may lie in the work tree. What is installed there is the same for all.
        self._installed = os.path.join(os.path.realpath(sys.prefix), "")
        if self._top.startswith(self._installed):
            self._installed = os.path.join(self._top, "lib", "python")
        self._moved: dict[str, str | None] = {}

    def _in_work_tree(self, path: str) -> str | None:
        """Return the path from the top of the work tree, if it leads there."""
        real = os.path.join(os.path.realpath(path), "")
        others = (self._installed, os.path.join(self._checkout, ""))
        inside = real.startswith(self._top) and not real.startswith(others)
        return real.removeprefix(self._top).rstrip(os.sep) if inside else None

    def _twin(self, path: str) -> str:
        if path not in self._moved:
            self._moved[path] = self._in_work_tree(path) if os.path.isabs(path) else None
        name = self._moved[path]
        return path if name is None else os.path.normpath(os.path.join(self._checkout, name))

    def mend(self, entries: list[str]) -> None:
        entries[:] = [self._twin(entry) if type(entry) is str else entry for entry in entries]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        self.mend(sys.path)
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is None or not spec.has_location or not spec.origin:
            return spec
        if (twin := self._twin(spec.origin)) == spec.origin:
            return spec
        if not os.path.exists(twin):
            raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        return importlib.util.spec_from_file_location(name, twin)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            path = os.fsdecode(arguments[0])
            if path.endswith(".pyc") and os.path.basename(os.path.dirname(path)) == "__pycache__":
                stem = os.path.basename(path).partition(".")[0]
                path = os.path.join(os.path.dirname(os.path.dirname(path)), f"{stem}.py")
            if not path.startswith(self._installed) and (name := self._in_work_tree(path)):
                journal.add(self._journals, Entry(What.OPENED, text=name))
