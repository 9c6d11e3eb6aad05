"""Compares a stored graph with a new one whose weights a converter makes from the old."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Generator, Tensor, nn

from ...capture.conditions.other_inputs import stretched
from ...capture.pytorch.digests import values_of
from ...graph import ops
from ...graph.digest import same_constant
from ...graph.facts import facts
from ...graph.model import Entry, Graph, elements_in
from ...graph.node import Node
from ...graph.types import TensorType
from ...graph.values import State
from ...verify.answer import Aspect, Case, Different, Reason, Refused
from .equivalence import Equivalence
from .mismatch import PortAnswer
from .stored_model import StoredModel
from .weight_map import Converter

#: The elements of a graph's state and nodes together. GPT-2 small on 256 tokens has half as many.
_LARGEST = 2**29


def compare_migrated(
    old: Graph, new: Graph, live: Mapping[Hashable, Any], convert: Converter
) -> PortAnswer | Different:
    """Return `Different` if the graphs agree but for a dropout that is off in eval mode.

    `live` has the test's inputs and the model's tensors. Raises `Refused` or `CaptureError`.
    """
    if max(elements_in(graph.state, graph.nodes) for graph in (old, new)) > _LARGEST:
        raise Refused(Reason.TOO_LARGE)
    ours, theirs = ([node for node in g.nodes if node.op == "input"] for g in (old, new))
    if [node.type for node in ours] != [node.type for node in theirs]:
        raise Refused(Reason.OTHER_INPUTS)
    generator = Generator().manual_seed(0)
    inputs = [_input(node, live.get(node.args), generator) for node in theirs]
    known = [(e, live[path]) for path, e in new.state.items() if e.fixed and path in live]
    alike = (p for p, e in new.state.items() if not e.fixed and old.state.get(p) == e)
    kept: dict[Hashable, Any] = {path: live.get(path) for path in alike}
    states = _state(old, kept, known, generator), _state(new, live, known, generator)

    def compare(dropout: bool) -> PortAnswer:
        before, after = (StoredModel(g, state, dropout) for g, state in zip((old, new), states))
        learns = any(weight.requires_grad for weight in before.parameters())
        equivalence = Equivalence(before, after, (inputs,), convert=convert, backward=learns)
        return equivalence.answer(needs_gradients=False)

    answer = compare(dropout=False)
    idle = any(facts(n.op).dropout and not ops.draws(n) for n in (*old.nodes, *new.nodes))
    if idle and not answer.mismatch and compare(dropout=True).mismatch:
        return Different(Aspect.VALUES, Case.TRAINING)
    return answer


def _input(node: Node, given: Tensor | None, generator: Generator) -> Tensor:
    """Return the test's tensor at the node's sizes."""
    if not isinstance(node.type, TensorType) or not node.type.static:
        raise Refused(Reason.OTHER_INPUTS)
    if given is None or given.dim() != len(node.type.shape):
        return _drawn(node.type, generator)
    for dim, size in enumerate(node.type.shape):
        given = stretched(given.cpu(), dim, size or 0)
    return given.float() if given.is_floating_point() else given


def _state(
    graph: Graph,
    live: Mapping[Hashable, Any],
    known: list[tuple[Entry, Tensor]],
    generator: Generator,
) -> dict[str, Tensor]:
    """Return random weights, and the real values of the other tensors that the graph reads."""
    read = {o.path for node in graph.nodes for o in node.operands if isinstance(o, State)}
    found: dict[str, Tensor] = {}
    for path, entry in graph.state.items():
        if entry.type is None or entry.tied in graph.state:
            continue
        # These may be indices or packed weights, which random values cannot stand in for.
        is_table = entry.type.dtype in ("int16", "int32", "int64") and bool(entry.type.shape)
        if path in read and (entry.fixed or is_table):
            tensor = _constant(path, entry, live.get(path), known)
        elif entry.saved or not entry.fixed:
            tensor = _drawn(entry.type, generator)
        else:
            continue
        learns = not entry.frozen and entry.type.differentiable
        found[path] = nn.Parameter(tensor, learns) if entry.kind == "param" else tensor
    found |= {path: found[entry.tied] for path, entry in graph.state.items() if entry.tied in found}
    if missing := read - found.keys():
        raise Refused(Reason.NOT_PURE, min(missing))
    return found


def _constant(
    path: str, entry: Entry, own: Tensor | None, known: list[tuple[Entry, Tensor]]
) -> Tensor:
    """Return a constant's values. A file has only its digest, which a `known` tensor may fit."""
    fitting = (
        tensor
        for other, tensor in known
        if entry.type and other.type == entry.type and entry.digest and other.digest
        if same_constant(entry.digest, other.digest, entry.type.dtype)
    )
    tensor = next(fitting, values_of(entry)) if own is None else own
    if tensor is None:
        raise Refused(Reason.UNKNOWN_CONSTANT, path)
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().clone()


def _drawn(kind: TensorType, generator: Generator) -> Tensor:
    """Return random values. Vectors are positive, as a variance has to be.

    Integers of one byte are quantized weights or masks. Wider ones are zero, which is any index.
    """
    shape = [size or 0 for size in kind.shape]
    if not kind.differentiable:
        zeros = torch.zeros(shape, dtype=getattr(torch, kind.dtype), device="cpu")
        return zeros.random_(generator=generator) if zeros.itemsize == 1 else zeros
    dtype = torch.float32 if kind.floating else torch.complex64
    draw = torch.rand(shape, generator=generator, dtype=dtype, device="cpu")
    return draw + 0.5 if len(shape) < 2 else (2 * draw - 1) * max(shape[-1], 1) ** -0.5
