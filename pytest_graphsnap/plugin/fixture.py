"""The `graph_snapshot` fixture."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .. import api
from ..capture.distributed.world import real_rank
from ..capture.ignored_calls import with_calls
from ..diff.policy import Policy, kinds_in, names_in
from ..errors import GraphsnapError, SettingsError
from ..facade import Graph
from ..report.formats.logs import defused
from ..store import names
from . import cov_options
from .gate import Gate
from .ledger import NEWS, News, names_of, stem_of
from .settings import gated_kinds, settings_for

if TYPE_CHECKING:
    from ..api import Names, Tolerances, Vary

__tracebackhide__ = True


class GraphSnapshot:
    """What the `graph_snapshot` fixture gives a test."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._settings = item, settings_for(item)
        self._unnamed = 0
        self._used: list[str] = []
        item.stash[NEWS] = News(used=self._used)

    def __call__(
        self,
        model: Any,
        inputs: Any = (),
        *,
        name: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        warmup: int = 0,
        focus: Names = None,
        allow: Names = None,
        ignore: Names = None,
        backward: bool | Callable[[Any], Any] = False,
        numerics: Tolerances = False,
        split_bias: bool = False,
        vary: Vary | None = None,
        checkpoint: Callable[[Any], Mapping[str, Any]] | None = None,
        init: bool | None = None,
        cost: bool | None = None,
        compile: bool | None = None,
    ) -> Graph:
        """Fail the test unless the model's graph is the stored one. Return the graph."""
        settings, config = self._settings, self._item.config
        try:
            policy = Policy(
                settings.allow if allow is None else kinds_in(allow, "allow="),
                settings.ignore if ignore is None else names_in(ignore, "ignore="),
                settings.strict or config.getoption("graphsnap_strict"),
                gated_kinds(config),
                settings.evaluate,
            )
            globs = settings.focus if focus is None else names_in(focus, "focus=")
            record = partial(
                api.capture,
                model,
                inputs,
                kwargs=kwargs,
                warmup=warmup,
                focus=globs,
                backward=backward,
                numerics=numerics,
                split_bias=split_bias,
                vary=settings.vary if vary is None else vary,
                checkpoint=checkpoint,
                init=settings.init if init is None else init,
                cost=settings.cost if cost is None else cost,
                compile=settings.compile if compile is None else compile,
            )
            accept = f"pytest --snapshot-update {_selector(self._item)}"
            measuring = config.pluginmanager.get_plugin(cov_options.PLUGIN)
            with (
                measuring.counting(self._item, globs, policy.ignore) if measuring else nullcontext()
            ):
                gate = Gate(self._item, self._path(name), policy, accept)
                return gate.check(
                    lambda: Graph(with_calls(policy.ignore, lambda: record()._snapshot))
                )
        except GraphsnapError as error:
            raise pytest.fail.Exception(defused(str(error)), pytrace=False) from None

    def _path(self, name: str | None) -> Path:
        if name is not None and (not isinstance(name, str) or not name):
            raise SettingsError(f"name= takes a string that is not empty, not {name!r}.")
        file = names.file_name(stem_of(self._item), name, self._unnamed, real_rank())
        path = names.folder_of(self._item.path) / file
        if str(path) in self._used:
            raise SettingsError(f"this test has two snapshots named {name!r}. Rename one.")
        self._unnamed += name is None
        self._used.append(str(path))
        return path


def _selector(item: pytest.Item) -> str:
    """Return the argument that selects a test, from where pytest was started."""
    start, file = item.config.invocation_params.dir, item.path
    shown = Path(os.path.relpath(file, start)).as_posix() if file.drive == start.drive else file
    text = "::".join([str(shown), *names_of(item)])
    return f'"{text}"' if os.name == "nt" else shlex.quote(text)
