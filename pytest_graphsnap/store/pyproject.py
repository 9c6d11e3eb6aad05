"""`[tool.graphsnap]` of pyproject.toml, which the fixture and the command share."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..diff.policy import Policy
from ..errors import SettingsError, suggest
from ..options import FixtureOptions, Parsed, flag_in, options_of, parsed
from .files import shown
from .folders import is_work_tree

_LIKELY_NAMES = ("graphsnap", "pytest-graphsnap")


@dataclass(frozen=True)
class Settings:
    #: The options that the table gives another default.
    options: Parsed = field(default_factory=dict)
    strict: bool = False
    evaluate: bool = True
    #: None leaves the generators alone.
    seed: int | None = 0

    def policy(self) -> Policy:
        chosen = parsed(FixtureOptions, {}, self.options)
        return Policy(chosen["allow"], chosen["ignore"], self.strict, evaluate=self.evaluate)


class SettingsFinder:
    """Finds the nearest table, and reads each pyproject.toml once."""

    def __init__(self, off_disk: Mapping[Path, bytes] | None = None) -> None:
        """`off_disk` has the files that a sparse checkout leaves out."""
        self._off_disk = off_disk or {}
        self._found: dict[Path, Settings | None] = {}

    def settings_at(self, *starts: Path) -> Settings:
        """Return the table at or above the first of these folders that has one, or the defaults."""
        return next(filter(None, map(self._nearest, starts)), Settings())

    def _nearest(self, start: Path) -> Settings | None:
        """Look from `start` up to the repository's root."""
        folder = Path(os.path.abspath(start))
        if folder not in self._found:
            found = self._in(folder / "pyproject.toml")
            if found is None and folder != folder.parent and not is_work_tree(folder):
                found = self._nearest(folder.parent)
            self._found[folder] = found
        return self._found[folder]

    def _in(self, file: Path) -> Settings | None:
        data = self._off_disk.get(file)
        table = _table(file, data) if data is not None or file.is_file() else None
        return None if table is None else _settings(table, f"{shown(file)}: [tool.graphsnap]")


def _table(file: Path, data: bytes | None) -> Any:
    try:
        data = file.read_bytes() if data is None else data
        tools = tomllib.loads(data.decode(json.detect_encoding(data))).get("tool")
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"cannot read {shown(file)}: {error}. Mend the file.") from None
    if not isinstance(tools, dict):
        return None
    for name in tools:
        if name != "graphsnap" and name.lower().replace("_", "-") in _LIKELY_NAMES:
            raise SettingsError(
                f"{shown(file)}: [tool.{name}] is not read. Name it [tool.graphsnap]."
            )
    return tools.get("graphsnap")


def _settings(table: Any, where: str) -> Settings:
    if not isinstance(table, dict):
        raise SettingsError(f"{where} must be a table.")
    options = {name: o for name, o in options_of(FixtureOptions).items() if o.is_setting}
    others = {"strict": flag_in, "evaluate": flag_in, "seed": _seed_in}
    given: dict[str, Any] = {"options": {}}
    for key, value in table.items():
        if key in options:
            given["options"][key] = options[key].parse(value, f"{where} {key}")
        elif key in others:
            given[key] = others[key](value, f"{where} {key}")
        else:
            hint = suggest(key, [*options, *others])
            raise SettingsError(f"{where} has the unknown setting {key!r}. {hint}")
    return Settings(**given)


def _seed_in(value: Any, label: str) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    if not isinstance(value, int) or not 0 <= value < 2**32:
        raise SettingsError(f"{label} takes false or a number from 0 to 2**32 - 1, not {value!r}.")
    return value
