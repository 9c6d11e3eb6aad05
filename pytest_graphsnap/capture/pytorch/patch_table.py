"""Everything that we patch, and the one function that patches it.

A patch lasts for one `with` block and is seen by all threads. Three things are not in the table:

- mixed_precision.py wraps `amp_definitely_not_available`, `autocast_increment_nesting` and
  `autocast_decrement_nesting` for the life of the process, since it must not import torch.
- `patched_methods` wraps methods of the user's own objects: those of a focused module, and the
  `step` of an optimizer that a GradScaler steps.
- `dynamo.borrowed` sets Dynamo's caches and counters aside. They are data, and no code is replaced.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from operator import attrgetter
from typing import Any

from . import private
from .function_body import FunctionBody

#: Takes the original function, and returns its replacement.
Wrapper = Callable[[Any], Any]
#: An object and the name of its attribute.
_Slot = tuple[Any, str]


def _itself(owner: Any, name: str) -> list[_Slot]:
    return [(owner, name)]


def _in_place(owner: Any, name: str) -> list[_Slot]:
    """Return a method's code, or its attribute if someone's wrapper there cannot be redirected."""
    method = vars(owner)[name]
    return [(FunctionBody(method), "function")] if FunctionBody.fits(method) else [(owner, name)]


def _with_overrides(base: type, name: str) -> list[_Slot]:
    """Return the method in a class and in each subclass that overrides it."""
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
    return [(each, name) for each in dict.fromkeys(classes) if name in vars(each)]


def _inside_decorator(owner: Any, name: str) -> list[_Slot]:
    """Return where torch's decorator keeps the function, which every reference to it leads to."""
    owners = owner.__mro__ if isinstance(owner, type) else [owner]
    cells = (cell for each in owners for cell in private.wrapped_cells(vars(each).get(name)))
    return [(cell, "cell_contents") for cell in cells]


def _each_collective(owner: Any, name: str) -> list[_Slot]:
    """Return the methods of a process group that all its ranks must call together."""
    kinds = ("all", "_all", "reduce", "_reduce", "broadcast", "barrier", "gather", "scatter")
    group = getattr(owner, name, None)
    return [(group, each) for each in (vars(group) if group else ()) if each.startswith(kinds)]


