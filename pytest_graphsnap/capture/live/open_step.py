"""A training step that no function encloses: it begins at a model's call, and ends at a later one.

The whole program runs in between, and `BetweenCalls` picks what of that is recorded.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.weak import WeakIdKeyDictionary

from ...canonical.form import canonical_snapshot
from ...graph.model import Argument, Graph
from ...graph.names import Namer
from ...graph.snapshot import Snapshot
from ...graph.step import Action
from ...graph.traversal import descendants, used, without
from ...graph.values import Operand, Ref, Value
from ..model import walk
from ..model.interface import Interface
from ..pytorch import private
from ..pytorch.tensor_types import result_type
from ..tape.input_nodes import input_tags
from ..tape.output_structure import encode_output
from ..tape.tape import Tape
from ..training.step_log import innermost
from .between_calls import EARLIER, BetweenCalls
from .call_kinds import call_site
from .carried_state import drop_log_totals, keep_averages
from .giving_up import own_work
from .live_session import LiveAten, LiveFunctions, LiveSession, LiveTraining

__tracebackhide__ = True
#: Later backward passes of one update are only counted, once the calls before them repeat.
_MOST_PASSES = 2
#: A step waits so many calls for a backward pass, and so many updates for its last optimizer.
_MOST_CALLS, _MOST_UPDATES = 256, 8
_MOST_EARLY_CALLS = 16


class OpenStep(LiveSession):
    def __init__(self, model: Any, interface: Interface, early: bool = False) -> None:
        """An `early` step begins at a call without gradients, such as a teacher's."""
        super().__init__(model, interface, step=True)
        assert isinstance(self._functions, LiveFunctions) and isinstance(self._aten, LiveAten)
        assert self.joint and self.step
        self._log = self.step
        self.between = BetweenCalls(self._context, self._log, early)
        self._functions.between = self._aten.between = self.between
        self._tapes = (self.tape, self.joint)
        self._inventories = ()  # What a call leaves behind is in that call's own snapshot.
        self._names: Any = WeakIdKeyDictionary()
        self._data: list[str] = []
        self._outputs: dict[Hashable, Value] = {}
        self._sites: set[Hashable] = set()
        self._calls = 0
        #: The nodes that the calls before the first with gradients have returned.
        self._early_results: set[int] = set()
        #: The optimizers whose later rates are in the snapshot, or follow a metric.
        self.scheduled: set[Optimizer] = set()
        #: The optimizers of the models that were called with gradients.
        self.expected: set[Optimizer] = set()
        for tape in self._tapes:
            tape.outside.as_data = partial(self._as_data, tape)

    def begin(self) -> None:
        self.__enter__()
        self.status.base_frame = None

    def call(self, key: Hashable, run: Callable[[], Any], given: Any, gradients: bool) -> Any:
        """Run an outermost call. `key` is the same for one that repeats."""
        between = self.between
        self._calls += 1
        if self.tape.closed:
            return run()
        site = key, call_site()
        accumulating = between.backward_passes >= _MOST_PASSES and not self.stepped
        if accumulating and site in self._sites:
            between.has_skipped_a_call = True
            with between.unrecorded():
                return run()
        self._sites.add(site)
        if gradients:
            between.awaits_loss, between.early = True, False
        between.forget_draws()
        with own_work(self._context):
            for tape in self._tapes:
                for _, tensor in walk.tensors(given):
                    tape.operand(tensor if tape is self.tape else private.local_part(tensor))
        between.model_is_running = True
        try:
            output = run()
        finally:
            between.model_is_running = False
        with own_work(self._context):
            tensors = [tensor for _, tensor in walk.tensors(output)]
            between.class_shapes.update(tuple(t.shape[-1:]) for t in tensors if not t.is_nested)
            if between.early:
                results = map(self.tape.known, tensors)
                self._early_results.update(ref.index for ref in results if type(ref) is Ref)
            elif key not in self._outputs and not self.tape.closed:
                self._outputs[key] = encode_output(output, self.tape)
        return output

    def uses_early_results(self) -> bool:
        """Return whether a backward pass depends on a call before the first with gradients."""
        nodes = self.tape.nodes
        reached = descendants(nodes, self._early_results, through_writes=True)
        return any(nodes[at].op in ("Tensor.backward", "torch.autograd.grad") for at in reached)

    def stepping(self, optimizer: Optimizer) -> None:
        assert isinstance(self._training, LiveTraining)
        self._training.stepping(optimizer)

    @property
    def root(self) -> nn.Module | None:
        """The model that names the step. There is none if it began at an optimizer's closure."""
        return self.tape.holdings.roots.get("")

    @property
    def stepped(self) -> set[Optimizer]:
        return self._log.actors(Action.STEP)

    def is_over(self, key: Hashable) -> bool:
        """Return whether the step ends before this call: as a rule, once each optimizer stepped."""
        passes = self.between.backward_passes
        most = _MOST_EARLY_CALLS if self.between.early else _MOST_CALLS
        if self.tape.closed or (not passes and self._calls >= most):
            return True
        if stepped := self.stepped:
            return self.expected <= stepped or self._log.count(Action.STEP) >= _MOST_UPDATES
        return bool(passes) and not self.expected and key == next(iter(self._outputs), None)

    def _as_data(self, tape: Tape, tensor: torch.Tensor) -> Operand | None:
        """Make an input of a tensor from outside. Inside a model it is a constant: return None."""
        if self.between.model_is_running:
            return None
        if tensor not in self._names:
            self._data.append(f"data {len(self._data)}")
            self._names[tensor] = self._data[-1]
            if tensor.grad_fn and not self.status.in_backward:
                self.tape.add("escape", (EARLIER,), {})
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
                    self.between.forget_draws()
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
        found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        inner = {id(part) for each in found for part in private.scheduler_parts(each)[0]}
        for scheduler in sorted(found, key=lambda each: type(each).__name__):
            optimizer = getattr(scheduler, "optimizer", None)
            ours = optimizer and innermost(optimizer) in self.stepped and id(scheduler) not in inner
            met = scheduler in self._log.actors(Action.SCHEDULE)
            if ours and (met or isinstance(scheduler, ReduceLROnPlateau)):
                self.scheduled.add(innermost(optimizer))
            if ours and not met:
                self._log.before_scheduling(scheduler)
                self._log.after_scheduling(scheduler, with_each_step=False)

    def _with_data(self, snapshot: Snapshot) -> Snapshot:
        """Number the data that is still read, so that what is only logged shifts no name."""
        main = snapshot.main
        assert main.joint
        operands = (
            each.nodes[at] for each in (main.forward, main.joint) for at in used(each.nodes)
        )
        read = {node.args[0] for node in operands if node.op == "input"}
        namer = Namer(frozenset(argument.name for argument in self._arguments))
        names = {name: namer("data") for name in self._data if name in read}
        arguments = [*self._arguments, *(Argument(name, True) for name in names.values())]
        arguments.sort(key=lambda argument: argument.name.startswith("**"))

        def named(graph: Graph) -> Graph:
            nodes, unread = list(graph.nodes), set()
            for at, node in enumerate(nodes):
                if node.op == "input" and node.args[0] in names:
                    nodes[at] = node.calling("input", names[node.args[0]])
                elif node.op == "input" and node.args[0] in self._data:
                    unread.add(at)
            return replace(graph, nodes=without(nodes, unread), arguments=tuple(arguments))

        main = replace(main, forward=named(main.forward), joint=named(main.joint))
        return canonical_snapshot(snapshot.with_main(main))
