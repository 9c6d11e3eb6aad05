"""Finds the empty tensors that something filled out of sight, as an extension does."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import torch

from ...graph import ops
from ...graph.facts import facts
from ...graph.gaps import FILLED_UNSEEN
from ...graph.memory import Memory
from ...graph.node import Node
from ...graph.values import Ref
from .node_list import NodeList
from .outside_tensors import ignores_addend

#: Goes at the start of an empty tensor. In every float type it is next to zero.
_MARK = bytes([1, 2, 3, 4])


class UnseenFills:
    def __init__(self, tape: NodeList) -> None:
        self._tape = tape
        self._marked: dict[int, weakref.ref[torch.Tensor]] = {}
        self._untouched: set[int] = set()

    def made(self, ref: Ref, empty: torch.Tensor) -> None:
        """Write `_MARK` into a new empty tensor, so that a later write to it shows."""
        if address := _address(empty):
            ctypes.memmove(address, _MARK, len(_MARK))
            self._marked[ref.index] = weakref.ref(empty)

    def returned(self) -> None:
        """Note which tensors still have their mark at the end. Those are only placeholders."""
        for index, marked in self._marked.items():
            address = _address(marked())
            if address and ctypes.string_at(address, len(_MARK)) == _MARK:
                self._untouched.add(index)

    def declare(self) -> None:
        """Declare each empty tensor that is read though nothing wrote to it.

        The results before it that nothing else reads may have fed the extension, and so are kept.
        """
        tape, nodes = self._tape, self._tape.nodes
        empty = [at for at, node in enumerate(nodes) if facts(node.op).uninitialised and node.shape]
        if not empty:
            return
        memory = Memory(nodes, tape.holdings.state, range(len(nodes)))
        unfilled = {
            memory.storage(Ref(at)): at
            for at in empty
            if 0 not in (nodes[at].shape or ()) and not memory.mutated(Ref(at))
        }
        if unfilled:
            self._declare_reads(memory, unfilled)

    def _declare_reads(self, memory: Memory, unfilled: dict[Any, int]) -> None:
        """Add a gap at the first read of each storage in `unfilled`, which maps to its maker."""
        tape, nodes = self._tape, self._tape.nodes
        read = {ref.index for node in nodes for ref in ops.value_refs(node)}
        start = 0
        for index, node in enumerate(nodes[:]):
            for ref in ops.value_refs(node) if _reads_values(node) else ():
                if (made := unfilled.pop(memory.storage(ref), None)) is None:
                    continue
                unread = [
                    Ref(at) for at in range(start, index) if at not in read and nodes[at].dtype
                ]
                if unread or node.op != "return" or made not in self._untouched:
                    tape.add_beside(made, "escape", FILLED_UNSEEN, Ref(made), *unread)
                    start = index


def _reads_values(node: Node) -> bool:
    if ops.is_view(node.op) or facts(node.op).shape_only or node.op in ("escape", "gap", "keep"):
        return False
    return not ignores_addend(node)


def _address(tensor: torch.Tensor | None) -> int:
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if tensor is None or not plain or tensor.is_nested or not tensor.is_floating_point():
        return 0
    storage = tensor.untyped_storage()
    return storage.data_ptr() if storage.nbytes() >= len(_MARK) else 0
