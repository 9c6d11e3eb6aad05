"""Seeds torch, `random` and NumPy for each test that requests the fixture, and restores them."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from .configuration import settings_for
from .ledger import FIXTURE, asks_for_snapshots

if TYPE_CHECKING:
    from ..capture.restore.random_state import RandomState

Wrapper = Generator[None, Any, Any]


def _seeded(seed: int) -> RandomState:
    """Seed the generators, and return how they were."""
    from ..capture.restore.random_state import RandomState, seed_everything

    before = RandomState()
    seed_everything(seed)
    return before


class Seeder:
    def __init__(self) -> None:
        self._item: pytest.Item | None = None
        self._before: RandomState | None = None
        self._after_setup: RandomState | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self._item = item
        result = yield
        if self._before:
            self._after_setup = type(self._before)()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Wrapper:
        item = self._item
        wanted = fixturedef.argname == FIXTURE or asks_for_snapshots(item)
        if item is None or not wanted or (fixturedef.scope == "function" and self._before):
            return (yield)
        try:
            seed = settings_for(item).seed
        except pytest.fail.Exception:
            seed = None  # The fixture says what is wrong. Here it would spoil a shared fixture.
        if seed is None:
            return (yield)
        before = _seeded(seed)
        if fixturedef.scope == "function":
            self._before = before
            return (yield)
        try:  # A shared fixture draws the same for whichever test with snapshots sets it up.
            return (yield)
        finally:
            before.restore()

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self) -> Wrapper:
        if self._after_setup:  # pytest-randomly seeds again between set-up and call.
            self._after_setup.restore()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        try:
            return (yield)
        finally:
            if self._before:
                self._before.restore()
            self._item = self._before = self._after_setup = None
