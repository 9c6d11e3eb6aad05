"""The model-labelled pairs: real changes fail and are located, harmless ones pass."""

import pytest

from pytest_graphsnap import capture, diff
from pytest_graphsnap.diff.policy import Policy
from pytest_graphsnap.gate import decide
from pytest_graphsnap.report.account import describe
from pytest_graphsnap.report.formats.terminal import render
from tests.corpus.pairs import PAIRS
from tests.support import parse

#: On the meta device, attention has another backward than on the CPU.
OTHER_DEVICE = "built_on_meta_device"


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_pair(pair, backward):
    before, after = (capture(*side(), backward=backward) for side in (pair.before, pair.after))
    found, reverse = diff(parse(before.code), after), diff(parse(after.code), before)
    report = str(found)
    if backward and pair.name == OTHER_DEVICE:
        assert not found and "rewritten" in report
        unevaluated = decide(parse(before.code)._snapshot, after._snapshot, Policy(evaluate=False))
        assert "which torch and which device" in render(describe(unevaluated))
    elif pair.verdict == "same" or (pair.needs == "backward" and not backward):
        assert not found and not reverse, report
    else:
        assert report.startswith("graph changed") and reverse
        assert [word for word in (pair.where, *pair.mentions) if word not in report.lower()] == []
        assert len(report.splitlines()) <= 60
