"""Gives both sides the same weights, and pairs their gradients and updates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Generator, Tensor, nn

from ...capture.pytorch import private
from ...errors import CaptureError, GraphsnapError, suggest
from ...verify.live.closeness import comparable
from ...verify.live.random_values import copies_by_id, fill_weights, is_plain
from ...verify.live.subject import Result, Setup, Subject, is_weight
from ...verify.live.widening import Widening

__tracebackhide__ = True
Converter: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]
#: A name, and each side's tensor if it has one.
Pair: TypeAlias = tuple[str, Tensor | None, Tensor | None]


class Setups(NamedTuple):
    reference: Setup
    other: Setup


class ByName:
    """Tensors that are shared, or have one name and shape, are the same weights."""

    def __init__(self, reference: Subject, other: Subject, lossy: bool) -> None:
        self.reference, self.other, self._lossy = reference, other, lossy
        self._values: dict[bool, dict[int, Tensor]] = {}
        ours, theirs = (
            {private.storage_id(t) for t in side.tensors.values()} for side in (reference, other)
        )
        shared = (ours & theirs) - {None}
        self._sources = _counterparts(reference, other, shared, reference.weights, other.weights)
        buffers = {name: t for name, t in other.tensors.items() if name not in self._sources}
        self._buffers = _counterparts(reference, other, shared, reference.tensors, buffers)
        self._drawn = [
            weight
            for name, weight in reference.weights.items()
            if name in self._sources.values() or private.storage_id(weight) in shared
        ]
        #: The weights that are read, and that keep their own values.
        self.unpaired = [
            name
            for side, paired in ((other, self._sources), (reference, set(self._sources.values())))
            for name, weight in side.weights.items()
            if name not in paired and id(weight) in side.read
            if private.storage_id(weight) not in shared
        ]

    def setups(self, base: Setup, generator: Generator | None, gain: float) -> Setups:
        """Return a setup for each side. Without a generator, the reference keeps its weights."""
        ours, theirs, wide = self.reference.tensors, self.other.tensors, bool(base.widened)
        if wide not in self._values:
            self._values.clear()
            self._values[wide] = copies_by_id([*ours.values(), *theirs.values()], wide)
        values = self._values[wide]
        fill_weights(values, self._drawn, generator, gain)
        for name, source in self._sources.items():
            weight, own = theirs[name], ours[source]
            if weight is not own:
                keeps = self._lossy and generator is None and _is_copy(weight, own)
                values[id(weight)].copy_(weight.detach() if keeps else values[id(own)])
        return Setups(replace(base, values=values), replace(base, values=values))

    def gradients(self, setups: Setups, ours: Result, theirs: Result) -> Iterator[Pair]:
        """Pair the gradients. Two weights that stand for a tied one must each have all of it."""
        held = self.other.tensors
        read = {
            name: source
            for name, source in self._sources.items()
            if id(held[name]) in self.other.read
        }
        for name, source in self._sources.items():
            if name in read or source not in read.values():
                yield name, ours.gradients.get(source), theirs.gradients.get(name)
        yield self._without_namesakes(ours.gradients, theirs.gradients)

    def updates(self, setups: Setups, ours: Result, theirs: Result) -> Iterator[Pair]:
        """Pair the updates of weights, and those of the buffers that the reference writes."""
        steps, others = _moves(ours), _moves(theirs)
        for name, source in self._sources.items():
            yield name, steps.get(source), others.get(name)
        for name, source in self._buffers.items():
            if source in ours.buffers:
                yield name, steps[source], others.get(name)
        yield self._without_namesakes(ours.updates, theirs.updates)

    def _without_namesakes(self, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> Pair:
        """Return, for each side, the sorted elements of the tensors that have no counterpart."""
        found = []
        for tensors, paired in ((ours, set(self._sources.values())), (theirs, set(self._sources))):
            rest = [comparable(t).flatten() for name, t in tensors.items() if name not in paired]
            found.append(torch.cat(rest).sort().values if rest else None)
        return "", found[0], found[1]


class ByConverter:
    """The other side loads what the user's function makes of the reference's `state_dict`."""

    unpaired = ()

    def __init__(self, reference: Subject, other: Subject, convert: Converter) -> None:
        self.reference, self.other, self._convert = reference, other, convert
        self._values: dict[bool, list[dict[int, Tensor]]] = {}
        self._models = _model_of(reference), _model_of(other)
        #: For each side: the name of the held tensor behind each key of its `state_dict`.
        self.reference_keys, self.other_keys = map(_names, (reference, other), self._models)

    def setups(self, base: Setup, generator: Generator | None, gain: float) -> Setups:
        wide, reference = bool(base.widened), self.reference
        if wide not in self._values:
            self._values.clear()
            sides = (reference, self.other)
            self._values[wide] = [copies_by_id(side.tensors.values(), wide) for side in sides]
        ours, theirs = self._values[wide]
        weights, saved = reference.weights, set(self.reference_keys.values())
        drawn = [w for name, w in weights.items() if name in saved or id(w) in theirs]
        fill_weights(ours, drawn, generator, gain)
        for key in ours.keys() & theirs.keys():
            theirs[key].copy_(ours[key])
        setup = replace(base, values=ours)
        return Setups(setup, self.loading(replace(base, values=theirs), self.converted(setup)))

    def loading(self, setup: Setup, state: Mapping[str, Any]) -> Setup:
        """Return the other side's setup with this state to load."""
        return replace(setup, prepare=lambda: self._load(state))

    def converted(
        self, setup: Setup, changed: Mapping[str, Tensor] | None = None
    ) -> dict[str, Any]:
        """Convert the reference's state, with some of its weights `changed`."""
        changed, names = changed or {}, self.reference_keys
        with self.reference.set_up(replace(setup, training=None, grad=True)) as guard:
            state = self._models[0].state_dict()
            state.update({key: changed[name] for key, name in names.items() if name in changed})
            try:
                with Widening(setup.widened, guard) as mode:
                    found = self._convert(state)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise CaptureError(f"the converter raised {cause}") from error
            if not isinstance(found, Mapping):
                kind = type(found).__name__
                raise CaptureError(f"the converter must return a `state_dict`, not a {kind}.")
            # What it wrote to is about to be put back.
            return {
                key: value.clone()
                if isinstance(value, Tensor) and private.storage_id(value) in mode.written
                else value
                for key, value in found.items()
            }

    def _load(self, state: Mapping[str, Any]) -> None:
        model, names, held = self._models[1], self.other_keys, self.other.tensors
        loaded = model.state_dict()  # It has the versions that some modules ask for.
        keys = list(loaded)
        loaded.clear()
        loaded.update(state)
        try:
            missing, unexpected = model.load_state_dict(loaded, strict=False)
        except (RuntimeError, KeyError) as error:
            cause = " ".join(str(error).split("\n\t")[:3])
            raise CaptureError(f"the converter's result cannot be loaded. {cause}") from None
        given = {names.get(key) for key in state}
        missing = [
            key
            for key in missing
            if key not in names or (names[key] not in given and is_weight(key, held[names[key]]))
        ]
        if unexpected:
            hint = suggest(unexpected[0], missing or keys, most=4)
            raise CaptureError(
                f"the converter gives {unexpected[0]!r}, which {self.other.label} lacks. {hint}"
            )
        if missing:
            more = f" and {len(missing) - 4:,} more" if missing[4:] else ""
            raise CaptureError(
                f"the converter leaves out {', '.join(missing[:4])}{more}. It has to return each "
                f"weight in the `state_dict` of {self.other.label}."
            )

    def gradients(self, setups: Setups, ours: Result, theirs: Result) -> Iterator[Pair]:
        """Take the other's gradients back through the converter, by the chain rule.

        A converter that autograd cannot follow is taken to only move values.
        """
        values, weights = setups.reference.values, self.reference.weights
        leaves = {
            name: values[id(weight)].detach().requires_grad_()
            for name, weight in weights.items()
            if weight.requires_grad and id(weight) in values
        }
        if not (theirs.gradients and leaves):
            yield from ((name, gradient, None) for name, gradient in ours.gradients.items())
            return
        with suppress(GraphsnapError, RuntimeError), torch.enable_grad():
            state = self.converted(
                setups.reference, {name: leaf.clone() for name, leaf in leaves.items()}
            )
            keys = {name: key for key, name in self.other_keys.items() if key in state}
            # Of two weights that are given one tied tensor one counts, as they would train apart.
            ends = {state[keys[n]]: g for n, g in theirs.gradients.items() if n in keys}
            if ends := {end: g.to(end.dtype) for end, g in ends.items() if end.requires_grad}:
                back = torch.autograd.grad(
                    [*ends], [*leaves.values()], [*ends.values()], allow_unused=True
                )
                yield from ((name, ours.gradients.get(name), g) for name, g in zip(leaves, back))
                return
        moved = {n: ours.gradients.get(n, torch.zeros_like(leaf)) for n, leaf in leaves.items()}
        state = self.converted(setups.reference, moved)
        for key, name in self.other_keys.items():
            if key in state and self.other.tensors[name].requires_grad:
                yield name, state[key], theirs.gradients.get(name)

    def updates(self, setups: Setups, ours: Result, theirs: Result) -> Iterator[Pair]:
        """Pair the updates of weights, and those of the buffers that the reference writes."""
        changed = {name: both[1] for name, both in (ours.updated | ours.buffers).items()}
        updates, held = _moves(theirs), self.other.tensors
        if changed or updates:
            before, after = (self.converted(setups.reference, new) for new in ({}, changed))
            for key, name in self.other_keys.items():
                if key in after and (
                    is_weight(name, held[name])
                    or (ours.buffers and _has_moved(before[key], after[key]))
                ):
                    yield name, after[key] - before[key], updates.get(name)


