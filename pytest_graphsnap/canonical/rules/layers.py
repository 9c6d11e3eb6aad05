"""Rules that give the settings of convolutions, pools, norms and attention one form."""

from __future__ import annotations

import math

from ...graph.node import Node
from ...graph.values import Value
from ..draft import Draft
from ..engine import Rules
from .call_forms import are_ints, as_float, is_number, updated, without

RULES = Rules()

_WINDOWS = {"kernel_size": None, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
_UNPOOLS = {"F.max_unpool2d": 2, "F.max_unpool3d": 3}


@RULES.where(lambda op: op.startswith("F.") and ("conv" in op or "pool" in op or "fold" in op))
def windows(node: Node, draft: Draft) -> Node | None:
    """Write (2, 2) as 2, and drop defaults, such as a pool's stride that equals its window."""
    kwargs: dict[str, Value] = {}
    for key, value in node.kwargs.items():
        if key == "output_size" and "unpool" in node.op:  # It takes no single number.
            value = (value,) * _UNPOOLS.get(node.op, 1) if type(value) is int else value
        elif key in _WINDOWS or key == "output_size":
            value = _one_size(0 if value == "valid" else value)
            implied = kwargs.get("kernel_size") if key == "stride" and "pool" in node.op else None
            default = _WINDOWS.get(key) if implied is None else implied
            if value == () or (value is not None and value == default):
                continue
        kwargs[key] = value
    return updated(node, kwargs)


def _one_size(value: Value) -> Value:
    uniform = type(value) is tuple and len(set(value)) == 1 and is_number(value[0])
    return value[0] if uniform else value


@RULES.on("F.conv1d F.conv2d F.conv3d", args=2)
def same_padding(node: Node, draft: Draft) -> Node | None:
    weight = draft.tensor(node.args[1]) if node.kwargs.get("padding") == "same" else None
    if not weight or not weight.static:
        return None
    kernel, dilation = weight.shape[2:], node.kwargs.get("dilation", 1)
    steps = dilation if type(dilation) is tuple else (dilation,) * len(kernel)
    if not are_ints(steps):
        return None
    total = [step * ((size or 1) - 1) for step, size in zip(steps, kernel)]
    if any(amount % 2 for amount in total):
        return None
    return updated(node, {**node.kwargs, "padding": tuple(amount // 2 for amount in total)})


@RULES.on("F.interpolate")
def resampling(node: Node, draft: Draft) -> Node | None:
    kwargs = dict(node.kwargs)
    if kwargs.get("align_corners") is False:
        del kwargs["align_corners"]
    if "size" in kwargs:
        kwargs["size"] = _one_size(kwargs["size"])
    if is_number(factor := _one_size(kwargs.get("scale_factor"))):
        kwargs["scale_factor"] = as_float(factor)
    return updated(node, kwargs)


@RULES.on("F.pad")
def padding(node: Node, draft: Draft) -> Node | None:
    kwargs, fill = dict(node.kwargs), node.kwargs.get("value")
    if type(kwargs.get("pad")) is not tuple:
        return None
    while "mode" not in kwargs and len(kwargs["pad"]) > 2 and kwargs["pad"][-2:] == (0, 0):
        kwargs["pad"] = kwargs["pad"][:-2]
    if is_number(fill) and abs(fill) < 2**53:
        kwargs["value"] = float(fill)
        if repr(kwargs["value"]) == "0.0":
            del kwargs["value"]
    return updated(node, kwargs)


@RULES.on("F.scaled_dot_product_attention", args=3)
def default_attention_scale(node: Node, draft: Draft) -> Node | None:
    scale, query = node.kwargs.get("scale"), draft.tensor(node.args[0])
    width = query.shape[-1] if query and query.shape else None
    if type(scale) is float and width and math.isclose(scale, width**-0.5, rel_tol=1e-15):
        return updated(node, without(node, "scale"))
    return None


@RULES.on("F.layer_norm F.group_norm")
def norm_without_backend_flag(node: Node, draft: Draft) -> Node | None:
    """Drop the cuDNN flag, which `torch.layer_norm` and `torch.group_norm` take and F does not."""
    kwargs = without(node, "cudnn_enable", "cudnn_enabled")
    return updated(node, kwargs) if len(kwargs) < len(node.kwargs) else None
