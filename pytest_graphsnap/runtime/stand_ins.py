"""Checked operations that compute what an `unchecked` kernel does, where torch has none to offer.

Such a kernel reads out of bounds if its operands do not fit. Each function here has its kernel's
signature, and raises instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph import ops

_ATEN = torch.ops.aten


def stand_in(op: str) -> Callable[..., Any] | None:
    """Return what to run in place of a kernel. For None, torch's decomposition will do."""
    return _STAND_INS.get(ops.base_name(op))


def _gradients(forward: Callable[..., Tensor], grad: Tensor, *operands: Tensor) -> Sequence[Tensor]:
    """Return the operands' gradients by autograd, which checks all arguments and shapes."""
    with torch.enable_grad():
        leaves = [operand.detach().requires_grad_() for operand in operands]
        return torch.autograd.grad(forward(*leaves), leaves, grad)


def _through(name: str, grad_output: Tensor, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    forward = getattr(_ATEN, name)
    return _gradients(lambda x: forward(x, *args, **kwargs), grad_output, self)[0]


def _adaptive_pool(grad_output: Tensor, self: Tensor) -> Tensor:
    return _through("_adaptive_avg_pool2d", grad_output, self, grad_output.shape[-2:])


def _convolution(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    settings = (stride, padding, dilation, transposed, output_padding, groups)
    found = _gradients(
        lambda x, w: _ATEN.convolution(x, w, None, *settings), grad_output, input, weight
    )
    of_bias = grad_output.transpose(0, 1).flatten(1).sum(1)
    return tuple(grad if wanted else None for grad, wanted in zip((*found, of_bias), output_mask))


def _weight_norm(
    grad_w: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    of_g = (grad_w * saved_v).sum_to_size(saved_g.shape) / saved_norms
    return saved_g / saved_norms * (grad_w - saved_v * of_g / saved_norms), of_g


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.repeat_interleave(query.size(1) // max(shared.size(1), 1), 1)


def _scores(
    query: Tensor,
    key: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, float]:
    if dropout_p:
        raise RuntimeError("flash attention on the CPU has no dropout")
    scale = max(query.size(-1), 1) ** -0.5 if scale is None else scale
    scores = query @ _for_each_head(key, query).mT * scale
    if is_causal:
        later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    return scores if attn_mask is None else scores + attn_mask, scale


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Return the output and the scores' logsumexp. torch's decomposition lacks the second."""
    scores, _ = _scores(query, key, *args, **kwargs)
    total = scores.logsumexp(-1)
    total = total.masked_fill(total == -torch.inf, 0)  # A row that sees nothing gives zeros.
    return (scores - total[..., None]).exp() @ _for_each_head(value, query), total


def _attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    scores, scale = _scores(query, key, *args, **kwargs)
    weights = (scores - logsumexp[..., None]).exp().to(query.dtype)
    of_weights = grad_out @ _for_each_head(value, query).mT
    of_scores = weights * (of_weights - (grad_out * out).sum(-1, keepdim=True)) * scale
    of_key, of_value = (
        grad.unflatten(1, (key.size(1), -1)).sum(2)
        for grad in (of_scores.mT @ query, weights.mT @ grad_out)
    )
    return of_scores @ _for_each_head(key, query), of_key, of_value


_STAND_INS: dict[str, Callable[..., Any]] = {
    "convolution_backward": _convolution,
    "_adaptive_avg_pool2d_backward": _adaptive_pool,
    "_weight_norm_interface_backward": _weight_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    **{
        f"{name}_backward": partial(_through, name)
        for name in (
            "avg_pool2d", "avg_pool3d", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d",
            "replication_pad1d", "replication_pad2d", "replication_pad3d",
        )
    },
}  # fmt: skip
