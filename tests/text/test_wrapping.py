"""No line of a file is very long, and breaking one does not change what it says."""

import ast

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pytest_graphsnap import capture, diff
from pytest_graphsnap.graph.syntax import quote
from pytest_graphsnap.text.wrapping import wrapped
from tests.support import Net, floats, parse
from tests.text.test_folding import exact

NAMES = [f"branch_{letter * 12}" for letter in "abcdefghijklmnop"]


def longest(code):
    return max(map(len, code.splitlines()))


def branches(join):
    def forward(self, x):
        return join([getattr(self, name)(x) for name in NAMES])

    return Net(forward, **{name: nn.Linear(4, 2) for name in NAMES})


def with_table(table):
    model = Net(lambda self, x: x.sum() * self.table)
    model.register_buffer("table", table, persistent=False)
    return model


LONG = {
    "operands": lambda: branches(torch.cat),
    "results": lambda: Net(lambda m, x: torch.cat(m.inner(x)), inner=branches(list)),
    "constant": lambda: with_table(torch.linspace(0, 1, 256).sin()),
    "annotation": lambda: Net(lambda m, x: x.repeat(300, 1).split([*range(1, 25), 300])[3]),
    "string": lambda: Net(lambda m, x: (x + 1, "a few words " * 40)),
}


@pytest.mark.parametrize("name", LONG)
def test_a_very_long_line_is_broken(name):
    assert longest(exact(LONG[name](), floats(2, 4))) <= 200


def test_a_table_of_constants_is_broken_between_its_rows():
    table = torch.arange(16)[:, None] - torch.arange(16) + 100
    rows = [line.strip(' ",]') for line in exact(with_table(table), floats(2, 4)).splitlines()]
    assert all(str(row)[1:-1] in rows for row in table.tolist())


def test_the_rows_of_a_step_and_of_conditions_are_broken():
    model = branches(torch.cat)
    optimizer = torch.optim.AdamW(getattr(model, name).weight for name in NAMES)

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    for graph in (capture(step, floats(2, 4)), capture(model, floats(2, 4), vary=True)):
        assert longest(graph.code) <= 200 and not diff(parse(graph.code), graph).changes


@given(st.lists(st.text('ab, ;."\\\n{[', max_size=12), min_size=1, max_size=3))
def test_any_long_string_stays_the_same(texts):
    long = [quote(text * 60) for text in texts]
    code = f"x: {long[0]} = {{{long[-1]}: [{', '.join(long)}]}}"
    assert ast.dump(ast.parse(wrapped(code))) == ast.dump(ast.parse(code))
