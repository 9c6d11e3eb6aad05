"""Every private torch API that we use, each with its reason. tests/capture/test_private.py has a
test for each, so that a torch release that moves one fails there first."""

from __future__ import annotations

import ctypes
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch

_C: Any = torch._C
#: The tensor types that have no special behaviour.
PLAIN_TENSORS = frozenset({torch.Tensor, nn.Parameter})
_dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack

# A function mode is told of grad-mode switches through this function.
set_grad_enabled = _C._set_grad_enabled
# The forward of an autograd.Function is the only place where torch turns forward AD off.
forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
# One call in place of one for each device type, on the path that every operation takes. It
# leaves out MPS.
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
# Under vmap and its like a function mode sees wrappers, so we record below them.
current_transform: Callable[[], object] = _C._functorch.peek_interpreter_stack
# Our own looks at tensors must not be recorded.
no_torch_function = _C.DisableTorchFunction
# Undoes that, for the kernel of an operator that a dispatch mode runs.
with_torch_function = _C._EnableTorchFunction
# Ties a backward operation to the forward one that made its autograd node.
current_autograd_node: Callable[[], Any] = _C._current_autograd_node
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
# Tells the subclasses that change what a function computes from those that do not.
disabled_torch_function = _C._disabled_torch_function_impl
subclasses_enabled: Callable[[], bool] = _C._is_torch_function_enabled
# Under another dispatch mode, a model is being traced or measured, and does not simply run.
dispatch_depth: Callable[[], int] = _C._len_torch_dispatch_stack
# Truthy while a compiled function runs, when Dynamo compiles each Python frame that starts.
dynamo_callback: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback
Operator: Any = torch._ops.OpOverload
OperatorPacket: Any = torch._ops.OpOverloadPacket
HigherOrderOperator: Any = torch._ops.HigherOrderOperator
#: Where a module keeps its children and tensors, None and repeats included.
REGISTRIES = ("_parameters", "_buffers", "_modules")
#: Tensors around a plain one, known by name since importing them takes a second.
WRAPPER_TENSORS = DTENSOR, PENDING_COLLECTIVE = "DTensor", "AsyncCollectiveTensor"
#: F hands many calls straight to this namespace, so a mode is told of its functions.
NN_BUILTINS = {"torch._C._nn": _C._nn}
#: How `Module.to` reads its arguments, which makes a new device object.
parse_to = _C._nn._parse_to
#: The classes that define a tensor's methods.
TENSOR_CLASSES = ("Tensor.", "TensorBase.", "_TensorBase.")
#: Reach a function mode from torch's own Python, and compute nothing.
QUERIES = (
    "_is_view _typed_storage _has_compatible_shallow_copy_type "
    # An RNN's `flatten_parameters` moves its weights into one buffer, and keeps their values.
    "_use_cudnn_rnn_flatten_weight _cudnn_rnn_flatten_weight"
)
#: What using a pending collective runs first.
WAIT = "torch.ops._c10d_functional.wait_tensor.default"
#: The dispatch key of a kernel that runs above autograd. No dispatch mode sees its operator.
COMPOSITE = "CompositeImplicitAutograd"
#: torch's own operators with kernels in Python, whose code changes with its releases.
_TORCH_NAMESPACES = "aten prims c10d _c10d_functional _dtensor quantized_decomposed".split()
#: What `item()` is at ATen level.
ITEM = "_local_scalar_dense"


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that can step off the stack, and that does not import Dynamo."""

    supports_higher_order_operators = True
    # torch asks for this whenever a mode is pushed. An empty slot is the quickest way to say no.
    __slots__ = ("_mode_key",)

    def __init_subclass__(cls) -> None:
        """Skip torch's wrapping of the handler, which imports all of Dynamo on first use."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """True would have torch wrap the handler in `_disable_dynamo`, which imports Dynamo."""
        return False

    def suspend(self) -> bool:
        """Leave the stack if on top, and return whether it was. Any mode slows each operation."""
        if not _C._len_torch_dispatch_stack():
            return False
        top = _C._pop_torch_dispatch_stack(None)
        if top is not self:
            _C._push_on_torch_dispatch_stack(top)
        return top is self

    def is_on_the_stack(self) -> bool:
        return bool(_C._len_torch_dispatch_stack()) and self in _dispatch_modes()

    def resume(self) -> None:
        """Return to the stack, unless still on it, as beneath selective checkpointing's mode."""
        if not self.is_on_the_stack():
            _C._push_on_torch_dispatch_stack(self)


