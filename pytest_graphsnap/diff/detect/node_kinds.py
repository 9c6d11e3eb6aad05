"""Which kind of change a node's coming, going or changing is."""

from __future__ import annotations

from collections.abc import Iterable

from ...graph import ops
from ...graph.facts import facts
from ...graph.modes import BACKWARD, CUSTOM_GRAD
from ...graph.node import Node
from ...graph.types import Type, tensors_in

#: The keywords whose values are sizes.
SIZE_KEYS = frozenset(
    {"shape", "size", "split_size_or_sections", "normalized_shape", "output_size", "repeats"}
)


def only_for_its_gradient(node: Node) -> bool:
    """Return whether a node stands for an autograd.Function that leaves the values as they are."""
    return CUSTOM_GRAD in node.modes and node.op in ("torch.reshape", "torch.clone")


def of_operation(node: Node) -> str:
    is_operator = node.op.startswith(("torch.ops.", "torch.distributed."))
    communicates = is_operator and (ops.collectives(node) or ".wait_tensor." in node.op)
    if facts(node.op).sharding or communicates:
        return "sharding"
    if node.op in ("keep", "input"):
        return "interface"
    if facts(node.op).autograd_only or only_for_its_gradient(node):
        return "gradient"
    return "dtype" if node.op == "Tensor.to" and "dtype" in node.kwargs else "compute"


def of_argument(node: Node, key: int | str) -> str:
    if (own := of_operation(node)) not in ("compute", "dtype"):
        return own
    return "dtype" if key in ("dtype", "out_dtype") else "shape" if key in SIZE_KEYS else "compute"


def of_types(a: Type, b: Type) -> set[str]:
    before, after = tensors_in(a), tensors_in(b)
    traits = {"shape": "shape", "dtype": "dtype", "layout": "sharding"}
    found = {
        kind
        for trait, kind in traits.items()
        if [getattr(t, trait) for t in before] != [getattr(t, trait) for t in after]
    }
    return {"shape"} if len(before) != len(after) or not found else found


def in_joint_graph(node: Node, kinds: Iterable[str]) -> str:
    """Return the kind of a joint graph's difference: `gradient`, or `sharding` for a collective."""
    return "sharding" if "sharding" in kinds and BACKWARD in node.modes else "gradient"
