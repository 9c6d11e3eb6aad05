"""The laws `batch`, `padding` and `causal`: change a part of the inputs, and the rest must stay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.conditions.free_axes import Group
from ...capture.conditions.other_inputs import Axis
from ...capture.model import walk
from ...graph.paths import covers
from ...verify.live.closeness import comparable
from ...verify.live.locate import NEARLY_ALL, Pool, locate
from ...verify.live.places import Parting
from ...verify.live.returned import is_cache
from ...verify.live.subject import Result
from ...verify.live.trace import Tracer
from .law import Breach, Law, Leak, Obstacle, Untried
from .specimen import Specimen

__tracebackhide__ = True
_MOST_CUTS, _MOST_SINGLES, _SHORT = 8, 6, 64


@dataclass(frozen=True)
class _Probe:
    """One change to the inputs."""

    group: Group
    inputs: list[Tensor]
    #: What changes along the group's axis: the same in each row, or one row for each of the batch.
    changes: Tensor
    #: Returns which elements of a result have to stay, or None if the law says nothing of it.
    kept: Callable[[Result, str], Tensor | None]
    #: The run on `inputs`, if that is made already.
    before: Result | None = None
    #: Other masks for the changed run, by their positions.
    masks: dict[int, Tensor] = field(default_factory=dict)
    left: bool = False
    #: How many of the last positions the changed run lacks, in place of having other values.
    cut_off: int = 0


# The laws.


def batch(specimen: Specimen, excused: Sequence[str]) -> Breach | None:
    """No row's result depends on another row."""
    group = specimen.batch
    if group is None or specimen.size(group) < 2:
        raise Untried(Obstacle.NO_BATCH)
    breach = _first_breach(specimen, Law.BATCH, _rows(specimen, group), excused)
    if breach and isinstance(breach.witness, Leak) and _is_as_if_time_first(specimen):
        if group.own > specimen.lengths[0].own:
            raise Untried(Obstacle.MAYBE_TIME_FIRST)
        return replace(breach, witness=replace(breach.witness, as_if_time_first=True))
    return breach


def padding(specimen: Specimen, excused: Sequence[str]) -> Breach | None:
    """Nothing at a masked position reaches an unmasked result, with padding on either side."""
    if not (masks := _padding_masks(specimen)):
        names = (given.name.lower() for given in specimen.given.tensors)
        padded = any("len" in name or "pad" in name for name in names)
        raise Untried(Obstacle.OTHER_MASK if padded else Obstacle.NO_MASK)
    probes = (
        probe for g in dict.fromkeys(masks.values()) for probe in _paddings(specimen, g, masks)
    )
    return _first_breach(specimen, Law.PADDING, probes, excused)


