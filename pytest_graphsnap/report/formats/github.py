"""Annotations for GitHub Actions, as workflow commands."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..across_snapshots import noteworthy
from ..schema import Report
from ..wording.change_wording import where
from ..wording.words import count, listed, printable, source_path
from .logs import defused

#: GitHub rejects a step's summary beyond 1 MiB, and shows ten annotations of a level per step.
SUMMARY_BYTES = 2**20
_MOST_OF_A_LEVEL = 10
#: The runner cuts a message off at 4,096 characters, and a title has at most 255.
_MOST_CHARACTERS = 4000
_MOST_TITLE = 255


@dataclass(frozen=True)
class _Annotation:
    level: str
    file: str
    line: int
    title: str
    body: str


def commands(reports: Sequence[Report], root: Path) -> list[str]:
    """Return a command for each change: an error if it fails, a notice if not.

    GitHub places an annotation by its path from the repository's `root`.
    """
    found: dict[_Annotation, list[str]] = {}
    for report in noteworthy(reports):
        for annotation in _of(report, source_path(os.path.abspath(report.path), root)):
            found.setdefault(annotation, []).append(printable(report.test or report.path))
    lines = []
    for level in ("error", "notice"):
        alike = [annotation for annotation in found if annotation.level == level]
        room = _MOST_OF_A_LEVEL - (len(alike) > _MOST_OF_A_LEVEL)
        lines += [_command(annotation, found[annotation]) for annotation in alike[:room]]
        if alike[room:]:
            more = count(len(alike) - room, "more change")
            lines.append(f"::{level} title=graphsnap::{more}; see the job summary")
    return lines


def _of(report: Report, snapshot: str) -> Iterator[_Annotation]:
    for change in report.changes:
        file, line = change.source or (snapshot, 1)
        level = "error" if change.failed and report.failed else "notice"
        title = f"graph changed: {where(change.modules)} ({', '.join(change.kinds)})"
        body = "\n".join(f"{sign} {printable(text)}" for sign, text in change.with_effect())
        yield _Annotation(level, file, line, title, body)
    if report.failed and not report.changes:
        body = "\n".join(map(printable, report.summary.splitlines()))
        yield _Annotation("error", snapshot, 1, "graphsnap", body)


def _command(annotation: _Annotation, tests: list[str]) -> str:
    message = defused(f"in {listed(tests, 1)}\n{annotation.body}")
    if len(message) > _MOST_CHARACTERS:
        message = f"{message[:_MOST_CHARACTERS]}\n... see the job summary"
    title = _property(defused(printable(annotation.title))[:_MOST_TITLE])
    place = f"file={_property(printable(annotation.file))},line={annotation.line}"
    return f"::{annotation.level} {place},title={title}::{_data(message)}"


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
