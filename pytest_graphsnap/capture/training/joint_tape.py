"""Records the joint graph: the forward and backward passes at ATen level."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ...graph.modes import BACKWARD, CUSTOM_BACKWARD, HOOK, RECOMPUTE, Modes
from ...graph.node import Node, Source
from ...graph.paths import common_parent, parent_of
from ...graph.tags import HookStep, Tags
from ...graph.traversal import reachable
from ...graph.types import Type
from ...graph.values import Operand, Ref, State, Value
from ..model import walk
from ..model.interface import path_text
from ..pytorch import private
from ..pytorch.frames import called_back, in_communication_hook, recomputing, user_line
from ..status import Status
from ..tape.position import Position
from ..tape.tape import Tape
from ..weightless.shapes import Recomputation, Weightless

__tracebackhide__ = True


class JointTape(Tape):
    def __init__(self, forward: Tape, status: Status) -> None:
        super().__init__(forward.holdings, Position(), forward.listeners)
        self._forward, self._status = forward, status
        #: Where each autograd node comes from: the first mark past its sequence number.
        self._numbers: list[int] = []
        self._marks: list[tuple[str, int | None]] = []
        self._marked = 0
        #: For a node, the forward node that it is part of, or that it differentiates.
        self.origin: dict[int, int] = {}
        self.gradient_of: dict[int, int] = {}
        self._modes: Modes = ()
        self._source: Source | None = None
        self._forward_node: int | None = None
        self._hooked: set[Any] = set()
        self._handles: list[Any] = []
        self._finished: Any = None
        self._stored: Any = None
        self._summing = False
        self._passed_by: dict[Operand, str] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, Operand]] = {}
        #: The distinct operations of DDP's communication hooks, in order.
        self.hook_steps: dict[HookStep, None] = {}
        #: Each reached leaf's gradient.
        self.gradients: dict[Operand, Operand] = {}
        #: The node that holds each one's place, before whatever a training step then writes.
        self.places: dict[Operand, int] = {}
        #: By place, those that were cleared or replaced between two passes of a step.
        self.spent: dict[int, tuple[Operand, Operand]] = {}
        self._tensors: dict[Operand, torch.Tensor] = {}
        self._reached: dict[Operand, None] = {}
        self._announced: set[Operand] = set()
        #: The sequence number of the first autograd node after the last pass.
        self._differentiated = 0

    def modes(self) -> Modes:
        return self._modes

    def source(self) -> Source | None:
        return self._source

    def marking_pack_hooks(self, push: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        """Wrap what installs saved tensors' hooks, so that a pack hook's operations are marked."""

        def marked(pack: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
            outer, self._modes = self._modes, (HOOK,)
            try:
                return pack(tensor)
            finally:
                self._modes = outer

        def push_marked(pack: Any, unpack: Any) -> None:
            checkpointing = getattr(pack, "__module__", "") == "torch.utils.checkpoint"
            push(pack if checkpointing else partial(marked, pack), unpack)

        return push_marked

    def gathered(self, parameter: torch.Tensor, state: State) -> None:
        self._stand_ins[id(parameter)] = (parameter, state)

    def mark(self, node: Ref | None) -> None:
        """Note that the autograd nodes made so far belong to this node, or to this module."""
        if self._status.in_backward or self._status.in_kernel:
            return
        self._note_owner(self._forward.position.module, node.index if node else None)
        if node:
            self.origin.update(dict.fromkeys(range(self._marked, len(self.nodes)), node.index))
        self._marked = len(self.nodes)

    def add(
        self,
        op: str,
        args: tuple[Value, ...],
        kwargs: dict[str, Value],
        result: Type = None,
        tags: Tags = (),
    ) -> Ref:
        if self._summing and op.startswith("torch.ops.aten.add"):
            op = "accumulate"
            senders = [self._passed_by.get(arg, self.position.module) for arg in args]
            self.position.module = common_parent(senders)
        ref = super().add(op, args, kwargs, result, tags)
        if op == "accumulate":
            self._passed_by[ref] = self.position.module
        elif self._forward_node is not None:
            self.origin[ref.index] = self._forward_node
        return ref

    def _note_owner(self, module: str, forward_node: int | None) -> None:
        """Give an owner to the autograd nodes that were made since the last call of this."""
        self._numbers.append(private.next_sequence_number())
        self._marks.append((module, forward_node))

    def _owner(self, node: Any) -> tuple[str, int | None]:
        """Return the module and the forward node that made an autograd node."""
        if (leaf := getattr(node, "variable", None)) is not None:
            state = self._leaf(leaf)
            return (parent_of(state.path) if isinstance(state, State) else ""), None
        at = bisect_right(self._numbers, private.sequence_number(node))
        return self._marks[at] if at < len(self._marks) else ("", None)

    def _leaf(self, tensor: torch.Tensor) -> Operand | None:
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)][1]
        if (known := self.holdings.held.get(id(tensor))) is not None:
            return State(known[1][0])
        return self.known(tensor)

    def locate(self) -> str | None:
        """Set the place of the next node. Return a word if the operation is a wrapper's own."""
        if not self._status.in_backward:
            self.position.module, self._source = self._forward.position.module, user_line()
            return None
        node = private.current_autograd_node()
        if node is None or node is self._stored:
            self._modes, self._forward_node, self._summing = (BACKWARD,), None, False
            self.position.module = ""
            return "after the gradients" if self._hooked else None
        self._hook_from(node)
        self._source = user_line(self._status.base_frame)
        self.position.module, self._forward_node = self._owner(node)
        self._summing = node is self._finished and self._source is None
        custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        role = None
        if recomputing(self._status.base_frame):
            role, self._forward_node = RECOMPUTE, None
            self.position.module = self._forward.position.module or self.position.module
            self._note_owner(self.position.module, None)  # Reentrant checkpoints make nodes.
        elif called_back():
            role = CUSTOM_BACKWARD if custom and node is not self._finished else HOOK
        self._modes = (BACKWARD, role) if role else (BACKWARD,)
        if self._source is None and self._forward_node is not None:
            self._source = self._forward.nodes[self._forward_node].source
        return None

    def note_wrapper_step(self, name: str, arguments: list[Any]) -> None:
        """Note what a DDP communication hook does to a bucket, without the bucket's sizes."""
        if in_communication_hook():
            plain = [repr(a) for a in arguments if type(a) in (int, float, torch.dtype)]
            self.hook_steps[HookStep(name, tuple(plain))] = None

    def _hook_from(self, start: Any) -> None:
        """Hook each autograd node from `start` on. An addition after one has run accumulates."""
        if start in self._hooked:
            return
        for node in _autograd_nodes([start], excluding=self._hooked):
            self._hooked.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                for listener in self.listeners:
                    listener.reached_leaf(leaf)
                hook = partial(self._accumulated, node)
                self._handles.append(leaf.register_post_accumulate_grad_hook(hook))
            else:
                self._handles.append(node.register_hook(partial(self._ran, node)))

    def _ran(self, node: Any, gradients: tuple[Any, ...], _: Any) -> None:
        self._finished, module = node, self._owner(node)[0]
        for gradient, (following, _) in zip(gradients, node.next_functions):
            ref = self.known(private.local_part(gradient)) if gradient is not None else None
            if isinstance(ref, Ref) and following is not None:
                self._passed_by[ref] = module
                target, source = self._owner(following)
                if source is not None and target == self.nodes[ref.index].module:
                    self.gradient_of.setdefault(ref.index, source)

    def _accumulated(self, node: Any, leaf: torch.Tensor) -> None:
        self._stored = node
        if leaf.grad is not None:
            with self._status.aside():
                self.assigned(leaf, leaf.grad)

    def used_early(self, leaves: Iterable[torch.Tensor]) -> None:
        """Note gradients that a hook is using, and may clear before they are seen."""
        for leaf in leaves:
            if leaf.grad is not None:
                self.assigned(leaf, leaf.grad)

    def assigned(self, leaf: torch.Tensor, gradient: torch.Tensor) -> None:
        """Note a leaf's gradient, and add the placeholder that becomes its `gradient` node."""
        if (key := self._leaf(leaf)) is None:
            return
        if key in self.gradients and self._tensors[key] is not gradient:
            self.spent[self.places[key]] = (key, self.gradients[key])
        self.gradients[key] = self.operand(private.local_part(gradient))
        self._tensors[key], self._reached[key] = gradient, None
        self.places[key] = len(self.nodes)
        self.nodes.append(Node("unused", (), {}))

    def announce(self, reached: Iterable[Operand]) -> None:
        """Tell the listeners of each parameter's and input's first gradient."""
        for key in (key for key in reached if key not in self._announced):
            self._announced.add(key)
            if isinstance(key, State):
                name = key.path
            elif (node := self.nodes[key.index]).op == "input":
                name = path_text(str(node.args[0]), node.args[1:])
            else:
                continue
            for listener in self.listeners:
                listener.gradient(name, self._tensors[key])

    def run_backward(
        self,
        losses: Sequence[torch.Tensor],
        seeds: Sequence[torch.Tensor | None],
        weightless: Weightless | None,
        **options: Any,
    ) -> list[Operand]:
        """Run and record one pass, with torch's options. Return the leaves that it reached."""
        self.mark(None)
        status, outer = self._status, self._status.base_frame
        status.base_frame, status.in_backward, self._reached = sys._getframe(), True, {}
        try:
            seeds = [
                torch.ones_like(loss) if seed is None and loss.numel() == 1 else seed
                for loss, seed in zip(losses, seeds, strict=True)
            ]
            with status.aside():
                for loss in (loss for loss in losses if loss.requires_grad):
                    self._hook_from(torch.autograd.graph.get_gradient_edge(loss).node)
            if weightless:
                with Recomputation(weightless, status.base_frame):
                    private.run_backward(losses, seeds, **options)
            else:
                torch.autograd.backward(losses, seeds, **options)
        finally:
            status.base_frame, status.in_backward = outer, False
            while self._handles:
                self._handles.pop().remove()
            self._hooked.clear()
            self._finished = self._stored = self._forward_node = None
            self._modes, self._summing, self._marked = (), False, len(self.nodes)
            self._differentiated = private.next_sequence_number()
        return list(self._reached)

    def is_fresh(self, output: Any) -> bool:
        """Whether an output has gradients to give, none of them from before the last pass."""
        nodes = _autograd_nodes(tensor.grad_fn for _, tensor in walk.tensors(output))
        inner = (node for node in nodes if not hasattr(node, "variable"))
        return min(map(private.sequence_number, inner), default=-1) >= self._differentiated

    def let_go(self) -> None:
        """Drop the tensors, so that only what the run itself has kept stays alive."""
        self._tensors.clear()
        self._stand_ins.clear()


def _autograd_nodes(starts: Iterable[Any], excluding: Container[Any] = ()) -> Iterator[Any]:
    """Yield the autograd nodes that a backward pass from `starts` would run, each once."""

    def wanted(nodes: Iterable[Any]) -> list[Any]:
        return [node for node in nodes if node is not None and node not in excluding]

    return reachable(wanted(starts), lambda node: wanted(each for each, _ in node.next_functions))
