"""Steps whose events look alike, and differ in their arguments or in whose they are."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from pytest_graphsnap import capture, diff
from tests.support import parse


class Scaled(optim.Optimizer):
    def __init__(self, parameters, stale=False):
        super().__init__(parameters, {"lr": 0.01})
        self._stale = stale

    @torch.no_grad()
    def step(self, scale=1.0):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= (self.defaults if self._stale else group)["lr"] * scale * weight.grad


def epoch(weights, edited):
    optimizer = optim.SGD(weights, 0.1)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)
    return [optimizer.step, lambda: scheduler.step(3 if edited else 0.3)]


def argument(weights, edited):
    optimizer = Scaled(weights)
    return [lambda: optimizer.step(scale=0.5 if edited else 1.0)]


def default_rate(weights, edited):
    return [Scaled(weights, stale=edited).step]


def second_milestone(weights, edited):
    optimizer = optim.SGD(weights, 0.1)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [60, 90 if edited else 80])
    return [optimizer.step, lambda: scheduler.step()]


def two_optimizers(weights, edited):
    first, second = optim.Adam(weights), optim.Adam(weights)
    return [first.step, (first if edited else second).step]


def two_schedulers(weights, edited):
    optimizer = optim.SGD(weights, 0.1)
    warmup = lr_scheduler.LambdaLR(optimizer, lambda at: min(1, (at + 1) / 5))
    decay = lr_scheduler.ExponentialLR(optimizer, 0.9)
    steps = [lambda: warmup.step(), lambda: decay.step()]
    return [optimizer.step, *(steps[::-1] if edited else steps)]


def early_norm(weights, edited):
    norms = []
    steps = [
        lambda: weights[0].grad.div_(4),
        lambda: norms.append(nn.utils.get_total_norm([weight.grad for weight in weights])),
    ]
    return [
        *(steps[::-1] if edited else steps),
        lambda: nn.utils.clip_grads_with_norm_(weights, 0.1, norms.pop()),
        optim.SGD(weights, 0.1).step,
    ]


def recorded(case, edited):
    net = nn.Linear(3, 2)
    calls = case(list(net.parameters()), edited)

    def step(x):
        net(x).square().mean().backward()
        for call in calls:
            call()
        net.zero_grad()

    return capture(step, torch.randn(4, 3))


@pytest.mark.parametrize(
    "case",
    [epoch, argument, default_rate, second_milestone, two_optimizers, two_schedulers, early_norm],
)
def test_only_the_edited_step_fails(case):
    stored = parse(recorded(case, False).code)
    assert not diff(stored, recorded(case, False))
    assert diff(stored, recorded(case, True))
