"""What the rules made of a call, kept for the calls like it: most layers repeat an earlier one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, cast

from ..graph.node import Node
from ..graph.values import Operand, Ref
from .draft import Draft

#: Applies the rules to one node.
Settle = Callable[[Node, Draft], Node | Operand]
_MOST = 8192


class _LooksFurther(BaseException):
    """A rule asked about more than its node and that node's operand."""


class _Blinkered:
    """Stands for a draft, and tells a rule only what an outcome is kept by."""

    def __init__(self, draft: Draft, producer: str | None) -> None:
        self.type_of, self.tensor, self._producer = draft.type_of, draft.tensor, producer

    def feeder(self, node: Node, *names: str) -> None:
        if self._producer in names:
            raise _LooksFurther

    def __getattr__(self, name: str) -> NoReturn:
        raise _LooksFurther


class Outcomes:
    """Settles the nodes that have a pattern and one operand, whose rules are the costly ones."""

    def __init__(self, settle: Settle) -> None:
        self._settle = settle
        #: The node to repeat, True to leave a node, or False to ask the rules each time.
        #: Beside it are the types whose ids are in its key.
        self._known: dict[tuple[Any, ...], tuple[Node | bool, object, object]] = {}

    def of(self, node: Node, draft: Draft) -> Node | Operand:
        source = node.operands[0]
        if type(source) is not Ref or source.item:
            return self._settle(node, draft)
        before = draft.nodes[source.index]
        key = (node.pattern, node.modes, id(node.type), before.op, id(before.type))
        if (known := self._known.get(key)) is None:
            if len(self._known) >= _MOST:
                self._known.clear()
            known = self._known[key] = (self._tried(node, draft, before.op), node.type, before.type)
        like = known[0]
        if like is True:
            return node
        return self._settle(node, draft) if like is False else like.in_place_of(node, [source])

    def _tried(self, node: Node, draft: Draft, producer: str) -> Node | bool:
        try:
            result = self._settle(node, cast(Draft, _Blinkered(draft, producer)))
        except _LooksFurther:
            return False
        if result is node:
            return True
        if type(result) is not Node or result.operands != node.operands:
            return False
        return result if result.in_place_of(node, node.operands) == result else False
