"""The `--graphsnap-cov` flags. They are checked before any test runs, and import nothing."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

#: The name of the plugin that measures, which is there only if it is asked for.
PLUGIN = "graphsnap-cov"


@dataclass(frozen=True)
class CovOptions:
    packages: list[str]
    fail_under: float | None
    xml: Path | None


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption(
        "--graphsnap-cov",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="list the model code of this package, module or folder that no snapshot reaches; "
        "repeatable",
    )
    group.addoption(
        "--graphsnap-cov-fail-under",
        metavar="N",
        help="fail if snapshots reach less than N percent of the lines of model code",
    )
    group.addoption(
        "--graphsnap-cov-xml", metavar="PATH", help="write that coverage as Cobertura XML"
    )


def options_of(config: pytest.Config) -> CovOptions | None:
    packages = config.getoption("graphsnap_cov")
    least, xml = config.getoption("graphsnap_cov_fail_under"), config.getoption("graphsnap_cov_xml")
    if not packages and least is None and xml is None:
        return None
    if not all(packages):
        raise pytest.UsageError("--graphsnap-cov= takes the name of a package, or a path.")
    if not packages:
        flag = "--graphsnap-cov-xml" if least is None else "--graphsnap-cov-fail-under"
        raise pytest.UsageError(f"{flag} has nothing to measure. Add --graphsnap-cov=PACKAGE.")
    return CovOptions(
        packages,
        None if least is None else _percentage(least),
        None if xml is None else _writable(xml, config.invocation_params.dir),
    )


def _percentage(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 100:
            return float(text)
    raise pytest.UsageError(f"--graphsnap-cov-fail-under={text}: give a number from 0 to 100.")


def _writable(text: str, start: Path) -> Path:
    path = start / os.path.expanduser(text)
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if path.suffix.lower() != ".xml" or os.path.isdir(path):
        raise pytest.UsageError(f"--graphsnap-cov-xml={text}: name a file that ends in .xml.")
    if not (os.access(nearest, os.W_OK) and (nearest == path or nearest.is_dir())):
        raise pytest.UsageError(
            f"--graphsnap-cov-xml={text}: cannot write there, because of {nearest}. "
            "Choose another path."
        )
    return path
