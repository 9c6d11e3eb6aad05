"""Finds a test's settings, once for each folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..errors import SettingsError

if TYPE_CHECKING:
    from ..store.settings import Settings

_FOUND = pytest.StashKey[dict[Path, "Settings"]]()


def settings_for(item: pytest.Item) -> Settings:
    from ..store.settings import find_settings

    found, folder = item.config.stash.setdefault(_FOUND, {}), item.path.parent
    if folder not in found:
        try:
            found[folder] = find_settings(folder)
        except SettingsError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    return found[folder]
