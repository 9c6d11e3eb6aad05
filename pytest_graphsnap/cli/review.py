"""`graphsnap review`, `accept` and `reject`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click

from ..diff.policy import Policy
from ..errors import NewerFormatError, SnapshotError
from ..gate import decide
from ..report.account import describe
from ..report.across_snapshots import decision_on
from ..report.formats import listing
from ..report.formats.questions import Questions
from ..report.schema import Report
from ..report.wording.words import count, printable
from ..store import folders, pending
from ..store.file_names import SUFFIX
from ..store.files import shown
from ..text.parse import parse
from . import console
from .show import tree_text

_ANSWERS = {"a": "accept", "r": "reject", "s": "skip", "A": "accept-all", "q": "quit"}
_QUESTION = "[a]ccept, [r]eject, [s]kip, [A] accept-all, [q]uit"
_paths = click.argument("paths", nargs=-1, type=console.PATH)


@dataclass(frozen=True)
class _Item:
    file: pending.Pending
    #: The comparison; or a description, where there is nothing to compare with.
    about: Report | str


class _Decisions:
    """Accepts and rejects one file at a time, so that a refusal stops no other."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.found = _find(paths)
        self._counts = dict.fromkeys(("accepted", "rejected", "refused"), 0)

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        """Print an error about one file, and go on."""
        try:
            yield
        except SnapshotError as error:
            self._counts["refused"] += 1
            console.complain(str(error))

    def accept(self, item: pending.Pending) -> None:
        with self.counting_refusals():
            pending.accept(item)
            self._done("accepted", item.path)

    def reject(self, path: Path) -> None:
        with self.counting_refusals():
            pending.discard_pending(path)
            self._done("rejected", path)

    def finish(self) -> None:
        counts = {**self._counts, "still pending": len(self.found) - sum(self._counts.values())}
        parts = [f"{number:,} {word}" for word, number in counts.items() if number]
        console.say(", ".join(parts) or "no snapshots are pending")
        raise SystemExit(console.ERROR if counts["refused"] else console.PASSED)

    def _done(self, word: str, path: Path) -> None:
        self._counts[word] += 1
        console.say(f"{word} {shown(path)}")


@click.command(short_help="Store the pending snapshots.")
@_paths
def accept(paths: tuple[Path, ...]) -> None:
    """Store the pending snapshots in PATHS (default: the current folder), without asking."""
    decisions = _Decisions(paths)
    for path in decisions.found:
        with decisions.counting_refusals():
            decisions.accept(pending.read_pending(path))
    decisions.finish()


@click.command(short_help="Drop the pending snapshots.")
@_paths
def reject(paths: tuple[Path, ...]) -> None:
    """Drop the pending snapshots in PATHS (default: the current folder), without asking."""
    decisions = _Decisions(paths)
    for path in decisions.found:
        decisions.reject(path)
    decisions.finish()


@click.command(short_help="Accept or reject pending snapshots one change at a time.")
@_paths
@console.verbose_option
def review(paths: tuple[Path, ...], verbose: int) -> None:
    """Step through the pending snapshots in PATHS (default: the current folder).

    A failing test leaves one. Those with the same causes are decided together.
    """
    decisions = _Decisions(paths)
    groups: dict[Hashable, list[_Item]] = defaultdict(list)
    for path in decisions.found:
        with decisions.counting_refusals(), console.progress(f"comparing {shown(path)}"):
            key, item = _examined(pending.read_pending(path))
            groups[key].append(item)
    answer, questions = "", Questions(verbose, console.has_colour())
    for number, group in enumerate(groups.values(), 1):
        if answer != "accept-all":
            same = f": the same in {count(len(group), 'snapshot')}" if group[1:] else ""
            console.say(f"=== {number} of {len(groups)}{same}", "head")
            console.emit(f"{_question(group, number, questions)}\n\n")
            answer = _ask()
        if answer == "quit":
            break
        for item in group:
            if answer == "reject":
                decisions.reject(item.file.path)
            elif answer != "skip":
                decisions.accept(item.file)
    decisions.finish()


def _find(paths: Sequence[Path]) -> list[Path]:
    """Return the snapshots' own paths. A file may be named by either of its names."""
    found: list[Path] = []
    for path in paths or [Path()]:
        file = pending.pending_path(path) if path.name.endswith(SUFFIX) else path
        if path.is_dir():
            found += _below(path, paths)
        elif file.name.endswith(pending.PENDING) and os.path.lexists(file):
            found.append(file)
        else:
            raise SnapshotError(
                f"nothing is pending at {shown(path)}. Name a folder, or a snapshot whose test "
                "has failed."
            )
    once = {folders.entry(file): Path(os.path.abspath(file)).with_suffix("") for file in found}
    return list(once.values())


def _below(folder: Path, named: Sequence[Path]) -> list[Path]:
    """Return the pending files below a folder, without those of other repositories in it."""
    found = folders.search(folder, pending.PENDING, own_tree=True)
    for other in found.repositories:
        with suppress(SnapshotError):
            left = folders.search(other, pending.PENDING, own_tree=True).files
            if left and not any(folders.real(p).is_relative_to(folders.real(other)) for p in named):
                console.say(
                    f"left {count(len(left), 'pending snapshot')} alone in {shown(other)}, which "
                    "is another work tree; name it to include it"
                )
    return found.files


def _examined(item: pending.Pending) -> tuple[Hashable, _Item]:
    """Return what a pending file has in common with those that are the same decision."""
    new = parse(item.new, shown(pending.pending_path(item.path)))
    try:
        old = None if item.old is None else parse(item.old, shown(item.path))
        head = "a new snapshot"
    except NewerFormatError:
        raise
    except SnapshotError as error:
        old, head = None, printable(f"it replaces a damaged snapshot: {error}")
    if old is None:
        tree = tree_text(new.graph, (), console.has_colour()).rstrip()
        text = "\n".join([head, "", tree, *map(printable, listing.notes(new))])
        return (head, item.new), _Item(item, text)
    # Accepting stores the whole file, so what the policy lets pass is shown too.
    report = describe(decide(old, new, Policy(strict=True)), shown(item.path))
    return decision_on(report), _Item(item, report)


def _question(group: list[_Item], number: int, questions: Questions) -> str:
    if isinstance(text := group[0].about, str):
        return "\n".join([*(printable(shown(item.file.path)) for item in group), "", text])
    return questions.text(number, [item.about for item in group if not isinstance(item.about, str)])


def _ask() -> str:
    while True:
        try:
            typed = str(click.prompt(_QUESTION)).strip()
        except click.Abort:
            raise SnapshotError(
                "no answer came, so the rest stays pending. `graphsnap accept` and "
                "`graphsnap reject` do not ask."
            ) from None
        if (answer := _ANSWERS.get(typed, typed)) in _ANSWERS.values():
            return answer
        console.say("Answer a, r, s, A or q.")
