"""Compares the runs of two revisions, and finds the changed line that makes them differ."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ...graph.node import Source
from ...graph.run_trace import OUTSIDE, PARTS, WHOLE_RUN, Moment, Noted, Role, RunTrace, Traced
from ...graph.starts import Form, Start, difference, limit_for
from .run_values import Parting, RunValues, ValueComparison
from .source_edits import Edit, SourceEdits, words_in

#: For each line that ran, when it first did.
Ran = Mapping[Source, Moment]
_END = Moment(sys.maxsize)
#: Words of Python and torch, which say nothing of whether two lines are related.
_COMMON = words_in("torch nn self for in if else return def import from as not and or none np")


@dataclass(frozen=True)
class Divergence:
    """The first thing that differs between two runs."""

    #: Such as "`targets` differs from step 0 on".
    claim: str
    #: The edits that may cause it, the likeliest first. Only one if the values show which.
    suspects: Sequence[Edit]
    step: int = WHOLE_RUN
    #: The line of the new revision at which it first shows, and what it goes on to change.
    seen_at: Source | None = None
    reaches: str = ""
    in_model: bool = False
    #: For settings: the old and the new.
    settings: tuple[dict[str, Any], dict[str, Any]] | None = None


@dataclass(frozen=True)
class RunComparison:
    divergence: Divergence | None
    #: The step from which rounding has moved the runs too far apart to compare values, if any.
    horizon: int | None = None
    #: Why no pass can be given although nothing was seen to differ.
    obstacle: str = ""


class RunRelation:
    def __init__(self, edits: SourceEdits, old_ran: Ran, new_ran: Ran) -> None:
        self.edits, self._ran = edits, (old_ran, new_ran)

    def first_run(self, edit: Edit) -> Moment | None:
        """Return when an edit first ran in either revision, or None if it never did."""
        if not edit.is_code:
            return Moment()
        sides = zip(self._ran, (edit.old_lines, edit.new_lines))
        moments = (ran.get((edit.file, line)) for ran, lines in sides for line in lines)
        return min(filter(None, moments), default=None)

    def after(self, step: int) -> list[Edit]:
        """Return the edits that first ran after a step."""
        return [edit for edit in self.edits.all if (self.first_run(edit) or Moment()).step > step]

    def compare(self, old: RunTrace, new: RunTrace, again: Callable[[], RunTrace]) -> RunComparison:
        """Find the first of: initial weights, settings, values, number of steps, printed values.

        `again` repeats the new run, and is called only to confirm the last.
        """
        values = ValueComparison(old, new, self.edits)
        parting = values.first_parting()
        # A setting explains the values that follow it, so it comes first.
        of_settings = next(self._settings(old, new), None)
        if parting and of_settings and self._precedes(parting, of_settings):
            of_settings = None
        found = self._starts(old, new) or of_settings
        found = found or (self._of_values(parting, values) if parting else self._length(old, new))
        found = found or next(self._shown(old, new, again, values), None)
        return RunComparison(found, values.horizon, "" if found else self._obstacle(values))

    def _precedes(self, parting: Parting, of_settings: Divergence) -> bool:
        """Return whether values part before a setting could act, or on a changed line."""
        trails = (parting.old, False), (parting.new, True)
        edited = any(self.edits.on(v.stack, new) for trail, new in trails for v in trail.origins)
        return edited or parting.step < of_settings.step

    # Values.

    def _of_values(self, parting: Parting, values: ValueComparison) -> Divergence:
        """Describe a parting.

        `origin` is where it starts, `first` the first value on its way that has a name, and `end`
        the compared value that it reaches.
        """
        trails = (parting.new, values.new), (parting.old, values.old)
        # Later origins may only be those of a harmless rewrite that the difference runs through.
        origins = [(each, side) for trail, side in trails for each in trail.origins[:1]]
        origin, side = min(origins, key=lambda pair: (pair[0].step, not pair[1].is_new))
        suspects = self._suspects([each for each in origins if each[0].step == origin.step])
        seen_at = self.edits.renumbered(origin.stack[0], side.is_new) if origin.stack else None
        if parting.is_a_number:
            claim = f"`{origin.op.strip('_')}` has other numbers, which this run hardly shows"
            return Divergence(claim, suspects, parting.step, seen_at)
        if parting.is_a_tie:
            claim = f"`{origin.op}` is in one revision only, and this run gives it equal operands"
            return Divergence(claim, suspects, parting.step, seen_at)
        end = (parting.new.values or parting.old.values)[-1]
        first = _first_named(parting, suspects, self.edits) or end
        step = origin.step
        claim = f"{_described(first)} differs from step {step} on"
        if not parting.new.values:
            claim = f"{_described(first)} is no longer computed, from step {step} on"
        amount = f" by {parting.gap:.1e} of its size" if math.isfinite(parting.gap) else ""
        reaches = f"{_described(end)} differs{amount}" if end is not first else ""
        return Divergence(claim, suspects, step, seen_at, reaches, origin.in_model)

    def _suspects(self, origins: Sequence[tuple[Traced, RunValues]]) -> list[Edit]:
        """Return the edits that may have caused these origins, the likeliest first.

        That is the one on an origin's own line; else those on the stack of an origin or of its
        operands; else all that had run.
        """
        for origin, side in sorted(origins, key=lambda pair: pair[0].index):
            if made := self.edits.on(origin.stack[:1], side.is_new):
                return made
        near = [(v, side) for origin, side in origins for v in (origin, *side.operands(origin))]
        lines = (self.edits.text(at, side.is_new) for v, side in origins for at in v.stack[:1])
        text = " ".join([*lines, *(value.name for value, _ in near)])
        edits = [edit for value, side in near for edit in self.edits.on(value.stack, side.is_new)]
        latest = max(Moment(origin.step, origin.index) for origin, _ in origins)
        return self._related(text, latest, edits)

    def _related(self, text: str, until: Moment, among: Sequence[Edit] = ()) -> list[Edit]:
        """Return the edits that had run by then, first those that share most words with a text."""
        words = words_in(text) - _COMMON
        ran = {edit: at for edit in among or self.edits.all if (at := self.first_run(edit))}
        early = [edit for edit, at in ran.items() if at <= until] or list(ran)
        latest_first = sorted(early, key=ran.__getitem__, reverse=True)
        return sorted(latest_first, key=lambda edit: -len(edit.words & words))

    def _obstacle(self, values: ValueComparison) -> str:
        """Return why equal runs prove nothing, if so.

        No first gradient is finite, or an edit that replaces operations first ran past the horizon.
        """
        gradients = values.new.having(0, Role.GRADIENT)
        if gradients and all(each.fingerprint.not_finite for each in gradients):
            return "its first gradients all hold NaN or infinity, which would hide any change"
        if values.horizon is None:
            return ""
        late = self.after(values.horizon)
        was, now = (self._operations(side, late) for side in (values.old, values.new))
        if was - now and now - was:
            return (
                f"{late[0]} has other operations, and first runs after step {values.horizon}, when "
                "rounding had moved the runs too far apart. Compare a shorter run"
            )
        return ""

    def _operations(self, side: RunValues, edits: list[Edit]) -> set[tuple[str, tuple[float, ...]]]:
        values = side.run.values.values()
        edited = (v for v in values if set(self.edits.on(v.stack[:1], side.is_new)) & set(edits))
        return {(value.op, value.numbers) for value in edited}

    def _shown(
        self, old: RunTrace, new: RunTrace, again: Callable[[], RunTrace], values: ValueComparison
    ) -> Iterator[Divergence]:
        """Yield where an unchanged line prints or saves another value, and not by chance."""
        was = {
            (each.step, self.edits.renumbered(each.source, False), each.name): each.fingerprint
            for each in old.shown
            if not self.edits.on([each.source], False)
        }
        for now in (each for each in new.shown if not self.edits.on([each.source], True)):
            before = was.get(now[:3])
            if before and values.are_apart(before, now.fingerprint) and now in again().shown:
                text = f"{now.name} {self.edits.text(now.source, True)}"
                suspects = self._related(text, Moment(now.step + 1))
                # A key may be data.
                claim = f"`{now.name.partition('[')[0]}` differs from step {now.step} on"
                yield Divergence(claim, suspects, now.step, now.source)

    # Settings.

    def _settings(self, old: RunTrace, new: RunTrace) -> Iterator[Divergence]:
        was = {(each.step, each.name): each for each in old.noted}
        for now in sorted(new.noted, key=lambda each: (each.step == WHOLE_RUN, each.step)):
            before = was.get((now.step, now.name))
            if before and (keys := _unequal_keys(before.settings, now.settings)):
                yield self._of_settings(before, now, keys)
        # A schedule may be replaced by rates that are set by hand, but only other rates show that.
        rates = {(each.name, str(each.settings.get("lr"))) for each in new.noted}
        if len(rates) == len(dict(rates)):
            sides = ([e for e in run.noted if "schedule" in e.settings] for run in (old, new))
            for earlier, later in zip_longest(*sides, fillvalue=Noted(WHOLE_RUN, "", {})):
                if earlier.name != later.name:
                    yield self._of_settings(earlier, later, ["schedule"])

    def _of_settings(self, old: Noted, new: Noted, keys: list[str]) -> Divergence:
        keys = [key for key in keys if not key.startswith("sum of")] or keys
        was, now = ({key: each.settings.get(key) for key in keys} for each in (old, new))
        direct = self.edits.on(new.stack[:3], True) + self.edits.on(old.stack[:3], False)
        lines = [self.edits.text(line, True) for line in new.stack[:1]]
        until = _END if new.step == WHOLE_RUN else Moment(new.step + 1)
        suspects = direct[:1] or self._related(" ".join([*keys, *lines]), until)
        if new.step == WHOLE_RUN:
            claim = f"the {keys[0]} is not the same"
        else:
            claim = f"`{keys[0]}` differs for `{new.name}` from step {new.step} on"
        return Divergence(claim, suspects, new.step, settings=(was, now))

    def _length(self, old: RunTrace, new: RunTrace) -> Divergence | None:
        whole = all(run.ended and not run.cut_short for run in (old, new))
        if not whole or old.steps == new.steps:
            return None
        claim = f"the number of steps differs: {old.steps} -> {new.steps}"
        suspects = self._related("range steps step epochs epoch iters break", _END)
        return Divergence(claim, suspects)

    def _starts(self, old: RunTrace, new: RunTrace) -> Divergence | None:
        limit = limit_for(len(new.starts))
        for name in (name for name in new.starts if name in old.starts):
            was, now = old.starts[name], new.starts[name]
            drawn_otherwise = was["law"] and now["law"] and not _close(was["law"], now["law"], 1e-3)
            if drawn_otherwise or difference(_start(was), _start(now), limit):
                claim = f"`{name}` starts from another distribution"
                suspects = self._related(f"{name} init normal uniform std zeros", Moment(1))
                return Divergence(claim, suspects, settings=(_moments(was), _moments(now)))
        return None


def _first_named(parting: Parting, suspects: Sequence[Edit], edits: SourceEdits) -> Traced | None:
    """Return the first differing value that has a name: in the run where the edit made it."""
    made_in_old = any(set(edits.on(v.stack, False)) & set(suspects) for v in parting.old.origins)
    made_in_new = any(set(edits.on(v.stack, True)) & set(suspects) for v in parting.new.origins)
    trails = (parting.old, parting.new) if made_in_old and not made_in_new else (parting.new,)
    return next((value for trail in trails for value in trail.values if value.name), None)


def _described(value: Traced) -> str:
    if value.role in (Role.GRADIENT, Role.WEIGHT):
        owner = f"`{value.name}`" if value.name else "a parameter"
        return f"the gradient of {owner}" if value.role is Role.GRADIENT else owner
    if value.name:
        return f"`{value.name}`"
    if value.op in (OUTSIDE, PARTS) and value.role is not Role.OUTPUT:
        return "a tensor"
    return "the model's output" if value.role is Role.OUTPUT else f"the result of `{value.op}`"


def _unequal_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**old, **new} if not _close(old.get(key), new.get(key), 1e-6)]


def _close(a: Any, b: Any, tolerance: float) -> bool:
    """Compare plain data. Numbers may be that share apart, as after another formula for a rate."""
    if isinstance(a, dict) and isinstance(b, dict):
        return not _unequal_keys(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_close(x, y, tolerance) for x, y in zip(a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-18)
    return bool(a == b)


def _start(noted: Mapping[str, Any]) -> Start:
    fields: Any = {k: tuple(v) if type(v) is list else v for k, v in noted["start"].items()}
    return Start(**fields | {"form": Form(fields["form"])})


def _moments(noted: Mapping[str, Any]) -> dict[str, Any]:
    start = _start(noted)
    return {"mean": start.mean[0], "std": start.std[0], "kurtosis": start.kurtosis[0]}
