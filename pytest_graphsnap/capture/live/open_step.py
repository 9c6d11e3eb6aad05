"""A training step that no function encloses: it begins at a model's call, and ends at a later one.

In between runs the whole program. What that computes from nothing but its own data is not recorded,
and enters the graph as an input where the step first uses it.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from ...canonical.form import canonical_snapshot
from ...graph import ops
from ...graph.model import Argument, Graph
from ...graph.names import Namer
from ...graph.snapshot import Snapshot
from ...graph.step import Action
from ...graph.values import Operand, Value
from ..model import walk
from ..model.interface import Interface
from ..pytorch import private
from ..pytorch.frames import framework_step
from ..pytorch.functions import Function, Kind, identify
from ..pytorch.tensor_types import result_type
from ..tape.inputs import input_tags
from ..tape.outputs import encode_output
from ..tape.tape import Tape
from ..training.step_log import innermost
from .session import LiveAten, LiveFunctions, LiveSession, LiveTraining, give_up

__tracebackhide__ = True
#: Later backward passes of one update are only counted, once the calls before them repeat.
_MOST_PASSES = 2
#: A step waits so many calls for a backward pass, and so many updates for its last optimizer.
_MOST_CALLS, _MOST_UPDATES = 256, 8
_COMPUTING = (Kind.OPERATION, Kind.CAST, Kind.LITERAL, Kind.UNNAMED, Kind.FLEX_ATTENTION)
_EARLIER = "it differentiates a result that was computed before the step's first model call"


class _Sieve(LiveFunctions):
    step: OpenStep

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, kwargs = self.step, kwargs or {}
        if self._tape.closed or self._status.inside or step.is_in_a_call():
            return super().__torch_function__(func, types, args, kwargs)
        kind, given = identify(func).kind, walk.leaves([args, list(kwargs.values())])
        ours = kind is not Kind.QUERY and step.follows(given)
        if func in (torch.Tensor.backward, torch.autograd.backward):
            step.passes += 1
            if ours:
                return super().__torch_function__(func, types, args, kwargs)
            step.count_pass()
        elif kind is Kind.GRAD_MODE or (ours and (kind in _COMPUTING or func in self._special)):
            return super().__torch_function__(func, types, args, kwargs)
        elif kind is Kind.QUERY:
            return func(*args, **kwargs)
        with step.aside():  # Data, or a number for the log.
            return func(*args, **kwargs)


class _AtenSieve(LiveAten):
    """Some work reaches no function mode, such as taking a batch over from a worker."""

    step: OpenStep

    def _record(self, function: Function, func: Any, args: Any, kwargs: Any, inside: bool) -> Any:
        step, given = self.step, [args, list(kwargs.values())]
        if inside or step.is_in_a_call() or step.follows(walk.leaves(given)):
            return super()._record(function, func, args, kwargs, inside)
        return func(*args, **kwargs)


class _Training(LiveTraining):
    def _hooked(self, stepping: Callable[..., None]) -> AbstractContextManager[object]:
        """A step may begin in an optimizer's hook, where no other can be registered."""
        self.stepping = stepping
        return nullcontext()


class OpenStep(LiveSession):
    aten_recorder = _AtenSieve
    function_recorder = _Sieve
    training_calls = _Training

    def __init__(self, model: Any, interface: Interface) -> None:
        super().__init__(model, interface, step=True)
        assert isinstance(self._functions, _Sieve) and isinstance(self._aten, _AtenSieve)
        assert self.joint
        self._functions.step = self._aten.step = self
        self._tapes = (self.tape, self.joint)
        self._inventories = ()  # What a call leaves behind is in that call's own snapshot.
        self._names: Any = WeakIdKeyDictionary()
        self._data: list[str] = []
        self._outputs: dict[Hashable, Value] = {}
        self._counted = False
        self._in_a_call = False
        self.passes = self.calls = 0
        #: The optimizers of the models that were called with gradients.
        self.expected: set[Optimizer] = set()
        for tape in self._tapes:
            tape.outside.as_data = partial(self._as_data, tape)

    def begin(self) -> None:
        self.__enter__()
        self.status.base_frame = None

    def is_in_a_call(self) -> bool:
        """Whether a model, its backward pass or its wrapper is running, and not the program."""
        if self._in_a_call or self.status.in_backward:
            return True
        return self.status.distributed and bool(framework_step(None))

    def follows(self, operands: list[torch.Tensor]) -> bool:
        """Whether an operation on these is a part of the step."""
        held = self.tape.holdings.held
        known = [
            self.tape.known(t) is not None or (isinstance(t, nn.Parameter) and id(t) in held)
            for t in operands
        ]
        with private.no_torch_function():
            counted = self._counted and any(t.grad_fn for t, k in zip(operands, known) if not k)
        return any(known) and not counted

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

    def call(self, key: Hashable, run: Callable[[], Any], given: Any) -> Any:
        """Run an outermost call. `key` is the same for one that repeats."""
        self.calls += 1
        if self.tape.closed:
            return run()
        if self.passes >= _MOST_PASSES and not self.stepped and key in self._outputs:
            self._counted = True
            with self.aside():
                return run()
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
            if key not in self._outputs and not self.tape.closed:
                self._outputs[key] = encode_output(output, self.tape)
        return output

    @contextmanager
    def _careful(self) -> Iterator[None]:
        try:
            with self.status.aside():
                yield
        except Exception as error:
            give_up(self._context, error)

    def count_pass(self) -> None:
        assert self.step
        if self._counted:
            self.step.repeat(Action.BACKWARD)
        else:
            self.tape.add("escape", (_EARLIER,), {})

    def stepping(self, optimizer: Optimizer) -> None:
        assert isinstance(self._training, _Training)
        self._training.stepping(optimizer)

    @property
    def stepped(self) -> set[Optimizer]:
        assert self.step
        return self.step.actors(Action.STEP)

    def is_over(self, key: Hashable) -> bool:
        """Whether a call is past it: each optimizer of its models has stepped, as a rule."""
        assert self.step
        if self.tape.closed or (not self.passes and self.calls >= _MOST_CALLS):
            return True
        if stepped := self.stepped:
            return self.expected <= stepped or self.step.count(Action.STEP) >= _MOST_UPDATES
        return bool(self.passes) and not self.expected and key == next(iter(self._outputs), None)

    def _as_data(self, tape: Tape, tensor: torch.Tensor) -> Operand | None:
        """What a model's own code reads from elsewhere is a constant, as in any snapshot."""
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
        """The program keeps what it likes."""

    def _note_later_schedules(self) -> None:
        """A scheduler that is stepped once in an epoch has not been met."""
        assert self.step
        found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        inner = {id(part) for each in found for part in private.scheduler_parts(each)[0]}
        for scheduler in sorted(found, key=lambda each: type(each).__name__):
            optimizer = getattr(scheduler, "optimizer", None)
            ours = optimizer and innermost(optimizer) in self.stepped and id(scheduler) not in inner
            if ours and scheduler not in self.step.actors(Action.SCHEDULE):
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
