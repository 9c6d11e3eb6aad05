"""Names for nodes, and for the variables that stand for them."""

from __future__ import annotations

import keyword
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from .node import Node
from .ops import base_name, words
from .paths import is_index
from .tags import GradientOf
from .values import Make

#: Names that a snapshot file, or the code that torch.fx generates, relies on.
RESERVED = frozenset(keyword.kwlist) | words(
    "self torch F operator math contextlib i range slice complex dict list tuple len int float "
    "bool getattr inf nan forward joint others STATE OPTIONS NUMERICS GRADIENTS Tree nth row "
    "branch expect escape gap keep autocast custom_grad region accumulate gradient gradients "
    "operator_kernel "
    "collective seeded wait assign round group group_name boxed_group reduce_op mesh distributed "
    "opaque subgraph __debug__"
)


@lru_cache(maxsize=8192)
def identifier(text: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")[:60] or "value"
    return "_" + name if name[0].isdigit() else name


def is_safe(name: str) -> bool:
    """Whether `name` can be a variable as it is. Python folds some non-ASCII names together."""
    return name.isascii() and name.isidentifier() and name not in RESERVED


def stem(node: Node) -> str:
    """Return a node's name within its module, before numbering."""
    if node.op == "input":
        steps = [step.items[0] if type(step) is Make and step.items else step for step in node.args]
        return identifier("_".join(map(str, steps)))
    if node.tags and (target := node.tagged(GradientOf)):
        return identifier("grad_" + target[0].name)
    return _op_stem(node.op)


@lru_cache(maxsize=4096)
def _op_stem(op: str) -> str:
    return "output" if op == "return" else identifier(base_name(op))


@lru_cache(maxsize=1024)
def path_stem(path: str) -> str:
    """Return a short name for a module: "act" for mlp.act, "layers_3" for encoder.layers.3."""
    parts = path.split(".")
    named = [at for at, part in enumerate(parts) if not is_index(part)]
    return identifier("_".join(parts[named[-1] :] if named else ["layer", *parts]))


class Namer:
    """Generates unique names ("add", "add_1", "add_2"), skipping those `taken` or `used`."""

    def __init__(self, taken: frozenset[str] = frozenset(), used: Iterable[str] = ()) -> None:
        self._taken, self._used = taken, set(used)
        self._next: dict[str, int] = {}

    def __call__(self, stem: str) -> str:
        count = self._next.get(stem, 0)
        name = f"{stem}_{count}" if count else stem
        while name in self._used or name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._next[stem] = count + 1
        self._used.add(name)
        return name


class NodeNamer:
    """Generates unique node names, such as "mlp.add_1". Each module is numbered separately."""

    def __init__(self) -> None:
        #: By module, each name that is taken, and the next number to try after it.
        self._next: dict[str, dict[str, int]] = defaultdict(dict)

    def __call__(self, module: str, stem: str) -> str:
        taken, name = self._next[module], stem
        while name in taken:
            name = f"{stem}_{taken[stem]}"
            taken[stem] += 1
        taken[name] = 1
        return f"{module}.{name}" if module else name
