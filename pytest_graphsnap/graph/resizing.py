"""A recorded graph at other sizes of its inputs.

    if formulas := SizeFormulas.of(snapshot):
        longer = formulas.at({"length": 600})

The recordings that `vary=` makes at several sizes are laid side by side, node by node, and each
number that differs between them gets a formula. Formulas know nothing of what the model does at
size 1 or past a threshold: those are recordings of their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from .conditions import Sizes, When
from .formulas import Arithmetic, Column, Formula, column_of, fit, names_in, quotient, value_of
from .model import Graph
from .names import Namer
from .node import Node
from .snapshot import Recording, Snapshot
from .types import TensorType, tensors_in
from .values import Make, same_literals

#: The fewest samples that leave one to check a formula on.
FEWEST_SAMPLES = 3
_LONGEST_STRIDE = 64

Sampled = tuple[Sizes, Recording]


@dataclass(frozen=True, slots=True)
class _Varying:
    """Stands for a number in the general form of a node."""

    formula: Formula


class _NoFormula(Exception):
    pass


class SizeFormulas:
    """The first recording of a snapshot, with a formula for each number that follows the sizes."""

    def __init__(self, samples: Sequence[Sampled], strides: bool) -> None:
        self.sizes, self._first = samples[0]
        points = [sizes for sizes, _ in samples]
        #: The sizes that differ between the samples. The formulas hold the others fixed.
        self.names = [name for name in self.sizes if len({p[name] for p in points}) > 1]
        fitter = _Fitter(points, self.names, strides)
        #: For the forward and the joint graph: the general form of each node, by name.
        self._forms = [fitter.forms(same) for same in zip(*(r.graphs for _, r in samples))]
        #: Further sizes that the formulas name, such as `height_by_2`, each after those it uses.
        self.derived = fitter.derived
        #: Every distinct formula, in the order of the nodes.
        self.formulas = list(fitter.known.values())
        #: The shapes of the results, without those that are the same at all sizes.
        self.shapes = list(fitter.shapes)

    @staticmethod
    def fitted(samples: Sequence[Sampled], strides: bool = False) -> SizeFormulas | None:
        """Return None if too few samples have the first one's nodes, or a number has no formula.

        With `strides`, floor divisions are tried too, and every sample must have those nodes.
        """
        outlines = [_outline(recording) for _, recording in samples]
        alike = [sample for sample, outline in zip(samples, outlines) if outline == outlines[0]]
        if len(alike) < FEWEST_SAMPLES or (strides and len(alike) < len(samples)):
            return None
        try:
            return SizeFormulas(alike, strides)
        except _NoFormula:
            return None

    @staticmethod
    def of(snapshot: Snapshot) -> SizeFormulas | None:
        """Return the formulas for as many axes of a snapshot as have them."""
        sampled = samples_of(snapshot, When.SAMPLED)
        every = samples_of(snapshot, When.SAMPLED, When.AT)
        widest = SizeFormulas.fitted(every, strides=True) if len(every) > len(sampled) else None
        return widest or SizeFormulas.fitted(sampled)

    def reaches(self, sizes: Sizes) -> bool:
        """Whether these differ from the first sizes only on axes that have formulas."""
        return all(name in self.names or sizes.get(name, n) == n for name, n in self.sizes.items())

    def completed(self, sizes: Sizes) -> dict[str, int]:
        """Return these sizes with all that they leave out, the derived ones included."""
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
        if not self.reaches(after):
            return None
        try:
            mover = _Mover(self.formulas, self.completed(before), self.completed(after))
            forward, *joint = map(mover.graph, recording.graphs, [*self._forms, {}])
            return replace(recording, forward=forward, joint=joint[0] if joint else None)
        except (ArithmeticError, _NoFormula):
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


def _outline(recording: Recording) -> list[object]:
    """Return all of its nodes but their literals and types."""
    return [
        [(n.op, n.name, n.operands, n.modes, n.tags, len(n.args), *n.kwargs) for n in graph.nodes]
        for graph in recording.graphs
    ]


def _parts(value: Any) -> tuple[Any, ...] | None:
    """Return what a tuple, a built value or a tensor's type holds that may be a number."""
    kind = type(value)
    if kind is tuple:
        return value  # type: ignore[no-any-return]
    return value.items if kind is Make else value.shape if kind is TensorType else None


