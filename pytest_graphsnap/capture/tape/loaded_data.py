"""Makes inputs of the tensors that a call loads for itself, so that no batch is written out.

A leaf is a tensor that no recorded operation made. It is a constant, whose values are compared,
unless its origin or its role shows it to be data:

- it was made of a list or an array among the arguments, or in a DataLoader;
- it is what the model is run on, in a call that is given no tensor for that;
- it is the target of a loss that is computed outside the model;
- it comes with such a batch, as a mask does: it has the batch's leading sizes, or the same call
  made it.

A plain pattern, such as all ones or `arange`, is never data by its role alone. A leaf is never
data if it is *typed out*, with its values in the source: `torch.tensor([1, 2])`.

A tensor from outside the model that the run updates is state, and becomes an input too.

In a call that does load data, a leaf that could be either is stored as a fingerprint.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from torch import nn

from ...graph import ops
from ...graph.digest import Digest
from ...graph.facts import facts
from ...graph.model import Argument
from ...graph.names import RESERVED, Namer, identifier
from ...graph.node import Node
from ...graph.paths import within
from ...graph.placeholders import TOKENS_READ, fingerprinted
from ...graph.tags import Flag
from ...graph.traversal import descendants, producers, reachable, without
from ...graph.values import Make, Operand, Ref, State, Value, collect_operands
from ..model.interface import Interface, path_text
from ..pytorch.value_patterns import is_plain_pattern
from .buffer_values import updated_leaves
from .leaf_origins import LeafOrigin
from .outside_tensors import LARGE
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
    flow = _Flow(tape)
    leaves = _Leaves(flow, held, plain_module, step)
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


class _Flow:
    """How a batch moves through a tape's nodes before it meets a weight."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.nodes = tape, tape.nodes
        state = tape.holdings.state
        #: The nodes that read a parameter, and all that is computed from those.
        self.layers = [
            at
            for at, node in enumerate(self.nodes)
            if any(type(o) is State and state[o.path].kind == "param" for o in node.operands)
        ]
        self.learned = descendants(self.nodes, self.layers)
        self.users: dict[Operand, list[int]] = defaultdict(list)
        #: What is written into a tensor, as by `padded[i, :n] = tokens`.
        self._fillings: dict[Operand, list[Operand]] = defaultdict(list)
        for at, node in enumerate(self.nodes):
            for operand in node.operands:
                self.users[_whole(operand)].append(at)
            if node.op in ("setitem", "Tensor.copy_"):
                for base in self.bases(node.operands[0]):
                    self._fillings[base] += collect_operands(node.args[-1:], [])

    def shape(self, operand: Operand) -> tuple[int | None, ...] | None:
        return getattr(self.tape.type_of(operand), "shape", None)

    def bases(self, operand: Operand) -> Iterator[Operand]:
        """Yield an operand, and each tensor that it is a view of."""

        def viewed(each: Operand) -> list[Operand]:
            if isinstance(each, State) or not ops.is_view(self.nodes[each.index].op):
                return []
            return self.nodes[each.index].operands[:1]

        return reachable([operand], viewed)

    def carried(self, node: Node) -> list[Operand]:
        """Return the operands whose rows become the rows of a node's result.

        They are its first argument or, if it broadcasts, those that have the result's shape.
        """
        first = collect_operands(node.args[:1], [])
        if facts(node.op).shape_only:
            return []
        if not facts(node.op).broadcasts:
            return first
        return [each for each in collect_operands(node.args, []) if self.shape(each) == node.shape]

    def sources(self, operand: Operand) -> set[Operand]:
        """Return an operand, and all that its batch has passed through."""

        def before(each: Operand) -> list[Operand]:
            if isinstance(each, State) or each.index in self.learned:
                return []
            parts = [*self.carried(self.nodes[each.index]), *self._fillings.get(each, ())]
            return list(map(_whole, parts))

        return set(reachable([_whole(operand)], before))

    def is_broadcast(self, leaf: Operand) -> bool:
        """Return whether a leaf, or a view of it, is spread over a batch as a mean is."""

        def views(each: Operand) -> Iterator[Operand]:
            return (Ref(at) for at in self.users[each] if ops.is_view(self.nodes[at].op))

        return any(
            each not in map(_whole, self.carried(self.nodes[at]))
            for each in reachable([leaf], views)
            for at in self.users[each]
            if self.nodes[at].op not in ops.SINKS and not facts(self.nodes[at].op).shape_only
        )

    def layer_inputs(self) -> Iterator[Operand]:
        """Yield what each layer is run on: the indices of an embedding, the rows of a linear."""
        for node in map(self.nodes.__getitem__, self.layers):
            rows = node.operands[1:] if node.op == "getitem" else self.carried(node)
            yield from (each for each in rows if self.shape(each))

    def targets(self, step: bool) -> Iterator[Operand]:
        """Yield what each loss holds a prediction against. In a step, `a - b` counts as one.

        What is the same for all rows, such as a prior, is left out.
        """
        return (each for each in self._compared(step) if not self._is_expanded(each))

    def _is_expanded(self, operand: Operand) -> bool:
        *_, base = self.bases(operand)
        held, shown = (prod(filter(None, self.shape(each) or ())) for each in (base, operand))
        return held < shown

    def _compared(self, step: bool) -> Iterator[Operand]:
        """Yield both sides of each loss, except a float one of lower rank, which is broadcast."""
        for node in map(self.nodes.__getitem__, self.learned):
            if facts(node.op).loss:
                pair = collect_operands(node.args[:2], [])
                rank = max((len(self.shape(each) or ()) for each in pair), default=0)
                yield from (
                    each
                    for each in pair
                    if self.is_integer(each) or len(self.shape(each) or ()) == rank
                )
            elif step and ops.base_name(node.op) == "sub" and node.shape:
                yield from self.carried(node)

    def is_integer(self, operand: Operand) -> bool:
        return "int" in getattr(self.tape.type_of(operand), "dtype", "")


