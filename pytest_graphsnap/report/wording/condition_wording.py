"""Words for the conditions of `vary=`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...diff import differences as d
from ...diff.group_by import group_by
from ...diff.judge import Judged
from ...graph.conditions import Condition, Raises, Unrecorded, Varied, When
from .finding import Finding, Order

_MOST_NAMED = 3
_TITLE = "conditions"


def is_sample(condition: Condition) -> bool:
    """Return whether a condition is one choice of sizes among many, and no case of the model's."""
    return bool(condition.sizes) and condition.when not in (When.ABOVE, When.BELOW)


def name_of(condition: Condition) -> str:
    return str(replace(condition, when=When.AT) if is_sample(condition) else condition)


def names_of(conditions: Sequence[Condition]) -> str:
    """Return "in train mode; at batch 1; at length 1; and 2 more"."""
    names = list(dict.fromkeys(map(name_of, sorted(conditions, key=lambda c: bool(c.sizes)))))
    if names[_MOST_NAMED:]:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED:,} more"]
    return "; ".join(names)


def shown_by(conditions: Sequence[Condition]) -> str:
    """Return "only in train mode". Sizes that were tried are examples: others may show it too."""
    return f"{'for example' if any(map(is_sample, conditions)) else 'only'} {names_of(conditions)}"


def result_text(result: d.Result) -> str:
    if isinstance(result, Raises):
        return f"the call raises {result.error}"
    if isinstance(result, Unrecorded):
        return f"not recorded: {result.reason}"
    return "the call runs" if result else "no such condition"


def condition_findings(judged: Iterable[Judged]) -> Iterator[Finding]:
    """Yield a finding on other axes, and one for all the conditions that changed alike."""
    changed: list[tuple[Judged, d.ConditionChanged]] = []
    for one in judged:
        match one.difference:
            case d.AxesChanged(before=before, after=after):
                lines = ("-", _axes(before)), ("+", _axes(after))
                yield Finding((one,), "", lines, Order.AXES, title=_TITLE, theme=lines)
            case d.ConditionChanged() as found:
                changed.append((one, found))
    alike = group_by(
        changed, lambda x: (x[0].kinds, result_text(x[1].before), result_text(x[1].after))
    )
    for (_, was, now), same in alike.items():
        told, lines = tuple(one for one, _ in same), (("-", was), ("+", now))
        conditions = tuple(found.condition for _, found in same)
        yield Finding(told, "", lines, Order.LAST, title=_TITLE, theme=lines, conditions=conditions)


def _axes(varied: Varied | None) -> str:
    if not varied:
        return "recorded without `vary=`"
    sizes = ", ".join(f"{name} {size:,}" for name, size in varied.sizes.items())
    return f"recorded with `vary=`, {f'first at {sizes}' if sizes else 'with no free axis'}"
