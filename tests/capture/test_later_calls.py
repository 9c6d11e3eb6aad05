"""What one run cannot show is compared in another way, or declared as a gap."""

import random
from collections import OrderedDict
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_graphsnap import capture, diff, weightless
from pytest_graphsnap.text.older.format2 import as_format_2
from tests.support import Net, assert_holds, both, compared, floats, parse, replay

X = floats(2, 4)
NUMBERS = count()
LIBRARY = torch.library.Library("later_calls", "FRAGMENT")


def reasons(model, inputs=X, **options):
    return " ".join(gap.reason for gap in capture(model, inputs, **options).gaps)


def registered(way):
    """Return an operator, and a list whose one item is the function that its kernel runs."""
    name, body = f"op_{next(NUMBERS)}", [None]

    def kernel(x: torch.Tensor) -> torch.Tensor:
        return body[0](x)

    if way == "custom_op":
        operator = torch.library.custom_op(f"later_calls::{name}", kernel, mutates_args=())
        operator.register_autograd(lambda ctx, gradient: gradient)
        operator.register_fake(torch.empty_like)
        return operator, body
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, kernel, way)
    return getattr(torch.ops.later_calls, name), body


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("way", ["custom_op", "CPU", "CompositeImplicitAutograd"])
def test_a_kernel_in_python_is_compared(way, backward):
    operator, body = registered(way)
    model = Net(lambda m, x: operator(m.proj(x)) + m.proj.bias, proj=nn.Linear(4, 4))

    def graph(kernel):
        body[0] = kernel
        return capture(model, X, backward=backward)

    old = graph(lambda x: x.sigmoid() * 2)
    assert not old.gaps and parse(old.code) == old
    assert_holds(replay(old)(model, X), model(X))
    assert not diff(old, graph(lambda x: 2 * torch.sigmoid(x))).changes
    found = diff(old, graph(lambda x: x.sigmoid() * 3))
    assert found.failed and "+ mul = torch.mul(sigmoid, 3.0)" in str(found)
    assert not diff(old, graph(lambda x: x.sigmoid() + x.sigmoid())).failed
    older = as_format_2(old._snapshot, old._snapshot)[1]
    assert not any("sigmoid" in node.op for node in older.graph.nodes)


@pytest.mark.slow
def test_a_kernel_that_writes_is_compared_and_replays_one_write():
    step = [1.0]

    @torch.library.custom_op("later_calls::advance", mutates_args=["x"])
    def advance(x: torch.Tensor) -> None:
        x[0].add_(step[0])

    def model(x):
        advance(y := x.clone())
        return y

    old = capture(model, X)
    assert_holds(replay(old)(model, X), model(X))
    step[0] = 2.0
    assert diff(old, capture(model, X)).failed


@pytest.mark.slow
def test_a_kernel_without_weights_is_a_gap():
    operator, _ = registered("custom_op")
    with weightless():
        model = Net(lambda m, x: operator(m.proj(x)), proj=nn.Linear(4, 4))
    assert "kernel of" in reasons(model)


def through_a_variable(x):
    device = x.device
    return x * 2 if device.type in ("cuda", "xpu") else x


def asserting(x):
    if x.is_cuda:
        raise ValueError
    with torch.autocast(x.device.type if x.device.type != "mps" else "cpu", enabled=False):
        return x + torch.ones(4, device=x.device).to("cpu")


def test_a_branch_on_the_device_is_a_gap():
    assert "device" in reasons(lambda x: x * 2 if x.is_cuda else x)
    assert "device" in reasons(lambda x: x * 2 if torch.cuda.is_available() else x)
    assert "device" in reasons(through_a_variable)
    assert not reasons(asserting)


@pytest.mark.parametrize(
    "draw", [lambda m: random.random(), lambda m: np.random.rand(), lambda m: m.rng.random()]
)
def test_a_draw_in_python_is_a_gap(draw):
    rng = np.random.default_rng(0)
    assert "generator" in reasons(Net(lambda m, x: x * 2 if draw(m) < 2 else x, rng=rng))
    assert not reasons(Net(lambda m, x: x * 2, rng=rng))


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda m: setattr(m, "rate", 0.0),
        lambda m: setattr(m.drop, "p", 0.0),
        lambda m: setattr(m, "drop", nn.Identity()),
        lambda m: m.drop.train(),
        lambda m: torch.set_grad_enabled(False),
        lambda m: torch.set_default_dtype(torch.float64),
    ],
)
def test_a_setting_that_is_overwritten_for_good_fails(overwrite):
    def build(new):
        def body(m, x):
            out = F.dropout(m.drop(x), m.rate) if m.training else x * 2
            if new:
                overwrite(m)
            return out

        return Net(body, rate=0.1, drop=nn.Dropout(0.1)).eval()

    found = both(build, X)
    assert found.failed and "keep" in str(found)
    assert torch.is_grad_enabled() and torch.get_default_dtype() is torch.float32


def logging(m, x):
    m.calls += 1
    m.last_width = float(x.size(1))
    return x * 2


def every_tenth(m, x):
    m.calls += 1
    return x * 2 if m.calls % 10 else x


