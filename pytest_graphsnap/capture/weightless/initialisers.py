"""Follows what is written to tensors under `weightless()`, so that `init=` needs no values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...graph.facts import Fills, facts_by_name
from ..model import walk
from ..pytorch import private
from ..pytorch.frames import asking_initialiser
from . import distributions
from .distributions import Applied, Constant, Draw, Patched, Recipe, Values, normal

#: Each storage's recipe. They outlive the `weightless()` block, since the model does.
_RECIPES = WeakIdKeyDictionary()
#: Each parameter's `_Built`.
_AS_BUILT = WeakIdKeyDictionary()
#: By module: the weights that it was built with, which sharding replaces.
_BUILT_WITH = WeakIdKeyDictionary()
#: For the storage of a real parameter, that of its twin on the meta device.
_TWINS = WeakIdKeyDictionary()

_IS_META = torch.Tensor.is_meta.__get__  # type: ignore[attr-defined]


class _Built(NamedTuple):
    """A weight at the end of the block that built it."""

    storage: torch.UntypedStorage
    recipe: Recipe | None
    version: int


def before_sharding(module: nn.Module, name: str, parameter: torch.Tensor) -> torch.Tensor:
    """Return the weight that a DTensor was cut from, if nothing has been written to it since."""
    cut = type(parameter).__name__ == private.DTENSOR and not private.version(parameter)
    weights: dict[str, torch.Tensor] = _BUILT_WITH.get(module, {})
    return weights.get(name, parameter) if cut else parameter


def share_recipe(real: torch.Tensor, twin: torch.Tensor) -> None:
    """Count writes to a real parameter, which a variable may still hold, as writes to its twin."""
    with private.no_torch_function():
        if _plain(real) and real.numel() == _size(real):
            _TWINS[real.untyped_storage()] = twin.untyped_storage()


def recipe_of(parameter: torch.Tensor) -> Recipe | None:
    """Return a weight's recipe, unless it was written to out of sight. A cast keeps it."""
    built: _Built | None = _AS_BUILT.get(parameter)
    now = _RECIPES.get(_storage(parameter))
    if built is not None and (now is None or now is built.recipe):
        if built.version != private.version(parameter):
            return None
        if built.storage is not _storage(parameter) and parameter.numel() == _size(parameter):
            return built.recipe
    return _read(private.local_part(parameter))


@contextmanager
def following_initialisers() -> Iterator[None]:
    """Note a recipe for each tensor written inside. Enter it last, so no mode comes between."""
    built: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    def note(module: nn.Module, name: str, value: Any) -> None:
        built[id(module)] = module
        if _plain(value) and value.is_meta:
            _BUILT_WITH.setdefault(module, {})[name] = value

    hooks = nn.modules.module
    with (
        hooks.register_module_module_registration_hook(note),
        hooks.register_module_parameter_registration_hook(note),
        _Writes(),  # type: ignore[no-untyped-call]
        _SkippedInitialisers(),
    ):
        yield
    _TWINS.clear()
    for module in nn.ModuleList(built.values()).modules():  # Copied ones are seen only now.
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            note(module, name, parameter)
            if _plain(local := private.local_part(parameter)) and local.is_meta:
                _AS_BUILT[parameter] = _Built(
                    _storage(local), _RECIPES.get(_storage(local)), private.version(parameter)
                )


class _SkippedInitialisers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if result is True and func == _IS_META and (asking := asking_initialiser()):
            _skipped(*asking, args[0])
        return result


class _Writes(private.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ in private.WRAPPER_TENSORS for kind in types):
            return NotImplemented  # It runs its local operations, which we see.
        result = func(*args, **kwargs)
        if isinstance(func, private.Operator) and not types and not private.faking():
            with private.no_torch_function():
                _note(func, args, kwargs, result)
        return result


