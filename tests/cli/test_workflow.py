"""The example project's GitHub workflow, and the manual's GitLab job."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cli.helpers import commit, git, net, write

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


@pytest.mark.slow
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


def test_it_runs_for_another_target_branch_and_in_a_merge_queue():
    workflow = pytest.importorskip("yaml").safe_load(WORKFLOW.read_text())
    events = workflow[True]  # YAML reads `on` as a boolean.
    assert "edited" in events["pull_request"]["types"] and "merge_group" in events
    assert "if" not in workflow["jobs"]["graphs"]


def run_gitlab_job(**variables):
    page = (Path(__file__).parents[2] / "docs/ci.md").read_text()
    job = pytest.importorskip("yaml").safe_load(page.split("```yaml")[1].split("```")[0])
    script = "\n".join(job["graphs"]["script"][2:])  # After the installation and the tests.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    named = {f"CI_MERGE_REQUEST_{name}": value for name, value in variables.items()}
    environment = os.environ | {"PATH": path} | named
    return subprocess.run(["bash", "-e", "-c", script], env=environment).returncode


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the steps are bash")
def test_the_gitlab_job_compares_with_the_target_and_not_with_a_forks_main(snapshot):
    base = git("rev-parse", "HEAD").strip()
    write(snapshot, net(width=32))
    commit()
    git("branch", "-f", "main"), git("remote", "add", "origin", ".")
    assert run_gitlab_job(DIFF_BASE_SHA=base, TARGET_BRANCH_NAME="main") == 1
    assert run_gitlab_job(DIFF_BASE_SHA=base, LABELS="bug,checkpoint-break-approved") == 0
    # In a merged result, what the target gained meanwhile is not this request's doing.
    assert run_gitlab_job(DIFF_BASE_SHA=base, TARGET_BRANCH_SHA=git("rev-parse", "main")[:-1]) == 0
