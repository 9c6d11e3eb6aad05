"""`graphsnap record`, `compare` and `log`, which run the project's code."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..diff.policy import Policy
from ..record import recorded
from ..report.formats import run_text
from ..report.schema import Report
from ..report.wording.run_wording import tally
from ..report.wording.words import count
from ..store import git
from ..store.files import shown
from ..store.pyproject import SettingsFinder
from . import console, gating

if TYPE_CHECKING:
    from ..record.command import Command
    from ..record.revision_runs import RevisionRun, RevisionRunner

_RUNS = "Unlike `diff`, this runs the project's code. Use it only on code that you trust."
_VERDICTS = {
    console.PASSED: "computes the same",
    console.CHANGED: "CHANGED",
    console.ERROR: "NOT COMPARED",
}


def _runs_a_command(
    short_help: str, comes_first: bool = True
) -> Callable[[Callable[..., Any]], click.Command]:
    """Return the decorator of a subcommand that runs the user's command.

    If that `comes_first` among the arguments, the options after its first word are its own.
    """

    def decorate(function: Callable[..., Any]) -> click.Command:
        function = click.option(
            "--max-calls",
            type=click.IntRange(min=1),
            metavar="N",
            help="End each process, or under pytest each test, after N model calls.",
        )(function)
        settings = {"allow_interspersed_args": not comes_first}
        return click.command(short_help=short_help, epilog=_RUNS, context_settings=settings)(
            function
        )

    return decorate


_command_argument = click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
_init_option = click.option(
    "--init", is_flag=True, help="Also fail if a weight starts from another distribution."
)
_share_option = click.option(
    "--share",
    multiple=True,
    type=click.Path(path_type=Path, exists=True),
    help="Link this into the copies, in place of copying it. What the command writes there stays.",
)


def _command(words: tuple[str, ...], max_calls: int | None) -> Command:
    from ..record.command import Command
    from ..record.signals import cleaning_up_when_killed

    click.get_current_context().with_resource(cleaning_up_when_killed())
    return Command(words, max_calls)


@_runs_a_command("Run a command, and store its model calls and training steps.")
@click.option(
    "-o", "--output", type=console.PATH, required=True, metavar="DIR", help="Where they go."
)
@_command_argument
def record(output: Path, max_calls: int | None, words: tuple[str, ...]) -> None:
    """Run COMMAND as it is, and store a snapshot of each distinct model call and training step.

    `graphsnap diff OLD NEW` compares two such folders. An earlier recording in DIR is replaced.
    """
    recorded.check_free(output)
    found = recorded.collected(_command(words, max_calls).run(Path.cwd(), os.environ))
    recorded.save(found, output)
    console.remark(f"graphsnap: recorded {count(len(found.files), 'snapshot')} in {shown(output)}")
    for reason in found.not_recorded:
        console.remark(f"not recorded: {reason}")
    for reason in found.lost or ():
        console.remark(f"could not follow {reason}; no comparison with this recording will pass")


def _runner(command: Command, shared: tuple[Path, ...], init: bool) -> RevisionRunner:
    from ..record.revision_runs import RevisionRunner

    command = replace(command, common_draws=True, starts=init)
    return RevisionRunner(git.repository_of(Path.cwd()), command, shared, console.remark)


def _policy(fail_on: tuple[str, ...], strict: bool, no_evaluate: bool) -> Policy:
    flags = gating.Flags.checked(fail_on, strict, no_evaluate)
    return flags.policy(SettingsFinder().settings_at(Path.cwd()))


@_runs_a_command("Run a command at a base revision and now, and gate on what changed.")
@click.option(
    "--base", required=True, metavar="REV", help="Compare with the merge base of HEAD and REV."
)
@gating.policy_options
@gating.report_options
@_share_option
@_init_option
@_command_argument
def compare(
    base: str,
    fail_on: tuple[str, ...],
    strict: bool,
    no_evaluate: bool,
    kind: str | None,
    output: Path | None,
    verbose: int,
    share: tuple[Path, ...],
    init: bool,
    max_calls: int | None,
    words: tuple[str, ...],
) -> None:
    """Record COMMAND at the merge base and in the work tree, and report as `diff` does.

    Both run in throwaway copies of the project, and need no stored snapshot.
    """
    from .run_reports import judge_runs

    gating.check_base(base)
    policy = _policy(fail_on, strict, no_evaluate)
    kind = gating.format_for(kind, output)
    runner = _runner(_command(words, max_calls), share, init)
    commit = runner.repository.merge_base(base)
    old = runner.run(commit, f"the base, {commit[:10]}")
    new = runner.run(None, "the work tree")
    gating.report(judge_runs(runner, old, new, policy, pages=kind == "html"), kind, output, verbose)


@_runs_a_command(
    "Run a command at each commit, and find those that changed a model.", comes_first=False
)
@gating.policy_options
@console.verbose_option
@_share_option
@_init_option
@click.argument("span", metavar="RANGE")
@_command_argument
def log(
    span: str,
    fail_on: tuple[str, ...],
    strict: bool,
    no_evaluate: bool,
    verbose: int,
    share: tuple[Path, ...],
    init: bool,
    max_calls: int | None,
    words: tuple[str, ...],
) -> None:
    """Record COMMAND at each commit of RANGE, and compare it with the one before.

    RANGE is as for `git log`, such as main~20..main. A merge counts as one commit.
    """
    from ..record.command import CommandError
    from .run_reports import judge_runs

    policy = _policy(fail_on, strict, no_evaluate)
    runner = _runner(_command(words, max_calls), share, init)
    commits = runner.repository.history(span)
    if not commits:
        raise git.GitError(f"{span!r} holds no commit. Write the older end first: main~20..main.")
    if parent := commits[0].parent:
        commits = [*runner.repository.history(f"{parent}^!"), *commits]
    last: RevisionRun | None = None
    failure: CommandError | None = None
    codes: list[int] = []
    told: set[str] = set()
    for number, commit in enumerate(commits, 1):
        title = f"{commit.id[:10]} {commit.subject}"
        if last and runner.would_repeat(last, commit.id):
            failure = None
            codes.append(console.PASSED)
            console.say(f"{title}: not run, since it changes no file that the command reads")
            continue
        try:
            run = runner.run(commit.id, f"{commit.id[:10]}, {number} of {len(commits)}")
            reports = judge_runs(runner, last, run, policy) if last else None
        except CommandError as error:
            failure = error
            console.say(f"{title}: stepped over, since {error.reason}{error.last_line()}")
            continue
        last, failure = run, None
        if reports is None:
            console.say(f"{title}: the start, with {count(len(run.recorded.files), 'snapshot')}")
        else:
            codes.append(_tell(title, reports, verbose, told))
    if failure and console.CHANGED not in codes:
        raise failure
    if not codes:
        raise git.GitError(f"the command ran at only one commit of {span!r}. Name a longer range.")
    raise SystemExit(max(codes))


def _tell(title: str, reports: list[Report], verbose: int, told: set[str]) -> int:
    """Print a commit's verdict and return its exit code. `told` collects the blind spots."""
    code = gating.exit_code(reports)
    same = code == console.PASSED
    allowed = any(r.ignored or not all(c.is_harmless for c in r.changes) for r in reports)
    verdict = "passes with allowed changes" if same and allowed else _VERDICTS[code]
    console.say(f"{title}: {verdict} ({tally(reports)})", "" if same else "head")
    spots = dict.fromkeys(spot for each in reports for spot in each.blind_spots)
    if not same or verbose:
        text = run_text.render(reports, verbose, console.has_colour())
        console.emit("".join(f"    {line}".rstrip() + "\n" for line in text.split("\n")[:-1]))
    else:
        for spot in (spot for spot in spots if spot not in told):
            console.say(f"    not covered: {spot}")
    told.update(spots)
    return code
