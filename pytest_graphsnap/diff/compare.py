"""Compares two snapshots: match, detect, explain, judge."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..canonical.form import canonical_snapshot
from ..graph.collector import paused
from ..graph.conditions import Condition, When
from ..graph.model import Graph
from ..graph.paths import matches
from ..graph.snapshot import Snapshot
from ..verify.answer import Answer, Reason, Unknown
from .detect import (
    callers,
    consequences,
    idle_parts,
    interface_diff,
    measure_diff,
    numerics_diff,
    state_diff,
    step_diff,
)
from .detect.node_diff import NodeDifferences
from .differences import Difference, FocusChanged, NodeDifference, Part, PartCameOrWent
from .effects import outputs_of
from .evidence import Evidence
from .explain import backward_pass
from .explain.evaluator import Evaluator
from .explain.inherited import following_sizes
from .explain.rewrites import Regions
from .inert import Relaxed
from .judge import Judged, Status, judge
from .match.matching import Matching
from .match.module_map import ModuleMap
from .match.side import Side
from .match.tensor_map import TensorMap
from .policy import Policy


@dataclass(frozen=True, repr=False)
class Comparison:
    #: Both in today's canonical form.
    old: Snapshot
    new: Snapshot
    judged: tuple[Judged, ...]
    #: None where only a load hook can say.
    checkpoints_load: bool | None
    outputs: Answer
    modules: ModuleMap
    #: Of the forward graphs; None if they were not compared.
    matching: Matching | None = None

    @property
    def failed(self) -> bool:
        return any(one.failed for one in self.judged)

    def real_in_forward(self) -> list[NodeDifference]:
        """Return the forward graphs' own differences that are of a kind which fails by default."""
        real = (o.difference for o in self.judged if o.is_real and o.status is not Status.EXPLAINED)
        return [o for o in real if isinstance(o, NodeDifference) and o.matching is self.matching]


@paused()
def compare(
    old: Snapshot, new: Snapshot, policy: Policy, evaluator: Evaluator | None = None
) -> Comparison:
    """Judge the differences between the first recordings of two snapshots.

    Both go through today's rules first, so a new rule never breaks an old snapshot.
    Comparisons that are given one `evaluator` share its budget and its answers.
    """
    split = old.options.split_bias or new.options.split_bias
    old, new = (
        canonical_snapshot(replace(side, options=replace(side.options, split_bias=split)))
        for side in (old, new)
    )
    modules = ModuleMap(old.graph, new.graph)
    if old.options.focus != new.options.focus:
        focus = FocusChanged(
            kinds=frozenset({"interface"}), before=old.options.focus, after=new.options.focus
        )
        loads = state_diff.checkpoints_load(_within(old, new), _within(new, old))
        judged = (judge(focus, None, policy),)
        return Comparison(old, new, judged, loads, Unknown(Reason.NOT_COMPARED), modules)
    recordings = _Recordings(old, new, modules, policy, evaluator or Evaluator(policy.evaluate))
    found = tuple(judge(one, recordings.evidence.get(one), policy) for one in recordings.found)
    if not any(one.failed for one in found):
        found += tuple(judge(one, None, policy) for one in recordings.consequences)
    outputs = outputs_of(found, recordings.regions.measure_outputs)
    loads = state_diff.checkpoints_load(old.graph, new.graph)
    return Comparison(old, new, found, loads, outputs, modules, recordings.matching)


def _within(snapshot: Snapshot, other: Snapshot) -> Graph:
    """Leave out the tensors that the other snapshot's focus does not cover."""
    focus, rows = other.options.focus, snapshot.graph.state.items()
    return replace(snapshot.graph, state={p: e for p, e in rows if not focus or matches(p, focus)})


class _Recordings:
    """The differences between the first recordings of two snapshots, and the evidence on them."""

    def __init__(
        self, old: Snapshot, new: Snapshot, modules: ModuleMap, policy: Policy, evaluator: Evaluator
    ) -> None:
        self._modules, self._policy, self._evaluator = modules, policy, evaluator
        was, now = old.main, new.main
        self._tensors = tensors = TensorMap(was.forward, now.forward, modules)
        both_joint = bool(was.joint and now.joint)
        self.matching = matching = self._match(was.forward, now.forward, both_joint)
        nodes = NodeDifferences(matching, policy)
        outputs = interface_diff.Outputs(nodes, modules)
        self.found: list[Difference] = [
            *state_diff.differences(tensors, modules),
            *interface_diff.input_differences(matching),
            *nodes.found,
            *outputs.found,
            *callers.differences(nodes, was.measures, now.measures),
            *idle_parts.differences(matching, modules),
        ]
        #: Not looked for until all else has passed, since their causes tell more.
        self.consequences = consequences.differences(nodes, outputs, self.found, policy)
        self.evidence: dict[Difference, Evidence] = {**following_sizes(self.found)}
        self.regions = Regions(nodes, outputs, evaluator, both_joint)
        self.evidence |= self.regions.evidence_on(self.found, new.live)
        if was.joint and now.joint:
            self._add_backward(was.joint, now.joint)
        elif was.joint or now.joint:
            kinds = frozenset({"gradient"})
            self.found.append(PartCameOrWent(kinds=kinds, part=Part.BACKWARD, added=not was.joint))
        elif was.condition == Condition(When.TRAIN):
            self.found += state_diff.reach_differences(tensors)
        self.found += numerics_diff.differences(was, now, modules)
        self.found += measure_diff.differences(was.measures, now.measures, modules, tensors)
        self.found += step_diff.differences(was, now, tensors, policy)

    def _match(self, old: Graph, new: Graph, with_joint: bool = False) -> Matching:
        return Matching(
            Side(Relaxed(old, with_joint=with_joint), self._modules, self._tensors.old_key),
            Side(Relaxed(new, with_joint=with_joint), str, self._tensors.new_key),
        )

    def _add_backward(self, old: Graph, new: Graph) -> None:
        nodes = NodeDifferences(self._match(old, new), self._policy, is_joint=True)
        outputs = interface_diff.Outputs(nodes, self._modules)
        found = [*nodes.found, *outputs.found]
        mirror = backward_pass.Mirror(self.matching, self.found, self.evidence, self._modules)
        evidence: dict[Difference, Evidence] = {**mirror.explained(found)}
        rest = [one for one in found if one not in evidence]
        evidence |= Regions(nodes, outputs, self._evaluator, with_joint=False).evidence_on(rest)
        self.evidence |= evidence | backward_pass.respelled(rest, evidence)
        self.found += [*state_diff.reach_differences(self._tensors), *found]