def _whole(operand: Operand) -> Operand:
    return Ref(operand.index) if type(operand) is Ref and operand.item else operand


class _Leaves:
    """Sorts a tape's leaves into data, constants, and those in doubt."""

    def __init__(self, flow: _Flow, held: Sequence[State], plain_module: bool, step: bool) -> None:
        self._flow, self._held, self._plain_module, self._step = flow, held, plain_module, step
        #: Leaves that are combined with each other, as `x + table`, before they reach a layer.
        self._mixed: set[Operand] = set()
        nodes = flow.nodes
        self._origins: dict[Operand, LeafOrigin] = {
            Ref(index): origin
            for index, origin in flow.tape.outside.origins.items()
            if _holds_values(nodes[index])
        }

    def data(self) -> set[Operand]:
        """Return the leaves that their origin, their role or their company shows to be data."""
        found = {leaf for leaf in self._by_role() if not self._is_pattern(leaf)}
        for leaf, origin in self._origins.items():
            if origin.argument or (origin.in_loader and not self._flow.is_broadcast(leaf)):
                found.add(leaf)
        found = {leaf for leaf in found if not self._is_typed_out(leaf)}
        return found | set(self._companions(found))

    def _by_role(self) -> set[Operand]:
        """Return the leaves that the layers are run on, and the targets of losses."""
        flow = self._flow
        inputs = [at for at, node in enumerate(flow.nodes) if node.op == "input"]
        input_reaches_a_layer = not descendants(flow.nodes, inputs).isdisjoint(flow.layers)
        outside_modules: set[Operand] = {*self._held}
        outside_modules.update(leaf for leaf, o in self._origins.items() if not o.in_module)
        loadable = self._loadable(outside_modules)
        found: set[Operand] = set()
        for operand in flow.layer_inputs():
            if not input_reaches_a_layer or (flow.is_integer(operand) and flow.tape.given.has_text):
                found |= self._batch_behind(operand, loadable)
        for operand in flow.targets(self._step):
            found |= self._batch_behind(
                operand, outside_modules if input_reaches_a_layer else loadable
            )
        return found

    def _loadable(self, outside_modules: set[Operand]) -> set[Operand]:
        """Return the leaves that the call could have loaded, if they turn out to feed a layer."""
        if self._flow.tape.given.has_raw_data:
            return {*self._held, *self._origins}
        if self._plain_module:
            return set()
        # A tensor that a function hands to its model is first seen inside that module's call.
        return outside_modules | set(filter(self._is_global, self._origins))

    def _companions(self, batch: set[Operand]) -> Iterator[Operand]:
        """Yield the leaves that come with a batch, as its mask and its samples' weights do.

        Such a leaf has the batch's first two sizes. The first is enough if the line that made the
        batch made it too, or if it was made in a DataLoader and is not broadcast.
        """
        flow = self._flow
        shapes = {flow.shape(leaf) or () for leaf in batch}
        calls = {self._origins[leaf].call for leaf in batch if self._is_made(leaf)}
        for leaf, origin in self._origins.items():
            shape = flow.shape(leaf)
            if not shape or origin.in_module or leaf in self._mixed or self._is_typed_out(leaf):
                continue
            sizes = self._sizes_to_share(leaf, origin.call in calls)
            if sizes and len(shape) >= sizes and shape[:sizes] in {s[:sizes] for s in shapes}:
                yield leaf

    def _sizes_to_share(self, leaf: Operand, on_the_batchs_line: bool) -> int | None:
        """Return how many leading sizes a leaf must share with the batch; None for a table."""
        same_line = self._is_made(leaf) and on_the_batchs_line
        in_loader = self._is_made(leaf) and self._origins[leaf].in_loader
        if not (same_line or in_loader) and self._is_pattern(leaf):
            return None
        return 1 if same_line or (in_loader and not self._flow.is_broadcast(leaf)) else 2

    def _batch_behind(self, operand: Operand, loadable: set[Operand]) -> set[Operand]:
        """Return the `loadable` leaves that an operand's rows come from.

        If it combines different ones, as `x + table` does, nothing says which is the batch. Then
        note them all as mixed, and return none.
        """
        flow = self._flow
        sources = flow.sources(operand)
        for node in (flow.nodes[each.index] for each in sources if type(each) is Ref):
            parts = flow.carried(node)
            if len(parts) < 2 or parts == collect_operands(node.args[:1], []):
                continue
            if (
                len({frozenset(flow.sources(part) & loadable) for part in parts} - {frozenset()})
                > 1
            ):
                self._mixed |= sources & loadable
                return set()
        return sources & loadable

    def in_doubt(self, data: set[Operand]) -> Iterator[int]:
        """Yield the index of each leaf that may be data or a constant.

        It has a batch's leading sizes, is used whole outside a module, or is mixed with another.
        """
        if not (data or self._mixed):
            return
        flow = self._flow
        batches = [flow.shape(leaf) or () for leaf in data]
        for leaf, origin in self._origins.items():
            shape = flow.shape(leaf)
            if isinstance(leaf, State) or leaf in data or not shape or self._is_pattern(leaf):
                continue
            if flow.nodes[leaf.index].op != "torch.tensor":
                continue
            like_a_batch = any(batch[: len(shape)] == shape for batch in batches)
            used_whole = not origin.in_module and not flow.is_broadcast(leaf)
            if (like_a_batch or used_whole or leaf in self._mixed) and not origin.is_typed_out():
                yield leaf.index

    def _is_global(self, leaf: Operand) -> bool:
        return type(leaf) is Ref and Flag.GLOBAL in self._flow.nodes[leaf.index].tags

    def _is_made(self, leaf: Operand) -> bool:
        """Return whether the call itself made a leaf, as by `torch.tensor`."""
        return type(leaf) is Ref and not self._is_global(leaf)

    def _is_typed_out(self, leaf: Operand) -> bool:
        return self._is_made(leaf) and self._origins[leaf].is_typed_out()

    def _is_pattern(self, leaf: Operand) -> bool:
        if isinstance(leaf, State):
            return False
        node = self._flow.nodes[leaf.index]
        return node.op == "torch.tensor" and is_plain_pattern(_as_lists(node.args[0]))


def _as_lists(literal: Value) -> object:
    return list(map(_as_lists, literal.items)) if type(literal) is Make else literal


def _holds_values(leaf: Node) -> bool:
    return leaf.op == "torch.tensor" or (leaf.op == "gap" and leaf.args[0] == LARGE)


def _hide_read_tokens(flow: _Flow) -> None:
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
        if last or not tokens.isdisjoint(map(_whole, viewed)):
            gap = nodes[places[0]].calling("escape", TOKENS_READ, node.args[0])
            tape.nodes[:] = without(nodes, set(places))
            tape.nodes[places[0]] = gap
