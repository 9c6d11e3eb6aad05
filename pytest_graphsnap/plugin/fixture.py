"""The `graph_snapshot` fixture."""

from __future__ import annotations

import os
import shlex
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import pytest

from .. import api
from ..capture.distributed.world import real_rank
from ..capture.model.live_tensors import live_tensors
from ..diff.policy import Policy
from ..errors import GraphsnapError, SettingsError
from ..facade import Graph
from ..options import FixtureOptions, Parsed, parsed, takes
from ..report.formats.logs import defused
from ..store import file_names
from . import cov_options
from .configuration import gated_kinds, settings_for
from .fixture_laws import FixtureLaws
from .ledger import NEWS, News, names_of, stem_of
from .snapshot_check import SnapshotCheck

__tracebackhide__ = True


class GraphSnapshot:
    """What the `graph_snapshot` fixture gives a test."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._settings = item, settings_for(item)
        self._unnamed = 0
        self._used: list[str] = []
        item.stash[NEWS] = News(used=self._used)

    @takes(FixtureOptions, reads_settings=True)
    def __call__(self, model: Any, inputs: Any = (), **options: Unpack[FixtureOptions]) -> Graph:
        """Fail the test unless the model's graph is the stored one. Return the graph.

        `FixtureOptions` describes the options.
        """
        try:
            chosen = parsed(FixtureOptions, options, self._settings.options)
            accept = f"pytest --snapshot-update {_selector(self._item)}"
            path, policy = self._path(chosen["name"]), self._policy(chosen)
            with self._measuring_coverage(chosen):
                record = partial(_with_live_tensors, model, inputs, chosen)
                laws, migrate = FixtureLaws(model, inputs, chosen), chosen["migrate"]
                return SnapshotCheck(self._item, path, policy, accept, record, laws, migrate).run()
        except GraphsnapError as error:
            raise pytest.fail.Exception(defused(str(error)), pytrace=False) from None

    def _policy(self, chosen: Parsed) -> Policy:
        settings, config = self._settings, self._item.config
        strict = settings.strict or config.getoption("graphsnap_strict")
        fail_on = gated_kinds(config)
        return Policy(chosen["allow"], chosen["ignore"], strict, fail_on, settings.evaluate)

    def _measuring_coverage(self, chosen: Parsed) -> AbstractContextManager[None]:
        plugin = self._item.config.pluginmanager.get_plugin(cov_options.PLUGIN)
        if plugin is None:
            return nullcontext()
        return plugin.counting(self._item, chosen["focus"], chosen["ignore"])  # type: ignore[no-any-return]

    def _path(self, name: str | None) -> Path:
        file = file_names.file_name(stem_of(self._item), name, self._unnamed, real_rank())
        path = file_names.folder_of(self._item.path) / file
        if str(path) in self._used:
            raise SettingsError(f"this test has two snapshots named {name!r}. Rename one.")
        self._unnamed += name is None
        self._used.append(str(path))
        return path


def _with_live_tensors(model: Any, inputs: Any, options: Parsed) -> Graph:
    """Record a model, and let the comparison replay graphs on its weights and inputs."""
    live = partial(live_tensors, model, inputs, options["kwargs"])
    return Graph(replace(api.graph_of(model, inputs, options)._snapshot, live=live))


def _selector(item: pytest.Item) -> str:
    """Return the argument that selects a test, from where pytest was started."""
    start, file = item.config.invocation_params.dir, item.path
    shown = Path(os.path.relpath(file, start)).as_posix() if file.drive == start.drive else file
    text = "::".join([str(shown), *names_of(item)])
    return f'"{text}"' if os.name == "nt" else shlex.quote(text)
