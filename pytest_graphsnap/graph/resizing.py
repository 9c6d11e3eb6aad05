"""A recorded graph at other sizes of its inputs.

    if formulas := SizeFormulas.of(snapshot):
        longer = formulas.at({"length": 600})

`vary=` records a model at several sizes. size_fitting.py finds a formula for each number that
differs between those *samples*, and this file evaluates the formulas at other sizes. They know
nothing of what the model does at size 1 or past a threshold: those are recordings of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .conditions import Sizes, When
from .formulas import Formula, value_of
from .model import Graph
from .node import Node
from .size_fitting import Fitter, GeneralForms, NoFormula, Varying, parts_of, with_parts
from .snapshot import Recording, Snapshot
from .types import tensors_in
from .values import same_literals

#: The fewest samples that leave one to check a formula on.
FEWEST_SAMPLES = 3
#: A recording, and the sizes of the inputs that it was made with.
Sampled = tuple[Sizes, Recording]


class SizeFormulas:
    """The first recording of a snapshot, with a formula for each number that follows the sizes."""

    def __init__(self, samples: Sequence[Sampled], strides: bool) -> None:
        self.sizes, self._first = samples[0]
        points = [sizes for sizes, _ in samples]
        #: The sizes that differ between the samples. The formulas hold the others fixed.
        self.names = [name for name in self.sizes if len({p[name] for p in points}) > 1]
        fitter = Fitter(points, self.names, strides)
        #: Of the forward graph, and of the joint graph if there is one.
        self._forms = [fitter.forms(same) for same in zip(*(r.graphs for _, r in samples))]
        #: Further sizes that the formulas name, such as `height_by_2`, each after those it uses.
        self.derived = fitter.derived
        #: Every distinct formula, in the order of the nodes.
        self.formulas = list(fitter.formulas.values())
        #: The shapes of the results, without those that are the same at all sizes.
        self.shapes = list(fitter.shapes)

    @staticmethod
    def of(snapshot: Snapshot) -> SizeFormulas | None:
        """Return the formulas for as many axes of a snapshot as have them, or None if none has.

        An axis behind a stride, such as an image's height, is recorded only `When.AT` some sizes.
        """
        sampled = samples_of(snapshot, When.SAMPLED)
        every = samples_of(snapshot, When.SAMPLED, When.AT)
        with_strides = _fitted(every, strides=True) if len(every) > len(sampled) else None
        return with_strides or _fitted(sampled, strides=False)

    def completed(self, sizes: Sizes) -> dict[str, int]:
        """Return these sizes, the first recording's for those left out, and the derived ones."""
        found = {**self.sizes, **sizes}
        for name, formula in self.derived.items():
            found.setdefault(name, value_of(formula, found))
        return found

    def at(self, sizes: Sizes) -> Recording | None:
        """Return the first recording at other sizes, or None if the formulas give none."""
        return self.resized(self._first, {}, sizes)

    def resized(self, recording: Recording, before: Sizes, after: Sizes) -> Recording | None:
        """Return a recording of any condition, which was made at `before`, at the sizes `after`.

        A number takes the formula that the first recording has in its place. In a node that the
        first recording lacks, it takes the first formula with its value, which is a guess.
        """
        fixed = (name for name in self.sizes if name not in self.names)
        if any(after.get(name, self.sizes[name]) != self.sizes[name] for name in fixed):
            return None
        try:
            resizer = _Resizer(self.formulas, self.completed(before), self.completed(after))
            forward, *joint = map(resizer.graph, recording.graphs, [*self._forms, {}])
            return replace(recording, forward=forward, joint=joint[0] if joint else None)
        except (ArithmeticError, NoFormula):
            return None


