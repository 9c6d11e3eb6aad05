"""`[tool.graphsnap]` of pyproject.toml, which the fixture and the command share."""

from __future__ import annotations

import codecs
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..diff.policy import Policy, kinds_in, names_in
from ..errors import SettingsError, suggest
from .files import shown


@dataclass(frozen=True)
class Settings:
    focus: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    allow: frozenset[str] = frozenset()
    strict: bool = False
    #: None leaves the generators alone.
    seed: int | None = 0

    def policy(self) -> Policy:
        return Policy(self.allow, self.ignore, self.strict)


def find_settings(start: Path) -> Settings:
    """Read the nearest pyproject.toml with our table, from `start` up to the repository's root."""
    start = start.absolute()
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if file.is_file() and (table := _table(file)) is not None:
            return _settings(table, f"{shown(file)}: [tool.graphsnap]")
        if (folder / ".git").exists():
            break
    return Settings()


def _table(file: Path) -> Any:
    try:
        data = file.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        tools = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read {shown(file)}: {error}. Mend the file.") from None
    for name in tools if isinstance(tools, dict) else ():
        if name != "graphsnap" and name.lower().replace("_", "-") in (
            "graphsnap",
            "pytest-graphsnap",
        ):
            raise SettingsError(
                f"{shown(file)}: [tool.{name}] is not read. Name it [tool.graphsnap]."
            )
    return tools.get("graphsnap") if isinstance(tools, dict) else None


def _settings(table: Any, where: str) -> Settings:
    if not isinstance(table, dict):
        raise SettingsError(f"{where} must be a table.")
    known = [field.name for field in fields(Settings)]
    for key in table:
        if key not in known:
            raise SettingsError(f"{where} has the unknown setting {key!r}. {suggest(key, known)}")
    strict, seed = table.get("strict", False), table.get("seed", True)
    if not isinstance(strict, bool):
        raise SettingsError(f"{where} strict takes true or false, not {strict!r}.")
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise SettingsError(
            f"{where} seed takes false or a number from 0 to 2**32 - 1, not {seed!r}."
        )
    return Settings(
        names_in(table.get("focus"), f"{where} focus"),
        names_in(table.get("ignore"), f"{where} ignore"),
        kinds_in(table.get("allow"), f"{where} allow"),
        strict,
        0 if seed is True else None if seed is False else seed,
    )
