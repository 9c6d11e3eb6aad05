"""How code names the sizes of `vary=`: puts formulas in place of numbers, and numbers back."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..graph.conditions import Sizes
from ..graph.formulas import OPERATORS, Column, Formula, formula_text
from .annotation_formulas import SHAPE, formula, type_length
from .read_budget import Malformed

#: In code, a size is an attribute of this helper. In an annotation, its name stands alone.
HOLDER = "SIZE"

_TOKEN = re.compile(
    r'(?<!"): "(?P<annotation>(?:[^"\\]|\\.)*)"|"(?:[^"\\]|\\.)*"'
    r"|(?<![\w.])(?P<number>-?\d+(?P<fraction>(?:\.\d+)?(?:e[-+]\d+)?))"
)
_DIGITS = re.compile(r"(?<!\w)\d+")
_OPERATOR = re.compile(r" (?:[-+*%]|//) ")
_SYMBOLS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Pow: "**",
}


class Template:
    """Code, taken apart into its numbers and the text between them."""

    def __init__(self, code: str) -> None:
        self.numbers: list[int | float] = []
        self.between: list[str] = []
        self._prefixes: list[str] = []
        end = 0
        for start, stop, kind, prefix in _numbers_in(code):
            self.numbers.append(kind(code[start:stop]))
            self.between.append(code[end:start])
            self._prefixes.append(prefix)
            end = stop
        self.between.append(code[end:])

    def merged(
        self, others: Sequence[Template], formula_for: Callable[[Column], Formula | None]
    ) -> str | None:
        """Return the code with a formula for each number that the others have otherwise.

        Return None if `formula_for` has none for one of them.
        """
        parts = [self.between[0]]
        for at, column in enumerate(zip(self.numbers, *(other.numbers for other in others))):
            found = column[0] if len(set(column)) == 1 else formula_for(column)
            if found is None:
                return None
            before, after = self.between[at : at + 2]
            # Beside an operator, it is part of a loop's own formula.
            tight = _OPERATOR.search(before[-4:]) or _OPERATOR.match(after)
            parts += [formula_text(found, self._prefixes[at], 3 if tight else 0), after]
        return "".join(parts)


def _numbers_in(code: str) -> Iterator[tuple[int, int, type, str]]:
    """Yield where each number starts and ends, its type, and what precedes a size's name there."""
    for token in _TOKEN.finditer(code):
        if token["number"]:
            yield *token.span("number"), float if token["fraction"] else int, f"{HOLDER}."
        elif token["annotation"]:
            start = token.start("annotation")
            for shape in SHAPE.finditer(code, start, start + type_length(token["annotation"])):
                for number in _DIGITS.finditer(code, *shape.span()) if shape["sizes"] else ():
                    yield *number.span(), int, ""


def put_sizes(functions: Iterable[ast.FunctionDef], sizes: Sizes) -> None:
    """Replace each formula by its value, and drop the statements about sizes."""
    functions, known = list(functions), dict(sizes)
    for function in functions:
        function.body = [line for line in function.body if not take_size(line, known)]
        if not function.body:
            raise Malformed(function, "this function is empty")
    evaluator = SizeEvaluator(known)
    for function in functions:
        evaluator.visit(function)


def take_size(statement: ast.stmt, sizes: dict[str, int]) -> bool:
    """Return whether a statement sets or checks a size. Add the size that it derives, if any."""
    match statement:
        case ast.Assign([ast.Attribute(ast.Name(holder), name)], value) if holder == HOLDER:
            if (
                name not in sizes
                and type(size := _number(SizeEvaluator(sizes).visit(value))) is int
            ):
                sizes[name] = size
            return True
        case ast.Assert(ast.Compare(ast.Attribute(ast.Name(holder)))):
            return holder == HOLDER
    return False


def _literal(value: float, where: ast.AST) -> ast.AST:
    number = ast.copy_location(ast.Constant(abs(value)), where)
    return ast.copy_location(ast.UnaryOp(ast.USub(), number), where) if value < 0 else number


def _number(node: ast.AST) -> Any:
    """Return the value of a literal float or 64-bit integer, or else None."""
    match node:
        case ast.Constant(value) if type(value) is float or (type(value) is int and value < 2**63):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant() as inner) if (
            value := _number(inner)
        ) is not None:
            return -value
    return None


class SizeEvaluator(ast.NodeTransformer):
    """Puts numbers in place of formulas. With `bare`, sizes are named as in an annotation."""

    def __init__(self, sizes: Sizes, bare: bool = False) -> None:
        self._sizes, self._bare = sizes, bare
        self._annotations: dict[str, str] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Name("float"), [inner], []) if HOLDER in ast.unparse(inner):
                value = _number(self.visit(inner))
                return node if value is None else _literal(float(value), node)
            case ast.Attribute(ast.Name(holder), name) if holder == HOLDER and name in self._sizes:
                return _literal(self._sizes[name], node)
            case ast.Name(name) if self._bare and name in self._sizes:
                return _literal(self._sizes[name], node)
            case ast.BinOp(op=op) if type(op) in _SYMBOLS:
                return self._arithmetic(node, _SYMBOLS[type(op)])
            case ast.Name() | ast.Constant():
                return node
        annotation = getattr(node, "annotation", None)
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            with Malformed.at(annotation):
                annotation.value = self._annotation(annotation.value)
        return self.generic_visit(node)

    def _arithmetic(self, node: ast.BinOp, symbol: str) -> ast.AST:
        """Return a formula's value, or the formula if it has none: `1 / (length - 1)` at length 1.

        A condition's edits replace such a statement. Unfolding refuses any that is left.
        """
        self.generic_visit(node)
        a, b = _number(node.left), _number(node.right)
        if a is None or b is None or (symbol == "**" and (a < 0 or abs(b) != 0.5)):
            return node
        try:
            return _literal(OPERATORS[symbol][0](a, b), node)
        except ArithmeticError:
            return node

    def _annotation(self, text: str) -> str:
        def shape(found: re.Match[str]) -> str:
            sizes = found["sizes"] and [self._size(part.strip()) for part in found[0].split(",")]
            return ", ".join(sizes) if sizes else found[0]

        if text not in self._annotations:
            end = 0 if text.startswith("= ") else type_length(text)
            self._annotations[text] = SHAPE.sub(shape, text[:end]) + text[end:]
        return self._annotations[text]

    def _size(self, text: str) -> str:
        """Work out one size of a shape. The names of a block or a loop are left for unfolding."""
        if text.isdigit() or text in ("", "?"):
            return text
        return ast.unparse(SizeEvaluator(self._sizes, bare=True).visit(formula(text)))
