"""Chooses which differences a report spells out, and which it only counts under another.

The verdict is settled by now. Whatever fails is in a finding that fails.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..diff import differences as d
from ..diff.compare import Comparison
from ..diff.evidence import Respelled
from ..diff.judge import Judged, Status
from ..diff.match.matching import Matching
from ..diff.measure_differences import MeasureDifference
from ..diff.policy import NOTED
from ..diff.step_differences import StepDifference
from ..graph.modes import CUSTOM_BACKWARD, HOOK, RECOMPUTE
from ..graph.paths import common_parent, is_index, last_part, lineage
from ..graph.values import Ref
from .wording.call_wording import inputs_finding, output_finding, plain_finding
from .wording.finding import Finding, remark
from .wording.measure_wording import measure_findings
from .wording.node_wording import NodeWording
from .wording.numerics_wording import numerics_findings
from .wording.rename_wording import is_reorganised, renaming, reorganisation
from .wording.state_wording import state_findings
from .wording.step_wording import step_findings
from .wording.words import count

#: No more differences than this are put into words.
_MOST = 20_000
_INPUTS = (d.InputChanged, d.ArgumentsReordered, d.FlagChanged)
_STATE = (d.TensorChanged, d.TensorCameOrWent, d.ModuleRenamed, d.Renumbered)
_TITLES = {CUSTOM_BACKWARD: "in a custom backward", HOOK: "in a gradient hook"}
_RELEASE_HINT = (
    "The forward graph is the same and only torch's own backward operations differ. The likely "
    "cause is another torch release or device than the snapshot was written with."
)
_RESPELLED = (
    "the same forward operations run as other ATen ones: another spelling, or another torch "
    "release or device"
)


def is_real(one: Judged) -> bool:
    return not one.kinds.issubset(NOTED)


class Findings:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._forward = comparison, comparison.matching
        self._wordings: dict[Matching, NodeWording] = {}
        self._left = [
            one for one in comparison.judged if one.status in (Status.FAILS, Status.NOTED)
        ]
        #: How many sizes are counted under the inputs.
        self.resized = 0
        #: As those of a `Verdict`.
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        self._drop_idle_notes()
        joint = self._take(
            lambda one: isinstance(one, d.NodeDifference) and one.matching is not self._forward
        )
        reach = self._take(
            lambda one: isinstance(one, d.TensorChanged) and one.trait is d.Trait.REACHED
        )
        diverged = self._take(lambda one: isinstance(one, d.SampleDiverged))
        measured = self._take(lambda one: isinstance(one, MeasureDifference))
        of_step = self._take(lambda one: isinstance(one, StepDifference))
        self.found = [*self._after_branch(), *self._inputs(), *self._rest()]
        self._backward(joint, reach)
        self.found += step_findings(of_step)
        self.found += measure_findings(measured)
        self.found += numerics_findings(diverged, comparison.new.graph)

    def _take(self, wanted: Callable[[d.Difference], object]) -> list[Judged]:
        taken = [one for one in self._left if wanted(one.difference)]
        self._left = (
            [one for one in self._left if not wanted(one.difference)] if taken else self._left
        )
        return taken

    def _wording(self, matching: Matching) -> NodeWording:
        return self._wordings.get(matching) or self._wordings.setdefault(
            matching, NodeWording(matching)
        )

    def _drop_idle_notes(self) -> None:
        """Which casts are idle changes with the dtype, with the way taken, and with any rewrite."""
        modules = self._comparison.modules
        real = [one for one in self._left if is_real(one) or one.is_rewrite]
        busy = {one.difference.module for one in real}
        everywhere = any("dtype" in one.kinds or _is_resizing(one.difference) for one in real)
        everywhere = everywhere or (
            bool(real) and any(isinstance(one.difference, d.OutcomeChanged) for one in self._left)
        )

        def is_idle(one: Judged) -> bool:
            if not isinstance(one.difference, d.InertPartChanged) or (
                one.failed and not any(r.failed for r in real)
            ):
                return False
            module = one.difference.module
            whole = (
                modules.added_root(module)
                if one.difference.added
                else module and module not in modules.new.paths
            )
            return everywhere or module in busy or bool(whole and busy)

        self._left = [one for one in self._left if not is_idle(one)]

    def _after_branch(self) -> Iterator[Finding]:
        """If a branch went the other way, say that, and not what follows from it."""
        flipped = [
            one.difference for one in self._left if isinstance(one.difference, d.OutcomeChanged)
        ]
        first = min(flipped, key=lambda one: one.node.op != "branch", default=None)
        if first is None or first.old is None or first.new is None:
            return
        old, new = first.matching.sides
        before, after = old.feeding([first.old]), new.feeding([first.new])

        def follows(one: d.Difference) -> bool:
            return (
                isinstance(one, d.NodeDifference) and one.old not in before and one.new not in after
            )

        steered = sum(is_real(one) and follows(one.difference) for one in self._left)
        if not steered:
            return
        taken = self._take(lambda one: follows(one) or isinstance(one, d.OutcomeChanged))
        a, b, tested = old.nodes[first.old], first.node, next(iter(first.node.operands), None)
        what = (
            self._wording(first.matching).new.line(tested.index)
            if isinstance(tested, Ref)
            else "a value"
        )
        lines = (
            f"{what} was {a.args[1:2] and a.args[1]}, and is now {b.args[1:2] and b.args[1]}",
            f"not listed: {count(steered, 'difference')} following from this",
            "if the model is the same, give it inputs and weights that go the recorded way",
        )
        taken.sort(key=lambda one: not is_real(one))
        title = "a branch went the other way"
        yield Finding(
            tuple(taken), b.module, tuple((" ", text) for text in lines), title, -3, b.source, title
        )

    def _inputs(self) -> Iterator[Finding]:
        inputs = self._take(lambda one: isinstance(one, _INPUTS))
        if not any(
            is_real(one) and isinstance(one.difference, d.NodeDifference) for one in self._left
        ):
            inputs = [one for one in inputs if one.kinds]  # Alone, another flag is another input.
        resized = any(_is_resizing(one.difference) for one in inputs)
        sizes = self._take(
            lambda one: resized and isinstance(one, d.NodeDifference) and one.sizes_only
        )
        self.resized = len(sizes)
        if inputs:
            finding = inputs_finding(inputs, sizes)
            # A flag fails nothing, and is told with what it has changed.
            causes = [one for one in self._left if one.failed][
                : not any(one.kinds for one in inputs)
            ]
            yield replace(finding, judged=(*causes, *finding.judged))

    def _rest(self) -> Iterator[Finding]:
        comparison = self._comparison
        yield from self._reorganised()
        yield from state_findings(
            self._take(lambda one: isinstance(one, _STATE)),
            comparison.new.graph,
            comparison.modules,
        )
        yield from self._nodes(self._take(lambda one: isinstance(one, d.NodeDifference)))
        yield from filter(None, map(plain_finding, self._left))

    def _reorganised(self) -> Iterator[Finding]:
        if not is_reorganised(self._left):
            return
        renames = self._take(renaming)
        pairs = filter(None, (renaming(one.difference) for one in renames))
        paths = {path for pair in pairs for path in pair}
        near = {above for path in paths for above in lineage(path)}

        def went_along(one: d.Difference) -> bool:
            if not isinstance(one, d.Moved) or one.old is None:
                return False
            ends = one.matching.old.nodes[one.old].module, one.module
            return any(end in near or not paths.isdisjoint(lineage(end)) for end in ends)

        yield reorganisation(renames, self._take(went_along), self._comparison)

    def _nodes(self, judged: list[Judged]) -> Iterator[Finding]:
        if len(judged) > _MOST:
            judged = sorted(judged, key=lambda one: not one.failed)
            lines = ((" ", f"{count(len(judged) - _MOST, 'more difference')}"),)
            yield Finding(tuple(judged[_MOST:]), "", lines, "more", 3, title="too many to list")
        outputs: dict[tuple[bool, bool], list[Judged]] = defaultdict(list)
        for one in judged[:_MOST]:
            assert isinstance(one.difference, d.NodeDifference)
            wording = self._wording(one.difference.matching)
            if isinstance(one.difference, d.OutputChanged):
                outputs[one.failed, one.is_rewrite].append(one)
            else:
                yield wording.finding(one, one.difference)
        yield from (output_finding(same, wording.old, wording.new) for same in outputs.values())

    def _backward(self, joint: list[Judged], reach: list[Judged]) -> None:
        """Beside a forward change that fails, only the user's own backward code is spelled out."""
        comparison = self._comparison
        explained = any(
            finding.failed and any(map(is_real, finding.judged)) for finding in self.found
        )
        unreached = list(state_findings(reach, comparison.new.graph, comparison.modules))
        if explained:
            self.warnings += [f"{f.module or '(model)'}: {f.lines[0][1]}" for f in unreached]
        own = [one for one in joint if _role(one) or "sharding" in one.kinds]
        builtin = [one for one in joint if not (_role(one) or "sharding" in one.kinds)]
        beside = explained or any(one.failed for one in own) or any(one.failed for one in reach)
        mirrored = len(builtin) * beside + sum(
            one.status is Status.EXPLAINED
            and getattr(one.difference, "matching", self._forward) is not self._forward
            for one in comparison.judged
        )
        wholesale = [
            one
            for one in own
            if _role(one) is RECOMPUTE and isinstance(one.difference, d.Added | d.Removed)
        ]
        shown = [*own, *([] if beside else builtin)]
        left_out = set(wholesale)
        self.found += [] if explained else unreached
        self.found += [
            *_checkpointing(wholesale),
            *map(_in_backward, self._nodes([one for one in shown if one not in left_out])),
        ]
        if mirrored and beside:
            self.remarks.append(
                f"{count(mirrored, 'difference')} in the joint graph, only mirroring this"
            )
        if not beside and any(one.failed for one in builtin) and len(self.found) <= len(builtin):
            self.warnings.append(_RELEASE_HINT)


