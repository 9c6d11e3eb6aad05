"""Answers a question by running both of its sides on hostile trials, in float64."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..capture.pytorch import private
from ..graph.types import tensors_in
from ..verify.answer import Answer, Reason, Same
from . import budget as limits
from .axes import shrunk
from .budget import Budget, Refused
from .examination import Examination
from .interpreter import Interpreter
from .question import Question
from .sizing import Sizer

#: A question whose tensors hold more elements than this is shortened where it can be.
_SMALL = 100_000


class Runner:
    """Answers the questions of one comparison, within one budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._sizer = budget, Sizer()

    def answer(self, question: Question, only_measure: bool = False) -> Answer:
        """With `only_measure`, say how far the values are apart on ordinary ones, and no more."""
        self._budget.next_question()
        small = question if _elements(question) <= _SMALL else shrunk(question, 5)
        try:
            with _undisturbed():
                found = self._examine(small, only_measure)
                if small.key == question.key or not isinstance(found, Same):
                    return found
                # What holds at two lengths is no accident of one.
                again = self._examine(shrunk(question, 3), True)
                return replace(found, shrunk=True) if isinstance(again, Same) else again
        except Refused as refusal:
            return refusal.answer

    def _examine(self, question: Question, only_measure: bool) -> Answer:
        if sum(leaf.type.numel for leaf in question.leaves) > limits.ELEMENTS // 2:
            raise Refused(Reason.TOO_LARGE)
        interpreter = Interpreter(question, self._budget, self._sizer)
        return Examination(question, interpreter, self._budget).answer(only_measure)


def _elements(question: Question) -> int:
    types = [leaf.type for leaf in question.leaves]
    return sum(
        t.numel for t in (*types, *(t for n in question.nodes() for t in tensors_in(n.type)))
    )


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep the caller's modes out of the trials, and the trials out of the caller's state."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(private.no_torch_function())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield
