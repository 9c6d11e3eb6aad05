"""Setting the equal ends of two graphs aside changes nothing that is said of them."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_graphsnap import capture, diff
from pytest_graphsnap.canonical.form import canonicalize
from pytest_graphsnap.diff.compare import compare
from pytest_graphsnap.diff.match import aside
from pytest_graphsnap.diff.policy import Policy
from pytest_graphsnap.graph.values import Make, Ref, State, same_literals
from tests.programs import Interpreter, inputs, mutated, programs, rewritten
from tests.support import Net, floats, parse

X = floats(2, 3)


def stack(depth=4):
    def layer():
        return Net(lambda m, x: x + m.linear(x).tanh(), linear=nn.Linear(3, 3))

    return nn.Sequential(*(layer() for _ in range(depth)))


def reports(old, new, margin=3, **policy):
    """Return the report with the ends set aside, and without."""
    with patch.object(aside, "MARGIN", margin):
        short = str(diff(old, new, **policy))
    return short, str(diff(old, new, **policy))


def between(middle, table=1.0, first=lambda m, x: x * m.table):
    def forward(m, x):
        return m.after(m.middle(m.before(first(m, x)))) * m.table

    parts = {"before": stack(), "middle": Net(middle), "after": stack()}
    return capture(Net(forward, table=torch.full((3,), table), **parts), X)


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, x: x * 3,
        lambda m, x: x + x,
        lambda m, x: (x * 2).relu(),
        lambda m, x: x,
        lambda m, x: x.clone() * 2,
        lambda m, x: x.mul_(2),
        lambda m, x: x[:1] * 2,
    ],
)
def test_one_edit(middle):
    short, whole = reports(between(lambda m, x: x * 2), between(middle))
    assert short == whole


def test_only_the_nodes_near_an_edit_are_matched():
    old, new = (between(lambda m, x, n=n: x * n)._snapshot for n in (2, 3))
    with patch.object(aside, "MARGIN", 3):
        matching = compare(old, new, Policy()).matching
    assert len(matching.to_new) == len(new.graph.nodes) == 29
    assert len(matching.open[matching.new]) == 11


def test_a_constant_that_only_nodes_far_from_a_rewrite_read():
    old, new = between(lambda m, x: x * 2), between(lambda m, x: x + x, table=2.0)
    short, whole = reports(old, new)
    assert short == whole and short.startswith("graph changed")


def test_two_calls_that_only_look_alike_are_not_paired():
    def model(swap):
        def forward(m, x, y):
            a, b = m.encoder(x), m.encoder(y)
            return m.head(b - a if swap else a - b)

        return capture(Net(forward, encoder=stack(), head=stack()), (X, X + 1))

    short, whole = reports(model(False), model(True))
    assert short == whole and short.startswith("graph changed")


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(programs(depth=1), st.data())
def test_any_edit(program, data):
    def record(program):
        def forward(m, x, y):
            return [m.after(z) for z in m.main(m.before(x), y + 1)]

        model = Net(forward, before=stack(), main=Interpreter(program), after=stack())
        return capture(model, inputs())

    other = data.draw(st.one_of(mutated(program), rewritten(program)))
    old, new = parse(record(program).code), record(other)
    short, whole = reports(old, new, margin=10)
    assert short.partition("\n")[0] == whole.partition("\n")[0], f"{short}\n\n{whole}"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (1, 1.0),
        (1, True),
        (0.0, -0.0),
        ((1,), Make("list", (1,))),
        (Ref(0), State("w")),
        ((), (1,)),
    ],
)
def test_literals_that_differ(a, b):
    assert same_literals([a], [a]) and not same_literals([(a,)], [(b,)])


def test_only_the_very_graph_that_was_made_canonical_is_taken_as_that():
    graph = between(lambda m, x: x * 2)._snapshot.graph
    assert canonicalize(graph) is graph
    assert len(canonicalize(graph, split_bias=True).nodes) > len(graph.nodes)
    assert replace(graph, nodes=graph.nodes).canonical_with is None
