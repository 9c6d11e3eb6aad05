from types import SimpleNamespace

import pytest
from torch import nn

from pytest_graphsnap import SettingsError, capture, diff
from pytest_graphsnap.report.pictures.module_tree import graph_tree
from tests.support import Net, both, chain, compared, floats

X = floats(3, 4)


@pytest.mark.parametrize(
    "inner",
    [
        lambda a, b, new: b - a if new else a - b,
        lambda a, b, new: (b if new else a).exp(),
        lambda a, b, new: (a + b).chunk(2, -1)[new],
        lambda a, b, new: (a.exp(), b.sin())[:: -1 if new else 1],
    ],
)
@pytest.mark.parametrize("by_name", [False, True])
def test_focus_sees_its_modules_arguments_and_results_trade_places(inner, by_name):
    def forward(self, x):
        a, b = x.cos(), x.tanh()
        return sum(self.part(a=a, b=b) if by_name else self.part(a, b))

    def build(new):
        return Net(forward, part=Net(lambda self, a, b: inner(a, b, new)))

    assert both(build, X, focus="part")


def test_focus_passes_a_renamed_argument_and_an_edit_to_what_feeds_it():
    class Before(nn.Module):
        def forward(self, x, y):
            return x - y

    class After(nn.Module):
        def forward(self, left, right):
            return left - right

    before = Net(lambda self, x: self.part(x.cos(), x.sin()), part=Before())
    after = Net(lambda self, x: self.part(x.tanh(), x * 2).exp(), part=After())
    assert compared(before, after, X, focus="part").kinds == ("layout",)


def test_focus_follows_a_method_other_than_forward():
    def build(new):
        class Codec(nn.Module):
            def encode(self, x):
                return x * (2 + new)

        return Net(lambda self, x: self.codec.encode(x).sin(), codec=Codec())

    assert both(build, X, focus="codec").changes[0].where == "codec"
    model = build(False)
    capture(model, X, focus="codec")
    assert not {"encode", "forward"} & vars(model.codec).keys()


def test_a_focus_on_what_does_not_run_is_an_error():
    with pytest.raises(SettingsError, match="run no operation"):
        capture(Net(lambda self, x: x @ self.a.weight, a=nn.Linear(4, 4)), X, focus="a")


@pytest.mark.parametrize("focus", ["a", "b"])
def test_focus_sees_tying_to_the_rest_of_the_model(focus):
    def build(new):
        model = chain(a=nn.Linear(4, 4), b=nn.Linear(4, 4))
        model.b.weight = model.b.weight if new else model.a.weight
        return model

    assert "parameters unchanged at 20" in str(both(build, X, focus=focus))
    assert "weight: no longer tied" in str(both(build, X, focus=focus))
    assert (
        graph_tree(capture(build(False), X, focus=focus)._snapshot.graph)["facts"]
        == "20 parameters"
    )


@pytest.mark.parametrize("second", ["a", "b"])
def test_focus_passes_another_order_of_independent_calls(second):
    def forward(self, x, new):
        calls = [lambda: self.a(x.sin()), lambda: getattr(self, second)(x.cos())]
        results = [call() for call in (calls[::-1] if new else calls)]
        return results[new] - results[not new]

    def build(new):
        return Net(lambda self, x: forward(self, x, new), a=nn.Linear(4, 4), b=nn.Linear(4, 4))

    assert not both(build, X, focus=["a", second]).changes


def test_another_focus_fails_without_blaming_checkpoints():
    model = chain(a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    found = diff(capture(model, X), capture(model, X, focus="a"))
    assert found and found.checkpoints_load


@pytest.mark.parametrize(
    "edits",
    [
        (lambda a, b: (a, b), lambda a, b: {"a": a, "b": b}),
        (lambda a, b: {"logits": a}, lambda a, b: {"scores": a}),
        (lambda a, b: a, lambda a, b: (a,)),
        (lambda a, b: (a, None), lambda a, b: (None, a)),
        (
            lambda a, b: (a, SimpleNamespace(k=a + 1, v=b)),
            lambda a, b: (a, SimpleNamespace(v=a + 1, k=b)),
        ),
        (lambda a, b: {a}, lambda a, b: {b}),
    ],
)
def test_focus_sees_the_structure_of_its_modules_result(edits):
    def build(new):
        part = Net(lambda self, x: edits[new](x.sin(), x.cos()))
        return Net(lambda self, x: (self.part(x), x)[1], part=part)

    assert both(build, X, focus="part")


def test_focus_sees_the_structure_of_its_modules_arguments():
    def build(new):
        part = Net(lambda self, pair: pair["a"] - pair["b"] if new else pair[0] - pair[1])
        pack = (lambda a, b: {"a": a, "b": b}) if new else (lambda a, b: (a, b))
        return Net(lambda self, x: self.part(pack(x.sin(), x.cos())), part=part)

    assert "interface" in both(build, X, focus="part").kinds
