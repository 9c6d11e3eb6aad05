"""Runs a side again with something disturbed, and looks whether any trial notices."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...capture.model.walk import map_leaves
from ...graph import ops
from ...graph.facts import Fills, facts
from ...graph.node import Node
from ...graph.values import Ref
from ...runtime.calls import resolved
from ...runtime.interpreter import Interpreter
from ...runtime.program import Program
from ...verify.agreement import all_agree, largest
from ...verify.computation import Raised, Settings
from ...verify.observation import Observation, as_tensors, gradients_of, observe
from ...verify.relation import Relation, Tried
from ...verify.trials import Trial

#: The share by which a float is disturbed. A larger one would show through any step.
FAINT = 1e-4
#: Integers are moved past any window or limit.
_FAR = 2**20

Item = TypeVar("Item")


@dataclass(frozen=True)
class Look:
    """One trial, with what each side gives when nothing is disturbed."""

    relation: Relation
    sides: Sequence[Interpreter]
    trial: Trial
    settings: Settings

    @cached_property
    def _values(self) -> list[Tensor]:
        return self.relation.values(self.trial)

    @cached_property
    def clean(self) -> list[Observation]:
        return [self.run(side) for side in self.sides]

    def run(self, side: Interpreter) -> Observation:
        return observe(side, self.relation.leaves, self._values, self.settings)

    def notices(self, side: int, changed: Interpreter, rtol: float) -> bool:
        """Return whether a changed version of a side gives other results, or raises."""
        clean = self.clean[side]
        try:
            return not all_agree(clean.tensors, self.run(changed).tensors, rtol)
        except Raised:
            return True

    def sensitive_to(self, side: int, indices: Container[int]) -> set[int]:
        """Return the nodes that are results, or whose disturbance the gradient shows to matter.

        One backward pass so saves a run for most nodes. The others may matter too.
        """
        program, probes = self.sides[side].program, dict[int, Tensor]()
        writes = any(map(ops.written, program.nodes))  # Then a view has to stay one.

        def probe(at: int, args: Sequence[Any], result: Any) -> Any:
            is_float = isinstance(result, Tensor) and result.is_floating_point() and result.numel()
            if not (at in indices and is_float) or (writes and ops.aliased(program.node(at))):
                return result
            probes[at] = torch.zeros_like(result, requires_grad=True)
            return result + probes[at] * FAINT * result.detach().nan_to_num(0.0, 0.0, 0.0)

        run = replace(self.sides[side], edit=probe)(self._values, self.settings)
        results = as_tensors(run.results)
        least = self.relation.rtol * largest(results)
        slopes = zip(probes, gradients_of(results, [*probes.values()]))
        found = {at for at, slope in slopes if slope is not None and largest([slope]) > least}
        return found | {result.index for result in program.results}


@dataclass(frozen=True)
class Looks:
    """The trials of a relation that has passed them."""

    relation: Relation
    sides: Sequence[Interpreter]
    tried: Tried

    @cached_property
    def first(self) -> Look:
        trial = self.tried.passed[0]
        return Look(self.relation, self.sides, trial, Settings.of(trial))

    def unseen(self, items: Iterable[Item], sees: Callable[[Look, Item], bool]) -> list[Item]:
        """Return the items that no trial `sees`.

        Trials that the model's own checks rule out count, since there is nothing else to see there.
        """
        pending = [item for item in items if not sees(self.first, item)]
        for trial in (*self.tried.passed[1:], *self.tried.ruled_out):
            if not pending:
                break
            settings = Settings.of(trial, gradients=not (trial.on_kinks or trial.is_extreme))
            look = Look(self.relation, self.sides, trial, settings)
            pending = [item for item in pending if not sees(look, item)]
        return pending

    def disturbed(self, side: int, index: int) -> Interpreter:
        """Return a side in which the result of one node is disturbed."""
        interpreter = self.sides[side]
        in_place = bool(ops.written(interpreter.program.node(index)))
        return replace(interpreter, edit=partial(_disturb, index, in_place))

    def is_assumed(self, side: int, condition: Ref) -> bool:
        """Return whether the model's own checks fail once an element of a condition is flipped.

        After `assert not empty.any()`, no input gets here with `empty` true anywhere.
        """
        program, at = self.sides[side].program, condition.index
        while at >= program.start and facts(program.node(at).op).regroups:
            at = ops.value_refs(program.node(at))[0].index
        sides = self.sides if at < program.start else [self.sides[side]]

        def is_ruled_out(element: int) -> bool:
            flipped = [replace(one, edit=partial(_flip, at, element)) for one in sides]
            return not all(one.guards_hold(self.first.run(one).run) for one in flipped)

        return is_ruled_out(0) and is_ruled_out(-1)

    def is_sliced_away(self, side: int, index: int) -> bool:
        """Return whether a node only feeds parts that the program drops, whatever its values.

        A fused projection computes the keys also where only the queries are compared.
        """
        program, changed = self.sides[side].program, self.disturbed(side, index)
        if not any(t.numel() for t in as_tensors([self.first.clean[side].run.values[index]])):
            return False  # At another size it would not be empty.
        if self.first.notices(side, changed, 0.0):
            return False
        runs = (self.first.clean[side].run, self.first.run(changed).run)

        def differs(value: Ref) -> bool:
            before, after = (_tensors(resolved(value, run.values)) for run in runs)
            return not all_agree(before, after, 0.0)

        for at, node in program.indexed():
            if at > index and any(map(differs, ops.value_refs(node))) and not differs(Ref(at)):
                is_slice = ops.is_view(node.op) and len(node.operands) == 1
                drops = is_slice or facts(node.op).shape_only or node.op == "setitem"
                if not (drops or _multiplies_by_zero(program, node)):
                    return False
        return True


def _multiplies_by_zero(program: Program, node: Node) -> bool:
    """Return whether a factor is 0 or `zeros`, as the state before a recurrence's first step."""
    constants = (ref.index for ref in ops.value_refs(node) if ref.index not in program.varying)
    fills = (facts(program.node(at).op).fills for at in constants if at >= len(program.leaves))
    return ops.base_name(node.op) == "mul" and (0 in node.args or Fills.ZEROS in fills)


def _tensors(value: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in as_tensors([value])]


def _flip(index: int, element: int, at: int, args: Sequence[Any], result: Any) -> Any:
    if at != index or not isinstance(result, Tensor):
        return result
    flipped = result.clone(memory_format=torch.contiguous_format)
    flipped.view(-1)[element] = not flipped.view(-1)[element]
    return flipped


def _disturb(index: int, in_place: bool, at: int, args: Sequence[Any], result: Any) -> Any:
    if at != index:
        return result
    if not in_place:
        return map_leaves(result, _disturbed)
    target = args[0] if result is None else result
    if isinstance(target, Tensor):
        target.copy_(_disturbed(target))
    return result


def _disturbed(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.dtype is torch.bool:
        return ~value
    signs = torch.randint(2, value.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    if not (value.is_floating_point() or value.is_complex()):
        return value + (signs * min(_FAR, torch.iinfo(value.dtype).max // 2)).to(value.dtype)
    sizes = value.detach().abs().nan_to_num(0.0, 0.0)
    return value + FAINT * signs * (sizes + (float(sizes.mean()) or 1.0))