def causal(specimen: Specimen, excused: Sequence[str]) -> Breach | None:
    """No position's result depends on a later one. The first result says along which axis."""
    inputs, result = specimen.base
    found = (
        g for path in result.returned for g in specimen.lengths if specimen.dims(g, result, path)
    )
    if (group := next(found, None)) is None or (length := specimen.size(group)) < 2:
        raise Untried(Obstacle.NO_RESULT if specimen.lengths else Obstacle.NO_LENGTH)

    def kept(cut: int, result: Result, path: str) -> Tensor | None:
        shape = comparable(result.returned[path]).shape
        dims = {*specimen.dims(group, result, path)} - {
            *specimen.dims(specimen.batch, result, path)
        }
        mask = _unmasked(specimen, inputs, result, path)
        for dim in dims:  # An axis of another length is strided, or has further tokens.
            early = cut if shape[dim] >= length else cut * shape[dim] // length - 1
            mask = mask & _spread(torch.arange(shape[dim]) < early, [dim], len(shape))
        return mask if dims else None

    step = -(-length // _MOST_CUTS) | 1  # An odd step falls inside blocks as well as between them.
    cuts = dict.fromkeys([length // 2, *range(1, length, step), length - 1])
    later = torch.arange(length)
    probes = (_Probe(group, inputs, later >= cut, partial(kept, cut), result) for cut in cuts)
    breach = _first_breach(specimen, Law.CAUSAL, probes, excused)
    if not breach and _is_as_if_time_first(specimen) and _crosses(specimen, specimen.batch):
        raise Untried(Obstacle.MAYBE_TIME_FIRST)
    return breach


# Their probes.


def _rows(specimen: Specimen, group: Group) -> Iterator[_Probe]:
    """Yield probes that keep one index of an axis, and change all the others."""
    (inputs, result), size = specimen.base, specimen.size(group)

    def kept(row: int, result: Result, path: str) -> Tensor | None:
        shape, mask = comparable(result.returned[path]).shape, None
        for dim in specimen.dims(group, result, path):
            if shape[dim] == size:
                mask = _unmasked(specimen, inputs, result, path) if mask is None else mask
                mask = mask & _spread(torch.arange(size) == row, [dim], len(shape))
        return mask

    for row in dict.fromkeys((0, size - 1, size // 2)):
        others = torch.arange(size) != row
        probe = _Probe(group, inputs, others, partial(kept, row), result)
        if row == 0 and group is specimen.batch:  # The others' padding must not matter either.
            masks = {at: _repadded(specimen, at, inputs[at]) for at in _padding_masks(specimen)}
            probe = replace(probe, masks=masks)
        yield probe


def _repadded(specimen: Specimen, at: int, mask: Tensor) -> Tensor:
    """Return a mask with the first row as it is, and other padding in the rest."""
    pads = ~specimen.kept_by(at, mask).flatten(1)
    had_padding = bool(pads[1:].any())
    pads[1:] = False
    pads[1:, -1] = not had_padding
    return specimen.masking(at, mask, pads)


def _padding_masks(specimen: Specimen) -> dict[int, Group]:
    """Return the masks that have the batch and one more axis, each with that axis."""
    found = {}
    for at in specimen.masks:
        shape = specimen.given.tensors[at].tensor.shape
        groups = [specimen.group_of(Axis(at, d)) for d, n in enumerate(shape) if n > 1 or not d]
        if len(groups) == 2 and groups[0] is specimen.batch and groups[1] in specimen.lengths:
            found[at] = specimen.lengths[specimen.lengths.index(groups[1])]
    return found


def _paddings(specimen: Specimen, group: Group, masks: dict[int, Group]) -> Iterator[_Probe]:
    """Yield probes for the masks of one axis. Zeroed padding shows only if it is cut off."""
    own = [at for at in masks if masks[at] is group]
    length = specimen.size(group)
    # Some rows get over half, so that a count of their tokens points into the padding.
    amounts = [min(length // 2 + 1, length - 1), 1]
    yield _padded(specimen, own, group, amounts, left=False)
    # Beside two tokens, zeros have the most say. A long input, such as audio, may not get so short.
    amount = max(length - 2, 1) if length <= _SHORT else length // 2
    yield replace(_padded(specimen, own, group, [amount], left=False), cut_off=amount)
    yield _padded(specimen, own, group, amounts, left=True)


def _padded(
    specimen: Specimen, masks: list[int], group: Group, amounts: list[int], left: bool
) -> _Probe:
    """Pad the rows by these amounts in turn."""
    inputs, length = list(specimen.base[0]), specimen.size(group)
    count = len(inputs[masks[0]])
    pads = torch.arange(length) < torch.tensor(amounts).repeat(count)[:count, None]
    pads = pads if left else pads.flip(1)
    for at in masks:
        inputs[at] = specimen.masking(at, inputs[at], pads)
    for axis in group.axes:  # The given padding may be elsewhere.
        if not inputs[axis.tensor].is_floating_point():
            inputs[axis.tensor] = specimen.other_values(axis.tensor, inputs[axis.tensor])

    def kept(result: Result, path: str) -> Tensor | None:
        shape = comparable(result.returned[path]).shape
        rows, dims = (specimen.dims(each, result, path) for each in (specimen.batch, group))
        fits = len(rows) == 1 and shape[rows[0]] == count
        if not fits or is_cache(path) or any(shape[dim] != length for dim in dims):
            return None
        return _unmasked(specimen, inputs, result, path)

    return _Probe(group, inputs, pads, kept, left=left)


def _unmasked(specimen: Specimen, inputs: list[Tensor], result: Result, path: str) -> Tensor:
    """Return which elements of a result stand at no masked position."""
    shape = comparable(result.returned[path]).shape
    found, rows = torch.ones(shape, dtype=torch.bool), specimen.dims(specimen.batch, result, path)
    for at, group in _padding_masks(specimen).items():
        keeps = specimen.kept_by(at, inputs[at]).flatten(1).cpu()
        for dim in specimen.dims(group, result, path):
            if rows and rows[0] != dim and (shape[rows[0]], shape[dim]) == keeps.shape:
                found = found & _spread(keeps, [rows[0], dim], len(shape))
    return found


def _spread(values: Tensor, dims: Sequence[int], rank: int) -> Tensor:
    """Return values whose axes lie at these places among `rank`, ready to broadcast."""
    return values[(..., *[None] * (rank - len(dims)))].movedim(tuple(range(len(dims))), tuple(dims))


def _crosses(specimen: Specimen, group: Group | None) -> bool:
    with suppress(Untried):
        return bool(group and any(_leak(specimen, probe) for probe in _rows(specimen, group)))
    return True


def _is_as_if_time_first(specimen: Specimen) -> bool:
    """Return whether nothing says which axis is the batch, and nothing crosses the second."""
    second = [group for group in specimen.lengths[:1] if Axis(0, 1) in group.axes]
    return bool(second) and not specimen.is_layout_known and not _crosses(specimen, second[0])


# Running a probe.


def _first_breach(
    specimen: Specimen, law: Law, probes: Iterable[_Probe], excused: Sequence[str]
) -> Breach | None:
    obstacles, tried = [], False
    for probe in probes:
        try:
            found = _leak(specimen, probe)
            tried = True
            if found is None:
                continue
            place, replay = _located(specimen, probe, *found), None
            if place and covers(place.first.module, excused):
                replay = _Replay(specimen, excused)
                if (found := _leak(specimen, probe, replay)) is None:
                    continue
                place = _located(specimen, probe, *found, replay)
            return Breach(law, _narrowed(specimen, probe, found[0], replay), place)
        except Untried as untried:
            obstacles.append(untried)
    if not tried:
        raise obstacles[0]
    return None


def _changed(specimen: Specimen, probe: _Probe) -> list[Tensor]:
    inputs = list(probe.inputs)
    if probe.cut_off:
        for at, dim in probe.group.axes:
            inputs[at] = (
                inputs[at].narrow(dim, 0, inputs[at].shape[dim] - probe.cut_off).contiguous()
            )
        return inputs
    rows = {axis.tensor: axis.dim for axis in specimen.batch.axes} if specimen.batch else {}
    for at, dim in probe.group.axes:
        own = inputs[at]
        if probe.changes.dim() == 1 or at in rows:
            dims = [dim] if probe.changes.dim() == 1 else [rows[at], dim]
            where = _spread(probe.changes, dims, own.dim()).to(own.device)
            # torch 2.9 has no `where` for uint16.
            dtype = own.dtype if own.dtype.is_signed else torch.int64
            other = specimen.other_values(at, own).to(dtype)
            inputs[at] = torch.where(where, other, own.to(dtype)).to(own.dtype)
    return [probe.masks.get(at, tensor) for at, tensor in enumerate(inputs)]


def _leak(
    specimen: Specimen, probe: _Probe, replay: _Replay | None = None
) -> tuple[Leak, list[Tensor]] | None:
    """Return the leak and the inputs that show it, if there is one. Raises `Untried`."""
    inputs = _changed(specimen, probe)
    given = zip(specimen.given.tensors, probe.inputs, inputs)
    if not (names := tuple(each.name for each, a, b in given if not torch.equal(a, b))):
        raise Untried(Obstacle.NOTHING_TO_CHANGE)
    before = None if replay else probe.before
    before = before or specimen.run(probe.inputs, prepare=replay and replay.record)
    after = before and specimen.run(inputs, prepare=replay and replay.play)
    if before is None or after is None:
        raise Untried(Obstacle.NO_TRIAL)
    obstacle: Obstacle | None = Obstacle.NO_RESULT
    for path, a, b, kept in _to_compare(specimen, probe, before, after):
        usual = comparable(specimen.base[1].returned.get(path, a))
        nan = probe.changes.dim() > 1 and bool(a[kept].isnan().any() & ~usual.isnan().any())
        amount = 0.0 if nan else specimen.closeness.gap(a[kept], b[kept])
        if amount is not None:
            moved = _moved_most(a, b, kept, specimen.dims(probe.group, before, path))
            changed = probe.changes.reshape(-1, probe.changes.shape[-1]).any(0).nonzero()
            where = tuple(changed.flatten().tolist())
            leak = Leak(names, where, moved, path, amount, probe.left, nan)
            return replace(leak, cut_off=probe.cut_off > 0), inputs
        if obstacle:
            obstacle = None if bool(a[kept].isfinite().any()) else Obstacle.NO_TRIAL
    if obstacle:
        raise Untried(obstacle)
    return None


def _to_compare(
    specimen: Specimen, probe: _Probe, before: Result, after: Result
) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Yield each result's path, its values in both runs, and which of them have to stay."""
    for path in before.returned:
        a, b = (comparable(run.returned.get(path, torch.empty(0))) for run in (before, after))
        if (kept := probe.kept(before, path)) is None:
            continue
        for dim in specimen.dims(probe.group, before, path) if probe.cut_off else ():
            a, kept = (
                tensor.narrow(dim, 0, tensor.shape[dim] - probe.cut_off) for tensor in (a, kept)
            )
        if a.shape == b.shape and kept.any():
            yield path, a, b, kept


def _moved_most(a: Tensor, b: Tensor, kept: Tensor, dims: Sequence[int]) -> int | None:
    """Return where, along the first of `dims`, the `kept` elements differ most."""
    gaps = torch.where(kept, (a.double() - b.double()).abs().nan_to_num(1e300), 0.0)
    return int(torch.unravel_index(gaps.argmax(), gaps.shape)[dims[0]]) if dims else None


def _narrowed(specimen: Specimen, probe: _Probe, leak: Leak, replay: _Replay | None) -> Leak:
    """Return a witness in which one row or position changes, if one of the nearest will do."""
    nearest = sorted(leak.changed, key=lambda index: abs(index - (leak.moved or 0)))
    for index in nearest[:_MOST_SINGLES] if nearest[1:] and not (leak.nan or leak.cut_off) else ():
        only = probe.changes & (torch.arange(probe.changes.shape[-1]) == index)
        with suppress(Untried):
            if found := _leak(specimen, replace(probe, changes=only, masks={}), replay):
                return found[0]
    return leak


def _located(
    specimen: Specimen,
    probe: _Probe,
    leak: Leak,
    inputs: list[Tensor],
    replay: _Replay | None = None,
) -> Parting | None:
    """Return where the share of a tensor that stays the same falls, for good, below the inputs'."""
    before = specimen.run(probe.inputs, Tracer(), prepare=replay and replay.record)
    after = specimen.run(inputs, Tracer(), prepare=replay and replay.play)
    if leak.nan or not (before and before.trace and after and after.trace):
        return None
    enough = NEARLY_ALL if probe.cut_off else 0.98 * float((~probe.changes).float().mean())
    pool = Pool([before.trace], 1e-12 if specimen.wide else 1e-8)
    found = locate(after.trace, pool, after.trace.results.get(leak.result, ()), enough)
    return found if found and found.new_values else None


class _Replay:
    """Has excused modules give in one run what they gave in another, so that no leak is theirs."""

    def __init__(self, specimen: Specimen, excused: Sequence[str]) -> None:
        modules = specimen.subject.holdings.modules.values()
        self._modules = [module for module, paths in modules if covers(paths[0], excused)]
        self._outputs: list[Any] = []

    def record(self) -> None:
        self._outputs.clear()
        self._hook(lambda output: self._outputs.append(_copy_of(output)))

    def play(self) -> None:
        outputs = iter(self._outputs)
        self._hook(lambda output: _copy_of(next(outputs, output)))

    def _hook(self, hear: Callable[[Any], Any]) -> None:
        def hook(module: nn.Module, arguments: Any, output: Any) -> Any:
            return hear(output)

        for module in self._modules:
            module.register_forward_hook(hook)


def _copy_of(output: Any) -> Any:
    """Later code may write to a module's result."""
    return walk.map_leaves(output, lambda item: item.clone() if torch.is_tensor(item) else item)
