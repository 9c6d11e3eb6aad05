"""Observes the model calls that happen inside it. It undoes nothing."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import torch

from ..canonical.form import canonicalize
from ..graph.gaps import BUILT_UNHEARD
from ..graph.model import Graph
from ..graph.node import Node
from ..graph.snapshot import Recording
from ..graph.values import Operand, Value
from .distributed import world
from .intercept.context import Context
from .intercept.dispatch_mode import AtenRecorder
from .intercept.function_mode import FunctionRecorder
from .intercept.own_backward import OwnBackward
from .intercept.pending_work import PendingWork
from .intercept.session_patches import patches
from .intercept.training_calls import TrainingCalls
from .listener import Listener
from .model import walk
from .model.holdings import Holdings
from .model.interface import Interface
from .model.inventory import Inventory
from .pytorch import private
from .status import Status
from .tape.buffer_values import note_buffer_values, note_frozen_tables, note_updated_constants
from .tape.input_nodes import add_inputs
from .tape.left_behind import keep_left_behind
from .tape.loaded_data import keep_data_out
from .tape.output_structure import encode_output
from .tape.position import Position
from .tape.python_reads import Reads
from .tape.tape import Tape
from .training.housekeeping import without_housekeeping
from .training.joint_graph import joint_graph, note_unreached
from .training.joint_tape import JointTape
from .training.loss import Loss, loss_of
from .training.step_log import StepLog
from .weightless.shapes import Weightless

__tracebackhide__ = True
_REENTRANT = "a reentrant checkpoint can lose gradients, which only `backward=True` would show"
_FACTORIES: ContextVar[tuple[Callable[[Tape], Listener], ...]] = ContextVar("makers", default=())
_WITHHELD: ContextVar[list[tuple[Listener, Recording]] | None] = ContextVar("held", default=None)


@contextmanager
def in_every_session(listener_for: Callable[[Tape], Listener]) -> Iterator[None]:
    """Subscribe a listener to each session that is made inside, whoever makes it."""
    token = _FACTORIES.set((*_FACTORIES.get(), listener_for))
    try:
        yield
    finally:
        _FACTORIES.reset(token)


@contextmanager
def withheld() -> Iterator[Callable[[], None]]:
    """Delay the `recorded` callbacks of sessions inside. Yields a function that delivers them."""
    held: list[tuple[Listener, Recording]] = []

    def tell() -> None:
        while held:
            listener, recording = held.pop(0)
            listener.recorded(recording)

    token = _WITHHELD.set(held)
    try:
        yield tell
    finally:
        _WITHHELD.reset(token)


class _SeenWrites(Listener):
    def __init__(self) -> None:
        self.storages: set[int | None] = set()
        #: The ids of the tensors themselves, and of the storages whose elements were written.
        self._tensors: set[int] = set()
        self._overwritten: set[int | None] = set()

    def before_write(self, tensor: torch.Tensor, data: bool) -> None:
        self.storages.add(storage := private.storage_id(tensor))
        self._tensors.add(id(tensor))
        if data:
            self._overwritten.add(storage)

    def may_have_changed(self, tensor: torch.Tensor) -> bool:
        storage = private.storage_id(tensor) if type(tensor) in private.PLAIN_TENSORS else None
        return storage is None or storage in self._overwritten or id(tensor) in self._tensors


class Session:
    """One recording of one model.

    Subscribe listeners, run the model in `with session:`, and hand its output to `returned`. Then
    `differentiate` if there is a joint graph, drop the output, and ask for the `recording`.
    """

    aten_recorder: type[AtenRecorder] = AtenRecorder
    function_recorder: type[FunctionRecorder] = FunctionRecorder
    training_calls: type[TrainingCalls] = TrainingCalls

    def __init__(
        self,
        holdings: Holdings,
        interface: Interface,
        inventories: Sequence[Inventory],
        *,
        joint: bool = False,
        autograd: bool = False,
        step: bool = False,
    ) -> None:
        """`inventories` list what the model and its inputs hold before the call.

        Without `autograd`, a model on the meta device that differentiates raises NeedsAutograd.
        With `step`, the call's own backward passes and its optimizers are recorded.
        """
        joint = joint or step
        self._interface, self._inventories = interface, inventories
        self._arguments = interface.arguments
        self._writes = _SeenWrites()
        self._listeners: list[Listener] = [self._writes]
        tensors = [tensor for inventory in inventories for tensor in inventory.tensors.values()]
        device = next((t.device.type for t in tensors if not (t.is_cpu or t.is_meta)), "cpu")
        self.on_meta = any(tensor.is_meta for tensor in tensors)
        self.status = Status(world.active(), threading.get_ident())
        self.tape = Tape(holdings, Position(device), self._listeners)
        self.tape.may_have_changed = self._writes.may_have_changed
        self.joint = JointTape(self.tape, self.status) if joint else None
        weightless = Weightless(autograd or joint) if self.on_meta else None
        reads, pending = Reads(self.tape), PendingWork(self.tape)
        self._context = Context(self.status, self.tape, reads, pending, self.joint, weightless)
        self._aten = self.aten_recorder(self._context)
        self.step = StepLog(self.tape) if step else None
        special = OwnBackward(self._context, self.step).handlers if self.step else {}
        self._functions = self.function_recorder(self._context, self._aten, special)
        self._training = self.training_calls(self._context, self.step) if self.step else None
        self._open = ExitStack()
        self._output: Value = None
        self._closed = False
        add_inputs(self.tape, interface)
        if self.joint:
            add_inputs(self.joint, interface, local=True)
        for listener_for in _FACTORIES.get():
            self.subscribe(listener_for(self.tape))

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for listener in self._listeners:
                stack.enter_context(listener.observing())
            stack.enter_context(patches(self._context, self._functions))
            if self._training:
                stack.enter_context(self._training.patches())
            stack.enter_context(self._aten)
            stack.enter_context(self._functions)
            self._open = stack.pop_all()
        self.status.base_frame = sys._getframe(1)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.status.base_frame = None  # It would keep the output alive.
        self.tape.closed = error is not None
        self._open.close()

    def returned(self, output: Any) -> None:
        """End the forward pass: note its output, and what it left behind."""
        tape, distributed = self.tape, self.status.distributed
        with self.status.aside():
            for listener in self._listeners:
                listener.returned(output)
            if self.step:
                self.step.finish()
            self._output = encode_output(output, tape)
            for _, tensor in walk.tensors(output) if distributed and not self.joint else ():
                if hasattr(tensor, "wait"):
                    tensor.wait()  # Nobody else will, and torch warns of that at exit.
            keep_left_behind(tape, output, self._inventories, step=bool(self.step))
            if not distributed:  # DDP's broadcast writes to buffers.
                self._declare_hidden_writes()
            if tape.position.met_unknown_autocast:
                tape.add("escape", (BUILT_UNHEARD,), {})
            if tape.position.met_reentrant_checkpoint and not self.joint:
                tape.declare_gap(_REENTRANT)
            note_buffer_values(tape)
            note_frozen_tables(tape)
            tape.fills.returned()
            tape.generators.finish()
            self._context.reads.finish()

    def _declare_hidden_writes(self) -> None:
        for tensor in (t for inventory in self._inventories for t in inventory.written()):
            if private.storage_id(tensor) not in self._writes.storages:
                written = self.tape.operand(tensor)
                if not any(_copies_onto_itself(node, written) for node in self.tape.nodes):
                    self.tape.add("escape", ("a tensor was written out of sight", written), {})

    def differentiate(self, output: Any, loss: Loss) -> None:
        """Run and record the backward pass, unless the call has run it."""
        joint = self.joint
        assert joint is not None
        if self.step and self.step.trains and not joint.is_fresh(output):
            return
        with ExitStack() as stack:
            for listener in self._listeners:
                stack.enter_context(listener.differentiating())
            stack.enter_context(patches(self._context, self._functions))
            stack.enter_context(self._aten)
            self.status.inside = True  # The loss is no part of the forward graph.
            value = loss_of(output, loss)
            self.status.inside = False
            reached = joint.run_backward([value], [None], self._context.weightless)
        joint.announce(reached)

    def close(self) -> None:
        """End the tapes. An unused result that is still alive now is declared as having escaped."""
        tape, joint = self.tape, self.joint
        tape.closed = self._closed = True
        if joint:
            joint.let_go()
        self._note_strays()
        end = len(tape.nodes)
        tape.nodes.append(Node("return", (self._output,), {}))
        tape.fills.declare()
        tape.nodes.append(tape.nodes.pop(end))
        tape.outside.finish()
        note_updated_constants(tape)
        if joint:
            joint.outside.finish()
            note_unreached(joint)

    def _note_strays(self) -> None:
        if not self.status.distributed:
            self.tape.outside.note_strays(self._output)

    def _keep_data_out(self) -> None:
        """Make arguments of the data that the call loaded, and blank those that are given text."""
        tape, read_numbers = self.tape, self._context.reads.any_number
        loaded = keep_data_out(tape, self.joint, self._interface, bool(self.step), read_numbers)
        own = (
            replace(each, plain="") if tape.given.is_text(each.name) else each
            for each in self._arguments
        )
        self._arguments = tuple(sorted((*own, *loaded), key=lambda a: a.name.startswith("**")))

    def recording(self, split_bias: bool = False) -> Recording:
        """Return the canonical graphs."""
        if not self._closed:
            self.close()
        tape, joint = self.tape, self.joint
        self._keep_data_out()
        graph = Graph(tuple(tape.nodes), self._arguments, tape.holdings.state)
        graph = canonicalize(graph, split_bias)
        step = self.step if self.step and self.step.trains else None
        graph = without_housekeeping(graph, split_bias) if step else graph
        recording = Recording(graph)
        if joint:
            both = joint_graph(joint, tape, graph)
            recording = Recording(graph, both).with_state({**graph.state, **both.state})
        if step:
            recording = replace(recording, step=step.step(graph))
        for listener in self._listeners:
            if (held := _WITHHELD.get()) is None:
                listener.recorded(recording)
            elif type(listener).recorded is not Listener.recorded:  # Let the guards be freed.
                held.append((listener, recording))
        return recording


def _copies_onto_itself(node: Node, operand: Operand) -> bool:
    """Whether `operand` is a statistic of an instance norm, which torch 2.9 rewrites in eval."""
    statistics = (node.kwargs.get("running_mean"), node.kwargs.get("running_var"))
    return node.op.endswith(".instance_norm") and operand in statistics
