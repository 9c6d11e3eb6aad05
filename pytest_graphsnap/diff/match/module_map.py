"""Works out which module of the old graph is which in the new one."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property

from ...graph.model import Graph
from ...graph.paths import (
    is_index,
    join,
    last_part,
    lineage,
    natural,
    parent_of,
    with_parents,
    within,
)
from ...graph.syntax import template
from ...graph.traversal import reachable
from .namesakes import namesakes

#: The product of two lengths above which an alignment is not searched for, only guessed.
WORK_LIMIT = 250_000
#: Starts the new "path" of a module that is gone, since another may have its old one.
GONE = "\0"


def layers_around(module: str) -> list[str]:
    """Return "stages.1" and "stages.1.blocks.0" for "stages.1.blocks.0.mlp"."""
    return [path for path in lineage(module) if is_index(last_part(path))]


def align(old: Sequence[Hashable], new: Sequence[Hashable], gaps: bool) -> list[tuple[int, int]]:
    """Pair equal items in order. With `gaps`, also pair the unequal ones between, by position."""
    shorter = min(len(old), len(new))
    head = next((at for at in range(shorter) if old[at] != new[at]), shorter)
    tail = next((at for at in range(shorter - head) if old[~at] != new[~at]), shorter - head)
    a, b = old[head : len(old) - tail], new[head : len(new) - tail]
    middle: list[tuple[int, int]] = []
    if len(a) * len(b) <= WORK_LIMIT:
        for verb, i, i_end, j, j_end in SequenceMatcher(None, a, b, False).get_opcodes():
            if verb == "equal" or (gaps and verb == "replace"):
                middle += zip(range(i, i_end), range(j, j_end))
    elif gaps:
        middle = list(zip(range(len(a)), range(len(b))))
    else:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for at, item in enumerate(a):
            waiting[item].append(at)
        middle = [(waiting[item].popleft(), at) for at, item in enumerate(b) if waiting[item]]
    return [
        *((at, at) for at in range(head)),
        *((head + i, head + j) for i, j in middle),
        *((len(old) - at, len(new) - at) for at in range(tail, 0, -1)),
    ]


class Tree:
    """The modules of one graph. Both trees share `numbers`, which numbers equal contents alike."""

    def __init__(self, graph: Graph, numbers: dict[Hashable, int]) -> None:
        self._graph, self._numbers = graph, numbers
        self.paths = graph.modules()

    @cached_property
    def children(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.paths, key=natural):
            found[parent_of(path)].append(path)
        return found

    @cached_property
    def stateful(self) -> set[str]:
        rows = self._graph.state.items()
        return with_parents(parent_of(path) for path, entry in rows if entry.kind != "const")

    @cached_property
    def first_run(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for index, node in enumerate(self._graph.nodes):
            if node.module not in found:
                for path in lineage(node.module):
                    found.setdefault(path, index)
        return found

    @cached_property
    def signatures(self) -> dict[str, tuple[int, int]]:
        """For each module, numbers for all that is in it, and for its state's names and shapes."""
        work: dict[str, list[str]] = defaultdict(list)
        state: dict[str, list[str]] = defaultdict(list)
        for node in self._graph.nodes:
            work[node.module].append(template(node))
        for path, entry in self._graph.state.items():
            state[parent_of(path)].append(f"{last_part(path)} {entry.kind} {entry.type}")
        found: dict[str, tuple[int, int]] = {}
        for path in sorted(self.paths, key=lambda path: -path.count(".")):
            below = [(last_part(child), found[child]) for child in self.children.get(path, ())]
            stateful = [(n, both[1]) for n, both in below if join(path, n) in self.stateful]
            held = (*sorted(state[path]), *stateful)
            whole = (held, *sorted(work[path]), *below)
            found[path] = (self._number(whole), self._number(held))
        return found

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def below(self, path: str) -> Iterator[str]:
        """Yield a module and all the modules in it."""
        return reachable([path], lambda above: self.children.get(above, ()))


