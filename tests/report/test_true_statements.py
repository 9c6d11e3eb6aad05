"""A report says only what was observed."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, diff
from pytest_graphsnap.report.formats import run_text
from tests.report.records import changed
from tests.support import Net, chain, compared, floats

X = floats(2, 4)


class Overriding(nn.Sequential):
    def _load_from_state_dict(self, *given):
        super()._load_from_state_dict(*given)


def hooked(module):
    module.register_load_state_dict_pre_hook(lambda *given: None)
    return module


def model(inner="proj", outer="head", wrap=lambda module: module):
    return chain(body=wrap(chain(**{inner: nn.Linear(4, 4)})), **{outer: nn.Linear(4, 2)})


@pytest.mark.parametrize(
    ("after", "loads"),
    [
        (model(wrap=hooked), True),
        (model("dense"), False),
        (model("dense", wrap=hooked), None),
        (model("dense", wrap=lambda module: Overriding(OrderedDict(module._modules))), None),
        (hooked(model(outer="last")), None),
        (model(outer="last", wrap=hooked), False),
    ],
)
def test_a_load_hook_may_map_the_keys_of_its_own_module(after, loads):
    report = changed(capture(model(), X).code, capture(after, X).code)
    assert report.checkpoints_load is loads and report.failed == (loads is not True)
    assert ("no longer load" in report.summary) == (loads is False)
    assert ("load hook" in report.summary) == (loads is None)


def test_torchs_own_loading_code_is_no_load_hook():
    old, new = (chain(**{name: nn.BatchNorm1d(4)}).eval() for name in "ab")
    assert compared(old, new, X).checkpoints_load is False


def test_a_shared_rename_under_a_load_hook_is_not_said_to_break_checkpoints():
    sides = capture(model(), X), capture(model("dense", wrap=hooked), X)
    text = run_text.render([changed(*sides, path=f"{name}.gsnap") for name in "ab"])
    assert "cause 1" in text and "load hook" in text and "no longer load" not in text


def test_one_witness_is_an_example():
    text = str(compared(lambda x: x.clamp(max=5000), lambda x: x + 0, X))
    assert "for example with" in text and "only" not in text


def test_a_note_on_a_rewrite_gives_its_sizes_unless_they_vary():
    def note(**options):
        return str(compared(lambda x: x * x, torch.square, X, **options))

    assert "for inputs of size [2, 4]; `vary=True` tries others" in note()
    assert "rewritten" in note(vary=True) and "vary=True" not in note(vary=True)


def test_a_changed_check_comes_after_a_changed_result():
    def build(limit, cap):
        gate = Net(lambda self, x: x if (x > limit).any() else -x)
        return chain(gate=gate, cap=Net(lambda self, x: (x / cap).tanh() * cap))

    assert [c.where for c in compared(build(-9, 50), build(-8, 30), X).changes] == ["cap", "gate"]


def step(finish):
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def run(x):
        finish(F.mse_loss(layer(x), x), layer)
        optimizer.step()

    return capture(run, X)


def test_a_loss_that_is_no_longer_divided_changes_the_gradients():
    found = diff(step(lambda loss, _: (loss / 2).backward()), step(lambda loss, _: loss.backward()))
    assert "gradients" in str(found)


def test_a_write_to_a_gradient_names_it():
    def divided(by):
        return step(lambda loss, layer: (loss.backward(), layer.weight.grad.div_(by)))

    assert "+ div = self.weight.grad.div_(2.0)" in str(diff(divided(4), divided(2)))


def test_a_frozen_weight_is_not_said_to_change_the_checkpoint():
    text = str(compared(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), X))
    assert "outputs are the same: only the model's state changed" in text


def test_the_operand_that_is_named_is_the_one_that_changed():
    def dividing(pick):
        return lambda x: (torch.div(a := x.exp(), pick(a, b := a.exp())), b)

    text = str(compared(dividing(lambda a, b: b), dividing(lambda a, b: a), X))
    assert "operand 2:" in text and "operand 1" not in text
