"""Names for blocks, and for what they take and return. They are for readers, and never compared."""

from __future__ import annotations

import keyword
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

from ...graph import ops
from ...graph.facts import facts
from ...graph.model import Graph
from ...graph.modes import BACKWARD, Modes
from ...graph.names import Namer, identifier, path_stem, stem
from ...graph.paths import is_index, last_part, relative, within, without_indices
from ...graph.types import TensorType
from ...graph.values import KEYED, Make, Operand, Ref, State, Value, items_of, pairs_of
from .fold import Body, Local
from .lines import BLOCK, FIELD, HOLE, MARK, OWN, Gathered, Line, Variable

#: A value's axes are named after a convolution at most so many nodes before it.
_FARTHEST_CONVOLUTION = 64
_POSITIONS = {"F.scaled_dot_product_attention": ("query", "key", "value")}
_WORD = re.compile(r"[A-Za-z]\w*", re.ASCII)
_KEYWORD = re.compile(r"(\w+)=[^=]*$")
_CALLED = re.compile(r'" = ([\w.]*)')
_SUBSCRIPTED = re.compile(r"(\w+)[\[.]$")


@lru_cache(maxsize=4096)
def call_stem(path: str) -> str:
    """Return one name for all the layers of a stack."""
    named = [part for part in path.split(".") if not is_index(part)]
    return path_stem(named[-1]) if named and named[-1] else "layer"


def unnumbered(name: str) -> str:
    return re.sub(r"(?<=.)_[0-9]+(?=_|$)", "", name)


def number_name(line: Line, slot: int) -> str:
    """Name a number after the place where it stands: `up_dim1`, `dropout_p`, `experts_index`."""
    mark = [found for found in MARK.finditer(line.pattern) if found[0] != HOLE][slot]
    start = line.pattern.rfind("\n", 0, mark.start()) + 1
    before, subject = line.pattern[start : mark.start()].lstrip(), "value"
    if before.startswith(HOLE):
        target = line.holes[line.pattern.count(HOLE, 0, start)]
        if type(target) is Local and target.statement == OWN:
            subject = unnumbered(line.variables[target.output].stem)
    in_shape = before.count('"') == 1 and mark[0] != FIELD
    if not in_shape and (found := _SUBSCRIPTED.search(before)):
        return identifier(f"{found[1]}_index")
    if mark[0] == FIELD:
        return "number"
    if in_shape:
        axis, call = before.rpartition("[")[2].count(","), _CALLED.search(line.pattern, start)
        if call and facts(call[1]).channels_first:
            return identifier(f"{subject}_{_image_axis(axis)}")
        return identifier(f"{subject}_dim{axis}")
    if found := _KEYWORD.search(before):
        return identifier(found[1] if BLOCK in before else f"{subject}_{found[1]}")
    return identifier(subject + ("s" if before == HOLE + " = " else "_number"))


def _image_axis(axis: int) -> str:
    """Name an axis of a batch of images. Those of a square image share the name `size`."""
    names = ("batch", "channels", "size", "width")
    return names[axis] if axis < len(names) else f"dim{axis}"


