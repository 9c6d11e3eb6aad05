"""Has coverage.py tell which statements of model code did not run, and write Cobertura."""

from __future__ import annotations

import ast
import contextlib
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import coverage

from ..errors import GraphsnapError
from ..graph.node import Source
from . import coverage_private
from .model_code import model_lines
from .reach import FileLines


def analyse(files: Iterable[str], ran: Iterable[Source]) -> tuple[dict[str, FileLines], list[str]]:
    """Return the files that have model code, and those that Python cannot read."""
    trees, unreadable = {}, []
    for file in sorted(files):
        try:
            with warnings.catch_warnings(action="ignore"):
                trees[file] = ast.parse(Path(file).read_bytes())
        except (OSError, SyntaxError, ValueError):
            unreadable.append(file)
    lines: dict[str, set[int]] = defaultdict(set)
    for file, line in ran:
        lines[file].add(line)
    measured = coverage_private.new_coverage()
    measured.get_data().add_lines(lines)
    found = {}
    for file, wanted in sorted(model_lines(trees, lines).items()):
        _, statements, _, missing, _ = measured.analysis2(file)
        if kept := wanted.intersection(statements):
            found[file] = FileLines(tuple(sorted(kept)), frozenset(kept.intersection(missing)))
    return found, unreadable


def cobertura(files: Mapping[str, FileLines], name_of: Callable[[str], str]) -> str:
    class ModelFile(coverage.FileReporter):
        def lines(self) -> set[int]:
            return set(files[self.filename].statements)

        def relative_filename(self) -> str:
            return name_of(self.filename)

    class ModelCode(coverage.CoveragePlugin):
        def file_reporter(self, filename: str) -> ModelFile:
            return ModelFile(filename)

    if not files:
        raise GraphsnapError("there is no model code to write as XML. Name the models' package.")
    plugin = ModelCode()
    measured = coverage_private.new_coverage(
        plugins=[lambda registry: registry.add_file_tracer(plugin)]
    )
    data = measured.get_data()
    data.add_lines({file: set(found.statements) - found.missing for file, found in files.items()})
    data.add_file_tracers(dict.fromkeys(files, coverage_private.plugin_name(plugin)))
    with contextlib.redirect_stdout(io.StringIO()) as text:
        measured.xml_report(outfile="-")
    return text.getvalue()
