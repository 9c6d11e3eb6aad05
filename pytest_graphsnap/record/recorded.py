"""One command's snapshots under their names, and the folder that holds them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import SnapshotError
from ..store import folders
from ..store.files import SUFFIX, read_bytes, shown, write_atomically
from ..store.names import file_name, safe
from .journal import Entry, What

MANIFEST, _VERSION = "recording.json", 1


@dataclass
class Recorded:
    files: dict[str, bytes] = field(default_factory=dict)
    #: From the name of a call that has no file to that of an earlier one with the same graph.
    repeats: dict[str, str] = field(default_factory=dict)
    not_recorded: list[str] = field(default_factory=list)
    #: The files from processes that set no seed, and those of calls that had other sizes too.
    unseeded: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)


def collected(entries: Iterable[Entry]) -> Recorded:
    groups: dict[tuple[str, str, int | None], list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.what in (What.SNAPSHOT, What.NOT_RECORDED, What.PUT_OFF, What.RESIZED):
            folder = "/".join(safe(part.replace("/", ".")) for part in entry.scope)
            groups[folder, entry.name.lower(), entry.rank].append(entry)
    recorded, reasons = Recorded(), set[str]()
    for (folder, name, rank), group in groups.items():
        firsts: dict[str, str] = {}
        calls = [entry for entry in group if entry.what is not What.RESIZED]
        stored = [entry for entry in calls if entry.what is What.SNAPSHOT]
        for number, entry in enumerate(sorted(stored, key=lambda entry: entry.process)):
            path = f"{folder}/{file_name(safe(name), None, number, rank)}"
            if (first := firsts.setdefault(entry.text, path)) == path:
                recorded.files[path] = entry.text.encode()
            else:
                recorded.repeats[path] = first
            recorded.unseeded += [path] * (not entry.seeded)
            recorded.resized += [path] * (len(calls) < len(group))
        reasons.update(
            f"{entry.name} in {'::'.join(entry.scope)}: {entry.text}"
            for entry in calls
            if entry.what is What.NOT_RECORDED or not stored
        )
    recorded.not_recorded = sorted(reasons)
    return recorded


def is_recording(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _files_in(folder: Path) -> list[Path]:
    return folders.search(folder, SUFFIX, own_tree=True).files if folder.is_dir() else []


def check_free(folder: Path) -> None:
    """Only an earlier recording may be replaced."""
    if folder.exists() and not folder.is_dir():
        raise SnapshotError(f"{shown(folder)} is no folder. Name another with --output.")
    listed = _manifest(folder)["files"] if is_recording(folder) else []
    ours = {folder / name for name in listed}
    if others := [file for file in _files_in(folder) if file not in ours]:
        raise SnapshotError(
            f"{shown(others[0])} is no part of a recording. Name an empty folder with --output."
        )


def save(recorded: Recorded, folder: Path) -> None:
    check_free(folder)
    stale = set(_files_in(folder)) - {folder / name for name in recorded.files}
    for name, data in recorded.files.items():
        write_atomically(folder / name, data)
    for file in stale:
        file.unlink()
        with suppress(OSError):
            file.parent.rmdir()
    manifest = {"version": _VERSION, **vars(recorded), "files": sorted(recorded.files)}
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def load(folder: Path) -> Recorded:
    """The files are those that are there now, so that a user may delete some on both sides."""
    manifest = _manifest(folder)
    files = {f.relative_to(folder).as_posix(): read_bytes(f) or b"" for f in _files_in(folder)}
    repeats = {name: first for name, first in dict(manifest["repeats"]).items() if first in files}
    lists = (list(manifest[key]) for key in ("not_recorded", "unseeded", "resized"))
    return Recorded(files, repeats, *lists)


def _manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(read_bytes(file) or b"")
        if manifest["version"] != _VERSION:
            raise SnapshotError(f"{shown(file)} is from a later release. Upgrade pytest-graphsnap.")
        texts = [text for key in vars(Recorded()) for text in manifest[key]]
        if all(type(text) is str for text in (*texts, *dict(manifest["repeats"]).values())):
            return manifest
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise SnapshotError(f"{shown(file)} is damaged. Delete that folder, and record again.")
