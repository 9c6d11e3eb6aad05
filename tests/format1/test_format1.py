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
    assert parse(stored.code) == stored
    torch.manual_seed(0)
    found = diff(stored, BUILDERS[name](), strict=True)
    assert not found, str(found)
