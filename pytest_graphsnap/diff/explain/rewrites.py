"""Evaluates every target of two graphs, and gives each difference the answer for its region."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...graph.model import elements_in
from ...graph.modes import RECOMPUTE
from ...graph.paths import common_parent, last_part
from ...graph.traversal import Groups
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
    retypes_an_input,
)
from ..evidence import Evaluated
from ..group_by import group_by
from ..policy import NOTED
from .cuts import Cuts, is_widened
from .downstream import Followed, Follower, may_heal
from .edit_kinds import changed_arguments, edit_key, is_nonlinear, likeness
from .evaluator import Evaluator
from .extra_cost import Costs
from .subgraphs import Region
from .targets import Target, Targets
from .upstream import Tester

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
#: A model whose weights and results hold more elements is not run only to say how far it moved.
_MEASURED = 3_000_000
_DIGITS = re.compile(r"\d+")


@dataclass(eq=False)
class _Finding:
    """A target, the differences in its region, and how it came out."""

    target: Target
    about: list[Difference]
    answer: Answer
    #: The regions in which it agreed, and the FLOPs that each side took there.
    regions: list[Region] = field(default_factory=list)
    flops: tuple[int, int] = (0, 0)
    #: Whether a witness is all that is wrong, so that what it does not name agrees.
    complete: bool = True
    #: A witness on unusual values, from a larger region in which ordinary ones agree.
    rarer: Different | None = None
    #: Whether the answer is that of the same edit in another place.
    borrowed: bool = False


class Regions:
    """The regions in which two matched graphs differ."""

    def __init__(
        self, nodes: NodeDifferences, outputs: Outputs, evaluator: Evaluator, with_joint: bool
    ) -> None:
        self._nodes, self._outputs = nodes, outputs
        self._evaluator, self._with_joint = evaluator, with_joint
        #: The differences that evaluation can speak to, by where a region would meet them.
        self._at: dict[Hashable, list[Difference]] = defaultdict(list)

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._nodes)

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._cuts, self._outputs)

    @cached_property
    def _tester(self) -> Tester:
        return Tester(self._cuts, self._evaluator, not self._nodes.is_joint, self._with_joint)

    def measure_outputs(self) -> Answer:
        """Run both graphs whole on ordinary values, if they are small."""
        new = self._nodes.matching.new
        if elements_in(new.draft.state, new.nodes) > _MEASURED:
            return Unknown(Reason.TOO_LARGE)
        return self._tester.whole(self._targets.on_outputs())

    def evidence_on(
        self, found: Iterable[Difference], live: Callable[[], Mapping[Hashable, Any]] | None = None
    ) -> dict[Difference, Evaluated]:
        """Return the answers for the differences that were evaluated.

        If all of them pass, take a last look at the whole graphs on the `live` tensors.
        """
        found = list(found)
        resized = any(map(retypes_an_input, found))
        for one in found:
            if not (one.kinds.issubset(NOTED) or self._nodes.ignored.around(one.module)):
                for place in _places(one, resized):
                    self._at[place].append(one)
        if not self._at:
            return {}
        if not self._tester.can_afford(sum((1, j) in self._at for j in self._cuts.edited)):
            # It would end the same way, but with torch in memory beside two very large graphs.
            return self._none_passes(Unknown(Reason.OUT_OF_BUDGET))
        findings = self._findings()
        self._follow(findings)
        if unplaced := next((one for one in findings if not one.about), None):
            return self._none_passes(unplaced.answer)
        agree = all(isinstance(one.answer, Same) for one in findings)
        if live and findings and agree and not self._cuts.edited_roots:
            last_look = self._tester.whole(self._targets.on_outputs(), live())
            if isinstance(last_look, Different):
                return self._none_passes(last_look)
        return self._evidence(findings)

    def _none_passes(self, answer: Answer) -> dict[Difference, Evaluated]:
        about = [one for found in self._at.values() for one in found]
        return dict.fromkeys(about, Evaluated(answer, ""))

    def _findings(self) -> list[_Finding]:
        """Test each target. An edit that plainly differs is tested in the first place only."""
        findings, failed = [], dict[Hashable, _Finding]()
        for target in self._targets:
            exhausted = self._evaluator.budget.exhausted
            if exhausted or not (region := self._tester.region(target)):
                # What it would have been about is not known, so nothing may pass by evaluation.
                reason = Reason.OUT_OF_BUDGET if exhausted else Reason.TOO_LARGE
                return [_Finding(target, [], Unknown(reason))]
            if not (about := self._about(target, region)):
                continue
            edit = None if target.cut is None else edit_key(about)
            if like := failed.get(edit):
                findings.append(replace(like, target=target, about=about, borrowed=True))
                continue
            findings.append(finding := _Finding(target, about, Same(0)))
            self._test(finding)
            if edit and is_plain(finding.answer):
                failed[edit] = finding
        return findings

    def _test(self, finding: _Finding) -> None:
        attempt = self._tester.test(finding.target)
        finding.answer, finding.rarer, finding.borrowed = attempt.answer, attempt.rarer, False
        if isinstance(attempt.answer, Same) and attempt.region:
            finding.answer = _unseen(finding.about) or attempt.answer
            finding.regions, finding.flops = [attempt.region], attempt.answer.flops

    def _about(self, target: Target, region: Region) -> list[Difference]:
        """Return the differences that lie in a region."""
        places: list[Hashable] = []
        for number, subgraph in enumerate(region):
            places += [(number, place) for place in (*sorted(subgraph.indices), *subgraph.state)]
        found = [one for place in places for one in self._at.get(place, ())]
        for (a, _), (b, j) in zip(target.old.reads, target.new.reads):
            if j == self._outputs.ends[1]:
                found += self._at.get(("output", a, b), ())
            for one in self._at.get((1, j), ()):
                if isinstance(one, Reordered) or (
                    isinstance(one, Rewired) and (a, b) in one.operands
                ):
                    found.append(one)
        return list(dict.fromkeys(found))

    def _follow(self, findings: list[_Finding]) -> None:
        """Follow the cuts that differ downstream, and update their findings.

        A cut *heals* if the two sides agree again further on, as when a scale has only moved. An
        edit that has not healed in one layer is not followed in the next, where it fails too.
        """
        failed: dict[int, list[_Finding]] = defaultdict(list)
        for finding in findings:
            if finding.target.cut is not None and not isinstance(finding.answer, Same):
                failed[finding.target.cut].append(finding)
        to_follow = [j for j, its in failed.items() if all(may_heal(one.answer) for one in its)]
        edits = {edit_key(finding.about) for finding in findings}
        alone = len(edits) == 1 and None not in edits
        follower = Follower(
            self._cuts, self._targets, self._tester, self._evaluator.budget, to_follow
        )
        unhealed: dict[Hashable, Followed] = {}
        unhealed_at_any_size: set[Hashable] = set()
        for j in sorted(to_follow, key=self._nodes.matching.new.order.__getitem__):
            key = tuple(map(_kind_of_failure, failed[j]))
            if key in unhealed:
                for finding in failed[j]:
                    _conclude(finding, unhealed[key])
            elif _edit_at_any_size(failed[j]) in unhealed_at_any_size:
                continue  # The other size's witness would not be true of it, so it keeps this one.
            elif (followed := self._follow_cut(follower, failed[j], alone)) and not followed.heals:
                unhealed[key] = followed
                if edit := _edit_at_any_size(failed[j]):
                    unhealed_at_any_size.add(edit)
        for finding in findings:
            if finding.rarer and is_plain(finding.answer):
                finding.answer, finding.complete = finding.rarer, False

    def _follow_cut(
        self, follower: Follower, findings: list[_Finding], alone: bool
    ) -> Followed | None:
        """Follow one cut. `alone` says that the graphs differ in one edit, however often."""
        for finding in (finding for finding in findings if finding.borrowed):
            self._test(finding)
        wrong = [finding for finding in findings if not isinstance(finding.answer, Same)]
        if not wrong or not all(may_heal(finding.answer) for finding in wrong):
            return None
        cut = wrong[0].target.cut
        assert cut is not None
        ends_at_weights = alone or all(is_nonlinear(finding.about) for finding in wrong)
        followed = follower.follow(cut, [finding.answer for finding in wrong], ends_at_weights)
        for finding in wrong:
            _conclude(finding, followed)
        return followed

    def _blamed(self, finding: _Finding) -> list[Difference]:
        """Return the differences that a failure is held against. The others pass."""
        answer, about = finding.answer, finding.about
        kind = _BLAMED.get(answer.aspect) if isinstance(answer, Different) else None
        blamed = [one for one in about if finding.complete and kind in one.kinds]
        if kind == "gradient" and 0 < len(blamed) < len(about):
            # Trials look no further at accuracy once the gradients differ, so ask without them.
            tester = Tester(self._cuts, self._evaluator, False, self._with_joint)
            rest = tester.test(finding.target).answer
            if isinstance(rest, Different) and rest.aspect in _INACCURATE:
                return about
            if not isinstance(rest, Same):
                return [one for one in about if one.kinds & {"gradient", "dtype"}]
        return blamed or about

    def _evidence(self, findings: list[_Finding]) -> dict[Difference, Evaluated]:
        evidence: dict[Difference, Evaluated] = {}
        for finding in (one for one in findings if not isinstance(one.answer, Same)):
            blamed = self._blamed(finding)
            verdict = Evaluated(finding.answer, _home(blamed))
            evidence.update({one: verdict for one in blamed if one not in evidence})
        alike = group_by(
            _rewrites(findings, evidence),
            lambda rewrite: frozenset(likeness(one) for f in rewrite for one in f.about),
        )
        costs = Costs(*self._nodes.matching.sides)
        for rewrites in alike.values():
            # One edit costs what it costs in all layers together.
            parts = [(one.regions, one.flops) for rewrite in rewrites for one in rewrite]
            cost = None if self._nodes.is_joint else costs.excess(parts)
            for rewrite in rewrites:
                about = [one for f in rewrite for one in f.about if one not in evidence]
                evidence |= dict.fromkeys(about, Evaluated(_summary(rewrite), _home(about), cost))
        return evidence


def _places(one: Difference, resized: bool) -> list[Hashable]:
    """Return where a region would meet a difference; nothing if evaluation cannot speak to it.

    A place is a pair of outputs, or a node or a constant after its side: 0 is old, and 1 is new.
    """
    if isinstance(one, OutputChanged):
        return [("output", one.before, one.after)]
    if isinstance(one, TensorChanged):
        is_constant = one.trait in _OF_CONSTANTS and one.before.fixed and one.after.fixed
        # Checkpoints hold a buffer's shape, so no trial can excuse another.
        if not is_constant or (one.trait is Trait.SHAPE and one.after.kind != "const"):
            return []
        return [(0, State(one.old_path)), (1, State(one.path))]
    if not isinstance(one, NodeDifference) or one.inherited or _is_about_when(one):
        return []
    return [] if resized and one.sizes_only else [(0, one.old), (1, one.new)]


def _is_about_when(one: NodeDifference) -> bool:
    """The order of effects, and what is recomputed, matter although they change no value."""
    recomputed = RECOMPUTE in one.node.modes and None in (one.old, one.new)
    if not isinstance(one, Reordered) or one.write is None:
        return recomputed or isinstance(one, Reordered)
    # The caller's tensors may be views of each other, which trials never are.
    side, memory = one.matching.new, one.matching.new.draft.memory
    return any(memory.storage(target) in side.given for target in memory.writes[one.write])


def _kind_of_failure(finding: _Finding) -> Hashable:
    return finding.answer, edit_key(finding.about) or tuple(map(likeness, finding.about))


def _edit_at_any_size(findings: list[_Finding]) -> Hashable:
    """Return a key that is equal for one edit in `stage1` and `stage2`, whatever their sizes.

    Return None unless the edit shows on ordinary values, and only there. So also where several
    operands differ, as when those of a `cat` are swapped: that says nothing of the result yet.
    """
    finding, *others = findings
    if others or finding.rarer or not is_plain(finding.answer):
        return None
    key: list[Hashable] = []
    for one in finding.about:
        kind, op, module = likeness(one)
        key.append((kind, op, _DIGITS.sub("", module)))
        for node in one.nodes if isinstance(one, NodeDifference) else ():
            # An integer may be a size. A float, such as a scale, tells two edits apart.
            key += [value for value in (*node.args, *node.kwargs.values()) if type(value) is float]
    return tuple(key)


def _unseen(about: list[Difference]) -> Unknown | None:
    """Find a change that has no effect in the trials, and may well have one on other inputs."""
    for one in about:
        if isinstance(one, EffectsChanged) and "sharding" in one.kinds:
            return Unknown(Reason.NOT_PURE, one.node.op)
        if isinstance(one, TensorChanged) and one.before.digest != one.after.digest:
            if not is_widened(one.before, one.after):
                return Unknown(Reason.BLIND, last_part(one.path))
        elif isinstance(one, ArgumentChanged) and len(about) == 1:
            for key, was, now in changed_arguments(one):
                is_flag = {type(was), type(now)} & {bool, str} and key not in _SEEN_THROUGH
                if is_flag or was == now == 0:  # As `is_causal` on one token; or -0.0.
                    return Unknown(Reason.BLIND, key if isinstance(key, str) else one.node.op)
    return None


def _conclude(finding: _Finding, followed: Followed) -> None:
    """Update a finding with what following its cut downstream has shown."""
    answers = [attempt.answer for attempt in followed.attempts]
    if followed.heals:
        same = [answer for answer in answers if isinstance(answer, Same)]
        best = max(same, key=lambda answer: answer.trials, default=Same(0))
        constants: list[Difference] = [d for d in finding.about if isinstance(d, TensorChanged)]
        finding.answer, finding.flops = _unseen(constants) or best, best.flops
        finding.regions = [attempt.region for attempt in followed.attempts if attempt.region]
    elif answers:
        # The first mismatch may be no more than a bad pairing. The largest region tells most.
        witnesses = [answer for answer in answers if isinstance(answer, Different)]
        is_blind = isinstance(answers[-1], Unknown) and answers[-1].reason is Reason.BLIND
        finding.answer = answers[-1] if is_blind else [finding.answer, *witnesses][-1]
        finding.rarer = next((one.rarer for one in followed.attempts if one.rarer), finding.rarer)
        finding.complete = followed.complete and finding.answer is answers[-1]


def _home(about: Iterable[Difference]) -> str:
    return common_parent(one.module for one in about)


def _rewrites(findings: list[_Finding], blamed: Container[Difference]) -> list[list[_Finding]]:
    """Group the findings that share a difference which passes, or a region."""
    groups = Groups[Hashable]()
    passing = [f for f in findings if any(one not in blamed for one in f.about)]
    for finding in passing:
        groups.join(finding, *(one for one in finding.about if one not in blamed))
        groups.join(finding, *(frozenset(new.indices) for _, new in finding.regions if new.indices))
    return list(group_by(passing, groups.find).values())


def _summary(rewrite: list[_Finding]) -> Same:
    answers = [finding.answer for finding in rewrite if isinstance(finding.answer, Same)]
    trials = max((answer.trials for answer in answers), default=1)
    return Same(trials, any(answer.shrunk for answer in answers))
