"""The commands leave the user's files, environment and processes alone."""

import os
import signal
import subprocess
import time
import venv
from pathlib import Path, PureWindowsPath

import pytest

from pytest_graphsnap.errors import GraphsnapError
from pytest_graphsnap.record import file_system, journal, mirror
from pytest_graphsnap.record.checkout import checked_out
from pytest_graphsnap.record.command import Command, CommandError
from pytest_graphsnap.record.confinement import Confinement
from pytest_graphsnap.record.redirect import Places
from pytest_graphsnap.store.git import GitError, repository_of
from tests.cli.helpers import commit, git, graphsnap, write
from tests.record.projects import PYTHON, committed

pytestmark = pytest.mark.slow


def run(*words, at="HEAD", shared=()):
    """Run a command that calls no model in a copy, and return the error that this ends with."""
    with checked_out(repository_of(Path.cwd()), at, shared) as checkout:
        with pytest.raises(CommandError) as caught:
            checkout.run(Command(words))
        return caught.value


@pytest.mark.parametrize("at", ["HEAD", None])
def test_links_are_read_and_never_written_through(at):
    files = [write(name, "mine") for name in ("../store/best", "runs/last", "../other")]
    Path("tracked").symlink_to("../store")
    committed({".gitignore": "runs/\nignored"})
    Path("runs/best").symlink_to(files[1].resolve())
    Path("../store/further").symlink_to(files[2].resolve())
    Path("ignored").symlink_to(Path("../store").resolve())
    names = "tracked/best runs/best ignored/further"
    line = (
        f"cat {names}; echo new | tee {names} ignored/more >/dev/null; cat ignored/best runs/last"
    )
    assert run("sh", "-c", line, at=at).output == "minemineminenew\nnew"
    assert [file.read_text() for file in files] == ["mine"] * 3
    assert not Path("../store/more").exists()


def test_what_is_too_large_is_named_unless_it_is_shared(monkeypatch):
    monkeypatch.setattr(mirror, "MOST_BYTES", 10)
    committed({".gitignore": "data/\nsmall"})
    write("data/rows", "more than ten bytes"), write("small", "1")
    error = run("sh", "-c", "cat small data/*; echo 2 > data/rows")
    assert error.output.startswith("1cat") and "in all: data. " in str(error)
    error = run("sh", "-c", "cat data/*; echo 3 > data/new", shared=[Path("data")])
    assert error.output == "more than ten bytes" and Path("data/new").exists()


def test_what_is_shared_keeps_its_access_time():
    committed({})
    file = write("data/rows", "1")
    run("true", at=None, shared=[Path("data").resolve()])
    assert file.stat().st_atime and file.parent.stat().st_atime


@pytest.mark.parametrize("form", ["{}", "--out={}", "-o{}", "a=[{}]", "file://{}", "~/project/a/b"])
def test_an_absolute_argument_leads_into_the_copy(form, scratch, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch.parent))
    committed({"show": 'case "$1" in *"$PWD/a/b"*) echo inside; esac'})
    assert run("sh", "show", form.format(Path("a/b").absolute())).output == "inside"


@pytest.mark.parametrize(
    "call", ["open({!r}, 'w')", "os.remove({!r})", "os.rename('run.py', {!r})"]
)
def test_a_write_to_the_work_tree_is_refused(call):
    kept = write("kept", "mine").absolute()
    committed({"run.py": "import os\n" + call.format(str(kept))})
    assert "was kept from writing" in str(run(PYTHON, "run.py")) and kept.read_text() == "mine"


@pytest.fixture(params=["mounts", "landlock", "nothing"])
def guard(request, monkeypatch):
    """Stand for a machine that refuses the mechanisms before this one."""

    def refuse(self):
        raise PermissionError

    names = ["_mount_read_only", "_forbid_destroying"]
    refused = ["mounts", "landlock", "nothing"].index(request.param)
    for name in names[:refused]:
        monkeypatch.setattr(Confinement, name, refuse)
    for name in names[refused : refused + 1]:
        try:
            subprocess.run(["true"], preexec_fn=getattr(Confinement([Path.cwd()], []), name))
        except (subprocess.SubprocessError, ValueError):
            pytest.skip(f"this machine does not offer {request.param}")
    return request.param


@pytest.mark.parametrize("folder", ["runs", "../store"])
@pytest.mark.parametrize("line", ["rm -rf {}", "echo new > {}", "mv own {}", "echo more >> {}"])
def test_a_write_by_any_code_is_stopped_or_else_named(guard, line, folder):
    kept = write(f"{folder}/best", "mine").resolve()
    Path("linked").symlink_to("../store")
    committed({"save": f"echo 1 > own; {line.format(kept)}", ".gitignore": "runs/"})
    if guard == "nothing" or (guard == "landlock" and ">>" in line):
        with pytest.raises(GraphsnapError, match=r"outside its copy changed.*/best"):
            run("sh", "save")
    else:
        assert "--share PATH" in str(run("sh", "save")) and kept.read_text() == "mine"


def test_a_confined_command_writes_to_its_copy_to_what_is_shared_and_elsewhere(guard):
    old, new = write("../other/old", "1").resolve(), Path("../new").resolve()
    line = f"echo 2 | tee runs/best own {old} {new} $(mktemp) && rm own && mv runs/best runs/last"
    write("runs/best", "1")
    committed({"save": line, ".gitignore": "runs/"})
    assert "ran no model" in str(run("sh", "save", shared=[Path("runs")]))
    assert {file.read_text() for file in (old, new, Path("runs/last"))} == {"2\n"}


