"""`init=`, `cost=` and `compile=` as options, as settings and as tables of a file."""

import pytest
import torch
from torch import nn

from pytest_graphsnap import SettingsError, SnapshotError, assert_same_graph, capture, diff
from tests.support import Net, parse

X = torch.ones(2, 4)
OPTIONS = pytest.mark.parametrize("option", ["init", "cost", "compile"])
TEST = """
    import torch

    def test_it(graph_snapshot):
        model = torch.nn.LayerNorm(4)
        graph_snapshot(model, torch.ones(2, 4))
"""


@OPTIONS
def test_an_option_that_comes_or_goes_fails(option):
    model = nn.Linear(4, 4)
    plain, measured = capture(model, X), parse(capture(model, X, **{option: True}).code)
    assert "stored, and no longer checked" in str(diff(measured, plain))
    assert "checked, and not stored yet" in str(diff(plain, measured))
    for found in (diff(measured, plain), diff(plain, measured)):
        assert found and found.kinds == ("init" if option == "init" else "cost",)


@OPTIONS
def test_an_option_takes_a_flag(option):
    with pytest.raises(SettingsError, match=f"{option}= takes True or False, not 'yes'"):
        capture(nn.Linear(4, 4), X, **{option: "yes"})


def test_assert_same_graph_takes_them():
    a, b = nn.LayerNorm(4), nn.LayerNorm(4)
    nn.init.zeros_(b.weight)
    assert_same_graph(a, b, X, cost=True, compile=True)
    with pytest.raises(AssertionError, match="weight starts from other values: 1 -> 0"):
        assert_same_graph(a, b, X, init=True)


def test_settings_turn_them_on_and_a_call_turns_them_off(project):
    project.write("test_it.py", TEST)
    project.write("pyproject.toml", "[tool.graphsnap]\ninit = true\ncost = true\ncompile = true\n")
    project.run("--snapshot-update").assert_outcomes(passed=1)
    (text,) = project.snapshots().values()
    assert all(table in text for table in (b"\nINIT = {", b"\nCOST = {", b"\nBREAKS = {"))
    project.edit("test_it.py", "(2, 4))", "(2, 4), cost=False)")
    project.run().stdout.fnmatch_lines(["*the cost (`cost=`) is stored, and no longer checked"])
    project.edit("pyproject.toml", "init = true", "init = 1")
    project.run().stdout.fnmatch_lines(["*init takes true or false, not 1."])


def test_the_tables_read_back_as_written():
    def body(m, x):
        print(end="" or "|"[:0])
        return m.layers(x)

    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    code = capture(Net(body, layers=layers), X, init=True, cost=True, compile=True).code
    assert parse(code).code == code


@pytest.mark.parametrize(
    "table",
    [
        'INIT = {"w": "random std=0 mean=0 kurtosis=3 n=8"}',
        'INIT = {"w": "random std=1..2 pooled=3 mean=0 kurtosis=3 n=8"}',
        'INIT = {"w": "constant 1e+999"}',
        'INIT = {"w": "constant 1 zeros=2 n=8"}',
        'INIT = {"w.{0..999999999}": "unknown"}',
        'COST = {"": "flops=-1"}',
        'COST = {"": "watts=1"}',
        'COST = {"": 1}',
        'BREAKS = {"@graphs": "many"}',
        'BREAKS = {"a": "no reason"}',
    ],
)
def test_a_damaged_table_is_refused(table):
    with pytest.raises(SnapshotError, match=r"<snapshot>:\d+: "):
        parse(capture(nn.ReLU(), X).code.replace("__all__", table + "\n__all__"))
