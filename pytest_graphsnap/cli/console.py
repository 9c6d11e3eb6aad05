"""What the commands share: exit codes, and where and how they print."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import click

from ..report.formats.logs import defused
from ..report.formats.terminal import paint
from ..report.wording.words import printable
from ..store.output import write_report
from ..store.progress import showing_progress

PASSED, CHANGED, ERROR = 0, 1, 2
_SUFFIXES = {".md": "markdown", ".json": "json", ".html": "html", ".svg": "svg", ".dot": "dot"}

PATH = click.Path(path_type=Path, readable=False)
output_option = click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    help="Write to this file instead of the terminal.",
)
verbose_option = click.option(
    "-v", "--verbose", count=True, help="Shorten less; -vv shows everything."
)


def format_for(chosen: str | None, output: Path | None, offered: Iterable[str]) -> str:
    """Return the format that was chosen, or else that of the file's suffix, or else "text"."""
    guess = _SUFFIXES.get(output.suffix.lower(), "") if output else ""
    return chosen or (guess if guess in offered else "text")


def has_colour() -> bool:
    forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    return not os.environ.get("NO_COLOR") and (forced or sys.stdout.isatty())


def say(text: str = "", style: str = "") -> None:
    """Print one line, whose control characters are shown and not obeyed."""
    emit(paint(printable(text), style, has_colour()) + "\n")


def progress(doing: str) -> AbstractContextManager[None]:
    return showing_progress(printable(doing))


def remark(text: str) -> None:
    """Print one line beside the report, which may be going into a pipe."""
    click.echo(defused(printable(text)), err=True)


def complain(message: str) -> None:
    click.echo(defused("\n".join(map(printable, f"error: {message}".split("\n")))), err=True)


def emit(text: str, output: Path | None = None, kind: str = "text") -> None:
    """Write to `output` or else print. Only printed plain text takes the terminal's encoding."""
    if output:
        write_report(output, text)
        return
    encoding = "utf-8" if kind != "text" else sys.stdout.encoding or "utf-8"
    click.echo(defused(text, kind).encode(encoding, errors="backslashreplace"), nl=False)
