"""What a call leaves on the model and in its arguments, as "keep" nodes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn

from ...graph.gaps import COUNTER
from ...graph.node import Node
from ...graph.paths import parent_of
from ...graph.syntax import state_text
from ...graph.tags import Flag, Tags
from ...graph.values import ELLIPSIS, Make, Ref, State, Sym, Value, collect_operands
from ..distributed import world
from ..model import walk
from ..model.interface import path_text
from ..model.inventory import MISSING, Change, Inventory
from ..model.reachability import training_state
from ..model.source_code import functions_of, reads_attribute
from ..model.walk import Steps
from .dependence import varying
from .output_structure import buried_results
from .tape import Tape

#: The values written for a deleted slot, and for a changed argument that is also in the output.
REMOVED, RETURNED = "(removed)", "(changed, and returned)"


class Kept(NamedTuple):
    """An attribute or item after the call. Its owner is a module, an argument's name, or None."""

    owner: Any
    steps: Steps
    value: Value
    tags: Tags = ()

    @property
    def name(self) -> str:
        return path_text(self.owner if isinstance(self.owner, str) else "", self.steps)


def keep_left_behind(
    tape: Tape, output: Any, inventories: Sequence[Inventory], step: bool = False
) -> None:
    """Add a "keep" for each change. With `step`, skip new values that hold an optimizer."""
    changes = [change for inventory in inventories for change in inventory.changed()]
    changes = [change for change in changes if not (step and training_state({"": change.after}))]
    if not changes:
        return
    found = _with_memos(tape, _all_kept(tape, changes), changes)
    for kept in _shortened(tape, found, output, inventories):
        operands = collect_operands([kept.value], [])
        index = max((each.index for each in operands if type(each) is Ref), default=-1)
        module, calls = "", ()
        if isinstance(kept.owner, nn.Module):
            module = tape.holdings.modules[id(kept.owner)][1][0]
            last, end = tape.last_calls.get(id(kept.owner), ((), 0))
            if last and index < end:
                calls, module = last, last[-1][0]
        source = tape.nodes[index].source if index >= 0 else None
        tags = (*kept.tags, Flag.GIVEN) if isinstance(kept.owner, str) else kept.tags
        args = (kept.name, kept.value)
        tape.nodes.append(Node("keep", args, {}, None, module, calls, (), tags, source=source))


def left_in_arguments(tape: Tape, arguments: Inventory) -> list[Kept]:
    return _folded(_all_kept(tape, arguments.changed()))


def _all_kept(tape: Tape, changes: Iterable[Change]) -> list[Kept]:
    """Return what the changed slots hold, with a placeholder for each key that is data."""
    found = (kept for change in changes for kept in _slots(tape, change))
    return [kept._replace(steps=tuple(map(tape.given.key, kept.steps))) for kept in found]


def _slots(tape: Tape, change: Change) -> Iterator[Kept]:
    """Yield an entry for each tensor that a change adds or removes, or one for its plain value."""
    owner, steps, after = change.owner, change.steps, change.after
    was, now = dict(walk.tensors(change.before)), dict(walk.tensors(after))
    if isinstance(after, nn.Module) and (known := tape.holdings.modules.get(id(after))):
        yield Kept(owner, steps, state_text(known[1][0]))
        return
    for more, tensor in now.items():
        if world.active() and isinstance(tensor, nn.Parameter):  # FSDP has gathered it.
            continue
        origin = tape.known(tensor)
        if isinstance(origin, Ref):
            yield Kept(owner, (*steps, *more), origin)
        elif was.get(more) is not tensor:
            path = tape.holdings.path_of(tensor, "")
            yield Kept(owner, (*steps, *more), ELLIPSIS if path is None else State(path))
    if now:
        gone = [] if () in was else [more for more in was if more not in now]
        yield from (Kept(owner, (*steps, *more), REMOVED) for more in gone)
    elif buried := buried_results(after, tape):
        yield Kept(owner, steps, buried)
    elif was or (isinstance(owner, str) and not (steps and _attribute(steps[-1]))):
        yield Kept(owner, steps, plain_value(after, tape))
    elif not _is_private_setup(change):
        yield Kept(owner, steps, plain_value(after, tape), (_significance(tape, change),))


def keep_settings(tape: Tape, changes: Iterable[Change], outside: Any) -> None:
    """Add a "keep" for each setting that the call overwrote on an object outside the model."""
    for change in changes:
        if _significance(tape, change, outside) is Flag.SETTING:
            name = path_text("", tuple(map(tape.given.key, change.steps)))
            tape.add("keep", (name, plain_value(change.after, tape)), {}, None, (Flag.SETTING,))


def _significance(tape: Tape, change: Change, outside: Any = None) -> Flag:
    """Return SETTING for a plain value that the code reads, and NOTE for one that it only logs.

    An integer that grows is a counter. If the code reads that, it is declared as a gap.
    """
    before, after, last = change.before, change.after, change.steps[-1] if change.steps else None
    plain = isinstance(before, int | float | str | tuple | enum.Enum) or callable(before)
    name = last if type(last) is str else _attribute(last)
    if not (plain and name) or isinstance(change.owner, str) or any(walk.tensors(after)):
        return Flag.NOTE
    if not tape.given.code_reads(name) and not reads_attribute(functions_of(outside), name):
        return Flag.NOTE
    if type(before) is int and isinstance(after, int) and int.__gt__(after, before):
        tape.declare_gap(COUNTER)
        return Flag.NOTE
    return Flag.SETTING


