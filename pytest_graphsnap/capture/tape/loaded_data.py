"""Makes inputs of the tensors that a call loads for itself, so that no batch is written out.

A leaf is a tensor that no recorded operation made, and `data_leaves.py` says which leaves are data.
In a call that loads data, a leaf that could be data or a constant is stored as a fingerprint.

A tensor from outside the model that the run updates is state, and becomes an input too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from ...graph.digest import Digest
from ...graph.model import Argument
from ...graph.names import RESERVED, Namer, identifier
from ...graph.node import Node
from ...graph.paths import within
from ...graph.placeholders import TOKENS_READ, fingerprinted
from ...graph.tags import Flag
from ...graph.traversal import producers, without
from ...graph.values import Ref, State
from ..model.interface import Interface, path_text
from .batch_flow import BatchFlow, whole
from .buffer_values import updated_leaves
from .data_leaves import Leaves
from .tape import Tape


def keep_data_out(
    tape: Tape, joint: Tape | None, interface: Interface, step: bool, read_numbers: bool
) -> list[Argument]:
    """Edit finished tapes in place, so that they hold no data. Return the new keyword arguments.

    Data and updated tensors from outside become inputs, and leaves in doubt become hashes.
    `step` says that the call is a training step, and `read_numbers` that it read any into Python.
    """
    plain_module = isinstance(interface.model, nn.Module) and not step
    held = [] if plain_module else _held_outside_modules(tape)
    if not (held or read_numbers or _may_have_loaded(tape, plain_module)):
        return []
    flow = BatchFlow(tape)
    leaves = Leaves(flow, held, plain_module, step)
    data = leaves.data()
    namer = Namer(RESERVED, (argument.name for argument in interface.arguments))
    arguments, replaced = [], {}
    batches, states = {leaf.index for leaf in data if type(leaf) is Ref}, _updated_outside(tape)
    for index in sorted(batches | states):
        steps, word = tape.outside.origins[index].argument, "state" if index in states else "data"
        name = namer(identifier(path_text(word, steps)).strip("_") if steps else word)
        arguments.append(Argument(name, keyword=True))
        replaced[index] = Node("input", (name,), {}, tape.nodes[index].type, tags=(Flag.DATA,))
    for index in leaves.in_doubt(data):
        replaced.setdefault(index, fingerprinted(tape.nodes[index]))
    for path in (leaf.path for leaf in data if type(leaf) is State):
        tape.holdings.state[path] = replace(tape.holdings.state[path], digest=Digest("scratch"))
    if joint:
        for index, twin in _in_joint(tape, joint):
            if index in replaced:
                joint.nodes[twin] = _in_place_of(joint.nodes[twin], replaced[index])
    for index, node in replaced.items():
        tape.nodes[index] = _in_place_of(tape.nodes[index], node)
    _hide_read_tokens(flow)
    return arguments


def _may_have_loaded(tape: Tape, plain_module: bool) -> bool:
    """Return whether the flow is worth working out. Most modules make only their own constants."""
    origins = tape.outside.origins
    if not plain_module or not origins:
        return bool(origins)
    return tape.given.has_raw_data or any(
        origin.argument
        or origin.in_loader
        or not origin.in_module
        or Flag.GLOBAL in tape.nodes[at].tags
        for at, origin in origins.items()
    )


def _updated_outside(tape: Tape) -> set[int]:
    """Return the tensors from outside the model that the run updates, such as an average's."""
    origins = tape.outside.origins.items()
    outside = {at: origin for at, origin in origins if Flag.GLOBAL in tape.nodes[at].tags}
    written = updated_leaves(tape.nodes, learned_on=tape) if outside else set()
    written -= set(map(Ref, tape.outside.unwritten()))
    return {at for at, origin in outside.items() if origin.replaced or Ref(at) in written}


def _in_place_of(leaf: Node, new: Node) -> Node:
    if new.op == "input":
        return replace(new, uid=leaf.uid, source=leaf.source)
    return leaf.calling(new.op, *new.args)


def _held_outside_modules(tape: Tape) -> list[State]:
    """Return the constants that were read from an object that is no module, such as a trainer."""
    roots = tape.holdings.roots
    return [State(path) for path in tape.digested if not any(within(path, root) for root in roots)]


def _in_joint(tape: Tape, joint: Tape) -> Iterator[tuple[int, int]]:
    """Yield the index of each leaf, and that of its node in the joint graph.

    Where the two were not linked as they were made, leaves of equal values are paired in order.
    """
    waiting = defaultdict(list)
    for at in joint.outside.origins:
        waiting[joint.nodes[at].args, joint.nodes[at].type].append(at)
    for index, origin in tape.outside.origins.items():
        equal = waiting[tape.nodes[index].args, tape.nodes[index].type]
        twin = equal[0] if origin.in_joint is None and equal else origin.in_joint
        if twin in equal:
            equal.remove(twin)
        if twin is not None:
            yield index, twin


def _hide_read_tokens(flow: BatchFlow) -> None:
    """Replace the `expect` nodes that would write tokens out by one gap for each read.

    An integer that Python reads is normally stored, since it may steer the run. It counts as a
    token if an embedding looks it up, or if it is in a `.tolist()` after the model's last layer.
    """
    nodes, tape = flow.nodes, flow.tape
    pins = defaultdict(list)
    for at, node in enumerate(nodes):
        if node.op == "expect" and type(node.args[1]) is int:
            pins[producers(node)[0]].append(at)
    looked_up = (flow.sources(each) for each in flow.layer_inputs() if flow.is_integer(each))
    tokens = set().union(*looked_up) if pins else set()
    for read, places in pins.items():
        node = nodes[read]
        if node.op not in ("Tensor.tolist", "Tensor.item"):
            continue
        viewed = flow.bases(node.operands[0])
        last = node.op == "Tensor.tolist" and read in flow.learned and read > flow.layers[-1]
        if last or not tokens.isdisjoint(map(whole, viewed)):
            gap = nodes[places[0]].calling("escape", TOKENS_READ, node.args[0])
            tape.nodes[:] = without(nodes, set(places))
            tape.nodes[places[0]] = gap
