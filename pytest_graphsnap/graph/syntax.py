"""Values and calls as Python source. The file, the reports and the comparison all use it."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import add
from typing import Any

from .node import Node
from .paths import is_index
from .values import Make, Ref, State, Sym, Value, pairs_of

#: Returns the text of an operand.
Leaf = Callable[[Any], str]
_OPERANDS = frozenset({Ref, State})


def quote(text: str) -> str:
    """Return a literal that is one line of printable characters."""
    if text.isprintable():
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    inner = "".join(
        "\\" + c if c in '"\\' else c if c.isprintable() else ascii(c)[1:-1] for c in text
    )
    return f'"{inner}"'


@lru_cache(maxsize=1024)
def is_attribute(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def value_text(value: Value, leaf: Leaf) -> str:
    kind = type(value)
    if kind is Ref or kind is State:
        return leaf(value)
    if kind is int:
        return repr(value)
    if kind is tuple:
        inner = ", ".join([value_text(item, leaf) for item in value])
        return f"({inner},)" if len(value) == 1 else f"({inner})"
    if kind is Sym:
        return str(value.text)
    if kind is Make:
        opening, parts, closing = made_parts(value, lambda item: value_text(item, leaf))
        return opening + ", ".join(parts) + closing
    return quote(value) if kind is str else repr(value)


def made_parts(value: Make, text: Callable[[Value], str]) -> tuple[str, list[str], str]:
    """Return the text of a `Make` as its opening, its comma-separated parts and its closing."""
    if value.kind == "list":
        return "[", [text(item) for item in value.items], "]"
    if value.kind == "dict":
        return "{", [f"{text(key)}: {text(item)}" for key, item in pairs_of(value)], "}"
    if value.kind in ("fields", "row"):
        parts = [keyword_text(key, text(item)) for key, item in pairs_of(value)]
        return ("dict(" if value.kind == "fields" else "row("), parts, ")"
    return f"{value.kind}(", [text(item) for item in value.items], ")"


def keyword_text(key: str, text: str) -> str:
    plain = is_attribute(key) and key != "__debug__"
    return f"{key}={text}" if plain else f"**{{{quote(key)}: {text}}}"


def index_text(index: Value, leaf: Leaf) -> str:
    if type(index) is tuple and index:
        return ", ".join([_index_part(part, leaf) for part in index]) + (
            "," if len(index) == 1 else ""
        )
    return _index_part(index, leaf)


def _index_part(part: Value, leaf: Leaf) -> str:
    if type(part) is not Make or part.kind != "slice" or len(part.items) != 3:
        return value_text(part, leaf)
    start, stop, step = part.items
    first = "" if start is None else value_text(start, leaf)
    last = "" if stop is None else value_text(stop, leaf)
    return f"{first}:{last}" if step is None else f"{first}:{last}:{value_text(step, leaf)}"


def call_text(node: Node, leaf: Leaf) -> str:
    """Return the expression that computes a node; for a setitem, the whole assignment."""
    op, args = node.op, node.args
    if op == "getitem" and len(args) == 2:
        return f"{value_text(args[0], leaf)}[{index_text(args[1], leaf)}]"
    if op == "setitem" and len(args) == 3:
        target = f"{value_text(args[0], leaf)}[{index_text(args[1], leaf)}]"
        return f"{target} = {value_text(args[2], leaf)}"
    if op == "input":
        return input_text(args[0], args[1:])
    parts = [value_text(arg, leaf) for arg in args]
    if op.startswith("Tensor."):
        method = args and type(args[0]) in (Ref, State)
        op = parts.pop(0) + op[6:] if method else "torch." + op
    for key, value in node.kwargs.items():
        parts.append(keyword_text(key, value_text(value, leaf)))
    return f"{op}({', '.join(parts)})"


def input_text(text: str, steps: Iterable[Value]) -> str:
    """Return the expression that reaches a tensor inside an argument, such as `batch["ids"]`."""
    for step in steps:
        if type(step) is Make and step.kind == "attr":
            name = step.items[0]
            text = f"{text}.{name}" if is_attribute(name) else f"getattr({text}, {quote(name)})"
        elif type(step) is Make and step.kind == "nth":
            text = f"nth({text}, {step.items[0]})"
        else:
            text = f"{text}[{value_text(step, str)}]"
    return text


@lru_cache(maxsize=1024)
def state_step(part: str) -> str:
    """Return the text that accesses a child or a tensor of a module, such as ".fc" or "[0]"."""
    if is_index(part):
        return f"[{part}]"
    plain = is_attribute(part) and not part.startswith(("__", "_Tree"))
    return f".{part}" if plain else f"[{quote(part)}]"


@lru_cache(maxsize=1024)
def state_text(path: str) -> str:
    return "self" + "".join(map(state_step, path.split("."))) if path else "self"


def item_text(item: tuple[int, ...]) -> str:
    return "".join([f"[{position}]" for position in item]) if item else ""


def template(node: Node) -> str:
    """Return a node's call with a NUL, which no literal holds, in place of each operand."""
    if (pattern := node.pattern) is None:
        return _template(node)
    if pattern.text is None:
        pattern.text = _template(node)
    return pattern.text


def _template(node: Node) -> str:
    count = len(node.args)
    if node.kwargs or count != len(node.operands) or not _OPERANDS.issuperset(map(type, node.args)):
        return call_text(node, _hole)
    return _plain_template(node.op, count)


@lru_cache(maxsize=1024)
def _plain_template(op: str, count: int) -> str:
    return call_text(Node(op, (Ref(0),) * count, {}), _hole)


def _hole(_: object) -> str:
    return "\0"


def fill(text: str, operands: Iterable[str]) -> str:
    """Return a `template` with these operands in its holes."""
    pieces = text.split("\0")
    return "".join(map(add, pieces, operands)) + pieces[-1]
