"""The public functions. Each imports its layers when called, so importing this is quick."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any, Unpack

from .diff.policy import Policy, kinds_in, names_in
from .errors import CaptureError, SettingsError
from .options import (
    CaptureOptions,
    CompareOptions,
    EquivalenceOptions,
    LawOptions,
    Names,
    ParallelOptions,
    Parsed,
    parsed,
    takes,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from contextlib import AbstractContextManager

    from .capture.request import Request
    from .facade import Diff, Graph
    from .graph.snapshot import Snapshot
    from .relations.laws.law import Chosen
    from .report.schema import Report

__tracebackhide__ = True


@takes(CaptureOptions)
def capture(model: Any, inputs: Any = (), **options: Unpack[CaptureOptions]) -> Graph:
    """Run `model` once and return its canonical graph, leaving model, inputs and RNG as they were.

    `inputs` is a tuple of positional arguments, a mapping of keyword arguments, or the one
    argument. A GraphModule or an ExportedProgram needs none. `CaptureOptions` describes the rest.
    """
    return graph_of(model, inputs, parsed(CaptureOptions, options))


def graph_of(model: Any, inputs: Any, options: Parsed) -> Graph:
    """Record a model, with options that are already parsed."""
    from .capture.ignored_calls import with_calls
    from .capture.request import Request
    from .facade import Graph

    request = Request.of(model, inputs, options)

    def record() -> Snapshot:
        if not options["vary"]:
            return _recorded(request)
        from .capture.conditions.explore import explore

        return explore(request, options["vary"], _recorded)

    return Graph(with_calls(options.get("ignore", ()), record))


def _recorded(request: Request) -> Snapshot:
    from .capture.run import record

    return _focused(record(request), request.focus) if request.focus else record(request)


def _focused(snapshot: Snapshot, focus: tuple[str, ...]) -> Snapshot:
    from .canonical.focus import focused
    from .text.older.other_runs import in_other_runs

    return in_other_runs(focused(snapshot, focus), lambda other: _focused(other, focus))


def load(path: str | os.PathLike[str]) -> Graph:
    """Read a snapshot file without executing it."""
    from .facade import Graph
    from .store.files import load

    return Graph(load(path))


def diff(
    old: Graph | str | os.PathLike[str],
    new: Graph | str | os.PathLike[str],
    *,
    allow: Names = None,
    ignore: Names = None,
    strict: bool = False,
) -> Diff:
    """Compare two graphs or snapshot files. The result is true if the gate would fail."""
    from .facade import Diff, Graph
    from .gate import decide

    policy = Policy(kinds_in(allow, "allow="), names_in(ignore, "ignore="), strict)
    for side in (old, new):
        if not isinstance(side, Graph | str | os.PathLike):
            raise SettingsError(
                f"diff() takes graphs or paths, not a {type(side).__name__}. "
                "Use capture() on a model first, or assert_same_graph()."
            )
    before, after = (side if isinstance(side, Graph) else load(side) for side in (old, new))
    return Diff(decide(before._snapshot, after._snapshot, policy))


@takes(CompareOptions)
def assert_same_graph(
    a: Any, b: Any, inputs: Any = (), *, strict: bool = False, **options: Unpack[CompareOptions]
) -> None:
    """Raise AssertionError with the report unless two models have one graph on these inputs.

    The options are those of `capture` and `diff`.
    """
    chosen = parsed(CompareOptions, options)
    old, new = graph_of(a, inputs, chosen), graph_of(b, inputs, chosen)
    found = diff(old, new, allow=chosen["allow"], ignore=chosen["ignore"], strict=strict)
    if found:
        from .report.formats.logs import defused
        from .report.formats.terminal import render

        raise AssertionError(defused(render(found._report, more="print(diff(...).changes)")))


@takes(EquivalenceOptions)
def assert_equivalent(
    reference: Any, other: Any, inputs: Any = (), **options: Unpack[EquivalenceOptions]
) -> None:
    """Raise AssertionError unless two modules or callables compute the same, and say where not.

    Both run in float64 on random weights, and are left as they were. `inputs` is as for `capture`,
    and `EquivalenceOptions` describes the rest.
    """
    chosen = parsed(EquivalenceOptions, options)
    from .relations.port.equivalence import Equivalence
    from .report.live_report import failure, port_report
    from .report.wording import port_wording
    from .store.progress import showing_progress

    with showing_progress("comparing with the reference"):
        how = (chosen[name] for name in ("kwargs", "weights", "backward", "tolerance"))
        answer = Equivalence(reference, other, inputs, *how).answer(chosen["vary"])
    if answer.mismatch:
        raise failure(port_report(answer))
    for remark in port_wording.remarks(answer):
        warnings.warn(f"assert_equivalent: {remark}", stacklevel=2)


@takes(ParallelOptions)
def assert_parallel(
    model: Any,
    parallelize: Callable[[Any], Any],
    inputs: Any = (),
    *,
    world_size: int,
    **options: Unpack[ParallelOptions],
) -> None:
    """Raise AssertionError unless a model computes the same on `world_size` ranks as on one.

    The ranks are CPU processes that this starts and ends. On each, `parallelize` gets a copy of the
    model inside a process group, and returns what to call with the whole input.
    """
    chosen = parsed(ParallelOptions, options)
    if type(world_size) is not int or world_size < 1:
        raise SettingsError(f"world_size= takes a number of ranks, 1 or more, not {world_size!r}.")
    from .relations.parallel.sharding_check import ShardingCheck
    from .report.live_report import failure, live_report
    from .report.wording import parallel_wording
    from .store.progress import showing_progress

    with showing_progress(f"comparing {world_size} ranks with one"):
        how = (chosen[name] for name in ("kwargs", "backward", "tolerance"))
        answer = ShardingCheck(model, parallelize, inputs, world_size, *how).answer()
    if found := answer.mismatch:
        headline, lines = parallel_wording.headline(found), parallel_wording.lines(answer)
        runs = {"the ranks": found.other, "the reference": found.reference}
        raise failure(live_report("assert_parallel", headline, lines, runs, "sharding"))
    for remark in parallel_wording.remarks(answer):
        warnings.warn(f"assert_parallel: {remark}", stacklevel=2)


@takes(LawOptions)
def assert_laws(model: Any, inputs: Any = (), **options: Unpack[LawOptions]) -> None:
    """Raise AssertionError if a model breaks a law, such as that rows of a batch are independent.

    It runs in float64 on random weights, and is left as it was.
    """
    chosen = parsed(LawOptions, options)
    if chosen["laws"] is None:
        raise SettingsError("laws= turns every law off. Name one, or leave the option out.")
    from .report.live_report import failure

    report, remarks = laws_report(model, inputs, chosen["kwargs"], chosen["laws"])
    if report:
        raise failure(report)
    for remark in remarks:
        warnings.warn(f"assert_laws: {remark}", stacklevel=2)


def laws_report(
    model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, chosen: Chosen
) -> tuple[Report | None, list[str]]:
    """Return the report on the broken laws, or else None and warnings about what was not tried."""
    from .relations.laws.try_laws import try_laws
    from .report.live_report import live_report
    from .report.wording import law_wording
    from .store.progress import showing_progress

    with showing_progress("trying the laws"):
        answer = try_laws(model, inputs, kwargs, chosen)
    if breaches := answer.breaches:
        runs = {one.law.value: one.place for one in breaches}
        headline, lines = law_wording.headline(breaches), law_wording.lines(breaches)
        return live_report("assert_laws", headline, lines, runs, "compute"), []
    none_tried = len(answer.untried) == len(chosen.excused)  # That has a key for each chosen law.
    for law, obstacle in answer.untried.items():
        if law in chosen.named or none_tried:
            raise CaptureError(law_wording.untried(law, obstacle))
    return None, list(law_wording.remarks(answer))


def weightless() -> AbstractContextManager[None]:
    """Put the parameters of models built inside on the meta device, and keep their buffers real."""
    from .capture.weightless.build import weightless

    return weightless()


def fake_world(world_size: int, rank: int = 0) -> AbstractContextManager[None]:
    """Run as one rank of a fake process group. Collectives have real shapes, and move no data."""
    from .capture.distributed.world import fake_world

    return fake_world(world_size, rank)
