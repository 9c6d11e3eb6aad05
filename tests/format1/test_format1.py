"""Every release must read these files whole, and pass the models that they were written from."""

from pathlib import Path

import pytest
import torch

from pytest_graphsnap import diff, load
from tests.format1.cases import BUILDERS
from tests.support import parse

HERE = Path(__file__).parent


def test_each_file_has_its_model():
    assert {file.stem for file in HERE.glob("*.gsnap")} == set(BUILDERS)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_stored_file_still_passes(name):
    stored = load(HERE / f"{name}.gsnap")
    assert parse(stored.code) == stored and stored.code.startswith("# graphsnap 1\n")
    torch.manual_seed(0)
    live = BUILDERS[name]()
    updated = parse(live.code)
    for old, new in ((stored, live), (stored, updated), (updated, stored)):
        found = diff(old, new, strict=True)
        assert not found, str(found)


def test_a_stored_step_still_sees_its_changes():
    stored, build = load(HERE / "training_step.gsnap"), BUILDERS["training_step"]
    assert diff(stored, build(rate=0.2))
    assert diff(stored, parse(build(factor=3).code))
