"""Tags an asynchronous collective as UNAWAITED, unless it is waited for before its data is used."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ...graph import ops
from ...graph.node import Node
from ...graph.tags import Flag
from ...graph.values import Operand, Ref
from ..pytorch.patch_table import Target, Wrapper
from ..tape.tape import Tape


class PendingWork:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        #: By the id of each handle: the handle, its node, and the first node after its start.
        self._pending: dict[int, tuple[Any, int, int]] = {}

    def started(self, ref: Ref, result: Any, is_async: bool) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        has_handle = is_async and isinstance(boxed, torch.ScriptObject)
        if has_handle and (work := dist.Work.unbox(boxed)) is not None:
            nodes, index = self._tape.nodes, ref.index
            self._pending[id(work)] = (work, index, len(nodes))
            nodes[index] = replace(nodes[index], tags=(*nodes[index].tags, Flag.UNAWAITED))

    def patches(self) -> dict[Target, Wrapper]:
        return {Target.WORK_WAIT: self._waiting, Target.WORK_GET_FUTURE: self._waiting}

    def _waiting(self, original: Any) -> Any:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if found := self._pending.pop(id(work), None):
                self._waited(*found[1:])
            return original(work, *args, **kwargs)

        return wait

    def _waited(self, index: int, since: int) -> None:
        """Remove the tag if no node from `since` on read its results or wrote to its operands."""
        nodes = self._tape.nodes
        node = nodes[index]
        sent = self._roots(node.operands)
        filled = self._roots([o for started in nodes[index:since] for o in ops.written(started)])

        def too_early(other: Node) -> bool:
            if ops.is_view(other.op) or ops.collectives(other) or other.op == "wait":
                return False  # A group runs its collectives in order.
            reads, writes = self._roots(other.operands), self._roots(ops.written(other))
            return bool(reads & filled or writes & sent)

        if not any(map(too_early, nodes[since:])):
            nodes[index] = replace(node, tags=tuple(t for t in node.tags if t != Flag.UNAWAITED))

    def _roots(self, operands: list[Operand]) -> set[Operand]:
        """Return the tensors behind in-place writes and whole views. Pieces of a split differ."""
        found = set()
        for operand in operands:
            while type(operand) is Ref and not operand.item:
                node = self._tape.nodes[operand.index]
                whole = node.op != "getitem" and ops.base_name(node.op) not in ("narrow", "select")
                if not (whole and (sources := ops.aliased(node))):
                    break
                operand = sources[0]
            found.add(operand)
        return found
