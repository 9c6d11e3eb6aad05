"""Writes a graph as a snapshot file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..graph import paths
from ..graph.collector import paused
from ..graph.conditions import Condition, Sizes, When
from ..graph.model import Entry, Graph, Origin
from ..graph.names import RESERVED, Namer, identifier, stem
from ..graph.snapshot import Recording, Snapshot
from ..graph.syntax import fill, item_text, quote, state_text, template
from ..graph.types import type_text
from ..graph.values import Operand, Ref, State
from . import helpers, measures
from .annotation import annotation, entry_text, sample_row
from .conditions import Written, inside_autocast, with_formulas, write_conditions
from .emit import WIDTH, Emitter, call_stem, mode_text
from .fold import Body, fold
from .step_table import step_table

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
    return Written(_code(recording), dict(_state_rows(recording.state)))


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
    alike: dict[Entry, list[str]] = defaultdict(list)
    for path, entry in state.items():
        alike[entry].append(paths.escape(path))
    rows = [(key, entry_text(entry)) for entry, names in alike.items() for key in paths.fold(names)]
    return sorted(rows, key=lambda row: paths.natural(re.sub(r"\{(\d+)[^}]*\}", r"\1", row[0])))


def _functions(graph: Graph, root: str, suffix: str) -> list[str]:
    *bodies, own = fold(graph)
    names = _function_names(graph, bodies, [*bodies, own], suffix)
    functions = {}
    for name, body in zip(names, bodies):
        parameters = _parameter_names(graph, body)
        lines = Emitter(body, parameters, names).lines()
        functions[name] = "\n".join([f"def {name}({', '.join(['self', *parameters])}):", *lines])
    arguments = [argument.name.lstrip("*") for argument in graph.arguments]
    wrapper = "gradients(self, {})" if root == "joint" else "{}"
    lines = Emitter(own, arguments, names).lines(graph.nodes[-1].args[0], wrapper)
    if graph.state or any("self" in line for line in lines):
        passed = {p.partition(".")[0] for p, e in graph.state.items() if e.origin is Origin.PASSED}
        models = "".join(f", {name}={name}" for name in arguments if name in passed)
        lines.insert(0, f"    self = Tree(self{models})")
    decorator = ["@torch.no_grad()"] if root == "joint" else []
    first = "\n".join([*decorator, _signature(graph, root), *lines])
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


def _function_names(graph: Graph, bodies: list[Body], every: list[Body], suffix: str) -> list[str]:
    """Name a body after its place. Where layers differ, most of them keep the plain name."""
    places: dict[str, list[int]] = defaultdict(list)
    for number, body in enumerate(bodies):
        places[min(paths.without_indices(path) for path, _ in body.callers)].append(number)
    variables = {argument.name for argument in graph.arguments}
    for statement in (statement for body in every for statement in body.statements):
        path = statement.holes[0] if statement.callee >= 0 else statement.module
        variables |= {statement.stem, call_stem(path) if isinstance(path, str) else ""}
    names, namer = [""] * len(bodies), Namer()
    for place in sorted(places):
        ranked = sorted(places[place], key=lambda number: -len(bodies[number].callers))
        for rank, number in enumerate(ranked):
            callers = (path for path, _ in bodies[number].callers)
            own = next(path for path in callers if paths.without_indices(path) == place)
            # Where the container is called too, as a Sequential is, it has the plain name.
            item = "item" if place.endswith(".*") and place[:-2] in places else ""
            label = own if rank else place.replace("*", "") + item
            label = label if label.strip(".")[:1].isalpha() else "layer." + label
            name = f"{namer(identifier(label[-60:]))}_{suffix}"
            while name in variables:
                name += "_"
            names[number] = name
    return names


def _parameter_names(graph: Graph, body: Body) -> list[str]:
    """Name a parameter after its argument only where all calls agree, so that names stay put."""
    namer, names = Namer(RESERVED), []
    for values in zip(*(arguments for _, arguments in body.callers)):
        first, name = values[0], "x"
        if all(value == first for value in values):
            if isinstance(first, State):
                name = "shared_" + identifier(first.path.rpartition(".")[2])
            elif (node := graph.nodes[first.index]).op == "input":
                name = stem(node)
            elif len(values) > 1 and node.module:
                name = call_stem(node.module)
        names.append(namer(name))
    return names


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
