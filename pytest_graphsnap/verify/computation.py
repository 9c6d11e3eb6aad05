"""What the engine asks of a computation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..capture.pytorch import private
from .answer import Case
from .trials import Trial


@dataclass(frozen=True)
class Settings:
    """How a computation is to run."""

    #: What every float is computed in. None leaves each operation its own dtype.
    dtype: torch.dtype | None = torch.float64
    #: Seeds the computation's own random draws.
    seed: int = 0
    #: Imitates rounding: floats are off by about this share, differently for each `noise_seed`.
    noise: float = 0.0
    noise_seed: int = 0
    gradients: bool = False
    #: Whether a dropout in eval mode has an effect, as it would in training.
    training: bool = False

    @staticmethod
    def of(trial: Trial, gradients: bool = False) -> Settings:
        return Settings(seed=trial.seed, gradients=gradients, training=trial.case is Case.TRAINING)


@dataclass
class Run:
    """What one call of a computation gave."""

    #: Tensors and numbers, or nested sequences of them.
    results: list[Any]
    #: The leaves as the call left them, and then any values that it computed on the way.
    values: list[Any]
    flops: int = 0
    #: The state of torch's generator afterwards, if the computation may have drawn from it.
    random_state: list[int] = field(default_factory=list)


class Raised(Exception):
    """A computation refused its values. `subject` names the operation."""

    def __init__(self, subject: str) -> None:
        super().__init__(subject)
        self.subject = subject


#: Is given a value for each leaf, and must not change them. May raise `Raised`.
Computation: TypeAlias = Callable[[Sequence[Tensor], Settings], Run]


def begin(settings: Settings) -> torch.Generator:
    """Set torch's default dtype and seed for a run, and return a generator for its noise."""
    torch.set_default_dtype(settings.dtype or torch.float32)
    torch.default_generator.manual_seed(settings.seed)
    return torch.Generator().manual_seed(settings.noise_seed)


def off_by(value: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Return floats with each element off by up to twice `share`, and other tensors as they are."""
    if not share or not value.is_floating_point():
        return value
    draw = torch.rand(value.shape, generator=generator, dtype=value.dtype)
    return value * draw.sub_(0.5).mul_(4 * share).add_(1)


@contextmanager
def isolated() -> Iterator[None]:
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
