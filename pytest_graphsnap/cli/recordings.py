"""Gives the gate's verdict on two recordings of a command."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ..diff.policy import Policy
from ..errors import SnapshotError
from ..gate import decide
from ..graph.paths import fold
from ..record import steadiness
from ..record.recorded import Recorded
from ..report.outcome import Outcome
from ..report.record import Record, record_of
from ..store.files import shown
from ..store.pairs import Pair, Version, paired
from ..text.parse import parse
from . import console
from .file_pairs import judge

_SEED = "Seed every generator that the program uses, as with torch.manual_seed(0), and run again."
_ADDED = "the program did not make this call, or take this step, before"


@dataclass(frozen=True)
class Side:
    recorded: Recorded
    #: What its files' names are shown under.
    folder: Path = Path()
    #: Records the same code once more.
    again: Callable[[], Recorded] | None = None

    def data(self, name: str) -> bytes | None:
        return _data(self.recorded, name)

    def scopes(self) -> set[Path]:
        """Return the folders of the scripts and the tests that ran a model."""
        return {Path(name).parent for name in self.recorded.files}

    def name_of(self, version: Version) -> str:
        return version.path.relative_to(self.folder).as_posix()


def _data(recorded: Recorded, name: str) -> bytes | None:
    return recorded.files.get(recorded.repeats.get(name, name))


def judge_recordings(old: Side, new: Side, policy: Policy, pages: bool = False) -> list[Record]:
    new = replace(new, again=new.again and cache(new.again))
    names = {*old.recorded.files, *new.recorded.files}
    # Two calls that repeat different ones now differ, though neither has a file.
    names |= {
        n
        for n, first in old.recorded.repeats.items()
        if new.recorded.repeats.get(n, first) != first
    }
    before, after = (
        {
            Path(name): Version(side.folder / name, shown(side.folder / name), data)
            for name in names
            if (data := side.data(name)) is not None
        }
        for side in (old, new)
    )
    if not before or not after:
        raise SnapshotError(
            f"there is no snapshot in {shown((new if before else old).folder)}. Record again."
        )
    records: list[Record] = []
    known = old.scopes()
    for pair in paired(before, after):
        with console.progress(f"comparing snapshot {len(records) + 1}"):
            outcome, spots = judge(pair, policy), list[str]()
            if (
                outcome.status == "added"
                and pair.new
                and Path(new.name_of(pair.new)).parent in known
            ):
                outcome = replace(outcome, failed=True, message=_ADDED)
            if outcome.failed and outcome.status != "error":
                outcome, spots = _apart_from_chance(outcome, pair, old, new, policy)
            records.append(record_of(outcome, pages=pages))
            records[-1]["blind_spots"] += spots
    records += _other_courses(old, new, policy)
    missing = dict.fromkeys([*old.recorded.not_recorded, *new.recorded.not_recorded])
    records[0]["blind_spots"] += [f"not recorded: {reason}" for reason in missing]
    return records


def _other_courses(old: Side, new: Side, policy: Policy) -> Iterator[Record]:
    """Compare what became of the optimizers after their recorded steps."""
    both = old.scopes() & new.scopes()
    for name in sorted({*old.recorded.later, *new.recorded.later}):
        was, now = (side.recorded.later.get(name) for side in (old, new))
        if was == now or Path(name).parent not in both:
            continue
        path = shown(new.folder / name)
        if new.again and new.again().later.get(name) != now:
            yield record_of(_unsteady(path, "two runs of the same code set other rates"))
            continue
        message = "its rates or its parameters change otherwise after the step that was recorded"
        record = record_of(Outcome(path, "changed", policy.fails("compute"), message=message))
        remark = f"it went on with {was or 'no change'}, and now with {now or 'no change'}"
        record["remarks"], record["warnings"] = [remark], [remark]
        yield record


def _unsteady(path: str, why: str) -> Outcome:
    message = f"{path} is unsteady, and was not compared: {why}. {_SEED}"
    return Outcome(path, "error", True, message=message)


def _apart_from_chance(
    outcome: Outcome, pair: Pair, old: Side, new: Side, policy: Policy
) -> tuple[Outcome, list[str]]:
    """What differs by chance is no change, and no pass either unless it can be left out."""

    def unsteady(why: str) -> tuple[Outcome, list[str]]:
        return _unsteady(outcome.path, why), []

    side, version = (new, pair.new) if pair.new else (old, pair.old)
    assert version
    name = side.name_of(version)
    if new.again is None:
        if outcome.diff and name in old.recorded.unseeded and name in new.recorded.unseeded:
            sides = outcome.diff.old, outcome.diff.new
            resized = name in old.recorded.resized or name in new.recorded.resized
            if resized and steadiness.have_other_sizes(*sides):
                return unsteady("its first batch had other sizes")
            if steadiness.took_other_ways(*sides):
                return unsteady("its weights or its data took it another way")
        return outcome, []
    repeated = _data(new.again(), name)
    if repeated == (pair.new and pair.new.data):
        return outcome, []
    if not (repeated and pair.new):
        return unsteady("the same code makes that call in one run and not in the next")
    if not pair.old:
        return outcome, []
    was, first, second = (parse(data, name) for data in (pair.old.data, pair.new.data, repeated))
    drawn = steadiness.unsteady_constants(first, second)
    was, first, second = (steadiness.without_values(each, drawn) for each in (was, first, second))
    if (itself := decide(first, second, policy)).failed:
        places = {module or "(model)": None for one in itself.changes for module in one.modules}
        where = f" in {', '.join(fold(places))}" if places else ""
        return unsteady(f"two runs of the same code differ{where}")
    diff = decide(was, first, policy)
    status = outcome.status if diff.changes else "unchanged"
    spots = [f"unsteady, so its values are not compared: {path}. {_SEED}" for path in sorted(drawn)]
    return replace(outcome, status=status, failed=diff.failed, diff=diff), spots