def _note(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Update the recipes of the tensors that an ATen call made or wrote to."""
    schema = private.schema_of(func)
    typed = schema.name == "aten::lift_fresh" and result.numel() == 1 and not result.is_meta
    if typed and result.is_floating_point():
        _write(result, Constant(float(result)))
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return
    named = {a.name: a.default_value for a in schema.arguments}
    named |= dict(zip(named, args)) | kwargs
    name = schema.name.removeprefix("aten::").removesuffix("_")
    written = private.written_by(func, args, kwargs)
    if _plain(result) and result.dtype is torch.bool and not result.is_meta:
        for tensor in filter(_plain, args):  # The code may branch on it, as to redraw outliers.
            if not isinstance(_read(tensor), Constant):
                _write(tensor, None)
    elif _plain(result) and (not written or (len(written) == 1 and written[0] is result)):
        _write(result, _result_recipe(name, named, func, args, kwargs, result))
    else:
        for tensor in filter(_plain, written):
            _write(tensor, None)


def _result_recipe(
    name: str, named: dict[str, Any], func: Any, args: Any, kwargs: Any, result: torch.Tensor
) -> Recipe | None:
    if not result.is_floating_point():
        return None
    numbers = not any(isinstance(v, torch.Tensor) for key, v in named.items() if key != "self")
    known = facts_by_name(name)
    if known.uninitialised:
        return Constant(math.nan)
    if known.fills in (Fills.ZEROS, Fills.ONES):
        return Constant(float(known.fills is Fills.ONES))
    if known.fills is Fills.GIVEN:
        value = next(named[key] for key in ("value", "fill_value", "s") if key in named)
        return _source(value, result) if isinstance(value, torch.Tensor) else Constant(float(value))
    if name in ("normal", "randn", "randn_like") and numbers:
        return normal(named.get("mean", 0.0), named.get("std", 1.0))
    if name in ("uniform", "rand", "rand_like"):
        return distributions.uniform(named.get("from", 0.0), named.get("to", 1.0))
    if name == "eye" and result.numel():
        return _sparse(Constant(1.0), 1 / max(result.shape))
    if name == "copy" or known.copies:
        return _source(args[name == "copy"], result)
    if torch.Tag.pointwise in func.tags and "out" not in named:
        return _applied(func, args, kwargs, result)
    return None


def _applied(func: Any, args: Any, kwargs: Any, result: torch.Tensor) -> Recipe | None:
    """Return the recipe of an elementwise operation, if those of all its operands are known."""
    recipes = {id(t): _source(t, result) for t in walk.leaves([args, list(kwargs.values())])}
    if None in recipes.values():
        return None
    return Applied(func, *walk.map_leaves((args, kwargs), lambda v: recipes.get(id(v), v)))


def _sparse(recipe: Recipe, share: float) -> Recipe:
    """Return a recipe that holds for a share of the elements. The rest are zeros."""
    return Applied(torch.mul, (recipe, Draw(lambda p: (p < share).double())), {})


def _skipped(name: str, given: dict[str, Any], tensor: torch.Tensor) -> None:
    """Note the recipe of a `torch.nn.init` function that returns early on the meta device."""
    with private.no_dispatch_mode(), private.no_torch_function():
        recipe = None
        if name.endswith("trunc_normal_"):
            recipe = normal(given["mean"], given["std"], given["a"], given["b"])
        elif name == "orthogonal_" and tensor.numel():
            recipe = normal(0.0, given["gain"] / max(len(tensor), tensor[0].numel()) ** 0.5)
        elif name == "sparse_" and tensor.numel():
            zeros = math.ceil(given["sparsity"] * len(tensor)) / len(tensor)
            recipe = _sparse(normal(0, given["std"]), 1 - zeros)
        elif name == "dirac_" and tensor.numel():
            ones = given["groups"] * min(len(tensor) // given["groups"], tensor.shape[1])
            recipe = _sparse(Constant(1.0), ones / tensor.numel())
        if _plain(local := private.local_part(tensor)):
            _write(local, recipe)


def _plain(value: Any) -> bool:
    subclass = issubclass(type(value), nn.Parameter) and not nn.parameter.is_lazy(value)
    plain = subclass or type(value) in private.PLAIN_TENSORS
    return plain and value.layout is torch.strided and private.storage_id(value) is not None


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Return the storage under which a tensor's recipe is kept."""
    own = private.local_part(tensor).untyped_storage()
    return cast(torch.UntypedStorage, _TWINS.get(own, own))


def _size(tensor: torch.Tensor) -> int:
    return _storage(tensor).nbytes() // tensor.element_size()


def _read(tensor: torch.Tensor) -> Recipe | None:
    """Return a tensor's recipe. A view gets its storage's only if that is the same throughout."""
    recipe: Recipe | None = _RECIPES.get(_storage(tensor))
    if tensor.numel() >= _size(tensor):
        return recipe
    while isinstance(recipe, Patched):
        if (recipe.offset, recipe.axes) == _place(tensor):
            return recipe.part
        if _overlap((recipe.offset, recipe.axes), _place(tensor)):
            return None
        recipe = recipe.rest
    return recipe if _is_same_throughout(recipe) else None


def _is_same_throughout(recipe: Any, depth: int = 0) -> bool:
    if isinstance(recipe, Applied):
        return depth < 8 and all(_is_same_throughout(part, depth + 1) for part in recipe.args)
    return not isinstance(recipe, Patched | Values)


def _source(tensor: torch.Tensor, result: torch.Tensor) -> Recipe | None:
    """Return an operand's recipe. A real tensor with none is sampled, if `result` is on meta."""
    if not (_plain(tensor) and tensor.numel()) or tensor.is_complex():
        return None
    if (recipe := _read(tensor)) is not None or tensor.is_meta:
        return recipe
    return Values(distributions.sample_of(tensor.detach())) if result.is_meta else None


_Place = tuple[int, tuple[tuple[int, int], ...]]


def _place(tensor: torch.Tensor) -> _Place:
    axes = ((s, length) for s, length in zip(tensor.stride(), tensor.shape) if s and length > 1)
    return int(tensor.storage_offset()), tuple(sorted(axes, reverse=True))


def _overlap(*places: _Place) -> bool:
    """Whether two views may share an element."""
    ends = [offset + sum(s * (length - 1) for s, length in axes) for offset, axes in places]
    return max(offset for offset, _ in places) <= min(ends)


def _write(tensor: torch.Tensor, recipe: Recipe | None) -> None:
    if not tensor.numel():
        return
    storage, size = _storage(tensor), _size(tensor)
    if recipe is not None and tensor.numel() < size:
        rest = _RECIPES.get(storage)
        recipe = rest and Patched(rest, recipe, size, *_place(tensor))
    if recipe is None:
        _RECIPES.pop(storage, None)
    else:
        _RECIPES[storage] = recipe
