"""Compares two training steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any

from ...graph.model import Entry
from ...graph.paths import parent_of
from ...graph.snapshot import Recording
from ...graph.step import (
    GRADIENT_SIZES,
    Action,
    Event,
    Group,
    Rule,
    Schedule,
    Step,
    names,
)
from .. import step_differences as d
from ..group_by import group_by
from ..match.tensor_map import TensorMap
from ..policy import Policy
from .nested_settings import Unequal, unequal_settings

_COMPUTE, _INERT = frozenset({"compute"}), frozenset({"inert"})
_SETS_GRADS = (Action.BACKWARD, Action.UNSCALE, Action.CLIP_NORM, Action.CLIP_VALUE, Action.ZERO)
#: By the precision of a rule: how far its moves may differ, as a share of their size.
_TOLERANCES = {"float64": 1e-5, "float32": 1e-3}
_HALF_TOLERANCE = 5e-2


def differences(
    old: Recording, new: Recording, tensors: TensorMap, policy: Policy
) -> Iterator[d.StepDifference]:
    """Compare the parameters that both sides train. The others differ in the table of state."""
    if not (old.step or new.step):
        return
    trained = _trained(new, policy)
    moved = {
        was: new.state[now].tied or now
        for was, now in tensors.to_new.items()
        if now in trained and not old.state[was].frozen
    }
    both = set(moved.values())
    a = _renamed(old.step or Step(), moved)
    b = _renamed(new.step or Step(), {name: name for name in both})
    reached = {name for name in both if not new.state[name].unreached}
    # Events apply to these differently only because their gradient or optimizer came or went.
    unsettled = {now for was, now in moved.items() if old.state[was].unreached == (now in reached)}
    unsettled |= _members(a) ^ _members(b)
    yield from _events(a.events, b.events, unsettled, reached == both)
    if old.step and new.step and old.step.groups and new.step.groups:
        yield from _groups(a, b, reached)
        yield from _never_updated(new, trained - tensors.to_old.keys() - _members(new.step))


def _trained(recording: Recording, policy: Policy) -> set[str]:
    rows = recording.state.items()
    return {path for path, entry in rows if not (entry.frozen or policy.ignores(parent_of(path)))}


def _never_updated(new: Recording, paths: Set[str]) -> Iterator[d.OptimizersChanged]:
    """`paths` are the added parameters that no optimizer has."""
    if missed := names(path for path in paths if _gets_a_gradient(new.state[path])):
        yield d.OptimizersChanged(
            kinds=_COMPUTE, parameters=missed, before=(), after=(), get_gradients=True
        )


def _gets_a_gradient(entry: Entry) -> bool:
    return entry.kind == "param" and not (entry.tied or entry.unreached)


def _renamed(step: Step, moved: Mapping[str, str]) -> Step:
    """Return a step with only the `moved` parameters. An event stays even if it has none left."""
    events = (
        replace(event, parameters=names(moved[n] for n in event.parameters if n in moved))
        for event in step.events
    )
    return replace(step.renamed(moved.get), events=tuple(events))


def _members(step: Step) -> set[str]:
    return {name for group in step.groups for name in group.parameters}


# Events.


def _kinds(event: Event) -> frozenset[str]:
    return _COMPUTE | {"gradient"} if event.action in _SETS_GRADS else _COMPUTE


def _events(
    old: Sequence[Event], new: Sequence[Event], unsettled: Set[str], all_reached: bool
) -> Iterator[d.StepDifference]:
    """Pair the events of each action in order, and yield what differs.

    An event may gain or lose the `unsettled` parameters. `all_reached`: each gets a gradient.
    """
    pairs: list[tuple[int, int]] = []
    for action in Action:
        was, now = ([at for at, e in enumerate(side) if e.action is action] for side in (old, new))
        if action is Action.ZERO:  # The usual one is the last.
            was, now = was[::-1], now[::-1]
        for i, j in zip(was, now):
            pairs.append((j, i))
            yield from _event(old[i], new[j], unsettled, all_reached)
        added, others = len(now) > len(was), bool(was and now)
        for event in [*(old[i] for i in was[len(now) :]), *(new[j] for j in now[len(was) :])]:
            yield d.EventCameOrWent(kinds=_kinds(event), event=event, added=added, others=others)
    for (j, i), (later_j, later_i) in pairwise(sorted(pairs)):
        if i > later_i:
            yield d.EventsSwapped(kinds=_kinds(new[j]), event=new[j], other=new[later_j])


def _event(
    a: Event, b: Event, unsettled: Set[str], all_reached: bool
) -> Iterator[d.StepDifference]:
    kinds = _kinds(b)
    if a.times != b.times:
        yield d.EventRepeated(kinds=kinds, event=b, before=a.times)
    # Zeros and None differ only for a parameter that then gets no gradient.
    idle = b.action is Action.ZERO and all_reached
    for found in unequal_settings(a.settings, b.settings):
        yield replace(_setting(found), kinds=_INERT if idle else kinds, event=b)
    for added, more, fewer in ((True, b, a), (False, a, b)):
        if changed := names(set(more.parameters) - set(fewer.parameters) - unsettled):
            yield d.ReachChanged(kinds=kinds, parameters=changed, event=b, added=added)


def _setting(found: Unequal) -> d.SettingChanged:
    return d.SettingChanged(kinds=_COMPUTE, key=found.path, before=found.before, after=found.after)


# Optimizers.


def _groups(old: Step, new: Step, reached: Set[str]) -> Iterator[d.StepDifference]:
    """Compare once for all the parameters that are in the same rows on both sides."""
    places: dict[str, list[tuple[int, int]]] = defaultdict(list)
    tables: list[Any] = [
        t for side in (old, new) for t in (side.groups, side.rules, side.schedules)
    ]
    for table, rows in enumerate(tables):
        for at, row in enumerate(rows):
            for name in row.parameters:
                places[name].append((table, at))
    alike = group_by(places, lambda name: (name in reached, tuple(places[name])))
    # If a scheduler's step came or went, that is told as an event.
    scheduled = all(any(e.action is Action.SCHEDULE for e in side.events) for side in (old, new))
    found: dict[object, tuple[d.StepDifference, list[str]]] = {}
    for (gets_gradients, cells), members in alike.items():
        own = [
            tuple(replace(rows[at], parameters=()) for its, at in cells if its == table)
            for table, rows in enumerate(tables)
        ]
        for one in _optimizers(Step((), *own[:3]), Step((), *own[3:]), gets_gradients, scheduled):
            # One edit of an optimizer changes its rule for parameters of every shape.
            edit = (one.optimizer, one.kinds) if isinstance(one, d.RuleChanged) else repr(one)
            found.setdefault(edit, (one, []))[1].extend(members)
    for one, members in found.values():
        yield replace(one, parameters=() if set(members) == places.keys() else names(members))


def _optimizers(
    old: Step, new: Step, get_gradients: bool, scheduled: bool
) -> Iterator[d.StepDifference]:
    """Compare the groups, rules and schedules of one parameter."""
    before, after = (tuple(group.optimizer for group in side.groups) for side in (old, new))
    settings = [one for a, b in zip(old.groups, new.groups) for one in _group_settings(a, b)]
    name = "".join(after[:1])
    rules = [one for a, b in zip_longest(old.rules, new.rules) if (one := _rule(a, b, name))]
    if before != after:
        renamed = len(before) == len(after) and bool(new.rules) and not (rules or settings)
        kinds = _INERT if renamed else _COMPUTE
        yield d.OptimizersChanged(
            kinds=kinds, before=before, after=after, get_gradients=get_gradients
        )
        if not renamed:
            return
    yield from settings
    if all(one.key == "lr" for one in settings):  # Any other setting explains another rule.
        yield from rules
    if scheduled and len(old.schedules) != len(new.schedules):
        yield d.ScheduleCameOrWent(kinds=_COMPUTE, added=len(new.schedules) > len(old.schedules))
    yield from _schedules(old, new)


def _schedules(old: Step, new: Step) -> Iterator[d.StepDifference]:
    for was, now in zip(old.schedules, new.schedules):
        if not (was.rates or now.rates):
            yield from map(_setting, unequal_settings(was.settings, now.settings))
        if not _same_rates(was, now):
            pairs = enumerate(zip(was.rates, now.rates))
            at = next((at for at, (a, b) in pairs if not _same_rate(a, b)), None)
            a, b = (s.groups[0].settings.get("lr") if s.groups else None for s in (old, new))
            yield d.ScheduleChanged(kinds=_COMPUTE, before=was, after=now, at=at, rates=(a, b))


def _group_settings(old: Group, new: Group) -> Iterator[d.SettingChanged]:
    """Skip an option that only one side has and that is off, as a new release may bring."""
    for one in unequal_settings(old.settings, new.settings):
        is_option = one.path in old.settings or one.path in new.settings
        if one.on_both_sides or one.before or one.after or not is_option:
            yield _setting(one)


def _rule(a: Rule | None, b: Rule | None, optimizer: str) -> d.RuleChanged | None:
    sizes = _moved_otherwise(a, b) if a and b else ()
    if a and b and not sizes and a.precision == b.precision:
        if a.state == b.state:
            return None
        return d.RuleChanged(kinds=frozenset({"state"}), optimizer=optimizer, before=a, after=b)
    return d.RuleChanged(kinds=_COMPUTE, optimizer=optimizer, before=a, after=b, sizes=sizes)


def _moved_otherwise(a: Rule, b: Rule) -> tuple[str, ...]:
    tolerance = _TOLERANCES.get(b.precision, _HALF_TOLERANCE)
    return tuple(
        size
        for size, was, now in zip(GRADIENT_SIZES, a.moves, b.moves)
        if not math.dist(was, now) <= tolerance * max(was[0], now[0])
    )


def _same_rates(a: Schedule, b: Schedule) -> bool:
    alike = a.turns == b.turns and len(a.rates) == len(b.rates)
    return alike and all(map(_same_rate, a.rates, b.rates))


def _same_rate(a: float | None, b: float | None) -> bool:
    return a is b if a is None or b is None else math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-12)


def settled_step(old: Step, new: Step) -> Step:
    """Return `new` with the old numbers wherever they still hold."""

    def rule(now: Rule) -> Rule:
        same = (was for was in old.rules if not _rule(was, now, ""))
        return replace(now, moves=next(same, now).moves)

    def schedule(now: Schedule) -> Schedule:
        same = (was for was in old.schedules if _same_rates(was, now))
        return replace(now, rates=next(same, now).rates)

    rules, schedules = map(rule, new.rules), map(schedule, new.schedules)
    return replace(new, rules=tuple(rules), schedules=tuple(schedules))
