"""Says which added snapshot continues which removed one, in about linear time and memory.

A rename that is missed counts as a removal, which fails. So the search may be bounded.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from .file_names import Standing

#: A removed and an added snapshot are one, renamed, if this share of their lines is the same.
_ALIKE = 0.5
#: For one removed file: how many uses of its lines are counted, and how many files are compared.
_MOST_VOTES, _MOST_COMPARED = 256, 8


@dataclass(frozen=True, eq=False)
class Version:
    path: Path
    #: What an error in it is called: its path, or "REV:path".
    name: str
    data: bytes
    standing: Standing = Standing.STRAY

    @cached_property
    def lines(self) -> frozenset[bytes]:
        """The lines of state and operations. The rest is the same in every snapshot."""
        lines = self.data.splitlines()
        counted = frozenset(line.strip() for line in lines if b': "' in line and b'"""' not in line)
        return counted or frozenset([b""])


#: Files are matched within groups of equal keys, surest first. A folder that moves keeps its
#: tests' names, so those come before equal contents: two of its models may have traded places.
_KEYS: tuple[Callable[[Version], Hashable], ...] = (
    lambda file: (file.path.parts[-2:], file.data),
    lambda file: file.path.parts[-2:],
    lambda file: (file.path.name, file.data),
    lambda file: file.data,
    lambda file: file.path.name,
    lambda file: None,
)


def renames(gone: Mapping[Path, Version], come: Mapping[Path, Version]) -> dict[Path, Path]:
    """Return the new path of each removed file that has one."""
    old, new, found = dict(sorted(gone.items())), dict(sorted(come.items())), {}
    for key in _KEYS:
        groups = defaultdict[Hashable, tuple[list[Path], dict[Path, Version]]](lambda: ([], {}))
        for path, file in old.items():
            groups[key(file)][0].append(path)
        for path, file in new.items():
            groups[key(file)][1][path] = file
        for removed, added in filter(all, groups.values()):
            pool = _Pool(added)
            for path in sorted(removed, key=lambda path: -pool.nearest(old[path])[0]):
                if successor := pool.nearest(old[path])[1]:
                    pool.take(successor)
                    found[path] = successor
                    del old[path], new[successor]
    return found


class _Pool:
    """The added files that are still free, by the lines that they hold."""

    def __init__(self, files: dict[Path, Version]) -> None:
        self._paths, self._files = list(files), list(files.values())
        self._numbers = {path: number for number, path in enumerate(files)}
        self._holders: dict[bytes, dict[int, None]] = defaultdict(dict)
        for number, file in enumerate(self._files):
            for line in file.lines:
                self._holders[line][number] = None

    def nearest(self, old: Version) -> tuple[float, Path | None]:
        """Return the share of lines in the most similar file, and its path if that is enough.

        Rare lines say most about where a file went, so they are looked up first.
        """
        holders = sorted((self._holders.get(line, {}) for line in sorted(old.lines)), key=len)
        votes = Counter(islice(chain.from_iterable(holders), _MOST_VOTES))
        # A copy in a place where no test looks does not continue a snapshot that was checked.
        fit = (n for n, _ in votes.most_common() if self._files[n].standing >= old.standing)
        shares = [(_share(old, self._files[n]), -n) for n in islice(fit, _MOST_COMPARED)]
        share, number = max(shares, default=(0.0, 0))
        return share, self._paths[-number] if share >= _ALIKE else None

    def take(self, path: Path) -> None:
        number = self._numbers[path]
        for line in self._files[number].lines:
            del self._holders[line][number]


def _share(a: Version, b: Version) -> float:
    return 2 * len(a.lines & b.lines) / (len(a.lines) + len(b.lines))
