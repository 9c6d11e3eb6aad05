"""Sorts the leaves of a tape into data, constants, and those in doubt.

A leaf is a tensor that no recorded operation made. It is a constant, whose values are compared,
unless its origin or its role shows it to be data:

- it was made of a list or an array among the arguments, or in a DataLoader;
- it is what the model is run on, in a call that is given no tensor for that;
- it is the target of a loss that is computed outside the model;
- it comes with such a batch, as a mask does: it has the batch's leading sizes, or the same call
  made it.

A plain pattern, such as all ones or `arange`, is never data by its role alone. A leaf is never
data if it is *typed out*, with its values in the source: `torch.tensor([1, 2])`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...graph.node import Node
from ...graph.tags import Flag
from ...graph.traversal import descendants
from ...graph.values import Make, Operand, Ref, State, Value, collect_operands
from ..pytorch.value_patterns import is_plain_pattern
from .batch_flow import BatchFlow
from .leaf_origins import LeafOrigin
from .outside_tensors import LARGE


class Leaves:
    def __init__(
        self, flow: BatchFlow, held: Sequence[State], plain_module: bool, step: bool
    ) -> None:
        """`held` are the tensors of objects that are not modules, such as a trainer."""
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
        """Return the leaves that are data, by the rules at the top of this file."""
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
        possible_targets = outside_modules if input_reaches_a_layer else loadable
        for operand in flow.targets(self._step):
            found |= self._batch_behind(operand, possible_targets)
        return found

    def _loadable(self, outside_modules: set[Operand]) -> set[Operand]:
        """Return the candidates for data. Each counts as data only if it feeds a layer."""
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
            behind = {frozenset(flow.sources(part) & loadable) for part in parts}
            if len(behind - {frozenset()}) > 1:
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
