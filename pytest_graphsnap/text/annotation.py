"""The strings that carry metadata: a node's annotation, and the rows of the tables."""

from __future__ import annotations

import re
from functools import lru_cache

from ..graph.digest import Digest
from ..graph.model import Entry, Origin, Shared
from ..graph.paths import escape, is_index, unescape
from ..graph.snapshot import Sample
from ..graph.tags import (
    Collective,
    DividedBy,
    Flag,
    GradientOf,
    HookStep,
    PartOf,
    Reduction,
    Tag,
    Tags,
    Unrecognised,
    Writes,
)
from ..graph.types import TensorType, Type, parse_type

_TYPE = r"\w+\[[\d?, ]*\](?:\{[^{}]*\})?"
_ENTRY = re.compile(
    rf"(?P<kind>param|buffer|const|extra|part)(?: (?P<type>{_TYPE}))?(?P<frozen> frozen)?"
    r"(?P<unreached> no-gradient)?(?P<unsaved> unsaved)?(?P<wrapped> wrapped)?"
    r"(?P<load_hook> load-hook)?"
    rf"(?: saved-as (?P<saved_as>{_TYPE}))?(?: (?P<origin>passed|met))?(?: tied (?P<tied>\S+))?"
    r"(?: shares (?P<shares>\S+) at (?P<offset>-?\d{1,19}) by \[(?P<strides>[\d, ]{0,1400})\])?"
    r"(?: (?P<digest>.+))?"
)
_DIGEST = re.compile(
    r"(values|sketch|exact|filled|drawn|scratch)(?: \[([^\]]*)\])?(?: logs \[([^\]]*)\])?"
    r"(?: #(\w+))?(?: nonfinite=(\d{1,19}))?"
)
_SAMPLE = re.compile(rf"({_TYPE}) (.+)")
_CALL = re.compile(r"#(\d{1,9})", re.ASCII)
_FLAGS = frozenset(Flag)
_COLLECTIVE = re.compile(r"(\w+)/(\d{1,9})/(\d{1,20}|\?)", re.ASCII)
_NUMBER = re.compile(r"-?\d{1,20}(\.\d{1,20})?(e[-+]\d\d)?", re.ASCII)
_HOOK_STEP = re.compile(r"(\w+)\((.*)\)")


def tag_text(tag: Tag) -> str:
    match tag:
        case Writes(argument):
            return f"writes:{argument}"
        case Collective(name, group, size):
            return f"comm:{name}/{group}/{'?' if size is None else size}"
        case Reduction(name):
            return f"reduction:{name}"
        case DividedBy(divisor):
            return f"divided-by:{divisor!r}"
        case HookStep(name, literals):
            return f"hook:{name}({' '.join(literals)})"
        case PartOf(node):
            return f"of:{node}"
        case GradientOf(name):
            return f"grad:{name}"
        case Unrecognised(text):
            return text
    return tag.value


def parse_tag(text: str) -> Tag:
    match text.split(":", 1):
        case [word] if word in _FLAGS:
            return Flag(word)
        case ["writes", argument]:
            return Writes(int(argument) if is_index(argument) else argument)
        case ["comm", detail] if found := _COLLECTIVE.fullmatch(detail):
            return Collective(found[1], int(found[2]), None if found[3] == "?" else int(found[3]))
        case ["reduction", name]:
            return Reduction(name)
        case ["divided-by", number] if _NUMBER.fullmatch(number):
            return DividedBy(float(number))
        case ["hook", detail] if found := _HOOK_STEP.fullmatch(detail):
            return HookStep(found[1], tuple(found[2].split()))
        case ["of", node]:
            return PartOf(node)
        case ["grad", name]:
            return GradientOf(name)
    return Unrecognised(text)


def annotation_text(result: str, tags: Tags, module: str) -> str:
    """Return "f32[2, 4] | tag @ module". The module is escaped already."""
    words = (escape(tag_text(tag)).replace("%2F", "/") for tag in tags)
    text = " | ".join([result, *words]).strip()
    return f"{text} @ {module}".strip() if module else text


@lru_cache(maxsize=4096)
def parse_annotation(text: str) -> tuple[Type, Tags, str]:
    head, _, module = text.partition("@")
    result, *words = (part.strip() for part in head.split("|"))
    tags = tuple(parse_tag(unescape(word)) for word in words)
    return parse_type(result) if result else None, tags, module.strip()


def entry_text(entry: Entry) -> str:
    shares = entry.shares
    parts = [
        entry.kind,
        entry.type and entry.type.text(),
        entry.frozen and "frozen",
        entry.unreached and "no-gradient",
        entry.unsaved and "unsaved",
        entry.wrapped and "wrapped",
        entry.load_hook and "load-hook",
        entry.saved_as and f"saved-as {entry.saved_as.text()}",
        entry.origin,
        entry.tied and f"tied {escape(entry.tied)}",
        shares and f"shares {escape(shares.path)} at {shares.offset} by {list(shares.strides)}",
        entry.digest.text() if entry.digest else entry.unknown and "unknown",
    ]
    return " ".join([part for part in parts if part])


def parse_entry(text: str) -> Entry:
    match = _ENTRY.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:80]!r} does not describe a parameter or a buffer")
    shares = None
    if match["shares"]:
        strides = tuple(map(int, match["strides"].replace(",", " ").split()))
        shares = Shared(unescape(match["shares"]), int(match["offset"]), strides)
    return Entry(
        match["kind"],
        _tensor(match["type"]) if match["type"] else None,
        bool(match["frozen"]),
        unescape(match["tied"] or ""),
        bool(match["unreached"]),
        None if match["digest"] in (None, "unknown") else parse_digest(match["digest"]),
        bool(match["unsaved"]),
        origin=Origin(match["origin"]) if match["origin"] else None,
        saved_as=_tensor(match["saved_as"]) if match["saved_as"] else None,
        shares=shares,
        wrapped=bool(match["wrapped"]),
        load_hook=bool(match["load_hook"]),
    )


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
    key = f"{sample.role} {escape(sample.path) or '/'} {escape(sample.label)}".strip()
    return key, f"{sample.type.text()} {sample.digest.text()}"


def parse_sample(key: str, text: str) -> Sample:
    words, match = key.split(" "), _SAMPLE.fullmatch(text)
    if not match or len(words) not in (2, 3) or words[0] not in ("output", "unmasked", "gradient"):
        raise ValueError(f"{key[:80]!r} does not name a fingerprint")
    path = "" if words[1] == "/" else unescape(words[1])
    label = unescape("".join(words[2:]))
    call, part = (int(m[1]), label[m.end() :]) if (m := _CALL.match(label)) else (1, label)
    return Sample(words[0], path, part, _tensor(match[1]), parse_digest(match[2]), call)


def _tensor(text: str) -> TensorType:
    result = parse_type(text)
    assert isinstance(result, TensorType)
    return result
