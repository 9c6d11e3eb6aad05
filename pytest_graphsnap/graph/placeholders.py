"""Placeholders that stand in a graph for the user's data, which is never written out."""

from __future__ import annotations

import hashlib

from .node import Node
from .values import Value, items_of

#: In place of a string that the code does not define.
DATA = "(data)"
#: The texts of two gaps.
UNKNOWN_ORIGIN = "a tensor that may be data; only its fingerprint is compared"
TOKENS_READ = "tokens were read into Python, where they cannot be followed"


def handed_on(path: str) -> str:
    """Return the placeholder for a part of an argument, such as `(data["file"])`."""
    return f"(data{path})"


def is_placeholder(value: Value) -> bool:
    return type(value) is str and value.startswith(("(data)", "(data[", "(data."))


def holds_placeholder(value: Value) -> bool:
    return is_placeholder(value) or any(map(holds_placeholder, items_of(value)))


def fingerprinted(literal: Node) -> Node:
    """Return a gap that holds a hash of a `torch.tensor` node's values, to five digits."""

    def text(value: Value) -> str:
        parts = items_of(value)
        if parts:
            return ",".join(map(text, parts))
        return f"{value:.5g}" if type(value) is float else repr(value)

    digest = hashlib.sha256(text(literal.args).encode()).hexdigest()[:12]
    return literal.calling("gap", UNKNOWN_ORIGIN, digest)