@contextmanager
def no_dispatch_mode() -> Iterator[None]:
    """Take our mode off the stack for a while, if it is on top."""
    top = _python_dispatch._get_current_dispatch_mode()
    suspended = top if isinstance(top, DispatchMode) and top.suspend() else None
    try:
        yield
    finally:
        if suspended:
            suspended.resume()


def function_depth() -> int:
    """Count the function modes, but for that of a default device, which stays at the bottom."""
    modes = torch.overrides._get_current_function_mode_stack()
    return sum(type(mode).__name__ != "DeviceContext" for mode in modes)


def faking() -> bool:
    """Whether FakeTensors are in use, as when DTensor works out a sharding for the first time."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def decomposition(operator: Any) -> Any:
    """Return an operator's decomposition, or None. It checks sizes that some kernels trust."""
    from torch._decomp import decomposition_table

    function = decomposition_table.get(operator)

    def call(*args: Any, **kwargs: Any) -> Any:
        """Pass keywords by position, since its parameters' names may not be the operator's."""
        names = [a.name for a in operator._schema.arguments[len(args) :] if not a.kwarg_only]
        rest = [kwargs.pop(name) for name in [*takewhile(kwargs.__contains__, names)]]
        return decomposition_table[operator](*args, *rest, **kwargs)

    return function and call


def fake_mode() -> Any:
    """Return a FakeTensorMode. Autocast skips meta tensors, but not fake ones on the CPU."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


def overriding_kernels() -> Any:
    """Return a context with a library that overrides ATen's kernels until the context ends."""
    return torch.library._scoped_library("aten", "IMPL")


def schemas(name: str) -> list[Any]:
    """Return an operator's schemas. They name a built-in's arguments, as no signature does."""
    return list(_C._jit_get_schemas_for_operator(name))


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_torchs_own(operator: Any) -> bool:
    return operator.namespace in (*_TORCH_NAMESPACES, "prim", "profiler", "fsdp")


def python_kernel_key(op: str, device: str) -> str | None:
    """Return the dispatch key for which a user's operator has a kernel in Python, if it has one.

    torch keeps those only in this set, as "namespace/name.overload/key".
    """
    namespace, name = op.split(".")[2:4]
    if namespace in _TORCH_NAMESPACES:
        return None
    own = (each.split("/") for each in torch.library._impls if each.startswith(namespace + "/"))
    keys = {key or COMPOSITE for _, overload, key in own if overload.partition(".")[0] == name}
    wanted = (device.upper(), "CompositeExplicitAutograd", COMPOSITE)
    return next((key for key in wanted if key in keys), None)


def call_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator without telling a function mode, which then stays active in its kernel."""
    if isinstance(operator, OperatorPacket):
        overload = _C._jit_resolve_packet(operator._qualified_op_name, *args, **kwargs)
        operator = getattr(operator, overload)
    return _C._dispatch_call_boxed(operator._handle, *args, **kwargs)


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that an operator's schema says this call writes to."""
    arguments = operator._schema.arguments if operator._schema.is_mutable else ()
    given = dict(zip((argument.name for argument in arguments), args)) | kwargs
    values = (given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write)
    flat = (one for value in values for one in (value if type(value) is list else [value]))
    return [one for one in flat if isinstance(one, torch.Tensor)]


def with_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function, or for `F.max_pool2d` and its like the inner one that has a signature."""
    if "boolean_dispatch" in function.__qualname__:
        function = inspect.getclosurevars(function).nonlocals["if_false"]
    return function


def is_hook_table(attribute: str) -> bool:
    """Whether a module's attribute is one of its dicts of hooks, whose keys are counters."""
    return attribute[:1] == "_" and "_hooks" in attribute


#: The tables that every module has.
HOOK_TABLES = frozenset(filter(is_hook_table, vars(nn.Module())))
_hook_tables = itemgetter(*HOOK_TABLES)


