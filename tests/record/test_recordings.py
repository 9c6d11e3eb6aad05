"""From what processes report to a verdict, with no process."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.cli.recordings import Side, judge_recordings
from pytest_graphsnap.diff.policy import Policy
from pytest_graphsnap.record import recorded
from pytest_graphsnap.record.journal import Entry, What
from tests.cli.helpers import graphsnap, net, write


def call(code, seeded=True):
    return Entry(What.SNAPSHOT, "Net.train", code, ("run",), seeded=seeded)


def diffed(old, new):
    for folder, entries in ("old", old), ("new", new):
        recorded.save(recorded.collected(entries), Path(folder))
    return graphsnap("diff", "old", "new")


class Gated(nn.Module):
    def __init__(self, table, scale):
        super().__init__()
        self.table, self.scale = torch.tensor(table), scale

    def forward(self, x):
        return (x.sin() if x.sum() > 0 else x.cos()) * self.table * self.scale


def gated(value=1.0, table=0.5, scale=2.0, rows=2):
    return capture(Gated(table, scale), torch.full((rows,), value)).code


def test_equal_calls_share_a_file_and_a_change_to_the_second_fails():
    found = diffed([call(net())] * 2, [call(net()), call(net(approximate="tanh"))])
    assert len(list(Path("old").rglob("*.gsnap"))) == 1
    assert found.exit_code == 1 and "net.train+2.gsnap (changed)" in found.output
    assert diffed([call(net())] * 3, [call(net())] * 2).exit_code == 0


def test_a_call_that_now_repeats_another_fails():
    a, b = call(net()), call(net(approximate="tanh"))
    assert diffed([a, b, a], [a, b, b]).exit_code == 1


def test_a_new_call_fails_in_a_program_that_was_there_and_passes_in_a_new_one():
    other = replace(call(net(approximate="tanh")), name="Other.step")
    found = diffed([call(net())], [call(net()), other])
    assert found.exit_code == 1 and "did not make this call" in found.output
    assert diffed([call(net())], [call(net()), replace(other, scope=("new",))]).exit_code == 0


def test_many_new_calls_still_say_why_they_fail():
    others = [replace(call(net()), name=f"Other{n}.step") for n in range(4)]
    assert "did not make this call" in diffed([call(net())], [call(net()), *others]).output


def test_another_course_of_an_optimizer_fails():
    halved = [call(net()), Entry(What.LATER, "SGD", "lr 0.05", ("run",))]
    found = diffed(halved, [call(net())])
    assert found.exit_code == 1 and "later changes[0]: lr 0.05 -> none" in found.output
    assert diffed(halved, halved).exit_code == 0
    for form in "json", "markdown", "html":
        diffed(halved, [call(net())])
        assert "lr 0.05" in graphsnap("diff", "old", "new", "--format", form).output


def test_what_was_not_recorded_is_listed_unless_it_was_later():
    lazy = Entry(What.PUT_OFF, "Net.train", "it was lazy", ("run",))
    long = Entry(What.NOT_RECORDED, "Loop.train", "it is long", ("run",))
    said = diffed([call(net())], [lazy, call(net()), long]).output
    assert "not recorded: Loop.train in run: it is long" in said and "lazy" not in said


def test_another_way_or_size_without_a_seed_is_unsteady_and_no_change():
    resized = Entry(What.RESIZED, "Net.train", scope=("run",))
    for other in gated(value=-1.0), gated(rows=3):
        found = diffed([call(gated(), False), resized], [call(other, False)])
        assert found.exit_code == 2 and "is unsteady" in found.output
        assert diffed([call(gated()), resized], [call(other)]).exit_code == 1
    assert diffed([call(gated(), False)], [call(gated(scale=3.0), False)]).exit_code == 1


@pytest.mark.parametrize(
    ("new", "again", "status", "spot"),
    [
        ({"table": 0.6}, {"table": 0.6}, "changed", False),
        ({"table": 0.6}, {"table": 0.7}, "unchanged", True),
        ({"table": 0.6, "scale": 3.0}, {"table": 0.7, "scale": 3.0}, "changed", True),
        ({"value": -1.0}, {}, "error", False),
    ],
)
def test_a_second_run_tells_chance_from_change(new, again, status, spot):
    old, new, again = (recorded.collected([call(gated(**each))]) for each in ({}, new, again))
    (record,) = judge_recordings(Side(old), Side(new, again=lambda: again), Policy())
    assert (record.status, record.failed) == (status, status != "unchanged")
    assert ("not compared: table" in str(record.blind_spots)) == spot


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 1, "files": 3}'])
def test_a_damaged_list_is_an_error(text):
    diffed([call(net())], [call(net())])
    write("new/recording.json", text)
    found = graphsnap("diff", "old", "new")
    assert found.exit_code == 2 and "recording.json is damaged" in found.output
