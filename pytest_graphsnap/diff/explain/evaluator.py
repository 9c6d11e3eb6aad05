"""Evaluates each rewrite once, and imports torch only for one that has to be run."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Hashable
from functools import cached_property, partial

from ...graph import ops
from ...graph.node import Node
from ...graph.tags import Collective, Flag, Unrecognised
from ...relations.rewrite.sides import Rewrite
from ...runtime.budget import Budget
from ...verify.answer import Answer, Reason, Same, Unknown

#: The address space that torch's CPU build and small trials take.
_FOR_TORCH = 700 * 2**20


def can_run(node: Node) -> bool:
    """Return whether a node computes from its operands alone, and is safe to run."""
    if any(isinstance(tag, Collective | Unrecognised) or tag is Flag.EFFECT for tag in node.tags):
        return False
    return node.op in ops.BRANCHES or ops.evaluable(node.op)


class Evaluator:
    """The budget and the cache of answers for one comparison, with all of its conditions."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.budget = Budget()
        self._answers: dict[Hashable, Answer] = {}

    def answer(self, rewrite: Rewrite, quick: bool = False) -> Answer:
        """With `quick`, only compare the results on ordinary values."""
        key = (rewrite.key, quick, bool(rewrite.given))
        if key not in self._answers:
            self._answers[key] = self._answer(rewrite, quick)
        return self._answers[key]

    def _answer(self, rewrite: Rewrite, quick: bool) -> Answer:
        if rewrite.is_trivial():
            return Same(0)
        if not self.enabled:
            return Unknown(Reason.TURNED_OFF)
        if impure := next((node for node in rewrite.nodes() if not can_run(node)), None):
            return Unknown(Reason.NOT_PURE, impure.op)
        return self._evaluate(rewrite, quick=quick)

    @cached_property
    def _evaluate(self) -> Callable[..., Answer]:
        if "torch" not in sys.modules and not _has_room():
            return lambda *_, **__: Unknown(Reason.NO_MEMORY)
        try:
            from ...relations.rewrite.evaluate import evaluate
            from ...runtime.sizing import Sizer
        except ImportError:
            return lambda *_, **__: Unknown(Reason.NO_TORCH)
        return partial(evaluate, budget=self.budget, sizer=Sizer())


def _has_room() -> bool:
    """Under a cap on memory, importing torch fails halfway, and leaves none for the report."""
    try:
        mmap.mmap(-1, _FOR_TORCH).close()
    except OSError:
        return False
    return True
