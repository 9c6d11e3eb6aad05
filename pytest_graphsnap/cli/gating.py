"""The options and the ending that `diff`, `compare` and `log` share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import click

from ..diff.policy import CHECKPOINT, KINDS, Policy, kinds_in
from ..report.formats import documents, run_text
from ..report.schema import Report
from ..report.wording.run_wording import conclusion, tally
from ..store.pyproject import Settings
from . import console

_FORMATS = ("text", *documents.FORMATS)
_Command = Callable[..., Any]


def policy_options(command: _Command) -> _Command:
    no_evaluate = click.option(
        "--no-evaluate", is_flag=True, help="Try no rewrite, and need no torch. Each then fails."
    )
    strict = click.option("--strict", is_flag=True, help="Fail on layout and inert changes too.")
    fail_on = click.option(
        "--fail-on",
        multiple=True,
        metavar="KINDS",
        help=f"Fail on these kinds only, separated by commas: {', '.join(KINDS)}, or {CHECKPOINT} "
        "for any change after which checkpoints do not load.",
    )
    return fail_on(strict(no_evaluate(command)))


def report_options(command: _Command) -> _Command:
    described = "Default: by --output's suffix, or text."
    choice = click.option("--format", "kind", type=click.Choice(_FORMATS), help=described)
    return choice(console.output_option(console.verbose_option(command)))


@dataclass(frozen=True)
class Flags:
    gated: frozenset[str] | None
    strict: bool
    no_evaluate: bool

    @staticmethod
    def checked(fail_on: tuple[str, ...], strict: bool, no_evaluate: bool) -> Flags:
        if fail_on and strict:
            raise click.UsageError("--fail-on names every kind that fails. Leave --strict out.")
        gated = kinds_in(fail_on, "--fail-on", CHECKPOINT) if fail_on else None
        return Flags(gated, strict, no_evaluate)

    def policy(self, settings: Settings) -> Policy:
        return replace(
            settings.policy(),
            strict=self.strict or settings.strict,
            fail_on=self.gated,
            evaluate=settings.evaluate and not self.no_evaluate,
        )


def check_base(base: str | None) -> None:
    if base == "":
        raise click.UsageError("--base is empty. Name a revision, such as origin/main.")


def format_for(kind: str | None, output: Path | None) -> str:
    return console.format_for(kind, output, _FORMATS)


def exit_code(reports: Sequence[Report]) -> int:
    if any(one.status == "error" for one in reports):
        return console.ERROR
    return console.CHANGED if any(one.failed for one in reports) else console.PASSED


def report(reports: Sequence[Report], kind: str, output: Path | None, verbose: int) -> NoReturn:
    """Write the reports, and exit with the code that they call for."""
    if kind == "text":
        text = run_text.render(reports, verbose, not output and console.has_colour())
    else:
        text = documents.render(reports, kind)
    console.emit(text, output, kind)
    if output:
        console.say(f"{tally(reports)}; {conclusion(reports)}; wrote {output}")
    for one in reports if output or kind != "text" else ():
        if one.status == "error":
            console.complain(one.summary)
    raise SystemExit(exit_code(reports))
