"""Finds the values that a program prints, logs or saves, which Python or NumPy may have made."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from types import FrameType
from typing import Any

import torch

from .projections import has_values

_OUTPUTS = re.compile(r"p?print|info|write|dump|save\w*|log(_\w+)?|add_scalars?|set_postfix")
#: A time differs in every run, which only a third run would show.
_TIMES = re.compile(r"(?i)(.*_)?(time\w*|elapsed|duration|seconds|start|end|dt|t[01])(_.*)?")
_ONLY_THE_TYPE = ("shape", "size", "dtype", "device", "ndim")
_MOST_ITEMS, _MOST_ELEMENTS = 64, 2**24


def shown_by(frame: FrameType) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the local variables that the frame's line is about to output."""
    for name in _outputs_in(frame.f_code.co_filename).get(frame.f_lineno, ()):
        yield from _numbers(name, frame.f_locals.get(name))


def returned_by(frame: FrameType, result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the metrics that a callback hands to a library, as `compute_metrics` does."""
    if isinstance(result, dict) and all(isinstance(each, float) for each in result.values()):
        yield from _numbers(f"{frame.f_code.co_name}()", result)


def _numbers(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, float | Mapping) and _TIMES.fullmatch(name):
        return
    if isinstance(value, Mapping):
        for key, item in islice(value.items(), _MOST_ITEMS):
            if type(key) is str and type(item).__module__ in ("builtins", "numpy"):
                yield from ((f"{name}[{key!r}]", each) for _, each in _numbers(key, item))
    elif isinstance(value, torch.Tensor):
        if has_values(value):
            yield name, value
    elif isinstance(value, float):
        yield name, torch.tensor(float(value), dtype=torch.float64, device="cpu")
    elif _is_an_array(value) and value.dtype.kind in "fiub" and 0 < value.size <= _MOST_ELEMENTS:
        yield name, torch.as_tensor(value.astype("float64", order="C"), device="cpu")


def _is_an_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "astype")


@lru_cache(maxsize=256)
def _outputs_in(file: str) -> dict[int, list[str]]:
    """Return, by its first line, the variables that each call of an output function reads."""
    found = {}
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            name = getattr(call.func, "attr", getattr(call.func, "id", ""))
            if _OUTPUTS.fullmatch(name):
                found[node.lineno] = sorted(set(_read_by(call)))
    return found


def _read_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif getattr(node, "attr", "") not in _ONLY_THE_TYPE:
        for child in ast.iter_child_nodes(node):
            yield from _read_by(child)