class Labels:
    """Names values after what the model calls them, or else after where they come from."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes

    @cached_property
    def _roles(self) -> dict[int, str]:
        """By node: the slot or the field that holds it, or else what it is passed as."""
        passed: list[tuple[Value, Value]] = []
        held: list[tuple[Value, Value]] = []
        for node in self._nodes:
            if node.kwargs:
                passed += [pair for pair in node.kwargs.items() if type(pair[1]) is Ref]
            if node.op in _POSITIONS:
                passed += zip(_POSITIONS[node.op], node.args)
            elif node.op == "keep" and len(node.args) == 2:
                held.append((node.args[0], node.args[1]))
        roles: dict[int, str] = {}
        for name, value in (*held, *_fields(self._nodes[-1].args), *passed):
            while type(value) is Ref and not value.item and value.index not in roles:
                roles[value.index] = str(name)
                value = self._before(value)
        return roles

    def _before(self, value: Ref) -> Operand | None:
        """Return the value that this one is only another view or scale of."""
        node = self._nodes[value.index]
        return node.operands[0] if len(node.operands) == 1 and facts(node.op).keeps_name else None

    def _given(self, value: Operand) -> str:
        """Return the name that the model itself gives a value, or ""."""
        if isinstance(value, State):
            return "shared_" + identifier(last_part(value.path))
        if (node := self._nodes[value.index]).op == "input":
            steps = [s.items[0] if type(s) is Make and s.items else s for s in node.args]
            return identifier([step for step in steps if isinstance(step, str)][-1])
        found = _WORD.findall(self._roles.get(value.index, ""))
        return identifier(found[-1]) if found and not keyword.iskeyword(found[-1]) else ""

    def _source(self, value: Operand, inside: str | None = None) -> str:
        """Return a name after the tensor or the operation that a value comes from."""
        while isinstance(value, Ref) and (before := self._before(value)):
            value = before
        if isinstance(value, State):
            path = relative(value.path, inside) if inside and within(value.path, inside) else None
            named = [part for part in (path or value.path).split(".") if not is_index(part)]
            return identifier("_".join(named[-2:]))
        if (node := self._nodes[value.index]).op == "input":
            return self._given(value)
        operation = "_".join(stem(node).split("_")[:3])
        if not node.module or node.module == inside:
            return operation
        alone = not node.calls or node.calls[-1][0] != node.module
        return call_stem(node.module) + ("" if alone else f"_{operation}")

    def parameters(self, group: Sequence[tuple[Body, Sequence[int | Gathered]]]) -> list[str]:
        """Name a block's parameters. `group` is each of its bodies, with the arguments it takes.

        The main one is `x`, or `grad` in a backward pass, so that no edit upstream renames it.
        """
        (first, taken), (last, last_taken) = group[0], group[-1]
        once = len(group) == len(first.callers) == 1
        names, flowing = list[str](), dict[int, Operand]()
        for one, other in zip(taken, last_taken):
            a = first.callers[0][1][one if isinstance(one, int) else one.parameters[0]]
            b = last.callers[-1][1][other if isinstance(other, int) else other.parameters[-1]]
            name, same = self._given(a), a == b
            name = name if same or name == self._given(b) else ""
            if not name and isinstance(one, int) and (once or not same):
                flowing[len(names)] = a
            name = name or _common(source := self._source(a), source if same else self._source(b))
            names.append(name if isinstance(one, int) else f"each_{name}")
        if BACKWARD in self._nodes[first.start].modes:
            back = (at for at, a in flowing.items() if BACKWARD in self._modes(a))
            if (at := next(back, None)) is not None:
                names[at] = "grad"
        elif flowing:
            rank = len(self._shape(Ref(first.results[-1]))) if first.results else 0
            names[max(flowing, key=lambda at: len(self._shape(flowing[at])) == rank)] = "x"
        return names

    def sizes(
        self, group: Sequence[tuple[Body, Sequence[int | Gathered]]], names: Sequence[str]
    ) -> dict[tuple[str, ...], str]:
        """Name the sizes of what the bodies are given, by their values from body to body."""
        found: dict[tuple[str, ...], str] = {}
        for at, name in enumerate(names):
            given = [(body.callers[0][1], taken[at]) for body, taken in group]
            shapes = [self._shape(values[n]) if isinstance(n, int) else () for values, n in given]
            values, position = given[0]
            is_image = isinstance(position, int) and self._is_image(values[position])
            for axis, sizes in enumerate(zip(*shapes)):
                # A bare `width` would be read as the size of that name under `vary=`.
                label = _image_axis(axis) if is_image else f"dim{axis}"
                found.setdefault(tuple(map(str, sizes)), f"{name}_{label}")
        return found

    def _is_image(self, value: Operand) -> bool:
        """Return whether a value has the layout that a convolution or the like gave it."""
        rank = len(self._shape(value))
        for _ in range(_FARTHEST_CONVOLUTION):
            if not isinstance(value, Ref) or len(self._shape(value)) != rank:
                break
            node = self._nodes[value.index]
            if facts(node.op).channels_first:
                return True
            if not node.operands or (ops.is_view(node.op) and node.op != "Tensor.to"):
                break
            value = node.operands[0]
        return False

    def _modes(self, value: Operand) -> Modes:
        return self._nodes[value.index].modes if isinstance(value, Ref) else ()

    def _shape(self, value: Operand) -> tuple[int | None, ...]:
        result = self._graph.type_of(value)
        return result.shape if isinstance(result, TensorType) else ()

    def results(self, body: Body, places: Sequence[tuple[int, tuple[int, ...]]]) -> list[Variable]:
        """Name a block's results. The main one gets no name here, since it takes its module's."""
        found = {at: (Ref(node), bool(key)) for node, (at, key) in zip(body.results, places)}
        if len(found) == 1:
            return [Variable("", collected=found[0][1])]
        results, namer, path = [], Namer(), body.callers[0][0]
        plain = [at for at, (value, key) in found.items() if not (key or self._given(value))]
        main = plain[-1:] if len(plain) == 1 or is_index(last_part(path)) else []
        for at, (value, key) in found.items():
            label = "" if at in main else namer(self._given(value) or self._source(value, path))
            results.append(Variable(label, collected=key))
        return results


def _fields(values: Iterable[Value]) -> Iterator[tuple[Value, Value]]:
    for value in values:
        if type(value) is Make and value.kind in KEYED:
            yield from pairs_of(value)
        yield from _fields(items_of(value))


@lru_cache(maxsize=1024)
def _common(a: str, b: str) -> str:
    """Return the words that two names end with."""
    pairs = zip(reversed(a.split("_")), reversed(b.split("_")))
    shared = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return identifier("_".join(reversed(shared))) if shared else b


def block_names(
    graph: Graph, blocks: Sequence[Sequence[Body]], suffix: str, taken: Collection[str]
) -> list[str]:
    """Name a block after its place. Where layers differ, most of them keep the plain name."""
    places: dict[tuple[str, bool], list[int]] = defaultdict(list)
    called = [[path for body in bodies for path, _ in body.callers] for bodies in blocks]
    for number, bodies in enumerate(blocks):
        back = BACKWARD in graph.nodes[bodies[0].start].modes
        places[min(map(without_indices, set(called[number]))), back].append(number)
    names, namer = [""] * len(blocks), Namer()
    for place, back in sorted(places):
        ranked = sorted(places[place, back], key=lambda number: -len(called[number]))
        # Where the container is called too, as a Sequential is, it has the plain name.
        item = "item" if place.endswith(".*") and (place[:-2], back) in places else ""
        usual_for: dict[frozenset[str], int] = {}
        for number in ranked:
            label = place.replace("*", "") + item
            # The most used of the blocks that the same modules call.
            usual = usual_for.setdefault(frozenset(called[number]), number)
            if usual != ranked[0]:
                label = next(path for path in called[usual] if without_indices(path) == place)
            if usual != number:
                label += ".first" if blocks[number][0].start < blocks[usual][0].start else ".later"
            label = label if label.strip(".")[:1].isalpha() else "layer." + label
            plain = identifier(label[-60:])
            name = f"{namer(f'{plain}_backward' if back else plain)}_{suffix}"
            while name in taken:
                name += "_"
            names[number] = name
    return names
