"""Says when two differences are the same edit: in two layers, two conditions or two models.

A signature leaves out sizes and module names, and keeps every other number that was edited. In
doubt two edits are not the same, since one entry too many in a report hides nothing.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from fractions import Fraction
from functools import cache

from ..graph import ops
from ..graph.facts import PositionalSizes, facts
from ..graph.node import Calls, Node
from ..graph.paths import is_index, last_part, lineage, relative, within, without_indices
from ..graph.syntax import fill, template
from ..graph.traversal import producers
from ..graph.types import Type, tensors_in
from ..graph.values import Make, Operand, Ref, State, Value, items_of
from . import differences as d
from . import measure_differences as m
from .detect.arguments import by_key
from .detect.node_diff import counted_tags
from .detect.node_kinds import SIZE_KEYS
from .match.side import Side, role_of

#: A number that is a size to one of these powers, times a constant, follows that size.
_POWERS = (1, -1, 0.5, -0.5)
#: How many earlier edits of its form an edit is tried against.
_MOST_TRIED = 8
#: How many views to look through for the operation that uses a value.
_MOST_VIEWS = 16


@dataclass(frozen=True, slots=True)
class Signature:
    """Equal for the same edit, wherever it is and at whichever sizes."""

    #: The class of the difference, and the operation if the edit is to a call.
    action: tuple[str, str]
    #: All else about the edit but its numbers.
    form: Hashable
    numbers: tuple[float, ...] = ()
    #: The sizes that were left out, and the numbers that follow them.
    sizes: tuple[float, ...] = field(default=(), compare=False)


class _Numbers:
    """Takes the numbers out of arguments, and sorts them into sizes and others."""

    def __init__(self) -> None:
        self.sizes: list[float] = []
        self.others: list[float] = []

    def take(self, value: Value, is_size: Callable[[int], bool] = lambda _: False) -> Hashable:
        """Return what remains of an argument without its numbers and operands."""
        if type(value) is Make or type(value) is tuple:
            kind = value.kind if type(value) is Make else ""
            return kind, *(self.take(item, is_size) for item in items_of(value))
        if type(value) is int and value > 1 and is_size(value):
            self.sizes.append(value)
            return "size"
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            self.others.append(value)
            return type(value).__name__
        return "tensor" if type(value) in (Ref, State) else repr(value)


class Signatures:
    """Gives the signatures of one comparison's differences."""

    def __init__(self) -> None:
        self._known: dict[d.Difference, Signature] = {}
        self._earlier: dict[Hashable, list[d.Difference]] = defaultdict(list)
        self._tables: dict[str, dict[Type, d.TensorChanged]] = defaultdict(dict)
        self._nodes = cache(_Nodes)

    def __call__(self, one: d.Difference) -> Signature:
        if one not in self._known:
            if isinstance(one, d.NodeDifference):
                self._known[one] = self._of_node(one)
            else:
                self._known[one] = Signature((type(one).__name__, ""), self._of_other(one))
        return self._known[one]

    def position(self, one: d.Difference) -> Hashable:
        """Return which of its module's values an edit touches.

        A report may fold equal edits of one module into one line. Two models have had the same
        edit only if this is equal too.
        """
        if not isinstance(one, d.NodeDifference):
            return None
        side, index = one.ends[-1]
        if isinstance(one, d.Added | d.Removed):
            nodes = self._nodes(side)
            return nodes.operands(index), nodes.uses(index), _constants(side, one.node)
        if isinstance(one, d.ArgumentChanged | d.Replaced):
            return self._nodes(one.matching.old).turn(one.ends[0][1])
        return one.node.op

    def particulars(self, one: d.Difference) -> str:
        """Return the sizes that a signature leaves out, as text."""
        match one:
            case d.NodeDifference(new=int(), node=node) if self(one).sizes:
                return fill(template(node), "_" * len(node.operands))
            case d.TensorChanged(trait=d.Trait.SHAPE, before=a, after=b) if a.type and b.type:
                return f"{last_part(one.path)} {list(a.type.shape)} -> {list(b.type.shape)}"
            case d.TensorChanged(trait=d.Trait.VALUES, after=b) if b.type:
                return f"{last_part(one.path)} {list(b.type.shape)}"
            case m.UsageChanged(before=before, after=after):
                return f"{before:,} -> {after:,}"
        return ""

    def _of_node(self, one: d.NodeDifference) -> Signature:
        name, role = type(one).__name__, role_of(one.node)
        if not isinstance(one, d.Added | d.Removed | d.Replaced | d.ArgumentChanged):
            op = one.node.op if isinstance(one, d.Rewired) else ""
            return Signature((name, op), (role, self._of_context(one)))
        numbers, (side, index) = _Numbers(), one.ends[-1]
        if isinstance(one, d.ArgumentChanged):
            calls = _edited_arguments(one, numbers)
        else:
            calls = tuple(self._nodes(its).call(at, numbers) for its, at in one.ends)
        form: Hashable = role, calls, self._nodes(side).submodules_read(index)
        if isinstance(one, d.Added | d.Removed):
            form = (
                form,
                ops.counted_modes(one.node),
                counted_tags(one.node),
                _unmatched_operands(one),
            )
        found = Signature((name, one.node.op), form, tuple(numbers.others), tuple(numbers.sizes))
        return self._apart_from_sizes(one, found) if found.numbers else found

    def _apart_from_sizes(self, one: d.NodeDifference, found: Signature) -> Signature:
        """Give `x * 64 ** -0.5` the signature of an earlier `x * 16 ** -0.5` on a narrower `x`."""
        earlier = self._earlier[found.action, found.form]
        for other in earlier[-_MOST_TRIED:]:
            assert isinstance(other, d.NodeDifference)
            numbers = self._known[other].numbers
            if numbers == found.numbers:
                return found
            if _follow_sizes(numbers, found.numbers, _axes(other), _axes(one)):
                return replace(found, numbers=numbers, sizes=found.sizes + found.numbers)
        earlier.append(one)
        return found

    def _of_context(self, one: d.NodeDifference) -> Hashable:
        """Return the form of a difference that leaves a node's own call as it is."""
        (old, i), (new, j) = one.ends[0], one.ends[-1]
        a, b = old.nodes[i], new.nodes[j]
        match one:
            case d.Rewired(operands=operands):
                return tuple(_rewiring(one, was, now) for was, now in operands)
            case d.Retyped():
                return _retyping(a.type, b.type)
            case d.ModeChanged(lost=lost, gained=gained):
                return lost, gained
            case d.EffectsChanged():
                return counted_tags(a), counted_tags(b)
            case d.Moved():
                return _stem(a.module), _stem(b.module)
            case d.Reordered(write=write, now_before=first):
                return write is not None and new.nodes[write].op, first
            case d.OutputChanged(path=path, before=before, after=after):
                return path, self._nodes(old).label(before, i), self._nodes(new).label(after, j)
            case d.CheckChanged():
                return one.old is None, b.op, new.calls[j]
        return repr((a.args[1:], b.args[1:]))

    def _of_other(self, one: d.Difference) -> Hashable:
        match one:
            case d.TensorChanged():
                return last_part(one.path), of_trait(self._first_table(one))
            case d.TensorCameOrWent(path=path, entry=entry, added=added):
                rank = entry.type and (entry.type.dtype, len(entry.type.shape))
                return added, last_part(path), entry.kind, rank, entry.frozen, bool(entry.tied)
            case d.ModuleRenamed(before=before, module=after):
                return _stem(before), _stem(after)
            case d.Renumbered(layers=layers):
                return unordered(int(last_part(new)) - int(last_part(old)) for old, new in layers)
            case d.InputChanged(before=a, after=b):
                return a and a.args, b and b.args, a and b and _retyping(a.type, b.type)
            case d.OutputRetyped(path=path, before=was, after=now):
                return path, _retyping(was, now)
            case d.InputWritten(input=node, added=added):
                return node.args, added
            case d.SampleDiverged():
                return _divergence(one)
            case m.MeasureDifference():
                return self._of_measure(one)
        return _fields(one)

    def _first_table(self, one: d.TensorChanged) -> d.TensorChanged:
        """Return the first table of this name whose values changed, if this one stands for it.

        One edit gives a table other values at each of its shapes.
        """
        if one.trait is not d.Trait.VALUES:
            return one
        by_type = self._tables[last_part(one.path)]
        is_usual = of_trait(by_type.setdefault(one.after.type, one)) == of_trait(one)
        return next(iter(by_type.values())) if is_usual else one

    def _of_measure(self, one: m.MeasureDifference) -> Hashable:
        match one:
            case m.StartChanged():
                # The figures are of samples, so each layer's differ a little from the first's.
                earlier = self._earlier[last_part(one.path), one.trait]
                for other in earlier[-_MOST_TRIED:]:
                    if isinstance(other, m.StartChanged) and _start_alike(other, one):
                        return self._known[other].form
                earlier.append(one)
                return _restart(one), len(earlier)
            case m.UsageChanged(figure=figure, before=old, after=new):
                return figure, new > old, old and new and round(2 * math.log2(new / old))
            case m.BreakCameOrWent(place=place, added=added):
                return place.code, place.reason, added
        return tuple(one.kinds)


