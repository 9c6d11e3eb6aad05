import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture
from tests.cli.helpers import conv, graphsnap, net, odd, write


def diff(old, new, *words):
    return graphsnap("diff", write("old.gsnap", old), write("new.gsnap", new), *words)


def test_equal_files_pass():
    result = diff(net(), net())
    assert (result.exit_code, result.output) == (0, "1 unchanged; the gate passes\n")


def test_a_change_fails_with_the_fixtures_report():
    result = diff(net(), net(approximate="tanh"))
    assert result.exit_code == 1
    assert result.output.startswith("=== new.gsnap (changed)\ngraph changed: 1 change in 3 layers")
    assert '  + act = F.gelu(up, approximate="tanh")\n' in result.output
    assert result.output.endswith("\n1 changed; the gate fails on 1 snapshot\n")


def test_comments_and_line_ends_are_no_change():
    assert diff(net(), "# A licence\n" + net().replace("\n", "\r\n")).exit_code == 0


@pytest.mark.parametrize(
    ("change", "kinds", "code"),
    [
        ({"approximate": "tanh"}, "compute", 1),
        ({"approximate": "tanh"}, "state,dtype", 0),
        ({"approximate": "tanh"}, "checkpoint", 0),
        ({"width": 32}, "checkpoint", 1),
        ({"depth": 2}, "checkpoint", 1),
        ({"width": 32}, "gradient", 0),
    ],
)
def test_fail_on_names_what_is_gated(change, kinds, code):
    assert diff(net(), net(**change), "--fail-on", kinds).exit_code == code


def test_another_focus_is_no_way_round_the_gate():
    assert diff(net(), net(focus="head", width=32), "--fail-on", "checkpoint").exit_code == 1


def test_layout_fails_only_when_strict():
    flat = capture(nn.Sequential(nn.ReLU()), torch.ones(2)).code
    nested = capture(nn.Sequential(nn.Sequential(nn.ReLU())), torch.ones(2)).code
    assert diff(flat, nested).exit_code == 0
    assert diff(flat, nested, "--strict").exit_code == 1
    write("pyproject.toml", "[tool.graphsnap]\nstrict = true\n")
    assert diff(flat, nested).exit_code == 1


@pytest.mark.parametrize(
    ("setting", "code"),
    [
        ('allow = ["compute"]', 0),
        ('ignore = ["layers.*.act"]', 0),
        ('focus = ["head"]', 1),  # A test may have overridden it, so all that is stored counts.
        ('alow = ["compute"]', 2),
    ],
)
def test_the_policy_is_the_fixtures(setting, code):
    write("pyproject.toml", f"[tool.graphsnap]\n{setting}\n")
    assert diff(net(), net(approximate="tanh")).exit_code == code


def test_folders_have_added_removed_and_renamed_snapshots():
    for name, text in {"same": net(), "gone": conv(), "before": net(depth=4)}.items():
        write(f"a/{name}.gsnap", text)
    after = net(depth=4, approximate="tanh")
    for name, text in {"same": net(), "fresh": odd("none"), "sub/after": after}.items():
        write(f"b/{name}.gsnap", text)
    write("b/.venv/other.gsnap", "not ours")
    found = json.loads(graphsnap("diff", "a", "b", "--format", "json").stdout)["snapshots"]
    assert [(s["path"], s["status"], s["failed"], s["renamed_from"]) for s in found] == [
        ("a/gone.gsnap", "removed", True, None),
        ("b/fresh.gsnap", "added", False, None),
        ("b/same.gsnap", "unchanged", False, None),
        ("b/sub/after.gsnap", "renamed", True, "a/before.gsnap"),
    ]


