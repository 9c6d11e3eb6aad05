"""A session observes, tells its listeners, and undoes nothing."""

import torch
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.capture.listener import Listener
from pytest_graphsnap.capture.model.holdings import Holdings
from pytest_graphsnap.capture.model.interface import Interface
from pytest_graphsnap.capture.session import Session, in_every_session
from tests.support import chain, floats


class Diary(Listener):
    def __init__(self):
        self.heard = []

    def follows(self, path, caller):
        return path == "norm"

    def entered(self, call):
        self.heard.append(call.path)

    def left(self, call, output):
        self.heard.append(output.exp().shape)


def test_a_session_records_what_capture_does_and_leaves_the_runs_effects():
    model, x, diary = chain(up=nn.Linear(2, 3), norm=nn.BatchNorm1d(3)), floats(4, 2), Diary()
    expected = capture(model, x).nodes
    session = Session(Holdings(model), Interface(model, (x,), {}), ())
    session.subscribe(diary)
    with session:
        output = model(x)
    session.returned(output)
    assert session.recording().forward.nodes == expected
    assert diary.heard == ["norm", torch.Size([4, 3])] and model.norm.num_batches_tracked == 1


def test_a_listener_of_every_session_hears_only_of_runs_that_are_recorded():
    heard = []

    class Ears(Listener):
        def __init__(self, tape):
            heard.append("session")

        def differentiating(self):
            heard.append("backward")
            return super().differentiating()

        def recorded(self, recording):
            heard.append(recording.forward.nodes[1].op)

    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    with in_every_session(Ears):
        capture(model, x, warmup=1, backward=True)
    capture(model, x)
    assert heard == ["session", "backward", "session", "backward", "F.linear"]