class _Nodes:
    """Describes the nodes of one graph in terms that hold in every layer and at every size."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._labels = cache(self._labels_in)
        self._members: dict[tuple[str, Calls], list[int]] = defaultdict(list)
        self._input_sizes = {
            size for at in side.inputs for t in tensors_in(side.nodes[at].type) for size in t.shape
        }

    def call(self, index: int, numbers: _Numbers) -> Hashable:
        """Return a node's call without its operands, and hand its numbers to `numbers`."""
        node = self._side.nodes[index]
        given: list[tuple[int | str, Value]] = [*enumerate(node.args), *sorted(node.kwargs.items())]
        found: list[Hashable] = [node.op]
        for key, value in given:
            if ops.base_name(node.op) in ("getitem", "setitem") and key == 1:
                found.append(numbers.take(value, self._index_bounds(node).__contains__))
            elif _holds_sizes(node, key, value):
                found.append((key, numbers.take(value, lambda _: True)))
            else:
                found.append((key, numbers.take(value)))
        return tuple(found)

    def _index_bounds(self, node: Node) -> set[int | None]:
        """Return what counts as a size in an index: an input's, or all or half of an axis."""
        halves = (size // share for size in _axes_of(self._side, node) for share in (1, 2))
        return self._input_sizes.union(halves)

    def label(self, value: d.Slot, reader: int) -> Hashable:
        """Return what a value is, and which one if the reader's module has several such."""
        if isinstance(value, Ref):
            node = self._side.nodes[reader]
            return self._labels(node.module, node.calls).get(value.index), value.item
        return last_part(value.path) if isinstance(value, State) else value

    def operands(self, index: int) -> Hashable:
        node = self._side.nodes[index]
        return _in_order(node, [self.label(operand, index) for operand in node.operands])

    def submodules_read(self, index: int) -> Hashable:
        """Return the labels of those operands that are results of the module's submodules."""
        node, found = self._side.nodes[index], list[Hashable]()
        for operand in node.operands:
            home = self._side.nodes[operand.index].module if type(operand) is Ref else node.module
            inner = home != node.module and within(home, node.module)
            found.append(self.label(operand, index) if inner else None)
        return _in_order(node, found)

    def uses(self, index: int) -> Hashable:
        """Return the operations of its module that read a node's result, looking through views."""
        side, found = self._side, []
        for user in side.draft.users(index):
            value = index
            for _ in range(_MOST_VIEWS):
                if not (ops.is_view(side.nodes[user].op) and (later := side.draft.users(user))):
                    break
                value, user = user, min(later, key=side.order.__getitem__)
            node = side.nodes[user]
            if within(node.module, side.nodes[index].module):
                read = [] if ops.commutes(node) else producers(node)
                found.append((node.op, read.index(value) if value in read else None))
        return unordered(found)

    def turn(self, index: int) -> int:
        """Count the equal calls that a node's module makes before it."""
        side, node = self._side, self._side.nodes[index]
        alike = (at for at in self._own(node.module, node.calls) if side.nodes[at].op == node.op)
        return [at for at in alike if side.calls[at] == side.calls[index]].index(index)

    def _own(self, module: str, calls: Calls) -> list[int]:
        """Return the nodes of one call of a module."""
        if not self._members:
            for index in self._side.sequence:
                node = self._side.nodes[index]
                self._members[node.module, node.calls].append(index)
        return self._members[module, calls]

    def _labels_in(self, module: str, calls: Calls) -> dict[int, Hashable]:
        """Label what one call of a module computes or reads. A lone value from outside is "input".

        Its operation is left out, since the same code has other neighbours in other places.
        """
        nodes, own = self._side.nodes, self._own(module, calls)
        known = sorted({*own, *(source for at in own for source in producers(nodes[at]))})
        inside = {at for at in known if within(nodes[at].module, module)}
        found: dict[int, Hashable] = {}
        if len(known) == len(inside) + 1:
            found = {at: "input" for at in known if at not in inside}
        times = Counter(nodes[at].op for at in known if at in inside)
        seen = Counter[Hashable]()
        for at in (at for at in known if at not in found):
            op, home = nodes[at].op, nodes[at].module
            path = (relative(home, module) if times[op] > 1 else "") if at in inside else None
            seen[op, path] += 1
            found[at] = op, path, seen[op, path]
        return found


def unordered(forms: Iterable[Hashable]) -> Hashable:
    """Return a set of forms as a value that prints the same in every process."""
    return tuple(sorted(set(map(ascii, forms))))


def _in_order(node: Node, operands: Sequence[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(operands, key=ascii) if ops.commutes(node) else operands)


def _stem(module: str) -> str:
    return last_part(without_indices(module))


def _holds_sizes(node: Node, key: int | str, value: Value) -> bool:
    if isinstance(key, str):
        return key in SIZE_KEYS
    rule = facts(node.op).positional_sizes
    return rule is PositionalSizes.ALL or (rule is not None and bool(items_of(value)))


def _edited_arguments(one: d.ArgumentChanged, numbers: _Numbers) -> Hashable:
    """Return the arguments that differ, before and after, and sizes as factors."""
    before, after = (by_key(side.nodes[index]) for side, index in one.ends)
    found: list[Hashable] = []
    for key in one.arguments:
        was, now = before.get(key), after.get(key)
        if items_of(was) and items_of(now) and _holds_sizes(one.node, key, now):
            numbers.take(now, lambda _: True)
            found.append((key, _resizing(items_of(was), items_of(now))))
        else:
            found.append((key, key in before, key in after, numbers.take(was), numbers.take(now)))
    return tuple(found)


def _unmatched_operands(one: d.NodeDifference) -> Hashable:
    """Return the operations of those operands that came or went in the same module."""
    (side, _), node = one.ends[-1], one.node
    sources = (at for at in producers(node) if one.matching.pair_of(side, at) is None)
    return unordered(side.nodes[at].op for at in sources if side.nodes[at].module == node.module)


def _constants(side: Side, node: Node) -> Hashable:
    entries = (side.draft.state.get(o.path) for o in node.operands if type(o) is State)
    return tuple(entry.digest for entry in entries if entry)


def _axes_of(side: Side, node: Node) -> list[int]:
    """Return the sizes of a node's first operand."""
    types = (t for operand in node.operands[:1] for t in tensors_in(side.draft.type_of(operand)))
    return [size for t in types for size in t.shape if size]


def _axes(one: d.NodeDifference) -> list[int]:
    result = [size for t in tensors_in(one.node.type) for size in t.shape if size]
    return _axes_of(one.ends[-1][0], one.node) + result


def _follow_sizes(
    was: Sequence[float], now: Sequence[float], old_axes: list[int], new_axes: list[int]
) -> bool:
    """Return whether each number that differs has changed by a power of some axis's factor."""
    factors = [math.log(b) - math.log(a) for a, b in zip(old_axes, new_axes) if min(a, b) > 0]

    def follows(a: float, b: float) -> bool:
        if not (min(a, b) > 0 or max(a, b) < 0):
            return False
        change = math.log(abs(b)) - math.log(abs(a))
        return any(math.isclose(change, f * p, rel_tol=1e-6) for f in factors for p in _POWERS)

    return all(a == b or follows(a, b) for a, b in zip(was, now))


def _rewiring(one: d.Rewired, was: Operand, now: Operand) -> Hashable:
    """Name both operands from within the reader's layer. All that lies outside it is alike."""
    names, inside = [], []
    for (side, reader), operand in zip(one.ends, (was, now)):
        layers = [path for path in lineage(side.nodes[reader].module) if is_index(last_part(path))]
        layer = layers[-1] if layers else ""
        path = operand.path if isinstance(operand, State) else side.nodes[operand.index].name
        inside.append(within(path, layer))
        name = without_indices(relative(path, layer) if inside[-1] else path)
        names.append((name, operand.item if isinstance(operand, Ref) else None))
    if any(inside):
        names = [name if is_inside else ("", None) for name, is_inside in zip(names, inside)]
    return None if ops.commutes(one.node) else one.node.operands.index(now), *names


def _resizing(was: Sequence[Value], now: Sequence[Value]) -> Hashable:
    """Return the factors by which sizes have changed: 8 to 16 is the same edit as 32 to 64."""
    if len(was) != len(now):
        return len(was), len(now)
    return tuple(
        (at - len(was), Fraction(b, a) if type(a) is type(b) is int and min(a, b) > 0 else (a, b))
        for at, (a, b) in enumerate(zip(was, now))
        if a != b and not (type(a) is type(b) is Ref)
    )


def _retyping(was: Type, now: Type, only: d.Trait | None = None) -> Hashable:
    before, after = tensors_in(was), tensors_in(now)
    if len(before) != len(after) or not before:
        return len(before), len(after), None if before or after else (was, now)
    return unordered(
        (
            only in (None, d.Trait.DTYPE) and a.dtype != b.dtype and (a.dtype, b.dtype),
            only in (None, d.Trait.SHAPE) and _resizing(a.shape, b.shape),
            only in (None, d.Trait.PLACEMENT) and a.layout != b.layout and (a.layout, b.layout),
        )
        for a, b in zip(before, after)
    )


def of_trait(one: d.TensorChanged) -> Hashable:
    """Return what has happened to a tensor, whichever tensor it is."""
    a, b = one.before, one.after
    match one.trait:
        case d.Trait.NAME:
            detail: Hashable = last_part(one.old_path)
        case d.Trait.SHAPE | d.Trait.DTYPE | d.Trait.PLACEMENT:
            detail = _retyping(a.type, b.type, one.trait)
        case d.Trait.SAVED_AS:
            detail = _retyping(a.saved_as or a.type, b.saved_as or b.type)
        case d.Trait.VALUES:
            detail = a.digest, b.digest
        case d.Trait.TIED:
            detail = tuple(without_indices(b.tied).split(".")[-2:])
        case d.Trait.SHARING:
            detail = a.shares, b.shares
        case _:
            sides = [(e.kind, e.frozen, e.unsaved, e.unreached, last_part(e.tied)) for e in (a, b)]
            detail = tuple((x, y) for x, y in zip(*sides) if x != y)
    return one.trait, detail


def _divergence(one: d.SampleDiverged) -> Hashable:
    a, b = one.before.digest, one.after.digest
    sketched = one.before.type == one.after.type and a.form == b.form == "sketch"
    share = a.relative_distance(b) if sketched else 0.0
    size = math.floor(math.log10(share)) if 0 < share < math.inf else None
    return one.after.role, size, b.nonfinite > a.nonfinite


def _start_alike(a: m.StartChanged, b: m.StartChanged) -> bool:
    return all(
        x.form is y.form
        and abs(x.typical_std - y.typical_std) <= 0.2 * x.typical_std
        and abs(x.mean[0] - y.mean[0]) <= 0.5 * x.typical_std
        for x, y in ((a.before, b.before), (a.after, b.after))
    )


def _restart(one: m.StartChanged) -> Hashable:
    """Return how a parameter's initial values changed, to one digit."""
    a, b = one.before, one.after
    spread = a.typical_std and b.typical_std and f"{b.typical_std / a.typical_std:.0e}"
    means = tuple(f"{s.mean[0]:.0e}" for s in (a, b) if abs(s.mean[0]) > s.typical_std)
    return last_part(one.path), one.trait, a.form, b.form, spread, means


def _fields(value: object) -> Hashable:
    """Return all that a difference holds but its module, and of parameters only the last names."""
    if not is_dataclass(value):
        return ascii(value)
    held = {f.name: getattr(value, f.name) for f in fields(value) if f.compare}
    parameters = held.pop("parameters", ())
    rest = (_fields(item) for name, item in held.items() if name not in ("kinds", "module"))
    return *rest, isinstance(value, d.Difference) and unordered(map(last_part, parameters))
