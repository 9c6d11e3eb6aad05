"""The canonical form of a training step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..graph.step import Action, Event, Row, Step, names

_ORDER = {action: rank for rank, action in enumerate(Action)}
_ON_GRADIENTS = {
    Action.BACKWARD, Action.UNSCALE, Action.CLIP_NORM, Action.CLIP_VALUE, Action.USE_GRADIENTS,
    Action.STEP, Action.ZERO,
}  # fmt: skip
#: Two events of one of these sets keep their order, if they share a parameter.
_RELATED = (
    _ON_GRADIENTS,
    {Action.STEP, Action.USE_WEIGHTS},
    {Action.BACKWARD, Action.USE_WEIGHTS},
    {Action.STEP, Action.SCHEDULE, Action.SET},
    {Action.BACKWARD, Action.UNSCALE, Action.STEP, Action.UPDATE_SCALE},
)
#: These treat each parameter on its own.
_ONE_BY_ONE = (Action.UNSCALE, Action.CLIP_VALUE, Action.STEP, Action.SCHEDULE, Action.SET)
#: Doing one of these twice in a row is the same as doing it once.
_IDEMPOTENT = (Action.ZERO, Action.USE_GRADIENTS, Action.USE_WEIGHTS)


def canonical_step(step: Step) -> Step:
    """Return a step with its events in one order, and equal events and rows merged.

    `step` is as recorded: each backward pass names the parameters that it reached.
    """
    events = _in_order(_with_late_zeroing(step.events))
    unnamed = (replace(e, parameters=()) if e.action is Action.BACKWARD else e for e in events)
    return Step(
        _merged(unnamed), _united(step.groups), _united(step.rules), _united(step.schedules)
    )


def _with_late_zeroing(events: Sequence[Event]) -> list[Event]:
    """Move each zeroing to just before the gradient's next use.

    A step repeats, so zeroing at its start is the same as zeroing at its end.
    """
    found: list[Event] = []
    touched: set[str] = set()
    waiting: dict[str, Event] = {}
    last: dict[str, Event] = {}
    for event in events:
        if event.action is Action.ZERO:
            for name in event.parameters:
                (waiting if name in touched else last)[name] = event
            continue
        if event.action in _ON_GRADIENTS:
            touched.update(event.parameters)
            found += _zero_events({n: waiting.pop(n) for n in event.parameters if n in waiting})
        found.append(event)
    return found + _zero_events({n: e for n, e in (last | waiting).items() if n in touched})


def _zero_events(events: dict[str, Event]) -> list[Event]:
    return list(_united(replace(event, parameters=(name,)) for name, event in events.items()))


def _depends(a: Event, b: Event) -> bool:
    """Whether two events keep their order. One that names no parameters concerns them all."""
    related = any(a.action in actions and b.action in actions for actions in _RELATED)
    everything = not (a.parameters and b.parameters) or a.action is b.action is Action.BACKWARD
    return related and (everything or not set(a.parameters).isdisjoint(b.parameters))


def _in_order(events: Sequence[Event]) -> list[Event]:
    """Put each event after the last one that it depends on, and sort independent ones by rank."""
    found: list[Event] = []
    for event in events:
        at = len(found)
        while at and not _depends(found[at - 1], event):
            at -= 1
        while at < len(found) and _rank(found[at]) <= _rank(event):
            at += 1
        found.insert(at, event)
    return found


def _rank(event: Event) -> tuple[int, tuple[str, ...]]:
    return _ORDER[event.action], event.parameters


def _merged(events: Iterable[Event]) -> tuple[Event, ...]:
    """Merge equal neighbouring events, by joining their parameters or by counting repeats."""
    found: list[Event] = []
    for event in events:
        last = found[-1] if found else None
        if not last or (last.action, last.settings) != (event.action, event.settings):
            found.append(event)
        elif event.action in _IDEMPOTENT or _in_parts(last, event):
            found[-1] = replace(last, parameters=names(last.parameters + event.parameters))
        elif last.parameters == event.parameters:
            found[-1] = replace(last, times=last.times + event.times)
        else:
            found.append(event)
    return tuple(found)


def _in_parts(a: Event, b: Event) -> bool:
    """Whether two events are one, made on some of the parameters and then on the others."""
    apart = set(a.parameters).isdisjoint(b.parameters)
    return a.action in _ONE_BY_ONE and a.times == b.times and apart


def _united(rows: Iterable[Row]) -> tuple[Row, ...]:
    """Merge the rows that differ only in their parameters, and sort the result."""
    alike: list[tuple[Row, list[str]]] = []
    for row in rows:
        bare = replace(row, parameters=())
        members = next((members for other, members in alike if other == bare), None)
        if members is None:
            alike.append((bare, members := []))
        members += row.parameters
    united = (replace(row, parameters=names(members)) for row, members in alike if members)
    return tuple(sorted(united, key=lambda row: (row.parameters, repr(row))))
