"""Watches one call, to find the modules, tensors and optimizers that no attribute leads to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...capture.model.holdings import Holdings, tensors_of
from ...capture.pytorch import private
from ...capture.pytorch.patch_table import Target, patched
from ...capture.restore.guard import Guard


class Discovery:
    """An observer of operators. It has the run's guard protect whatever it finds."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings, self._guard = holdings, Guard()
        #: The position of each input, by its storage; and the storages that the call has made.
        self._inputs: dict[int | None, int] = {}
        self._made: set[int | None] = set()
        self._modules: dict[int, nn.Module] = {}
        #: The operands whose memory was there before the call, by their ids.
        self.older: dict[int, Tensor] = {}
        self.optimizers: list[Any] = []
        #: For an input that indexes an embedding, by its position: the number of rows.
        self.rows: dict[int, int] = {}

    def begin(self, guard: Guard, inputs: Sequence[Tensor]) -> Discovery:
        self._guard = guard
        self._inputs = {private.storage_id(tensor): at for at, tensor in enumerate(inputs)}
        return self

    def __call__(self, func: Any, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        looks_up = func is torch.ops.aten.embedding.default
        if looks_up and (at := self._inputs.get(private.storage_id(operands[1]))) is not None:
            self.rows[at] = min(self.rows.get(at, 2**62), len(operands[0]))
        if func is torch.ops.aten.lift_fresh.default:  # Its operand is a new `torch.tensor(...)`.
            operands = ()
        storages = list(map(private.storage_id, operands))
        for tensor, storage in zip(operands, storages):
            if storage not in self._made and storage not in self._inputs:
                self.older[id(tensor)] = tensor
                self._guard.met_tensor(tensor)
        self._made.update(set(map(private.storage_id, results)).difference(storages))

    @contextmanager
    def hearing_calls(self) -> Iterator[None]:
        """Note the modules that are called, and the optimizers that take a step."""

        def module_call(real: Any) -> Any:
            def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                if id(module) not in self._holdings.modules and id(module) not in self._modules:
                    self._modules[id(module)] = module
                    with private.no_dispatch_mode():
                        self._guard.met_modules([module])
                return real(module, *args, **kwargs)

            return call

        def stepping(optimizer: Any, *_: Any) -> None:
            self._guard.watch_while_running(optimizer)
            self.optimizers.append(optimizer)

        with patched({Target.MODULE_CALL: module_call}), register_optimizer_step_pre_hook(stepping):
            yield

    def add_to_holdings(self, names: Mapping[int, str]) -> None:
        """Add the modules and tensors that the call used. `names` has some of theirs, by id."""
        holdings = self._holdings
        for key, module in self._modules.items():
            uses = any(
                id(t) in self.older and id(t) not in holdings.held for t in tensors_of(module)
            )
            if uses or (key in names and key not in holdings.modules):
                holdings.adopt(
                    module, holdings.unused(names.get(key) or type(module).__name__), None
                )
        held = (value for value, _ in holdings.held.values() if isinstance(value, Tensor))
        storages = set(map(private.storage_id, held))
        for key, tensor in self.older.items():
            # A nameless tensor in a storage that is held already is a view that the call took.
            is_view = key not in names and private.storage_id(tensor) in storages
            if key not in holdings.held and not is_view:
                holdings.hold(tensor, holdings.unused(names.get(key) or "tensor"))
                storages.add(private.storage_id(tensor))
