"""The public functions. Each imports its layers when called, so importing this is free."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable, Mapping
    from contextlib import AbstractContextManager

    from .capture.request import Request
    from .facade import Diff, Graph
    from .graph.snapshot import Snapshot

    Vary = bool | Mapping[str, bool | Iterable[int]]
    Names = str | Iterable[str] | None
    Tolerances = bool | str | float | tuple[float, float] | Mapping[str, float]

__tracebackhide__ = True


def capture(
    model: Any,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    warmup: int = 0,
    focus: Names = None,
    backward: bool | Callable[[Any], Any] = False,
    numerics: Tolerances = False,
    split_bias: bool = False,
    vary: Vary = False,
    checkpoint: Callable[[Any], Mapping[str, Any]] | None = None,
    init: bool = False,
    cost: bool = False,
    compile: bool = False,
) -> Graph:
    """Run `model` once and return its canonical graph, leaving model, inputs and RNG as they were.

    `inputs` is a tuple of positional arguments, a mapping of keyword arguments, or the one
    argument. A GraphModule or an ExportedProgram needs none. `checkpoint` is a function from the
    model to the state that is shipped, if that is not its `state_dict()`. `vary` runs it again at
    other sizes, in the other mode and in lower precision.
    """
    from dataclasses import replace

    from .capture.request import Request, Wanted
    from .diff.policy import names_in
    from .facade import Graph
    from .graph.plan import plan_in

    globs, plan = names_in(focus, "focus="), plan_in(vary, "vary=")
    request = Request.checked(
        model, inputs, kwargs, warmup, backward, numerics, split_bias, globs, checkpoint
    )
    request = replace(request, wanted=Wanted(init, cost, compile))
    if plan:
        from .capture.conditions.explore import explore

        return Graph(explore(request, plan, _recorded))
    return Graph(_recorded(request))


def _recorded(request: Request) -> Snapshot:
    from dataclasses import replace

    from .canonical.focus import focused
    from .capture.run import record

    snapshot = record(request)
    if globs := request.focus:
        first = snapshot.first_call and focused(snapshot.first_call, globs)
        whole = snapshot.spelled_out
        again = whole and (lambda: focused(whole(), globs))
        snapshot = replace(focused(snapshot, globs), first_call=first, spelled_out=again)
    return snapshot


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
    import os

    from .diff.policy import Policy, kinds_in, names_in
    from .errors import SettingsError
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


def assert_same_graph(
    a: Any,
    b: Any,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    warmup: int = 0,
    focus: Names = None,
    allow: Names = None,
    ignore: Names = None,
    strict: bool = False,
    backward: bool | Callable[[Any], Any] = False,
    numerics: Tolerances = False,
    split_bias: bool = False,
    vary: Vary = False,
    checkpoint: Callable[[Any], Mapping[str, Any]] | None = None,
    init: bool = False,
    cost: bool = False,
    compile: bool = False,
) -> None:
    """Raise AssertionError with the report unless two models have one graph on these inputs."""
    from functools import partial

    from .capture.ignored_calls import with_calls
    from .diff.policy import names_in
    from .facade import Graph

    record = partial(
        capture,
        inputs=inputs,
        kwargs=kwargs,
        warmup=warmup,
        focus=focus,
        backward=backward,
        numerics=numerics,
        split_bias=split_bias,
        vary=vary,
        checkpoint=checkpoint,
        init=init,
        cost=cost,
        compile=compile,
    )
    ignored = names_in(ignore, "ignore=")
    old = Graph(with_calls(ignored, lambda: record(a)._snapshot))
    new = Graph(with_calls(ignored, lambda: record(b)._snapshot))
    found = diff(old, new, allow=allow, ignore=ignored, strict=strict)
    if found:
        from .report.formats.logs import defused
        from .report.formats.terminal import render

        raise AssertionError(defused(render(found._verdict, more="print(diff(...).changes)")))


def weightless() -> AbstractContextManager[None]:
    """Put the parameters of models built inside on the meta device, and keep their buffers real."""
    from .capture.weightless.build import weightless

    return weightless()


def fake_world(world_size: int, rank: int = 0) -> AbstractContextManager[None]:
    """Have this process stand in for one rank. Collectives have real shapes, and move no data."""
    from .capture.distributed.world import fake_world

    return fake_world(world_size, rank)
