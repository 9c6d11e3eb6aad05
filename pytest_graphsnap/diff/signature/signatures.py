"""Gives each difference its signature, or that of an earlier one which is the same edit.

One edit can give each layer other numbers: a scale that is computed from the width, a table of
another length, another sample of one initialiser. Only the earlier differences can show that.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ...graph.paths import last_part
from ...graph.starts import Start
from ...graph.types import Type, tensors_in
from ..differences import Difference, NodeDifference, TensorChanged, Trait
from ..measure_differences import StartChanged
from .call_splitter import first_operand_sizes
from .forms import Signature
from .node_forms import NodeForms
from .other_forms import form_of

#: A number counts as computed from a size if it is a constant times one of these powers of it.
_POWERS = (1, -1, 0.5, -0.5)
#: How many earlier edits an edit is compared with.
_MOST_TRIED = 8
#: How far two samples of one initialiser may be apart, as shares of the standard deviation.
_STD_APART, _MEAN_APART = 0.2, 0.5


class Signatures:
    """Call it with each difference of one report. It remembers those that it has seen."""

    def __init__(self) -> None:
        self._nodes = NodeForms()
        self._known: dict[Difference, Signature] = {}
        #: The earlier edits that have kept their own signature, under what a like one would share.
        self._calls: dict[Hashable, list[NodeDifference]] = defaultdict(list)
        self._starts: dict[Hashable, list[StartChanged]] = defaultdict(list)
        #: By a constant's name and then its type: the form of the first change to its values.
        self._tables: dict[str, dict[Type, Hashable]] = defaultdict(dict)

    def __call__(self, one: Difference) -> Signature:
        if one not in self._known:
            if isinstance(one, NodeDifference):
                self._known[one] = self._of_node(one)
            else:
                self._known[one] = Signature((type(one).__name__, ""), self._form(one))
        return self._known[one]

    def position(self, one: Difference) -> Hashable:
        """Return where in its module an edit is, which its signature leaves out.

        A report may fold equal edits of one module into one line. Two models have had the same
        edit only if this is equal too.
        """
        return self._nodes.position(one) if isinstance(one, NodeDifference) else None

    def _of_node(self, one: NodeDifference) -> Signature:
        """Give `x * 64 ** -0.5` the signature of an earlier `x * 16 ** -0.5` on a narrower `x`."""
        own = self._nodes.signature(one)
        if not own.numbers:
            return own
        earlier = self._calls[own.action, own.form]
        for other in earlier[-_MOST_TRIED:]:
            numbers = self._known[other].numbers
            if numbers == own.numbers:
                return own
            if _scale_with_sizes(numbers, own.numbers, _sizes(other), _sizes(one)):
                return replace(own, numbers=numbers, sizes=own.sizes + own.numbers)
        earlier.append(one)
        return own

    def _form(self, one: Difference) -> Hashable:
        if isinstance(one, TensorChanged) and one.trait is Trait.VALUES:
            return self._form_of_table(one)
        return self._form_of_start(one) if isinstance(one, StartChanged) else form_of(one)

    def _form_of_table(self, one: TensorChanged) -> Hashable:
        """Give the constants of one name the first one's form, although their values differ.

        If two of one dtype and shape have changed in different ways, the later keeps its own form.
        """
        own, by_type = form_of(one), self._tables[last_part(one.path)]
        is_like_the_others = by_type.setdefault(one.after.type, own) == own
        return next(iter(by_type.values())) if is_like_the_others else own

    def _form_of_start(self, one: StartChanged) -> Hashable:
        """Give a parameter the form of an earlier one whose initial values changed much alike."""
        earlier = self._starts[last_part(one.path), one.trait]
        for other in earlier[-_MOST_TRIED:]:
            if _are_near(other.before, one.before) and _are_near(other.after, one.after):
                return self._known[other].form
        earlier.append(one)
        return form_of(one), len(earlier)


def _sizes(one: NodeDifference) -> list[int]:
    """Return the sizes of a node's first operand, and then those of its result."""
    result = [size for t in tensors_in(one.node.type) for size in t.shape if size]
    return first_operand_sizes(one.ends[-1][0], one.node) + result


def _scale_with_sizes(
    first: Sequence[float], second: Sequence[float], first_sizes: list[int], second_sizes: list[int]
) -> bool:
    """Return whether two calls' numbers are equal, or in a ratio that one of their sizes gives."""
    ratios = [math.log(b) - math.log(a) for a, b in zip(first_sizes, second_sizes) if min(a, b) > 0]

    def scales(a: float, b: float) -> bool:
        if not (min(a, b) > 0 or max(a, b) < 0):
            return False
        ratio = math.log(abs(b)) - math.log(abs(a))
        return any(math.isclose(ratio, r * p, rel_tol=1e-6) for r in ratios for p in _POWERS)

    return all(a == b or scales(a, b) for a, b in zip(first, second))


def _are_near(a: Start, b: Start) -> bool:
    return (
        a.form is b.form
        and abs(a.typical_std - b.typical_std) <= _STD_APART * a.typical_std
        and abs(a.mean[0] - b.mean[0]) <= _MEAN_APART * a.typical_std
    )
