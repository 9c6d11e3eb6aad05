"""What a user sees of the fixture."""

import os
import stat
from xml.etree import ElementTree

import pytest

TEST = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.act = nn.Linear(4, 4), nn.GELU()

        def forward(self, x):
            return x + self.act(self.up(x))

    def model():
        return nn.Sequential(*(Block() for _ in range(3)))

    def test_it(graph_snapshot):
        graph_snapshot(model(), torch.ones(2, 4))
"""
FILE = "__graphs__/test_model/test_it.gsnap"
REPORT = """\
graph changed: 1 change in 3 layers (compute); parameters unchanged at 60; existing checkpoints still load
outputs differ by 3e-4

{0..2}.act  GELU, test_model.py:11  [compute]
  - act = F.gelu(up)
  + act = F.gelu(up, approximate="tanh")
    approximate: default -> "tanh"

accept with: pytest --snapshot-update test_model.py::test_it"""  # noqa: E501


@pytest.fixture
def recorded(project):
    project.write("test_model.py", TEST)
    project.run("--snapshot-update").assert_outcomes(passed=1)
    return project


def approximate(project):
    project.edit("test_model.py", "nn.GELU()", "nn.GELU('tanh')")


def test_from_no_snapshot_to_an_accepted_change(project):
    project.write("test_model.py", TEST)
    project.run().stdout.fnmatch_lines(
        [
            f"no snapshot yet at {FILE}",
            "write it with: pytest --snapshot-update test_model.py::test_it",
        ]
    )
    assert not project.snapshots()
    first = project.run("--snapshot-update")
    first.stdout.fnmatch_lines([f"wrote {FILE}: 11 nodes, 60 parameters", "1 snapshot generated."])
    project.run().stdout.fnmatch_lines(["1 snapshot passed."])
    approximate(project)
    assert REPORT in project.run().stdout.str()
    assert (project.path / f"{FILE}.new").exists()
    project.run("--snapshot-update-new-only").assert_outcomes(failed=1)
    accepted = project.run("--snapshot-update")
    accepted.stdout.fnmatch_lines(
        [f"updated {FILE}", "*+ act = F.gelu(up, approx*", "1 snapshot updated."]
    )
    assert not (project.path / f"{FILE}.new").exists()
    project.run("-W", "error").assert_outcomes(passed=1)


@pytest.mark.slow
def test_the_report_arrives_whole_under_xdist_and_in_junit_and_only_the_terminal_has_colour(
    recorded,
):
    approximate(recorded)
    result = recorded.spawn("-n", "1", "--junitxml=out.xml", "--color=yes")
    assert ElementTree.parse(recorded.path / "out.xml").find(".//failure").text == REPORT
    assert "\x1b[31m  - act = F.gelu(up)\x1b[0m" in result.stdout.str()


def test_the_command_to_accept_works_from_a_subfolder(recorded, monkeypatch):
    approximate(recorded)
    monkeypatch.chdir(recorded.path / "__graphs__")
    command = recorded.run("..").stdout.str().split("accept with: pytest ")[1].split("\n")[0]
    assert command == "--snapshot-update ../test_model.py::test_it"
    recorded.run(*command.split()).stdout.fnmatch_lines(["1 snapshot updated."])


def test_verbosity_lifts_the_limit_on_the_report(recorded):
    recorded.edit("test_model.py", "range(3)", "range(4)")
    recorded.edit(
        "test_model.py",
        "Block() for",
        "nn.TransformerEncoderLayer(4, 1) if _ == 3 else Block() for",
    )
    recorded.run().stdout.fnmatch_lines(["not shown: * more lines; see everything with -vv"])
    recorded.run("-vv").stdout.fnmatch_lines(["  + linear1.weight: parameter float32[[]2048, 4]"])


def test_several_snapshots_parameters_and_classes(project):
    project.write(
        "test_many.py",
        """
        import pytest, torch

        @pytest.fixture
        def snapshot():
            raise AssertionError("a project's own fixture of this name")

        def test_three(graph_snapshot):
            graph_snapshot(torch.exp, torch.ones(1))
            graph_snapshot(torch.sin, torch.ones(1), name="sine")
            assert "cos" in graph_snapshot(torch.cos, torch.ones(1)).code

        class TestGroup:
            @pytest.mark.parametrize("size", [7])
            def test_it(self, graph_snapshot, size):
                graph_snapshot(torch.exp, torch.ones(size))
        """,
    )
    project.run("--snapshot-update-new-only").assert_outcomes(passed=2)
    assert [name.rpartition("/")[2].partition("~")[0] for name in project.snapshots()] == [
        "test_three+2.gsnap", "test_three.gsnap", "test_three@sine.gsnap", "testgroup-test_it-7",
    ]  # fmt: skip
    project.run().stdout.fnmatch_lines(["4 snapshots passed."])


@pytest.mark.parametrize(
    ("call", "lines"),
    [
        ("lambda x: 1 / 0, torch.ones(1)", [">*1 / 0*", "E*ZeroDivisionError*"]),
        ("nn.Linear(4, 4), (1, 2)", ["the inputs do not fit Linear.forward(input): too many*"]),
        ("model(), torch.ones(4), allow='shap'", ["*unknown kind 'shap'. Did you mean 'shape'?*"]),
        ("model(), torch.ones(4), focus='9.up'", ["focus '9.up' matches no module*"]),
        ("model(), torch.ones(4), name=3", ["name= takes a string*"]),
        (
            "lambda x: x * next(COUNT), torch.ones(1)",
            ["two runs*warmup=1*", "*+ mul = torch.mul(x, 3.0)"],
        ),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(project, call, lines):
    project.write(
        "test_model.py", TEST + "\n    import itertools\n    COUNT = itertools.count(2)\n"
    )
    project.edit("test_model.py", "model(), torch.ones(2, 4)", call)
    result = project.run("--snapshot-update")
    result.stdout.fnmatch_lines(lines)
    assert result.ret == 1 and not list(project.path.rglob("*.gsnap*"))
    assert "pytest_graphsnap/" not in result.stdout.str()


def test_warmup_gets_past_a_cache_outside_the_model(project):
    project.write(
        "test_cached.py",
        """
        import functools, torch
        table = functools.cache(lambda: torch.arange(4.0).cos())

        def test_it(graph_snapshot):
            graph_snapshot(lambda x: x * table(), torch.ones(4), warmup=1)
        """,
    )
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)


def test_notes_pass_unless_strict_and_gaps_are_in_the_summary(recorded):
    recorded.edit("test_model.py", "return x +", "x.detach().numpy(); return x +")
    result = recorded.run()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        [f"{FILE}: {{0..2}} (inert): added*", f"{FILE}: gap in {{0..2}}: *numpy*"]
    )
    recorded.run("--graphsnap-strict").assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ('allow = ["compute"]', "*1 passed*"),
        ('ignore = ["*.act"]', "*1 passed*"),
        ('ignore = "*.up"', "graph changed*"),
        ('focus = ["*.up"]', "*the snapshot's focus: the whole model -> *.up"),
        ('alow = ["compute"]', "pyproject.toml: *unknown setting 'alow'. Did you mean 'allow'?*"),
        ('allow = ["dtpye"]', "*Did you mean 'dtype'?*"),
        ('seed = "no"', "*seed takes false or a number*"),
    ],
)
def test_settings(recorded, setting, says):
    approximate(recorded)
    recorded.write("pyproject.toml", f"[tool.graphsnap]\n{setting}\n")
    recorded.run().stdout.fnmatch_lines([says])


SEEDS = """
    import random, numpy, pytest, torch

    def draw():
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    @pytest.fixture(scope="module")
    def shared():
        return draw()

    @pytest.fixture
    def early():
        return draw()

    SEEN = []

    @pytest.mark.parametrize("n", range(2))
    def test_seeded(early, shared, graph_snapshot, n):
        SEEN.append((early, shared, draw()))
        assert SEEN[0] == SEEN[-1]

    def test_restored():
        assert draw() not in SEEN[0] and torch.initial_seed() == 1234

    torch.manual_seed(1234)
