"""Compares two recordings of a command, apart from what differs by chance."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..diff.detect.nested_settings import unequal_settings
from ..diff.differences import CallAdded, CourseChanged
from ..diff.judge import judge
from ..diff.policy import Policy
from ..diff.seen_elsewhere import in_view_of, verified_calls
from ..diff.verdict import Verdict
from ..errors import SnapshotError
from ..gate import decide
from ..graph.snapshot import Snapshot
from ..record import steadiness
from ..record.followed import Followed
from ..record.recorded import Recorded
from ..report.account import describe
from ..report.pictures.page import with_page
from ..report.schema import Report
from ..report.wording.change_wording import where
from ..store.files import shown
from ..store.pairs import Pair, paired
from ..store.renames import Version
from ..text.parse import parse
from . import console
from .file_pairs import compare_pair

_SEED = "Seed every generator that the program uses, as with torch.manual_seed(0), and run again."
_ADDED = "the program did not make this call, or take this step, before"
_COURSE = "its rates or its parameters change otherwise after the step that was recorded"
_Subject = Verdict | Snapshot | None


@dataclass(frozen=True)
class Side:
    """The old or the new recording."""

    recorded: Recorded
    #: What its files' names are shown under.
    folder: Path = Path()
    #: Returns a second recording of the same code, which is made when it is first asked for.
    again: Callable[[], Recorded] | None = None
    #: Given if its values are compared too. They show whether a new call has any effect.
    followed: Followed | None = None

    @cached_property
    def scopes(self) -> set[Path]:
        """The folders of the scripts and the tests that ran a model."""
        return {Path(name).parent for name in self.recorded.files}

    def scope_of(self, version: Version) -> Path:
        return version.path.relative_to(self.folder).parent

    def name_of(self, version: Version) -> str:
        return version.path.relative_to(self.folder).as_posix()


class _Unsteady(Exception):
    """Two sides differ by chance, so they cannot be compared. Its message says how."""

    def report(self, path: str) -> Report:
        return Report(
            path, "error", True, f"{path} is unsteady, and was not compared: {self}. {_SEED}"
        )


def _data(recorded: Recorded, name: str) -> bytes | None:
    return recorded.files.get(recorded.repeats.get(name, name))


def judge_recordings(old: Side, new: Side, policy: Policy, pages: bool = False) -> list[Report]:
    """Return a report on each snapshot. `pages` adds what only the HTML format shows."""
    reports: list[Report] = []
    verified: set[Hashable] = set()
    failing: dict[int, Verdict] = {}
    for at, pair in enumerate(_pairs(old, new)):
        with console.progress(f"comparing snapshot {at + 1}"):
            report, subject = _judge_pair(pair, old, new, policy)
            reports.append(with_page(report, subject) if pages else report)
        if new.followed and isinstance(subject, Verdict):  # Its values are a second check.
            verified |= verified_calls(subject.first)
            if subject.failed:
                failing[at] = subject
    for at, verdict in failing.items():
        verdict = replace(verdict, first=in_view_of(verified, verdict.first, policy))
        if not verdict.failed:
            was, now = reports[at], describe(verdict, reports[at].path)
            now = replace(
                now, status=was.status, renamed_from=was.renamed_from, blind_spots=was.blind_spots
            )
            reports[at] = with_page(now, verdict) if pages else now
    missing = dict.fromkeys([*old.recorded.not_recorded, *new.recorded.not_recorded])
    spots = (*reports[0].blind_spots, *(f"not recorded: {reason}" for reason in missing))
    reports[0] = replace(reports[0], blind_spots=spots)
    return [*reports, *_later_changes(old, new, policy), *_not_followed(old.recorded, new.recorded)]


def _judge_pair(pair: Pair, old: Side, new: Side, policy: Policy) -> tuple[Report, _Subject]:
    report, subject = compare_pair(pair, policy, new.followed.located if new.followed else None)
    is_added = report.status == "added" and not new.followed
    if pair.new and is_added and new.scope_of(pair.new) in old.scopes:
        failed = judge(CallAdded(), None, policy).failed
        report = replace(report, failed=failed, summary=_ADDED)
    if not report.failed or report.status == "error":
        return report, subject
    try:
        return _apart_from_chance(report, subject, pair, old, new, policy)
    except _Unsteady as why:
        return why.report(report.path), None


def _not_followed(old: Recorded, new: Recorded) -> Iterator[Report]:
    """Yield an error for each step or process that was not followed, where both sides note them."""
    if old.lost is not None and new.lost is not None:
        for text in dict.fromkeys([*old.lost, *new.lost]):
            yield Report(text.partition(": ")[0], "error", True, f"could not follow {text}.")


def _pairs(old: Side, new: Side) -> Iterable[Pair]:
    names = {*old.recorded.files, *new.recorded.files}
    # Two calls that repeat different ones now differ, though neither has a file.
    repeats = old.recorded.repeats.items()
    names |= {name for name, first in repeats if new.recorded.repeats.get(name, first) != first}
    before, after = (
        {
            Path(name): Version(side.folder / name, shown(side.folder / name), data)
            for name in names
            if (data := _data(side.recorded, name)) is not None
        }
        for side in (old, new)
    )
    if not before or not after:
        empty = new if before else old
        raise SnapshotError(f"there is no snapshot in {shown(empty.folder)}. Record again.")
    return paired(before, after)


def _later_changes(old: Side, new: Side, policy: Policy) -> Iterator[Report]:
    """Yield a report on each optimizer whose rates or parameters go another way after its step."""
    for name in sorted({*old.recorded.later, *new.recorded.later}):
        was, now = (side.recorded.later.get(name) for side in (old, new))
        if was == now or Path(name).parent not in old.scopes & new.scopes:
            continue
        path = shown(new.folder / name)
        sides = ({"later changes": text.split("; ") if text else []} for text in (was, now))
        found = unequal_settings(*sides)
        lines = tuple(f"{o.path}: {o.before or 'none'} -> {o.after or 'none'}" for o in found)
        failed = judge(CourseChanged(kinds=frozenset({"compute"})), None, policy).failed
        yield Report(path, "changed", failed, _COURSE, warnings=lines)


def _apart_from_chance(
    report: Report, subject: _Subject, pair: Pair, old: Side, new: Side, policy: Policy
) -> tuple[Report, _Subject]:
    """Compare a failing pair without what differs by chance. Raises if that cannot be left out."""
    side, version = (new, pair.new) if pair.new else (old, pair.old)
    assert version
    name = side.name_of(version)
    if new.again is None:
        if isinstance(subject, Verdict):
            _require_no_chance(name, old.recorded, new.recorded, subject)
        return report, subject
    repeated = _data(new.again(), name)
    if repeated == (pair.new and pair.new.data):
        return report, subject
    if not (repeated and pair.new):
        raise _Unsteady("the same code makes that call in one run and not in the next")
    if not pair.old:
        return report, subject
    was, first, second = (parse(data, name) for data in (pair.old.data, pair.new.data, repeated))
    drawn = steadiness.unsteady_constants(first, second)
    was, first, second = (steadiness.without_values(each, drawn) for each in (was, first, second))
    if (itself := decide(first, second, policy)).failed:
        modules = (module for change in describe(itself).changes for module in change.modules)
        raise _Unsteady(f"two runs of the same code differ in {where(modules, whole=True)}")
    verdict = decide(was, first, policy)
    steady = describe(verdict, report.path)
    spots = (f"unsteady, so its values are not compared: {path}. {_SEED}" for path in sorted(drawn))
    steady = replace(
        steady, renamed_from=report.renamed_from, blind_spots=(*steady.blind_spots, *spots)
    )
    return replace(steady, status=report.status) if steady.changes else steady, verdict


def _require_no_chance(name: str, old: Recorded, new: Recorded, verdict: Verdict) -> None:
    """Raise if neither side set a seed, and they differ in batch sizes or in branches taken."""
    if name in old.unseeded and name in new.unseeded:
        resized = name in old.resized or name in new.resized
        if resized and steadiness.have_other_sizes(verdict.old, verdict.new):
            raise _Unsteady("its first batch had other sizes")
        if steadiness.took_other_ways(verdict.old, verdict.new):
            raise _Unsteady("its weights or its data took it another way")
