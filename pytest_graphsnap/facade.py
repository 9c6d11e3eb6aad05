"""The public `Graph` and `Diff`. They stand above the layers, so that none imports upwards."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from .diff.verdict import Verdict
from .graph.model import Gap
from .graph.node import Node
from .graph.regions import Region, regions
from .graph.snapshot import Recording, Snapshot
from .report.account import describe
from .report.formats.terminal import render
from .report.schema import Change, Report, ordered_kinds
from .report.wording.results_wording import outputs_word
from .text.write import write

if TYPE_CHECKING:
    import torch.fx


@dataclass(frozen=True, repr=False)
class Graph:
    """The operations of one run, in canonical order."""

    _snapshot: Snapshot

    @cached_property
    def code(self) -> str:
        """The text of the snapshot file."""
        return write(self._snapshot)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self._snapshot.graph.nodes

    @cached_property
    def gaps(self) -> tuple[Gap, ...]:
        """What capture could not see of the first recording, and the gate does not cover."""
        return self._snapshot.main.gaps()

    @cached_property
    def joint(self) -> Graph | None:
        """The forward and backward passes at ATen level, with `backward=`."""
        joint = self._snapshot.main.joint
        return Graph(replace(self._snapshot, recordings=(Recording(joint),))) if joint else None

    def regions(self, common: Iterable[str] | None = None) -> tuple[Region, ...]:
        """Cut the graph wherever one activation crosses; `common` values do not block a cut."""
        return regions(self._snapshot.graph, common)

    def to_fx(self, model: object) -> torch.fx.GraphModule:
        """Return the flat graph as a GraphModule that shares `model`'s tensors."""
        from .runtime.to_fx import to_fx

        return to_fx(self._snapshot.as_tested.forward, model)

    def __str__(self) -> str:
        return self.code

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"


@dataclass(frozen=True, repr=False)
class Diff:
    """The differences between two graphs. It is true when the gate fails on one of them."""

    _verdict: Verdict

    @cached_property
    def _report(self) -> Report:
        return describe(self._verdict)

    @cached_property
    def old(self) -> Graph:
        return Graph(self._verdict.old)

    @cached_property
    def new(self) -> Graph:
        return Graph(self._verdict.new)

    @property
    def failed(self) -> bool:
        return self._verdict.failed

    @property
    def changes(self) -> tuple[Change, ...]:
        return self._report.changes

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of all changes, notes included."""
        return ordered_kinds(self.changes)

    @property
    def checkpoints_load(self) -> bool | None:
        """Whether the old `state_dict` loads strictly. None if that is up to a load hook."""
        return self._verdict.first.checkpoints_load

    @property
    def outputs(self) -> str:
        """What happens to the model's results: "same", "differ" or "unknown"."""
        return outputs_word(self._verdict.outputs()[0])

    def __bool__(self) -> bool:
        return self.failed

    def __str__(self) -> str:
        return render(self._report)

    def __repr__(self) -> str:
        return f"<Diff of {len(self.changes)} changes: {', '.join(self.kinds) or 'none'}>"
