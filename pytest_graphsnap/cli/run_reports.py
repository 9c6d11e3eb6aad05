"""Reports on the runs of two revisions: on their values, and on their models' graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

from ..diff.detect.nested_settings import unequal_settings
from ..diff.differences import RunChanged
from ..diff.judge import judge
from ..diff.policy import Policy
from ..graph.run_trace import RunTrace
from ..record.followed import paired_traces
from ..record.revision_runs import RevisionRun, RevisionRunner
from ..relations.runs.run_relation import Divergence, RunComparison, RunRelation
from ..relations.runs.source_edits import Edit, SourceEdits
from ..report.schema import Change, Effect, Line, Part, Report
from ..report.wording.words import count, listed
from .recordings import Side, judge_recordings

_MOST_SUSPECTS, _MOST_SETTINGS, _MOST_PLACES = 4, 3, 20
_UNPAIRED = (
    "was not compared: it no longer runs, and there is no telling if a new test or script "
    "continues it. Rename one at a time, in a commit that adds none."
)
_UNSTEADY = (
    "is unsteady, and was not compared: two runs of the same code differ, where {}. Take out what "
    "no seed controls, such as the time, os.urandom or a GPU kernel that is not deterministic."
)


def judge_runs(
    runner: RevisionRunner, old: RevisionRun, new: RevisionRun, policy: Policy, pages: bool = False
) -> list[Report]:
    """Return a report on each script or test, and on each snapshot. Either side may run again."""
    if not runner.is_current(old):
        old = runner.run(old.commit, "the older revision again")
    again = cache(partial(runner.run, new.commit, "it again, to tell chance from change"))
    sides = (
        Side(old.recorded),
        Side(new.recorded, again=lambda: again().recorded, followed=new.followed),
    )
    graphs = judge_recordings(*sides, policy, pages)
    relation = RunRelation(_edits(old, new), old.followed.ran, new.followed.ran)
    pairs, doubtful = paired_traces(old.followed, new.followed)
    reports = [Report(name, "error", True, f"{name} {_UNPAIRED}") for name in doubtful]
    with_ignored_change = {each.path.rpartition("/")[0] for each in graphs if each.ignored}
    for old_name, name in pairs:
        trace = new.followed.traces[name]
        is_excused = new.followed.folders[name] in with_ignored_change
        repeated = partial(_trace_of, again, name)
        found = relation.compare(old.followed.traces[old_name], trace, repeated)
        if found.divergence and (chance := _by_chance(trace, repeated(), found.divergence)):
            reports.append(Report(name, "error", True, f"{name} {_UNSTEADY.format(chance)}"))
        elif found.divergence and found.divergence.in_model and is_excused:
            spot = f"values from step {found.divergence.step} on, as an ignored module has changed"
            reports.append(Report(name, "unchanged", False, "", blind_spots=(spot,)))
        elif found.divergence:
            reports.append(_changed(name, found.divergence, relation.edits, policy))
        elif found.obstacle:
            reports.append(
                Report(name, "error", True, f"{name} was not compared: {found.obstacle}.")
            )
        else:
            spots = tuple(_limits(trace, found, relation))
            reports.append(Report(name, "unchanged", False, "computes the same", blind_spots=spots))
    first, *others = *reports, *graphs
    idle = [edit for edit in relation.edits.all if relation.first_run(edit) is None]
    spots = (f"changed lines that never ran: {_places(idle)}",) if idle else ()
    return [replace(first, blind_spots=(*first.blind_spots, *spots)), *others]


def _edits(old: RevisionRun, new: RevisionRun) -> SourceEdits:
    """Return the changed lines of the Python files, and of the other files that both runs read."""
    was, now = old.use.texts, new.use.texts
    names = {name for name in {*was, *now} if name.endswith(".py") or (name in was and name in now)}
    return SourceEdits(*({name: each[name] for name in names & each.keys()} for each in (was, now)))


def _trace_of(run: Callable[[], RevisionRun], name: str) -> RunTrace:
    return run().followed.traces.get(name, RunTrace())


def _by_chance(trace: RunTrace, again: RunTrace, seen: Divergence) -> str:
    """Return what differs in two runs of one revision, if that is no later than what was `seen`.

    Values that differ by chance do not explain other settings. Those of the whole run are step -1.
    """
    unedited = RunRelation(SourceEdits({}, {}), {}, {})
    found = unedited.compare(trace, again, lambda: RunTrace()).divergence  # There is no third run.
    if not found or (seen.settings and not found.settings) or found.step > max(seen.step, 0):
        return ""
    return found.claim + (" at {}:{}".format(*found.seen_at) if found.seen_at else "")


def _changed(name: str, found: Divergence, edits: SourceEdits, policy: Policy) -> Report:
    cause, others = next(iter(found.suspects), None), found.suspects[1:]
    lines: list[Line] = []
    if cause:
        lines += [(sign, text) for sign, text in (("-", cause.before), ("+", cause.after)) if text]
    if found.seen_at and not (cause and edits.on([found.seen_at], True) == [cause]):
        file, line = found.seen_at
        lines.append((" ", f"first seen at {file}:{line}: {edits.text(found.seen_at, True)}"))
    if found.settings:
        unequal = list(unequal_settings(*found.settings))[:_MOST_SETTINGS]
        lines += [(" ", f"{each.path}: {each.before} -> {each.after}") for each in unequal]
    if others:
        named = listed([str(each) for each in others], _MOST_SUSPECTS)
        lines.append((" ", f"or else one of the other changed lines that had run: {named}"))
    failed = judge(RunChanged(kinds=frozenset({"compute"})), None, policy).failed
    source = (cause.file, cause.line) if cause else found.seen_at
    change = Change(("compute",), (), (Part(tuple(lines)),), failed, source=source)
    summary = f"{cause}: {found.claim}" if cause else found.claim
    effect = Effect("differ", f"as a result, {found.reaches}") if found.reaches else None
    return Report(name, "changed", failed, summary, (change,), effect)


def _limits(trace: RunTrace, found: RunComparison, relation: RunRelation) -> Iterator[str]:
    """Yield how far a comparison that passed has looked."""
    steps = count(trace.steps, "step")
    if found.horizon is not None:
        yield f"values after step {found.horizon} of {steps}, which rounding had moved apart"
        if late := relation.after(found.horizon):
            yield f"changed lines that first ran after that: {_places(late)}"
    elif trace.steps > trace.followed:
        yield (
            f"operations after the first {trace.followed} of {steps}, except in lines that ran for "
            "the first time; gradients and weights were compared to the end"
        )
    if trace.cut_short:
        yield f"what follows {steps}, where --max-calls ended the run"
    elif not trace.ended:
        yield f"what follows {steps}, since the process ended without notice"
    elif trace.steps <= trace.followed and found.horizon is None:
        yield f"what this run does not reach; it was followed to its end, after {steps}"


def _places(edits: Sequence[Edit]) -> str:
    """Return "train.py:3-5, model.py:9"."""
    lines = sorted({(edit.file, edit.line) for edit in edits})
    places = []
    # In a run of consecutive lines, a line's number minus its position stays the same.
    for _, run in groupby(enumerate(lines), lambda pair: (pair[1][0], pair[1][1] - pair[0])):
        (_, (file, first)), *rest = run
        places.append(f"{file}:{first}" + (f"-{first + len(rest)}" if rest else ""))
    return listed(places, _MOST_PLACES)
