"""Writes a graph as a snapshot file."""

from __future__ import annotations

from ..graph import paths
from ..graph.collector import paused
from ..graph.model import Graph
from ..graph.names import RESERVED, Namer, identifier
from ..graph.snapshot import Snapshot
from ..graph.syntax import fill, item_text, quote, state_text, template
from ..graph.types import type_text
from ..graph.values import Operand, Ref
from . import helpers, measure_tables
from .annotation import annotation_text, sample_row
from .condition_tables import write_conditions
from .folding.graph_code import graph_code
from .folding.lines import mode_text
from .step_table import step_table
from .tables import state_rows, table_text
from .wrapping import wrapped

IMPORTS = {
    "contextlib": "import contextlib",
    "math": "import math",
    "operator": "import operator",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
}


@paused()
def write(snapshot: Snapshot) -> str:
    """Return the text of a snapshot's file, which `parse` reads back."""
    main = snapshot.main
    code, conditions = write_conditions(snapshot) if snapshot.varied else (graph_code(main), [])
    code = "\n\n\n".join([code, *helpers.needed_by(code)])
    used = {name for name in IMPORTS if name == "torch" or helpers.mentions(code, name + ".")}
    header = f"# graphsnap {snapshot.format}"
    parts = [
        "\n".join([header, *(IMPORTS[name] for name in IMPORTS if name in used)]),
        *_options(snapshot),
        table_text("STATE", state_rows(main.state)) + "\n",
        code + "\n",
        *conditions,
    ]
    parts = [wrapped(part) for part in parts]
    if main.step:
        parts.append(step_table(main.step, main.state))
    tables = [("NUMERICS", [*map(sample_row, main.numerics.samples)])] if main.numerics else []
    tables += measure_tables.tables(main.measures)
    parts += (wrapped(table_text(name, rows)) for name, rows in tables)
    # The last line shows that the file was not cut off.
    parts.append('__all__ = ["forward", "joint"]' if main.joint else '__all__ = ["forward"]')
    return "\n\n".join(parts) + "\n"


def _options(snapshot: Snapshot) -> list[str]:
    options: dict[str, str] = {}
    if snapshot.options.focus:
        options["focus"] = f"[{', '.join(map(quote, snapshot.options.focus))}]"
    if snapshot.options.split_bias:
        options["split_bias"] = "True"
    for key in ("rtol", "atol"):
        if (value := getattr(snapshot.main.numerics, key, None)) is not None:
            options[key] = repr(value)
    text = ", ".join(f'"{key}": {value}' for key, value in options.items())
    return [f"OPTIONS = {{{text}}}"] if options else []


def flat_code(graph: Graph) -> list[str]:
    """Return one line for each node, with nothing folded. It is for reading, not for storing."""
    namer = Namer(RESERVED)
    names = [namer(identifier(node.name[-60:])) for node in graph.nodes]

    def text(operand: Operand) -> str:
        if isinstance(operand, Ref):
            return names[operand.index] + item_text(operand.item)
        return state_text(operand.path)

    lines = []
    for name, node in zip(names, graph.nodes):
        line = fill(template(node), map(text, node.operands))
        if node.op == "return":
            line = "return " + line[7:-1]
        elif node.type is not None:
            annotation = annotation_text(type_text(node.type), node.tags, paths.escape(node.module))
            line = f"{name}: {quote(annotation)} = {line}"
        lines.append(line + "".join(f"  # {mode_text(mode)}" for mode in node.modes))
    return lines
