"""The exceptions that every layer shares."""

from __future__ import annotations

from collections.abc import Iterable


class GraphsnapError(Exception):
    """Base of every error that pytest-graphsnap raises itself."""


class CaptureError(GraphsnapError):
    """The model cannot be recorded as it was asked for."""


class SettingsError(GraphsnapError, ValueError):
    """An option or a setting is not valid."""


class SnapshotError(GraphsnapError):
    """A snapshot cannot be read or written."""


class UnreadableError(SnapshotError):
    """A text is not a valid snapshot, or exceeds a size limit. `args` are the cause and the fix."""

    def __str__(self) -> str:
        cause, remedy = self.args
        return f"{cause}. {remedy}"


class NewerFormatError(SnapshotError):
    """A snapshot comes from a later release, so it is neither read nor overwritten."""


def suggest(word: str, valid: Iterable[str], most: int = 12) -> str:
    """Return the end of an error message: the nearest valid word and the choices."""
    import difflib

    choices = list(valid)
    listed = ", ".join(choices[:most]) + (", ..." if len(choices) > most else "")
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.4)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Choose from: {listed}" if choices else "There is nothing to choose from."
