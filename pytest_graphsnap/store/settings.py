"""`[tool.graphsnap]` of pyproject.toml, which the fixture and the command share."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..diff.policy import Policy, kinds_in, names_in
from ..errors import SettingsError, suggest
from ..graph.plan import plan_in
from .files import shown
from .folders import is_work_tree


@dataclass(frozen=True)
class Settings:
    focus: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    allow: frozenset[str] = frozenset()
    strict: bool = False
    vary: bool | Mapping[str, Any] = field(default=False, kw_only=True)
    #: None leaves the generators alone.
    seed: int | None = 0
    evaluate: bool = True
    init: bool = False
    cost: bool = False
    compile: bool = False

    def policy(self) -> Policy:
        return Policy(self.allow, self.ignore, self.strict, evaluate=self.evaluate)


class Tables:
    """Finds the nearest table, and reads each pyproject.toml once."""

    def __init__(self, off_disk: Mapping[Path, bytes] | None = None) -> None:
        """`off_disk` has the files that a sparse checkout leaves out."""
        self._off_disk = off_disk or {}
        self._found: dict[Path, Settings | None] = {}

    def nearest(self, start: Path) -> Settings | None:
        """Look from `start` up to the repository's root."""
        folder = Path(os.path.abspath(start))
        if folder not in self._found:
            found = self._in(folder / "pyproject.toml")
            if found is None and folder != folder.parent and not is_work_tree(folder):
                found = self.nearest(folder.parent)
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
    known = [setting.name for setting in fields(Settings)]
    for key in table:
        if key not in known:
            raise SettingsError(f"{where} has the unknown setting {key!r}. {suggest(key, known)}")
    for key in ("strict", "evaluate", "init", "cost", "compile"):
        if not isinstance(table.get(key, False), bool):
            raise SettingsError(f"{where} {key} takes true or false, not {table[key]!r}.")
    plan_in(table.get("vary", False), f"{where} vary")
    seed = table.get("seed", True)
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise SettingsError(
            f"{where} seed takes false or a number from 0 to 2**32 - 1, not {seed!r}."
        )
    return Settings(
        names_in(table.get("focus"), f"{where} focus"),
        names_in(table.get("ignore"), f"{where} ignore"),
        kinds_in(table.get("allow"), f"{where} allow"),
        table.get("strict", False),
        0 if seed is True else None if seed is False else seed,
        table.get("evaluate", True),
        init=table.get("init", False),
        cost=table.get("cost", False),
        compile=table.get("compile", False),
        vary=table.get("vary", False),
    )
