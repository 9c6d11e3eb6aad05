import sys
from pathlib import Path

import pytest

from pytest_graphsnap.store.pending import pending_path, write_pending
from tests.cli.helpers import FOLDER, commit, conv, git, graphsnap, net, write

#: What is stored and what is pending. The first two are the same change.
CASES = {
    "a": ({}, {"approximate": "tanh"}),
    "b": ({"depth": 5}, {"depth": 5, "approximate": "tanh"}),
    "c": ({}, {"classes": 3}),
}


@pytest.fixture
def pending(snapshot):
    for name, (old, _) in CASES.items():
        write(FOLDER / f"{name}.gsnap", net(**old))
    commit()
    for name, (old, new) in CASES.items():
        write_pending(FOLDER / f"{name}.gsnap", net(**new), net(**old).encode())


def verdicts():
    found = []
    for name, (old, new) in CASES.items():
        path = FOLDER / f"{name}.gsnap"
        word = {net(**old): "rejected", net(**new): "accepted"}[path.read_text()]
        found.append("pending" if pending_path(path).exists() else word)
    return " ".join(found)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("a\nr\n", "accepted accepted rejected"),
        ("s\na\n", "pending pending accepted"),
        ("A\n", "accepted accepted accepted"),
        ("r\naccept-all\n", "rejected rejected accepted"),
        ("what\na\nq\n", "accepted accepted pending"),
    ],
)
def test_review_asks_once_for_each_change(pending, typed, expected):
    result = graphsnap("review", typed=typed)
    assert (result.exit_code, verdicts()) == (0, expected)
    assert "=== 1 of 2: the same in 2 snapshots" in result.output
    assert 'approximate="tanh"' in result.output


def test_review_with_nobody_to_answer_decides_nothing(pending):
    result = graphsnap("review", typed="")
    assert (result.exit_code, verdicts()) == (2, "pending pending pending")
    assert "graphsnap accept" in result.stderr


def test_review_shows_what_the_policy_ignores(pending):
    write("pyproject.toml", '[tool.graphsnap]\nignore = ["layers"]\n')
    assert 'approximate="tanh"' in graphsnap("review", typed="q\n").output


def test_accept_leaves_only_the_snapshots_changed(pending):
    assert graphsnap("accept").output.endswith("3 accepted\n")
    changed = git("status", "--porcelain", "--ignored").splitlines()
    assert changed == [f" M {FOLDER.as_posix()}/{name}.gsnap" for name in CASES]


def test_reject_leaves_no_trace(pending):
    assert graphsnap("reject").exit_code == 0
    assert git("status", "--porcelain", "--ignored") == ""
    assert graphsnap("review").output == "no snapshots are pending\n"


def test_a_file_goes_by_either_name(pending):
    graphsnap("accept", FOLDER / "a.gsnap"), graphsnap("reject", FOLDER / "b.gsnap.new")
    assert verdicts() == "accepted rejected pending"


def test_a_wrong_path_stops_everything(pending):
    result = graphsnap("accept", FOLDER / "a.gsnap", "nope")
    assert (result.exit_code, verdicts()) == (2, "pending pending pending")
    assert "nothing is pending at nope" in result.stderr


@pytest.mark.parametrize("command", ["accept", "review"])
def test_a_baseline_that_moved_on_is_refused_and_the_rest_goes_through(pending, command):
    moved = write(FOLDER / "a.gsnap", net(width=32))
    result = graphsnap(command, typed="A\n")
    assert (result.exit_code, moved.read_text()) == (2, net(width=32))
    assert "a.gsnap.new is stale" in result.stderr
    assert result.stdout.endswith("2 accepted, 1 refused\n")
    assert graphsnap("reject").stdout.endswith("1 rejected\n")


def test_a_new_snapshot_is_shown_as_its_tree(snapshot):
    path = FOLDER / "test_conv.gsnap"
    write_pending(path, conv(), None)
    output = graphsnap("review", typed="a\n").output
    assert "a new snapshot\n\n(model)  6 parameters, conv1d" in output
    assert path.read_text() == conv()


@pytest.mark.parametrize("command", ["accept", "reject", "review"])
@pytest.mark.parametrize("made_by", [("worktree", "add"), ("clone", ".")])
def test_another_work_tree_is_left_alone_unless_it_is_named(snapshot, command, made_by):
    git(*made_by, "other")
    theirs = "other" / snapshot
    write_pending(theirs, net(width=32), net().encode())
    result = graphsnap(command, typed="A\n")
    assert "left 1 pending snapshot alone in other, which is another work tree" in result.output
    assert theirs.read_text() == net() and pending_path(theirs).exists()
    assert "left" not in graphsnap("accept", ".", "other").output
    assert theirs.read_text() == net(width=32)


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("paths", [(), ("unit",), ("unit", "slow")])
def test_a_linked_snapshot_is_accepted_once_and_other_links_are_not_followed(snapshot, paths):
    ours, theirs = Path("graphs/test_m/a.gsnap"), Path("../theirs/__graphs__/test_m/a.gsnap")
    for path in (ours, theirs):
        write_pending(path, net(), None)
    for folder in map(Path, ("unit", "slow")):
        folder.mkdir()
        (folder / "__graphs__").symlink_to("../graphs")
        (folder / "neighbour").symlink_to("../../theirs")
    result = graphsnap("accept", *paths)
    assert (result.exit_code, result.output.splitlines()[1:]) == (0, ["1 accepted"])
    assert ours.read_text() == net() and not theirs.exists()
