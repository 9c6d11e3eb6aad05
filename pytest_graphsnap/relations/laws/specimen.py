"""A model on random weights, the axes of its inputs and results, and runs on other inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor

from ...capture.conditions.free_axes import Group, find_axes
from ...capture.conditions.other_inputs import Axis, Inputs, InputTensor, unpadded
from ...capture.request import Request
from ...verify.live.closeness import Closeness, comparable
from ...verify.live.random_values import MASKED, copies_by_id, fill_weights, has_structure, redrawn
from ...verify.live.subject import CallRaised, Result, Setup, Subject, first_line_of
from ...verify.live.trace import Tracer
from ...verify.live.widening import wide_dtype
from .law import Obstacle, Untried

__tracebackhide__ = True
#: A smaller leak than this share of a result is a stabiliser's or an epsilon's.
_NEGLIGIBLE = 1e-6
_FEWEST_ROWS, _FEWEST_POSITIONS = 2, 4
#: Zeros and ones under such names do not mark padding.
_NO_PADDING = re.compile(r"loss|label|target|type|segment|special|global|masked", re.IGNORECASE)
#: Of the results, by their paths.
_Shapes = dict[str, torch.Size]


class Specimen:
    """The model whose laws are tried. It runs in eval mode unless a run says otherwise."""

    def __init__(self, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None) -> None:
        self.given = Inputs(Request(model, inputs, kwargs))
        self.subject = subject = Subject(model, self.given, "the model")
        self.generator = Generator().manual_seed(0)
        self.setup = Setup(self.given.resized({}), training=False, grad=True)
        rehearsal = subject.rehearse(self.setup)
        #: Whether the call runs its own backward pass.
        self.is_step = bool(rehearsal.gradients) or not rehearsal.returned
        self.not_wide = ""
        self._shapes: dict[frozenset[tuple[Axis, int]], _Shapes | None] = {}
        self._shapes[frozenset()] = shapes_of(rehearsal)
        self._copy_tensors()
        self.draw_weights()
        try:
            #: The first run on the given inputs.
            self.first = subject.run(replace(self.setup, inputs=self.inputs({})))
        except CallRaised as raised:
            self.not_wide = first_line_of(raised.__cause__)
            self._copy_tensors()
            self.draw_weights()
            self.first = self.run(self.inputs({})) or rehearsal
        if _has_only_nan(self.first):  # Random weights are outside its domain.
            self._copy_tensors()
            self.first = self.run(self.inputs({})) or rehearsal

    @property
    def wide(self) -> bool:
        return not self.not_wide

    @property
    def closeness(self) -> Closeness:
        usual = Closeness.of(self.subject.dtypes, self.wide, self.first.rounded)
        return Closeness(max(usual.share, _NEGLIGIBLE), of_largest=True)

    def _copy_tensors(self) -> None:
        """Have later runs use new copies of the model's own tensors, in float64 if `wide`."""
        values = copies_by_id(self.subject.tensors.values(), self.wide)
        widened = self.subject.widened if self.wide else ()
        self.setup = replace(self.setup, values=values, widened=widened)

    def draw_weights(self) -> None:
        fill_weights(self.setup.values, self.subject.weights.values(), self.generator)

    # Running.

    def inputs(self, sizes: Mapping[Axis, int]) -> list[Tensor]:
        """Return the given inputs at these sizes, in the dtypes of a run."""
        tensors = self.given.resized(sizes)
        return [t.to(wide_dtype(t.dtype)) for t in tensors] if self.wide else tensors

    def run(
        self, inputs: Sequence[Tensor], tracer: Tracer | None = None, calls: int = 1, **fields: Any
    ) -> Result | None:
        """Return None if the model refuses these inputs. `fields` are those of a `Setup`."""
        with suppress(CallRaised):
            return self.subject.run(replace(self.setup, inputs=inputs, **fields), tracer, calls)
        return None

    def other_values(self, at: int, tensor: Tensor) -> Tensor:
        """Return another value for each element of an input, or itself if it has a structure.

        Tokens come from those that are not masked, since a model may look for the padding's.
        """
        if at in self.masks or has_structure(self.given.tensors[at], tensor):
            return tensor
        if not tensor.is_floating_point():
            own, ids = self.given.tensors[at].tensor.long(), tensor.long()  # uint16 has no `<`.
            masks = (self.kept_by(mask, self.given.tensors[mask].tensor) for mask in self.masks)
            kept = next((own[mask] for mask in masks if mask.shape == own.shape), own)
            if len(tokens := kept[kept >= 0].unique()) > 2:
                found = torch.searchsorted(tokens, ids.contiguous())
                shift = torch.randint(1, len(tokens), tensor.shape, generator=self.generator)
                others = tokens[(found + shift.to(found)) % len(tokens)]
                return torch.where(ids < 0, ids, others).to(tensor.dtype)
        return redrawn(tensor, self.generator, self.subject.rows.get(at, 0))

    # Axes.

    @cached_property
    def masks(self) -> list[int]:
        """The positions of the inputs that may mark padding.

        Without padding a mask is all ones, so that counts too unless it indexes an embedding.
        """
        tensors, known = self.given.tensors, self.given.masks()

        def is_full(at: int) -> bool:
            tensor = tensors[at].tensor
            beside = any(t.tensor.shape[:2] == tensor.shape for t in tensors[:at])
            return tensor.dim() == 2 and beside and bool((tensor == 1).all())

        return [
            at
            for at, given in enumerate(tensors)
            if (at in known or is_full(at) or _is_additive(given)) and at not in self.subject.rows
            if not _NO_PADDING.search(given.name)
        ]

    def mask_values(self, at: int) -> tuple[float, float]:
        """Return the value with which a mask keeps a position, and that with which it does not."""
        mask = (given := self.given.tensors[at]).tensor
        if _is_additive(given):
            return 0.0, float(mask.min()) or -1e9
        rows = mask.flatten(1)
        uniform = rows[(rows == rows[:, :1]).all(1), 0]  # A row without padding tells it.
        tells = mask.dtype is torch.bool and len(uniform.unique()) == 1
        keeps = float(uniform[0] if tells else unpadded(mask).flatten()[0])
        return keeps, 1 - keeps

    def kept_by(self, at: int, mask: Tensor) -> Tensor:
        return mask == self.mask_values(at)[0]

    def masking(self, at: int, mask: Tensor, pads: Tensor) -> Tensor:
        """Return a mask like this one that masks `pads`, and nothing else."""
        keeps, drops = self.mask_values(at)
        new = torch.full(mask.shape, keeps, dtype=torch.float64, device="cpu")
        return new.masked_fill(pads.reshape(mask.shape).cpu(), drops).to(mask)

    def shapes(self, sizes: Mapping[Axis, int]) -> _Shapes | None:
        """Return the results' shapes at these sizes, or None if the model refuses them."""
        key = frozenset((axis, n) for axis, n in sizes.items() if n != self.given.size(axis))
        if key not in self._shapes:
            result = self.run(self.inputs(sizes), grad=None)
            self._shapes[key] = shapes_of(result) if result else None
        return self._shapes[key]

    def _accepts(self, sizes: Mapping[Axis, int]) -> bool:
        """Return whether the model takes these sizes. A mask's inner axes of size 1 stay."""
        inner = (a for a in sizes if a.dim and a.tensor in self.masks and self.given.size(a) == 1)
        return next(inner, None) is None and self.shapes(sizes) is not None

    @cached_property
    def _groups(self) -> list[Group]:
        """The free axes, and then the first two if they are fixed."""
        found = find_axes(self.given, self._accepts).groups if self.given.on_cpu() else []
        of_masks = [g for g in found if all(axis.tensor in self.masks for axis in g.axes)]
        of_data = [group for group in found if group not in of_masks]
        free = {axis for group in found for axis in group.axes}
        named = [g.name for g in of_data]
        fixed = [g for g in self._fixed(free) if not any(n.startswith(g.name) for n in named)]
        return self._joined([*of_data, *fixed, *of_masks])

    def _fixed(self, free: set[Axis]) -> Iterator[Group]:
        """Yield the first input's axis 0 as the batch and axis 1 as the length, unless `free`."""
        given = self.given
        data = (t.tensor for at, t in enumerate(given.tensors) if at not in self.masks)
        main = next((tensor for tensor in data if tensor.dim()), torch.empty(()))
        is_sequence = main.dim() == 3 or not main.is_floating_point()
        names = [] if main.dim() < 2 else ["batch", "length"] if is_sequence else ["batch"]
        for dim, name in enumerate(names):
            axes = [Axis(at, dim) for at, t in enumerate(given.tensors) if t.tensor.dim() > dim]
            axes = [axis for axis in axes if given.size(axis) == main.shape[dim]]
            if free.isdisjoint(a for a in axes if given.tensors[a.tensor].tensor is main):
                yield Group(name, tuple(a for a in axes if a not in free), main.shape[dim])

    def _joined(self, groups: list[Group]) -> list[Group]:
        """Join axes that belong together although the model lets them part, as if it ignores one.

        Those are first axes of one size, and a mask's axis with the latest other one of its size.
        """
        found: list[Group] = []
        for group in groups:
            of_masks = all(axis.tensor in self.masks for axis in group.axes)
            first = group.axes[0]
            alike = [
                at
                for at, earlier in enumerate(found)
                if earlier.own == group.own and (earlier.axes[0].dim == 0) == (first.dim == 0)
            ]
            if alike and (of_masks or first.dim == 0):
                found[alike[-1]] = replace(
                    found[alike[-1]], axes=found[alike[-1]].axes + group.axes
                )
            else:
                found.append(group)
        return found

    @cached_property
    def _evident_batch(self) -> Group | None:
        """The axis that a padding mask's rows, or the model's own `batch_first`, make the batch."""
        wanted = [
            Axis(at, 0)
            for at in self.masks
            if Axis(at, 1) not in (self.group_of(Axis(at, 0)) or Group("", (), 0)).axes
        ]
        if isinstance(first := getattr(self.subject.call, "batch_first", None), bool):
            wanted.append(Axis(0, int(not first)))
        return next(filter(None, map(self.group_of, wanted)), None)

    @property
    def is_layout_known(self) -> bool:
        return self._evident_batch is not None

    @property
    def batch(self) -> Group | None:
        return self._evident_batch or next((g for g in self._groups if g.name == "batch"), None)

    @property
    def lengths(self) -> list[Group]:
        time_first = self.batch is not None and any(axis.dim for axis in self.batch.axes)

        def is_length(group: Group) -> bool:
            is_masked = any(axis.tensor in self.masks for axis in group.axes)
            leads = time_first and not group.axes[0].dim
            return group.name.startswith("length") or is_masked or leads

        return [group for group in self._groups if group is not self.batch and is_length(group)]

    def group_of(self, axis: Axis) -> Group | None:
        return next((group for group in self._groups if axis in group.axes), None)

    @cached_property
    def sizes(self) -> dict[Axis, int]:
        """The sizes that laws are tried at: the given ones, unless those are too small."""
        fewest = [(self.batch, _FEWEST_ROWS), *((g, _FEWEST_POSITIONS) for g in self.lengths)]
        return {
            axis: group.samples[0] if group.samples else least
            for group, least in fewest
            if group and group.own < least and self._resizings(group)
            for axis in group.axes
        }

    def size(self, group: Group) -> int:
        return self.sizes.get(group.axes[0], group.own)

    def _resizings(self, group: Group) -> list[tuple[_Shapes, _Shapes]]:
        """Return the results' shapes in pairs of runs that differ in this group's size alone."""
        runs = {key: shapes for key, shapes in self._shapes.items() if shapes is not None}
        found = []
        for key, shapes in runs.items():
            own = {size for size in key if size[0] in group.axes}
            if key - own in runs and any(axis.tensor not in self.masks for axis, _ in own):
                found.append((runs[key - own], shapes))
        return found

    def dims(self, group: Group | None, result: Result, path: str) -> list[int]:
        """Return the axes of a result whose sizes follow those of a group."""
        shape = comparable(result.returned[path]).shape
        if group is None:
            return []
        if not (pairs := self._resizings(group)):
            dim = group.axes[0].dim
            return [dim] if shape[dim : dim + 1] == (group.own,) else []
        sizes = (zip(was.get(path, ()), now.get(path, ()), shape) for was, now in pairs)
        return sorted({dim for each in sizes for dim, (a, b, _) in enumerate(each) if a != b})

    @cached_property
    def base(self) -> tuple[list[Tensor], Result]:
        """The inputs at `sizes`, and their run."""
        inputs = self.inputs(self.sizes)
        if (result := self.run(inputs) if self.sizes else self.first) is None:
            raise Untried(Obstacle.NO_TRIAL)
        return inputs, result


def _is_additive(given: InputTensor) -> bool:
    """Return whether an input is a mask that is added to scores: 0 keeps, and -inf does not."""
    mask = given.tensor
    is_float_mask = given.is_mask and mask.is_floating_point() and mask.dim() > 1
    return is_float_mask and bool(((mask == 0) | (mask <= MASKED)).all())


def shapes_of(result: Result) -> _Shapes:
    return {path: comparable(tensor).shape for path, tensor in result.returned.items()}


def _has_only_nan(result: Result) -> bool:
    """Return whether some returned tensor is NaN throughout."""
    return any(t.numel() and comparable(t).isnan().all() for t in result.returned.values())
