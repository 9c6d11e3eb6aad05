"""A call that follows a precedent is recorded as if it had been examined."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, weightless
from pytest_graphsnap.capture.intercept import handlers
from pytest_graphsnap.capture.tape import precedents
from pytest_graphsnap.capture.tape.node_list import NodeList
from tests.corpus import zoo


@pytest.fixture(autouse=True)
def no_precedents_yet():
    precedents.PRECEDENTS.clear()


def recorded(model, inputs):
    graph = capture(model, inputs)
    return graph.code, [(node.name, node.source) for node in graph.nodes]


def assert_as_if_examined(monkeypatch, model, inputs):
    first, later = recorded(model, inputs), recorded(model, inputs)
    monkeypatch.setattr(handlers, "form_of", lambda *_: None)
    assert first == later == recorded(model, inputs)


def selected(x):
    return x[x[:, 0] > 0]


COUNT = torch.tensor(3)
LOOKALIKES = {
    "kinds of number": lambda x, y: [x.long() * n for n in (1, 1.0, True, 1, 1.0, True)],
    "signs of zero": lambda x, y: [x.copysign(zero) for zero in (0.0, -0.0, 0.0, -0.0)],
    "lists and tuples": lambda x, y: [x[0, 1], x[[0, 1]], y[0, 1], y[[0, 1]]],
    "nesting": lambda x, y: [x[[0], [1, 2]], x[[0, 1], [2]], y[[0], [1, 2]]],
    "one tensor twice": lambda x, y: [x.__rsub__(x), x.__rsub__(y), y - y, y - x],
    "keywords out of order": lambda x, y: [
        torch.sub(other=a, input=b) for a, b in ((x, x), (x, y), (y, x))
    ],
    "two keywords": lambda x, y: [x.clamp(min=y), x.clamp(max=y), y.clamp(min=x), x.clamp(max=y)],
    "draws": lambda x, y: [F.dropout(x, 0.5, mode) for mode in (False, True, False, True)],
    "writes": lambda x, y: [F.relu(x + y, flag) for flag in (False, True, False, True)],
    "untouched results": lambda x, y: [a + F.dropout(a, 0.1, False) for a in (x, y, x * y)],
    "contiguous": lambda x, y: [a.contiguous().add_(1) for a in (x * y, x, y * y, y)],
    "uncertain sizes": lambda x, y: [x.sin(), selected(x).sin(), y.sin(), selected(y)[:1], y[:1]],
    "masks and indices": lambda x, y: [x[y.argmax(0)], x[y[0] > 0], y[x.argmax(0)]],
    "numbers from tensors": lambda x, y: [x * 2.0, x * y.max().item(), x * y.min().item()],
    "a size from a tensor": lambda x, y: [x.topk(2)[0], x[: (y[0] > 0).sum()], x[: y[0].argmax()]],
    "a size from outside": lambda x, y: [x + COUNT, torch.arange(COUNT), torch.arange(COUNT)],
    "first seen as a size": lambda x, y: [torch.arange(COUNT)],
    "modes": lambda x, y: [x @ y, torch.no_grad()(torch.matmul)(x, y), x @ y],
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_calls_that_only_look_alike(monkeypatch, name):
    torch.manual_seed(0)
    assert_as_if_examined(monkeypatch, LOOKALIKES[name], (torch.randn(3, 3), torch.randn(3, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5", "mamba"])
def test_real_architectures(monkeypatch, name, meta):
    with weightless() if meta else contextlib.nullcontext():
        model, _, inputs = zoo.build(name)
    assert_as_if_examined(monkeypatch, model, inputs)


def test_most_calls_follow_one(monkeypatch):
    followed, add_like = [], NodeList.add_like
    monkeypatch.setattr(NodeList, "add_like", lambda *args: followed.append(add_like(*args)))
    capture(nn.Sequential(*[nn.Linear(3, 3) for _ in range(10)]), torch.ones(3))
    assert len(followed) == 9


def test_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(precedents, "_MOST", 8)
    capture(lambda x: [x + n for n in range(20)], torch.ones(3))
    assert 0 < len(precedents.PRECEDENTS) <= 8


class Widening(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, n) for n in (4, 4, 6, 4)])

    def forward(self, x):
        results = [layer(x).t().sin() for layer in self.layers]
        with torch.no_grad():
            results += [layer(x).t().sin() for layer in self.layers]
        with torch.autocast("cpu"):
            results += [layer(x) for layer in self.layers]
        return [a * (1 + a.requires_grad + a.is_contiguous()) for a in results]


def test_remembered_shapes_are_those_of_a_real_run():
    with weightless():
        model = Widening()
    assert capture(model, torch.ones(2, 4)).code == capture(Widening(), torch.ones(2, 4)).code


def test_a_cast_keeps_a_size_uncertain():
    graph = capture(lambda x: [x.double(), selected(x).double(), x.half()], torch.ones(3, 2))
    casts = {(node.dtype, node.shape) for node in graph.nodes if node.op == "Tensor.to"}
    assert casts == {("float64", (3, 2)), ("float64", (None, 2)), ("float16", (3, 2))}


def test_a_number_that_follows_a_precedent_may_still_be_a_size(monkeypatch):
    def sized(x):
        return [x.new_ones((x > 0).sum()) for _ in range(3)]

    shapes = {node.shape for node in capture(sized, torch.ones(3)).nodes if "ones" in node.op}
    assert shapes == {(None,)}
    assert_as_if_examined(monkeypatch, sized, torch.ones(3))


def test_without_weights_a_view_that_does_not_fit_raises_as_with_them():
    def reshaping(x):
        return x.view(2, 3), x[:5].view(2, 3)

    with pytest.raises(RuntimeError, match="invalid for input of size 5") as raised:
        capture(reshaping, torch.ones(6, device="meta"))
    assert raised.value.__context__ is None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


class Copying(nn.Linear):
    def forward(self, x):
        copies = [nn.Linear.forward(self, x).t().contiguous() for _ in range(3)]
        return [Doubled.apply(y) * (2 if y.grad_fn else 3) for y in copies]


def test_without_weights_a_view_that_copies_is_no_leaf():
    with weightless():
        model = Copying(4, 3)
    first, again = (capture(model, torch.ones(2, 4)).code for _ in range(2))
    assert first == again == capture(Copying(4, 3), torch.ones(2, 4)).code
