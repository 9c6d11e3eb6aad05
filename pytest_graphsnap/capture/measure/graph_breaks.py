"""torch.compile's graph breaks, for `compile=`. Only Dynamo runs, so no compiler is needed."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from traceback import FrameSummary
from typing import Any

import torch

from ...errors import CaptureError
from ...graph.measures import Break, Compilation
from ...graph.node import Source
from ...graph.paths import natural, within, without_indices
from ..listener import Listener
from ..model.holdings import Holdings
from ..pytorch import dynamo
from ..pytorch.frames import is_users
from ..tape.output_structure import exhausted

__tracebackhide__ = True
_LONGEST_LINE, _LONGEST_CAUSE = 100, 400


def on_meta() -> CaptureError:
    return CaptureError(
        "`compile=` runs the model under torch.compile, which needs real values, and this model or "
        "its inputs have tensors on the meta device. Pass `compile=False` here, and use it on a "
        "small configuration with real weights: its breaks are the same."
    )


def used_up() -> CaptureError:
    return CaptureError(
        "`compile=` runs the model a second time, and an iterator among its inputs is used up by "
        "then. Pass a list in its place, or `compile=False`."
    )


def _call(model: Any, args: Any, kwargs: Any) -> Any:
    """Call the model. Dynamo would skip one of torch's own modules if it were compiled directly."""
    return model(*args, **kwargs)


class BreakFinder:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings, self._graphs = holdings, 0
        self._seen: dict[Source | None, list[Break]] = {}

    def run(self, model: Any, args: Any, kwargs: Any, guard: Listener) -> Compilation:
        """Run the model under torch.compile and return its breaks. `guard` is told of writes."""
        if why := dynamo.obstacle():
            raise CaptureError(f"`compile=` cannot work: {why}, or pass `compile=False`.")
        backend = self._backend()

        def announce(tensor: torch.Tensor) -> None:
            guard.met_tensor(tensor)
            guard.before_write(tensor, True)

        try:
            with (
                warnings.catch_warnings(action="ignore"),
                dynamo.borrowed(backend),
                dynamo.without_our_hooks(),
                dynamo.hearing_breaks(self._on_break),
                dynamo.announcing_writes(announce),
            ):
                exhausted(torch.compile(_call, backend=backend, dynamic=False)(model, args, kwargs))
        except Exception as error:  # The same call has just run without torch.compile.
            cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:_LONGEST_CAUSE]
            raise CaptureError(
                f"`compile=` cannot work, since torch.compile fails on this model: "
                f"{type(error).__name__}: {cause}\nRun `torch.compile(model, "
                'backend="eager")` to see all of the error and mend it, or pass `compile=False`.'
            ) from error
        breaks = [one for same in self._seen.values() for one in _innermost(same)]
        return Compilation(tuple(sorted(breaks, key=lambda one: natural(one.module))), self._graphs)

    def _backend(self) -> Callable[..., Any]:
        def counting(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            def run(*args: Any) -> Any:
                self._graphs += 1
                return graph.forward(*args)

            return run

        return counting

    def _on_break(self, stack: list[FrameSummary], reason: str) -> None:
        frame = next((frame for frame in reversed(stack) if is_users(frame.filename)), None)
        source = frame and (frame.filename, frame.lineno or 0)
        code = ((frame and frame.line) or "")[:_LONGEST_LINE]
        known = (self._holdings.modules.get(id(module)) for module in dynamo.running_modules())
        module = next((paths[0] for _, paths in filter(None, known)), "")
        self._seen.setdefault(source, []).append(Break(module, code, reason, source))


def _innermost(heard: list[Break]) -> list[Break]:
    """Keep one line's breaks in the innermost modules only, and in one layer of each stack."""
    modules = {one.module for one in heard}
    found: dict[str, Break] = {}
    for one in heard:
        if not any(within(other, one.module) for other in modules - {one.module}):
            found.setdefault(without_indices(one.module), one)
    return list(found.values())