def test_a_log_is_a_note_and_a_counter_that_is_read_is_a_gap():
    plain, logged = (Net(f, calls=0, last_width=0.0) for f in (lambda m, x: x * 2, logging))
    assert not compared(plain, logged, X).failed and not reasons(logged)
    assert "counter" in reasons(Net(every_tenth, calls=0))


def test_the_order_of_an_ordered_dict_is_compared():
    def build(new, kind=OrderedDict):
        return lambda x: kind([("a", x), ("b", -x)][:: -1 if new else 1])

    assert both(build, X).failed
    assert not compared(build(False), build(True, dict), X).failed


def test_what_only_later_calls_or_a_checkpoint_would_show_is_a_gap():
    def hooking(m, x):
        m.proj.register_forward_hook(lambda *_: None)
        return x

    assert "hook" in reasons(Net(hooking, proj=nn.Linear(4, 4)))
    for reentrant in (False, True):
        model = Net(
            lambda m, x, r=reentrant: checkpoint(m.proj, x, use_reentrant=r), proj=nn.Linear(4, 4)
        )
        assert ("reentrant" in reasons(model, X.clone().requires_grad_())) == reentrant
    model = nn.Linear(4, 4)
    model.register_state_dict_post_hook(lambda m, s, *_: s.update(bias=s["bias"] * 2))
    assert "state_dict" in reasons(model)


class Average:
    def __init__(self, model, in_place, decay=0.999, forgets=False):
        self.decay, self.count, self.in_place, self.forgets = decay, 0, in_place, forgets
        self.shadows = {name: p.detach().clone() for name, p in model.named_parameters()}

    @torch.no_grad()
    def update(self, model):
        self.count += 1
        decay = min(self.decay, 10 * self.count / 11)
        if self.forgets:
            self.decay = decay
        for name, weight in model.named_parameters():
            if self.in_place:
                self.shadows[name].lerp_(weight, 1 - decay)
            else:
                self.shadows[name] = self.shadows[name] * decay + weight * (1 - decay)


def stepping(before=None, after=None, make=lambda weights: torch.optim.SGD(weights, 0.1, 0.9)):
    model = nn.Linear(4, 4)
    optimizer = make(model.parameters())

    def step(x):
        if before:
            before(model, optimizer)
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if after:
            after(model, optimizer)

    return step, model


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_moving_average_that_is_no_module_is_state(in_place):
    def build(**settings):
        step, model = stepping(after=lambda model, _: average.update(model))
        average = Average(model, in_place, **settings)
        return step, average

    step, average = build()
    shadows = {name: shadow.clone() for name, shadow in average.shadows.items()}
    assert not compared(step, step, X).changes
    assert average.count == 0 and all(map(torch.equal, shadows.values(), average.shadows.values()))
    assert not compared(step, build()[0], X).changes
    assert compared(step, build(decay=0.5)[0], X).failed
    assert "average.decay" in str(compared(step, build(forgets=True)[0], X))
    assert "counter" in reasons(step)


@pytest.mark.slow
@pytest.mark.parametrize(
    "after",
    [
        lambda model, _: model.eval(),
        lambda model, _: model.bias.requires_grad_(False),
        lambda _, optimizer: optimizer.state.clear(),
    ],
)
def test_what_a_step_leaves_for_the_next_is_compared(after):
    assert compared(stepping()[0], stepping(after=after)[0], X).failed


class Own(torch.optim.SGD):
    pass


@pytest.mark.slow
def test_what_a_step_does_not_show_is_a_gap():
    def by_hand(_, optimizer):
        optimizer.param_groups[0]["lr"] = 0.1 * float("1")

    def anew(x):
        optimizer = torch.optim.Adam(model.parameters())
        model(x).sum().backward()
        optimizer.step()

    step, model = stepping()
    assert not reasons(step)
    assert "sets `lr`" in reasons(stepping(before=by_hand)[0])
    assert "builds its Adam" in reasons(anew)
    assert "stand-ins" in reasons(stepping(make=lambda weights: Own(weights, 0.1))[0])
    assert "`.grad` is None" in reasons(stepping(before=lambda m, _: m.bias.grad)[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 100)
    assert "`momentum`" in reasons(
        lambda x: (model(x).sum().backward(), optimizer.step(), cycle.step())
    )
    callback = cycle.step
    assert "bound before" in reasons(lambda x: (step(x), callback()))
    average = torch.optim.swa_utils.AveragedModel(model)
    assert "counter" in reasons(lambda x: (step(x), average.update_parameters(model)))


def test_a_hook_on_a_gradient_is_a_gap_unless_the_backward_pass_is_recorded():
    class Reversing(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            y.register_hook(torch.neg)
            return y

    (gap,) = capture(Reversing(4, 4), torch.ones(2, 4)).gaps
    assert "backward=True" in gap.reason
    assert not capture(Reversing(4, 4), torch.ones(2, 4), backward=True).gaps


def test_a_normal_draw_that_numpy_had_in_store_is_declared_too():
    np.random.seed(0)
    np.random.randn()  # It draws two, and keeps the second.
    (gap,) = capture(lambda x: x * np.random.randn(), torch.ones(2)).gaps
    assert "NumPy's generator" in gap.reason
