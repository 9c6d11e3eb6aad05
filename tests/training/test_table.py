import pytest

from pytest_graphsnap import capture
from pytest_graphsnap.errors import SnapshotError
from tests.support import parse
from tests.training.loops import BATCH, Job


@pytest.fixture(scope="module")
def code():
    return capture(Job(), BATCH).code


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("print(1)", "a row of STEP is a plain dict"),
        ('{"event": "dance"}', "dance"),
        ('{"event": "backward", "with": {"a": {1}}}', "a setting is a number"),
        ('{"rule": [[1.0]], "in": "float64"}', "is no event, optimizer, rule or schedule"),
        ('{"schedule": [1.0]}', "is no event, optimizer, rule or schedule"),
        ('{"optimizer": "SGD", "of": "a.{0..999999999}"}', "past the limit"),
    ],
)
def test_a_damaged_row_is_refused_with_its_line(code, row, cause):
    line = code[: code.index("STEP = [")].count("\n") + 2
    with pytest.raises(SnapshotError, match=f":{line}: .*{cause}"):
        parse(code.replace("STEP = [\n", f"STEP = [\n    {row},\n"))
