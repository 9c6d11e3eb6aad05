"""Gives each region of differing nodes a verdict of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...graph.modes import RECOMPUTE
from ...graph.paths import common_parent, last_part, without_indices
from ...graph.values import State
from ...verify.answer import Answer, Aspect, Different, Reason, Same, Unknown, is_plain
from ..detect.interface_diff import Outputs
from ..detect.node_diff import NodeDifferences
from ..differences import (
    ArgumentChanged,
    Difference,
    EffectsChanged,
    NodeDifference,
    OutputChanged,
    Reordered,
    Rewired,
    TensorChanged,
    Trait,
)
from ..evidence import Cost, Evaluated
from ..match.ignored import Ignored
from ..policy import NOTED
from .cuts import Cuts
from .downstream import Followed, Widening, may_heal
from .evaluator import Evaluator
from .extra_cost import Costs
from .inherited import inputs_resized
from .subgraphs import Claim, Cone
from .targets import Claims
from .upstream import Prover

#: The differences that alone are to blame where only this is wrong, if the region has any.
_BLAMED = {
    Aspect.GRADIENTS: "gradient",
    Aspect.LOWER_PRECISION: "dtype",
    Aspect.HIGHER_PRECISION: "dtype",
}
_INACCURATE = (Aspect.OVERFLOW, Aspect.CANCELLATION)
#: Flags that trials do see through: they only admit more, or their effect depends on values.
_SEEN_THROUGH = ("enable_gqa", "rounding_mode", "dtype", "copy", "inplace", "memory_format")
_OF_CONSTANTS = (Trait.VALUES, Trait.SHAPE, Trait.DTYPE)


@dataclass(eq=False)
class _Case:
    """A claim, the differences that it is about, and how it came out."""

    claim: Claim
    about: list[Difference]
    answer: Answer
    cones: list[tuple[Cone, Cone]] = field(default_factory=list)
    flops: tuple[int, int] = (0, 0)
    #: Whether a witness is all that is wrong, so that what it does not name agrees.
    complete: bool = True
    rarer: Different | None = None


class Regions:
    def __init__(
        self,
        nodes: NodeDifferences,
        outputs: Outputs,
        ignored: Ignored,
        evaluator: Evaluator,
        with_joint: bool = False,
    ) -> None:
        self._nodes, self._outputs, self._ignored = nodes, outputs, ignored
        self._evaluator, self._with_joint = evaluator, with_joint
        self._at: dict[Hashable, list[Difference]] = defaultdict(list)

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._nodes, self._ignored)

    @cached_property
    def _claims(self) -> Claims:
        return Claims(self._cuts, self._outputs)

    @cached_property
    def _prover(self) -> Prover:
        return Prover(self._cuts, self._evaluator, self._nodes.is_joint, self._with_joint)

    def measure_outputs(self) -> Answer:
        return self._prover.glance(self._claims.on_outputs())

    def evidence_on(self, found: Iterable[Difference]) -> dict[Difference, Evaluated]:
        found = list(found)
        resized = inputs_resized(found)
        for one in found:
            if not (one.kinds.issubset(NOTED) or self._ignored.around(one.module)):
                self._index(one, resized)
        if self._at and not self._prover.can_afford(sum(map(self._is_asked, self._cuts.edited))):
            # It would end the same way, but with torch in memory beside two very large graphs.
            return self._none_passes(Unknown(Reason.OUT_OF_BUDGET))
        cases = [case for claim in (self._claims if self._at else ()) if (case := self._try(claim))]
        self._widen(cases)
        for case in (case for case in cases if case.rarer and is_plain(case.answer)):
            case.answer, case.complete = case.rarer or case.answer, False
        return self._evidence(cases)

    def _is_asked(self, j: int) -> bool:
        return (1, j) in self._at and self._cuts.pair(self._nodes.matching.new, j) is not None

    def _none_passes(self, answer: Answer) -> dict[Difference, Evaluated]:
        unknown = Evaluated(answer, "")
        return {one: unknown for found in self._at.values() for one in found}

    def _index(self, one: Difference, resized: bool) -> None:
        """Note where a claim would meet a difference that evaluation can speak to."""
        if isinstance(one, OutputChanged):
            self._at["output", one.before, one.after].append(one)
        elif isinstance(one, TensorChanged):
            if one.trait in _OF_CONSTANTS and one.before.kind == one.after.kind == "const":
                self._at[0, State(one.old_path)].append(one)
                self._at[1, State(one.path)].append(one)
        elif isinstance(one, NodeDifference) and not _is_about_when(one):
            for number, index in (
                ()
                if one.inherited or (resized and one.sizes_only)
                else enumerate((one.old, one.new))
            ):
                self._at[number, index].append(one)

    def _about(self, claim: Claim, cones: tuple[Cone, Cone]) -> list[Difference]:
        places: list[Hashable] = []
        for number, cone in enumerate(cones):
            places += [(number, index) for index in sorted(cone.nodes)]
            places += [(number, value) for value, _ in cone.keys if isinstance(value, State)]
        found = [one for place in places for one in self._at.get(place, ())]
        for (a, _), (b, j) in zip(claim.old.reads, claim.new.reads):
            found += self._at.get(("output", a, b), ()) if j == self._outputs.ends[1] else ()
            found += [
                d
                for d in self._at.get((1, j), ())
                if isinstance(d, Reordered) or (isinstance(d, Rewired) and (a, b) in d.operands)
            ]
        return list(dict.fromkeys(found))

    def _try(self, claim: Claim) -> _Case | None:
        if self._evaluator.budget.exhausted or not (cones := self._prover.cones(claim)):
            # What it would have been about is not known, so nothing may pass by evaluation.
            reason = Reason.OUT_OF_BUDGET if self._evaluator.budget.exhausted else Reason.TOO_LARGE
            return _Case(claim, [], Unknown(reason))
        if not (about := self._about(claim, cones)):
            return None
        attempt = self._prover.attempt(claim)
        case = _Case(claim, about, attempt.answer, rarer=attempt.rarer)
        if isinstance(attempt.answer, Same):
            case.answer = _unseen(about) or attempt.answer
            case.cones, case.flops = [attempt.cones or cones], attempt.answer.flops
        return case

    def _widen(self, cases: list[_Case]) -> None:
        failed: dict[int, list[_Case]] = defaultdict(list)
        for case in cases:
            if case.claim.pair is not None and not isinstance(case.answer, Same):
                failed[case.claim.pair].append(case)
        hopeful = [j for j, its in failed.items() if all(may_heal(case.answer) for case in its)]
        widening = Widening(self._cuts, self._claims, self._prover, hopeful) if hopeful else None
        lost: dict[Hashable, Followed] = {}
        while widening and (j := widening.next_pair()) is not None:
            # What has not come together again in one layer will not in the next.
            key = tuple((case.answer, *map(_likeness, case.about)) for case in failed[j])
            followed = lost.get(key) or widening.follow(j, [case.answer for case in failed[j]])
            for case in failed[j]:
                _conclude(case, followed)
            lost.update({} if followed.holds else {key: followed})

    def _blamed(self, case: _Case) -> list[Difference]:
        """Return the differences that a failed claim is held against. The others pass."""
        kind = _BLAMED.get(case.answer.aspect) if isinstance(case.answer, Different) else None
        blamed = [one for one in case.about if case.complete and kind in one.kinds]
        if kind == "gradient" and 0 < len(blamed) < len(case.about):
            # Trials look no further at accuracy once the gradients differ, so ask without them.
            rest = Prover(self._cuts, self._evaluator, True, self._with_joint).attempt(case.claim)
            if isinstance(rest.answer, Different) and rest.answer.aspect in _INACCURATE:
                return case.about
            if not isinstance(rest.answer, Same):
                return [one for one in case.about if one.kinds & {"gradient", "dtype"}]
        return blamed or case.about

    def _evidence(self, cases: list[_Case]) -> dict[Difference, Evaluated]:
        if blind := next((case for case in cases if not case.about), None):
            return self._none_passes(blind.answer)
        evidence: dict[Difference, Evaluated] = {}
        for case in (case for case in cases if not isinstance(case.answer, Same)):
            blamed = self._blamed(case)
            verdict = Evaluated(case.answer, _home(blamed))
            evidence.update({one: verdict for one in blamed if one not in evidence})
        rewrites = list(_joined(cases, evidence))
        alike: dict[Hashable, list[list[_Case]]] = defaultdict(list)
        for region in rewrites:
            alike[frozenset(_likeness(one) for case in region for one in case.about)].append(region)
        costs = Costs(*self._nodes.matching.sides)
        for regions in alike.values():
            cost = None if self._nodes.is_joint else _cost([c for r in regions for c in r], costs)
            for region in regions:
                about = [one for case in region for one in case.about if one not in evidence]
                evidence |= dict.fromkeys(about, Evaluated(_summary(region), _home(about), cost))
        return evidence


def _is_about_when(one: NodeDifference) -> bool:
    """The order of effects, and what is recomputed, matter although they change no value."""
    recomputed = RECOMPUTE in one.node.modes and None in (one.old, one.new)
    if not isinstance(one, Reordered) or one.write is None:
        return recomputed or isinstance(one, Reordered)
    # The caller's tensors may be views of each other, which trials never are.
    side = one.matching.new
    return any(
        side.draft.memory.storage(o) in side.given for o in side.draft.memory.writes[one.write]
    )


def _unseen(about: list[Difference]) -> Unknown | None:
    """Find a change that has no effect in the trials, and may well have one on other inputs."""
    for one in about:
        if isinstance(one, EffectsChanged) and "sharding" in one.kinds:
            return Unknown(Reason.NOT_PURE, one.node.op)
        if isinstance(one, TensorChanged) and one.before.digest != one.after.digest:
            return Unknown(Reason.BLIND, last_part(one.path))
        if isinstance(one, ArgumentChanged) and len(about) == 1 and one.old is not None:
            a, b = one.matching.old.nodes[one.old], one.node
            for key in one.arguments:
                was, now = (
                    n.kwargs.get(key) if isinstance(key, str) else n.args[key : key + 1]
                    for n in (a, b)
                )
                is_flag = {type(was), type(now)} & {bool, str} and key not in _SEEN_THROUGH
                if is_flag or was == now in (0.0, (0.0,)):  # As `is_causal` on one token; or -0.0.
                    return Unknown(Reason.BLIND, key if isinstance(key, str) else b.op)
    return None


def _conclude(case: _Case, followed: Followed) -> None:
    answers = [attempt.answer for attempt in followed.attempts]
    if followed.holds:
        same = [answer for answer in answers if isinstance(answer, Same)]
        best = max(same, key=lambda answer: answer.trials, default=Same(0))
        case.answer = _unseen([one for one in case.about if isinstance(one, TensorChanged)]) or best
        case.cones = [attempt.cones for attempt in followed.attempts if attempt.cones]
        case.flops = best.flops
    elif telling := [a for a in answers if isinstance(a, Different) or a == answers[-1]]:
        # The first mismatch may be no more than a bad pairing. The widest region tells most.
        blind = isinstance(telling[-1], Unknown) and telling[-1].reason is Reason.BLIND
        case.answer = (
            telling[-1]
            if blind
            else next((a for a in telling[::-1] if isinstance(a, Different)), case.answer)
        )
        case.rarer = next((one.rarer for one in followed.attempts if one.rarer), case.rarer)
        case.complete = followed.complete and case.answer is answers[-1]


def _likeness(one: Difference) -> Hashable:
    """Describe a difference in a way that is the same in every layer."""
    op = one.node.op if isinstance(one, NodeDifference) else ""
    return type(one).__name__, op, without_indices(one.module)


def _home(about: Iterable[Difference]) -> str:
    return common_parent(one.module for one in about)


def _joined(cases: list[_Case], blamed: Container[Difference]) -> Iterator[list[_Case]]:
    """Yield the claims that share a difference which passes, or a node of a widened region."""
    groups: dict[Hashable, list[_Case]] = {}
    for case in (case for case in cases if any(one not in blamed for one in case.about)):
        links: list[Hashable] = [one for one in case.about if one not in blamed]
        links += [frozenset(new.nodes) for _, new in case.cones if new.nodes]
        others = list({id(g): g for link in links if (g := groups.get(link)) is not None}.values())
        merged = max(others, key=len, default=[])
        for other in (other for other in others if other is not merged):
            merged += other
            groups.update({link: merged for link, group in groups.items() if group is other})
        merged.append(case)
        groups.update(dict.fromkeys(links, merged))
    yield from {id(group): group for group in groups.values()}.values()


def _summary(region: list[_Case]) -> Same:
    answers = [case.answer for case in region if isinstance(case.answer, Same)]
    trials = max((answer.trials for answer in answers), default=1)
    return Same(trials, any(answer.shrunk for answer in answers))


def _cost(cases: list[_Case], costs: Costs) -> Cost | None:
    old, new = (
        {i for case in cases for pair in case.cones for i in pair[side].nodes} for side in (0, 1)
    )
    by_cone = {frozenset(case.cones[0][1].nodes): case.flops for case in cases if case.cones}
    return costs.excess(
        old, new, (sum(a for a, _ in by_cone.values()), sum(b for _, b in by_cone.values()))
    )
