from types import SimpleNamespace

from pytest_graphsnap.capture.whole_run.windows import Windows


def test_a_test_keeps_its_state_through_many_shared_fixtures():
    sink = SimpleNamespace(traced=lambda *_: None)
    windows = Windows(sink, lambda _: None, seed=None)

    def enter(scope):
        sink.scope = lambda: scope
        with windows.working() as run:
            return run

    try:
        first = enter("test")
        for fixtures in ("ab", "cd", "ef"):
            assert all(enter(fixture) is not first for fixture in fixtures)
            assert enter("test") is first
    finally:
        windows.finish()
