"""`graphsnap diff`."""

from __future__ import annotations

from pathlib import Path

import click

from ..record import recorded
from ..report.pictures.page import with_page
from ..report.schema import Report
from ..store import pairs
from ..store.pyproject import SettingsFinder
from . import console, gating
from .file_pairs import compare_pair
from .recordings import Side, judge_recordings


@click.command(short_help="Compare snapshots, and gate on what changed.")
@click.argument("paths", nargs=-1, type=console.PATH, metavar="OLD NEW | --base REV [PATH]...")
@click.option("--base", metavar="REV", help="Compare the work tree with its merge base with REV.")
@gating.policy_options
@gating.report_options
def diff(
    paths: tuple[Path, ...],
    base: str | None,
    fail_on: tuple[str, ...],
    strict: bool,
    no_evaluate: bool,
    kind: str | None,
    output: Path | None,
    verbose: int,
) -> None:
    """Compare two snapshot files or two folders, or the work tree with a git revision.

    An added snapshot passes, a renamed one is compared, and a removed one always fails.
    """
    if base is None and len(paths) != 2:
        raise click.UsageError("give two files or two folders, or --base REV.")
    gating.check_base(base)
    flags = gating.Flags.checked(fail_on, strict, no_evaluate)
    kind = gating.format_for(kind, output)
    if not base and all(map(recorded.is_recording, paths)):
        settings = SettingsFinder().settings_at(*paths[::-1], Path.cwd())
        old, new = (Side(recorded.load(path), path) for path in paths)
        judged = judge_recordings(old, new, flags.policy(settings), pages=kind == "html")
        gating.report(judged, kind, output, verbose)
    reports: list[Report] = []
    found, tables = (
        pairs.since(base, paths) if base else (pairs.between_paths(*paths), SettingsFinder())
    )
    for pair in found:
        # A snapshot takes its own project's settings, as its test does. A named file may be a copy
        # in no project, and then takes the other side's or the current folder's.
        folders = [version.path.parent for version in (pair.new, pair.old) if version]
        starts = folders[:1] if base else [*folders, Path.cwd()]
        policy = flags.policy(tables.settings_at(*starts))
        with console.progress(f"comparing snapshot {len(reports) + 1}"):
            report, subject = compare_pair(pair, policy)
            reports.append(with_page(report, subject) if kind == "html" else report)
    gating.report(reports, kind, output, verbose)
