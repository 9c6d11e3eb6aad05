"""`laws=` under the fixture."""

from __future__ import annotations

from typing import Any

from .. import api
from ..errors import CaptureError
from ..graph.model import Graph
from ..options import Parsed
from ..report.schema import Report
from ..report.wording import law_wording

__tracebackhide__ = True


class FixtureLaws:
    def __init__(self, model: Any, inputs: Any, options: Parsed) -> None:
        self._model, self._inputs, self._options = model, inputs, options
        #: What was not tried, for the summary.
        self.blind_spots: list[str] = []

    def broken(self) -> Report | None:
        """Return the report on the broken laws, if there are any.

        A project's setting also meets models that no law can be tried on, such as weightless ones.
        """
        if (chosen := self._options["laws"]) is None:
            return None
        try:
            report, self.blind_spots = api.laws_report(
                self._model, self._inputs, self._options["kwargs"], chosen
            )
        except CaptureError as error:
            if chosen.named:
                raise
            report, self.blind_spots = None, [f"laws: {str(error).partition(chr(10))[0]}"]
        return report

    def evident(self, graph: Graph) -> str:
        """Return what a first snapshot shows of laws that were not asked for."""
        if self._options["laws"]:
            return ""
        return law_wording.evident(graph, getattr(self._model, "training", None) is False)