class ModuleMap:
    """Which old module is which new one: by path, or else by what it holds and does."""

    def __init__(self, old: Graph, new: Graph) -> None:
        numbers: dict[Hashable, int] = {}
        self.old, self.new = Tree(old, numbers), Tree(new, numbers)
        self.to_new: dict[str, str] = {}
        self.taken: set[str] = set()
        #: The old and the new children of paired modules that got no partner among their siblings.
        self._gone: list[str] = []
        self._fresh: list[str] = []
        self._unchanged = self.old.paths == self.new.paths
        if self._unchanged:
            self.taken = {"", *self.new.paths}
            self.to_new = dict(zip(self.taken, self.taken))
            return
        self._pair("", "")
        self._namesakes = self._by_names()
        self._follow_renames()
        self._follow_moves(within_layers=True)
        self._follow_moves(within_layers=False)

    def __call__(self, path: str) -> str:
        """Return the new path of an old module or tensor."""
        if self._unchanged:
            return path
        if path in self.to_new:
            return self.to_new[path]
        moved = join(self(parent_of(path)), last_part(path))
        return GONE + path if moved in self.taken and path in self.old.paths else moved

    def renames(self) -> list[tuple[str, str]]:
        """Return the modules whose own name or parent changed."""
        return [
            (old, new)
            for old, new in (() if self._unchanged else self.to_new.items())
            if old and new != join(self(parent_of(old)), last_part(old))
        ]

    def added_root(self, path: str) -> str | None:
        """Return the outermost new module around `path`, unless an old one has moved into it."""
        return self._root(path, self.taken, self._around_new)

    def removed_root(self, path: str) -> str | None:
        return self._root(path, self.to_new.keys(), self._around_old)

    @cached_property
    def _around_new(self) -> set[str]:
        return with_parents(path for _, path in self.renames())

    @cached_property
    def _around_old(self) -> set[str]:
        return with_parents(path for path, _ in self.renames())

    @staticmethod
    def _root(path: str, known: Container[str], around: set[str]) -> str | None:
        return next((p for p in lineage(path) if p not in known and p not in around), None)

    def _pair(self, old: str, new: str) -> None:
        pending = [(old, new)]
        while pending:
            old, new = pending.pop()
            if old in self.to_new or new in self.taken:
                continue
            self.to_new[old] = new
            self.taken.add(new)
            before, after = self.old.children.get(old, []), self.new.children.get(new, [])
            pairs = self._paired_children(before, after)
            pending += pairs
            paired = {path for path, _ in pairs}, {path for _, path in pairs}
            self._gone += [path for path in before if path not in paired[0]]
            self._fresh += [path for path in after if path not in paired[1]]

    def _paired_children(self, before: list[str], after: list[str]) -> list[tuple[str, str]]:
        named = {last_part(path): path for path in after}
        pairs = [(path, named[last_part(path)]) for path in before if last_part(path) in named]
        a, b = ([path for path in side if is_index(last_part(path))] for side in (before, after))
        if a and b and list(map(last_part, a)) != list(map(last_part, b)):
            pairs = [pair for pair in pairs if not is_index(last_part(pair[0]))]
            pairs += self._renumbered(a, b)
        return pairs

    def _renumbered(self, old: list[str], new: list[str]) -> list[tuple[str, str]]:
        """Align two stacks. Layers keep their numbers if that explains as much."""
        a, b = [self.old.signatures[p] for p in old], [self.new.signatures[p] for p in new]
        numbered = {last_part(path): at for at, path in enumerate(new)}
        kept = [
            (at, numbered[last_part(p)]) for at, p in enumerate(old) if last_part(p) in numbered
        ]

        def explained(pairs: list[tuple[int, int]]) -> int:
            same_state = (a[i][1] == b[j][1] for i, j in pairs if old[i] in self.old.stateful)
            return sum(a[i][0] == b[j][0] for i, j in pairs) + sum(same_state)

        return [(old[i], new[j]) for i, j in max(kept, align(a, b, gaps=True), key=explained)]

    def _by_names(self) -> dict[str, str]:
        """Return the new path that its name suggests for each unpaired module with an equal one."""
        alike: dict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        sides = ((self.old, self._gone), (self.new, self._fresh))
        for number, (tree, roots) in enumerate(sides if self._gone and self._fresh else ()):
            for path in filter(tree.stateful.__contains__, self._in_running_order(tree, roots)):
                alike[tree.signatures[path][0]][number].append(path)
        return dict(pair for both in alike.values() for pair in namesakes(*both))

    def _unclaimed_first(self) -> list[str]:
        """Return the new modules to choose from, with those that `_namesakes` wants last."""
        claimed = set(self._namesakes.values())
        return sorted(self._in_running_order(self.new, self._fresh), key=claimed.__contains__)

    def _is_free(self, new: str) -> bool:
        return self.taken.isdisjoint(self.new.below(new))

    def _follow_moves(self, within_layers: bool) -> None:
        """Pair what is left over with the nearest identical module: by name, or else by turn."""
        if not (self._gone and self._fresh):
            return
        waiting: dict[tuple[str, int], deque[str]] = defaultdict(deque)
        for path in self._unclaimed_first():
            for above in ("", *lineage(parent_of(path))):
                waiting[above, self.new.signatures[path][0]].append(path)
        for path in self._in_running_order(self.old, self._gone):
            if path in self.to_new or path not in self.old.stateful:
                continue
            for above in filter(self.to_new.__contains__, ("", *lineage(parent_of(path)))[::-1]):
                candidates = waiting[self.to_new[above], self.old.signatures[path][0]]
                while candidates and not self._is_free(candidates[0]):
                    candidates.popleft()
                if candidates:
                    named = self._namesakes.get(path)
                    fits = named and within(named, self.to_new[above]) and self._is_free(named)
                    self._move(path, named if named and fits else candidates.popleft())
                    break
                if within_layers and is_index(last_part(above)):
                    break  # An equal module in another layer is left for that layer.

    def _move(self, old: str, new: str) -> None:
        """Pair a module that moved, and with it its layer and its parents of the same name."""
        self._pair(old, new)
        layers = (
            [layer for layer in layers_around(parent_of(path)) if layer not in known]
            for path, known in ((old, self.to_new), (new, self.taken))
        )
        for a, b in ((old, new), *zip(*layers)):
            while last_part(a) == last_part(b) and (
                self.to_new.get(a) == b or not (a in self.to_new or b in self.taken)
            ):
                self._pair(a, b)
                a, b = parent_of(a), parent_of(b)
                if not (a and b):
                    break

    @staticmethod
    def _in_running_order(tree: Tree, roots: list[str]) -> list[str]:
        paths = {path for root in roots for path in tree.below(root)}
        return sorted(paths, key=lambda p: (tree.first_run.get(p, 10**9), p.count("."), natural(p)))

    def _follow_renames(self) -> None:
        """Pair a lost module with a new sibling that holds the same state, edited or not."""
        if not (self._gone and self._fresh):
            return
        waiting: dict[tuple[str, int], deque[str]] = defaultdict(deque)
        for path in self._unclaimed_first():
            if path in self.new.stateful:
                waiting[parent_of(path), self.new.signatures[path][1]].append(path)
        for path in self._in_running_order(self.old, self._gone):
            if path not in self.to_new and parent_of(path) in self.to_new:
                home, named = self.to_new[parent_of(path)], self._namesakes.get(path)
                found = waiting[home, self.old.signatures[path][1]]
                while found and found[0] in self.taken:
                    found.popleft()
                if named and parent_of(named) == home and named not in self.taken:
                    self._pair(path, named)
                elif found:
                    self._pair(path, found.popleft())
