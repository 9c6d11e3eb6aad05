"""Keeps a name from being taken for a command by the CI service that reads the log."""

from __future__ import annotations

import re

#: GitHub's runner obeys `::name::` at the start of a line, and its older `##[name]` anywhere, as
#: Azure Pipelines and TeamCity do theirs. Escaping the one character that this finds ends each.
_COMMAND = re.compile(r"(^[^\S\n]*(?=::)|##(?:vso|teamcity)?(?=\[))(.)", re.MULTILINE)
_ESCAPES = {"json": "\\u{:04x}", "html": "&#{};", "svg": "&#{};", "dot": "&#{};"}


def defused(text: str, kind: str = "text") -> str:
    """Escape as the format does, so that a document still means the same."""
    escape = _ESCAPES.get(kind, "\\x{:02x}")
    return _COMMAND.sub(lambda found: found[1] + escape.format(ord(found[2])), text)
