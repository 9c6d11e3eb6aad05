import json

import pytest

from tests.cli.helpers import commit, git, graphsnap

MODEL = """\
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return x.{}()
"""
TESTS = """\
import pytest, torch
from model import Net

@pytest.mark.parametrize("size", [2, 3])
def test_net(graph_snapshot, size):
    graph_snapshot(Net(), torch.ones(size))

def test_steady(graph_snapshot):
    graph_snapshot(torch.nn.ReLU(), torch.ones(2))
"""
REPORTS = [f"--graphsnap-report=out/r.{suffix}" for suffix in ("json", "md", "html")]


@pytest.fixture
def project(pytester, monkeypatch):
    """Two tests whose model has changed, and one whose model has not."""
    monkeypatch.setattr("pytest_graphsnap.store.pending._CI_VARIABLES", ())
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    pytester.makeini(
        "[pytest]\naddopts = -p no:randomly -p no:hypothesispytest -p no:cacheprovider"
    )
    pytester.makepyfile(model=MODEL.format("sin"), test_model=TESTS)
    pytester.runpytest("--snapshot-update").assert_outcomes(passed=3)
    pytester.makepyfile(model=MODEL.format("tanh"))
    return pytester


def snapshots(project):
    return json.loads((project.path / "out/r.json").read_text())["snapshots"]


def check_reports(project):
    found = snapshots(project)
    assert [(s["test"].partition("::")[2], s["status"], s["failed"]) for s in found] == [
        ("test_net[2]", "changed", True),
        ("test_net[3]", "changed", True),
        ("test_steady", "unchanged", False),
    ]
    (change,) = found[0]["changes"]
    assert (change["class_name"], change["source"]) == ("Net", {"file": "model.py", "line": 5})
    assert "2 changed, 1 unchanged" in (project.path / "out/r.md").read_text()
    assert (project.path / "out/r.html").read_text().count('<table class="sides">') == 2


def test_one_run_writes_every_format(project):
    project.runpytest(*REPORTS).stdout.fnmatch_lines(["graphsnap report: out/r.json"])
    check_reports(project)


def test_the_summary_tells_a_shared_cause_and_junit_keeps_each_report(project, monkeypatch):
    monkeypatch.setenv("CI", "true")  # Where pytest repeats each failure whole in its last lines.
    printed = project.runpytest("--junitxml=junit.xml").stdout.str()
    assert printed.count("+ tanh = ") == 1 and printed.count("accept with: ") == 2
    assert "in __graphs__/test_model/: test_net[2], test_net[3]" in printed
    assert (project.path / "junit.xml").read_text().count("+ tanh = ") >= 2
    assert project.runpytest("--snapshot-update").stdout.str().count("+ tanh = ") == 1


def test_under_xdist_on_github(project, monkeypatch):
    pytest.importorskip("xdist")
    summary = project.path / "summary.md"
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    result = project.runpytest("-n2", *REPORTS)
    check_reports(project)
    result.stdout.fnmatch_lines(["*graphsnap: causes*", "=== cause 1, in 2 snapshots*"])
    assert summary.read_text().count("## Model graphs") == 1
    (annotation,) = [line for line in result.outlines if line.startswith("::")]
    assert annotation.startswith("::error file=model.py,line=5,title=graph changed")


def test_annotations_are_placed_from_the_repositorys_root(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path.parent))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    project.runpytest().stdout.fnmatch_lines([f"::error file={project.path.name}/model.py,line=5*"])


def test_reruns_are_reported_once(project):
    pytest.importorskip("pytest_rerunfailures")
    assert project.runpytest("--reruns=2", *REPORTS).parseoutcomes()["rerun"] == 4
    check_reports(project)


def test_an_update_reports_what_it_accepted(project):
    project.runpytest("--snapshot-update", *REPORTS)
    assert [(s["accepted"], s["failed"]) for s in snapshots(project)] == [
        (True, False),
        (True, False),
        (False, False),
    ]


def test_a_missing_snapshot_and_a_model_that_crashes_are_failures(project):
    project.makepyfile(
        test_more="""
        import torch
        def test_new(graph_snapshot): graph_snapshot(torch.nn.ReLU(), torch.ones(2))
        def test_crash(graph_snapshot): graph_snapshot(torch.nn.Linear(3, 3), torch.ones(2))
        def test_unrelated(): assert False
        """
    )
    project.runpytest("test_more.py", *REPORTS)
    found = [(s["status"], s["failed"]) for s in snapshots(project)]
    assert found == [("error", True), ("added", True)]


@pytest.mark.parametrize(
    ("source", "path"),
    [("import gone", "test_model.py"), ("", "__graphs__/test_model/test_steady.gsnap")],
)
def test_a_module_that_cannot_be_imported_and_an_unused_snapshot_are_failures(
    project, source, path
):
    project.makepyfile(test_model=source)
    assert project.runpytest(REPORTS[0]).ret
    assert (path, True) in [(s["path"], s["failed"]) for s in snapshots(project)]


def test_an_unknown_suffix_is_refused_before_any_test_runs(pytester):
    result = pytester.runpytest("--graphsnap-report=r.pdf")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*ends in .md, .json or .html*"])


def test_a_report_that_cannot_be_written_fails_the_run_and_spares_the_others(project):
    result = project.runpytest("-ksteady", "--graphsnap-report=model.py/r.md", *REPORTS)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["ERROR: cannot write the report model.py/r.md*"])
    assert len(snapshots(project)) == 1


def test_from_a_failing_test_through_review_to_the_pull_requests_gate(project):
    git("init", "-b", "main")
    (project.path / ".gitignore").write_text("__pycache__/\n")
    commit()
    project.runpytest().assert_outcomes(failed=2, passed=1)
    assert git("status", "--porcelain") == ""
    assert graphsnap("review", typed="a\n").output.endswith("2 accepted\n")
    project.runpytest().assert_outcomes(passed=3)
    assert graphsnap("diff", "--base", "main").exit_code == 1
    assert graphsnap("diff", "--base", "main", "--fail-on", "checkpoint").exit_code == 0
