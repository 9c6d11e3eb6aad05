"""The tensors that FSDP and DTensor use in place of a sharded parameter."""

from __future__ import annotations

from typing import Any

import torch

from ...graph.paths import join
from ...graph.values import Operand, State, Sym
from ..pytorch import private
from ..pytorch.tensor_types import tensor_type
from .node_list import NodeList


def sharded_parameter(tensor: torch.Tensor, tape: NodeList) -> Operand | None:
    """Return the operand for a parameter's shard or its gathered whole; None for other tensors."""
    modules = sorted(tape.holdings.modules.values(), key=lambda m: tape.position.module not in m[1])
    for module, paths in modules:
        for name, current in private.registered(module)[0].items():
            if current is not None and (current is tensor or private.local_part(current) is tensor):
                owner = tape.position.module if tape.position.module in paths else paths[0]
                return _from_parameter(State(join(owner, name)), current, tensor, tape)
    return None


def _from_parameter(
    state: State, current: Any, wanted: torch.Tensor, tape: NodeList
) -> Operand | None:
    stored = tape.holdings.state.get(state.path)
    if stored is None or stored.type is None or not stored.type.layout:
        return None
    found: Operand = state
    if id(current) not in tape.holdings.held:  # FSDP has swapped the gathered weight in.
        tape.gathered(current, state)
        whole = tensor_type(current)
        found = tape.add("Tensor.full_tensor", (state,), {}, whole)
        if whole.dtype != stored.type.dtype:
            found = tape.add("Tensor.to", (found,), {"dtype": Sym(str(current.dtype))}, whole)
    if wanted is not current:
        found = tape.add("Tensor.to_local", (found,), {}, tensor_type(wanted))
    return found
