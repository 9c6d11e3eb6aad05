"""The code of a snapshot's first recording for any size of its inputs."""

from __future__ import annotations

import ast
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from ..graph.conditions import Sizes, When
from ..graph.formulas import Column, Formula, column_of, fit, formula_text
from ..graph.model import Graph
from ..graph.resizing import FEWEST_SAMPLES, SizeFormulas, same_graphs, samples_of
from ..graph.snapshot import Recording, Snapshot
from ..graph.syntax import input_text
from .folding.graph_code import graph_code
from .read_budget import Malformed, ReadBudget
from .size_syntax import HOLDER, Template, put_sizes
from .unfold import unfold

#: A stand-in for a size is about this many times as large, so no numbers are equal by chance.
_MAGNIFIED = 1000
_OPENING = re.compile(
    r"^def (?:forward|joint)\((?:.*|\n(?: .*\n)*)\):\n(?:    SIZE\..*\n)*", re.MULTILINE
)


class GeneralCode:
    """Writes the graph's formulas into code.

    A loop over a size gives each sample other nodes, so the graph has no formulas then. The folded
    code of the samples is still alike, and the formulas are fitted to that.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.formulas = SizeFormulas.of(snapshot)
        self._samples = samples_of(snapshot, When.SAMPLED)
        self.sizes = self._samples[0][0]
        self._latest: tuple[Sizes, Recording | None] | None = None
        #: The axes that the code is general in, if there is any code.
        self.names = (
            self.formulas.names
            if self.formulas
            else [
                name
                for name, size in self.sizes.items()
                if any(s[name] != size for s, _ in self._samples)
            ]
        )

    @cached_property
    def code(self) -> str | None:
        """The first recording's functions, or None if no axis has formulas."""
        if self.formulas:
            code = self._with_formulas(self._snapshot.main, self.sizes)
        elif len(self._samples) >= FEWEST_SAMPLES:
            code = self._fitted_to_loops()
        else:
            return None
        return code and with_opening(code, [*self._size_statements()])

    def code_of(self, recording: Recording, sizes: Sizes) -> str:
        """Return the code of a recording that was made at these sizes.

        The sizes behind strides are often equal by chance, and the code would then be folded in
        another way than the first recording's. So they are told apart by their formulas.
        """
        strided = self.formulas and self.formulas.derived
        general = strided and self.code and self._with_formulas(recording, sizes)
        if not general:
            return graph_code(recording)
        return with_opening(general, [*self._size_statements()])

    def at(self, sizes: Sizes) -> Recording | None:
        """Return the first recording at other sizes, if the formulas give a graph there."""
        if self.formulas:
            return self.formulas.at(sizes)
        fixed = (name for name in self.sizes if name not in self.names)
        if not self.code or any(
            sizes.get(name, self.sizes[name]) != self.sizes[name] for name in fixed
        ):
            return None
        main, budget = self._snapshot.main, ReadBudget()
        try:
            functions = functions_at(self.code, {**self.sizes, **sizes})
            forward = Graph(*unfold(functions, "forward", budget), main.state)
            joint = main.joint and Graph(*unfold(functions, "joint", budget), main.state)
            return replace(main, forward=forward, joint=joint)
        except Malformed:
            return None

    def gives(self, recording: Recording, sizes: Sizes) -> bool:
        """Return whether the formulas give exactly this recording's graphs at these sizes."""
        if self.formulas and len(recording.forward.nodes) != len(self._snapshot.main.forward.nodes):
            return False
        if not self._latest or self._latest[0] != sizes:  # Most conditions have the same sizes.
            self._latest = (sizes, self.at(sizes))
        expected = self._latest[1]
        return expected is not None and same_graphs(expected, recording)

    def _with_formulas(self, recording: Recording, sizes: Sizes) -> str | None:
        """Fold the recording at stand-in sizes, and put formulas in place of the numbers that move.

        Two stand-ins tell the graph's formulas apart. A loop may compute with a number that no node
        has, such as the difference of two rounds, and fitting that takes four.
        """
        formulas = self.formulas
        assert formulas is not None
        points: list[Sizes] = []
        codes: list[str] = []
        for seed in range(4):
            points.append(self._stand_ins(formulas, seed))
            if not (moved := formulas.resized(recording, sizes, points[-1])):
                return None
            codes.append(graph_code(moved))
            if len(codes) % 2 == 0 and (code := _merged(codes, _lookup(formulas.formulas, points))):
                return code
        return None

    def _stand_ins(self, formulas: SizeFormulas, seed: int) -> Sizes:
        draw, sizes = random.Random(seed), formulas.completed({})
        moving = (*formulas.names, *formulas.derived)
        return {n: _MAGNIFIED * sizes[n] + int(draw.random() * _MAGNIFIED / 4) for n in moving}

    def _fitted_to_loops(self) -> str | None:
        codes = [graph_code(recording) for _, recording in self._samples]
        forms = [Template(code).between for code in codes]
        alike = [at for at, form in enumerate(forms) if form == forms[0]]
        if len(alike) < FEWEST_SAMPLES:
            return None
        points = [self._samples[at][0] for at in alike]
        return _merged([codes[at] for at in alike], _lookup((), points))

    def _size_statements(self) -> Iterator[str]:
        """Yield the statements with which a call reads each size from its inputs."""
        samples = samples_of(self._snapshot, When.SAMPLED, When.AT)
        inputs = ([node for node in r.forward.nodes if node.op == "input"] for _, r in samples)
        sources: dict[Column, str] = {}
        for nodes in zip(*inputs):
            for axis, column in enumerate(zip(*(node.shape or () for node in nodes))):
                path = input_text(nodes[0].args[0], nodes[0].args[1:])
                sources.setdefault(column, f"{path}.shape[{axis}]")
        for name in self.names:
            if source := sources.get(tuple(sizes[name] for sizes, _ in samples)):
                yield f"{HOLDER}.{name} = {source}"
        for name, formula in self.formulas.derived.items() if self.formulas else ():
            yield f"{HOLDER}.{name} = {formula_text(formula, f'{HOLDER}.')}"


