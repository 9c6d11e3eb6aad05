"""Writes a graph as a snapshot file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from ..graph import paths
from ..graph.collector import paused
from ..graph.conditions import Condition, Sizes, When
from ..graph.model import Entry, Graph, Origin
from ..graph.names import RESERVED, Namer, identifier
from ..graph.snapshot import Recording, Snapshot
from ..graph.syntax import fill, item_text, quote, state_text, template
from ..graph.types import type_text
from ..graph.values import Operand, Ref
from . import helpers, measures
from .annotation import annotation, entry_text, sample_row
from .blocks import blocks_of
from .conditions import Written, inside_autocast, with_formulas, write_conditions
from .emit import WIDTH, Emitter
from .lines import mode_text
from .naming import block_names
from .step_table import step_rows, step_table

_INDICES = re.compile(r"\{(\d+)[^}]*\}")
IMPORTS = {
    "contextlib": "import contextlib",
    "math": "import math",
    "operator": "import operator",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
}


@paused()
def write(snapshot: Snapshot) -> str:
    main = snapshot.main
    code, conditions = (
        write_conditions(snapshot.recordings, snapshot.varied, _written)
        if snapshot.varied
        else (_code(main), [])
    )
    code = "\n\n\n".join([code, *helpers.needed_by(code)])
    used = {name for name in IMPORTS if name == "torch" or helpers.mentions(code, name + ".")}
    header = f"# graphsnap {snapshot.format}"
    parts = [
        "\n".join([header, *(IMPORTS[name] for name in IMPORTS if name in used)]),
        *_options(snapshot),
        _table("STATE", _state_rows(main.state)) + "\n",
        code + "\n",
        *conditions,
    ]
    if main.step:
        parts.append(step_table(main.step, main.state))
    if main.numerics:
        parts.append(_table("NUMERICS", map(sample_row, main.numerics.samples)))
    parts += (_table(name, rows) for name, rows in measures.tables(main.measures))
    # The last line shows that the file was not cut off.
    parts.append('__all__ = ["forward", "joint"]' if main.joint else '__all__ = ["forward"]')
    return "\n\n".join(parts) + "\n"


def has_formulas(recordings: Sequence[Recording], sizes: Sizes) -> bool:
    """Whether the first of these would be written for all sizes."""
    return with_formulas(recordings, sizes, _written) is not None


def _code(recording: Recording) -> str:
    forward = recording.forward
    if recording.condition == Condition(When.AUTOCAST):
        forward = inside_autocast(forward)
    functions = _functions(forward, "forward", "block")
    if recording.joint:
        functions += _functions(recording.joint, "joint", "aten")
    return "\n\n\n".join(functions)


def _written(recording: Recording) -> Written:
    step = step_rows(recording.step.outline(), recording.state) if recording.step else []
    return Written(_code(recording), dict(_state_rows(recording.state)), step)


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


def _table(name: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = "".join(f"    {quote(key)}: {quote(text)},\n" for key, text in rows)
    return f"{name} = {{\n{lines}}}" if lines else f"{name} = {{}}"


def _state_rows(state: Mapping[str, Entry]) -> list[tuple[str, str]]:
    shared = {id(entry): entry for entry in state.values()}  # An entry is slow to hash.
    texts = {key: entry_text(entry) for key, entry in shared.items()}
    alike: dict[str, list[str]] = defaultdict(list)
    for path, entry in state.items():
        alike[texts[id(entry)]].append(paths.escape(path))
    rows = [(key, text) for text, names in alike.items() for key in paths.fold(names)]
    return sorted(rows, key=lambda row: paths.natural(_INDICES.sub(itemgetter(1), row[0])))


def _functions(graph: Graph, root: str, suffix: str) -> list[str]:
    *blocks, own = blocks_of(graph)
    arguments = [argument.name.lstrip("*") for argument in graph.arguments]
    taken = {*arguments, *(name for b in blocks for name in (*b.parameters, *b.numbers))}
    names = block_names(graph, [block.bodies for block in blocks], suffix, taken)
    functions = {}
    for name, block in zip(names, blocks):
        parameters = ["self", *block.parameters, *["*"] * bool(block.numbers), *block.numbers]
        suite = Emitter(block, block.parameters, names).suite()
        functions[name] = f"def {name}({', '.join(parameters)}):{suite}"
    wrapper = "gradients(self, {})" if root == "joint" else "{}"
    suite = Emitter(own, arguments, names).own_suite(graph.nodes[-1].args[0], wrapper)
    if graph.state or "self" in suite:
        passed = {p.partition(".")[0] for p, e in graph.state.items() if e.origin is Origin.PASSED}
        models = "".join(f", {name}={name}" for name in arguments if name in passed)
        suite = f"\n    self = Tree(self{models}){suite}"
    decorator = "@torch.no_grad()\n" if root == "joint" else ""
    first = decorator + _signature(graph, root) + suite
    return [first, *(functions[name] for name in sorted(functions))]


def _signature(graph: Graph, name: str) -> str:
    whole = {n.args[0]: n for n in graph.nodes if n.op == "input" and len(n.args) == 1}
    parts = ["self"]
    for argument in graph.arguments:
        if argument.keyword and "*" not in parts and not argument.name.startswith("**"):
            parts.append("*")
        note = argument.plain and f"= {argument.plain}"
        if node := whole.get(argument.name):
            note = annotation(type_text(node.type), node.tags, "")
        parts.append(f"{argument.name}: {quote(note)}" if note else argument.name)
    line = f"def {name}({', '.join(parts)}):"
    return line if len(line) <= WIDTH else f"def {name}(\n    " + ",\n    ".join(parts) + ",\n):"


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
            note = annotation(type_text(node.type), node.tags, paths.escape(node.module))
            line = f"{name}: {quote(note)} = {line}"
        lines.append(line + "".join(f"  # {mode_text(mode)}" for mode in node.modes))
    return lines
