"""Holds each difference, with its evidence, against the policy. Nothing else decides a verdict."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ..verify.answer import Same
from .differences import (
    Difference,
    FocusChanged,
)
from .evidence import Evaluated, Evidence, Follows, Respelled
from .policy import COST, Policy

_INERT = frozenset({"inert"})


class Status(Enum):
    FAILS = auto()
    NOTED = auto()
    IGNORED = auto()
    #: Another difference is judged in its place.
    EXPLAINED = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Judged:
    difference: Difference
    evidence: Evidence | None
    kinds: frozenset[str]
    status: Status

    @property
    def failed(self) -> bool:
        return self.status is Status.FAILS

    @property
    def is_rewrite(self) -> bool:
        """Whether it was shown to compute the same."""
        return isinstance(self.evidence, Evaluated) and isinstance(self.evidence.answer, Same)


def judge(difference: Difference, evidence: Evidence | None, policy: Policy) -> Judged:
    kinds, breaks = difference.kinds, difference.breaks_checkpoints
    if policy.ignores(difference.module):
        return Judged(difference, evidence, kinds, Status.IGNORED)
    if isinstance(evidence, Follows):
        return Judged(difference, evidence, kinds, Status.EXPLAINED)
    same = isinstance(evidence, Evaluated) and isinstance(evidence.answer, Same)
    if isinstance(evidence, Evaluated) and evidence.cost:
        # It keeps the kinds that it had before cost was one, and either may allow it or gate on it.
        ways = [any(policy.fails(kind) for kind in kinds), policy.fails(COST)]
        failed, kinds = all(ways) if policy.fail_on is None else any(ways), kinds | {COST}
    else:
        kinds = _INERT if same or isinstance(evidence, Respelled) else kinds
        # Under another focus nothing was compared, so it may hide any change, as a removal may.
        failed = isinstance(difference, FocusChanged) or any(policy.fails(k, breaks) for k in kinds)
    return Judged(difference, evidence, kinds, Status.FAILS if failed else Status.NOTED)
