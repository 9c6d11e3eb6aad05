"""Which `[tool.graphsnap]` the command applies."""

import tomllib
from pathlib import Path

import pytest

from tests.cli.helpers import FOLDER, commit, git, graphsnap, net, write

LAX = '[tool.graphsnap]\nallow = ["compute"]\n'


def verdict(*words):
    return graphsnap("diff", *words or ("--base", "HEAD")).exit_code


@pytest.mark.parametrize("table", ["[tool.graphsnap]\n", "[tool.graphsnap]\nallow = []\n"])
def test_the_nearest_table_applies_even_if_it_holds_the_defaults(snapshot, table):
    write("pyproject.toml", LAX), write(snapshot, net(approximate="tanh"))
    old = write("../old.gsnap", net())
    write("tests/pyproject.toml", "[project]\n")
    assert verdict() == verdict(old, snapshot) == 0
    write("tests/pyproject.toml", table)
    assert verdict() == verdict(old, snapshot) == 1


def test_the_current_folders_table_is_for_copies_only(snapshot, monkeypatch):
    write("lax/pyproject.toml", LAX), write(snapshot, net(approximate="tanh"))
    write("../old.gsnap", net()), write("../new.gsnap", net(approximate="tanh"))
    monkeypatch.chdir("lax")
    assert verdict() == 1
    assert verdict("../../old.gsnap", "../../new.gsnap") == 0


def test_a_table_that_a_sparse_checkout_leaves_out_still_applies(snapshot):
    write("pyproject.toml", LAX), write("tests/pyproject.toml", "[tool.graphsnap]\n")
    write(snapshot, net(approximate="tanh")), commit()
    git("sparse-checkout", "set", "other")
    assert verdict("--base", "main") == 1


def test_a_file_is_read_once(snapshot, monkeypatch):
    read, loads = [], tomllib.loads
    monkeypatch.setattr(tomllib, "loads", lambda text: read.append(text) or loads(text))
    write("pyproject.toml", LAX), write(FOLDER / "b.gsnap", net()), write("c/c.gsnap", net())
    assert (verdict(), read) == (0, [LAX])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be"])
def test_a_file_as_windows_saves_it(snapshot, encoding):
    mark = "\ufeff" * (encoding != "utf-8-sig")
    text = f"{mark}# größe\n{LAX}".replace("\n", "\r\n")
    Path("pyproject.toml").write_bytes(text.encode(encoding))
    write(snapshot, net(approximate="tanh"))
    assert verdict() == 0
