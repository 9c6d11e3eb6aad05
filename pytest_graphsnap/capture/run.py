"""Runs a model in a session, and leaves everything as it was."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from ..errors import CaptureError
from ..graph.collector import paused, young_only
from ..graph.measures import Compilation, Measures
from ..graph.node import Node
from ..graph.snapshot import Options, Recording, Snapshot
from ..text.older.other_runs import FIRST_CALL, with_other_run
from .distributed import wrappers
from .focus_marks import FocusMarks
from .from_fx import from_fx
from .measure import graph_breaks
from .measure.cost_meter import CostMeter
from .measure.fingerprints import Sampler, on_meta
from .measure.initial_values import starts_of
from .model import checkpoint, walk
from .model.export_ranges import accepted_sizes
from .model.holdings import Holdings, is_model, roots_of
from .model.interface import Interface, split_inputs
from .model.reachability import training_state
from .model.storage import note_storage
from .request import Request
from .restore.guard import Guard
from .restore.lazy_modules import LazyModules, is_lazy
from .restore.outside_state import OutsideState
from .restore.random_state import RandomState
from .restore.surroundings import Trained, surroundings
from .session import Session
from .step_or_call import StepFinder, as_step_or_call
from .tape.numpy_tables import PROBES
from .tape.output_structure import exhausted
from .tape.outside_tensors import OutsideTensors
from .weightless.shapes import NeedsAutograd

__tracebackhide__ = True
_SAVED_VALUES = "`state_dict()` computes values of its own, of which only the types are compared"


def record(request: Request) -> Snapshot:
    """Return the canonical snapshot of one run."""
    if isinstance(request.model, torch.export.ExportedProgram):
        request = replace(request, model=request.model.module())
    no_inputs = isinstance(request.inputs, tuple) and not request.inputs and not request.kwargs
    if isinstance(request.model, torch.fx.GraphModule) and no_inputs:
        if request.backward or request.numerics or request.init or request.cost or request.compile:
            raise CaptureError(
                "`backward=`, `numerics=`, `init=`, `cost=` and `compile=` have to run the model. "
                "Pass its inputs."
            )
        graph = from_fx(request.model, request.split_bias, request.checkpoint)
        return Snapshot((Recording(graph),), Options(split_bias=request.split_bias))
    if not callable(request.model):
        kind = type(request.model).__name__
        raise CaptureError(f"the model must be a module or another callable, not a {kind}.")
    if isinstance(request.model, type):
        raise CaptureError(f"the model is the class {request.model.__name__}. Pass an instance.")
    return as_step_or_call(request, _record_call)


def _record_call(request: Request) -> Snapshot:
    passed = walk.matching((request.inputs, request.kwargs), is_model)
    roots = [*roots_of(request.model).values(), *(model for _, model in passed)]
    random = RandomState()
    # Without weights, the model's reference cycles hold little memory, so the collector can rest.
    weightless = all(map(_is_weightless, roots)) and bool(roots)
    try:
        with (
            paused() if weightless else young_only(),
            wrappers.as_on_first_call(roots),
            surroundings(request.model, roots) as around,
        ):
            try:
                return _Runs(request, random, around, request.differentiates).snapshot()
            except NeedsAutograd:
                return _Runs(request, random, around, autograd=True).snapshot()
    finally:
        random.restore()


def _is_weightless(model: nn.Module) -> bool:
    """Whether one of its first weights is on meta. A frozen table among them may be real."""
    return any(weight.is_meta for weight in islice(model.parameters(), 4))


@dataclass
class _Runs:
    """The runs behind one snapshot. Nearly always, one is enough."""

    request: Request
    random: RandomState
    #: Restores what lies outside the model and its inputs.
    around: Guard
    autograd: bool

    def snapshot(self) -> Snapshot:
        """Record the call. If it filled a cache that a second call reads, record that one."""
        first = self._run(self.request)
        again = first.outside.filled_a_cache() and first.repeatable() and self._run(self.request)
        if again and again.outside.count() > first.outside.count():
            repeated, filling = self._probed_snapshot(again), self._probed_snapshot(first)
            return with_other_run(repeated, FIRST_CALL, lambda: filling)
        return self._probed_snapshot(first)

    def _probed_snapshot(self, run: _Run) -> Snapshot:
        """Return a run's snapshot, after probing which tensors from NumPy are constants."""
        tables, probes = run.outside.tables, []
        if tables.settle_evident() and run.repeatable():
            for probe in range(PROBES):
                if (seen := self._probe(probe)) is not None:
                    probes.append(seen)
                if not tables.steady(probes):
                    break
        if len(probes) > 1:
            tables.settle(tables.steady(probes))
        with paused():
            return run.snapshot()

    def _probe(self, probe: int) -> list[Node] | None:
        """Rerun with other values going to NumPy. Return what comes back, or None on an error."""
        plain = replace(self.request, backward=False, numerics=None, focus=(), checkpoint=None)
        plain = replace(plain, init=False, cost=False, compile=False)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            return self._run(plain, probe).outside.tables.seen()
        return None

    def _run(self, request: Request, probe: int | None = None) -> _Run:
        """Do the lazy initialisation and the warm-ups, then record one run and undo it."""
        random, around = self.random, self.around
        run = _Run(request, self.autograd, random)
        if lazy := [module for module in run.holdings.all_modules() if is_lazy(module)]:
            random.restore()
            run.initialise(lazy, around)
            run = _Run(request, self.autograd, random)
        with ExitStack() as undo:
            cold = run.guard_model() if request.warmup else None
            undo.callback(around.restore)
            if cold:
                undo.callback(cold.restore)
                for _ in range(request.warmup):
                    random.restore()
                    run.forward(cold, around, warming=True)
                    run = _Run(request, self.autograd, random)
            random.restore()
            # After a warm-up, what counts as left on the model is what this run leaves.
            with run.guarded() as guard:
                run.forward(guard, around, probe=probe)
            run.note_checkpoint()
            if request.compile:
                around.restore()
                random.restore()
                run.compilation = _Run(request, self.autograd, random).compiled(around)
        with paused():
            run.close()
        return run


