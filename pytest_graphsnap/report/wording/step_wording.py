"""Words for what differs between two training steps."""

from __future__ import annotations

from collections.abc import Iterator

from ...diff import step_differences as d
from ...diff.judge import Judged
from ...graph.paths import fold
from ...graph.step import STEPS, Action, Event, Names, Setting
from .finding import Finding, Order, remarks
from .words import count, listed, shorten

_MOST_NAMES = 4
#: What is no call, as the subject of a sentence.
_OWN_CODE = {
    Action.USE_GRADIENTS: "the step's own use of gradients",
    Action.USE_WEIGHTS: "the use of updated weights",
    Action.SET: "a change to param_groups",
}
#: What an event's setting is where the file has none.
_DEFAULTS = {"set_to_none": True, "skips_overflows": False, "repeated parameters": 0}


def step_findings(judged: list[Judged]) -> Iterator[Finding]:
    for at, one in enumerate(judged):
        assert isinstance(one.difference, d.StepDifference)
        lines, event = remarks([_text(one.difference)]), getattr(one.difference, "event", None)
        order = Order.STEP + at / len(judged) / 2
        yield Finding((one,), "", lines, order, event and event.source, "the training step")


def _text(one: d.StepDifference) -> str:
    who = _names(one.parameters)
    match one:
        case d.EventCameOrWent(event=event, added=added, others=others):
            return _came_or_went(event, added, others)
        case d.EventRepeated(event=event, before=before):
            return f"{_subject(event)} runs {count(event.times, 'time')} in a row, not {before:,}"
        case d.EventsSwapped(event=event, other=other):
            return f"{_subject(event)} now runs before {_subject(other)}"
        case d.ReachChanged(event=event, added=added):
            return f"{_subject(event)} {'now' if added else 'no longer'} applies to {who}"
        case d.SettingChanged(key=key, before=before, after=after, event=event):
            was, now = (_DEFAULTS.get(key) if v is None else v for v in (before, after))
            return f"{_subject(event) if event else who}: {key}: {_value(was)} -> {_value(now)}"
        case d.OptimizersChanged():
            return _optimizers(one, who)
        case d.RuleChanged():
            return f"{who}: {_rule(one)}"
        case d.ScheduleCameOrWent(added=added):
            return f"{who}: a schedule {'now' if added else 'no longer'} sets the lr"
        case d.ScheduleChanged():
            return f"{who}: {_schedule(one)}"
    raise AssertionError(one)


def _names(parameters: Names) -> str:
    return listed(fold(parameters), _MOST_NAMES) or "every parameter"


def _value(value: Setting) -> str:
    return shorten(value if isinstance(value, str) else repr(value))


def _subject(event: Event) -> str:
    return _OWN_CODE.get(event.action, event.action.value)


def _came_or_went(event: Event, added: bool, others: bool) -> str:
    settings = ", ".join(f"{key}={_value(value)}" for key, value in event.settings.items())
    settings = f" ({settings})" if settings and added else ""
    if event.action in _OWN_CODE:
        return f"{'added' if added else 'removed'}: {_subject(event)}{settings}"
    if others:
        return f"{event.action} is called at one {'more place' if added else 'place fewer'}"
    return f"{event.action} is {'now' if added else 'no longer'} called{settings}"


def _optimizers(one: d.OptimizersChanged, who: str) -> str:
    was, now = (" and ".join(side) for side in (one.before, one.after))
    gets, is_ = ("get", "are") if len(one.parameters) > 1 else ("gets", "is")
    if not now and one.get_gradients:
        return f"{who} {gets} a gradient and {is_} never updated"
    if not now:
        return f"{who} {is_} no longer in an optimizer"
    if not was:
        return f"{who} {is_} now updated, by {now}"
    same = ", with the same update rule" if one.kinds == {"inert"} else ""
    return f"{who}: the optimizer {was} -> {now}{same}"


def _rule(one: d.RuleChanged) -> str:
    a, b, rule = one.before, one.after, f"the update rule of {one.optimizer}"
    if not (a and b):
        return f"{rule} {'can now' if b else 'can no longer'} be tried on stand-ins for the weights"
    if a.precision != b.precision:
        return f"{rule} computes in {b.precision}, not in {a.precision}"
    if one.sizes:
        return f"{rule} changed: it gives other weights for {' and '.join(one.sizes)} gradients"
    was, now = (", ".join(side.state) or "nothing" for side in (a, b))
    return f"the state that {one.optimizer} keeps: {was} -> {now}"


def _schedule(one: d.ScheduleChanged) -> str:
    a, b = one.before, one.after
    if not (a.rates and b.rates):
        return f"the schedule {'no longer' if b.rates else 'now'} follows a metric"
    if one.at is not None:
        was, now = map(_rate, (a.rates[one.at], b.rates[one.at]), one.rates)
        return f"the schedule's lr at step {STEPS[one.at]:,}: {was} -> {now}"
    sides = ((set(a.turns) - set(b.turns)), (set(b.turns) - set(a.turns)))
    was, now = (f"step {min(turns):,}" if turns else "no step" for turns in sides)
    return f"a change of the schedule's lr moved: {was} -> {now}"


def _rate(share: float | None, rate: Setting) -> str:
    if share is None:
        return "none"
    return f"{share * rate:.6g}" if isinstance(rate, float) and rate else f"{share:.6g}"
