"""Finds a test's settings, and the kinds that `--graphsnap-fail-on` names."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from ..errors import SettingsError

if TYPE_CHECKING:
    from ..store.pyproject import Settings, SettingsFinder

_TABLES: pytest.StashKey[SettingsFinder] = pytest.StashKey()


def settings_for(item: pytest.Item) -> Settings:
    from ..report.formats.logs import defused
    from ..store.pyproject import Settings, SettingsFinder

    try:
        tables = item.config.stash.setdefault(_TABLES, SettingsFinder())
        return tables.nearest(item.path.parent) or Settings()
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