def empty_hook_tables(module: nn.Module) -> tuple[Any, ...]:
    """Return a module's `HOOK_TABLES` if it has them all and all are empty, and else nothing."""
    try:
        tables = _hook_tables(module.__dict__)
    except KeyError:
        return ()
    return () if any(tables) else tables


def has_call_hooks(module: nn.Module) -> bool:
    """Return whether any hook of its own runs around a module's forward or backward pass."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def hooks_since(module: nn.Module, first: int) -> list[tuple[dict[int, Any], int]]:
    """Return the table and the key of each hook whose handle has this number, or a later one."""
    tables = (t for name, t in vars(module).items() if is_hook_table(name) and isinstance(t, dict))
    return [(table, key) for table in tables for key in table if type(key) is int and key >= first]


def is_built(module: nn.Module) -> bool:
    """Whether a module has its registries. It has none before `__init__`, or while unpickled."""
    return "_modules" in vars(module)


def packed_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors inside a subclass, such as a quantized weight's codes and scales."""
    if type(tensor).__name__ in WRAPPER_TENSORS:
        return packed_parts(local_part(tensor))
    flatten = getattr(tensor, "__tensor_flatten__", None)
    if flatten is None and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return {}
    parts = {name: getattr(tensor, name) for name in (flatten()[0] if flatten else vars(tensor))}
    return {n: t for n, t in parts.items() if isinstance(t, torch.Tensor) and t is not tensor}


def sequence_number(autograd_node: Any) -> int:
    return int(autograd_node._sequence_nr())


def storage_id(tensor: torch.Tensor) -> int | None:
    """Return an id that all views of a storage share, on meta too; None if there is no storage."""
    try:
        local = tensor if type(tensor) in PLAIN_TENSORS else local_part(tensor)
        return local.untyped_storage()._cdata  # type: ignore[no-any-return]
    except (RuntimeError, NotImplementedError, ValueError):
        return None


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a COO tensor's indices and values. The public ways refuse one with duplicates."""
    return tensor._indices(), tensor._values()


def version(tensor: torch.Tensor) -> int:
    """Return the number of writes to a tensor, but for those through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    """Set the write counter, so that an undone write does not spoil the caller's backward pass."""
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (count,))