def _attribute(step: Value) -> str:
    return str(step.items[0]) if type(step) is Make and step.kind == "attr" else ""


def _is_private(owner: Any, steps: Steps) -> bool:
    return not isinstance(owner, str) and any(_attribute(step)[:1] == "_" for step in steps)


def _is_private_setup(change: Change) -> bool:
    """Whether a private attribute is only being set up, as on a model's first call."""
    had_a_value = type(change.before) in (int, float, str) or change.before is True
    return _is_private(change.owner, change.steps) and not had_a_value


def plain_value(value: Any, tape: Tape) -> Value:
    """Return a value if it looks like a literal of the code, and `...` if it may vary by run."""
    kind = type(value)
    if value is MISSING:
        return REMOVED
    if isinstance(value, enum.Enum):
        return value.name
    if kind is torch.dtype:
        return Sym(str(value))
    if kind in (list, tuple, dict) and not value:
        return ()
    if kind in (int, float) and abs(value) < 1e9 and len(repr(value)) <= 9:
        return tape.given.key(value)  # It may be a token.
    if kind is str and len(value) <= 24 and value.isidentifier():
        return tape.given.text(value)
    return value if value is None or kind is bool else ELLIPSIS


def _with_memos(tape: Tape, found: list[Kept], changes: list[Change]) -> list[Kept]:
    """Tag as MEMO what went into an empty private slot, if every call would compute the same."""
    filled = {(id(c.owner), c.steps) for c in changes if not any(walk.tensors(c.before))}
    candidates = {
        at
        for at, (owner, steps, value, _) in enumerate(found)
        if type(value) in (Ref, State)
        and _is_private(owner, steps)
        and any((id(owner), steps[:n]) in filled for n in range(len(steps) + 1))
    }
    if not candidates:
        return found
    replaced = (tensor for change in changes for _, tensor in walk.tensors(change.before))
    paths = [path for t in replaced for path in tape.holdings.held.get(id(t), (None, ()))[1]]
    varies = varying(tape, paths)
    return [
        kept._replace(tags=(Flag.MEMO,)) if at in candidates and not varies(kept.value) else kept
        for at, kept in enumerate(found)
    ]


def _shortened(
    tape: Tape, found: list[Kept], output: Any, inventories: Sequence[Inventory]
) -> list[Kept]:
    """Leave out what the output or a parent module says already."""
    found_at = {key: at for inventory in inventories for key, at in inventory.found_at.items()}
    # For each tensor of an argument that is returned: the steps to that container, and its operand.
    shown: dict[tuple[str, Steps], Value] = {}
    for _, container in walk.matching(output, lambda item: id(item) in found_at):
        owner, steps = found_at[id(container)]
        for more, tensor in walk.tensors(container) if isinstance(owner, str) else ():
            shown[owner, (*steps, *more)] = (steps, tape.known(tensor))
    plain = (kept for kept in found if Flag.NOTE in kept.tags or Flag.SETTING in kept.tags)
    notes = {(_module_path(tape, kept.owner), *kept[1:]) for kept in plain}
    left = []
    for kept in found:
        steps, value = shown.get((kept.owner, kept.steps), ((), None))
        path = _module_path(tape, kept.owner)
        if value is not None and value == kept.value:
            left.append(Kept(kept.owner, steps, RETURNED))
        elif not (path and (parent_of(path), *kept[1:]) in notes):  # As after `self.eval()`.
            left.append(kept)
    return _folded(list(dict.fromkeys(left)))


def _module_path(tape: Tape, owner: Any) -> str | None:
    return tape.holdings.modules[id(owner)][1][0] if isinstance(owner, nn.Module) else None


def _folded(found: list[Kept]) -> list[Kept]:
    """Write one plain value in neighbouring slots, as in each layer of a cache, as a slice."""
    left: list[Kept] = []
    rows: dict[tuple[Kept, int], list[int]] = {}
    for kept in found:
        at = next((at for at, step in enumerate(kept.steps) if type(step) is int), None)
        if at is None or collect_operands([kept.value], []):
            left.append(kept)
        else:
            rows.setdefault((_with_step(kept, at, None), at), []).append(kept.steps[at])
    for (kept, at), indices in rows.items():
        for run in _consecutive(sorted(indices)):
            step = run[0] if len(run) == 1 else Sym(f"{run[0]}:{run[-1] + 1}")
            left.append(_with_step(kept, at, step))
    return left


def _with_step(kept: Kept, at: int, step: Value) -> Kept:
    return kept._replace(steps=(*kept.steps[:at], step, *kept.steps[at + 1 :]))


def _consecutive(indices: list[int]) -> Iterator[list[int]]:
    for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        yield [index for _, index in run]
