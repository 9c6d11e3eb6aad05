"""Answers questions once each, and imports torch only for one that has to be run."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING

from ...graph import ops
from ...graph.facts import facts
from ...graph.node import Node
from ...graph.syntax import template
from ...graph.tags import Collective, Flag, Unrecognised
from ...graph.values import Operand, Ref
from ...runtime.budget import Budget
from ...runtime.question import Question
from ...verify.answer import Answer, Reason, Same, Unknown
from ..detect.node_diff import counted_modes

if TYPE_CHECKING:
    from ...runtime.evaluation import Runner

#: The address space that torch's CPU build and small trials take.
_FOR_TORCH = 700 * 2**20


def can_run(node: Node) -> bool:
    if any(isinstance(tag, Collective | Unrecognised) or tag is Flag.EFFECT for tag in node.tags):
        return False
    return node.op in ("branch", "expect") or ops.evaluable(node.op)


def _has_room() -> bool:
    """Under a cap on memory, importing torch fails halfway, and leaves none for the report."""
    try:
        mmap.mmap(-1, _FOR_TORCH).close()
    except OSError:
        return False
    return True


class Evaluator:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.budget = Budget()
        self._evaluator: Runner | None = None
        self._answers: dict[Hashable, Answer] = {}

    def answer(self, question: Question, only_measure: bool = False) -> Answer:
        key = (question.key, only_measure)
        if key not in self._answers:
            self._answers[key] = self._answer(question, only_measure)
        return self._answers[key]

    def _answer(self, question: Question, only_measure: bool) -> Answer:
        if _identical(question):
            return Same(0)
        if not self.enabled:
            return Unknown(Reason.TURNED_OFF)
        if impure := next((node for node in question.nodes() if not can_run(node)), None):
            return Unknown(Reason.NOT_PURE, impure.op)
        if self._evaluator is None:
            if "torch" not in sys.modules and not _has_room():
                return Unknown(Reason.NO_MEMORY)
            try:
                from ...runtime.evaluation import Runner
            except ImportError:
                return Unknown(Reason.NO_TORCH)
            self._evaluator = Runner(self.budget)
        return self._evaluator.answer(question, only_measure)


def _identical(question: Question) -> bool:
    """Whether both sides are the same operations, although one may compute a value twice."""
    table: dict[Hashable, int] = {}
    results = []
    for program in question.sides:
        numbers = list(range(-question.start, 0))

        def number(operand: Operand, numbers: list[int] = numbers) -> tuple[int, tuple[int, ...]]:
            assert isinstance(operand, Ref)
            return numbers[operand.index], operand.item

        for node in program.nodes:
            # Two of these are two tensors, although made the same way; dropouts, once training.
            known = facts(node.op)
            apart = node.op == "gap" or known.dropout or known.uninitialised
            if apart or ops.ordered(node) or ops.written(node):
                return False
            operands = list(map(number, node.operands))
            key = (template(node), *(sorted(operands) if ops.commutes(node) else operands))
            numbers.append(table.setdefault((key, node.type, counted_modes(node)), len(table)))
        results.append(list(map(number, program.results)))
    return results[0] == results[1]
