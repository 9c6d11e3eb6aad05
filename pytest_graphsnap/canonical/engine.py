"""Tables of rules, and the loop that applies one to a draft."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from ..errors import GraphsnapError
from ..graph.node import Node
from ..graph.syntax import call_text
from ..graph.values import Operand, Ref
from .draft import Draft

#: Returns a better node, or an operand to use in place of the node, or None to leave it.
#:
#: A stored file can hold any call, also one that torch would refuse. So a rule checks the form of
#: what it reads, and leaves any other call to be compared as it stands. It never raises.
Rule = Callable[[Node, Draft], Node | Operand | None]

#: Bounds the rewrites of one node, and the passes over a graph, should two rules undo each other.
_MOST_STEPS = 20


class RuleError(GraphsnapError):
    """A rule raised, which is a bug in the rule."""

    def __init__(self, rule: Rule, node: Node, cause: Exception) -> None:
        call = call_text(node, lambda _: "_")[:200]
        line = f" ({node.source[0]}:{node.source[1]})" if node.source else ""
        super().__init__(
            f"the rule `{rule.__name__}` failed on `{call}` in {node.module or 'the model'}{line}: "
            f"{cause!r}. This is a bug in pytest-graphsnap; please report it with this message."
        )


class Rules:
    """A table of rules by operation.

    A rule that is registered with `args=` sees only calls with that many positional arguments.
    """

    def __init__(self, *bases: Rules) -> None:
        self._bases = bases
        self._own: list[tuple[Callable[[str], bool], Rule, int | None]] = []
        self.by_op = lru_cache(maxsize=4096)(self._for_op)

    def on(self, names: str, args: int | None = None) -> Callable[[Rule], Rule]:
        """Register a rule for the operations whose full names are listed."""
        return self.where(frozenset(names.split()).__contains__, args)

    def where(
        self, applies: Callable[[str], bool], args: int | None = None
    ) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self._own.append((applies, rule, args))
            return rule

        return register

    def rewrite(self, node: Node, draft: Draft) -> Node | Operand:
        """Apply the rules to one node until none has anything left to do."""
        for _ in range(_MOST_STEPS):
            for rule, args in self.by_op(node.op):
                if args is not None and len(node.args) != args:
                    continue
                try:
                    result = rule(node, draft)
                except Exception as error:
                    raise RuleError(rule, node, error) from error
                if type(result) is Node:
                    node = result
                    break
                if result is not None:
                    return result
            else:
                break
        return node

    def _for_op(self, op: str) -> list[tuple[Rule, int | None]]:
        inherited = [entry for base in self._bases for entry in base.by_op(op)]
        return inherited + [(rule, args) for applies, rule, args in self._own if applies(op)]


def simplify(draft: Draft, rules: Rules, new: Rules | None = None) -> None:
    """Apply the rules until none has anything left to do, and remove what is left unused.

    Pass `new` if the draft is already simplified under the other rules. Only `new` is then tried,
    until one of its rules changes something.
    """
    if draft.memory.writes and not new:
        draft.prune()
    for _ in range(_MOST_STEPS):
        wrote, size = bool(draft.memory.writes), len(draft.nodes)
        changed = _apply(draft, rules, new or rules)
        if new and not changed:
            return
        new = None
        # A rule that asked about other nodes may answer otherwise once the unused ones are gone.
        worth_another_pass = wrote or len(draft.nodes) > size or draft.blocked
        draft.prune()
        if not (changed and worth_another_pass):
            return


def _apply(draft: Draft, rules: Rules, first: Rules) -> bool:
    """Make one pass over the nodes, and return whether any changed.

    Until one does, a node is skipped unless `first` has a rule for its operation.
    """
    nodes, changed = draft.nodes, False
    replaced: dict[int, Operand] = {}
    kept = draft.begin_pass()

    def swap(operand: Operand) -> Operand:
        if type(operand) is not Ref or operand.index not in replaced:
            return operand
        new = replaced[operand.index]
        return Ref(new.index, new.item + operand.item) if operand.item and type(new) is Ref else new

    for index in draft.sequence:
        node = nodes[index]
        for operand in node.operands if replaced else ():
            if type(operand) is Ref and operand.index in replaced:
                node = node.in_place_of(node, [*map(swap, node.operands)])
                break
        result: Node | Operand = node
        if (rules if changed else first).by_op(node.op):
            draft.index = index
            result = rules.rewrite(node, draft)
            changed = changed or result is not node
        if isinstance(result, Node):
            nodes[index] = result
            kept.append(index)
        else:
            replaced[index] = result
    draft.end_pass(changed)
    return changed