class Target(Enum):
    """A module, the path of a function in it, and which slots hold that function.

    A target in a module that has not been imported is skipped, since nothing can call it.
    """

    # No mode is told of module calls, and global hooks would run inside a module's own.
    MODULE_CALL = "torch.nn", "Module.__call__"
    # The same, and quicker to patch. Dynamo in torch 2.9 cannot trace an `_in_place` patch, so
    # those are only for a capture's `Session`, in which compiling is off.
    EAGER_MODULE_CALL = "torch.nn", "Module.__call__", _in_place
    # These tell a module that the run builds from an existing one that it is about to change.
    MODULE_INIT = "torch.nn", "Module.__init__", _in_place
    MODULE_SETATTR = "torch.nn", "Module.__setattr__", _in_place

    # Each makes a new Python object for the same data, and tells no mode.
    AS_SUBCLASS = "torch", "Tensor.as_subclass"
    MAKE_SUBCLASS = "torch", "Tensor._make_subclass"
    # A raw kernel gets its memory from these, also in a custom backward, where no mode is active.
    DATA_PTR = "torch", "Tensor.data_ptr"
    UNTYPED_STORAGE = "torch", "Tensor.untyped_storage"
    STORAGE = "torch", "Tensor.storage"
    # A branch on this is a branch on the device.
    CUDA_IS_AVAILABLE = "torch.cuda", "is_available"
    # Autograd runs a saved tensor's pack hook in the middle of an operation.
    PUSH_PACK_HOOKS = "torch._C._autograd", "_push_saved_tensors_default_hooks"
    # Dynamo would trace the recorder, and goes past the hooks of `graphsnap record`.
    COMPILE = "torch", "compile"

    # No mode is told when a collective is waited for.
    WORK_WAIT = "torch.distributed", "Work.wait", _with_overrides
    WORK_GET_FUTURE = "torch.distributed", "Work.get_future", _with_overrides
    WORK_IS_COMPLETED = "torch.distributed", "Work.is_completed", _with_overrides
    # DDP's hooks read a result that the fake backend does not give.
    ALL_REDUCE = "torch.distributed", "all_reduce"
    # These are autograd Functions, which a function mode is not told about.
    FROM_LOCAL = "torch.distributed.tensor", "DTensor.from_local"
    TO_LOCAL = "torch.distributed.tensor", "DTensor.to_local"
    REDISTRIBUTE = "torch.distributed.tensor", "DTensor.redistribute"
    FULL_TENSOR = "torch.distributed.tensor", "DTensor.full_tensor"

    # In a training step, each of these is one event, and its operations are not recorded.
    OPTIMIZER_STEP = "torch.optim", "Optimizer.step", _inside_decorator
    OPTIMIZER_ZERO_GRAD = "torch.optim", "Optimizer.zero_grad"
    MODULE_ZERO_GRAD = "torch.nn", "Module.zero_grad"
    SCHEDULER_STEP = "torch.optim.lr_scheduler", "LRScheduler.step", _with_overrides
    SCALER_SCALE = "torch.amp", "GradScaler.scale", _with_overrides
    SCALER_UNSCALE = "torch.amp", "GradScaler.unscale_", _with_overrides
    SCALER_STEP = "torch.amp", "GradScaler.step", _with_overrides
    SCALER_UPDATE = "torch.amp", "GradScaler.update", _with_overrides
    CLIP_NORM = "torch.nn.utils", "clip_grad_norm_", _inside_decorator
    CLIP_VALUE = "torch.nn.utils", "clip_grad_value_", _inside_decorator
    TOTAL_NORM = "torch.nn.utils", "get_total_norm", _inside_decorator
    CLIP_WITH_NORM = "torch.nn.utils", "clip_grads_with_norm_", _inside_decorator
    # The step that a scheduler's constructor takes is no event.
    SCHEDULER_FIRST_STEP = "torch.optim.lr_scheduler", "LRScheduler._initial_step", _with_overrides
    # The seeds that these draw would be pinned, and change with every draw before them.
    LOADER_ITER = "torch.utils.data", "DataLoader.__iter__"
    SAMPLER_ITER = "torch.utils.data", "RandomSampler.__iter__"

    # `compile=`: `torch._dynamo.explain` resets Dynamo, and misses a break before any operation.
    GRAPH_BREAK = "torch._dynamo.symbolic_convert", "InstructionTranslatorBase.log_graph_break"

    # `graphsnap record` finds a program's steps by these.
    OPTIMIZER_INIT = "torch.optim", "Optimizer.__init__"
    BACKWARD = "torch.autograd", "backward"
    GRAD = "torch.autograd", "grad"
    # pytest says in an environment variable that a test has ended, and with it an open step.
    PUTENV = "os", "putenv"
    # It writes from C++, where the audit hook that guards the user's work tree does not see it.
    SAVE = "torch", "save"
    # The ranks' calls are held against each other, to tell why they hang.
    COLLECTIVES = "torch.distributed", "ProcessGroup", _each_collective

    # `graphsnap compare` gives both revisions the same draws. It also overrides torch's random
    # kernels, through `torch.library`.
    PYTHON_SEED = "random", "seed"
    PYTHON_SHUFFLE = "random", "shuffle"
    NUMPY_SEED = "numpy.random", "seed"
    NUMPY_GENERATOR = "numpy.random", "default_rng"
    NUMPY_SHUFFLE = "numpy.random", "shuffle"
    NUMPY_PERMUTATION = "numpy.random", "permutation"
    FETCH_BATCH = "torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch"

    def __init__(
        self, module: str, path: str, find: Callable[[Any, str], list[_Slot]] = _itself
    ) -> None:
        self._module, self._find = module, find
        self._owner, _, self.attribute = path.rpartition(".")

    def slots(self, owner: Any = None) -> list[_Slot]:
        """Return the attributes to replace. `owner` is a subclass to look in, if not the row's."""
        if (module := sys.modules.get(self._module)) is None:
            return []
        owner = owner or (attrgetter(self._owner)(module) if self._owner else module)
        return self._find(owner, self.attribute)


def patched(wrappers: Mapping[Target, Wrapper], owner: Any = None) -> AbstractContextManager[None]:
    """Return a context in which each target is replaced by what its wrapper makes of it.

    For example, `patched({Target.DATA_PTR: lambda real: lambda tensor: real(tensor) + 1})`.
    """
    rows = wrappers.items()
    return patched_methods((*slot, wrap) for target, wrap in rows for slot in target.slots(owner))


@contextmanager
def patched_methods(wrappers: Iterable[tuple[Any, str, Wrapper]]) -> Iterator[None]:
    """Replace attributes, each given by its owner, its name and its wrapper."""
    # A look at a class between two patches would make Python reset all its subclasses again.
    replacements = [(owner, name, _wrapped(owner, name, wrap)) for owner, name, wrap in wrappers]
    with ExitStack() as undo:
        for owner, name, replacement in replacements:
            before = vars(owner).get(name) if hasattr(owner, "__dict__") else getattr(owner, name)
            setattr(owner, name, replacement)
            undo.callback(_put_back, owner, name, before)
        yield


def _wrapped(owner: Any, name: str, wrap: Wrapper) -> Any:
    replacement = wrap(getattr(owner, name))
    if isinstance(owner, type) and type(inspect.getattr_static(owner, name)) is staticmethod:
        return staticmethod(replacement)
    return replacement


def _put_back(owner: Any, name: str, before: Any) -> None:
    """Restore an attribute. `before` is None for one that the owner only inherited."""
    if before is not None:
        setattr(owner, name, before)
    elif name in vars(owner):  # The model may have deleted it.
        delattr(owner, name)
