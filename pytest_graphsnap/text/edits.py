"""Describes one recording's functions as edits to another's, and applies such edits.

Edits address statements by name, in the layout of `ast.unparse`. So a formatter cannot break them,
and a new line elsewhere does not change them.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from typing import TypeAlias

#: Each function's lines: its `def`, and then its statements without their first indent.
Outline: TypeAlias = dict[str, list[str]]
#: The lines that stand in a place: "f", "f: a", "f: a..b", "f: after a" or "types in f".
Edits: TypeAlias = dict[str, list[str]]

_TYPES = "types in "
_NAME = re.compile(r"\w+")
_TYPE = re.compile(r"(?!def )([^':]*: ')([^|@']*?)((?: [|@][^']*)?' = .*)")
_PLACE = re.compile(r"(\w+): (after )?([\w#]+)(?:\.\.([\w#]+))?")


def outline(functions: Iterable[ast.FunctionDef]) -> Outline:
    """Return the lines of each function, as `ast.unparse` writes them."""
    found = {}
    for function in functions:
        lines = ast.unparse(function).split("\n")[len(function.decorator_list) :]
        found[function.name] = [line.removeprefix("    ") for line in lines]
    return found


def code_of(functions: Outline) -> str:
    return "\n".join("\n    ".join(lines) for lines in functions.values())


def retyped(functions: Outline, dtype: str, inputs_too: bool) -> Outline:
    """Return the functions with this dtype for each float32 result. That saves most edits."""

    def line(text: str) -> str:
        if text.startswith("def ") and inputs_too:
            return text.replace(": 'f32[", f": '{dtype}[")
        return _with_type(text, _type(text).replace("f32[", f"{dtype}["))

    return {name: [line(text) for text in lines] for name, lines in functions.items()}


def _type(line: str) -> str:
    return match[2] if (match := _TYPE.fullmatch(line)) else ""


def _with_type(line: str, text: str) -> str:
    return match[1] + text + match[3] if (match := _TYPE.fullmatch(line)) else line


def _names(lines: list[str]) -> list[str]:
    """Return a name for each statement: its first word, numbered from the second use on."""
    seen: Counter[str] = Counter()
    names = []
    for line in lines:
        word = match[0] if (match := _NAME.search(line)) else "_"
        seen[word] += 1
        names.append(word if seen[word] == 1 else f"{word}#{seen[word]}")
    return names


def edits_between(old: Outline, new: Outline) -> Edits:
    """Return the edits that turn one outline into the other."""
    # Any other function that is left over is no longer called.
    edits: Edits = {"joint": []} if "joint" in old and "joint" not in new else {}
    for function, after in new.items():
        if function not in old:
            edits[function] = after
        elif old[function] != after:
            edits |= _edits_of(function, old[function], after)
    return edits


def _edits_of(function: str, before: list[str], after: list[str]) -> Edits:
    names, edits, types = _names(before), Edits(), list[str]()
    a, b = ([_with_type(line, "") for line in lines] for lines in (before, after))
    # The `def` lines always pair, so that every insertion has a statement to follow.
    if a[0] != b[0]:
        edits[f"{function}: def"] = after[:1]
    a[0] = b[0] = "def"
    for kind, i, i_end, j, j_end in SequenceMatcher(None, a, b, len(a) > 2000).get_opcodes():
        if kind == "equal":
            pairs = zip(names[i:i_end], before[i:i_end], after[j:j_end])
            types += [f"{name} {_type(y)}" for name, x, y in pairs if _type(x) != _type(y)]
        elif kind == "insert":
            edits[f"{function}: after {names[i - 1]}"] = after[j:j_end]
        else:
            span = "..".join(dict.fromkeys([names[i], names[i_end - 1]]))
            edits[f"{function}: {span}"] = after[j:j_end]
    return edits | ({_TYPES + function: ["; ".join(types)]} if types else {})


def edited(old: Outline, edits: Mapping[str, list[str]]) -> Outline:
    """Apply what `edits_between` returned. Raises ValueError on an edit that has no place."""
    slots = {name: [[line] for line in lines] for name, lines in old.items()}
    added = {name: [list[str]() for _ in lines] for name, lines in old.items()}
    places = {f: {name: at for at, name in enumerate(_names(lines))} for f, lines in old.items()}
    whole: Outline = {}
    for key, lines in edits.items():
        try:
            if key.isidentifier():
                whole[key] = lines
            elif key.startswith(_TYPES):
                function = key.removeprefix(_TYPES)
                for name, _, text in (row.partition(" ") for row in "".join(lines).split("; ")):
                    at = places[function][name]
                    slots[function][at] = [_with_type(old[function][at], text)]
            else:
                place = _PLACE.fullmatch(key)
                function, after, first, last = place.groups() if place else ("",) * 4
                start, end = places[function][first], places[function][last or first] + 1
                if end <= start:
                    raise ValueError(f"{key[:80]!r} ends before it begins")
                if after:
                    added[function][start] = lines
                else:
                    slots[function][start:end] = [lines, *([] for _ in range(start + 1, end))]
        except KeyError:
            raise ValueError(f"{key[:80]!r} names no statement") from None
    joined = {
        name: [line for kept, more in zip(slots[name], added[name]) for line in (*kept, *more)]
        for name in old
    }
    return joined | whole
