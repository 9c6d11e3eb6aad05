"""Compares two graphs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..canonical.engine import Rules
from ..canonical.form import canonical_snapshot
from ..graph.collector import paused
from ..graph.model import Graph
from ..graph.ops import value_refs
from ..graph.paths import matches
from ..graph.regions import cuts
from ..graph.snapshot import Snapshot
from ..graph.values import Ref
from . import inert, loose, training
from .ends import input_findings, output_findings
from .equivalence import equivalent
from .group import gather
from .inert import Relaxed
from .match import Matching
from .modules import GONE, ModuleMap
from .nodes import NodeFindings
from .numerics import numerics_findings
from .policy import NOTED, Policy
from .result import Change, Finding, Marks, Verdict, count
from .side import Side
from .state import StateMap, checkpoints_load

#: Below this share of matched nodes, two graphs of some size are called unrelated.
_RELATED = 0.25


@paused()
def compare(stored: Snapshot, live: Snapshot, policy: Policy | None = None) -> Verdict:
    """Both graphs go through today's rules first, so a new rule never breaks an old snapshot."""
    policy = policy or Policy()
    split = stored.options.split_bias or live.options.split_bias
    stored, live = (
        canonical_snapshot(replace(s, options=replace(s.options, split_bias=split)))
        for s in (stored, live)
    )
    was, now, old, new = stored.main, live.main, stored.graph, live.graph
    if stored.options.focus != live.options.focus:
        before, after = (", ".join(s.options.focus) or "the whole model" for s in (stored, live))
        line = (" ", f"the snapshot's focus: {before} -> {after}")
        # The graphs were not compared, so this may hide any change, as a removal may.
        change = Change(("interface",), ("",), (line,), True)
        loads = checkpoints_load(_within(old, live), _within(new, stored))
        return Verdict(stored, live, (change,), loads)
    modules = ModuleMap(old, new)
    state = StateMap(old, new, modules)
    forward = _Pass(old, new, modules, state, False, (bool(was.joint), bool(now.joint)))
    findings = [*state.findings(), *forward.findings]
    remarks = forward.remarks(findings)
    if was.joint and now.joint:
        joint = _Pass(was.joint, now.joint, modules, state, is_joint=True)
        unreached = state.unreached()
        explained = any(finding.kind not in NOTED for finding in findings)
        own, said = training.backward_findings(
            joint.findings, joint.matching, findings + unreached, modules
        )
        remarks += [f"{f.module or '(model)'}: {f.lines[0][1]}" for f in unreached if explained]
        findings += own if explained else own + unreached
        remarks += said
    elif was.joint or now.joint:
        how = "stored, and no longer checked" if was.joint else "checked, and not stored yet"
        findings.append(Finding("gradient", "", ((" ", f"the backward pass is {how}"),), how, 2))
    findings += numerics_findings(was, now, modules, policy)
    changes, ignored = gather(findings, live, modules, policy)
    remarks += training.collective_remarks(was, now)
    loads = checkpoints_load(old, new)
    return Verdict(
        stored, live, changes, loads, tuple(remarks) if changes else (), ignored, forward.marks()
    )


def _within(graph: Graph, other: Snapshot) -> Graph:
    """Leave out the tensors that the other graph's focus does not cover."""
    rows = graph.state.items()
    return replace(
        graph,
        state={p: e for p, e in rows if not other.options.focus or matches(p, other.options.focus)},
    )


