"""A user's callable, the tensors that it holds, and runs of it that leave no trace."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.conditions.model_modes import in_mode
from ...capture.conditions.other_inputs import Inputs
from ...capture.model import walk
from ...capture.model.holdings import Holdings
from ...capture.model.inventory import Change
from ...capture.model.reachability import Reached, is_training_state, reachable
from ...capture.pytorch import dynamo, private
from ...capture.request import Request
from ...capture.restore.guard import Guard
from ...capture.restore.lazy_modules import is_lazy
from ...capture.restore.random_state import RandomState, seed_everything
from ...capture.tape.output_structure import exhausted
from ...errors import CaptureError
from ...graph.paths import last_part
from .discovery import Discovery
from .returned import flattened, is_cache
from .trace import Trace, Tracer
from .widening import Observer, Widening, is_narrow

__tracebackhide__ = True
#: Buffers that training fills, and that are weights as much as parameters are.
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Setup:
    """All that decides a run besides the code."""

    #: One for each of `Inputs.tensors`. The run gets copies.
    inputs: Sequence[Tensor]
    #: What stands in for the values of held tensors, by their ids. The run leaves it as it is.
    values: Mapping[int, Tensor] = field(default_factory=dict)
    #: The dtypes that become float64. With none, the code runs in its own dtypes.
    widened: Collection[torch.dtype] = ()
    seed: int = 0
    #: None leaves each module in its mode, and gradients on or off as they are.
    training: bool | None = None
    grad: bool | None = None
    #: The results to differentiate, each with the seed of the gradient that it is given.
    backward: Mapping[str, int] = field(default_factory=dict)
    #: Is called before the run, once the `values` are in place. What it changes is undone.
    prepare: Callable[[], Any] | None = None
    #: Is entered around the call.
    around: AbstractContextManager[Any] = field(default_factory=nullcontext)


@dataclass
class Result:
    """What one run gave and left. Weights go by their names."""

    returned: dict[str, Tensor]
    gradients: dict[str, Tensor]
    #: By labels such as "the input x".
    input_gradients: dict[str, Tensor]
    #: The weights that it may have changed, before and after.
    updated: dict[str, tuple[Tensor, Tensor]]
    #: The same for the checkpoint's float buffers that it wrote to or replaced, but for caches.
    buffers: dict[str, tuple[Tensor, Tensor]]
    #: Each input as the call left it, under its label in a report; and the labels of those written.
    inputs: dict[str, Tensor]
    overwritten: list[str]
    #: The attributes that it set, and the held tensors that it changed.
    changes: list[Change]
    written: list[str]
    drew: str
    rounded: bool
    trace: Trace | None

    @property
    def updates(self) -> dict[str, Tensor]:
        """How far each of the `updated` weights moved."""
        return {name: after - before for name, (before, after) in self.updated.items()}


@dataclass(frozen=True)
class _FinishedCall:
    """A call that has just returned."""

    #: The inputs that gradients arrive at, and the copies of them that the call was given.
    leaves: list[Tensor]
    given: list[Tensor]
    #: The held tensors as they were before it.
    before: dict[str, Tensor]
    returned: dict[str, Tensor]
    mode: Widening


class CallRaised(Exception):
    """The user's code raised the error that is this one's cause."""


def first_line_of(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


class Subject:
    """A callable and its inputs. It *holds* the tensors that it uses and that outlive a call.

    Call `rehearse` before `run`, to find those that no attribute leads to.
    """

    def __init__(self, call: Any, inputs: Inputs, label: str) -> None:
        if not callable(call) or isinstance(call, type):
            what = f"the class {call.__name__}" if callable(call) else f"a {type(call).__name__}"
            raise CaptureError(f"{label} must be a module or another callable, not {what}.")
        self.call, self.inputs, self.label = call, inputs, label
        #: The tensors among the inputs, and what a report calls each.
        self.given = [each.tensor for each in inputs.tensors]
        self.input_labels = [f"the input {each.name}" for each in inputs.tensors]
        self.holdings = Holdings(call, inputs.interface.values)
        self._near = list(reachable({"": call}))
        self._optimizers: list[Any] = []
        self._require_values()
        self.holdings.hold_found(self._guard())
        #: The ids of the held tensors that the call reads.
        self.read: set[int] = set()
        #: For an input that indexes an embedding, by its position: the number of rows.
        self.rows: dict[int, int] = {}
        #: Those of the floats among its weights and inputs.
        self.dtypes: set[torch.dtype] = set()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that it holds, each under its first name."""
        held = self.holdings.held.values()
        return {paths[0]: tensor for tensor, paths in held if isinstance(tensor, Tensor)}

    @property
    def weights(self) -> dict[str, Tensor]:
        """Those that may hold any values: parameters, and running statistics."""
        return {name: tensor for name, tensor in self.tensors.items() if is_weight(name, tensor)}

    @property
    def widened(self) -> set[torch.dtype]:
        """The dtypes that a run in float64 replaces. A cast to another is meant to round."""
        return {torch.float32, torch.complex64, *filter(is_narrow, self.dtypes)}

    def _require_values(self) -> None:
        if any(map(is_lazy, self.holdings.all_modules())):
            raise CaptureError(f"{self.label} has lazy modules. Call it once to give them weights.")
        if any(tensor.is_meta for tensor in (*self.tensors.values(), *self.given)):
            raise CaptureError(
                f"{self.label} or its inputs are on the meta device, and this check needs values. "
                "Use a small configuration with real weights."
            )
        if any(weight.is_inference() for weight in self.weights.values()):
            raise CaptureError(
                f"{self.label} was built under `inference_mode`, so its weights cannot be set "
                "aside. Build it outside that block."
            )
        if any(walk.matching(self.inputs.interface.values, lambda v: isinstance(v, Iterator))):
            raise CaptureError("an iterator among the inputs is used up by one call. Pass a list.")

    # Finding what it holds.

    def rehearse(self, setup: Setup) -> Result:
        """Run the call in its own dtypes, to fill in `holdings`, `read`, `rows` and `dtypes`."""
        found = Discovery(self.holdings)
        try:
            with found.hearing_calls():
                result = self._run(setup, found.begin)
        except CallRaised as raised:
            error = raised.__cause__
            said = f"{type(error).__name__} on the given inputs: {error}"
            raise CaptureError(f"{self.label} raised {said}") from error
        found.add_to_holdings({id(each.value): each.name for each in reversed(self._near)})
        storages = set(map(private.storage_id, found.older.values()))
        self.read = {id(t) for t in self.tensors.values() if private.storage_id(t) in storages}
        self.rows, self._optimizers = found.rows, found.optimizers
        tensors = (*self.weights.values(), *self.given)
        self.dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        return result

    def _guard(self, early_weights: bool = False) -> Guard:
        """Return a guard that can restore all that the call can reach, and its inputs.

        Its `found` lists only the tensors that the callable itself holds.
        """
        guard, modules = Guard(early_weights), self.holdings.all_modules()
        near = [each.value for each in self._near if _is_own(each)]
        others = [m for each in near if isinstance(each, nn.Module) for m in each.modules()]
        guard.skip([*modules, *others, *self.holdings.wrappers])
        for module in modules:
            guard.watch_module(module)
        guard.watch(getattr(self.call, "__self__", self.call), (None, ()))
        found = len(guard.found)
        for value in (*near, *self._optimizers, *self.inputs.interface.values.values()):
            guard.watch(value, (None, ()))
        for tensor in self.tensors.values():
            guard.watch_tensor(tensor)
        del guard.found[found:]
        return guard

    # Running.

    @contextmanager
    def set_up(self, setup: Setup) -> Iterator[Guard]:
        """Put a setup's values, dtype, modes and seed in place, and clear all gradients.

        Afterwards, all that and whatever the code has changed is put back.
        """
        with ExitStack() as stack:
            stack.callback(RandomState().restore)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            grad = torch.is_grad_enabled() if setup.grad is None else setup.grad
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(dynamo.eagerly())
            on_own_weights = any(id(w) not in setup.values for w in self.weights.values())
            guard = self._guard(early_weights=on_own_weights)
            stack.callback(guard.restore)
            for tensor in self.tensors.values():
                if tensor.is_leaf:
                    tensor.grad = None
                if id(tensor) in setup.values:
                    tensor.data = setup.values[id(tensor)]
            guard.before_backward()
            if setup.widened:
                torch.set_default_dtype(torch.float64)
            if setup.prepare:
                with Widening(setup.widened, guard):
                    setup.prepare()
            for tensor in self.tensors.values():
                watch = (
                    guard.watch_parameter if type(tensor) is nn.Parameter else guard.watch_tensor
                )
                if id(tensor) in setup.values:
                    watch(setup.values[id(tensor)])
            modules = self.holdings.all_modules()
            if setup.training is not None and any(m.training != setup.training for m in modules):
                stack.enter_context(in_mode(modules, setup.training))
                stack.enter_context(torch.set_grad_enabled(grad))  # `in_mode` turns them on.
            seed_everything(setup.seed)
            yield guard

    def run(self, setup: Setup, tracer: Tracer | None = None, calls: int = 1) -> Result:
        """Return what the last of some calls in a row gives. Raises `CallRaised`."""
        if tracer is None:
            return self._run(setup, calls=calls)
        with tracer.following(self.holdings):
            return self._run(setup, tracer.begin, tracer, calls)

    def _run(
        self,
        setup: Setup,
        begin: Callable[[Guard, Sequence[Tensor]], Observer | None] = lambda *_: None,
        tracer: Tracer | None = None,
        calls: int = 1,
    ) -> Result:
        with self.set_up(setup) as guard:
            # What `train()` or `eval()` has set is not among the call's changes.
            by_mode = guard.changed() if setup.training is not None else ()
            earlier = {(id(each.owner), each.steps): each.after for each in by_mode}
            before = {name: _before(name, tensor) for name, tensor in self.tensors.items()}
            leaves = [
                tensor.detach().requires_grad_(tensor.requires_grad) for tensor in setup.inputs
            ]
            for _ in range(calls):
                given = [leaf.clone() for leaf in leaves]
                request = self.inputs.call(Request(self.call), given)
                mode = Widening(setup.widened, guard, begin(guard, given))
                try:
                    with mode, setup.around:
                        output = exhausted(self.call(*request.inputs, **(request.kwargs or {})))
                    returned = flattened(output)
                    differentiate(returned, setup.backward, mode)
                except Exception as error:
                    raise CallRaised from error
            changes = [
                c for c in guard.changed() if earlier.get((id(c.owner), c.steps), c) is not c.after
            ]
            return self._result(
                _FinishedCall(leaves, given, before, returned, mode), changes, tracer
            )

    def _result(self, call: _FinishedCall, changes: list[Change], tracer: Tracer | None) -> Result:
        """Collect what a call gave and left, before its setup is undone."""
        held, weights, mode = self.tensors, self.weights, call.mode
        written = [name for name in held if _changed(held[name], call.before[name], mode)]
        updated = {name: weights[name] for name in written if name in weights}
        buffers = self._new_buffers(call.before, written, changes)
        names = self.input_labels
        gradients, of_inputs = _gradients(weights), _gradients(dict(zip(names, call.leaves)))
        after = {f"{name} after the call": t for name, t in zip(names, call.given)}
        overwritten = {n: t for n, t in after.items() if private.storage_id(t) in mode.written}
        results = call.returned | overwritten
        trace = tracer.finish(results, gradients | of_inputs, updated | buffers) if tracer else None
        return Result(
            {path: tensor.detach().clone() for path, tensor in call.returned.items()},
            gradients,
            of_inputs,
            {name: (call.before[name], t.detach().clone()) for name, t in updated.items()},
            {name: (call.before[name], t.detach().clone()) for name, t in buffers.items()},
            {name: tensor.detach() for name, tensor in after.items()},
            list(overwritten),
            changes,
            written,
            mode.drew,
            mode.rounded,
            trace,
        )

    def _new_buffers(
        self, before: Mapping[str, Tensor], written: list[str], changes: list[Change]
    ) -> dict[str, Tensor]:
        """Return the tensors that now stand for `Result.buffers`."""
        held = self.tensors
        replaced = {id(c.before): c.after for c in changes if isinstance(c.after, Tensor)}
        found = {name: held[name] for name in written}
        found |= {name: replaced[id(t)] for name, t in held.items() if id(t) in replaced}
        return {
            name: new
            for name, new in found.items()
            if self.holdings.state[name].kind == "buffer" and not is_cache(name)
            if new.is_floating_point() and new.itemsize > 1 and new.shape == before[name].shape
        }


