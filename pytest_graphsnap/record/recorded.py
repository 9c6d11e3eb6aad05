"""One command's snapshots under their names, and the folder that holds them."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import SnapshotError
from ..store import folders
from ..store.file_names import SUFFIX, file_name, safe
from ..store.files import read_bytes, shown, write_atomically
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
    #: What became of each kind of optimizer after its step, under a name beside the snapshots.
    later: dict[str, str] = field(default_factory=dict)
    #: The steps and processes that could not be followed. None if the release did not note them.
    lost: list[str] | None = field(default_factory=list)


def collected(entries: Sequence[Entry]) -> Recorded:
    groups: dict[tuple[str, str, int | None], list[Entry]] = defaultdict(list)
    entries = sorted(entries, key=lambda entry: (entry.rank or 0, entry.process))
    for entry in entries:
        if entry.what in (What.SNAPSHOT, What.NOT_RECORDED, What.PUT_OFF, What.RESIZED):
            groups[scope_folder(entry), entry.name.lower(), entry.rank].append(entry)
    recorded = Recorded(later=_later(entries))
    recorded.lost = sorted({f"{e.name}: {e.text}" for e in entries if e.what is What.LOST})
    reasons = set[str]()
    for (folder, name, rank), group in groups.items():
        calls = [entry for entry in group if entry.what is not What.RESIZED]
        stored = [entry for entry in calls if entry.what is What.SNAPSHOT]
        paths = [f"{folder}/{file_name(safe(name), None, at, rank)}" for at in range(len(stored))]
        _add(recorded, dict(zip(paths, stored)))
        recorded.resized += paths if len(calls) < len(group) else []
        # Of the reasons for putting it off, the last is the one that held.
        missed = [e for e in calls if e.what is What.NOT_RECORDED] or ([] if stored else calls[-1:])
        reasons.update(f"{each.name} in {'::'.join(each.scope)}: {each.text}" for each in missed)
    recorded.not_recorded = sorted(reasons)
    return recorded


def scope_folder(entry: Entry) -> str:
    """Return the folder for the snapshots of an entry's script or test."""
    return "/".join(safe(part.replace("/", ".")) for part in entry.scope)


def _later(entries: Sequence[Entry]) -> dict[str, str]:
    news: dict[str, list[str]] = defaultdict(list)
    for entry in (each for each in entries if each.what is What.LATER):
        news[f"{scope_folder(entry)}/{entry.name}"].append(entry.text)
    return {name: "; ".join(dict.fromkeys(texts)) for name, texts in news.items()}


def _add(recorded: Recorded, snapshots: dict[str, Entry]) -> None:
    """Add the snapshots of one name. One that equals an earlier one gets no file."""
    firsts: dict[str, str] = {}
    for path, entry in snapshots.items():
        if (first := firsts.setdefault(entry.text, path)) == path:
            recorded.files[path] = entry.text.encode()
        else:
            recorded.repeats[path] = first
        if not entry.seeded:
            recorded.unseeded.append(path)


def is_recording(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _files_in(folder: Path) -> list[Path]:
    return folders.search(folder, SUFFIX, own_tree=True).files if folder.is_dir() else []


def check_free(folder: Path) -> None:
    """Raise unless the folder can be written, and holds no snapshots but a recording's."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    if not nearest.is_dir():
        raise SnapshotError(f"{shown(nearest)} is no folder. Name another with --output.")
    if not os.access(nearest, os.W_OK):
        raise SnapshotError(f"{shown(nearest)} is not writable. Name another folder with --output.")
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
    """Read a recording with the files that are there now: a user may have deleted some."""
    manifest = _manifest(folder)
    files = {f.relative_to(folder).as_posix(): read_bytes(f) or b"" for f in _files_in(folder)}
    repeats = {name: first for name, first in dict(manifest["repeats"]).items() if first in files}
    lists: dict[str, Any] = {k: list(manifest[k]) for k in ("not_recorded", "unseeded", "resized")}
    return Recorded(
        files, repeats, later=dict(manifest["later"]), lost=manifest.get("lost"), **lists
    )


def _manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(read_bytes(file) or b"")
        if "files" in manifest and manifest["version"] != _VERSION:
            raise SnapshotError(f"{shown(file)} is from a later release. Upgrade pytest-graphsnap.")
        texts = [text for key in vars(Recorded()).keys() - {"lost"} for text in manifest[key]]
        texts += manifest.get("lost", [])
        texts += [text for key in ("repeats", "later") for text in dict(manifest[key]).values()]
        if all(type(text) is str for text in texts):
            return manifest
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise SnapshotError(
        f"{shown(file)} is damaged, or is another program's file. Record into an empty folder."
    )
