"""What many tests need: small models, replay, and a look at a model's whole state."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import nn

from pytest_graphsnap import Graph, capture, diff
from pytest_graphsnap.graph.tags import Flag
from pytest_graphsnap.text import parse as text

#: What it lacks is in docs/accuracy.md.
OLDEST_TORCH = torch.__version__ < "2.10"


class Net(nn.Module):
    """A module made of a function `(self, *inputs)` and its attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def parse(*given):
    return Graph(text.parse(*given))


def unseen(graph):
    """Return the gaps in what ran, without those that only tell of other devices and calls."""
    nodes = graph._snapshot.graph.nodes
    noted = {node.name for node in nodes if Flag.NOTE in node.tags}
    return [gap for gap in graph.gaps if gap.node not in noted]


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def floats(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def tensors(value):
    if isinstance(value, torch.Tensor):
        return [value.detach().as_subclass(torch.Tensor)]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [t for item in value for t in tensors(item)] if isinstance(value, list | tuple) else []


def close(a, b):
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)


def assert_holds(got, expected):
    """Replay may return more than `tensors` finds in eager's output: a cache object's tensors."""
    assert tensors(expected)
    for want in tensors(expected):
        assert any(close(have, want) for have in tensors(got))


def replay(graph, name="forward"):
    namespace = {}
    exec(graph.code, namespace)
    return namespace[name]


def compared(before, after, inputs, new_inputs=None, policy=None, **options):
    """Compare as the fixture does: the stored text against the live graph."""
    old = parse(capture(before, inputs, **options).code)
    new = capture(after, inputs if new_inputs is None else new_inputs, **options)
    return diff(old, new, **policy or {})


def effect(found):
    """Return evaluation's answer on the outputs. Assert it, lest a test pass on "unknown"."""
    return found._verdict.outputs()[0]


def both(build, inputs, **options):
    """Return the diff for an edit, having checked that the unedited model passes."""
    assert not compared(build(False), build(False), inputs, **options).changes
    return compared(build(False), build(True), inputs, **options)
