"""Python imports this at its start, since `graphsnap record` puts its folder on PYTHONPATH.

It runs in the command's own environment, which may lack this package or have another release of
it. So it loads the package from its files, under a name of its own, and only once torch is there.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every process down.
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_NAME = "_graphsnap_recorder"


def _ours(name: str) -> ModuleType:
    if _NAME not in sys.modules:
        spec = importlib.machinery.ModuleSpec(_NAME, None, is_package=True)
        spec.submodule_search_locations = [_PACKAGE]
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_NAME}.record.{name}")


class _AfterTorch:
    """Has the usual finders find torch, and starts recording when it has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (each for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        try:
            _ours("process").start()
        except Exception as error:
            print(f"graphsnap cannot record {sys.executable}: {error!r}", file=sys.stderr)
            _mark("failed")


def _mark(state: str = "started") -> None:
    """Leave an empty file, by which the supervisor knows this process."""
    try:
        open(os.path.join(os.environ["GRAPHSNAP_JOURNALS"], f"{os.getpid()}.{state}"), "w").close()
    except (OSError, KeyError):
        return


def _run_the_hidden_one() -> None:
    """Run the environment's own sitecustomize, which this file hides."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if "GRAPHSNAP_RECORDING" in os.environ:
    _mark()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_mark)
    sys.meta_path.insert(0, _AfterTorch())
    if "GRAPHSNAP_CHECKOUT" in os.environ:
        _ours("redirect").start()
_run_the_hidden_one()
