"""Real pytest processes, with and without xdist: an update never costs a snapshot."""

import os
import shutil
import subprocess
import sys

import pytest

TESTS = """
    import os, signal, pytest

    TROUBLE = os.environ.get("TROUBLE", "")
    if TROUBLE == "module skipped":
        pytest.importorskip("no_such_module")

    def pin(graph_snapshot, **options):
        import torch
        graph_snapshot(lambda x: x * int(os.environ.get("SCALE", 2)), torch.ones(2), **options)

    @pytest.fixture
    def setup():
        if TROUBLE == "outcomes":
            raise RuntimeError

    def test_first(graph_snapshot):
        pin(graph_snapshot)
        if TROUBLE == "interrupt":
            raise KeyboardInterrupt
        if TROUBLE == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        assert TROUBLE not in ("outcomes", "fails")
        pin(graph_snapshot, name="later")

    def test_fixture(setup, graph_snapshot):
        pin(graph_snapshot)

    @pytest.mark.parametrize("how", ["skip", "xfail", "importorskip"])
    def test_not_run(graph_snapshot, how):
        if TROUBLE == "outcomes":
            getattr(pytest, how)("no_such_module")
        pin(graph_snapshot)

    class TestGroup:
        def test_it(self, graph_snapshot):
            pin(graph_snapshot)
"""
OTHER = """
    import os
    if os.environ.get("TROUBLE") == "import error":
        raise ImportError

    def test_other(graph_snapshot):
        import torch
        graph_snapshot(torch.exp, torch.ones(2))

    def test_plain(snapshot):
        assert snapshot == {"a": 1}
"""
both_ways = pytest.mark.parametrize("workers", [(), ("-n", "1")], ids=["alone", "xdist"])


@pytest.fixture
def recorded(project):
    project.write("test_main.py", TESTS)
    project.write("test_other.py", OTHER)
    project.run("--snapshot-update").assert_outcomes(passed=8)
    assert len(project.snapshots()) == 8
    return project


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize(
    ("trouble", "flags"),
    [
        ("outcomes", ()),
        ("module skipped", ()),
        ("import error", ()),
        ("fails", ("-x",)),
        ("interrupt", ()),
        ("killed", ()),
        ("", ("-k", "fixture")),
        ("", ("test_main.py::TestGroup::test_it",)),
        ("", ("--collect-only",)),
        ("last failed", ("--lf",)),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value[:1]),
)
def test_snapshots_survive(recorded, monkeypatch, workers, trouble, flags):
    before = recorded.snapshots()
    if trouble == "last failed":
        recorded.write(".pytest_cache/v/cache/lastfailed", '{"test_main.py::test_fixture": true}')
    monkeypatch.setenv("TROUBLE", trouble)
    result = recorded.spawn("--snapshot-update", *flags, *workers)
    assert (result.ret == 0) == (trouble in ("", "last failed", "module skipped"))
    assert recorded.snapshots() == before


FULL_DISK = """
    import resource, signal, pytest

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call():
        import pytest_graphsnap.plugin.fixture
        signal.signal(signal.SIGXFSZ, signal.{action})
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
        try:
            return (yield)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
"""


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed mid-write"])
def test_a_write_that_does_not_finish_leaves_the_old_file(recorded, monkeypatch, workers, action):
    before = recorded.snapshots()
    recorded.write("conftest.py", FULL_DISK.format(action=action))
    monkeypatch.setenv("SCALE", "3")
    result = recorded.spawn("--snapshot-update", "test_main.py::test_fixture", *workers)
    assert result.ret != 0 and recorded.snapshots() == before
    partial = list(recorded.path.rglob("*.gsnap-partial"))
    if action == "SIG_IGN":
        result.stdout.fnmatch_lines(["cannot write *test_fixture.gsnap: *untouched*"])
        assert not partial
    else:
        (recorded.path / "conftest.py").unlink()
        os.utime(partial[0], (0, 0))
        recorded.run("--snapshot-update")
        assert not partial[0].exists()


