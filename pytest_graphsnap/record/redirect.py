"""Runs in each process of a checkout, and keeps it away from the user's work tree.

An editable install, PYTHONPATH or a path in the code may all lead there. Imports are led into the
checkout, reads are reported, and writes are refused.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from . import journal, line_tracer
from .journal import Entry, Orders, What

#: Holds the `Places`. boot/sitecustomize.py looks for it too.
VARIABLE = "GRAPHSNAP_CHECKOUT"
_STARTERS = ("__main__", "__mp_main__", "sitecustomize", __name__.partition(".")[0])
_NOT_THE_PROJECTS = {*sys.stdlib_module_names, *_STARTERS}
_reported: set[str] = set()
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: The audit events that change files, with the positions of those among their arguments. The last
#: argument of some is a folder's descriptor, to which the name is relative. A call that gives one
#: is not checked.
_IN_A_FOLDER = dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.utime"), (0,))
_IN_A_FOLDER |= {"os.symlink": (1,), "shutil.rmtree": (0,)}
_CHANGES: dict[str, tuple[int, ...]] = {
    **_IN_A_FOLDER,
    **dict.fromkeys(("open", "os.truncate", "sqlite3.connect"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
}


class Places(NamedTuple):
    """The user's work tree, its copy, the folder that holds the copy, and what is not copied."""

    top: PurePath
    copy: PurePath
    mirror: PurePath
    shared: Sequence[PurePath]
    environments: Sequence[PurePath]
    #: What the project's links lead to, outside it.
    linked: Sequence[PurePath] = ()

    def text(self) -> str:
        return json.dumps(self, default=str)

    @staticmethod
    def given() -> Places:
        top, copy, mirror, *lists = json.loads(os.environ[VARIABLE])
        others = ([Path(each) for each in paths] for paths in lists)
        return Places(Path(top), Path(copy), Path(mirror), *others)

    def name_of(self, path: PurePath) -> str | None:
        """Return git's name for a file of the work tree that each revision has its own copy of."""
        common = (self.mirror, *self.shared, *self.environments)
        if not path.is_relative_to(self.top) or any(map(path.is_relative_to, common)):
            return None
        return None if "site-packages" in path.parts else path.relative_to(self.top).as_posix()


def start() -> None:
    places = Places.given()
    redirect = _Redirect(places)
    redirect.redirect_entries(sys.path)
    sys.meta_path.insert(0, redirect)
    sys.addaudithook(redirect.audit)
    line_tracer.start(Path(places.copy), Orders.given().folder)


def audited(save: Callable[..., None]) -> Callable[..., None]:
    """Wrap `torch.save`, which writes from C++, so that the audit hook is told of its file."""

    @wraps(save)
    def saving(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if VARIABLE in os.environ:
            sys.audit("open", f, "w", os.O_WRONLY)
        save(obj, f, *args, **kwargs)

    return saving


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
    def __init__(self, places: Places) -> None:
        self._places, self._journals = places, Orders.given().folder
        self._moved: dict[str, str] = {}
        self._libraries = line_tracer.library_folders()
        #: Where an installer would write. An editable install of the copy would outlive it.
        self._installed = [_real(sysconfig.get_path(name)) for name in ("purelib", "scripts")]

    def _twin(self, path: str) -> str:
        if path not in self._moved:
            name = self._name_of(path) if os.path.isabs(path) else None
            self._moved[path] = path if name is None else str(self._places.copy / name)
        return self._moved[path]

    def _name_of(self, file: Any) -> str | None:
        """Skip the environment's own files at once: every import asks, and resolving is slow."""
        if type(file) is str and file.startswith(self._libraries) and ".." not in file:
            return None
        path = _real(file)
        if path.suffix == ".pyc" and path.parent.name == "__pycache__":
            path = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
        return self._places.name_of(path)

    def redirect_entries(self, entries: list[str]) -> None:
        entries[:] = [self._twin(entry) if type(entry) is str else entry for entry in entries]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        self.redirect_entries(sys.path)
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
        if event == "open" and not arguments[2] & _WRITING:
            self._note_read(arguments[0])
        elif event in _CHANGES and not (event in _IN_A_FOLDER and arguments[-1] not in (-1, None)):
            for position in _CHANGES[event]:
                self._refuse_write(arguments[position])

    def _note_read(self, file: Any) -> None:
        if isinstance(file, str | bytes | os.PathLike) and (name := self._name_of(file)):
            journal.add(self._journals, Entry(What.OPENED, text=name))

    def _refuse_write(self, file: Any) -> None:
        """Raise if this is a file of the user's work tree or Python environment."""
        if not isinstance(file, str | bytes | os.PathLike):
            return
        places, path = self._places, _real(file)
        allowed = (places.mirror, _real(self._journals), *places.shared)
        if "__pycache__" in path.parts or any(map(path.is_relative_to, allowed)):
            return
        linked = Path(os.path.abspath(os.fsdecode(file))).is_relative_to(places.top)
        if linked or any(map(path.is_relative_to, (places.top, *places.linked, *self._installed))):
            journal.add(self._journals, Entry(What.REFUSED, text=str(path)))
            raise RuntimeError(f"graphsnap keeps this command from writing to {path}")


def _real(path: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(path)))
