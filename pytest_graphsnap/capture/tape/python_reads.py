"""Records what the model reads into Python: numbers, branches, and sizes that depend on values."""

from __future__ import annotations

from typing import Any

import torch

from ...graph.values import Make, Ref, Value
from ..pytorch import private
from .assertions import only_asserts
from .tape import Tape
from .traced_numbers import Traced, traced

#: A longer list than this is not followed number by number.
_LONGEST = 4096
_LOST = "a number was read into Python and used where it cannot be followed"


class Reads:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._numbers: dict[Ref, Any] = {}
        self._pinned: set[Ref] = set()
        self._shown: set[Ref] = set()

    @property
    def any_number(self) -> bool:
        return bool(self._numbers)

    def check(self, value: Value, seen: Any) -> None:
        """Record that Python tested a value: an "expect" in an assertion, and else a "branch"."""
        self.tape.add("expect" if only_asserts() else "branch", (value, _literal(seen)), {})

    def read(self, name: str, op: str, args: Any, kwargs: dict[str, Value], result: Any) -> Any:
        """Record a call that gives a Python value, and return that value, traced if it can be."""
        tape = self.tape
        tape.read_on_host()
        if name == "tolist":
            return self._list(args[0], result)
        if isinstance(result, bool):
            is_own_value = name in ("__bool__", "is_nonzero", "item", private.ITEM)
            self.check(args[0] if is_own_value else tape.add(op, args, kwargs, "bool"), result)
        elif isinstance(result, complex):
            tape.add("escape", (_LOST, *args[:1]), {})
        else:
            ref = tape.add("Tensor.item", args, {}, type(result).__name__)
            if name == "__int__" and "int" not in getattr(tape.type_of(args[0]), "dtype", ""):
                ref = tape.add("int", (ref,), {}, "int")
            return self.number(ref, result, exact=name != "item")
        return result

    def number(self, ref: Ref, value: Any, exact: bool = False) -> Any:
        """Return a number, traced to `ref`. With `exact` it stays plain, as `int()` requires."""
        if isinstance(value, bool):
            self.check(ref, value)
            return value
        self._numbers[ref] = value
        if not exact:
            return traced(value, ref, self)
        if isinstance(value, float):  # Unlike a small int, a float is known by its identity.
            self.tape.floats[id(value)] = (value, ref)
        else:
            self._pin(ref, value)
        return value

    def _list(self, source: Value, result: Any) -> Any:
        shape = getattr(self.tape.type_of(source), "shape", ())
        flat = result
        for _ in shape[1:]:
            flat = [item for row in flat for item in row]
        flat = flat if shape else [flat]
        if len(flat) > _LONGEST or any(isinstance(item, complex) for item in flat):
            self.tape.add("escape", ("a long list of values was read into Python", source), {})
            self.tape.outside.escaped.append(source)
            return result
        ref = self.tape.add("Tensor.tolist", (source,), {}, "list")
        if flat and isinstance(flat[0], bool):
            self.check(ref, result)
            return result
        if None in shape:
            self.tape.add("expect", (self.tape.add("len", (ref,), {}, "int"), len(result)), {})

        def follow(value: Any, item: tuple[int, ...]) -> Any:
            if isinstance(value, list):
                return [follow(part, (*item, at)) for at, part in enumerate(value)]
            return self.number(Ref(ref.index, item), value)

        return follow(result, ())

    def size(self, name: str, tensor: torch.Tensor, dim: Any, result: Any) -> Any:
        """Return what `shape`, `size`, `numel` or `len` gave, with its uncertain sizes traced."""
        tape, shape = self.tape, self.tape.dynamic_shape(tensor)
        if shape is None or tensor.is_nested:
            return result
        source = tape.operand(tensor)

        def one(axis: int, size: int) -> Any:
            if shape[axis] is not None:
                return size
            ref = tape.add("Tensor.size", (source,), {"dim": axis % len(shape)}, "int")
            return traced(size, ref, self)

        if name in ("numel", "nelement"):
            return traced(result, tape.add("torch.numel", (source,), {}, "int"), self)
        if name == "__len__":
            if isinstance(size := one(0, result), Traced):
                self._pin(size.ref, result)
            return result
        if isinstance(result, int):
            return one(dim, result)
        return torch.Size([one(axis, size) for axis, size in enumerate(result)])

    # The `Follower` protocol, which traced numbers call.

    def arithmetic(self, op: str, operands: tuple[Any, ...], result: Any) -> Any:
        tape = self.tape
        if tape.closed or isinstance(result, complex):
            return result
        args = tape.encode(operands)
        if op == "float" and isinstance(operands[0], float):
            tape.followed.discard(args[0])
            return self.number(args[0], result + 0.0, exact=True)
        kind = type(result.item() if hasattr(result, "item") else result)  # NumPy's, as Python's.
        ref = tape.add(op, args, {}, kind.__name__)
        return self.number(ref, result, exact=op in ("int", "float"))

    def used_plainly(self, value: Traced) -> None:
        if not self.tape.closed and isinstance(value, int):
            self._pin(value.ref, value.plain)

    def shown(self, value: Traced) -> None:
        self._shown.add(value.ref)

    def _pin(self, ref: Ref, value: int) -> None:
        """Add an "expect", once: the graph holds only where this integer has this value."""
        if ref not in self._pinned:
            self._pinned.add(ref)
            self.tape.add("expect", (ref, value), {})

    def finish(self) -> None:
        """Pin or declare the numbers that no node used, as after `range(n)` or `math.sqrt(x)`."""
        tape = self.tape
        lost = {
            ref: value
            for ref, value in self._numbers.items()
            if ref not in tape.followed and ref not in self._pinned and ref not in self._shown
        }
        any_float = any(type(value) is float for value in lost.values())
        last = self._last_computed_floats() if any_float else {}
        declared = set()
        for ref, value in lost.items():
            if isinstance(value, int):
                tape.add_beside(ref.index, "expect", ref, value)
            elif ref.index not in declared and last.get(tape.nodes[ref.index].calls, 0) > ref.index:
                declared.add(ref.index)
                tape.add_beside(ref.index, "escape", _LOST, Ref(ref.index))

    def _last_computed_floats(self) -> dict[Any, int]:
        """Return, by call, the last node with a constant that looks computed, not typed."""
        return {
            node.calls: index
            for index, node in enumerate(self.tape.nodes)
            if any(
                type(v) is float and len(repr(v)) > 12 for v in (*node.args, *node.kwargs.values())
            )
        }


def _literal(value: Any) -> Value:
    return Make("list", tuple(map(_literal, value))) if isinstance(value, list) else value