def _with_parts(value: Any, parts: tuple[Any, ...]) -> Any:
    if type(value) is TensorType:
        return TensorType(value.dtype, parts, value.layout)
    return Make(value.kind, parts) if type(value) is Make else parts


class _Fitter:
    """Finds the general form of nodes: their type, arguments and keywords, with formulas."""

    def __init__(self, points: Sequence[Sizes], names: Sequence[str], strides: bool) -> None:
        self._points, self._names, self._strides = [dict(p) for p in points], names, strides
        self.derived: dict[str, Formula] = {}
        #: For each size: the axis that it comes from, and by how much that was divided in all.
        self._origins = {name: (name, 1) for name in names}
        self._namer = Namer()
        #: By the type of a column's numbers and their values.
        self.known: dict[tuple[type, Column], Formula] = {}
        self.shapes: dict[tuple[Formula | None, ...], None] = {}
        self._types: dict[Column, Any] = {}

    def forms(self, graphs: Sequence[Graph]) -> dict[str, Any]:
        self._graphs, forms = graphs, {}
        for same in zip(*(graph.nodes for graph in graphs)):
            self._nodes = same
            types = tuple([node.type for node in same])
            if types not in self._types:
                self._types[types] = general = self._general(types)
                self._note_shapes(general)
            literals = self._general(tuple([(*n.args, *n.kwargs.values()) for n in same]))
            forms[same[0].name] = (self._types[types], literals)
        return forms

    def _note_shapes(self, general: Any) -> None:
        for tensor in tensors_in(general):
            if _Varying in map(type, tensor.shape):
                self.shapes[tuple([getattr(n, "formula", n) for n in tensor.shape])] = None

    def _general(self, column: Column) -> Any:
        first = column[0]
        if column.count(first) == len(column):
            return first
        if type(first) in (int, float):
            return _Varying(self._formula(column))
        parts = [_parts(value) or () for value in column]
        frames = {(_with_parts(value, ()), len(own)) for value, own in zip(column, parts)}
        if len(frames) > 1 or not parts[0]:
            raise _NoFormula
        return _with_parts(first, tuple([self._general(same) for same in zip(*parts)]))

    def _formula(self, column: Column) -> Formula:
        key = type(column[0]), column
        if key not in self.known:
            near = self._operand_sizes() if self._strides else []
            names = dict.fromkeys([*self._names, *(n for one in near for n in names_in(one))])
            guesses = (
                *self._windows(),
                fit(self._points, column, [*names]),
                *_quotients(near, self._nodes[0]),
            )
            fitting = (f for f in guesses if f and column_of(f, self._points) == column)
            if (found := next(fitting, None)) is None:
                raise _NoFormula
            self.known[key] = self._named(found)
        return self.known[key]

    def _named(self, formula: Formula) -> Formula:
        """Make a floor division a size of its own, so that all other formulas are polynomials."""
        if not (isinstance(formula, Arithmetic) and formula.symbol == "//"):
            return formula
        axis, stride = self._origins[names_in(formula)[0]]
        stride *= value_of(formula.right, {})
        name = self._namer(f"{axis}_by_{stride}")
        self.derived[name], self._origins[name] = formula, (axis, stride)
        for sizes in self._points:
            sizes[name] = value_of(formula, sizes)
        return name

    def _axes(self, position: int) -> list[Formula | None]:
        """Return the formula for each axis of an operand of the current node."""
        types = [g.type_of(n.operands[position]) for g, n in zip(self._graphs, self._nodes)]
        shapes = [one.shape if isinstance(one, TensorType) else () for one in types]
        return [self.known.get((int, column)) for column in zip(*shapes)]

    def _operand_sizes(self) -> list[Formula]:
        positions = range(len(self._nodes[0].operands))
        return list(dict.fromkeys(f for at in positions for f in self._axes(at) if f))

    def _windows(self) -> Iterator[Formula]:
        """Yield the number of windows along each axis, if the node is a convolution or a pool."""
        node = self._nodes[0]
        if not (self._strides and node.operands):
            return
        weights = tensors_in(self._graphs[0].type_of(node.operands[1])) if node.operands[1:] else []
        kernel = node.kwargs.get("kernel_size", weights[0].shape[2:] if weights else None)
        stride = node.kwargs.get("stride", node.kwargs.get("kernel_size", 1))
        given = kernel, stride, node.kwargs.get("padding", 0), node.kwargs.get("dilation", 1)
        for back, size in enumerate(reversed(self._axes(0))):
            k, s, p, d = settings = [_from_the_end(setting, back) for setting in given]
            if size and all(type(setting) is int for setting in settings) and s > 0:
                rounding = s - 1 if node.kwargs.get("ceil_mode") else 0
                yield quotient(size, 2 * p - d * (k - 1) - 1 + s + rounding, s)


