"""Finds a test's settings, the terminal, and the kinds that `--graphsnap-fail-on` names."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

import pytest

from ..errors import SettingsError

if TYPE_CHECKING:
    from ..store.pyproject import Settings, SettingsFinder

_TABLES: pytest.StashKey[SettingsFinder] = pytest.StashKey()


def settings_for(item: pytest.Item) -> Settings:
    from ..report.formats.logs import defused
    from ..store.pyproject import SettingsFinder

    try:
        tables = item.config.stash.setdefault(_TABLES, SettingsFinder())
        return tables.settings_at(item.path.parent)
    except SettingsError as error:
        raise pytest.fail.Exception(defused(str(error)), pytrace=False) from None


def gated_kinds(config: pytest.Config) -> frozenset[str] | None:
    if not (words := config.getoption("graphsnap_fail_on")):
        return None
    from ..diff.policy import CHECKPOINT, kinds_in

    if config.getoption("graphsnap_strict"):
        raise pytest.UsageError(
            "--graphsnap-fail-on names every kind that fails. Leave --graphsnap-strict out."
        )
    try:
        return kinds_in(words, "--graphsnap-fail-on", CHECKPOINT)
    except SettingsError as error:
        raise pytest.UsageError(str(error)) from None


def terminal_of(config: pytest.Config) -> int | None:
    """Return a descriptor of the terminal that pytest itself writes to, if there is one.

    While a test runs, pytest has redirected standard output, so the terminal is opened by name.
    """
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or not reporter.isatty or hasattr(config, "workerinput"):
        return None
    with suppress(OSError):
        return os.open("CON" if os.name == "nt" else "/dev/tty", os.O_WRONLY)
    return None
