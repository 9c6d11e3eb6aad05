"""Binds a call's arguments to their names and drops the defaults.

The operands that a call starts with stay positional; everything else becomes a keyword.
"""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import private

_REQUIRED = object()
#: Left out of a node: they say where or how to run, not what to compute.
_DROPPED = frozenset({"device", "pin_memory", "non_blocking", "_stacklevel", "implicit"})
#: Python's bindings take these although no schema lists them.
_UNLISTED = ("out", "requires_grad")
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input",
                "x2": "other"}  # fmt: skip
#: Kept even at their defaults: rules normalise axes, and a dropout rate is worth showing.
_ALWAYS = frozenset({"dim", "dim0", "dim1", "dim2", "p"})


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    kind: str = "any"
    default: Any = _REQUIRED
    keyword_only: bool = False
    written: bool = False

    @property
    def is_operand(self) -> bool:
        return self.default is _REQUIRED and self.kind in ("Tensor", "List[Tensor]", "number")


@dataclass(frozen=True, slots=True)
class Signature:
    parameters: tuple[Parameter, ...]
    #: Whether a result may be a view of an operand.
    aliases: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    """How to rearrange any call with the same argument types."""

    #: Where each operand comes from: a position, a keyword, or a slice of spread-out sizes.
    operands: tuple[int | str | slice, ...]
    #: The same for each keyword. The source "" stands for its default.
    keywords: tuple[tuple[Parameter, int | str | slice], ...]
    #: Positions and keywords, after binding, of the arguments that the schema says are written.
    writes: tuple[str, ...] = ()
    aliases: bool = False
    #: Whether such a call neither writes nor draws, whatever its arguments' values.
    pure: bool = False

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        operands, named = [], {}
        for at in self.operands:
            operands.append(kwargs[at] if type(at) is str else args[at])  # type: ignore[index]
        for parameter, at in self.keywords:
            if at == "":
                named[parameter.name] = parameter.default
                continue
            value = kwargs[at] if type(at) is str else args[at]  # type: ignore[index]
            if type(value) is int and parameter.kind == "float":
                value = float(value)
            required = parameter.default is _REQUIRED and value is not None
            if required or not _is_default(value, parameter):
                named[parameter.name] = value
        return operands, named


def _is_default(value: Any, parameter: Parameter) -> bool:
    default, kind = parameter.default, type(value)
    if value is None and parameter.keyword_only:
        return True
    if default is _REQUIRED or (parameter.name in _ALWAYS and value is not None):
        return False
    if value is default:
        return True
    if kind in (int, float, str, bool):
        if type(default) is list:
            return bool(default) and all(item == value for item in default)
        return type(default) in (int, float, str, bool) and value == default
    if kind in (list, tuple) and type(default) in (list, tuple):
        return all(type(item) is int for item in value) and list(value) == list(default)
    return value is torch.strided or value is torch.preserve_format


def _precedence(schema: Any) -> tuple[int, bool, str]:
    """Return the key that orders overloads, so that `hsplit(x, 2)` means two sections."""
    return len(schema.arguments), schema.overload_name == "array", schema.overload_name


def from_schemas(schemas: list[Any]) -> list[Signature]:
    signatures = []
    for schema in sorted(schemas, key=_precedence):
        parameters = []
        for argument in schema.arguments:
            kind = str(argument.type).removeprefix("Optional[")
            kind = kind[:-1] if kind.count("]") > kind.count("[") else kind
            default = argument.default_value if argument.has_default_value() else _REQUIRED
            if argument.name == "memory_format" and default == 0:
                default = torch.contiguous_format
            if argument.name in ("dtype", "out_dtype", "layout", "memory_format"):
                kind = "enum"
            written = argument.alias_info is not None and argument.alias_info.is_write
            parameters.append(Parameter(argument.name, kind, default, argument.kwarg_only, written))
        aliases = any(result.alias_info is not None for result in schema.returns)
        signatures.append(Signature(tuple(parameters), aliases))
    return signatures


def from_function(function: Callable[..., Any]) -> list[Signature]:
    """Return a Python function's signature, unless it takes *args or **kwargs."""
    parameters = []
    for parameter in inspect.signature(private.with_signature(function)).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return []
        default = _REQUIRED if parameter.default is parameter.empty else parameter.default
        kind = "float" if type(default) is float else "any"
        parameters.append(
            Parameter(parameter.name, kind, default, parameter.kind is parameter.KEYWORD_ONLY)
        )
    return [Signature(tuple(parameters))]


def builtin_signatures(name: str) -> list[Signature]:
    """Return the overloads that Python can reach, leaving out TorchScript's own."""
    found = private.schemas("aten::" + name)
    return from_schemas([s for s in found if any("Tensor" in str(r.type) for r in s.returns)])


