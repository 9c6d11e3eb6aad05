"""A training step that no function encloses: it begins at a model's call, and ends at a later one.

In between runs the whole program. What that computes from nothing but its own data is not recorded,
and enters the graph as an input where the step first uses it.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.weak import WeakIdKeyDictionary

from ...canonical.form import canonical_snapshot
from ...graph import ops
from ...graph.model import Argument, Graph
from ...graph.names import Namer
from ...graph.snapshot import Snapshot
from ...graph.step import Action
from ...graph.values import Operand, Ref, Value
from ..model import walk
from ..model.interface import Interface
from ..pytorch import private
from ..pytorch.frames import framework_step
from ..pytorch.tensor_types import result_type
from ..tape.input_nodes import input_tags
from ..tape.output_structure import encode_output
from ..tape.tape import Tape
from ..training.step_log import innermost
from .call_kinds import call_site
from .carried_state import drop_log_totals, keep_averages
from .live_session import LiveSession
from .recorders import LiveAten, LiveFunctions, LiveTraining, give_up

__tracebackhide__ = True
#: Later backward passes of one update are only counted, once the calls before them repeat.
_MOST_PASSES = 2
#: A step waits so many calls for a backward pass, and so many updates for its last optimizer.
_MOST_CALLS, _MOST_UPDATES = 256, 8
_MOST_EARLY_CALLS = 16
_EARLIER = "it differentiates a result that was computed before the step's first model call"


class OpenStep(LiveSession):
    def __init__(self, model: Any, interface: Interface, early: bool = False) -> None:
        """An `early` step begins at a call without gradients, such as a teacher's."""
        super().__init__(model, interface, step=True)
        assert isinstance(self._functions, LiveFunctions) and isinstance(self._aten, LiveAten)
        assert self.joint
        self._functions.step = self._aten.step = self
        self._tapes = (self.tape, self.joint)
        self._inventories = ()  # What a call leaves behind is in that call's own snapshot.
        self._names: Any = WeakIdKeyDictionary()
        self._data: list[str] = []
        self._outputs: dict[Hashable, Value] = {}
        self._pinned: list[torch.Tensor] = []
        #: The tensors that the program has made between calls, without the step.
        self.made_aside: Any = WeakIdKeyDictionary()
        #: The shapes that a table of one number for each of a model's classes may have.
        self._classes: set[tuple[int, ...]] = set()
        self._sites: set[Hashable] = set()
        self._counted = False
        self._in_a_call = False
        self.passes = self.calls = 0
        #: Whether a model has been called with gradients since the last backward pass.
        self.awaits_loss = False
        #: Whether it is early and no model has been called with gradients, and the results so far.
        self.early, self._early_results = early, set[int]()
        #: The optimizers whose later rates are in the snapshot, or follow a metric.
        self.scheduled: set[Optimizer] = set()
        #: The optimizers of the models that were called with gradients.
        self.expected: set[Optimizer] = set()
        for tape in self._tapes:
            tape.outside.as_data = partial(self._as_data, tape)

    def begin(self) -> None:
        self.__enter__()
        self.status.base_frame = None

    def is_in_a_call(self) -> bool:
        """Return whether a model, its backward pass or its wrapper is running."""
        if self._in_a_call or self.status.in_backward:
            return True
        return self.status.distributed and bool(framework_step(None))

    def follows(self, operands: list[torch.Tensor]) -> bool:
        """Return whether an operation on these is a part of the step."""
        known = [self._is_known(tensor) for tensor in operands]
        return any(known) and not self.counts_any([t for t, k in zip(operands, known) if not k])

    def _is_known(self, tensor: torch.Tensor) -> bool:
        """Return whether the step made or holds a tensor. An early call's inputs count as data."""
        if (origin := self.tape.known(tensor)) is None:
            return isinstance(tensor, nn.Parameter) and id(tensor) in self.tape.holdings.held
        given = type(origin) is Ref and self.tape.nodes[origin.index].op == "input"
        return not (self.early and given)

    def counts_any(self, unknown: list[torch.Tensor]) -> bool:
        """Return whether one of these comes from a call that was only counted."""
        with private.no_torch_function():
            return self._counted and any(tensor.grad_fn for tensor in unknown)

    def is_state(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has a parameter's shape, as a momentum or an average has."""
        weights = (t for t, _ in self.tape.holdings.held.values() if isinstance(t, nn.Parameter))
        with private.no_torch_function():
            plain = tensor.is_floating_point() and not tensor.is_nested
            return plain and any(weight.shape == tensor.shape for weight in weights)

    def pin(self, tensor: torch.Tensor | None) -> None:
        """Have the values of a tensor compared that would otherwise be data."""
        with self._careful():
            if tensor is not None and self.tape.known(tensor) is None and not tensor.requires_grad:
                self._pinned.append(tensor)  # Only what outlives the step counts as a constant.
                for tape in self._tapes:
                    tape.bind(tensor, tape.outside.tensor(tensor))

    def pin_tables(self, op: str, operands: list[torch.Tensor]) -> bool:
        """Pin the operands that are constants of a loss, and return whether there is one.

        They were there before the step, and are spread over the batch as a mean is, or hold a
        number for each class, as in `ALPHA[labels]`. One that does not outlive the step is a gap.
        """
        with private.no_torch_function():
            older = (t for t in operands if t not in self.made_aside and not self._is_known(t))
            tables = [t for t in older if t.is_floating_point() and not t.requires_grad]
            if op == "getitem":
                is_a_lookup = len(operands) == 2 and operands[1].dtype is torch.int64
                tables = [t for t in tables if is_a_lookup and tuple(t.shape) in self._classes]
            else:
                tables = [t for t in tables if any(_is_spread(t, other) for other in operands)]
        with self._careful():
            for tensor in tables:
                for tape in self._tapes:
                    tape.bind(tensor, tape.outside.tensor(tensor))
        return bool(tables)

    def forget(self, tensor: torch.Tensor) -> None:
        """Take a tensor that the step has made for data from now on."""
        for tape in self._tapes:
            tape.unbind(tensor)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run what is no part of the step, and whatever it draws."""
        try:
            with self.status.unrecorded():
                yield
        finally:
            self._forget_draws()

    def _forget_draws(self) -> None:
        with self.status.aside():
            for tape in self._tapes:
                tape.generators.after_draw()

    def call(self, key: Hashable, run: Callable[[], Any], given: Any, gradients: bool) -> Any:
        """Run an outermost call. `key` is the same for one that repeats."""
        self.calls += 1
        if self.tape.closed:
            return run()
        site = key, call_site()
        if self.passes >= _MOST_PASSES and not self.stepped and site in self._sites:
            self._counted = True
            with self.aside():
                return run()
        self._sites.add(site)
        if gradients:
            self.awaits_loss, self.early = True, False
        self._forget_draws()
        with self._careful():
            for tape in self._tapes:
                for _, tensor in walk.tensors(given):
                    tape.operand(tensor if tape is self.tape else private.local_part(tensor))
        self._in_a_call = True
        try:
            output = run()
        finally:
            self._in_a_call = False
        with self._careful():
            self._classes.update(
                tuple(t.shape[-1:]) for _, t in walk.tensors(output) if not t.is_nested
            )
            if self.early:
                results = (self.tape.known(tensor) for _, tensor in walk.tensors(output))
                self._early_results.update(ref.index for ref in results if type(ref) is Ref)
            elif key not in self._outputs and not self.tape.closed:
                self._outputs[key] = encode_output(output, self.tape)
        return output

    def uses_early_results(self) -> bool:
        """Return whether a backward pass depends on a call before the first with gradients."""
        reached = set(self._early_results)
        for at, node in enumerate(self.tape.nodes):
            if any(ref.index in reached for ref in ops.value_refs(node)):
                reached.add(at)
                reached.update(each.index for each in ops.written(node) if type(each) is Ref)
                if node.op in ("Tensor.backward", "torch.autograd.grad"):
                    return True
        return False

    @contextmanager
    def _careful(self) -> Iterator[None]:
        """Do work of our own. An error in it ends the recording, and not the program."""
        try:
            with self.status.aside():
                yield
        except Exception as error:
            give_up(self._context, error)

    def differentiating(self, recorded: bool) -> None:
        """Callback for a backward pass. One that is not recorded is counted, or is a gap."""
        assert self.step
        self.passes, self.awaits_loss = self.passes + 1, False
        if recorded:
            return
        if self._counted:
            self.step.repeat(Action.BACKWARD)
        else:
            self.tape.add("escape", (_EARLIER,), {})

    def stepping(self, optimizer: Optimizer) -> None:
        assert isinstance(self._training, LiveTraining)
        self._training.stepping(optimizer)

    @property
    def stepped(self) -> set[Optimizer]:
        assert self.step
        return self.step.actors(Action.STEP)

    def is_over(self, key: Hashable) -> bool:
        """Return whether the step ends before this call: as a rule, once each optimizer stepped."""
        assert self.step
        most = _MOST_EARLY_CALLS if self.early else _MOST_CALLS
        if self.tape.closed or (not self.passes and self.calls >= most):
            return True
        if stepped := self.stepped:
            return self.expected <= stepped or self.step.count(Action.STEP) >= _MOST_UPDATES
        return bool(self.passes) and not self.expected and key == next(iter(self._outputs), None)

    def _as_data(self, tape: Tape, tensor: torch.Tensor) -> Operand | None:
        """Make an input of a tensor from outside. Inside a model it is a constant: return None."""
        if self._in_a_call:
            return None
        if tensor not in self._names:
            self._data.append(f"data {len(self._data)}")
            self._names[tensor] = self._data[-1]
            if tensor.grad_fn and not self.status.in_backward:
                self.tape.add("escape", (_EARLIER,), {})
        steps = (self._names[tensor],)
        with self.status.aside():
            ref = tape.add("input", steps, {}, result_type(tensor), input_tags(steps, tensor))
        tape.nodes[-1] = replace(tape.nodes[-1], module="", calls=(), modes=())
        return ref

    def end(self, seeded: bool) -> Snapshot:
        """Finish the recording. The modes stay in force, idle, until the session is left."""
        try:
            with self.status.aside():
                if not self.status.failure:
                    self._note_later_schedules()
                    self._forget_draws()
                    self.returned(None)
                    self._output = tuple(self._outputs.values())
                return self._with_data(self.snapshot(seeded))
        finally:
            self.stop()

    def stop(self) -> None:
        for tape in self._tapes:
            tape.closed = True

    def _note_strays(self) -> None:
        """Keep only averages of weights. A program also holds on to results for its own log."""
        keep_averages(self.tape, self._data)

    def close(self) -> None:
        super().close()
        drop_log_totals(*self._tapes, self._data)

    def _note_later_schedules(self) -> None:
        """Add the schedulers that did not run in this step, such as those stepped once an epoch."""
        assert self.step
        found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        inner = {id(part) for each in found for part in private.scheduler_parts(each)[0]}
        for scheduler in sorted(found, key=lambda each: type(each).__name__):
            optimizer = getattr(scheduler, "optimizer", None)
            ours = optimizer and innermost(optimizer) in self.stepped and id(scheduler) not in inner
            met = scheduler in self.step.actors(Action.SCHEDULE)
            if ours and (met or isinstance(scheduler, ReduceLROnPlateau)):
                self.scheduled.add(innermost(optimizer))
            if ours and not met:
                self.step.before_scheduling(scheduler)
                self.step.after_scheduling(scheduler, with_each_step=False)

    def _with_data(self, snapshot: Snapshot) -> Snapshot:
        """Number the data that is still read, so that what is only logged shifts no name."""
        main = snapshot.main
        assert main.joint
        read = {
            graph.nodes[ref.index].args[0]
            for graph in (main.forward, main.joint)
            for node in graph.nodes
            for ref in ops.value_refs(node)
            if graph.nodes[ref.index].op == "input"
        }
        namer = Namer(frozenset(argument.name for argument in self._arguments))
        names = {name: namer("data") for name in self._data if name in read}
        arguments = [*self._arguments, *(Argument(name, True) for name in names.values())]
        arguments.sort(key=lambda argument: argument.name.startswith("**"))

        def named(graph: Graph) -> Graph:
            nodes = list(graph.nodes)
            for at, node in enumerate(nodes):
                if node.op == "input" and (name := node.args[0]) in self._data:
                    new = node.calling("input", names[name]) if name in names else None
                    nodes[at] = new or replace(node.calling("unused"), tags=())
            return replace(graph, nodes=tuple(nodes), arguments=tuple(arguments))

        main = replace(main, forward=named(main.forward), joint=named(main.joint))
        return canonical_snapshot(snapshot.with_main(main))


def _is_spread(table: torch.Tensor, batch: torch.Tensor) -> bool:
    """Return whether a tensor of several numbers is broadcast along another's first axis."""
    if table.is_nested or batch.is_nested or table.numel() < 2 or batch.dim() < 2:
        return False
    return len(batch) > 1 and (table.dim() < batch.dim() or len(table) == 1)
