"""The private parts of coverage.py. tests/cov/test_beside_others.py has a test for each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import coverage
from coverage.collector import Collector


def new_coverage(**options: Any) -> coverage.Coverage:
    """Return a `Coverage` that has no file, and reads no configuration.

    Making one tells the measurement that `patch = subprocess` began, as in an xdist worker, not to
    save its data.
    """
    automatic = getattr(coverage.process_startup, "coverage", None)
    saves = automatic and automatic._auto_save
    made = coverage.Coverage(data_file=None, config_file=False, **options)
    if automatic:
        automatic._auto_save = saves
    return made


@contextmanager
def unaware_of_others() -> Iterator[None]:
    """Run a collector without pausing another, which would miss the lines of the model."""
    others = list(Collector._collectors)
    Collector._collectors.clear()
    try:
        yield
    finally:
        Collector._collectors[:] = others


def plugin_name(plugin: coverage.CoveragePlugin) -> str:
    """Return the name by which data refers to a plugin that was passed, and not configured."""
    return plugin._coverage_plugin_name
