"""`graphsnap diff`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import click

from ..diff.policy import CHECKPOINT, KINDS, kinds_in
from ..report import formats, run_text
from ..report.record import Record, record_of, tally, verdict
from ..store import pairs
from ..store.settings import Tables
from . import console
from .judge import judge, settings_for

_FORMATS = ("text", *formats.FORMATS)


@click.command(short_help="Compare snapshots, and gate on what changed.")
@click.argument("paths", nargs=-1, type=console.PATH, metavar="OLD NEW | --base REV [PATH]...")
@click.option("--base", metavar="REV", help="Compare the work tree with its merge base with REV.")
@click.option(
    "--fail-on",
    multiple=True,
    metavar="KINDS",
    help=f"Fail on these kinds only, separated by commas: {', '.join(KINDS)}, or {CHECKPOINT} "
    "for any change after which checkpoints do not load.",
)
@click.option("--strict", is_flag=True, help="Fail on layout and inert changes too.")
@click.option(
    "--no-evaluate", is_flag=True, help="Run nothing, and need no torch. Every rewrite then fails."
)
@click.option(
    "--format", "kind", type=click.Choice(_FORMATS), help="Default: by --output's suffix, or text."
)
@console.output_option
@console.verbose_option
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
    if base == "":
        raise click.UsageError("--base is empty. Name a revision, such as origin/main.")
    if fail_on and strict:
        raise click.UsageError("--fail-on names every kind that fails. Leave --strict out.")
    gated = kinds_in(fail_on, "--fail-on", CHECKPOINT) if fail_on else None
    kind = console.format_for(kind, output, _FORMATS)
    colour = not output and console.has_colour()
    records: list[Record] = []
    found, tables = pairs.since(base, paths) if base else (pairs.between_paths(*paths), Tables())
    for pair in found:
        settings = settings_for(pair, tables, copies=not base)
        policy = replace(
            settings.policy(),
            strict=strict or settings.strict,
            fail_on=gated,
            evaluate=settings.evaluate and not no_evaluate,
        )
        with console.progress(f"comparing snapshot {len(records) + 1}"):
            records.append(record_of(judge(pair, policy), pages=kind == "html"))
    if kind == "text":
        text = run_text.render(records, verbose, colour)
    else:
        text = formats.render(records, kind)
    console.emit(text, output, kind)
    if output:
        console.say(f"{tally(records)}; {verdict(records)}; wrote {output}")
    errors = [record["summary"] for record in records if record["status"] == "error"]
    for message in errors if output or kind != "text" else ():
        console.complain(message)
    failed = any(record["failed"] for record in records)
    raise SystemExit(console.ERROR if errors else console.CHANGED if failed else console.PASSED)
