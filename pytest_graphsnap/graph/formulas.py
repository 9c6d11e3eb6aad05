"""Numbers that follow the sizes of the inputs, and how one is found from samples."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, combinations_with_replacement
from typing import Any, TypeAlias

from .conditions import Sizes

#: The function and the precedence of each operator.
OPERATORS: dict[str, tuple[Callable[[Any, Any], Any], int]] = {
    "+": (operator.add, 1),
    "-": (operator.sub, 1),
    "*": (operator.mul, 2),
    "/": (operator.truediv, 2),
    "//": (operator.floordiv, 2),
    "**": (operator.pow, 3),
}
_HIGHEST_DEGREE = 3


@dataclass(frozen=True, slots=True)
class Arithmetic:
    symbol: str
    left: Formula
    right: Formula


@dataclass(frozen=True, slots=True)
class AsFloat:
    inner: Formula


#: A number, the name of a size, or an expression of those.
Formula: TypeAlias = int | float | str | Arithmetic | AsFloat
#: The values of one number, in each sample.
Column: TypeAlias = tuple[Any, ...]


def value_of(formula: Formula, sizes: Sizes) -> Any:
    if isinstance(formula, Arithmetic):
        apply = OPERATORS[formula.symbol][0]
        return apply(value_of(formula.left, sizes), value_of(formula.right, sizes))
    if isinstance(formula, AsFloat):
        return float(value_of(formula.inner, sizes))
    return sizes[formula] if isinstance(formula, str) else formula


def column_of(formula: Formula, points: Sequence[Sizes]) -> Column:
    return tuple([value_of(formula, sizes) for sizes in points])


def formula_text(formula: Formula, prefix: str = "", precedence: int = 0) -> str:
    """Return Python source with `prefix` before each size, in parentheses if `precedence` asks."""
    if isinstance(formula, AsFloat):
        return f"float({formula_text(formula.inner, prefix)})"
    if not isinstance(formula, Arithmetic):
        return prefix + formula if isinstance(formula, str) else repr(formula)
    own = OPERATORS[formula.symbol][1]
    right = formula_text(formula.right, prefix, own + 1)
    if formula.symbol == "*" and formula.left == -1:
        text = f"-{right}"
    else:
        text = f"{formula_text(formula.left, prefix, own)} {formula.symbol} {right}"
    return f"({text})" if own < precedence else text


def names_in(formula: Formula) -> list[str]:
    """Return the sizes that an integer's formula names, from left to right."""
    if isinstance(formula, Arithmetic):
        return names_in(formula.left) + names_in(formula.right)
    return [formula] if isinstance(formula, str) else []


def quotient(formula: Formula, offset: int, divisor: int) -> Formula:
    """Return `(formula + offset) // divisor`, with its constants gathered into one."""
    match formula:
        case Arithmetic("+" | "-" as symbol, left, int(known)):
            formula, offset = left, OPERATORS[symbol][0](offset, known)
    if offset:
        formula = Arithmetic("+" if offset > 0 else "-", formula, abs(offset))
    return Arithmetic("//", formula, divisor) if divisor > 1 else formula


def fit(points: Sequence[Sizes], column: Column, names: Sequence[str]) -> Formula | None:
    """Return the simplest formula in these sizes that has these values at these points, if any.

    An integer is a sum of at most two products. A float is such a sum, its root or its inverse,
    or one product with a scale.
    """
    products = _products(points, names)
    if all(type(value) is int for value in column):
        return _polynomial(products, column)
    if not all(type(value) is float for value in column):
        return None
    for guess in _float_formulas(products, column):
        try:
            if column_of(guess, points) == column:
                return guess
        except ArithmeticError:
            continue
    return None


def _products(points: Sequence[Sizes], names: Sequence[str]) -> dict[Formula, Column]:
    """Return the products of the sizes that vary, the shortest first, with their values."""
    varying: dict[Formula, Column] = {
        name: values for name in names if len(set(values := column_of(name, points))) > 1
    }
    return {
        reduce(_times, chosen): tuple(map(math.prod, zip(*(varying[f] for f in chosen))))
        for degree in range(1, _HIGHEST_DEGREE + 1)
        for chosen in combinations_with_replacement(varying, degree)
    }


def _times(left: Formula, right: Formula) -> Formula:
    if isinstance(right, Arithmetic) and right.symbol == "*":
        return _times(_times(left, right.left), right.right)
    if 1 in (left, right):
        return left if right == 1 else right
    return Arithmetic("*", left, right)


def _polynomial(products: dict[Formula, Column], column: Column) -> Formula | None:
    """Return a sum of one or two terms that gives `column`, with a spare sample to confirm it."""
    ones = (1,) * len(column)
    for product, values in products.items():
        if (solved := _solve(values, ones, column)) and (not solved[1] or len(set(values)) > 2):
            return _sum((solved[0], product), (solved[1], 1))
    for (short, u), (long, v) in combinations(products.items(), 2):
        if len(set(zip(u, v))) > 3 and (solved := _solve(v, u, column)):
            return _sum((solved[0], long), (solved[1], short))
    return None


def _solve(u: Column, v: Column, column: Column) -> tuple[int, int] | None:
    """Return the integers `a` and `b` for which `a * u + b * v` is the column."""
    for at in range(1, len(column)):
        if determinant := u[0] * v[at] - u[at] * v[0]:
            a = (column[0] * v[at] - column[at] * v[0]) // determinant
            b = (u[0] * column[at] - u[at] * column[0]) // determinant
            return (a, b) if all(a * x + b * y == z for x, y, z in zip(u, v, column)) else None
    return None


def _sum(*terms: tuple[int, Formula]) -> Formula:
    """Add up products with their coefficients, the positive ones first."""
    first, *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] < 0)
    total = _times(*first)
    for coefficient, product in rest:
        total = Arithmetic(
            "+" if coefficient > 0 else "-", total, _times(abs(coefficient), product)
        )
    return total


def _float_formulas(products: dict[Formula, Column], column: Column) -> Iterator[Formula]:
    """Yield candidate formulas for floats, including equal ones that round differently."""

    def polynomial(power: int) -> Iterator[Formula]:
        try:
            whole = tuple([round(value**power) for value in column])
        except ArithmeticError:
            return
        if len(set(whole)) > 1 and (found := _polynomial(products, whole)):
            yield found

    yield from map(AsFloat, polynomial(1))
    yield from (Arithmetic("**", square, 0.5) for square in polynomial(2))
    yield from (Arithmetic("/", 1, inverse) for inverse in polynomial(-1))
    for square in polynomial(-2):
        yield Arithmetic("**", square, -0.5)
        yield Arithmetic("/", 1, Arithmetic("**", square, 0.5))
    for product, values in products.items():
        if column[0] and values[0]:
            yield Arithmetic("*", _rounded(column[0] / values[0]), product)
            yield Arithmetic("/", product, _rounded(values[0] / column[0]))
            yield Arithmetic("/", _rounded(column[0] * values[0]), product)


def _rounded(scale: float) -> float:
    """Round to 12 digits, which most likely gives the literal that the code holds."""
    return float(f"{scale:.12g}")
