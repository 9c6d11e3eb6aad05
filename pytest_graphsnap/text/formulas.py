"""Writes the integers that follow the inputs' sizes as formulas, and works those out again."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Sequence
from itertools import combinations, combinations_with_replacement

from ..graph.conditions import Sizes
from .budget import Malformed
from .notes import SHAPE, formula, type_length

#: In code, a size is an attribute of this helper. In an annotation, its name stands alone.
HOLDER = "SIZE"
#: The fewest recordings that leave one to check a formula on.
FEWEST = 3

_TOKEN = re.compile(
    r'(?<!"): "(?P<note>(?:[^"\\]|\\.)*)"|"(?:[^"\\]|\\.)*"'
    r"|(?<![\w.+-])(?P<int>-?(?!0\.)\d+)(?:\.0)?(?![\w.])"
)
_DIGITS = re.compile(r"(?<!\w)\d+")
_OPERATOR = re.compile(r" (?:[-+*%]|//) ")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}

#: A sum of terms: each a factor, and the sizes that it multiplies.
Formula = tuple[tuple[int, tuple[str, ...]], ...]


class _Numbers:
    """Code, taken apart into its integers and the text between them."""

    def __init__(self, code: str) -> None:
        spans: list[tuple[int, int, bool]] = []
        for token in _TOKEN.finditer(code):
            if token["int"]:
                spans.append((*token.span("int"), False))
            elif token["note"]:
                start = token.start("note")
                for shape in SHAPE.finditer(code, start, start + type_length(token["note"])):
                    numbers = _DIGITS.finditer(code, *shape.span()) if shape["sizes"] else ()
                    spans += [(*number.span(), True) for number in numbers]
        self.values = [int(code[start:end]) for start, end, _ in spans]
        self.in_shape = [in_shape for _, _, in_shape in spans]
        ends = [0, *(end for _, end, _ in spans)]
        self.between = [code[a:b] for a, b in zip(ends, [*(span[0] for span in spans), None])]


def generalised(samples: Sequence[tuple[Sizes, str]]) -> str | None:
    """Return the first sample's code with formulas that give every sample of the same form.

    None says that too few have its form, or that an integer follows no formula.
    """
    taken = [(sizes, _Numbers(code)) for sizes, code in samples]
    first = taken[0][1]
    alike = [(sizes, numbers) for sizes, numbers in taken if numbers.between == first.between]
    if len(alike) < FEWEST:
        return None
    points = [sizes for sizes, _ in alike]
    found: dict[tuple[int, ...], Formula | None] = {}
    parts = [first.between[0]]
    for at, values in enumerate(zip(*(numbers.values for _, numbers in alike))):
        after = first.between[at + 1]
        if len(set(values)) == 1:
            parts += [str(values[0]), after]
            continue
        if values not in found:
            found[values] = formula_for(points, values)
        if (fitted := found[values]) is None:
            return None
        text = _text(fitted, "" if first.in_shape[at] else f"{HOLDER}.")
        if " " in text and (_OPERATOR.search(first.between[at][-4:]) or _OPERATOR.match(after)):
            text = f"({text})"  # It is part of a loop's own formula.
        parts += [f"float({text})", after[2:]] if after.startswith(".0") else [text, after]
    return "".join(parts)


def formula_for(points: Sequence[Sizes], values: tuple[int, ...]) -> Formula | None:
    """Return the simplest sum of one or two terms. Two points fix it, and the rest check it."""
    names = [name for name in points[0] if len({point[name] for point in points}) > 1]
    products = [p for degree in (1, 2, 3) for p in combinations_with_replacement(names, degree)]
    columns = {p: [math.prod(point[name] for name in p) for point in points] for p in products}
    columns[()] = [1] * len(points)
    pairs: list[tuple[tuple[str, ...], tuple[str, ...]]] = [(p, ()) for p in products]
    if len(points) > FEWEST:
        pairs += [(q, p) for p, q in combinations(products, 2)]
    for p, q in pairs:
        u, v = columns[p], columns[q]
        if determinant := u[0] * v[1] - u[1] * v[0]:
            a = (values[0] * v[1] - values[1] * v[0]) // determinant
            b = (u[0] * values[1] - u[1] * values[0]) // determinant
            if all(a * x + b * y == value for x, y, value in zip(u, v, values)):
                terms = [(factor, names) for factor, names in ((a, p), (b, q)) if factor]
                return tuple(sorted(terms, key=lambda term: term[0] < 0))
    return None


def value_of(terms: Formula, sizes: Sizes) -> int:
    return sum(factor * math.prod(sizes[name] for name in names) for factor, names in terms)


def _text(terms: Formula, prefix: str) -> str:
    text = ""
    for factor, names in terms:
        shown = [str(abs(factor))] * (abs(factor) != 1 or not names)
        sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
        text += sign + " * ".join([*shown, *(prefix + name for name in names)])
    return text


def put_sizes(function: ast.FunctionDef, sizes: Sizes) -> ast.FunctionDef:
    """Replace each formula by its value, and drop what only serves to run the file."""
    function.body = [statement for statement in function.body if not _about_sizes(statement)]
    if not function.body:
        raise Malformed(function, "this function is empty")
    _Putter(sizes).visit(function)
    return function


def _about_sizes(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign([ast.Attribute(ast.Name(name))]) | ast.Assert(
            ast.Compare(ast.Attribute(ast.Name(name)))
        ):
            return name == HOLDER
    return False


def _literal(value: float, where: ast.AST) -> ast.AST:
    number = ast.copy_location(ast.Constant(abs(value)), where)
    return ast.copy_location(ast.UnaryOp(ast.USub(), number), where) if value < 0 else number


def _integer(node: ast.AST) -> int | None:
    match node:
        case ast.Constant(value) if type(value) is int and value < 2**63:
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(value)) if type(value) is int and value < 2**63:
            return -value
    return None


class _Putter(ast.NodeTransformer):
    def __init__(self, sizes: Sizes, bare: bool = False) -> None:
        self._sizes, self._bare = sizes, bare
        self._notes: dict[str, str] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Name("float"), [inner], []) if HOLDER in ast.unparse(inner):
                value = _integer(self.visit(inner))
                return node if value is None else _literal(float(value), node)
            case ast.Attribute(ast.Name(holder), name) if holder == HOLDER and name in self._sizes:
                return _literal(self._sizes[name], node)
            case ast.Name(name) if self._bare and name in self._sizes:
                return _literal(self._sizes[name], node)
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                self.generic_visit(node)
                a, b = _integer(node.left), _integer(node.right)
                return (
                    node if a is None or b is None else _literal(_OPERATORS[type(op)](a, b), node)
                )
            case ast.Name() | ast.Constant():
                return node
        note = getattr(node, "annotation", None)
        if isinstance(note, ast.Constant) and isinstance(note.value, str):
            with Malformed.at(note):
                note.value = self._note(note.value)
        return self.generic_visit(node)

    def _note(self, text: str) -> str:
        def shape(found: re.Match[str]) -> str:
            sizes = found["sizes"] and [self._size(part.strip()) for part in found[0].split(",")]
            return ", ".join(sizes) if sizes else found[0]

        if text not in self._notes:
            end = 0 if text.startswith("= ") else type_length(text)
            self._notes[text] = SHAPE.sub(shape, text[:end]) + text[end:]
        return self._notes[text]

    def _size(self, text: str) -> str:
        """What a block or a loop puts into a size is left for unfolding."""
        if text.isdigit() or text in ("", "?"):
            return text
        return ast.unparse(_Putter(self._sizes, bare=True).visit(formula(text)))