def test_the_null_device_is_a_missing_side():
    file = write("one.gsnap", net())
    assert graphsnap("diff", os.devnull, file).exit_code == 0
    assert graphsnap("diff", file, os.devnull, "--fail-on", "dtype").exit_code == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["a.gsnap"], "give two files or two folders"),
        (["a.gsnap", "nope.gsnap"], "there is no file or folder nope.gsnap"),
        (["a.gsnap", "empty"], "Give two files or two folders"),
        (["empty", "empty"], "there is no .gsnap file"),
        (["a.gsnap", "a.gsnap", "--fail-on", "shapes"], "Did you mean 'shape'?"),
        (["a.gsnap", "a.gsnap", "--fail-on", ""], "--fail-on takes"),
        (["a.gsnap", "a.gsnap", "--fail-on", "shape", "--strict"], "Leave --strict out"),
        (["a.gsnap", "a.gsnap", "-o", "a.gsnap"], "is a snapshot's name"),
        (["a.gsnap", "a.gsnap", "-o", "a.gsnap/r.md"], "cannot write the report"),
        (["--base", ""], "--base is empty"),
    ],
)
def test_bad_input_is_exit_2_and_harms_nothing(words, said):
    file = write("a.gsnap", net())
    Path("empty").mkdir()
    result = graphsnap("diff", *words)
    assert (result.exit_code, file.read_text()) == (2, net())
    assert said in result.stderr


def test_a_damaged_snapshot_is_exit_2_and_the_rest_is_still_reported():
    write("a/one.gsnap", net()), write("b/one.gsnap", net()[:200])
    write("a/two.gsnap", net()), write("b/two.gsnap", net(width=32))
    result = graphsnap("diff", "a", "b", "--format", "json")
    assert result.exit_code == 2
    assert [s["status"] for s in json.loads(result.stdout)["snapshots"]] == ["error", "changed"]
    assert "b/one.gsnap:" in result.stderr


def test_a_snapshot_is_never_executed():
    result = diff(net(), net() + 'open("ran", "w")\n')
    assert result.exit_code == 2
    assert not Path("ran").exists()


def test_a_crash_is_not_taken_for_a_change(monkeypatch):
    monkeypatch.setattr("pytest_graphsnap.cli.file_pairs.decide", lambda *_: 1 / 0)
    result = diff(net(), net(width=32))
    assert result.exit_code == 2
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("name", "start"),
    [("r.md", "## Model"), ("r.json", "{"), ("r.html", "<!DOCTYPE"), ("r.txt", "=== new")],
)
def test_the_outputs_suffix_chooses_the_format(name, start):
    result = diff(net(), net(width=32), "--output", f"out/{name}")
    assert result.exit_code == 1
    assert Path("out", name).read_text().startswith(start)


def test_names_cannot_steer_the_terminal():
    output = diff(odd("none"), odd("tanh")).output
    assert "\\n::error::\\x1b[2J" in output
    assert "\x1b" not in output


def test_no_command_imports_torch_and_diff_imports_nothing_that_it_can_spare():
    write("old.gsnap", net()), write("new.gsnap", net(approximate="tanh"))
    script = """
import sys
from click.testing import CliRunner
from pytest_graphsnap.cli.main import main

def run(line, code):
    assert CliRunner().invoke(main, line.split()).exit_code == code, line

run("diff old.gsnap new.gsnap --no-evaluate", 1)
run("diff old.gsnap old.gsnap", 0)
assert not {"rich", "jinja2", "graphviz", "pygraphviz"} & sys.modules.keys()
run("diff old.gsnap new.gsnap --format html --no-evaluate", 1)
for line in ("show old.gsnap", "show old.gsnap --regions", "show old.gsnap -o g.html", "review"):
    run(line, 0)
assert not {"torch", "pytest"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_slow_comparison_shows_progress_on_a_terminal_only():
    write("old.gsnap", net()), write("new.gsnap", net(approximate="tanh"))
    slow = (
        "import time; from pytest_graphsnap.store import progress; progress.PATIENCE = 0;"
        "from pytest_graphsnap.cli import file_pairs, main; compare = file_pairs.decide;"
        "file_pairs.decide = lambda *a: time.sleep(0.3) or compare(*a); main.main()"
    )
    command = [sys.executable, "-c", slow, "diff", "old.gsnap", "new.gsnap"]
    on_terminal = [sys.executable, "-c", f"import pty; pty.spawn({command!r})"]
    shown, piped = (
        subprocess.run(words, input=b"", capture_output=True) for words in (on_terminal, command)
    )
    assert b" comparing snapshot 1 (" in shown.stdout and b"graph changed" in shown.stdout
    assert (piped.returncode, piped.stderr) == (1, b"") and b"comparing" not in piped.stdout
