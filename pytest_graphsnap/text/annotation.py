"""The strings that carry metadata: a node's annotation, and the rows of the tables."""

from __future__ import annotations

import re
from functools import lru_cache

from ..graph.digest import Digest
from ..graph.model import Entry, Sample
from ..graph.paths import escape, unescape
from ..graph.types import TensorType, Type, parse_type

_TYPE = r"\w+\[[\d?, ]*\](?:\{[^{}]*\})?"
_ENTRY = re.compile(
    rf"(param|buffer|const|extra)(?: ({_TYPE}))?( frozen)?( no-gradient)?( unsaved)?"
    r"(?: tied (\S+))?(?: (.+))?"
)
_DIGEST = re.compile(
    r"(values|sketch|exact|scratch)(?: \[([^\]]*)\])?(?: logs \[([^\]]*)\])?"
    r"(?: #(\w+))?(?: nonfinite=(\d{1,19}))?"
)
_SAMPLE = re.compile(rf"({_TYPE}) (.+)")


def annotation(result: str, tags: tuple[str, ...], module: str) -> str:
    """Return "f32[2, 4] | tag @ module". The module is escaped already."""
    text = " | ".join([result, *(escape(tag).replace("%2F", "/") for tag in tags)]).strip()
    return f"{text} @ {module}".strip() if module else text


@lru_cache(maxsize=4096)
def parse_annotation(text: str) -> tuple[Type, tuple[str, ...], str]:
    head, _, module = text.partition("@")
    result, *tags = (part.strip() for part in head.split("|"))
    return parse_type(result) if result else None, tuple(map(unescape, tags)), module.strip()


def entry_text(entry: Entry) -> str:
    parts = [
        entry.kind,
        entry.type and entry.type.text(),
        entry.frozen and "frozen",
        entry.unreached and "no-gradient",
        entry.unsaved and "unsaved",
        entry.tied and f"tied {escape(entry.tied)}",
        entry.digest.text() if entry.digest else entry.kind == "const" and "unknown",
    ]
    return " ".join([part for part in parts if part])


def parse_entry(text: str) -> Entry:
    match = _ENTRY.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:80]!r} does not describe a parameter or a buffer")
    kind, result, frozen, unreached, unsaved, tied, rest = match.groups()
    digest = None if rest in (None, "unknown") else parse_digest(rest)
    tensor = _tensor(result) if result else None
    tied = unescape(tied or "")
    return Entry(kind, tensor, bool(frozen), tied, bool(unreached), digest, bool(unsaved))


def parse_digest(text: str) -> Digest:
    match = _DIGEST.fullmatch(text)
    numbers = tuple(match[2].replace(",", " ").split()) if match and match[2] else ()
    if not match or (match[1] == "sketch" and not numbers):
        raise ValueError(f"{text[:80]!r} is not a fingerprint")
    logs = tuple((match[3] or "").replace(",", " ").split())
    for number in numbers + logs:
        float(number)
    return Digest(match[1], numbers, match[4] or "", int(match[5] or 0), logs)


def sample_row(sample: Sample) -> tuple[str, str]:
    key = f"{sample.role} {escape(sample.path) or '/'} {escape(sample.part)}".strip()
    return key, f"{sample.type.text()} {sample.digest.text()}"


def parse_sample(key: str, text: str) -> Sample:
    words, match = key.split(" "), _SAMPLE.fullmatch(text)
    if not match or len(words) not in (2, 3) or words[0] not in ("output", "gradient"):
        raise ValueError(f"{key[:80]!r} does not name a fingerprint")
    path = "" if words[1] == "/" else unescape(words[1])
    part = unescape("".join(words[2:]))
    return Sample(words[0], path, part, _tensor(match[1]), parse_digest(match[2]))


def _tensor(text: str) -> TensorType:
    result = parse_type(text)
    assert isinstance(result, TensorType)
    return result
