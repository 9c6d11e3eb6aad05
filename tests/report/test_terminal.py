import re
from functools import cache

import pytest
import torch
from torch import nn

from pytest_graphsnap.report.formats.terminal import render
from tests.support import Net, compared, floats


@cache
def many_changes():
    def model(shift):
        return nn.Sequential(*(nn.LeakyReLU(at + shift) for at in range(1, 61)))

    return compared(model(0.25), model(0.5), floats(2))._report


@pytest.mark.slow
def test_a_shortened_report_says_by_how_much_and_keeps_the_command():
    text = render(many_changes(), accept="pytest --snapshot-update")
    left = re.search(r"not shown: (\d+) more changes; see everything with -vv", text)
    assert int(left[1]) + text.count("[compute]") == 60
    assert len(text.splitlines()) < 60 and text.endswith("accept with: pytest --snapshot-update")


@pytest.mark.slow
def test_verbosity_shows_more_and_then_everything():
    found = many_changes()
    brief, more, whole = (render(found, level).count("[compute]") for level in range(3))
    assert brief < more < whole == 60 and "not shown" not in render(found, 2)


def test_a_write_to_any_input_is_spelled_out():
    before, after = Net(lambda self, x, y: x + y), Net(lambda self, x, y: x + y.mul_(2))
    text = str(compared(before, after, (floats(2), torch.ones(2))))
    assert "this mutates the caller's input in place" in text
