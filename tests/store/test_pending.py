import os
from pathlib import Path

import pytest

from pytest_graphsnap import SnapshotError
from pytest_graphsnap.store import pending
from tests.cli.helpers import commit, git, net, start_repository, write


@pytest.fixture
def path(tmp_path, monkeypatch):
    return start_repository(tmp_path, monkeypatch)


def leave(path):
    pending.write_pending(path, net(width=32), path.read_bytes() if path.exists() else None)


def test_git_sees_nothing_and_the_last_one_takes_the_ignore_file_along(path):
    other = path.with_name("other.gsnap")
    leave(path), leave(other)
    assert git("status", "--porcelain") == ""
    pending.discard_pending(path)
    assert git("status", "--porcelain") == ""
    pending.discard_pending(other)
    pending.discard_pending(other)
    assert os.listdir(path.parent) == [path.name]


def test_a_users_own_ignore_file_is_left_alone(path):
    theirs = write(path.with_name(".gitignore"), "*.log\n")
    commit()
    leave(path), leave(path)
    assert git("status", "--porcelain") == ""
    assert Path(".git/info/exclude").read_text().count("*.gsnap.new") == 1
    pending.discard_pending(path)
    assert theirs.read_text() == "*.log\n"


@pytest.mark.parametrize("how", ["changed", "removed", "created"])
def test_a_baseline_that_moved_on_is_refused(path, how):
    if how == "created":
        path.unlink()
    leave(path)
    looked_at = pending.read_pending(path)
    path.unlink() if how == "removed" else write(path, net(depth=1))
    with pytest.raises(SnapshotError, match="is stale"):
        pending.accept(looked_at)
    assert pending.pending_path(path).exists()


def test_converted_line_ends_are_the_same_baseline(path):
    leave(path)
    write(path, net().replace("\n", "\r\n"))
    pending.accept(pending.read_pending(path))
    assert path.read_bytes() == net(width=32).encode()


def test_only_what_was_looked_at_is_accepted(path):
    leave(path)
    looked_at = pending.read_pending(path)
    pending.write_pending(path, net(depth=1), path.read_bytes())
    with pytest.raises(SnapshotError, match="written again"):
        pending.accept(looked_at)


@pytest.mark.parametrize(
    ("part", "said"), [(slice(0, 300), "cut off"), (slice(20, None), "does not say which")]
)
def test_a_damaged_pending_file_is_refused(path, part, said):
    leave(path)
    write(pending.pending_path(path), pending.pending_path(path).read_text()[part])
    with pytest.raises(SnapshotError, match=said):
        pending.accept(pending.read_pending(path))
    assert path.read_text() == net()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, False), ({"CI": "true"}, True), ({"CI": "0"}, False), ({"JENKINS_URL": "x"}, True)],
)
def test_under_ci(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert pending.under_ci() is expected
