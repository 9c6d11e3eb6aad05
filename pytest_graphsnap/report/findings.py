"""Chooses which differences a report spells out, and which it only counts under another.

The verdict is settled by now. If a comparison fails, one of its findings does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from ..diff import differences as d
from ..diff.compare import Comparison
from ..diff.group_by import group_by
from ..diff.judge import Judged, Status
from ..diff.measure_differences import MeasureDifference
from ..diff.step_differences import StepDifference
from ..graph.modes import BACKWARD
from ..graph.paths import lineage
from ..graph.values import Ref
from .wording import backward_wording as backward
from .wording.call_wording import inputs_finding, output_finding, plain_finding
from .wording.finding import Finding, Order, remarks
from .wording.measure_wording import measure_finding
from .wording.node_wording import NodeWording
from .wording.numerics_wording import numerics_findings
from .wording.rename_wording import is_reorganised, renaming, reorganisation
from .wording.state_wording import state_findings
from .wording.step_wording import step_findings
from .wording.words import count

#: No more differences between nodes than this are put into words.
_MOST = 20_000
_INPUTS = (d.InputChanged, d.ArgumentsReordered, d.FlagChanged)
_STATE = (d.TensorChanged, d.TensorCameOrWent, d.ModuleRenamed, d.Renumbered)


class Findings:
    """The findings of one comparison. Each step takes the differences that it tells of."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._wording = comparison, cache(NodeWording)
        shown = [one for one in comparison.judged if one.status in (Status.FAILS, Status.NOTED)]
        self._left = _without_idle_notes(shown, comparison)
        #: How many sizes are counted under the inputs.
        self.resized = 0
        #: As those of a `Report`.
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        joint = self._take(self._is_joint)
        reach = self._take(lambda one: getattr(one, "trait", None) is d.Trait.REACHED)
        measured = [
            *step_findings(self._take_all(StepDifference)),
            *map(measure_finding, self._take_all(MeasureDifference)),
            *numerics_findings(self._take_all(d.SampleDiverged), comparison),
        ]
        self.found = [
            *self._after_branch(),
            *self._inputs(),
            *self._reorganised(),
            *self._state(self._take_all(*_STATE)),
            *self._nodes(self._take_all(d.NodeDifference)),
            *map(plain_finding, self._left),
        ]
        self.found += [*self._backward(joint, reach), *measured]

    def _take(self, wanted: Callable[[d.Difference], object]) -> list[Judged]:
        sides = group_by(self._left, lambda one: bool(wanted(one.difference)))
        self._left = sides.get(False, [])
        return sides.get(True, [])

    def _take_all(self, *classes: type[d.Difference]) -> list[Judged]:
        return self._take(lambda one: isinstance(one, classes))

    def _is_joint(self, one: d.Difference) -> bool:
        return isinstance(one, d.NodeDifference) and one.matching is not self._comparison.matching

    def _after_branch(self) -> Iterator[Finding]:
        """If a branch went the other way, say that, and count what follows from it."""
        flipped = [one for one in self._left if isinstance(one.difference, d.OutcomeChanged)]
        checks = [one.difference for one in flipped if isinstance(one.difference, d.NodeDifference)]
        if not checks:
            return
        first = min(checks, key=lambda one: one.node.op != "branch")
        before, after = (side.feeding([index]) for side, index in first.ends)

        def follows(one: d.Difference) -> bool:
            if not isinstance(one, d.NodeDifference):
                return False
            return one.old not in before and one.new not in after

        if steered := sum(one.is_real and follows(one.difference) for one in self._left):
            taken = self._take(lambda one: follows(one) or isinstance(one, d.OutcomeChanged))
            taken.sort(key=lambda one: not one.is_real)
            yield self._branch_finding(first, taken, steered)

    def _branch_finding(
        self, first: d.NodeDifference, taken: list[Judged], steered: int
    ) -> Finding:
        node, title = first.node, "a branch went the other way"
        tested, what = next(iter(node.operands), None), "a value"
        if isinstance(tested, Ref):
            what = self._wording(first.matching).new.line(tested.index)
        was, now = (next(iter(side.nodes[at].args[1:]), None) for side, at in first.ends)
        texts = [
            f"{what} was {was}, and is now {now}",
            f"not listed: {count(steered, 'difference')} following from this",
            "if the model is the same, give it inputs and weights that go the recorded way",
        ]
        told, counted = tuple(taken[:1]), tuple(taken[1:])
        lines, theme = remarks(texts), (node.op, repr(was), repr(now), steered)
        return Finding(told, node.module, lines, Order.BRANCH, node.source, title, counted, theme)

    def _inputs(self) -> Iterator[Finding]:
        inputs = self._take_all(*_INPUTS)
        nodes = (one for one in self._left if isinstance(one.difference, d.NodeDifference))
        if not any(one.is_real for one in nodes):
            inputs = [one for one in inputs if one.kinds]  # Alone, another flag is another input.
        following = []
        if any(d.retypes_an_input(one.difference) for one in inputs):
            following = self._take(lambda one: isinstance(one, d.NodeDifference) and one.sizes_only)
            self.resized = len(following)
        elif not any(one.kinds for one in inputs):
            # A flag fails nothing itself, so it is told as failing with what it has changed.
            following = [one for one in self._left if one.failed][:1]
        if inputs:
            yield inputs_finding(inputs, following)

    def _reorganised(self) -> Iterator[Finding]:
        if not is_reorganised(self._left):
            return
        renames = self._take(renaming)
        paths = {path for one in renames for path in renaming(one.difference) or ()}
        near = {above for path in paths for above in lineage(path)}

        def went_along(one: d.Difference) -> bool:
            if not isinstance(one, d.Moved):
                return False
            ends = (side.nodes[index].module for side, index in one.ends)
            return any(end in near or not paths.isdisjoint(lineage(end)) for end in ends)

        yield reorganisation(renames, self._take(went_along), self._comparison)

    def _state(self, judged: list[Judged]) -> list[Finding]:
        return list(state_findings(judged, self._comparison.new.graph, self._comparison.modules))

    def _nodes(self, judged: list[Judged]) -> Iterator[Finding]:
        if len(judged) > _MOST:
            judged = sorted(judged, key=lambda one: not one.failed)
            rest, title = tuple(judged[_MOST:]), "too many to list"
            lines = remarks([count(len(rest), "more difference")])
            yield Finding(rest[:1], "", lines, Order.LAST, None, title, rest[1:], theme=lines)
        outputs = []
        for one in judged[:_MOST]:
            assert isinstance(one.difference, d.NodeDifference)
            wording = self._wording(one.difference.matching)
            if isinstance(one.difference, d.OutputChanged):
                outputs.append(one)
            else:
                yield wording.finding(one, one.difference)
        for same in group_by(outputs, lambda one: (one.failed, one.is_rewrite)).values():
            yield output_finding(same, wording.old, wording.new)

    def _backward(self, joint: list[Judged], reach: list[Judged]) -> list[Finding]:
        """Beside another change that fails, spell out only the user's own backward code."""
        explained = any(one.failed and one.is_real for f in self.found for one in f.judged)
        found = self._state(reach)
        if explained:
            self.warnings += [f"{f.module or '(model)'}: {f.lines[0][1]}" for f in found]
            found = []
        by_owner = group_by(joint, backward.is_users_own)
        shown, derived = by_owner.get(True, []), by_owner.get(False, [])
        if explained or any(one.failed for one in (*shown, *reach)):
            self._count_left_out(derived)
        else:
            shown = shown + derived
            if not self.found and any(one.failed for one in derived):
                self.warnings.append(backward.ONLY_BACKWARD)
        parts = group_by(shown, backward.is_checkpointing)
        found += backward.checkpointing_findings(parts.get(True, []))
        return [*found, *map(backward.in_backward, self._nodes(parts.get(False, [])))]

    def _count_left_out(self, derived: list[Judged]) -> None:
        explained = (one for one in self._comparison.judged if one.status is Status.EXPLAINED)
        found = (one.difference for one in (*derived, *explained))
        nodes = (one.node for one in found if isinstance(one, d.NodeDifference))
        if number := sum(BACKWARD in node.modes for node in nodes):
            left = count(number, "difference")
            self.remarks.append(f"the gradients are computed otherwise too: {left} not listed")


def _without_idle_notes(judged: list[Judged], comparison: Comparison) -> list[Judged]:
    """Drop the notes on idle casts and copies that only went along with a real change.

    Which are idle changes with the dtype, with the way that a branch takes, and with any rewrite.
    """
    modules = comparison.modules
    real = [one for one in judged if one.is_real or one.is_rewrite]
    busy, fails = {one.difference.module for one in real}, any(one.failed for one in real)
    everywhere = any("dtype" in one.kinds or d.retypes_an_input(one.difference) for one in real)
    everywhere |= any(isinstance(one.difference, d.OutcomeChanged) for one in judged)

    def went_along(one: d.InertPartChanged) -> bool:
        if everywhere or one.module in busy:
            return True
        if one.added:
            return bool(modules.added_root(one.module))
        return bool(one.module) and one.module not in modules.new.paths

    return [
        one
        for one in judged
        if not (real and isinstance(one.difference, d.InertPartChanged))
        or (one.failed and not fails)
        or not went_along(one.difference)
    ]