def is_view(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a view, which cannot be detached in place."""
    return tensor._is_view()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor in a DTensor or a pending collective, with no autograd step."""
    while type(tensor).__name__ in WRAPPER_TENSORS:
        tensor = getattr(tensor, "_local_tensor" if hasattr(tensor, "placements") else "elem")
    return tensor


def registered(module: nn.Module) -> tuple[Any, Any, Any, set[str]]:
    """Return parameters, buffers, children, and the buffers left out of checkpoints."""
    transient = module._non_persistent_buffers_set
    if isinstance(module, torch.jit.ScriptModule):
        transient = set()
    return module._parameters, module._buffers, module._modules, transient


def run_backward(
    losses: Any,
    seeds: Any,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """As `torch.autograd.backward`, but with the function modes left on the stack."""
    retain = create_graph if retain_graph is None else retain_graph
    only = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs or ())
    torch.autograd.graph._engine_run_backward(
        tuple(losses), tuple(seeds), retain, create_graph, only,
        allow_unreachable=True, accumulate_grad=True,
    )  # fmt: skip


def wrapped_cells(function: Any) -> Iterator[types.CellType]:
    """Yield where torch's decorator keeps the real `clip_grad_norm_`, or an optimizer's `step`.

    Users import the first by name, and a scheduler keeps the second, so a patch would miss both.
    """
    while isinstance(function, types.FunctionType):
        code = function.__code__
        if code.co_qualname.startswith(("_no_grad.", "Optimizer.profile_hook_step.")):
            yield (function.__closure__ or ())[code.co_freevars.index("func")]
        function = getattr(function, "__wrapped__", None)


def scheduler_parts(scheduler: Any) -> tuple[list[Any], list[int] | None]:
    """Return the schedulers in a chain or a sequence, and the steps where a sequence moves on."""
    return list(getattr(scheduler, "_schedulers", ())), getattr(scheduler, "_milestones", None)


def last_rates(scheduler: Any) -> list[Any]:
    """Return a scheduler's last learning rates, or [] where `get_last_lr` would raise."""
    return list(getattr(scheduler, "_last_lr", ()))


def loss_scale(scaler: Any) -> tuple[torch.Tensor, float]:
    """Return the tensor that a GradScaler multiplies by, and the value that it starts from."""
    return scaler._scale, float(scaler._init_scale)


def maps_loaded_keys(module: nn.Module) -> bool:
    """Whether a module has code that sees a checkpoint before it is loaded, and may rename keys.

    Of torch's own, only the hooks of `torch.nn.utils`, such as `weight_norm`'s, rename any.
    """
    kind, hooks = type(module), module._load_state_dict_pre_hooks
    functions = [kind._load_from_state_dict, kind.load_state_dict]
    functions += [getattr(hook, "hook", hook) for hook in hooks.values()]
    for function in functions:
        package = getattr(function, "__module__", None) or ""
        if not package.startswith("torch.") or package.startswith("torch.nn.utils."):
            return True
    return False


def edits_state_dict(module: nn.Module) -> bool:
    """Whether `state_dict()` may have other keys than the tensors' names. It is slow to call."""
    kind = type(module)
    return (
        bool(module._state_dict_hooks or module._state_dict_pre_hooks)
        or "state_dict" in vars(module)
        or kind.get_extra_state is not nn.Module.get_extra_state
        or kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or kind.state_dict is not nn.Module.state_dict
    )


def is_checkpoint_wrapper(kind: type) -> bool:
    return any(base.__name__ == "ActivationWrapper" for base in kind.__mro__)


def is_compiled(kind: type) -> bool:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and issubclass(kind, frames.OptimizedModule)


def is_compiled_module(module: nn.Module) -> bool:
    """Whether a module came from `torch.compile`, or had its `compile()` called."""
    return is_compiled(type(module)) or module._compiled_call_impl is not None


def fake_store() -> Any:
    """Return a store for the "fake" process group. The import also registers that backend."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def group_named(name: str) -> Any:
    """Return the process group that a functional collective names by a counter."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


@contextmanager
def around_collectives(around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(operator, arguments by name, run)` stand in for each of c10d's operators.

    Every collective passes this dispatch key, also those of C++ that no mode is told about.
    """
    key = _C.DispatchKey.BackendSelect

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        named = dict(zip((argument.name for argument in operator._schema.arguments), args))
        return around(operator, named, lambda: operator.redispatch(keys.remove(key), *args))

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in _C._dispatch_get_all_op_names():
            if name.startswith("c10d::"):
                operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                if any(argument.name == "process_group" for argument in operator._schema.arguments):
                    library.impl(operator, partial(kernel, operator), key.name, with_keyset=True)
        yield


def work_of(result: Any) -> Any:
    """Return the handle in the result of such an operator, as the object that its caller gets."""
    return torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def forget_process_groups() -> None:
    """Drop the groups that a fork inherited. Freeing one would wait for threads that it lacks."""
    c10d: Any = torch.distributed.distributed_c10d
    for group in c10d._world.pg_map:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    c10d._update_default_pg(None)
    c10d._unregister_all_process_groups()
    c10d._world.group_count = 0
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_to_tag", "tags_to_pg"):
        getattr(c10d._world, table).clear()


def script_type(value: Any) -> Any:
    """Return a ScriptObject's type, which tells a process group from a reduction."""
    return value._type()


def forward_order(module: Any) -> list[list[Any]]:
    """Return the lists in which FSDP2 notes each forward, to prefetch by them in the backward.

    A forward with no backward leaves entries that would add an all-gather to the next backward.
    """
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    orders = [getattr(state._comm_ctx, "post_forward_order", [])]
    return orders + [group._post_forward_indices for group in groups if group]


def has_comm_hook(module: Any) -> bool:
    """Whether a DDP module has a communication hook. It takes only one."""
    return bool(module._comm_hooks)


def trace_artifact(name: str, text: str) -> None:
    """Write a text to torch's structured trace log, which is all that tlparse reads."""
    torch._logging.trace_structured(  # type: ignore[attr-defined]
        "artifact",
        metadata_fn=lambda: {"name": name, "encoding": "string"},
        payload_fn=lambda: text,
        expect_trace_id=False,
    )


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Have Dynamo skip a function's own frames. It still inlines it, and compiles what it calls."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