class _Run:
    """One call of the model, with the session that records it."""

    def __init__(self, request: Request, autograd: bool, random: RandomState) -> None:
        self.request, self._autograd, self._random = request, autograd, random
        self._args, self._kwargs = split_inputs(request.inputs, request.kwargs)
        if request.differentiates:  # The backward pass must stop at the inputs.
            given = (self._args, self._kwargs)
            if any(not tensor.is_leaf for _, tensor in walk.tensors(given)):
                self._args, self._kwargs = walk.map_leaves(given, _as_leaf)
        self.interface = Interface(request.model, self._args, self._kwargs, bool(request.step))
        in_sight = {"": request.model, **self.interface.values}
        #: Optimizers, schedulers and scalers. They are restored, and their changes not recorded.
        self._training = training_state(in_sight) if request.step else []
        self.holdings = Holdings(request.model, self.interface.values)
        self._sampler = Sampler(request.exact) if request.numerics else None
        self._lazy: list[nn.Module] = []
        self._meter: CostMeter | None = None
        self.compilation: Compilation | None = None

    def guard_model(self) -> Guard:
        guard, holdings = Guard(), self.holdings
        modules = holdings.all_modules()
        guard.skip([*modules, *holdings.wrappers, *self._training])
        for module in modules:
            if module not in self._lazy:
                guard.watch_module(module)
        owner = getattr(self.request.model, "__self__", self.request.model)
        guard.watch(owner, (None, ()))
        holdings.hold_found(guard)
        return guard

    @contextmanager
    def guarded(self) -> Iterator[Guard]:
        guard = self.guard_model()
        try:
            yield guard
        finally:
            guard.restore()

    def initialise(self, lazy: list[nn.Module], around: Guard) -> None:
        """Run once so that lazy modules get their weights, and undo everything else."""
        self._lazy = lazy
        with self.guarded() as guard:
            self.forward(guard, around, warming=True)

    def forward(
        self, guard: Guard, around: Guard, warming: bool = False, probe: int | None = None
    ) -> None:
        inputs = self._guard_inputs(guard, around)
        session = self._session = self._new_session(guard, inputs, warming)
        self.outside.tables.probe = probe
        session.subscribe(StepFinder() if self.request.step is None else Trained(around))
        try:
            with _training(guard) if self.request.differentiates else _same_grad_mode():
                with session:
                    output = exhausted(self.request.through(self._call))
                session.returned(output)
                if self.request.backward:
                    session.differentiate(output, self.request.backward)
        finally:
            session.tape.closed = True
            inputs.restore()

    def compiled(self, around: Guard) -> Compilation:
        """Run under torch.compile, without a session, and return its graph breaks."""
        request = self.request
        if not self.repeatable():
            raise graph_breaks.used_up()
        with ExitStack() as undo:
            undo.enter_context(wrappers.as_on_first_call(list(self.holdings.roots.values())))
            guard = undo.enter_context(self.guarded())
            undo.callback(self._guard_inputs(guard, around).restore)
            undo.enter_context(_training(guard) if request.differentiates else _same_grad_mode())
            finder = graph_breaks.BreakFinder(self.holdings)
            return finder.run(request.model, self._args, self._kwargs, guard)

    def _guard_inputs(self, guard: Guard, around: Guard) -> Guard:
        inputs = Guard()
        guard.also, around.inner = (inputs, around), (guard, inputs)
        inputs.skip([*self.holdings.all_modules(), *self.holdings.wrappers, *self._training])
        for name, value in self.interface.values.items():
            inputs.watch(value, (name, ()))
        for value in self._training:
            around.watch(value, (None, ()))
        return inputs

    def _new_session(self, guard: Guard, inputs: Guard, warming: bool) -> Session:
        request = self.request
        session = Session(
            self.holdings,
            self.interface,
            (guard, inputs),
            joint=request.differentiates,
            autograd=self._autograd,
            step=bool(request.step),
        )
        if session.step:
            session.step.expect(self._training)
        if session.on_meta and self._sampler:
            raise on_meta()
        if session.on_meta and request.compile:
            raise graph_breaks.on_meta()
        if session.joint:
            wrappers.mend_fake_ddp(self.holdings)
        session.subscribe(guard)
        session.subscribe(OutsideState(session.tape, request.model, guard, self._random))
        if self._lazy:
            session.subscribe(LazyModules(self._lazy, session.status, guard))
        if request.focus:
            session.subscribe(FocusMarks(session.tape, request.focus))
        if self._sampler and not warming:
            session.subscribe(self._sampler)
        if request.cost:
            self._meter = CostMeter(session.tape, session.joint)
            session.subscribe(self._meter)
        return session

    @property
    def outside(self) -> OutsideTensors:
        return self._session.tape.outside

    def repeatable(self) -> bool:
        """Whether the call can be made again: not if an input is an iterator."""
        iterators = walk.matching(self.interface.values, lambda value: isinstance(value, Iterator))
        return next(iterators, None) is None

    def note_checkpoint(self) -> None:
        holdings, shipped = self.holdings, self.request.checkpoint
        if shipped or checkpoint.may_differ(holdings):
            with self.guarded():  # Hooks are the model's code too.
                if checkpoint.note(holdings, self.request.model, shipped):
                    self._session.tape.declare_gap(_SAVED_VALUES)
        note_storage(holdings)

    def close(self) -> None:
        self._session.tape.nodes.extend(accepted_sizes(self.request.model))
        self._session.close()

    def snapshot(self) -> Snapshot:
        request = self.request
        recording = self._session.recording(request.split_bias)
        if self._sampler and request.numerics:
            samples = tuple(self._sampler.samples)
            recording = replace(recording, numerics=replace(request.numerics, samples=samples))
        init = starts_of(self.holdings) if request.init else None
        cost = self._meter.usage() if self._meter else None
        recording = replace(recording, measures=Measures(init, cost, self.compilation))
        options = Options(split_bias=request.split_bias)
        return Snapshot((recording,), options, self.holdings.classes())

    def _call(self) -> Any:
        try:
            return self.request.model(*self._args, **self._kwargs)
        except TypeError:
            # Decorators and hooks may take what the signature does not, so try the call first.
            if misfit := self.interface.misfit():
                raise misfit from None
            raise


@contextmanager
def _training(guard: Guard) -> Iterator[None]:
    guard.before_backward()
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _same_grad_mode() -> torch.set_grad_enabled:
    """Return a context that restores the grad mode, in case the model leaves it switched."""
    return torch.set_grad_enabled(torch.is_grad_enabled())


def _as_leaf(value: Any) -> Any:
    inner = isinstance(value, torch.Tensor) and not value.is_leaf
    return value.detach().requires_grad_() if inner else value