class _Pass:
    """The comparison of one pair of node lists: the forward graphs, or the joint ones."""

    def __init__(
        self,
        old: Graph,
        new: Graph,
        modules: ModuleMap,
        state: StateMap,
        is_joint: bool = False,
        shown: tuple[bool, bool] = (False, False),
    ) -> None:
        self._shown = shown
        self._old, self._new, self._modules, self._state = old, new, modules, state
        self.matching = matching = Matching(*self._sides(inert.RULES))
        self._nodes = nodes = NodeFindings(matching)
        found = self._raw = nodes.found + output_findings(matching, nodes, modules)
        real = [finding for finding in found if finding.kind not in NOTED]
        inputs = [] if is_joint else input_findings(matching, bool(real))
        changed_inputs = any(finding.key == "inputs" for finding in inputs)
        if real and not changed_inputs and self._same_after_all(real):
            found = [_as_inert(finding) for finding in found]
        if not is_joint:
            found = self._after_branch(found)
            found = _after_inputs(inputs, found, nodes.resized) + list(self._inert_notes(found))
        self.findings = found

    def _sides(self, rules: Rules) -> tuple[Side, Side]:
        return (
            Side(Relaxed(self._old, rules, self._shown[0]), self._modules, self._state.old_key),
            Side(Relaxed(self._new, rules, self._shown[1]), str, self._state.new_key),
        )

    def _same_after_all(self, real: list[Finding]) -> bool:
        old, new = self.matching.old, self.matching.new
        if any(_about_a_result(finding) for finding in real):
            return False
        inputs = {i: j for i, j in self.matching.to_new.items() if old.nodes[i].op == "input"}
        return len(inputs) == sum(n.op == "input" for n in new.nodes) and equivalent(
            *self._sides(loose.RULES), inputs
        )

    def _after_branch(self, found: list[Finding]) -> list[Finding]:
        """If a branch went the other way, say that, and not what follows from it."""
        if not self._nodes.flipped:
            return found
        old, new = self.matching.old, self.matching.new
        flipped = self._nodes.flipped
        i, j = next((pair for pair in flipped if new.nodes[pair[1]].op == "branch"), flipped[0])
        before, after = old.feeding([i]), new.feeding([j])
        causes = [f for f in found if f.old in before or f.new in after]
        follows = tuple(f for f in found if f.old not in before and f.new not in after)
        a, b = old.nodes[i], new.nodes[j]
        tested = new.operands[j][0] if new.operands[j] else None
        what = new.line(tested.index) if isinstance(tested, Ref) else "a value"
        lines = [
            (" ", f"{what} was {a.args[1:2] and a.args[1]}, and is now {b.args[1:2] and b.args[1]}")
        ]
        steered = [finding for finding in follows if finding.kind not in NOTED]
        if not steered:
            text = "a value read into Python differs, and the operations are the same"
            return [*found, Finding("inert", b.module, ((" ", text),), text, 0, b.source)]
        lines.append((" ", f"not listed: {count(len(steered), 'difference')} following from this"))
        lines.append(
            (" ", "if the model is the same, give it inputs and weights that go the recorded way")
        )
        title = "a branch went the other way"
        return [
            Finding("compute", b.module, tuple(lines), title, -3, b.source, title, follows=follows),
            *causes,
        ]

    def _inert_notes(self, found: list[Finding]) -> Iterator[Finding]:
        if any(f.kind not in NOTED and (f.follows or f.kind == "dtype") for f in found):
            return  # Which casts are idle has changed with the dtype, or with the path taken.
        modules = self._modules
        tally = self.matching.new.draft.taken_out.copy()
        for part, times in self.matching.old.draft.taken_out.items():
            tally[replace(part, module=modules(part.module))] -= times
        busy = {finding.module for finding in found if finding.kind not in NOTED}
        for part, times in tally.items():
            module, what = part.module, _inert_text(part)
            whole = module.startswith(GONE) or (
                modules.added_root(module)
                if times > 0
                else module not in modules.new.paths and module
            )
            if times and module not in busy and not (whole and busy):
                line = (" ", f"{'added' if times > 0 else 'removed'}: {what}")
                yield Finding("inert", module.lstrip(GONE), (line,), line, 0.5)

    def remarks(self, findings: list[Finding]) -> list[str]:
        matching, remarks = self.matching, []
        sizes = len(matching.old.sequence), len(matching.new.sequence)
        if min(sizes) > 50 and len(matching.to_new) < _RELATED * min(sizes):
            remarks.append(
                f"summary: the graphs have little in common; only {len(matching.to_new):,} of "
                f"{sizes[0]:,} old and {sizes[1]:,} new nodes pair up"
            )
        absorbed = sum(len(f.follows) for f in findings if f.key == "inputs")
        if followed := self._nodes.followed + (absorbed or len(self._nodes.resized)):
            verb = "follows" if followed == 1 else "follow"
            remarks.append(f"{count(followed, 'shape or dtype change')} {verb} from the above")
        if any(finding.kind not in NOTED for finding in self._raw):
            remarks += self._lost_cuts()
        return remarks

    def _lost_cuts(self) -> list[str]:
        matching = self.matching
        remaining = {crossing for _, crossing in cuts(self._new)}
        # A cut that has only moved past a node put in behind it is still there.
        for index in sorted(remaining - matching.to_old.keys()):
            remaining.update(ref.index for ref in value_refs(self._new.nodes[index]))
        # What the model now returns is the end of the chain, and no cut.
        remaining.update(ref.index for ref in value_refs(self._new.nodes[-1]))
        kept = (matching.to_new.get(crossing) for _, crossing in cuts(self._old))
        lost = [self._new.nodes[j].name for j in kept if j is not None and j not in remaining]
        more = f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
        places = ", ".join(lost[:3]) + more
        text = f"this removes {count(len(lost), 'cut')} between regions: after {places}"
        return [text] * bool(lost)

    def marks(self) -> Marks:
        old, new = self.matching.old.nodes, self.matching.new.nodes
        real = [finding for finding in self._raw if finding.kind != "inert"]
        return Marks(
            frozenset(old[f.old].name for f in real if f.new is None and f.old is not None),
            frozenset(new[f.new].name for f in real if f.old is None and f.new is not None),
            frozenset(new[f.new].name for f in real if f.old is not None and f.new is not None),
            {old[i].name: new[j].name for i, j in self.matching.to_new.items()},
        )


def _about_a_result(finding: Finding) -> bool:
    """Whether the same call on the same operands gave another type, which numbering cannot see."""
    return finding.lines[-1][1].startswith("its result: ")


def _as_inert(finding: Finding) -> Finding:
    if finding.kind in NOTED:
        return finding
    line = (" ", "the same computation, written another way")
    return replace(finding, kind="inert", lines=(line,), key=line, title="")


def _after_inputs(
    inputs: list[Finding], found: list[Finding], resized: list[Finding]
) -> list[Finding]:
    """Other input shapes are one change, and not one for each size that follows from them."""
    retyped = [f for f in inputs if f.key == "inputs" and any("[" in text for _, text in f.lines)]
    if not retyped:
        return inputs + found
    follows = (*resized, *(f for f in found if f.sizes_only or _about_a_result(f)))
    rest = [f for f in found if not (f.sizes_only or _about_a_result(f))]
    return [replace(f, follows=follows) if f.key == "inputs" else f for f in inputs] + rest


def _inert_text(part: inert.TakenOut) -> str:
    match part:
        case inert.IdleCast(dtype=dtype):
            return f"a cast to {dtype}, which does nothing here"
        case inert.HarmlessWrite(op=op):
            return f"an in-place `{op}` on a tensor that nothing else reads"
        case inert.IdleCopy():
            return "a copy that nothing writes to"
        case inert.IdleDropout():
            return "a dropout of rate 0"