def _is_resizing(one: d.Difference) -> bool:
    return isinstance(one, d.InputChanged) and bool(one.before and one.after)


def _role(one: Judged) -> object:
    assert isinstance(one.difference, d.NodeDifference)
    return next((mode for mode in one.difference.node.modes if mode in (*_TITLES, RECOMPUTE)), None)


def _in_backward(finding: Finding) -> Finding:
    one = finding.judged[0]
    if isinstance(one.evidence, Respelled):
        return replace(remark(one, _RESPELLED, 1.5), likeness=Respelled.__name__)
    role = _role(one)
    title = "in a recomputation" if role is RECOMPUTE else _TITLES.get(role, "in the backward pass")  # type: ignore[call-overload]
    return replace(finding, position=1 + finding.position / 2, title=title)


def _checkpointing(judged: list[Judged]) -> Iterator[Finding]:
    groups: dict[tuple[bool, bool, str], list[Judged]] = defaultdict(list)
    for one in judged:
        layers = (path for path in lineage(one.difference.module) if is_index(last_part(path)))
        groups[isinstance(one.difference, d.Added), one.failed, next(layers, "")].append(one)
    for (added, _, _), group in groups.items():
        work = f"{count(len(group), 'operation')} {'now' if added else 'no longer'} recomputed"
        line = ("+" if added else "-", f"activation checkpointing: {work} in the backward pass")
        home = common_parent(one.difference.module for one in group)
        yield Finding(tuple(group), home, (line,), line, 1.5, title="recomputation", likeness=added)