def test_an_argument_that_a_link_leads_to_is_led_into_the_copy():
    kept = write("../store/best", "mine").resolve()
    Path("runs").symlink_to(kept.parent)
    committed({"save": 'echo new > "$1"; cat runs/best'})
    assert run("sh", "save", str(kept)).output == "new" and kept.read_text() == "mine"


def test_an_environment_is_imported_from_and_not_installed_into():
    script = "import mine, sysconfig\nopen(sysconfig.get_path('purelib') + '/new', 'w')\nprint(7)"
    committed({"run.py": script, ".gitignore": ".venv"})
    venv.create(".venv", symlinks=True)
    packages = next(Path().glob(".venv/lib/*/site-packages"))
    write(packages / "mine.py", "")
    assert run(".venv/bin/python", "run.py").output == "7" and not (packages / "new").exists()


def test_arguments_are_not_shown():
    committed({"run.py": "import sys; sys.exit(str(sys.argv))"})
    text = str(run(PYTHON, "run.py", "--token=hunter2", "--key", "s3cret", "https://me:pa55@x"))
    assert "run.py ...` exited" in text and "--token=***" in text
    assert not any(secret in text for secret in ("hunter2", "s3cret", "pa55"))


@pytest.mark.parametrize("word", ["-phunter2", "-vphunter2", "-p=hunter2", "mysql -phunter2 db"])
def test_a_value_that_is_joined_to_its_option_is_not_shown(word):
    committed({"run.py": "import sys; sys.exit(f'{sys.argv} wrong key: hunter2')"})
    text = str(run(PYTHON, "run.py", word))
    assert "wrong key: ***" in text and "hunter2" not in text


def test_an_interrupted_recording_says_so():
    script = "import os, time; os.kill(os.getppid(), 15); time.sleep(60)"
    found = graphsnap("record", "-o", "out", PYTHON, "-c", script)
    assert found.exit_code == 2 and "was interrupted, so nothing was stored" in found.output


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_and_the_program_may_take_its_time(send):
    script = """import signal, time
heard = []
signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
open("ready", "w")
while not heard: time.sleep(0.01)
time.sleep(0.8)
open("heard", "w").write(str(len(heard)))"""
    main = "from pytest_graphsnap.cli.main import main; main()"
    words = (PYTHON, "-c", main, "record", "-o", "out", PYTHON, write("run.py", script))
    process = subprocess.Popen(words, start_new_session=True)
    while process.poll() is None and not Path("ready").exists():
        time.sleep(0.05)
    send(process.pid, signal.SIGTERM)
    assert process.wait() == 2 and Path("heard").read_text() == "1"


def test_a_lost_entry_raises_nothing_and_is_noticed(scratch):
    journal.begin(scratch)
    (scratch / f"{os.getpid()}.jsonl").mkdir()
    journal.add(scratch, journal.Entry(journal.What.ENDED))
    assert not journal.is_whole(scratch)


@pytest.mark.parametrize("kind", ["tree:0", "blob:none"])
def test_a_partial_clone_is_fetched_at_once_and_can_be_described(kind, monkeypatch):
    committed({f"{name}/file": name for name in "abcdefgh"})
    git("tag", "v1"), git("config", "uploadpack.allowFilter", "true")
    for name in "abcdefgh":
        write(f"{name}/file", "later")
    commit()
    git("clone", f"--filter={kind}", Path.cwd().as_uri(), "../clone")
    monkeypatch.chdir("../clone")
    before = set(Path(".git/objects/pack").glob("*.pack"))
    assert run("sh", "-c", "cat h/file; git describe --tags --dirty", at="v1").output == "hv1"
    assert len(set(Path(".git/objects/pack").glob("*.pack")) - before) <= 2


def test_a_range_past_a_shallow_clone_says_so():
    committed({"a": "1"})
    write("a", "2"), commit()
    git("clone", "--depth=1", Path.cwd().as_uri(), "../clone")
    with pytest.raises(GitError, match="too shallow"):
        repository_of(Path("../clone")).history("main~1..main")


@pytest.mark.parametrize("option", ["--depth=1", "--single-branch"])
def test_the_advice_for_a_clone_of_one_branch_brings_the_base(option):
    committed({"a": "1"})
    git("switch", "-c", "work"), write("a", "2"), commit()
    git("clone", option, Path.cwd().as_uri(), "../clone")
    repository = repository_of(Path("../clone"))
    with pytest.raises(GitError) as caught:
        repository.merge_base("origin/main")
    subprocess.run(str(caught.value).split("`")[1], shell=True, cwd="../clone", check=True)
    assert repository.merge_base("origin/main") == repository.commit("HEAD~1")


def test_a_windows_path_gets_gits_name():
    top, root = PureWindowsPath(r"C:\Work\net"), PureWindowsPath(r"C:\Temp")
    places = Places(top, root / "net", root, [top / "data"], [])
    assert places.name_of(PureWindowsPath(r"c:\work\NET\conf\a.yaml")) == "conf/a.yaml"
    assert places.name_of(top / "data" / "rows") is None


def test_a_file_is_linked_without_the_privilege_for_symbolic_links(monkeypatch):
    def refuse(*args):
        error = OSError()
        error.winerror = 1314
        raise error

    monkeypatch.setattr(Path, "symlink_to", refuse)
    write("a", "1")
    file_system.link(Path("b"), Path("a"))
    assert Path("b").samefile("a")
