"""Remembers what code asked of `autocast` and `GradScaler`, which torch forgets without a GPU.

Where CUDA is missing, their constructors turn them off and drop their arguments. They are often
built before a capture begins, so from the moment that torch is imported, three small functions
that they call are wrapped, and the wrappers read their caller's variables. Nothing that
torch or the program does is changed. This module does not import torch.
"""

from __future__ import annotations

import gc
import importlib.util
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

SCALER_DEFAULTS = {
    "init_scale": 2.0**16,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
}


class _Entered(threading.local):
    def __init__(self) -> None:
        #: The autocasts that this thread is inside, the outermost first.
        self.autocasts: list[Any] = []


entered = _Entered()
#: The scalers and autocasts that were asked to be enabled for CUDA, each with its scaler settings.
_asked: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
#: The disabled ones that were built before the wrappers were installed.
_built_earlier: WeakSet[Any] = WeakSet()
_listening = False


def is_enabled_as_written(autocast: Any) -> bool:
    return bool(autocast._enabled) or autocast in _asked


def lost_settings(scaler: Any) -> dict[str, Any] | None:
    """Return the settings of a scaler that is off only for want of a GPU; None for any other."""
    if scaler.is_enabled():
        return None
    built_with = SCALER_DEFAULTS if scaler in _built_earlier else _asked.get(scaler)
    if built_with is None:
        return None
    # A setter, such as `set_backoff_factor`, writes its attribute on a disabled scaler too.
    return {key: getattr(scaler, f"_{key}", value) for key, value in built_with.items()}


def was_built_unheard(scaler_or_autocast: Any) -> bool:
    """Return whether it was built before the wrappers, so that who disabled it is unknown."""
    return scaler_or_autocast in _built_earlier


def listen() -> None:
    """Install the wrappers: now, or else as soon as torch has been imported."""
    if (torch := sys.modules.get("torch")) is None or not hasattr(torch, "autocast"):
        sys.meta_path.insert(0, _AfterTorch())
    elif _wrap(torch) and torch.cuda.amp.common.amp_definitely_not_available():
        kinds = (torch.autocast, torch.amp.GradScaler)
        for each in gc.get_objects():
            disabled = issubclass(type(each), kinds) and not getattr(each, "_enabled", True)
            if disabled and "cuda" in (vars(each).get("device"), vars(each).get("_device")):
                _built_earlier.add(each)


def _wrap(torch: Any) -> bool:
    """Install the wrappers. Return False if they are there already."""
    global _listening
    if _listening:
        return False
    _listening = True

    def constructing(owner: Any, variables: dict[str, Any]) -> None:
        if isinstance(owner, torch.amp.GradScaler):
            _asked[owner] = {key: variables.get(key, v) for key, v in SCALER_DEFAULTS.items()}
        elif isinstance(owner, torch.autocast) and owner.device == "cuda":
            _asked[owner] = {}

    def entering(owner: Any, _: dict[str, Any]) -> None:
        if isinstance(owner, torch.autocast):
            entered.autocasts.append(owner)

    def leaving(owner: Any, _: dict[str, Any]) -> None:
        if owner in entered.autocasts:  # A decorator's one object may be entered several times.
            del entered.autocasts[-1 - entered.autocasts[::-1].index(owner)]

    _notify(torch.cuda.amp.common, "amp_definitely_not_available", constructing)
    _notify(torch, "autocast_increment_nesting", entering)
    _notify(torch, "autocast_decrement_nesting", leaving)
    return True


def _notify(module: ModuleType, name: str, callback: Callable[[Any, dict[str, Any]], None]) -> None:
    """Before each call of a function, give `callback` the caller's `self` and variables."""
    real, is_compiling = getattr(module, name), sys.modules["torch"].compiler.is_dynamo_compiling

    def notifying() -> Any:
        if not is_compiling():
            frame: Any = sys._getframe(1)
            while frame.f_code.co_name == "notifying":  # `record` loads a second copy of us.
                frame = frame.f_back
            if frame.f_globals.get("__name__", "").startswith("torch."):
                callback(frame.f_locals.get("self"), frame.f_locals)
        return real()

    setattr(module, name, notifying)


class _AfterTorch:
    """An import hook that lets the other finders find torch, and wraps it once it is loaded."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_wrap(module: ModuleType) -> None:
            del spec.loader.exec_module
            load(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            if hasattr(module, "autocast"):  # Not a stub of the same name.
                _wrap(module)

        spec.loader.exec_module = load_and_wrap
        return spec


listen()
