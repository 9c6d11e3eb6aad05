"""`graphsnap diff --base`, and git's own ways to call the command."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import FOLDER, commit, conv, git, graphsnap, net, write


def statuses(*words):
    result = graphsnap("diff", "--base", "main", "--format", "json", *words)
    found = json.loads(result.stdout)["snapshots"]
    return result.exit_code, {Path(s["path"]).stem: s["status"] for s in found}


def test_committed_and_uncommitted_changes_both_count(snapshot):
    assert statuses() == (0, {"test_net": "unchanged"})
    write(snapshot, net(width=32))
    assert statuses() == (1, {"test_net": "changed"})
    commit()
    assert statuses() == (1, {"test_net": "changed"})
    assert git("status", "--porcelain") == ""


def test_what_main_did_since_is_not_held_against_the_branch(snapshot):
    git("switch", "main")
    write(snapshot, net(width=32))
    commit()
    git("switch", "feature")
    assert statuses() == (0, {"test_net": "unchanged"})


def test_an_untracked_snapshot_is_added_and_an_ignored_one_is_not(snapshot):
    write(FOLDER / "tést new.gsnap", conv())
    write("build/copy.gsnap", conv()), write(".gitignore", "build/\n")
    assert statuses() == (0, {"test_net": "unchanged", "tést new": "added"})


@pytest.mark.parametrize("words", [(), ("--fail-on", "checkpoint"), ("--fail-on", "dtype")])
def test_a_removal_fails_whatever_is_gated(snapshot, words):
    snapshot.unlink()
    write(FOLDER / "test_other.gsnap", conv())
    assert statuses(*words) == (1, {"test_net": "removed", "test_other": "added"})


def test_a_rename_passes_but_hides_no_change(snapshot):
    moved = snapshot.rename(snapshot.with_name("test_moved.gsnap"))
    commit()
    assert statuses() == (0, {"test_moved": "renamed"})
    write(moved, net(classes=3))
    assert statuses("--fail-on", "checkpoint") == (1, {"test_moved": "renamed"})


def test_the_whole_repository_is_compared_unless_paths_are_named(snapshot, monkeypatch):
    write(snapshot, net(width=32)), write("other/one.gsnap", conv())
    monkeypatch.chdir("other")
    assert statuses() == (1, {"test_net": "changed", "one": "added"})
    assert statuses(".") == (0, {"one": "added"})
    typo = graphsnap("diff", "--base", "main", "tsets")
    assert typo.exit_code == 2
    assert "there is no snapshot in tsets" in typo.stderr


def test_each_project_of_a_repository_has_its_own_policy(snapshot):
    write("lax/pyproject.toml", '[tool.graphsnap]\nallow = ["compute"]\n')
    write("lax/one.gsnap", net())
    commit()
    write("lax/one.gsnap", net(approximate="tanh"))
    assert graphsnap("diff", "--base", "HEAD").exit_code == 0
    write(snapshot, net(approximate="tanh"))
    assert graphsnap("diff", "--base", "HEAD").exit_code == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_a_committed_link_is_followed(snapshot):
    Path("link.gsnap").symlink_to(snapshot)
    commit()
    result = graphsnap("diff", "--base", "HEAD")
    assert (result.exit_code, result.output) == (0, "2 unchanged; the gate passes\n")


@pytest.mark.parametrize("revision", ["mian", "--all", "main:tests"])
def test_an_unknown_revision_is_an_error(snapshot, revision):
    result = graphsnap("diff", f"--base={revision}")
    assert result.exit_code == 2
    assert f"git does not know the revision {revision!r}" in result.stderr


@pytest.mark.parametrize("branches", ["--single-branch", "--no-single-branch"])
def test_a_shallow_clone_is_an_error_whose_remedy_works(snapshot, tmp_path, monkeypatch, branches):
    write(snapshot, net(width=32))
    commit()
    git("clone", "--depth=1", branches, Path.cwd().as_uri(), tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    result = graphsnap("diff", "--base", "origin/main")
    assert result.exit_code == 2
    assert "git fetch --unshallow" in result.stderr
    assert "fetch-depth: 0" in result.stderr
    git("fetch", "--unshallow", "origin", "+refs/heads/*:refs/remotes/origin/*")
    assert graphsnap("diff", "--base", "origin/main").exit_code == 1


def test_unrelated_histories_are_an_error(snapshot):
    git("checkout", "--orphan", "other")
    write("new.txt", "")
    commit()
    result = graphsnap("diff", "--base", "main")
    assert result.exit_code == 2
    assert "no commit in common" in result.stderr


def test_outside_a_repository_is_an_error():
    result = graphsnap("diff", "--base", "main")
    assert result.exit_code == 2
    assert "--base needs a git work tree" in result.stderr


def test_without_git_is_an_error(snapshot, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = graphsnap("diff", "--base", "main")
    assert result.exit_code == 2
    assert "Put git on PATH" in result.stderr


@pytest.mark.slow
def test_git_difftool(snapshot):
    write(snapshot, net(approximate="tanh")), write(FOLDER / "test_conv.gsnap", conv())
    commit()
    program = [sys.executable, "-c", "from pytest_graphsnap.cli.main import main; main()", "diff"]
    setting = f'difftool.graphsnap.cmd={shlex.join(program)} "$LOCAL" "$REMOTE"'
    output = git("-c", setting, "difftool", "-y", "-t", "graphsnap", "main", "--", "*.gsnap")
    assert "snapshot added" in output
    assert "graph changed: 1 change in 3 layers (compute)" in output
