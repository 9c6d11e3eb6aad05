"""Reports for the tests of the formats."""

import json
from dataclasses import replace

from pytest_graphsnap.diff.policy import Policy
from pytest_graphsnap.gate import decide
from pytest_graphsnap.report.account import describe
from pytest_graphsnap.report.pictures.page import with_page
from pytest_graphsnap.report.schema import Report
from tests.cli.helpers import ODD, odd
from tests.support import parse


def changed(old, new, pages=False, evaluate=True, **fields):
    """Return the report on two graphs or texts, as it arrives from another process."""
    sides = ((parse(side) if isinstance(side, str) else side)._snapshot for side in (old, new))
    verdict = decide(*sides, Policy(evaluate=evaluate))
    report = replace(describe(verdict, "test_net.gsnap"), **fields)
    sent = with_page(report, verdict) if pages else report
    arrived = Report.from_data(json.loads(json.dumps(sent.as_data())))
    assert replace(arrived, page=None) == report
    return arrived


def odd_records(pages=False):
    """The odd text is a module's name, a test's id, a path and an error."""
    record = changed(odd("none"), odd("tanh"), pages, path=ODD, test=ODD, renamed_from=ODD)
    return [record, Report(ODD, "error", True, ODD)]