def _lookup(
    known: Sequence[Formula], points: Sequence[Sizes]
) -> Callable[[Column], Formula | None]:
    """Return a function that finds a column's formula among the known ones, or else fits one."""
    table = {repr(column_of(formula, points)): formula for formula in reversed(known)}

    def formula_for(column: Column) -> Formula | None:
        if (key := repr(column)) not in table and (found := fit(points, column, list(points[0]))):
            table[key] = found
        return table.get(key)

    return formula_for


def _merged(codes: Sequence[str], formula_for: Callable[[Column], Formula | None]) -> str | None:
    """Return one code with formulas for all, or None if they differ in more than those give."""
    first, *others = map(Template, codes)
    if f"{HOLDER}." in codes[0] or any(other.between != first.between for other in others):
        return None
    return first.merged(others, formula_for)


def with_opening(code: str, statements: Sequence[str]) -> str:
    """Return the code with these statements in `forward` and `joint`, after any about sizes."""
    lines = "".join(f"    {statement}\n" for statement in statements)
    return _OPENING.sub(lambda found: found[0] + lines, code)


def functions_at(code: str, sizes: Sizes) -> dict[str, ast.FunctionDef]:
    """Parse functions, and work out their formulas at these sizes."""
    functions = parse_functions(code)
    put_sizes(functions.values(), sizes)
    return functions


def parse_functions(code: str) -> dict[str, ast.FunctionDef]:
    body = ast.parse(code).body
    functions = [statement for statement in body if isinstance(statement, ast.FunctionDef)]
    if len(functions) < len(body):
        raise ValueError("an edit leaves a statement outside any function")
    return {function.name: function for function in functions}
