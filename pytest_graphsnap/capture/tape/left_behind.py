"""What a call leaves on the model and in its inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from ...graph.node import Node
from ...graph.values import Ref, Value, collect_operands
from ..distributed import world
from ..model import walk
from ..model.interface import path_text
from ..model.inventory import Inventory
from .tape import Tape


def keep_left_behind(tape: Tape, output: Value, inventories: Iterable[Inventory]) -> None:
    returned = set(collect_operands([output], []))
    for inventory in inventories:
        for (owner, steps), value in inventory.changed():
            for more, tensor in walk.tensors(value):
                gathered = world.active() and isinstance(tensor, nn.Parameter)  # By FSDP.
                origin = None if gathered else tape.known(tensor)
                if isinstance(origin, Ref) and not (isinstance(owner, str) and origin in returned):
                    _keep(tape, owner, (*steps, *more), origin)


def _keep(tape: Tape, owner: Any, steps: tuple[Value, ...], origin: Ref) -> None:
    nodes, module, calls = tape.nodes, "", ()
    if isinstance(owner, nn.Module):
        module = tape.holdings.modules[id(owner)][1][0]
        last, end = tape.last_calls.get(id(owner), ((), 0))
        if origin.index < end:
            calls, module = last, last[-1][0]
    name = path_text(owner if isinstance(owner, str) else "", steps)
    source = nodes[origin.index].source
    nodes.append(Node("keep", (name, origin), {}, None, module, calls, source=source))
