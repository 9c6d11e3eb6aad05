"""Takes results out of their containers, and pairs those of two sides."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.model import walk
from ...capture.model.interface import path_text
from ...errors import CaptureError
from ...graph.values import Make, Value

OUTPUT = "output"
_CACHE = re.compile(r"cache|past_key", re.IGNORECASE)
_MOST_NAMED = 6


def flattened(output: Any) -> dict[str, Tensor]:
    """Return the tensors, arrays, numbers and strings in a result, by paths such as "output.loss".

    Of an object that is no container or dataclass, only the tensors count.
    """
    found: dict[str, Tensor] = {}

    def add(value: Any, steps: tuple[Value, ...], plain: bool) -> None:
        if isinstance(value, Tensor):
            found[path_text(OUTPUT, steps)] = value
        elif plain and isinstance(value, str | bytes):
            text = value.encode() if isinstance(value, str) else value
            found[path_text(OUTPUT, steps)] = torch.tensor(list(text), dtype=torch.uint8)
        elif plain and hasattr(value, "__array_interface__"):
            import numpy as np

            array = np.array(value)  # A copy, since torch takes no negative strides.
            add(
                torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist(),
                steps,
                plain,
            )
        elif plain and isinstance(value, Number):
            dtype = torch.float64 if isinstance(value, float) else None
            found[path_text(OUTPUT, steps)] = torch.tensor(value, dtype=dtype)
        elif len(steps) < walk.MAX_DEPTH and not isinstance(value, nn.Module):
            holds = isinstance(value, Mapping | list | tuple) or hasattr(value, "__match_args__")
            for step, child in walk.children(value):
                if isinstance(value, Mapping) and isinstance(step, str) and step.isidentifier():
                    step = Make("attr", (step,))
                elif hasattr(value, "_fields"):
                    step = Make("attr", (value._fields[step],))
                add(child, (*steps, step), plain and holds)

    add(output, (), True)
    return found


def is_cache(path: str) -> bool:
    """Return whether a result is state for a later call, which each side may lay out its way."""
    return bool(_CACHE.search(path))


@dataclass(frozen=True)
class Pairing:
    #: The path of the other side's result for each of the reference's.
    pairs: dict[str, str]
    #: The reference's results that are not compared, apart from caches.
    left_out: tuple[str, ...]


def paired(reference: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Pairing:
    """Pair results by path, and the rest in order. Raises if one of the reference's is missing.

    Only a bare tensor may stand for one of several named results: the first of its shape.
    """
    pairs = {path: path for path in reference if path in other}
    ours, theirs = _without_namesake(reference, other)
    left_out = []
    if theirs == [OUTPUT] and all(path.startswith(f"{OUTPUT}.") for path in ours):
        alike = [path for path in ours if reference[path].shape == other[OUTPUT].shape]
        chosen = (alike or ours)[:1]
        ours, left_out = chosen, [path for path in ours if path not in chosen]
    if len(theirs) < len(ours):
        raise CaptureError(
            f"the results cannot be paired: the reference returns {_listed(reference)}, and the "
            f"other {_listed(other)}. Wrap either side in a function that returns what to compare."
        )
    for path in ours:
        alike = [each for each in theirs if other[each].shape == reference[path].shape]
        pairs[path] = (alike or theirs)[0]
        theirs.remove(pairs[path])
    return Pairing({path: pairs[path] for path in reference if path in pairs}, tuple(left_out))


def _without_namesake(
    reference: Mapping[str, Tensor], other: Mapping[str, Tensor]
) -> tuple[list[str], list[str]]:
    """Return each side's paths that the other lacks.

    The reference's cache is left out unless it returns nothing else, and the other's if the counts
    would not match with it.
    """
    ours = [path for path in reference if path not in other]
    theirs = [path for path in other if path not in reference]
    if not all(map(is_cache, reference)):
        ours = [path for path in ours if not is_cache(path)]
    if len(theirs) != len(ours):
        theirs = [path for path in theirs if not is_cache(path)]
    return ours, theirs


def _listed(results: Mapping[str, Tensor]) -> str:
    texts = [f"{path} {list(tensor.shape)}" for path, tensor in results.items()]
    more = f" and {len(texts) - _MOST_NAMED:,} more" if texts[_MOST_NAMED:] else ""
    return ", ".join(texts[:_MOST_NAMED]) + more if texts else "no tensor"
