"""What a snapshot file holds: options, and what was recorded under them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .conditions import Condition, Varied, When
from .digest import Digest
from .measures import Measures
from .model import Entry, Gap, Graph
from .step import Step
from .types import TensorType

#: The format that this release writes.
FORMAT = 3


@dataclass(frozen=True, slots=True)
class Sample:
    """The fingerprint of one output of a module, or of one gradient."""

    #: "output", "gradient", or "unmasked": an output without the huge values of a mask.
    role: str
    path: str
    #: Its subscript, such as "[0]", in an output of several tensors.
    part: str
    type: TensorType
    digest: Digest
    #: Which call of the module gave it.
    call: int = 1

    @property
    def label(self) -> str:
        """Tells a module's calls and outputs apart, as "#2[0]" does."""
        return f"#{self.call}{self.part}" if self.call > 1 else self.part


@dataclass(frozen=True, slots=True)
class Numerics:
    """Fingerprints in the order of the run. A tolerance of None is the dtype's own."""

    samples: tuple[Sample, ...]
    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Recording:
    """The graphs and the measures of one run. Its graphs share one table of state."""

    forward: Graph
    #: None for the first recording.
    condition: Condition | None = field(default=None, kw_only=True)
    #: The forward and backward passes at ATen level, with `backward=`.
    joint: Graph | None = None
    numerics: Numerics | None = None
    measures: Measures = field(default=Measures(), kw_only=True)
    #: The training step, if the call runs its own backward pass or an optimizer.
    step: Step | None = None

    @property
    def state(self) -> Mapping[str, Entry]:
        return self.forward.state

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.forward, self.joint) if self.joint else (self.forward,)

    def under(self, condition: Condition) -> Recording:
        """Return the part that is stored for a further condition: graphs and step outline."""
        step = self.step and self.step.outline()
        return Recording(self.forward, self.joint, condition=condition, step=step)

    def with_state(self, state: Mapping[str, Entry]) -> Recording:
        joint = self.joint and replace(self.joint, state=state)
        return replace(self, forward=replace(self.forward, state=state), joint=joint)

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Recording:
        """Return the recording with `change` applied to each of its graphs."""
        return replace(self, forward=change(self.forward), joint=self.joint and change(self.joint))

    def gaps(self) -> tuple[Gap, ...]:
        """Return what capture could not see, and the gate therefore does not cover."""
        found = self.forward.gaps()
        seen = {(gap.module, gap.reason) for gap in found}
        later = self.joint.gaps() if self.joint else ()
        return (*found, *(gap for gap in later if (gap.module, gap.reason) not in seen))


@dataclass(frozen=True, slots=True)
class Options:
    focus: tuple[str, ...] = ()
    split_bias: bool = False


@dataclass(frozen=True, repr=False)
class Snapshot:
    recordings: tuple[Recording, ...]
    options: Options = Options()
    varied: Varied | None = field(default=None, kw_only=True)
    #: The class of each module, known only in a live run.
    classes: Mapping[str, str] = field(default_factory=dict, compare=False)
    #: The format of the file that it was read from. Older formats hold fewer facts.
    format: int = FORMAT
    #: Under the fixture: returns the real tensors. An input's key is its node's `args`, and the
    #: key of a tensor of the model is its path.
    live: Callable[[], Mapping[Hashable, Any]] | None = field(default=None, compare=False)
    #: In a live run: other ways to record it, by name. Only text/older/ reads them.
    other_runs: Mapping[str, Callable[[], Snapshot]] = field(default_factory=dict, compare=False)

    @property
    def main(self) -> Recording:
        """The recording of the call as the test made it; with `vary=`, at the first sizes."""
        return self.recordings[0]

    @property
    def by_condition(self) -> dict[Condition, Recording]:
        """The recordings after the first."""
        return {r.condition: r for r in self.recordings if r.condition}

    @property
    def as_tested(self) -> Recording:
        """The recording at the test's own sizes, if `vary=` stored one; otherwise `main`."""
        for own in self.recordings:
            if own.condition and own.condition.when is When.OWN:
                return replace(self.main, forward=own.forward, joint=own.joint)
        return self.main

    @property
    def graph(self) -> Graph:
        return self.recordings[0].forward

    def with_main(self, recording: Recording) -> Snapshot:
        return replace(self, recordings=(recording, *self.recordings[1:]))
