"""Compares and writes through syrupy, so that its flags, counts and xdist support apply."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest
from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollection, SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode
from syrupy.location import PyTestLocation

from ..errors import SettingsError
from ..store import file_names
from ..store.files import make_folder, write_atomically


class Candidate(str):
    """A snapshot's new text, with the verdict on it, which takes more than comparing texts."""

    matches = False


class GraphExtension(SingleFileSnapshotExtension):
    """Its index is the file's name."""

    file_extension = file_names.SUFFIX[1:]
    _write_mode = WriteMode.TEXT

    def serialize(self, data: Any, **_: Any) -> Any:
        return data

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        return bool(serialized_data.matches)

    @classmethod
    def dirname(cls, *, test_location: PyTestLocation) -> str:
        return str(file_names.folder_of(Path(test_location.filepath)))

    @classmethod
    def get_location(cls, *, test_location: PyTestLocation, index: Any) -> str:
        return str(Path(cls.dirname(test_location=test_location), str(index)))

    @classmethod
    def get_snapshot_name(cls, *, test_location: PyTestLocation, index: Any = 0) -> str:
        return test_location.snapshot_name

    @classmethod
    def matches_test_location(cls, **_: Any) -> bool:
        return True

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        """What syrupy does not discover, it does not delete."""
        return SnapshotCollections()

    def read_snapshot_data_from_location(self, *, snapshot_location: str, **_: Any) -> str | None:
        """syrupy only needs to know whether there is one, and would choke on a damaged one."""
        return "stored" if Path(snapshot_location).exists() else None

    @classmethod
    def write_snapshot(cls, *, snapshot_location: str, **rest: Any) -> None:
        make_folder(Path(snapshot_location).parent)
        super().write_snapshot(snapshot_location=snapshot_location, **rest)

    @classmethod
    def write_snapshot_collection(
        cls, *, snapshot_collection: SnapshotCollection, **_: Any
    ) -> None:
        (snapshot,) = snapshot_collection
        write_atomically(Path(snapshot_collection.location), str(snapshot.data).encode())


def submit(item: pytest.Item, path: Path, text: str, matches: bool) -> bool:
    """Have syrupy count a snapshot, and write it if its flags say so. Return whether it passes."""
    # syrupy's `snapshot` fixture would do, but a project may have another fixture of that name.
    session, option = getattr(item.config, "_syrupy", None), item.config.option
    if session is None:
        raise SettingsError("graph_snapshot needs syrupy's plugin. Run without `-p no:syrupy`.")
    assertion = SnapshotAssertion(
        session=session,
        extension_class=GraphExtension,
        test_location=PyTestLocation(item),
        update_snapshots=option.update_snapshots,
        update_new_snapshots_only=option.update_new_snapshots_only,
    )
    candidate = Candidate(text)
    candidate.matches = matches
    passed = assertion(name=path.name) == candidate
    if (swallowed := assertion.executions[0].exception) is not None:
        raise swallowed
    return passed
