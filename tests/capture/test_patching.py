import importlib
import inspect
import weakref
from functools import partial
from operator import is_

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.capture.listener import Listener
from pytest_graphsnap.capture.meta_device import result_shapes, run_on_meta
from pytest_graphsnap.capture.pytorch.function_body import FunctionBody
from pytest_graphsnap.capture.pytorch.patch_table import Target, patched
from pytest_graphsnap.capture.session import in_every_session
from pytest_graphsnap.graph.collector import paused
from tests.support import OLDEST_TORCH, floats


def _content(owner, name):
    if isinstance(owner, FunctionBody):
        return owner.function.__code__
    return owner.cell_contents if name == "cell_contents" else inspect.getattr_static(owner, name)


@pytest.mark.slow
@pytest.mark.parametrize("target", Target)
def test_each_target_is_replaced_and_put_back_after_an_error(target):
    if target is Target.GRAPH_BREAK and OLDEST_TORCH:
        pytest.skip("`compile=` is refused under this torch")
    importlib.import_module(target.value[0])
    owner = type(torch.optim.SGD([torch.ones(1)])) if target is Target.OPTIMIZER_STEP else None
    slots = target.slots(owner)

    def held():
        return [_content(*slot) for slot in slots]

    before = held()
    with pytest.raises(KeyError), patched({target: lambda real: partial(real)}, owner):
        during = held()
        raise KeyError
    assert slots and not any(map(is_, before, during))
    assert all(map(is_, before, held()))


def test_patches_of_a_special_method_nest_and_leave_its_class_alone():
    def adding(number):
        return {Target.EAGER_MODULE_CALL: lambda real: lambda *args: real(*args) + number}

    def doubling(real):
        return lambda *args: real(*args) * 2

    method, layer = vars(nn.Module)["__call__"], nn.Identity()
    with patched(adding(1)):
        with patched({Target.EAGER_MODULE_CALL: doubling}):
            assert layer(10) == 22 and vars(nn.Module)["__call__"] is method
        assert layer(10) == 11
    assert layer(10) == 10 and method.__kwdefaults__ is None


def test_a_special_method_that_someone_else_has_wrapped_is_still_followed(monkeypatch):
    model, real, calls = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), nn.Module.__call__, []
    plain = capture(model, floats(3)).code

    def counting(module, *args):
        calls.append(module)
        return real(module, *args)

    monkeypatch.setattr(nn.Module, "__call__", counting)
    assert capture(model, floats(3)).code == plain and len(calls) == 3


def test_a_call_runs_on_the_meta_device_and_writes_nothing():
    x, count = torch.ones(2, 3), torch.tensor(10**12)
    assert result_shapes(torch.Tensor.add_, (x, 1), {}) == [(2, 3)] and x.eq(1).all()
    assert result_shapes(torch.zeros, (count,), {}, lambda t: t is count) == [(10**12,)]
    assert result_shapes(torch.Tensor.repeat, (count, 10**12), {}, lambda _: True) == [(10**12,)]
    with pytest.raises(ValueError, match="where its result goes"):
        run_on_meta(len, ("text",), {})


def test_a_run_is_freed_without_the_collector():
    tapes = []

    def listener_for(tape):
        tapes.append(weakref.ref(tape))
        return Listener()

    with paused(), in_every_session(listener_for):
        capture(nn.Linear(3, 3), floats(3))
        assert [tape() for tape in tapes] == [None]