def samples_of(snapshot: Snapshot, *kinds: When) -> list[Sampled]:
    """Return the first recording and those of these kinds, except any at a size of 1."""
    first = snapshot.varied.sizes if snapshot.varied else {}
    found = [(first, snapshot.main)]
    for recording in snapshot.recordings[1:]:
        condition = recording.condition
        if condition and condition.when in kinds and all(n > 1 for _, n in condition.sizes):
            found.append((condition.resolved(first), recording))
    return found


def same_graphs(a: Recording, b: Recording) -> bool:
    """Whether two recordings have equal graphs and state. Unlike `==`, it tells 1 from 1.0."""
    return a.graphs == b.graphs and all(
        same_literals(x.args, y.args) and same_literals([*x.kwargs.values()], [*y.kwargs.values()])
        for one, other in zip(a.graphs, b.graphs)
        for x, y in zip(one.nodes, other.nodes)
    )


def _fitted(samples: Sequence[Sampled], strides: bool) -> SizeFormulas | None:
    """Return None if too few samples have the first one's nodes, or a number has no formula.

    With `strides`, floor divisions are tried too, and every sample must have those nodes.
    """
    outlines = [_outline(recording) for _, recording in samples]
    alike = [sample for sample, outline in zip(samples, outlines) if outline == outlines[0]]
    if len(alike) < FEWEST_SAMPLES or (strides and len(alike) < len(samples)):
        return None
    try:
        return SizeFormulas(alike, strides)
    except NoFormula:
        return None


def _outline(recording: Recording) -> list[object]:
    """Return what must not vary with the sizes: the nodes, without their literals and types."""
    return [
        [(n.op, n.name, n.operands, n.modes, n.tags, len(n.args), *n.kwargs) for n in graph.nodes]
        for graph in recording.graphs
    ]


class _Resizer:
    """Rewrites the numbers of a graph that was recorded at the sizes `before`, for `after`."""

    def __init__(self, formulas: Sequence[Formula], before: Sizes, after: Sizes) -> None:
        #: The old and the new value of each formula, by its `id`.
        self._values = {id(f): (value_of(f, before), value_of(f, after)) for f in formulas}
        #: For a number with no formula of its own: the new value of the first that gives it.
        self._guesses = {(type(old), old): new for old, new in reversed(self._values.values())}
        #: Many nodes share one type, and go on sharing it.
        self._types: dict[tuple[int, int], Any] = {}
        if any(isinstance(new, complex) for _, new in self._values.values()):
            raise NoFormula

    def graph(self, graph: Graph, forms: GeneralForms) -> Graph:
        return graph.mapped(lambda node: self._node(node, *forms.get(node.name, (None, None))))

    def _node(self, node: Node, general_type: Any, general_arguments: Any) -> Node:
        if (key := (id(node.type), id(general_type))) not in self._types:
            self._types[key] = result = self._resized(node.type, general_type)
            if any((size or 0) < 0 for tensor in tensors_in(result) for size in tensor.shape):
                raise NoFormula
        given, result = (*node.args, *node.kwargs.values()), self._types[key]
        if (arguments := self._resized(given, general_arguments)) != given:
            count = len(node.args)
            node = replace(
                node, args=arguments[:count], kwargs=dict(zip(node.kwargs, arguments[count:]))
            )
        elif result is node.type:
            return node
        return node.repeated(
            node.operands, result, node.module, node.calls, node.modes, node.source, node.uid,
            node.name,
        )  # fmt: skip

    def _resized(self, value: Any, general: Any) -> Any:
        """Return a type or an argument with its new numbers. `general` is None if it is unknown."""
        if general == value:
            return value
        if type(value) in (int, float):
            if type(general) is Varying:
                old, new = self._values[id(general.formula)]
                if old == value and type(old) is type(value):
                    return new
            return self._guesses.get((type(value), value), value)
        if not (parts := parts_of(value)):
            return value
        general_parts = parts_of(general) or ()
        if len(general_parts) != len(parts):
            general_parts = (None,) * len(parts)
        return with_parts(value, tuple(map(self._resized, parts, general_parts)))
