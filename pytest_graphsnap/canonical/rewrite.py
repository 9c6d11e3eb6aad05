"""Applies rules to a graph and removes what is left unused."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from ..graph import ops
from ..graph.memory import Memory
from ..graph.model import Entry
from ..graph.modes import CUSTOM_GRAD, NO_GRAD
from ..graph.node import Node
from ..graph.tags import Collective
from ..graph.types import TensorType, Type, part_of
from ..graph.values import Operand, Ref, State, Value

#: Returns a better node, or an operand to use in place of the node, or None to leave it.
Rule = Callable[[Node, "Draft"], Node | Operand | None]

#: Read their operand's strides, so a copy made earlier only to lay it out must stay.
_STRIDED = ops.words("as_strided as_strided_ view view_as_complex view_as_real set_ resize_ gap")
#: Choose their kernel, and so their rounding, by whether the channels come last.
_BY_LAYOUT = ("conv", "pool", "batch_norm", "group_norm", "instance_norm", "interpolate")
#: Lay their result out the same way whatever their operands' strides.
FRESH = ops.words("linear matmul mm bmm addmm baddbmm embedding layer_norm contiguous")
_MOST_STEPS = 20
_LOOKUPS = {"users", "_strided"}


class Rules:
    """A table of rules by operation."""

    def __init__(self, *bases: Rules) -> None:
        self._bases = bases
        self._own: list[tuple[Callable[[str], bool], Rule]] = []
        self._by_op: dict[str, list[Rule]] = {}

    def on(self, names: str) -> Callable[[Rule], Rule]:
        """Register a rule for the operations whose full names are listed."""
        return self.where(ops.words(names).__contains__)

    def where(self, applies: Callable[[str], bool]) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self._own.append((applies, rule))
            return rule

        return register

    def __getitem__(self, op: str) -> list[Rule]:
        if op not in self._by_op:
            inherited = [rule for base in self._bases for rule in base[op]]
            self._by_op[op] = inherited + [rule for applies, rule in self._own if applies(op)]
        return self._by_op[op]


class Draft:
    """A graph under rewriting. Nodes keep their indices; `sequence` is the order they run in."""

    def __init__(self, nodes: Sequence[Node], state: Mapping[str, Entry]) -> None:
        self.nodes = list(nodes)
        self.state = state
        self.sequence = list(range(len(nodes)))
        self.memory = Memory(self.nodes, state, self.sequence)
        #: Whether rules may merge nodes of different modules, which would spoil folding.
        self.across_modules = False
        #: Whether something else, a joint graph, shows what autograd.Functions do to gradients.
        self.gradients_shown = False
        #: The index of the node that the rules are looking at.
        self.index = 0
        self._before = self.memory
        self._emitted: list[int] = []
        self._held_back = False
        #: Whether something changes a tensor's shape in place, as `unsqueeze_` does.
        self._restrides = any(
            ops.base_name(self.nodes[index].op).rstrip("_") in ops.RESTRIDING
            for index in self.memory.writes
        )

    # What rules may ask and do.

    def type_of(self, value: Value) -> Type:
        if type(value) is Ref:
            result = self.nodes[value.index].type
            return part_of(result, value.item) if value.item else result
        entry = self.state.get(value.path) if type(value) is State else None
        return entry.type if entry else None

    def tensor(self, value: Value) -> TensorType | None:
        result = self.type_of(value)
        return result if type(result) is TensorType else None

    def feeder(self, node: Node, *names: str) -> Node | None:
        """Return the producer of a node's first operand, if it is a `names` to merge with."""
        source = node.args[0] if node.args else None
        if type(source) is not Ref or source.item:
            return None
        before = self.nodes[source.index]
        near = self.across_modules or before.module == node.module
        plain = before.op in names and before.modes == node.modes and not before.tagged(Collective)
        if not (plain and near):
            return None
        # A reshape that may copy would hide a write from, or show one to, what it was made of.
        sure = not self._restrides and (
            before.op != "torch.reshape" or self._only_unit_axes(before)
        )
        return before if sure or not self.mutated(source) else None

    def _only_unit_axes(self, reshape: Node) -> bool:
        source = self.tensor(reshape.args[0])
        shapes = (source.shape if source else (None,), reshape.shape or ())
        before, after = ([size for size in shape if size != 1] for shape in shapes)
        return before == after

    def bypass(self, node: Node) -> Operand | None:
        """Return the operand of a node that changes nothing, unless it changes gradients."""
        source = node.args[0]
        if type(source) not in (Ref, State) or node.tagged(Collective):
            return None
        if self._restrides and self.mutated(source):
            return None
        if CUSTOM_GRAD in node.modes and not self.gradients_shown and self._is_all_of_it(source):
            return None
        if NO_GRAD in node.modes and type(node.type) is TensorType and node.type.differentiable:
            stopped = type(source) is Ref and NO_GRAD in self.nodes[source.index].modes
            if not (stopped or self._only_read_without_grad):
                self._held_back = True
                return None
        return source  # type: ignore[no-any-return]

    def _is_all_of_it(self, source: Operand) -> bool:
        """Whether the current node is all that shows of an autograd.Function and its gradient."""
        near = [*self.users.get(self.index, ()), *([source.index] if type(source) is Ref else [])]
        return not any(CUSTOM_GRAD in self.nodes[index].modes for index in near)

    def mutated(self, operand: Operand | None = None) -> bool:
        """Whether anything writes to the operand's storage; by default, the current node's."""
        return self._before.mutated(operand or Ref(self.index))

    @property
    def strides_matter(self) -> bool:
        matter = self.index in self._strided
        self._held_back = self._held_back or matter
        return matter

    def emit(self, node: Node, result: Type) -> Ref:
        """Add a node just before the current one."""
        self.nodes.append(replace(node, type=result, tags=()))
        self._emitted.append(len(self.nodes) - 1)
        return Ref(len(self.nodes) - 1)

    @cached_property
    def users(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for index in self.sequence:
            for ref in ops.value_refs(self.nodes[index]):
                found.setdefault(ref.index, []).append(index)
        return found

    @property
    def _only_read_without_grad(self) -> bool:
        return all(NO_GRAD in self.nodes[u].modes for u in self.users.get(self.index, ()))

    @cached_property
    def _strided(self) -> set[int]:
        found: set[int] = set()
        for index in reversed(self.sequence):
            node = self.nodes[index]
            name = ops.base_name(node.op)
            if name in ("view", "reshape", "flatten") and "dtype" not in node.kwargs:
                # A write through a reshape reaches its source only if the strides allow a view.
                reads = self.mutated(Ref(index)) or (name == "view" and not _spelled(node))
            else:
                reads = _reads_strides(node.op) or ops.draws(node)
            if reads or (index in found and name not in FRESH):
                found.update(ref.index for ref in ops.value_refs(node))
        return found

    # The passes.

    def simplify(self, rules: Rules) -> None:
        """Apply the rules until none has anything left to do."""
        if self.memory.writes:
            self.prune()
        for _ in range(_MOST_STEPS):
            wrote, size = bool(self.memory.writes), len(self.nodes)
            changed = self._apply(rules)
            consulted = wrote or len(self.nodes) > size or self._held_back
            self.prune()
            # A rule that asked about other nodes may answer otherwise now that some are gone.
            if not (changed and consulted):
                return

    def _apply(self, rules: Rules) -> bool:
        nodes, changed = self.nodes, False
        gone: dict[int, Operand] = {}
        self._before, self._emitted, self._held_back = self.memory, [], False

        def swap(operand: Operand) -> Operand:
            if type(operand) is not Ref or operand.index not in gone:
                return operand
            new = gone[operand.index]
            return Ref(new.index, new.item + operand.item) if type(new) is Ref else new

        for index in self.sequence:
            node = nodes[index]
            for operand in node.operands if gone else ():
                if type(operand) is Ref and operand.index in gone:
                    node = node.rewired(swap)
                    break
            self.index = index
            result = self._settle(node, rules) if rules[node.op] else node
            changed = changed or result is not node
            if type(result) is Node:
                nodes[index] = result
                self._emitted.append(index)
            else:
                gone[index] = result  # type: ignore[assignment]
        self.sequence = self._emitted
        if self.memory.writes:
            self.memory = Memory(nodes, self.state, self.sequence)
        return changed

    def _settle(self, node: Node, rules: Rules) -> Node | Operand:
        for _ in range(_MOST_STEPS):
            for rule in rules[node.op]:
                try:
                    result = rule(node, self)
                except (TypeError, ValueError, LookupError, ArithmeticError):
                    # A stored file can hold any call, also one that torch would refuse. No rule
                    # applies to that, and it is compared as it stands.
                    continue
                if type(result) is Node:
                    node = result
                    break
                if result is not None:
                    return result
            else:
                break
        return node

    def prune(self) -> None:
        """Remove the nodes that no output, check or effect depends on."""
        nodes, memory = self.nodes, self.memory
        read: set[Hashable] = memory.outside() if memory.writes else set()
        live: set[int] = set()
        for index in reversed(self.sequence):
            node = nodes[index]
            if not (
                index in live
                or node.op in ops.SINKS
                or ops.ordered(node)
                or any(memory.storage(o) in read for o in memory.writes.get(index, ()))
            ):
                continue
            live.add(index)
            for operand in node.operands:
                if type(operand) is Ref:
                    live.add(operand.index)
                if memory.writes:
                    read.add(memory.storage(operand))
        self.sequence = [index for index in self.sequence if index in live]
        self.memory = Memory(nodes, self.state, self.sequence, bool(memory.writes))
        for lookup in _LOOKUPS:
            self.__dict__.pop(lookup, None)


@lru_cache(maxsize=4096)
def _reads_strides(op: str) -> bool:
    name = ops.base_name(op)
    picks_kernel = any(word in name for word in _BY_LAYOUT)
    return name in _STRIDED or picks_kernel or (op.startswith("torch.ops.") and name not in FRESH)


def _spelled(node: Node) -> bool:
    """Whether a view's shape is known well enough for it to become a reshape."""
    return node.shape is not None and node.shape.count(None) < 2
