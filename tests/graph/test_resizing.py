"""A graph at other sizes is the graph that is recorded there."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.graph.formulas import column_of, fit, formula_text
from pytest_graphsnap.graph.resizing import SizeFormulas, same_graphs
from tests.support import Net, floats, parse, replay

KEYS = ["thresholds", "train", "no_grad", "bfloat16", "float16", "autocast", "masks"]
SIZES = dict.fromkeys(KEYS, False)
POINTS = [{"b": b, "n": n} for b, n in ((3, 13), (2, 10), (5, 15), (4, 36))]


@pytest.mark.parametrize(
    "text",
    [
        *("n", "-n", "n - 1", "64 - n", "8 * b * n", "b * n + 10 * b", "n * n - n"),
        *("float(n + 10)", "0.5 * n", "0.1 * (b * n)", "n / 3.0", "1 / n", "(8 * n) ** -0.5"),
    ],
)
def test_a_formula_is_found_again(text):
    column = tuple(eval(text, dict(point)) for point in POINTS)
    found = fit(POINTS, column, ["b", "n"])
    assert column_of(found, POINTS) == column
    assert formula_text(found) == text


@pytest.mark.parametrize("number", [lambda n: n // 4, math.log, lambda n: min(n, 14)])
def test_no_formula_is_made_up(number):
    assert fit(POINTS, tuple(number(point["n"]) for point in POINTS), ["b", "n"]) is None


def scaled(self, x):
    return self.proj(x).reshape(-1, 8)[1:] * (0.5 * x.size(1)) / math.sqrt(x.size(1))


def strided(self, x):
    x = F.max_pool2d(self.stem(x), 3, 2, 1, ceil_mode=True)
    return self.dilated(x)[..., ::2].flatten(2)


CASES = {
    "floats": (lambda: Net(scaled, proj=nn.Linear(8, 8)), (2, 5, 8), {"batch": 7, "length": 50}),
    "strides": (
        lambda: Net(
            strided, stem=nn.Conv2d(3, 4, 7, 2, 3), dilated=nn.Conv2d(4, 4, 3, (2, 1), dilation=2)
        ),
        (2, 3, 32, 32),
        {"batch": 7, "height": 45, "width": 54},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_formulas_give_a_size_that_was_not_recorded(name):
    build, shape, sizes = CASES[name]
    model = build()
    graph = capture(model, floats(*shape), vary=SIZES)
    x = floats(7, 50, 8) if name == "floats" else floats(7, 3, 45, 54)
    stored = parse(graph.code)._snapshot
    assert same_graphs(SizeFormulas.of(stored).at(sizes), capture(model, x)._snapshot.main)
    assert same_graphs(stored.main, graph._snapshot.main)
    assert "no formula" not in graph.code
    torch.testing.assert_close(replay(graph)(model, x), model(x))


def test_there_is_no_graph_where_a_size_would_be_negative():
    formulas = SizeFormulas.of(capture(lambda x: x[:, 5:] * 2, floats(2, 8), vary=SIZES)._snapshot)
    assert formulas.at({"length": 9}).forward.nodes[-2].shape == (3, 4)
    assert formulas.at({"length": 4}) is None


@pytest.mark.parametrize(
    "scale",
    [
        lambda n: 1 / max(n - 1, 1),
        lambda n: max(n - 1, 1) ** -0.5,
        lambda n: math.sqrt(max(n - 2, 1)),
        lambda n: math.sqrt(n - 1),
        lambda n: -1e30 / n,
    ],
)
def test_a_formula_that_is_huge_or_has_no_value_at_length_1_reads_back(scale):
    graph = capture(lambda x: x * scale(x.size(1)), floats(2, 5), vary=SIZES)
    stored, live = parse(graph.code)._snapshot, graph._snapshot
    assert "SIZE.length" in graph.code.partition("torch.mul")[2].partition("\n")[0]
    assert any(str(condition) == "at length 1" for condition in stored.by_condition)
    assert all(same_graphs(r, live.by_condition[c]) for c, r in stored.by_condition.items())
