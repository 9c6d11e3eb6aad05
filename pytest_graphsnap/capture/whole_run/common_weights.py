"""Gives two revisions the same initial weights, by name, whatever their initialisers do.

When a model is first called, each parameter that was initialised, and not loaded, gets values that
depend only on its path and shape. So do the copies made of it until then, such as a moving average.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..measure.initial_values import start_of
from .projections import has_values

_COPIES = ("clone", "_to_copy", "copy_")
_LAWS = ("uniform_", "normal_")
#: The bound of a vector's elements, such as a bias's.
_SMALL = 0.1


@dataclass(eq=False)
class _Origin:
    """Where a storage's values came from. Exact copies share one."""

    drawn: bool = False
    loaded: bool = False
    #: The initialiser that wrote them last, with its numbers.
    law: tuple[Any, ...] = ()
    #: Whether they are a model's weights by now.
    settled: bool = False
    #: The storages that hold them, each with its tensor's dtype, shape and strides.
    holders: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)


class CommonWeights:
    def __init__(self) -> None:
        self._origins: WeakKeyDictionary[Any, _Origin] = WeakKeyDictionary()
        self._of_parameters: WeakSet[Any] = WeakSet()
        self._uses: Counter[tuple[str, tuple[int, ...]]] = Counter()
        #: Each parameter's path, with a number for all but the first of that path and shape.
        self.names: Any = WeakIdKeyDictionary()

    def registered(self, parameter: torch.Tensor) -> None:
        if not nn.parameter.is_lazy(parameter) and has_values(parameter):
            self._of_parameters.add(parameter.untyped_storage())

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._of_parameters

    def computed(
        self,
        op: str,
        draws: bool,
        numbers: Sequence[float],
        operands: Sequence[torch.Tensor],
        result: torch.Tensor,
    ) -> None:
        """Note the origin of what an operation has made or written.

        It is `loaded` if it is a literal, or reads a tensor that is unknown, loaded or settled.
        """
        storage = result.untyped_storage()
        operands = _read_among(operands, op, result)
        known = [self._origins.get(each.untyped_storage()) for each in operands]
        layout = result.dtype, result.shape, result.stride()
        if old := self._origins.get(storage):
            old.holders.pop(storage, None)
        is_copy = op in _COPIES and len(known) == 1 and fills(operands[0]) and fills(result)
        is_copy = is_copy and operands[0].numel() == result.numel()
        if is_copy and (origin := known[0]):
            if result.dtype is torch.uint8:  # `deepcopy` copies a plain tensor's bytes.
                layout = origin.holders.get(operands[0].untyped_storage(), layout)
        else:
            # A single number, such as a scale, does not make a weight loaded, unless it is copied.
            sources = [each for each, t in zip(known, operands) if is_copy or t.numel() > 1]
            origin = _Origin(
                drawn=draws or any(each and each.drawn for each in known),
                loaded=op == "lift_fresh" or any(not e or e.loaded or e.settled for e in sources),
                law=(op, *numbers) if op in _LAWS else (),
            )
        self._origins[storage], origin.holders[storage] = origin, layout

    def name(self, model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
        """Name the parameters that have no name yet, and yield those that were not loaded."""
        for path, parameter in model.named_parameters():
            if parameter in self.names or nn.parameter.is_lazy(parameter):
                continue
            self._uses[key := (path, tuple(parameter.shape))] += 1
            self.names[parameter] = path if self._uses[key] == 1 else f"{path} ({self._uses[key]})"
            plain = has_values(parameter) and parameter.is_floating_point()
            origin = self._origins.get(parameter.untyped_storage()) if plain else None
            if origin and not (origin.loaded or origin.settled):
                yield self.names[parameter], parameter

    def start(self, parameter: nn.Parameter) -> dict[str, Any]:
        """Return the distribution of a parameter's own initial values, as plain data."""
        law = self._origins[parameter.untyped_storage()].law
        return {"start": asdict(start_of(parameter)), "law": law}

    def replace(self, name: str, parameter: nn.Parameter) -> list[Any]:
        """Give a parameter and its copies their common values. Return the storages written."""
        origin = self._origins[parameter.untyped_storage()]
        # A constant that is not 0, such as a gain or a temperature, may have to be what it is.
        free = parameter.dim() > 1 or name.split(" ")[0].endswith("bias") or not parameter.any()
        if not (origin.drawn or (parameter.requires_grad and free)):
            return []
        values = _common_values(name, parameter.shape)
        parameter.data.copy_(values)
        if not fills(parameter):
            return [parameter.untyped_storage()]
        origin.settled = True
        for storage, (dtype, shape, strides) in list(origin.holders.items()):
            holder = torch.empty(0, dtype=dtype, device=storage.device)
            holder.set_(storage, 0, shape, strides).copy_(values.reshape(shape))
        return list(origin.holders)


def _read_among(
    operands: Sequence[torch.Tensor], op: str, result: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Return the operands whose values reach the result."""
    if op.endswith("_like") or op.startswith("new_") or (op in _LAWS and fills(result)):
        return ()
    return operands[1:] if op == "copy_" and fills(result) else operands


def fills(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is the whole of its storage."""
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def _common_values(name: str, shape: torch.Size) -> torch.Tensor:
    """Return uniform values as wide as torch's own for a linear layer, or ones for a gain."""
    if len(shape) == 1 and name.split(" ")[0].endswith("weight"):
        return torch.ones(shape, device="cpu")
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    bound = shape[1:].numel() ** -0.5 if len(shape) > 1 else _SMALL
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    return values.uniform_(-bound, bound, generator=generator)
