"""Records for the tests of the formats."""

from dataclasses import replace

from pytest_graphsnap.diff.policy import Policy
from pytest_graphsnap.gate import decide
from pytest_graphsnap.report.outcome import Outcome
from pytest_graphsnap.report.record import record_of
from tests.cli.helpers import ODD, odd
from tests.support import parse


def changed(old, new, pages=False, evaluate=True, **fields):
    sides = ((parse(side) if isinstance(side, str) else side)._snapshot for side in (old, new))
    found = decide(*sides, Policy(evaluate=evaluate))
    outcome = Outcome("test_net.gsnap", "changed", found.failed, found)
    return record_of(replace(outcome, **fields), pages=pages)


def odd_records(pages=False):
    """The odd text is a module's name, a test's id, a path and an error."""
    record = changed(odd("none"), odd("tanh"), pages, path=ODD, test=ODD, renamed_from=ODD)
    return [record, record_of(Outcome(ODD, "error", True, message=ODD))]