"""


def test_tests_are_seeded_from_set_up_and_the_generators_put_back(project):
    project.write("test_seeds.py", SEEDS)
    project.run().assert_outcomes(passed=3)
    project.write("pyproject.toml", "[tool.graphsnap]\nseed = false\n")
    project.run().assert_outcomes(passed=2, failed=1)


def test_an_update_leaves_an_equal_file_alone_and_keeps_a_licence(recorded):
    file = recorded.path / FILE
    kept = b"# Licence\r\n" + file.read_bytes().replace(b"\n", b"\r\n")
    file.write_bytes(kept)
    recorded.run("--snapshot-update").assert_outcomes(passed=1)
    assert file.read_bytes() == kept
    approximate(recorded)
    recorded.run("--snapshot-update")
    assert file.read_bytes().startswith(b"# Licence\n# graphsnap 3\n")
    umask = os.umask(0)
    os.umask(umask)
    assert stat.S_IMODE(file.stat().st_mode) == 0o666 & ~umask


@pytest.mark.parametrize(
    "damage", [b"", b"\xff\xfe\xfd", b"<<<<<<< HEAD\n", b"# graphsnap 1\nSTATE = {"]
)
def test_an_update_repairs_a_damaged_file(recorded, damage):
    good = recorded.snapshots()
    (recorded.path / FILE).write_bytes(damage)
    recorded.run().stdout.fnmatch_lines([f"{FILE}:*--snapshot-update*"])
    recorded.run("--snapshot-update").stdout.fnmatch_lines([f"repaired {FILE}*"])
    assert recorded.snapshots() == good


def test_an_older_format_passes_with_one_line_and_an_update_rewrites_it(recorded):
    today = recorded.snapshots()
    recorded.edit(FILE, "graphsnap 3", "graphsnap 1")
    result = recorded.run()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["1 snapshot has an older format; `pytest --snapshot-update` will pin more"]
    )
    recorded.run("--snapshot-update").stdout.no_fnmatch_line("*will pin more*")
    assert recorded.snapshots() == today


def test_a_newer_format_is_never_overwritten_and_no_file_is_executed(recorded):
    recorded.edit(FILE, "import torch\n", "import torch\nopen('ran', 'w')\n")
    recorded.run().assert_outcomes(failed=1)
    recorded.edit(FILE, "graphsnap 3", "graphsnap 4")
    newer = recorded.snapshots()
    recorded.run("--snapshot-update").stdout.fnmatch_lines([f"{FILE}:1: *format 4*Upgrade*"])
    assert recorded.snapshots() == newer and not (recorded.path / "ran").exists()


def test_loading_the_plugin_imports_nothing_slow(project):
    project.write(
        "test_light.py",
        """
        import sys

        def test_it():
            assert "pytest_graphsnap.plugin.hooks" in sys.modules
            assert not {"torch", "jinja2", "rich"} & set(sys.modules)
        """,
    )
    project.spawn().assert_outcomes(passed=1)


def test_a_test_that_changes_folder_is_reported_from_where_pytest_started(recorded):
    recorded.edit("test_model.py", "(graph_snapshot):", "(graph_snapshot, monkeypatch, tmp_path):")
    recorded.edit(
        "test_model.py", "graph_snapshot(m", "monkeypatch.chdir(tmp_path); graph_snapshot(m"
    )
    approximate(recorded)
    recorded.run("--snapshot-update").stdout.fnmatch_lines([f"updated {FILE}"])
