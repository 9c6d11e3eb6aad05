from pathlib import Path

from pytest_graphsnap.store import renames
from pytest_graphsnap.store.renames import Version


def files(contents):
    texts = {
        name: "".join(f'{line}: "f32"\n' for line in lines) for name, lines in contents.items()
    }
    return {Path(name): Version(Path(name), name, text.encode()) for name, text in texts.items()}


def matched(old, new):
    found = renames.renames(files(old), files(new))
    return {before.as_posix(): after.as_posix() for before, after in found.items()}


def test_the_most_alike_file_is_the_heir_if_half_is_the_same():
    assert matched({"a": "pqrs", "b": "pqrt"}, {"c": "pqrtu"}) == {"b": "c"}
    assert matched({"a": "pqrs"}, {"b": "pqxy", "c": "pqry"}) == {"a": "c"}
    assert matched({"a": "pqrs"}, {"b": "pxyz"}) == {}


def test_models_that_trade_places_in_a_moved_folder_are_compared_by_name():
    old, new = {"a/t/m": "pqrs", "a/t/n": "pqrt"}, {"b/t/m": "pqrt", "b/t/n": "pqrs"}
    assert matched(old, new) == {"a/t/m": "b/t/m", "a/t/n": "b/t/n"}


def test_many_files_are_matched_without_comparing_every_pair(monkeypatch):
    compared, share = [], renames._share
    monkeypatch.setattr(renames, "_share", lambda a, b: compared.append(1) or share(a, b))
    old = {f"old{n}": [*"pqrs", n, "before"] for n in range(500)}
    new = {f"new{499 - n}": [*"pqrs", n, "after"] for n in range(500)}
    assert matched(old, new) == {f"old{n}": f"new{499 - n}" for n in range(500)}
    assert len(compared) <= 20 * 500


def test_each_of_many_equally_alike_files_finds_an_heir():
    old = {f"old{n}": [*"pqrs", f"old{n}"] for n in range(400)}
    new = {f"new{n}": [*"pqrs", f"new{n}"] for n in range(400)}
    assert len(set(matched(old, new).values())) == 400