def _gradients(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.grad for name, tensor in tensors.items() if tensor.grad is not None}


def is_weight(name: str, tensor: Tensor) -> bool:
    learns = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
    floats = tensor.is_floating_point() or tensor.is_complex()
    return floats and (learns or last_part(name) in _STATISTICS)


def _is_own(found: Reached) -> bool:
    """Return whether a value is the call's state, and not that of a library which it calls.

    Modules and optimizers are. Another value is if the functions that lead to it are all from one
    Python module.
    """
    if isinstance(found.value, nn.Module) or is_training_state(found.value):
        return True
    homes, holder = set(), found.holder
    while holder is not None:
        if isinstance(holder.value, types.FunctionType):
            homes.add(holder.value.__module__)
        holder = holder.holder
    return len(homes) == 1


def _before(name: str, tensor: Tensor) -> Tensor:
    """Return what a tensor holds, as an alias that will have these values again after the run.

    Running statistics are copied, since batch norm writes to them without a word.
    """
    return tensor.detach().clone() if last_part(name) in _STATISTICS else tensor.detach()


def _changed(tensor: Tensor, before: Tensor, mode: Widening) -> bool:
    storage = private.storage_id(tensor)
    if storage == private.storage_id(before):
        return storage is not None and storage in mode.written
    return not torch.equal(tensor, before)


def differentiate(returned: Mapping[str, Tensor], seeds: Mapping[str, int], mode: Widening) -> None:
    """Run the backward pass of a random combination of the results."""
    outputs, given = [], []
    for path, seed in seeds.items():
        if (output := returned.get(path)) is not None and output.requires_grad:
            generator = torch.Generator().manual_seed(seed)
            draw = torch.rand(output.shape, generator=generator, dtype=torch.float64, device="cpu")
            outputs.append(output)
            given.append((2 * draw - 1 if output.numel() > 1 else draw + 0.5).to(output))
    if outputs:
        with mode:
            torch.autograd.backward(outputs, given)
