"""The entry point. pytest imports it in every run, so it imports nothing slow."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from ..store import progress
from . import cov_options, reports
from .configuration import gated_kinds, terminal_of
from .ledger import Ledger
from .seeding import Seeder
from .summary import Summary

if TYPE_CHECKING:
    from .fixture import GraphSnapshot


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("graphsnap")
    group.addoption(
        "--graphsnap-strict",
        action="store_true",
        help="also fail on changes of the kinds layout and inert",
    )
    group.addoption(
        "--graphsnap-fail-on",
        action="append",
        default=[],
        metavar="KINDS",
        help="fail on these kinds of change only, whatever `allow` says, separated by commas; "
        "`checkpoint` is any change after which checkpoints do not load",
    )
    reports.add_options(group)
    cov_options.add_options(group)


def pytest_configure(config: pytest.Config) -> None:
    gated_kinds(config)  # A misspelt kind stops the run before it starts.
    ledger = Ledger(config)
    for plugin in (ledger, Seeder(), Summary(config, ledger)):
        config.pluginmanager.register(plugin)
    reports.configure(config)
    progress.FINDERS.append(lambda: terminal_of(config))
    config.add_cleanup(lambda: progress.FINDERS.__delitem__(-1))
    if options := cov_options.options_of(config):
        from .cov import Measurement

        config.pluginmanager.register(Measurement(config, options), cov_options.PLUGIN)


@pytest.fixture
def graph_snapshot(request: pytest.FixtureRequest) -> GraphSnapshot:
    """Compare a model's graph with the stored one: `graph_snapshot(model, inputs)`."""
    from .fixture import GraphSnapshot

    return GraphSnapshot(request.node)
