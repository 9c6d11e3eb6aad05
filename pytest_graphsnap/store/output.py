"""Writes reports to files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..errors import GraphsnapError
from ..report.formats import github, markdown
from ..report.schema import Report
from ..report.wording.unreached import Unreached
from .file_names import SUFFIX
from .files import shown
from .pending import PENDING


def write_report(path: Path, text: str, mode: str = "wb") -> None:
    """Write in place, so that `path` may be a link, a pipe or a file that CI is watching."""
    if path.name.endswith((SUFFIX, PENDING)):
        raise GraphsnapError(f"{shown(path)} is a snapshot's name. Write the report elsewhere.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise GraphsnapError(
            f"cannot write the report {shown(path)}: {error.strerror}. Choose another path."
        ) from None


def add_to_summary(
    path: Path, reports: Sequence[Report], unreached: Unreached | None = None
) -> None:
    """Append to a GitHub job summary, in the room that others have left."""
    room = github.SUMMARY_BYTES - (path.stat().st_size if path.is_file() else 0)
    text = "\n" + markdown.render(reports, unreached, room - 1)
    if len(text.encode()) > room:
        raise GraphsnapError("the job summary is full. Write a report to a file instead.")
    write_report(path, text, "ab")
