"""An edit under one condition is not hidden behind another edit in the same module."""

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture, diff
from tests.support import Net, chain, floats, parse


def told(before, after, vary):
    old, new = (capture(model.eval(), floats(2, 5, 4), vary=vary) for model in (before, after))
    found = [diff(parse(old.code), side).changes for side in (new, parse(new.code))]
    live, stored = ([(c.where, *(text for _, text in c.lines)) for c in side] for side in found)
    assert live == stored
    return live


def scaled(always, in_training):
    return Net(lambda self, x: x * (in_training if self.training else always))


def test_another_number_in_train_mode():
    first, second = told(scaled(2, 2), scaled(3, 50), {"train": True})
    assert "3.0" in first[-1] and second[1] == "only in train mode" and "50.0" in second[-1]


def test_the_same_edit_in_one_more_module_in_train_mode():
    old, new = (chain(a=scaled(n, n), b=scaled(2, n)) for n in (2, 3))
    first, second = told(old, new, {"train": True})
    assert first[0] == "a" and second[:2] == ("b", "only in train mode")


def test_one_more_operation_in_train_mode():
    def forward(self, x):
        x = x * 3
        return x.relu() if self.training else x

    _, second = told(scaled(2, 2), Net(forward), {"train": True})
    assert second[1] == "only in train mode" and "relu" in second[-1]


def test_another_number_above_a_threshold():
    def model(short, long):
        return Net(lambda self, x: x * (long if x.shape[1] > 20 else short))

    _, second = told(model(2, 4), model(3, 50), True)
    assert second[1].startswith("only above length 20") and "50.0" in second[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "edited",
    [
        lambda self, x: x.exp() / x.shape[1] ** 0.5,
        lambda self, x: x.exp().masked_fill(x > 1, torch.finfo(x.dtype).min),
    ],
)
def test_a_number_that_follows_the_size_or_the_precision_is_one_edit(edited):
    old, new = (nn.Sequential(nn.Linear(4, 4), Net(f)) for f in (lambda self, x: x.exp(), edited))
    assert [change[0] for change in told(old, new, True)].count("1") == 1
