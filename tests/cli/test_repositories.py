"""`graphsnap diff --base` in repositories that are more than one plain checkout."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import FOLDER, commit, conv, git, graphsnap, net, write

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links or a shell")
LOCAL = ("-c", "protocol.file.allow=always")
INNER = "lib/__graphs__/test_lib/test_it.gsnap"


def statuses(*words):
    result = graphsnap("diff", "--base", "main", "--format", "json", *words)
    assert result.exit_code != 2, result.output
    found = json.loads(result.stdout)["snapshots"]
    return result.exit_code, {s["path"]: s["status"] for s in found if s["status"] != "unchanged"}


def refusal(*words):
    result = graphsnap("diff", "--base", "main", *words)
    assert result.exit_code == 2, result.output
    return result.stderr


def merge():
    commit()
    git("branch", "-f", "main")


@pytest.fixture
def linked(snapshot):
    write("store/v1/test_unit/test_it.gsnap", net()), write("unit/test_unit.py", "")
    write("slow/test_slow.py", "")
    for folder in ("unit", "slow"):
        Path(folder, "__graphs__").symlink_to("../store/v1")
    merge()
    return "unit/__graphs__/test_unit/test_it.gsnap"


@needs_posix
@pytest.mark.parametrize("paths", [(), ("unit",), ("unit/__graphs__",), ("store",)])
def test_a_linked_snapshot_is_compared_once_under_its_tests_name(linked, paths):
    assert statuses(*paths) == (0, {})
    write(linked, net(width=32))
    assert statuses(*paths) == (1, {linked: "changed"})


@needs_posix
def test_a_link_that_leads_elsewhere_now_or_is_gone(linked):
    Path("unit/__graphs__").unlink()
    assert statuses() == (1, {linked: "removed"})
    write("store/v2/test_unit/test_it.gsnap", net(width=32))
    Path("unit/__graphs__").symlink_to("../store/v2")
    assert statuses() == (1, {linked: "changed"})


@needs_posix
def test_a_link_out_of_the_repository_has_no_base(snapshot):
    write("../outside/test_unit/test_it.gsnap", net()), write("unit/test_unit.py", "")
    Path("unit/__graphs__").symlink_to("../../outside")
    assert statuses() == (0, {"unit/__graphs__/test_unit/test_it.gsnap": "added"})
    merge()
    assert "is a link to a place that git does not hold" in refusal()
    assert statuses("tests") == (0, {})


@pytest.fixture
def submodule(snapshot, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        write(tmp_path / INNER, net())
        patch.chdir(tmp_path / "lib")
        git("init", "-b", "main"), commit()
    git(*LOCAL, "submodule", "add", tmp_path / "lib", "lib")
    merge()


def bump():
    write(INNER, net(width=32))
    git("commit", "-am", "Wider", cwd="lib"), commit()


def test_a_submodule_is_compared_committed_or_not_and_checked_out_or_not(submodule):
    assert statuses() == (0, {})
    write(INNER, net(width=32))
    assert statuses() == statuses("lib") == (1, {INNER: "changed"})
    bump()
    assert statuses() == (1, {INNER: "changed"})
    git("submodule", "deinit", "lib")
    assert statuses() == (1, {INNER: "changed"})


def test_a_submodule_that_moves_or_goes(submodule):
    git("mv", "lib", "vendor")
    assert statuses() == (0, {INNER.replace("lib", "vendor", 1): "renamed"})
    git("rm", "-f", "vendor")
    assert statuses() == (1, {INNER: "removed"})


def test_a_submodule_that_was_never_fetched_is_an_error_only_if_it_changed(submodule):
    bump()
    git("submodule", "deinit", "lib")
    shutil.move(".git/modules", "../modules")
    assert "git submodule update --init" in refusal()
    assert statuses("tests") == (0, {})
    merge()
    assert statuses() == (0, {})


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_a_sparse_checkout_neither_removes_nor_hides(snapshot, index):
    write("other/README", ""), merge()
    git("sparse-checkout", "set", index, "other")
    assert not snapshot.exists() and statuses() == (0, {})
    git("sparse-checkout", "disable")
    write(snapshot, net(width=32)), commit()
    git("sparse-checkout", "set", index, "other")
    assert statuses() == (1, {snapshot.as_posix(): "changed"})
    assert not snapshot.exists() and git("status", "--porcelain") == ""


@needs_posix
@pytest.mark.parametrize("afterwards", ["*.gsnap filter=pack\n", "*.bin filter=pack\n", None])
def test_the_base_goes_through_the_filters_that_it_had(snapshot, afterwards):
    git("config", "filter.pack.clean", "gzip -n"), git("config", "filter.pack.smudge", "gunzip")
    write(".gitattributes", "*.gsnap filter=pack\n")
    git("add", "--renormalize", "."), merge()
    write(".gitattributes", afterwards) if afterwards else os.remove(".gitattributes")
    assert statuses() == (0, {})
    write(snapshot, net(width=32))
    assert statuses() == (1, {snapshot.as_posix(): "changed"})


@needs_posix
def test_a_filter_may_be_a_script_of_the_project_and_may_be_new(snapshot):
    write("unpack.sh", "gunzip\n")
    git("config", "filter.pack.clean", "gzip -n"), git("config", "filter.pack.required", "true")
    git("config", "filter.pack.smudge", "sh unpack.sh")
    write(".gitattributes", "*.gsnap filter=pack\n")
    assert statuses() == (0, {})
    git("add", "--renormalize", "."), merge()
    assert statuses() == (0, {})
    os.remove("unpack.sh")
    assert "Install the filters" in refusal()


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not on PATH")
def test_git_lfs(snapshot):
    git("lfs", "install", "--local"), git("lfs", "track", "*.gsnap")
    git("add", "--renormalize", "."), merge()
    assert git("show", f"main:{snapshot.as_posix()}").startswith("version https://git-lfs")
    write(snapshot, net(width=32))
    assert statuses() == (1, {snapshot.as_posix(): "changed"})
    git("lfs", "untrack", "*.gsnap")
    assert statuses() == (1, {snapshot.as_posix(): "changed"})


@pytest.mark.parametrize(
    "exported",
    [
        {"GIT_DIR": "{top}/.git", "GIT_INDEX_FILE": ".git/index"},
        {"GIT_DIR": ".git", "GIT_WORK_TREE": "."},
        {"GIT_DIR": "{top}/.git", "GIT_WORK_TREE": "."},
        {"GIT_LITERAL_PATHSPECS": "1"},
    ],
)
def test_a_hook_may_change_folder(submodule, monkeypatch, exported):
    write(FOLDER / "test_new.gsnap", conv()), write(INNER, net(width=32))
    for name, value in exported.items():
        monkeypatch.setenv(name, value.format(top=Path.cwd()))
    monkeypatch.chdir("tests")
    code, found = statuses()
    assert (code, sorted(found.values())) == (1, ["added", "changed"])


def test_a_repository_that_only_the_variables_name(snapshot, tmp_path, monkeypatch):
    Path(".git").rename(tmp_path / "kept")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "kept"))
    assert statuses() == (0, {})
    monkeypatch.setenv("GIT_WORK_TREE", str(Path.cwd()))
    monkeypatch.chdir("tests")
    assert statuses() == (0, {})


@pytest.mark.parametrize("place", ["archive", "tests/__graphs__", "tests/__graphs__/archive"])
def test_a_move_to_where_no_test_looks_is_a_removal(snapshot, place):
    write("tests/test_model.py", ""), merge()
    write(Path(place, snapshot.name), net()), snapshot.unlink()
    assert statuses() == (1, {snapshot.as_posix(): "removed", f"{place}/{snapshot.name}": "added"})


def test_a_copy_does_not_stand_in_for_the_renamed_test(snapshot):
    write("archive/v1.gsnap", net()), snapshot.unlink()
    heir = write(FOLDER / "test_v2.gsnap", net(classes=3))
    assert statuses() == (1, {"archive/v1.gsnap": "added", heir.as_posix(): "renamed"})


@needs_posix
def test_two_folders_are_compared_through_their_links_and_loops():
    for side, width in ("old", 16), ("new", 32):
        write(f"store/{side}/test_m/test_it.gsnap", net(width=width))
        Path(side, "sub").mkdir(parents=True)
        Path(side, "__graphs__").symlink_to(f"../store/{side}")
        Path(side, "sub/loop").symlink_to(".."), Path(side, "up").symlink_to("..")
    result = graphsnap("diff", "old", "new")
    assert result.exit_code == 1
    assert result.output.endswith("\n1 changed; the gate fails on 1 snapshot\n")


@needs_posix
def test_a_copy_that_becomes_a_link_is_no_removal():
    for name in ("old/a", "old/b", "new/a"):
        write(f"{name}/test_it.gsnap", net())
    Path("new/b").symlink_to("a")
    assert graphsnap("diff", "old", "new").output == "2 unchanged; the gate passes\n"
