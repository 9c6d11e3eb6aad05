"""A model that is passed as an argument, or only met while running, is a model like any other."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, diff
from tests.support import Net, chain, floats, parse, replay


class Holder:
    def __init__(self, inner):
        self.inner = inner

    def get(self):
        return self.inner.get() if isinstance(self.inner, Holder) else self.inner


def held(model):
    return Holder(Holder(Holder(model)))


def by_method(model):
    holder = held(model)
    return lambda x: holder.get().forward(x), ()


def by_weights(model):
    holder = held(model)

    def use(model, x):
        return model.norm(F.linear(x, model.proj.weight, model.proj.bias))

    return lambda x: use(holder.get(), x), ()


def from_a_module(model):
    return Net(lambda m, x: model(m.own(x)), own=nn.Linear(4, 4)), ()


WAYS = {
    "argument": lambda model: (lambda x, model: model(x), (model,)),
    "nested argument": lambda model: (lambda x, job: job["nets"][0](x), ({"nets": [model]},)),
    "argument of a module": lambda model: (Net(lambda m, x, teacher: teacher(x)), (model,)),
    "called": lambda model: ((lambda holder: lambda x: holder.get()(x))(held(model)), ()),
    "method": by_method,
    "weights": by_weights,
    "from a module": from_a_module,
    "in a list": lambda model: (Net(lambda m, x: m.teachers[0](x), teachers=[model]), ()),
}


def build(seed=0, bias=True):
    torch.manual_seed(seed)
    return chain(proj=nn.Linear(4, 4, bias), norm=nn.BatchNorm1d(4))


def record(way, model, **options):
    call, more = WAYS[way](model)
    return capture(call, (floats(3, 4), *more), **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("backward", [False, True])
def test_it_has_parameters_and_is_put_back(way, backward):
    model = build()
    before = copy.deepcopy(model.state_dict())
    first = record(way, model, backward=backward)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.proj.weight.grad is None
    assert first.code == record(way, build(1), backward=backward).code == parse(first.code).code
    assert 'proj.weight": "param f32[4, 4]' in first.code
    assert not diff(first, record(way, build(bias=False), backward=backward)).checkpoints_load


@pytest.mark.parametrize("way", ["argument", "nested argument", "in a list"])
def test_its_file_runs_on_the_same_arguments(way):
    call, more = WAYS[way](build().eval())
    given = (floats(3, 4), *more)
    graph = capture(call, given)
    torch.testing.assert_close(replay(graph)(call, *given), call(*given))
    torch.testing.assert_close(graph.to_fx(call)(*given), call(*given))


def test_what_is_done_to_it_before_its_call_is_put_back():
    teacher = build()

    def forward(self, x):
        with teacher.proj.register_forward_hook(lambda *_: None):
            return teacher.eval().double()(x.double())

    capture(Net(forward), floats(3, 4))
    assert teacher.norm.training and not teacher.proj._forward_hooks
    assert {tensor.dtype for tensor in teacher.parameters()} == {torch.float32}


def test_a_module_that_the_call_builds_is_no_model():
    code = capture(lambda x: nn.PReLU()(nn.Softmax(-1)(x)), floats(4)).code
    assert "STATE = {}" in code


def test_a_functional_call_leaves_the_module_its_own_weights():
    model = nn.Linear(4, 4)
    weight, others = model.weight, dict(nn.Linear(4, 4).named_parameters())
    capture(Net(lambda m, x: torch.func.functional_call(model, others, x)), floats(4))
    assert model.weight is weight


def test_a_lone_parameter_is_not_written_out():
    def record(seed):
        scale = nn.Parameter(floats(4, seed=seed))
        return capture(lambda x: x * scale, floats(4)).code

    assert record(1) == record(2) and '"scale": "param f32[4]' in record(1)
