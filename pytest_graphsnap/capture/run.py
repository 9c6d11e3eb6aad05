"""Runs a model once under the recorder, and leaves everything as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..canonical.form import canonicalize
from ..errors import CaptureError
from ..graph import ops
from ..graph.collector import paused, young_only
from ..graph.model import Graph
from ..graph.node import Node
from ..graph.paths import is_index, join
from ..graph.snapshot import Options, Recording, Snapshot
from ..graph.values import Make, Ref, State, Value, collect_operands
from . import sharding, walk
from .backward import JointTape, loss_of
from .boundary import Boundary
from .follow import following
from .from_fx import from_fx, is_exported
from .generators import RandomState
from .guard import Guard
from .holdings import Holdings, optimizers_of, roots_of
from .interface import Interface, encode_output, exhausted, path_text, split_inputs
from .joint import finished, named_gradients
from .lazy import is_lazy, watch_once_initialised
from .meta import NeedsAutograd, Weightless
from .numerics import Sampler, on_meta
from .recorder import Recorder
from .request import Request

__tracebackhide__ = True


def record(request: Request) -> Snapshot:
    """Return the canonical snapshot of one run."""
    if is_exported(request.model):
        request = replace(request, model=request.model.module())
    no_inputs = isinstance(request.inputs, tuple) and not request.inputs and not request.kwargs
    if isinstance(request.model, torch.fx.GraphModule) and no_inputs:
        if request.backward or request.numerics:
            raise CaptureError(
                "`backward=` and `numerics=` have to run the model. Pass its inputs."
            )
        graph = from_fx(request.model, request.split_bias)
        return Snapshot((Recording(graph),), Options(split_bias=request.split_bias))
    if not callable(request.model):
        kind = type(request.model).__name__
        raise CaptureError(f"the model must be a module or another callable, not a {kind}.")
    if isinstance(request.model, type):
        raise CaptureError(f"the model is the class {request.model.__name__}. Pass an instance.")
    roots = list(roots_of(request.model).values())
    random, optimizers = RandomState(), Guard()
    for optimizer in optimizers_of(request.model):
        optimizers.watch(optimizer, (None, ()))
    try:
        with young_only(), sharding.as_on_first_call(roots):
            try:
                return _record(request, random, autograd=bool(request.backward))
            except NeedsAutograd:
                return _record(request, random, autograd=True)
    finally:
        optimizers.restore()
        random.restore()


def _record(request: Request, random: RandomState, autograd: bool) -> Snapshot:
    run = _Run(request, autograd)
    if lazy := [module for module, _ in run.holdings.modules.values() if is_lazy(module)]:
        random.restore()
        run.initialise(lazy)
        run = _Run(request, autograd)
    guard = run.guard_model()
    try:
        for _ in range(request.warmup):
            random.restore()
            run.forward(guard, warming=True)
            run = _Run(request, autograd)
        random.restore()
        # After a warm-up, what counts as left on the model is what this run leaves.
        current = run.guard_model() if request.warmup else guard
        try:
            run.forward(current)
        finally:
            if current is not guard:
                current.restore()
    finally:
        guard.restore()
    with paused():
        return run.snapshot()


class _Run:
    def __init__(self, request: Request, autograd: bool) -> None:
        self.request, self._autograd = request, autograd
        self._args, self._kwargs = split_inputs(request.inputs, request.kwargs)
        if request.backward:  # The backward pass must stop at the inputs.
            given = (self._args, self._kwargs)
            if any(not tensor.is_leaf for _, tensor in walk.tensors(given)):
                self._args, self._kwargs = walk.map_leaves(given, _as_leaf)
        self.interface = Interface(request.model, self._args, self._kwargs)
        self.holdings = Holdings(request.model)
        self._sampler = Sampler(request.exact) if request.numerics else None
        self._lazy: list[nn.Module] = []

    def guard_model(self) -> Guard:
        guard, holdings = Guard(), self.holdings
        modules = [module for module, _ in holdings.modules.values()]
        guard.skip([*modules, *holdings.wrappers])
        for module in modules:
            if module not in self._lazy:
                guard.watch_module(module)
        owner = getattr(self.request.model, "__self__", self.request.model)
        guard.watch(owner, (None, ()))
        for (module, steps), value in guard.found:
            parts = [step.items[0] if isinstance(step, Make) else step for step in steps]
            if all(map(_is_path_part, steps)):
                for path in holdings.modules[id(module)][1] if module is not None else [""]:
                    if (name := join(path, ".".join(map(str, parts)))) not in holdings.state:
                        holdings.hold(value, name)
        return guard

    def initialise(self, lazy: list[nn.Module]) -> None:
        """Run once so that lazy modules get their weights, and undo everything else."""
        self._lazy = lazy
        guard = self.guard_model()
        try:
            self.forward(guard, warming=True)
        finally:
            guard.restore()

    def forward(self, guard: Guard, warming: bool = False) -> None:
        request, interface = self.request, self.interface
        inputs = Guard()
        inputs.skip([module for module, _ in self.holdings.modules.values()])
        for name, value in interface.values.items():
            inputs.watch(value, (name, ()))
        guard.also = inputs
        tensors = [*guard.tensors.values(), *inputs.tensors.values()]
        meta = any(tensor.is_meta for tensor in tensors)
        if meta and self._sampler:
            raise on_meta()
        if meta and request.backward and sharding.fully_sharded(self.holdings):
            raise CaptureError(
                "FSDP2 cannot run a backward pass on weights that are on the meta device. Drop "
                "`backward=` here, and use it on a small configuration with real weights."
            )
        recorder = Recorder(self.holdings, guard, Weightless(self._autograd) if meta else None)
        self._recorder, tape = recorder, recorder.tape
        devices = (t.device.type for t in tensors if not (t.is_cpu or t.is_meta))
        recorder.place.device = next(devices, "cpu")
        interface.add_inputs(tape)
        joint = recorder.aten.joint = JointTape(recorder) if request.backward else None
        if joint:
            interface.add_inputs(joint, local=True)
            sharding.mend_fake_ddp(self.holdings)
        if request.focus:
            recorder.focus = Boundary(tape, request.focus)
        if self._sampler and not warming:
            recorder.observer = self._sampler.output
        try:
            with ExitStack() as stack:
                watch_once_initialised(self._lazy, recorder, stack)
                if joint:
                    stack.enter_context(_training(guard))
                stack.enter_context(following(recorder))
                with recorder:
                    output = exhausted(self._call())
                with recorder.aside():
                    self._finish_forward(output, guard, inputs)
                if joint:
                    recorder.inside = True  # The loss is no part of the forward graph.
                    loss = loss_of(output, request.backward)
                    recorder.inside = False
                    joint.run_backward(loss)
            if joint and self._sampler:
                for name, gradient in joint.named_gradients():
                    self._sampler.add("gradient", name, "", gradient)
        finally:
            tape.closed = True
            del recorder.boundary  # This frame, which would keep the output alive.
            inputs.restore()

    def _call(self) -> Any:
        try:
            return self.request.model(*self._args, **self._kwargs)
        except TypeError:
            # Decorators and hooks may take what the signature does not, so try the call first.
            if misfit := self.interface.misfit():
                raise misfit from None
            raise

    def _finish_forward(self, output: Any, guard: Guard, inputs: Guard) -> None:
        recorder, tape = self._recorder, self._recorder.tape
        if recorder.observer:
            recorder.observer("", output)
        self._output = encode_output(output, tape)
        for _, tensor in walk.tensors(output) if recorder.distributed else ():
            if hasattr(tensor, "wait") and not self.request.backward:
                tensor.wait()  # Nobody else will, and torch warns of that at exit.
        returned = set(collect_operands([self._output], []))
        for (owner, steps), value in (*guard.changed(), *inputs.changed()):
            for more, tensor in walk.tensors(value):
                gathered = recorder.distributed and isinstance(tensor, nn.Parameter)  # By FSDP.
                origin = None if gathered else tape.known(tensor)
                if isinstance(origin, Ref) and not (isinstance(owner, str) and origin in returned):
                    self._keep(owner, (*steps, *more), origin)
        for tensor in (*guard.written_unseen(), *inputs.written_unseen()):
            if not recorder.distributed:  # DDP's broadcast writes to buffers.
                tape.add("escape", ("a tensor was written out of sight", tape.operand(tensor)), {})
        tape.generators.finish()
        recorder.reads.finish()

    def _keep(self, owner: Any, steps: tuple[Value, ...], origin: Ref) -> None:
        nodes, module, calls = self._recorder.tape.nodes, "", ()
        if isinstance(owner, nn.Module):
            module = self.holdings.modules[id(owner)][1][0]
            last, end = self._recorder.last_calls.get(id(owner), ((), 0))
            if origin.index < end:
                calls, module = last, last[-1][0]
        name = path_text(owner if isinstance(owner, str) else "", steps)
        source = nodes[origin.index].source
        nodes.append(Node("keep", (name, origin), {}, None, module, calls, source=source))

    def snapshot(self) -> Snapshot:
        request, recorder = self.request, self._recorder
        tape, joint, state = recorder.tape, recorder.aten.joint, self.holdings.state
        if not recorder.distributed:
            tape.unseen.note_strays(self._output)
        tape.nodes.append(Node("return", (self._output,), {}))
        tape.unseen.finish()
        if joint:
            joint.gradients = {key: (value, None) for key, (value, _) in joint.gradients.items()}  # type: ignore[misc]
            joint.unseen.finish()
            reached = {key.path for key in joint.gradients if isinstance(key, State)}
            for path, entry in state.items():
                if (
                    entry.kind == "param"
                    and not entry.frozen
                    and (entry.tied or path) not in reached
                ):
                    state[path] = replace(entry, unreached=True)
        nodes, arguments = tuple(tape.nodes), self.interface.arguments
        graph = canonicalize(Graph(nodes, arguments, state), request.split_bias)
        recording = Recording(graph)
        if joint:
            forward = {node.uid: node for node in graph.nodes if node.op not in ops.CHECKS}
            both = canonicalize(
                Graph(tuple(finished(joint, tape, forward)), graph.arguments, state)
            )
            both = canonicalize(named_gradients(both))
            recording = Recording(graph, both).with_state({**graph.state, **both.state})
        if self._sampler and request.numerics:
            samples = tuple(self._sampler.samples)
            recording = replace(recording, numerics=replace(request.numerics, samples=samples))
        options = Options(split_bias=request.split_bias)
        return Snapshot((recording,), options, self.holdings.classes())


@contextmanager
def _training(guard: Guard) -> Iterator[None]:
    guard.clear_gradients()
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _as_leaf(value: Any) -> Any:
    inner = isinstance(value, torch.Tensor) and not value.is_leaf
    return value.detach().requires_grad_() if inner else value


def _is_path_part(step: Value) -> bool:
    """Whether a file's `Tree` can follow this step."""
    if isinstance(step, Make):
        return step.kind == "attr" and _is_path_part(step.items[0])
    if type(step) is str:
        return bool(step) and "." not in step and not is_index(step)
    return type(step) is int and 0 <= step < 10**9
