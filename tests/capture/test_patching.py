import weakref

from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.capture.intercept.patching import patched
from pytest_graphsnap.capture.listener import Listener
from pytest_graphsnap.capture.session import in_every_session
from pytest_graphsnap.graph.collector import paused
from tests.support import floats


def test_a_special_method_is_swapped_for_subclasses_that_have_looked_it_up():
    class Base:
        def __call__(self):
            return "own"

    class Derived(Base):
        pass

    def answers():
        return {answer for _ in range(50) for answer in (Derived()(), Derived().__call__())}

    assert answers() == {"own"}
    with patched(Base, "__call__", lambda self: "swapped"):
        assert answers() == {"swapped"}
    assert answers() == {"own"}


def test_a_run_is_freed_without_the_collector():
    tapes = []

    def listener_for(tape):
        tapes.append(weakref.ref(tape))
        return Listener()

    with paused(), in_every_session(listener_for):
        capture(nn.Linear(3, 3), floats(3))
        assert [tape() for tape in tapes] == [None]
