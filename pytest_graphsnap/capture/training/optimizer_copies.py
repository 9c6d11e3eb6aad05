"""Copies of optimizers and schedulers that can be stepped without touching the model."""

from __future__ import annotations

import copy
from collections import deque
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..pytorch import private

_MOST_DEPTH = 6


def steppable_copy(value: Any, swaps: dict[int, Any], depth: int = 0) -> Any:
    """Copy what a step may change, and share the rest. `swaps` holds replacements, by id.

    `copy.deepcopy` would drop an optimizer's own attributes, and copy the model behind a method.
    Other objects are shared, so a step of the copy can still change what they hold.
    """
    if id(value) in swaps or depth > _MOST_DEPTH:
        return swaps.get(id(value), value)
    if isinstance(value, Optimizer | LRScheduler):
        other = swaps[id(value)] = object.__new__(type(value))
        for name, item in vars(value).items():
            if private.is_hook_table(name):
                vars(other)[name] = type(item)()
            elif name != "step" or not callable(item):  # A scheduler wraps its optimizer's.
                vars(other)[name] = steppable_copy(item, swaps, depth + 1)
        return other
    if isinstance(value, MethodType | FunctionType | partial):
        return _rebound(value, swaps, depth)
    if isinstance(value, deque | set) or type(value).__name__ == "ndarray":
        return swaps.setdefault(id(value), copy.copy(value))
    if isinstance(value, dict):
        items = swaps[id(value)] = copy.copy(value)
        for key, item in value.items():
            items[key] = steppable_copy(item, swaps, depth + 1)
        return items
    if type(value) in (list, tuple):
        copies = type(value)(steppable_copy(item, swaps, depth + 1) for item in value)
        return swaps.setdefault(id(value), copies)
    if type(value) is torch.Tensor and not value.requires_grad:
        return value.clone()
    return value


def _rebound(call: Any, swaps: dict[int, Any], depth: int) -> Any:
    """Return a method, partial or closure that refers to the copies of optimizers instead."""

    def swapped(value: Any) -> Any:
        leads_on = isinstance(value, Optimizer | LRScheduler | MethodType | FunctionType | partial)
        return steppable_copy(value, swaps, depth + 1) if leads_on else value

    def swapped_cell(cell: CellType) -> CellType:
        if cell == CellType():  # It is empty.
            return cell
        new = swapped(cell.cell_contents)
        return cell if new is cell.cell_contents else CellType(new)

    if isinstance(call, MethodType):
        return MethodType(call.__func__, swapped(call.__self__))
    if isinstance(call, partial):
        return partial(swapped(call.func), *map(swapped, call.args), **call.keywords)
    if not call.__closure__:
        return call
    cells = tuple(map(swapped_cell, call.__closure__))
    other = FunctionType(call.__code__, call.__globals__, None, call.__defaults__, cells)
    other.__kwdefaults__, other.__dict__ = call.__kwdefaults__, call.__dict__
    return other
