"""The example project's GitHub workflow."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cli.helpers import commit, net, write

WORKFLOW = Path(__file__).parents[2] / "example_project/.github/workflows/graphsnap.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_accepts_it():
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def run_step(name, base="main"):
    steps = pytest.importorskip("yaml").safe_load(WORKFLOW.read_text())["jobs"]["graphs"]["steps"]
    (script,) = (step["run"] for step in steps if step.get("name", "").startswith(name))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "BASE": base, "GITHUB_STEP_SUMMARY": "summary.md"}
    return subprocess.run(["bash", "-e", "-c", script], env=environment).returncode


@pytest.mark.skipif(sys.platform == "win32", reason="the steps are bash")
def test_its_steps_publish_every_change_and_block_only_broken_checkpoints(snapshot):
    write(snapshot, net(approximate="tanh"))
    commit()
    assert (run_step("Publish"), run_step("Block")) == (0, 0)
    assert 'approximate="tanh"' in Path("summary.md").read_text()
    assert Path("graph-reports/changes.html").is_file()
    write(snapshot, net(width=32))
    assert run_step("Block") == 1
    assert run_step("Publish", base="origin/unfetched") != 0
