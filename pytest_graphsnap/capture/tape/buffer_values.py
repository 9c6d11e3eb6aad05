"""Decides which of the model's tensors are part of the computation, and which are state.

A buffer that the run reads is compared by its values, persistent or not: a causal mask, a rotary
table, a noise schedule. Running statistics and drawn values are state, as weights are. Some
libraries keep such a table as a frozen parameter, which is compared too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from ...graph import ops
from ...graph.digest import DRAWN
from ...graph.facts import Updates, facts
from ...graph.node import Node
from ...graph.paths import last_part, parent_of
from ...graph.traversal import ancestors, reachable
from ...graph.values import Operand, Ref, State
from ..model.source_code import is_state_by_code
from ..model.storage import overlaps
from ..pytorch import private
from ..pytorch.digests import buffer_digest
from .dependence import depending
from .node_list import NodeList

_STATISTICS = ("running_", "num_batches_tracked")
#: The fewest elements that show a frozen parameter to be computed: if evenly spaced, and if not.
_SMALLEST_EVEN_TABLE, _SMALLEST_TABLE = 4, 8


def note_buffer_values(tape: NodeList) -> None:
    """Give a digest to each persistent buffer that the run reads, unless it is a statistic."""
    holdings, state = tape.holdings, tape.holdings.state
    buffers = {
        path
        for path, entry in state.items()
        if entry.kind == "buffer" and not last_part(path).startswith(_STATISTICS)
    }
    if not buffers:
        return
    statistics = _statistics(tape.nodes)
    owners = {path: module for module, paths in holdings.modules.values() for path in paths}
    for tensor, paths in _only_read(tape, buffers):
        if not statistics.isdisjoint(map(State, paths)):
            continue
        own = [path for path in paths if path in buffers]
        learned = any(_is_state(owners[parent_of(path)], last_part(path), tensor) for path in own)
        digest = DRAWN if learned else buffer_digest(tensor)
        state.update({path: replace(state[path], digest=digest) for path in own})


def note_frozen_tables(tape: NodeList) -> None:
    """Give a digest to each frozen parameter that the run reads, and that may be a table.

    Noise, or one number throughout, is how a weight begins. It is noted as state, so that a table
    which is no longer filled in does not pass.
    """
    state = tape.holdings.state
    frozen = {path for path, entry in state.items() if entry.frozen and may_name_a_table(path)}
    if not frozen:
        return
    for tensor, paths in _only_read(tape, frozen):
        digest = buffer_digest(tensor)
        is_even = digest and digest.form == "values"
        if digest and tensor.numel() >= (_SMALLEST_EVEN_TABLE if is_even else _SMALLEST_TABLE):
            digest = DRAWN if digest.is_filled else digest
            state.update({path: replace(state[path], digest=digest) for path in paths})


def may_name_a_table(path: str) -> bool:
    """Whether a frozen parameter may be a computed table. A layer's weight or bias never is."""
    name = last_part(path)
    return "weight" not in name and "bias" not in name


def note_updated_constants(tape: NodeList) -> None:
    """Treat a plain tensor that the run updates from weights or inputs as state.

    That is a moving average, or a cache. Only a number that fills all of it is still compared.
    """
    state = tape.holdings.state
    # Finding which writes depend on weights is slow, so first ask if any reaches the model at all.
    if not tape.digested or not any(type(leaf) is State for leaf in updated_leaves(tape.nodes)):
        return
    updated = updated_leaves(tape.nodes, learned_on=tape)
    changed = (paths for t, paths in tape.holdings.held.values() if tape.may_have_changed(t))
    for path in (path for paths in changed for path in paths if State(path) in updated):
        if (digest := state[path].digest) and digest.form != "scratch" and path not in tape.filled:
            state[path] = replace(state[path], digest=DRAWN)


def branches_on_counter(tape: NodeList) -> bool:
    """Return whether the run branches on an integer buffer that it also updates."""
    state = tape.holdings.state
    buffers = (path for path, entry in state.items() if entry.kind == "buffer")
    counters = {State(path) for path in buffers if "int" in getattr(state[path].type, "dtype", "")}
    tests = [at for at, node in enumerate(tape.nodes) if node.op == "branch"] if counters else []
    read = {operand for at in ancestors(tape.nodes, tests) for operand in tape.nodes[at].operands}
    return bool(counters & read) and not updated_leaves(tape.nodes).isdisjoint(counters & read)


def updated_leaves(nodes: Sequence[Node], learned_on: NodeList | None = None) -> set[Operand]:
    """Return the operands that are written to in place, and those that they are views of.

    With `learned_on`, only writes of what depends on that tape's weights or inputs count.
    """
    writes = ops.writes_in(nodes, range(len(nodes)))
    if writes and learned_on:
        depends = depending(learned_on)
        sources = {at: set(nodes[at].operands).difference(writes[at]) for at in writes}
        writes = {at: writes[at] for at in writes if any(map(depends, sources[at]))}

    def bases(operand: Operand) -> list[Operand]:
        return ops.aliased(nodes[operand.index]) if type(operand) is Ref else []

    return set(reachable((target for targets in writes.values() for target in targets), bases))


def _only_read(tape: NodeList, among: set[str]) -> Iterator[tuple[torch.Tensor, list[str]]]:
    """Yield each tensor at these paths that the run reads and never writes, with all its paths.

    To read or write a view that the model holds is to do so to the buffer that it lies in.
    """
    held = tape.holdings.held.values()
    others = (each for each in held if type(each[0]) is not nn.Parameter)
    owners = {path: shared.path for path, shared, _ in overlaps(tape.holdings.state, others)}
    read = {o.path for node in tape.nodes for o in node.operands if type(o) is State}
    read = read.union(owners[path] for path in owners if path in read) & among
    updated = updated_leaves(tape.nodes) if read else set()
    updated |= {State(owners[path]) for path in owners if State(path) in updated}
    for tensor, paths in held:
        if read.isdisjoint(paths):
            continue
        if updated.isdisjoint(map(State, paths)) or not tape.may_have_changed(tensor):
            yield tensor, paths


def _statistics(nodes: Sequence[Node]) -> set[Operand]:
    """Return what the norms with running statistics read, in eval mode too."""
    norms = (node for node in nodes if facts(node.op).updates is Updates.STATISTICS_IF_TRAINING)
    return {operand for node in norms for operand in node.operands}


def _is_state(owner: nn.Module, name: str, tensor: torch.Tensor) -> bool:
    """Return whether a buffer is replaced by the run, or learned or drawn by its module's code."""
    parameters, buffers, _, _ = private.registered(owner)
    # Pruning and spectral norm keep `weight_mask` and `weight_u` beside `weight_orig`.
    of_a_weight = name.rpartition("_")[0] + "_orig" in parameters
    replaced = name not in buffers or buffers[name] is not tensor
    return replaced or of_a_weight or is_state_by_code(type(owner), name)
