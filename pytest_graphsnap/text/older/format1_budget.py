"""The size limits of format 1, which are wider than today's. Its files must all stay readable."""

from __future__ import annotations

import ast

from ...graph.paths import parent_of
from .. import limits
from ..read_budget import ReadBudget, TooLarge

#: For each graph.
MAX_NODES, MAX_STATEMENTS = 1_000_000, 3_000_000
MAX_TENSORS = 1_000_000
#: Format 1 allowed 20 million in each of its two graphs, and did not count a few that count now.
MAX_VALUES = 50_000_000
#: Of all modules' paths together. A short pattern can stand for gigabytes of them.
MAX_PATH_CHARACTERS = 2**27


class Format1Budget(ReadBudget):
    """Limits nodes, tensors, values and paths each on its own, in place of one total size."""

    def __init__(self) -> None:
        super().__init__()
        self._left = MAX_VALUES * limits.VALUE
        self._tensors = self._characters = 0

    @property
    def max_statements(self) -> int:
        return MAX_STATEMENTS

    def check_tokens(self, text: str) -> None:
        """Format 1 limited only a file's bytes."""

    def check(self, size: float, where: ast.AST) -> None:
        if size > self._left:
            raise TooLarge(where, MAX_VALUES, "values")

    def check_nodes(self, count: int, where: ast.AST) -> None:
        if count > MAX_NODES:
            raise TooLarge(where, MAX_NODES, "nodes")

    def spend_node(self, index: int, where: ast.AST) -> None:
        self.check_nodes(index + 1, where)

    def spend_tensors(self, count: int, text: str, where: ast.AST) -> None:
        self._tensors += count
        if self._tensors > MAX_TENSORS:
            raise TooLarge(where, MAX_TENSORS, "tensors")

    def spend_path(self, path: str, where: ast.AST, times: int = 1) -> None:
        self.check_length(path, where)

    def meet_module(self, path: str, where: ast.AST) -> None:
        while path not in self._modules:
            self._characters += len(path)
            if self._characters > MAX_PATH_CHARACTERS:
                raise TooLarge(where, MAX_PATH_CHARACTERS, "characters in the paths of modules")
            self._modules.add(path)
            path = parent_of(path)
