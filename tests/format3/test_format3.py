"""Every release must read these files whole, and pass the models that they were written from."""

import pytest

from pytest_graphsnap import diff, load
from tests.format3.cases import BUILDERS, HERE, recorded
from tests.support import parse

#: Each piece of syntax that format 2 lacks.
SYNTAX = [
    '"batch-norm ', " load-hook", " filled [", " drawn", " sketch [", "| data",
    '(data[\\"file\\"])',
    "only its fingerprint", "cuda-scale", 'region("cuda autocast', "operator_kernel()", "| setting",
    '"order of return"', '"under no_grad"', '"in float16"', '"with an empty row', "other side of a",
    "height_by_2",
]  # fmt: skip


def test_each_file_has_its_model():
    assert {file.stem for file in HERE.glob("*.gsnap")} == set(BUILDERS)


def test_the_files_hold_all_the_syntax():
    text = "".join(file.read_text() for file in HERE.glob("*.gsnap"))
    assert [piece for piece in SYNTAX if piece not in text] == []


@pytest.mark.parametrize("name", BUILDERS)
def test_a_stored_file_still_passes(name):
    stored, live = load(HERE / f"{name}.gsnap"), recorded(name)
    assert parse(stored.code) == stored and stored.code.startswith("# graphsnap 3\n")
    for old, new in ((stored, live), (parse(live.code), stored)):
        found = diff(old, new, strict=True)
        assert not found, str(found)
