"""What each side does in one trial, and whether the two agree."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from ..graph import ops
from ..verify.answer import Aspect, Case, Different, Reason
from . import agreement
from .agreement import as_tensors, same_form
from .budget import Refused
from .interpreter import Interpreter, Raised, Run, Settings
from .question import Program, Question, Role
from .steps import breaks_ties
from .trials import Trial

NOT_FINITE = (Case.NOT_FINITE, Case.MASKED_OUT)
_NOISY_RUNS = 2
#: On ordinary values, no rounding explains a difference of this share.
_PLAIN = 1e-3
_PARTS = ((Aspect.VALUES, "results"), (Aspect.WRITES, "written"), (Aspect.GRADIENTS, "gradients"))


@dataclass
class Outcome:
    """What one side did in one trial."""

    run: Run
    results: list[torch.Tensor]
    #: The leaves that outlive the call, as it left them.
    written: list[torch.Tensor]
    gradients: list[torch.Tensor]
    #: The weights that get no gradient, which is not the same as one of zeros.
    unreached: list[int]


class Sides:
    def __init__(self, question: Question, interpreter: Interpreter) -> None:
        self._question, self._interpreter = question, interpreter
        wide = any(leaf.type.dtype == "float64" for leaf in question.leaves)
        self.rtol = agreement.RTOL_OF_FLOAT64 if wide else agreement.RTOL
        self._writes = any(map(ops.written, question.nodes()))
        self._breaks_ties = any(map(breaks_ties, question.nodes()))

    def run(self, program: Program, given: Sequence[torch.Tensor], settings: Settings) -> Outcome:
        leaves = self._question.leaves
        given = [
            value.detach().requires_grad_() if settings.gradients and leaf.learns else value
            for value, leaf in zip(given, leaves)
        ]
        run = self._interpreter.run(program, given, settings)
        results = as_tensors(run.results)
        written = [value for value, leaf in zip(run.values, leaves) if leaf.held and self._writes]
        learning = [at for at, value in enumerate(given) if value.requires_grad]
        # What is written to a buffer carries its gradient into the next call.
        found = _gradients([*results, *written], [given[at] for at in learning])
        pairs = list(zip(learning, found))
        gradients = [torch.zeros_like(given[at]) if g is None else g for at, g in pairs]
        if any(t.layout is not torch.strided for t in (*results, *gradients)):
            raise Refused(Reason.NOT_PURE, "sparse")
        unreached = [at for at, g in pairs if g is None and leaves[at].role is Role.WEIGHT]
        results, written = ([t.detach() for t in part] for part in (results, written))
        return Outcome(run, results, written, gradients, unreached)

    def disagreement(
        self,
        trial: Trial,
        given: list[torch.Tensor],
        settings: Settings,
        old: Outcome,
        new: Outcome,
        doubt: bool,
    ) -> Different | None:
        """With `doubt`, even a large difference may be put down to rounding."""
        if not same_form(old.results, new.results) or not same_form(old.written, new.written):
            return Different(Aspect.SHAPES, trial.case, trial.magnitude)
        if self._question.about_strides and _strides(old.results) != _strides(new.results):
            return Different(Aspect.STRIDES)
        noisy: list[list[Outcome]] = []
        for aspect, part in _PARTS[: 2 if trial.case in NOT_FINITE else 3]:
            of_gradients = aspect is Aspect.GRADIENTS
            for at, (a, got) in enumerate(zip(getattr(old, part), getattr(new, part))):
                b = _where_defined(a, got, trial) if of_gradients else got
                if agreement.agree(a, b, self.rtol):
                    continue
                floor = 100 * self.rtol * _gradient_scale(a, given, old) if of_gradients else 0.0
                if floor and agreement.agree(a, b, self.rtol, floor):
                    continue
                amount = agreement.distance([a], [b])
                if doubt or amount < _PLAIN or of_gradients:
                    noisy = noisy or [self._noisy(p, given, settings) for p in self._question.sides]
                    moved = [[getattr(run, part)[at] for run in runs] for runs in noisy]
                    if agreement.agree(a, b, self.rtol, self._slack(trial, a, got, moved) + floor):
                        continue
                return Different(aspect, trial.case, trial.magnitude, amount)
        if old.unreached != new.unreached:
            return Different(Aspect.GRADIENTS, trial.case, trial.magnitude)
        return None

    def _slack(
        self, trial: Trial, a: torch.Tensor, b: torch.Tensor, noisy: list[list[torch.Tensor]]
    ) -> torch.Tensor:
        slack = agreement.slack_from(a, noisy[0]) + agreement.slack_from(b, noisy[1])
        if trial.case is Case.ZEROS and not self._breaks_ties:
            # These values are exact, so what noise does at a step excuses nothing.
            return slack.clamp(max=1e-6) * a.is_floating_point()
        return slack

    def _noisy(
        self, program: Program, given: list[torch.Tensor], settings: Settings
    ) -> list[Outcome]:
        found, noise = [], max(self.rtol / 1e4, 4e-16)
        for seed in range(_NOISY_RUNS):
            with suppress(Raised):
                found.append(self.run(program, given, replace(settings, noise=noise, seed=seed)))
        return found


def _where_defined(old: torch.Tensor, new: torch.Tensor, trial: Trial) -> torch.Tensor:
    """Where the old gradient is no number any will do, and on a kink any number."""
    return torch.where(~old.isfinite() | (trial.on_kinks & new.isfinite()), old, new)


def _strides(results: list[torch.Tensor]) -> list[list[int]]:
    return [[step for step, size in zip(t.stride(), t.shape) if size > 1] for t in results]


def _gradients(
    results: list[torch.Tensor], learning: list[torch.Tensor]
) -> list[torch.Tensor | None]:
    generator = torch.Generator().manual_seed(1)
    pairs = [
        (
            result,
            torch.randn(result.shape, generator=generator, dtype=torch.float32).to(result.dtype),
        )
        for result in results
        if learning and result.is_floating_point()
    ]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs:
        return [None] * len(learning)
    outputs, seeds = zip(*pairs)
    try:
        return list(torch.autograd.grad(outputs, learning, seeds, allow_unused=True))
    except (RuntimeError, NotImplementedError):  # Such a side has no gradient to offer.
        return [torch.full_like(leaf, torch.nan) for leaf in learning]


def _gradient_scale(gradient: torch.Tensor, given: list[torch.Tensor], old: Outcome) -> float:
    """A gradient that is zero in theory is rounding noise, on the scale of results over leaves."""

    def largest(tensors: Sequence[torch.Tensor]) -> float:
        sizes = [
            t.abs().nan_to_num(0.0, 0.0) for t in tensors if t.numel() and t.is_floating_point()
        ]
        return max((float(torch.where(s < 1e30, s, 0.0).max()) for s in sizes), default=0.0)

    return max(largest([gradient]), 1e-3 * largest(old.results) / (largest(given) or 1.0))