def _from_the_end(setting: Any, back: int) -> Any:
    """Return one axis's share of a setting such as `stride=2` or `stride=(2, 1)`."""
    if (parts := _parts(setting)) is None:
        return setting
    return parts[-1 - back] if back < len(parts) else None


def _quotients(sizes: Sequence[Formula], node: Node) -> Iterator[Formula]:
    """Yield the sizes divided by each stride. A slice with a step rounds up, and most code down."""
    for divisor, size in product(range(2, _LONGEST_STRIDE + 1), sizes):
        offsets = (divisor - 1, 0) if node.op == "getitem" else (0, divisor - 1)
        yield from (quotient(size, offset, divisor) for offset in offsets)


class _Mover:
    """Replaces the numbers of one set of sizes by those of another."""

    def __init__(self, formulas: Sequence[Formula], before: Sizes, after: Sizes) -> None:
        self._moves = {id(f): (value_of(f, before), value_of(f, after)) for f in formulas}
        self._by_value = {(type(a), a): b for a, b in reversed(self._moves.values())}
        self._types: dict[tuple[int, int], Any] = {}
        if any(isinstance(b, complex) for _, b in self._moves.values()):
            raise _NoFormula

    def graph(self, graph: Graph, forms: dict[str, Any]) -> Graph:
        nodes = [self._node(node, *forms.get(node.name, (None, None))) for node in graph.nodes]
        return replace(graph, nodes=tuple(nodes))

    def _node(self, node: Node, general_type: Any, general_literals: Any) -> Node:
        if (key := (id(node.type), id(general_type))) not in self._types:
            self._types[key] = result = self._moved(node.type, general_type)
            if any((size or 0) < 0 for tensor in tensors_in(result) for size in tensor.shape):
                raise _NoFormula
        given, result = (*node.args, *node.kwargs.values()), self._types[key]
        if (literals := self._moved(given, general_literals)) != given:
            count = len(node.args)
            node = replace(
                node, args=literals[:count], kwargs=dict(zip(node.kwargs, literals[count:]))
            )
        elif result is node.type:
            return node
        return node.repeated(
            node.operands, result, node.module, node.calls, node.modes, node.source, node.uid,
            node.name,
        )  # fmt: skip

    def _moved(self, value: Any, general: Any) -> Any:
        if general == value:
            return value
        if type(value) in (int, float):
            if type(general) is _Varying:
                before, after = self._moves[id(general.formula)]
                if before == value and type(before) is type(value):
                    return after
            return self._by_value.get((type(value), value), value)
        if not (parts := _parts(value)):
            return value
        guides = _parts(general) or ()
        guides = guides if len(guides) == len(parts) else (None,) * len(parts)
        return _with_parts(value, tuple(map(self._moved, parts, guides)))