def _moves(result: Result) -> dict[str, Tensor]:
    """Return how far a run moved each weight and buffer."""
    return {name: new - old for name, (old, new) in (result.updated | result.buffers).items()}


def _has_moved(before: Tensor, after: Tensor) -> bool:
    return before.is_floating_point() and not torch.equal(before, after)


def _model_of(side: Subject) -> nn.Module:
    """Return the module whose `state_dict` is the side's: its own, or one around several."""
    roots = side.holdings.roots
    if not roots:
        raise CaptureError(f"`weights=` needs a module on each side, and {side.label} has none.")
    if "" in roots or len(roots) == 1:
        return roots.get("") or next(iter(roots.values()))
    model = nn.Module()
    private.registered(model)[2].update(roots)
    return model


def _names(side: Subject, model: nn.Module) -> dict[str, str]:
    first = {id(tensor): name for name, tensor in side.tensors.items()}
    with side.set_up(Setup(())):
        state = model.state_dict(keep_vars=True)
    return {key: first[id(value)] for key, value in state.items() if id(value) in first}


def _counterparts(
    reference: Subject,
    other: Subject,
    shared: set[int | None],
    ours: Mapping[str, Tensor],
    theirs: Mapping[str, Tensor],
) -> dict[str, str]:
    """Return the name in `ours` for each of `theirs` that has a counterpart there."""
    names = {id(tensor): name for name, tensor in ours.items()}
    by_path = {path: t for t, paths in reference.holdings.held.values() for path in paths}
    found = {}
    for name, weight in theirs.items():
        namesakes = (by_path.get(path) for path in other.holdings.held[id(weight)][1])
        fitting = (t for t in namesakes if id(t) in names and _fits(t, weight, shared))
        if id(source := weight if id(weight) in names else next(fitting, None)) in names:
            found[name] = names[id(source)]
    return found


def _fits(ours: Any, theirs: Tensor, shared: set[int | None]) -> bool:
    apart = shared.isdisjoint(map(private.storage_id, (ours, theirs)))
    return apart and is_plain(ours) and is_plain(theirs) and ours.shape == theirs.shape


def _is_copy(weight: Tensor, source: Tensor) -> bool:
    """Return whether a weight was made from another, as by quantizing it, and not drawn anew."""
    a, b = (tensor.detach().flatten().float() for tensor in (weight, source.to(weight.device)))
    return float(torch.cosine_similarity(a, b, 0)) > 0.7
