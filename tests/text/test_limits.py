"""Each way to make a small file large is counted. The benchmark tries full sizes."""

from unittest.mock import patch

import pytest

from benchmarks.limits import SHAPES, chain, loop, one_long_list, snapshot, tensors
from pytest_graphsnap import SnapshotError
from pytest_graphsnap.graph.snapshot import FORMAT
from pytest_graphsnap.text import limits, unfold
from pytest_graphsnap.text.parse import parse
from tests.cli.helpers import graphsnap, write

STEP = 'x: "f32[2]" = torch.relu(x)'
JOINT = 'def joint(self, x: "f32[2]"):\n    {}\n    return x\n__all__'


def format_1(text):
    return text.replace("# graphsnap 2", "# graphsnap 1")


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SIZE", 1000)
    monkeypatch.setattr(limits, "MAX_TOKENS", 1000)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_read_when_small_and_refused_when_large(small, shape):
    assert parse(shape(3, 2)) != parse(shape(3, 3))
    with pytest.raises(SnapshotError, match=r"past the limit of 1,000 .*focus="):
        parse(shape(20_000, 2))


@pytest.mark.parametrize(
    "text",
    [
        snapshot(loop(600, STEP)).replace("__all__", JOINT.format(loop(600, STEP))),
        snapshot(loop(600, STEP), '"w{1..2500}": "param f32[2]"'),
        snapshot(STEP, '"{1..100}.' + "a." * 50 + 'w": "param f32[2]"'),
        snapshot(loop(100, 'x: "f32[2] @ {i}' + ".a" * 50 + '" = torch.relu(x)')),
        snapshot(loop(500, "torch.relu(self." + "a" * 900 + ")")),
        snapshot('y: "((int * 200) * 200)" = torch.rand(2)'),
        snapshot(STEP, '"w' + "{0..999999999}" * 60 + '": "param f32[2]"'),
        snapshot(loop(500, "torch.cat([" + "*(x for i in range(0)), " * 50 + "])")),
        snapshot(loop(500, "y = {at: x for at in range(50)}")),
        snapshot(loop(500, 'x: "f32[' + "i + i, " * 30 + 'i]" = torch.relu(x)')),
    ],
    ids=[
        "both graphs", "nodes and rows", "owners", "modules", "operands", "results", "product",
        "empty runs", "dicts", "formulas",
    ],
)  # fmt: skip
def test_everything_counts_towards_one_limit(small, text):
    with pytest.raises(SnapshotError, match="limit of 1,000 nodes"):
        parse(text)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (chain(limits.MAX_SIZE + 1, 2), "nodes"),
        (tensors(500_000, 2), "nodes"),
        (snapshot(loop(10**8, "y = x")), "statements"),
        (snapshot(STEP, '"' + "a." * 480 + 'w": "param f32[2]"'), "parts in one path"),
    ],
    ids=["nodes", "rows", "statements", "parts"],
)
def test_a_refusal_comes_before_any_node_is_built(monkeypatch, text, limit):
    monkeypatch.delattr(unfold, "Node")
    with pytest.raises(SnapshotError, match=rf"limit of [\d,]+ {limit}"):
        parse(text)


def test_comments_and_strings_are_cheap_tokens_but_hide_no_code(small):
    words = "a, " * 1000
    parse(snapshot(f'"""{words}\n"{words}"\\""""  # {words}'))
    for code in (f'"#", {words}', f"'\"', {words}", f'"\\\\", {words}', f'f"{{{words}}}"'):
        with pytest.raises(SnapshotError, match="limit of 1,000 tokens"):
            parse(snapshot(code))


@pytest.mark.parametrize("path", ["..w", ".w", "a..w", "a.", ".", "a." * 490 + "w"], ids=len)
def test_an_odd_or_deep_path_is_reported_in_every_format(tmp_path, path):
    old = write(tmp_path / "old.gsnap", snapshot(STEP))
    step = f'x: "f32[2] @ {path}" = torch.relu(x)'
    new = write(tmp_path / "new.gsnap", format_1(snapshot(step, f'"{path}": "param f32[2]"')))
    for kind in ("text", "markdown", "json", "html"):
        assert graphsnap("diff", old, new, "--format", kind).exit_code == 1
    for kind in ("text", "dot", "html"):
        assert graphsnap("show", new, "--format", kind).exit_code == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_format_1_is_not_held_to_limits_that_came_later(small, shape):
    count = 1500 if shape in (tensors, one_long_list) else 150
    with patch.object(limits, "MAX_SIZE", 50):
        with pytest.raises(SnapshotError, match="past the limit"):
            parse(shape(count, 2))
        graph = parse(format_1(shape(count, 2))).graph
    assert max(len(graph.nodes), len(graph.state), len(graph.nodes[1].operands)) >= count


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (chain(1_000_001, 2), "1,000,000 nodes"),
        (tensors(1_000_001, 2), "1,000,000 tensors"),
        (snapshot(loop(3_000_001, "y = x")), "3,000,000 statements"),
        (one_long_list(10**8, 2), "50,000,000 values"),
        (snapshot(STEP, '"{0..3999}.' + "a." * 480 + 'w": "param f32[2]"'), "134,217,728 char"),
    ],
    ids=["nodes", "tensors", "statements", "values", "paths"],
)
def test_format_1_has_limits_of_its_own(text, limit):
    with pytest.raises(SnapshotError, match=f"limit of {limit}"):
        parse(format_1(text))


@pytest.mark.slow
def test_a_large_format_1_snapshot_passes_and_stays_but_no_other_is_written(project, monkeypatch):
    model = "torch.nn.Sequential(*[torch.nn.Tanh()] * 20)"
    test = f"import torch\ndef test_it(graph_snapshot): graph_snapshot({model}, torch.ones(2))"
    project.write("test_it.py", test)
    project.run("--snapshot-update")
    stored = "__graphs__/test_it/test_it.gsnap"
    project.edit(stored, f"# graphsnap {FORMAT}", "# graphsnap 1")
    monkeypatch.setattr(limits, "MAX_SIZE", 10)
    project.run().assert_outcomes(passed=1)
    project.run("--snapshot-update").assert_outcomes(passed=1)
    assert "# graphsnap 1" in project.snapshots()[stored].decode()
    project.edit("test_it.py", "Tanh", "Sigmoid")
    project.run("--snapshot-update").stdout.fnmatch_lines(["*not written*limit of 10 nodes*"])
