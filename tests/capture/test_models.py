"""Awkward and real models: each records, reads back, replays, converts to fx and is left alone."""

import pytest
import torch
import transformers

from pytest_graphsnap import capture, diff, weightless
from pytest_graphsnap.canonical.form import canonical_snapshot
from tests.corpus import models, zoo
from tests.graph.invariants import assert_well_formed
from tests.support import assert_holds, parse, replay, unseen

BUILDERS = {case.name: case.build for case in models.CASES}
BUILDERS |= {name: lambda name=name: zoo.build(name) for name in zoo.names()}
WITH_GAPS = {"numpy_round_trip"}
NEED_VALUES = {"openai_privacy_filter"}


@pytest.fixture(autouse=True)
def _no_fused_attention():
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)


def build(name):
    model, args, kwargs = BUILDERS[name]()
    torch.manual_seed(0)
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        model(*args, **kwargs)
        torch.manual_seed(0)
    return model, args, kwargs


def eager(name):
    model, args, kwargs = build(name)
    return model(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_model(name, monkeypatch):
    expected = eager(name)
    model, args, kwargs = build(name)
    graph = capture(model, args, kwargs=kwargs)
    assert_well_formed(graph._snapshot)
    assert_holds(model(*args, **kwargs), expected)
    assert parse(graph.code) == graph
    assert canonical_snapshot(parse(graph.code)._snapshot) == graph._snapshot
    assert bool(unseen(graph)) == (name in {*WITH_GAPS, "custom_op"})  # Its kernel uses NumPy.
    if name in WITH_GAPS:
        return

    model, args, kwargs = build(name)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Module, "__call__", lambda *a, **k: pytest.fail("called a module"))
        assert_holds(replay(graph)(model, *args, **kwargs), expected)

    model, args, kwargs = build(name)
    module = graph.to_fx(model)
    module.graph.lint()
    assert_holds(module(*args, **kwargs), expected)

    if name in zoo.names() and name not in NEED_VALUES:
        with weightless():
            model = transformers.AutoModel.from_config(zoo.small_config(name)).eval()
        light = capture(model, kwargs)
        assert not diff(graph, light).changes
        assert light.code == graph.code