def _accepts(kind: str, value: Any, strict: bool) -> bool:
    """Whether a value fits a schema type. Unless `strict`, numbers and tensors mostly mix."""
    if value is None or kind == "any":
        return True
    tensor, sequence = isinstance(value, torch.Tensor), isinstance(value, list | tuple)
    number = isinstance(value, numbers.Number) or type(value).__module__ == "numpy"
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    lenient = not strict and (tensor or number)
    if kind in ("List[Tensor]", "List[Optional[Tensor]]"):
        return sequence
    if kind.startswith("List["):
        return sequence or lenient
    checks = {
        "Tensor": tensor or lenient,
        "number": number or lenient,
        "float": (number and not isinstance(value, bool)) or lenient,
        "int": whole or (lenient and not isinstance(value, bool | float)),
        "bool": isinstance(value, bool) or (lenient and not tensor),
        "str": isinstance(value, str),
        "enum": isinstance(value, torch.dtype | torch.layout | torch.memory_format | type),
    }
    return checks.get(kind, not (tensor or sequence))


def plan_call(
    signatures: list[Signature], args: Sequence[Any], kwargs: dict[str, Any], is_operator: bool
) -> Plan:
    """Return the plan of the first overload that fits. An operator keeps its schema's names."""
    for strict in (True, False):
        for signature in signatures:
            sources = _sources(signature.parameters, args, kwargs, strict, is_operator)
            if sources is not None:
                return _plan(signature, sources, args, kwargs, is_operator)
    extra = [(_unlisted(key), key) for key in kwargs if key not in _DROPPED]
    return Plan(tuple(range(len(args))), tuple(extra))


def _unlisted(key: str) -> Parameter:
    return Parameter(key, default=False if key == "requires_grad" else None)


def _sources(
    parameters: tuple[Parameter, ...],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    strict: bool,
    is_operator: bool,
) -> dict[str, int | str | slice] | None:
    """Return where in the call each parameter's value is, or None if the overload does not fit."""
    sources = _positions(parameters, args, is_operator)
    if sources is None:
        return None
    names = {p.name for p in parameters if is_operator or not (p.keyword_only and p.written)}
    for key in kwargs:
        name = key if key in names else _NUMPY_NAMES.get(key, key)
        name = "self" if name == "input" and name not in names else name
        if name in sources or not (name in names or key in _UNLISTED or key in _DROPPED):
            return None
        sources[name] = key

    def fits(parameter: Parameter) -> bool:
        at = sources.get(parameter.name)
        if at is None:
            optional = parameter.keyword_only and not (is_operator or parameter.written)
            return optional or parameter.default is not _REQUIRED
        value = kwargs[at] if isinstance(at, str) else args[at]
        return not _is_legacy_alpha(parameter, at, args) and _accepts(parameter.kind, value, strict)

    return sources if all(map(fits, parameters)) else None


def _positions(
    parameters: tuple[Parameter, ...], args: Sequence[Any], is_operator: bool
) -> dict[str, int | str | slice] | None:
    """Pair positional arguments with parameters. Sizes may be spread out, as in `x.view(2, 3)`."""
    positional = [p for p in parameters if not p.keyword_only]
    sources: dict[str, int | str | slice] = {
        p.name: at for at, p in enumerate(positional[: len(args)])
    }
    last = len(positional) - 1
    sizes_last = 0 <= last <= 1 and positional[last].kind == "List[int]" and not is_operator
    if sizes_last and len(args) > last and all(_accepts("int", a, False) for a in args[last:]):
        return sources | {positional[last].name: slice(last, None)}
    return sources if len(args) <= len(positional) else None


def _is_legacy_alpha(parameter: Parameter, at: int | str | slice, args: Sequence[Any]) -> bool:
    """Whether `alpha` would get a tensor, as in `torch.add(x, 2, y)`, which is x + 2 * y."""
    return parameter.name == "alpha" and type(at) is int and isinstance(args[at], torch.Tensor)


def _stays_positional(parameter: Parameter, value: Any) -> bool:
    """Return whether a file writes an argument without its name, as it does a tensor operand."""
    required_tensor = parameter.default is _REQUIRED and isinstance(value, torch.Tensor)
    operand = parameter.is_operand or (parameter.kind == "any" and required_tensor)
    return not parameter.keyword_only and (operand or parameter.name == "self")


def _plan(
    signature: Signature,
    sources: dict[str, int | str | slice],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    is_operator: bool,
) -> Plan:
    operands: list[int | str | slice] = []
    keywords: list[tuple[Parameter, int | str | slice]] = []
    writes, leading = [], True
    for parameter in signature.parameters:
        at = sources.pop(parameter.name, None)
        if at is None or (parameter.name in _DROPPED and parameter.default is not _REQUIRED):
            leading = False
            if parameter.name in _ALWAYS and type(parameter.default) in (int, float):
                keywords.append((parameter, ""))
            continue
        value = kwargs[at] if type(at) is str else args[at]  # type: ignore[index]
        leading = leading and _stays_positional(parameter, value)
        if parameter.written:
            writes.append(str(len(operands)) if leading else parameter.name)
        if leading:
            operands.append(at)
        elif parameter.name == "self" and not is_operator:
            keywords.append((Parameter("input", parameter.kind), at))
        else:
            keywords.append((parameter, at))
    keywords += [(_unlisted(key), at) for key, at in sources.items() if key in _UNLISTED]
    return Plan(tuple(operands), tuple(keywords), tuple(writes), signature.aliases)