@pytest.mark.slow
@both_ways
def test_a_read_only_folder_is_an_error_and_loses_nothing(recorded, monkeypatch, workers):
    before, folder = recorded.snapshots(), recorded.path / "__graphs__" / "test_main"
    # Permissions bind root only once it gives up the capability to override them.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    if unprivileged and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere")
    monkeypatch.setenv("SCALE", "3")
    folder.chmod(0o555)
    command = [
        *unprivileged,
        sys.executable,
        "-m",
        "pytest",
        "--snapshot-update",
        "-k",
        "fixture",
        *workers,
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    folder.chmod(0o755)
    assert "Permission denied. What was there is untouched" in output
    assert recorded.snapshots() == before


@pytest.mark.slow
@both_ways
def test_obsolete_snapshots_are_removed_and_nothing_else(recorded, workers):
    recorded.edit("test_main.py", "def test_fixture", "def test_renamed")
    recorded.edit("test_main.py", 'name="later"', 'name="other"')
    recorded.write("__graphs__/test_deleted/test_it.gsnap", "# graphsnap 1\n")
    foreign = ["test_main/notes.txt", "test_main/mine.gsnap", "test_deleted/README", "top.gsnap"]
    for name in foreign:
        recorded.write(f"__graphs__/{name}", "not ours")
    result = recorded.spawn("--snapshot-update", *workers)
    result.assert_outcomes(passed=8)
    removed = [line.split()[0] for line in result.outlines if line.endswith("is removed")]
    assert removed == [
        "__graphs__/test_main/test_first@later.gsnap",
        "__graphs__/test_main/test_fixture.gsnap",
        "__graphs__/test_deleted/test_it.gsnap",
    ]
    assert not any((recorded.path / name).exists() for name in removed)
    assert all((recorded.path / "__graphs__" / name).exists() for name in foreign)
    assert (recorded.path / "__snapshots__" / "test_other.ambr").exists()


@pytest.mark.slow
@both_ways
def test_a_renamed_test_that_did_not_pass_keeps_the_old_snapshot(recorded, workers):
    before = recorded.snapshots()
    recorded.edit("test_main.py", "def test_fixture", "@pytest.mark.skip\ndef test_renamed")
    (recorded.path / "test_other.py").rename(recorded.path / "test_moved.py")
    recorded.edit("test_moved.py", "import torch", "raise ValueError")
    result = recorded.spawn("--snapshot-update", *workers)
    assert result.stdout.str().count("is unused, but kept") == 2
    assert recorded.snapshots() == before


def test_a_conftest_may_rename_tests(project, monkeypatch):
    project.write("test_main.py", TESTS)
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(items):
            for item in items:
                item.name = item.name.replace("not_run", "renamed")
        """,
    )
    project.run("--snapshot-update")
    before = project.snapshots()
    monkeypatch.setenv("TROUBLE", "outcomes")
    project.edit("test_main.py", "raise RuntimeError", "pass")
    project.edit("test_main.py", 'assert TROUBLE not in ("outcomes", "fails")', "pass")
    assert "unused" not in project.run("--snapshot-update").stdout.str()
    assert project.snapshots() == before and any("renamed" in name for name in before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "exit_code", "mentioned"),
    [
        ((), 1, True),
        (("--snapshot-warn-unused",), 0, True),
        (("--snapshot-disable-unused", "--snapshot-update"), 0, False),
        (("--snapshot-no-cleanup", "--snapshot-update"), 0, True),
        (("--snapshot-update", "test_other.py"), 0, False),
        (("--snapshot-update", "--ignore=test_main.py"), 0, False),
    ],
)
def test_syrupys_flags_for_unused_snapshots(recorded, flags, exit_code, mentioned):
    before = recorded.snapshots()
    recorded.edit("test_main.py", "def test_fixture", "def helper")
    result = recorded.run(*flags)
    assert (result.ret, "test_fixture.gsnap is unused" in result.stdout.str()) == (
        exit_code,
        mentioned,
    )
    assert recorded.snapshots() == before


ODD_IDS = """
    import pytest, torch
    IDS = ["a/b", "a:b", "ab", "AB", "..", "../../up", "größe", "层", "a b",
           "x" * 300, "x" * 301, "a@b", "1.5"]
    ATTEMPTS = []

    @pytest.mark.parametrize("n", range(len(IDS)), ids=IDS)
    def test_it(graph_snapshot, n):
        graph_snapshot(torch.exp, torch.ones(n))

    def con(graph_snapshot):
        for n, name in enumerate(["nul", "../x", "A", "a"]):
            graph_snapshot(torch.exp, torch.ones(n), name=name)
        graph_snapshot(torch.exp, torch.ones(9))
        ATTEMPTS.append(1)
        assert len(ATTEMPTS) > 1
"""


@both_ways
def test_odd_ids_reruns_random_order_and_warnings_as_errors(project, workers):
    project.write("pytest.ini", "[pytest]\npython_functions = test_ con\n")
    project.write("test_ids.py", ODD_IDS)
    flags = ("-W", "error", "--reruns", "1", *workers)
    assert project.spawn("--snapshot-update", *flags).ret == 0
    files = project.snapshots()
    names = {name.removeprefix("__graphs__/test_ids/").lower() for name in files}
    assert len(names) == 18
    assert all(n.isascii() and len(n) < 130 and not set(n) & set('/\\:*?"<>| ') for n in names)
    assert not any(name.split(".")[0] == "con" for name in names)
    shuffled = project.pytester.runpytest_subprocess("--snapshot-update", "-p", "no:anyio", *flags)
    shuffled.stdout.fnmatch_lines(["Using --randomly-seed=*"])
    assert shuffled.ret == 0 and project.snapshots() == files
