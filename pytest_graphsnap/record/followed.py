"""What a command's processes report of their values and lines, for comparing two revisions."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..diff.group_by import group_by
from ..graph.node import Source
from ..graph.run_trace import Moment, RunTrace
from ..graph.snapshot import Snapshot
from .journal import Entry, What
from .recorded import scope_folder


@dataclass(frozen=True)
class Followed:
    #: By the script or test, with the rank or a number where several processes ran it.
    traces: dict[str, RunTrace]
    #: By the same names: the folder of its snapshots.
    folders: dict[str, str]
    #: For each line of the project that ran, when it first did.
    ran: dict[Source, Moment]
    #: By a snapshot's code: the `lines` of its entry, since a file holds no source lines.
    lines: dict[bytes, Sequence[tuple[str, str, str, int]]]

    def located(self, snapshot: Snapshot, code: bytes) -> Snapshot:
        """Return a parsed snapshot with the source lines that its nodes had in the run."""
        waiting: dict[tuple[str, str], deque[Source]] = defaultdict(deque)
        for module, op, file, line in self.lines.get(code, ()):
            waiting[module, op].append((file, line))
        nodes = tuple(
            replace(node, source=its.popleft()) if (its := waiting[node.module, node.op]) else node
            for node in snapshot.graph.nodes
        )
        forward = replace(snapshot.graph, nodes=nodes)
        return snapshot.with_main(replace(snapshot.main, forward=forward))


def followed(entries: Sequence[Entry]) -> Followed:
    pieces: dict[tuple[tuple[str, ...], str], list[Entry]] = defaultdict(list)
    ran: dict[Source, Moment] = {}
    for entry in entries:
        if entry.what is What.TRACE:
            pieces[entry.scope, entry.name].append(entry)
        elif entry.what is What.LINE:
            line, step, values = map(int, entry.text.split())
            moment = Moment(step, values)
            ran[entry.name, line] = min(moment, ran.get((entry.name, line), moment))
    traces, folders, seen = dict[str, RunTrace](), dict[str, str](), Counter[str]()
    for (scope, _), its in pieces.items():
        trace = RunTrace.joined(each.text for each in its)
        rank = next((each.rank for each in its if each.rank is not None), None)
        name = "::".join(scope) + ("" if rank is None else f", rank {rank}")
        if trace.has_a_model():
            seen[name] += 1
            name += "" if seen[name] == 1 else f", process {seen[name]}"
            traces[name], folders[name] = trace, scope_folder(its[0])
    return Followed(traces, folders, ran, {e.text.encode(): e.lines for e in entries if e.lines})


def paired_traces(old: Followed, new: Followed) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the old and the new name of each trace that both sides have, and the doubtful ones.

    Those are the old traces that are left over, if new ones are too: they may have been renamed.
    """
    pairs, was, now = list[tuple[str, str]](), list(old.traces), list(new.traces)
    keys: tuple[Callable[[str], str], ...] = (str, _without_file, lambda name: "")
    for key in keys:
        before = group_by(was, key)
        for common, after in group_by(now, key).items():
            if len(after) == len(before.get(common, ())) == 1:
                pairs.append((before[common][0], after[0]))
                was.remove(before[common][0])
                now.remove(after[0])
    return pairs, was if now else []


def _without_file(name: str) -> str:
    """Return a trace's test and rank, which stay the same when its file moves."""
    return "".join(re.split("::|, ", name, maxsplit=1)[1:])
