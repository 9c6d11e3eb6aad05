"""Holds each difference, with its evidence, against the policy. Nothing else decides a verdict."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ..verify.answer import Aspect, Different, Same
from .differences import CallAdded, Difference, FocusChanged, SnapshotRemoved
from .evidence import Evaluated, Evidence, Follows, Respelled
from .policy import COST, NOTED, Policy

_INERT = frozenset({"inert"})
#: After these nothing was compared. They may hide any change, so no policy lets them pass.
_NOT_COMPARED = (FocusChanged, SnapshotRemoved, CallAdded)


class Status(Enum):
    FAILS = auto()
    NOTED = auto()
    IGNORED = auto()
    #: Another difference is judged in its place.
    EXPLAINED = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Judged:
    """A difference, the evidence on it, and what the policy makes of both."""

    difference: Difference
    evidence: Evidence | None
    kinds: frozenset[str]
    status: Status

    @property
    def failed(self) -> bool:
        return self.status is Status.FAILS

    @property
    def is_real(self) -> bool:
        """Whether it is of a kind that fails by default."""
        return not self.kinds.issubset(NOTED)

    @property
    def is_rewrite(self) -> bool:
        """Whether it was shown to compute the same."""
        return isinstance(self.evidence, Evaluated) and isinstance(self.evidence.answer, Same)


def _changes_gradients(evidence: Evidence | None) -> bool:
    answer = evidence.answer if isinstance(evidence, Evaluated) else None
    return isinstance(answer, Different) and answer.aspect is Aspect.GRADIENTS


def judge(difference: Difference, evidence: Evidence | None, policy: Policy) -> Judged:
    kinds = difference.kinds
    if policy.ignore and all(map(policy.ignores, difference.modules)):
        return Judged(difference, evidence, kinds, Status.IGNORED)
    if isinstance(evidence, Follows):
        return Judged(difference, evidence, kinds, Status.EXPLAINED)
    if isinstance(evidence, Respelled):
        kinds = _INERT
    elif isinstance(evidence, Evaluated) and isinstance(evidence.answer, Same):
        kinds = frozenset({COST}) if evidence.cost else _INERT
    elif kinds == {"dtype"} and _changes_gradients(evidence):  # As a cast under `no_grad` does.
        kinds = kinds | {"gradient"}
    gated = any(policy.fails(kind, difference.breaks_checkpoints) for kind in kinds)
    failed = gated or isinstance(difference, _NOT_COMPARED)
    return Judged(difference, evidence, kinds, Status.FAILS if failed else Status.NOTED)
