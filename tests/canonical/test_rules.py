"""Each rule, shown to preserve results by running both spellings and the canonical file."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import assert_same_graph, capture, diff
from pytest_graphsnap.canonical.form import canonical_snapshot
from tests.support import Net, floats, replay

W, B = floats(4, 3, 3, 3) / 3, floats(3)

#: Spellings of one computation on a float tensor of shape [2, 3, 4, 4].
SAME = {
    "add": "x + x.exp() | torch.add(x.exp(), x) | x.exp().add(x) | torch.add(input=x, other=x.exp(), alpha=1)",
    "add in two layouts": "(x + x.mT).flatten() | (x.mT + x).flatten()",
    "compare in two layouts": "(x < x.mT).flatten() | (x.mT > x).flatten()",
    "scale before a read of strides": "(2 * x.mT).as_strided((8,), (1,)) | (x.mT * 2).as_strided((8,), (1,))",
    "scalar": "2 * x | x * 2.0 | x.multiply(np.float64(2)) | torch.mul(2, x) | x * np.int64(2)",
    "rsub": "1 - x | torch.rsub(x, 1.0) | torch.sub(1, x)",
    "divide": "x / 2 | x.true_divide(2) | torch.div(x, 2.0, rounding_mode=None)",
    "power": "x ** 2 | x.square() | torch.pow(x, 2.0)",
    "negate": "-x | x.negative()",
    "relu": "F.relu(x) | x.relu() | torch.relu(x) | nn.ReLU()(x) | nn.Identity()(x).relu()",
    "sigmoid": "F.sigmoid(x) | torch.special.expit(x) | x.sigmoid()",
    "softmax": "F.softmax(x, -1) | x.softmax(dim=3) | torch.softmax(x, axis=-1) | nn.Softmax(3)(x)",
    "clamp": "x.clamp(min=0) | x.clip(0.0) | x.clamp_min(0) | torch.clamp(x, 0, None)",
    "maximum": "torch.max(x, -x) | torch.maximum(-x, x)",
    "compare": "x > x.cos() | x.cos() < x | torch.greater(x, x.cos())",
    "logic": "~(x > 0) & (x < 1) | torch.logical_and(x < 1, torch.logical_not(x > 0))",
    "where": "torch.where(x > 0, x, 0) | x.where(x > 0, 0.0)",
    "fill": "x.masked_fill(x > 0, -math.inf) | torch.masked_fill(x, x > 0.0, value=float('-inf'))",
    "matmul": "x[0] @ x[1] | torch.bmm(x[0], x[1]) | x[0].matmul(x[-1])",
    "reduce": "x.sum((1, 3)) | x.sum(dim=[-1, -3], keepdim=False) | torch.sum(x, axis=(3, 1))",
    "reduce one": "x.mean(1, True) | x.mean((-3,), keepdims=True)",
    "reduce all": "x.sum() | x.sum((0, 1, 2, 3))",
    "variance": "x.var(-1, unbiased=False) | torch.var(x, dim=3, correction=0)",
    "norm": "x.norm(dim=-1) | torch.norm(x, dim=3) | x.norm(2, -1)",
    "aten zeros": "torch.ops.aten.new_zeros.default(x, [2]) | torch.ops.aten.zeros.default([2], dtype=x.dtype)",
    "vector norm": "x.norm(1, -1) | torch.linalg.vector_norm(x, 1, 3) | torch.linalg.norm(x, 1, -1)",
    "implicit axis": "F.softmax(x) + F.log_softmax(x[0]) | x.softmax(1) + x[0].log_softmax(0)",
    "floor": "x.long() // 2 | torch.div(x.long(), 2, rounding_mode='floor')",
    "hstack": "torch.hstack([x, torch.vstack([x[:1], x[1:]])]) | torch.cat([x, torch.cat([x[:1], x[1:]])], 1)",
    "grid": "torch.meshgrid(x[0, 0, 0], x[0, 0, 1]) | torch.meshgrid(x[0, 0, 0], x[0, 0, 1], indexing='ij')",
    "summed loss": "F.mse_loss(x, -x, size_average=False) | F.mse_loss(x, -x, reduction='sum')",
    "unreduced loss": "F.l1_loss(x, -x, reduce=False) | F.l1_loss(x, -x, reduction='none')",
    "negated mask": "(x > 0) == 0 | ~(x > 0)",
    "topk": "x.topk(2)[0] | torch.topk(x, k=2, dim=3).values",
    "cat": "torch.cat([x, -x]) | torch.concat((x, -x), -4) | torch.concatenate([x, -x], axis=0)",
    "stack": "torch.stack([x, -x], -1) | torch.stack((x, -x), 4)",
    "reshape": "x.view(2, -1) | x.flatten(1) | x.reshape([2, 48]) | x.view(6, 16).view(2, 48) | nn.Flatten()(x)",
    "unsqueeze": "x.unsqueeze(-1) | x[..., None] | x.view(2, 3, 4, 4, 1) | x[:, :, :, :, None]",
    "nothing": "x.exp() | x.view(x.shape).exp() | x[:].exp() | x.mT.mT.exp() | x.exp().contiguous() | x.to('cpu').exp()",
    "transpose": "x.mT | x.transpose(-1, -2) | x.permute(0, 1, 3, 2) | x.swapaxes(2, 3) | x.movedim(2, 3)",
    "permute": "x.permute(0, 2, 3, 1) | x.movedim(1, -1) | x.transpose(1, 2).transpose(2, 3)",
    "merge heads": "x.transpose(1, 2).contiguous().view(2, 4, 12) | x.transpose(1, 2).reshape(2, 4, -1)",
    "index": "x[:, -1] | x[:, 2, :, :] | x.select(1, 2) | x[:, 2, ...]",
    "slice": "x[..., :2] | x[:, :, :, 0:-2] | x.narrow(-1, 0, 2) | x[..., 0:2:1]",
    "split": "x.chunk(2, -1)[1] | x.split(2, dim=3)[1] | torch.split(x, [2, 2], -1)[1]",
    "named split": "x.hsplit(3)[1] | torch.hsplit(x, [1, 2])[1] | x.split(1, 1)[1]",
    "depth split": "x.dsplit(2)[1] | x.chunk(2, 2)[1]",
    "polygamma": "x.exp().polygamma(1) | torch.polygamma(1, x.exp()) | x.exp().polygamma(n=1)",
    "unpool": "F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(4, 4)) | F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), (2, 2), output_size=[4, 4])",
    "ravel": "((y := x.exp()).ravel().add_(1), y)[1] | ((y := x.exp()).view(-1).add_(1), y)[1]",
    "true flag": "F.silu(x.exp(), inplace=True) | F.silu(x.exp(), inplace=1)",
    "expand": "x[:1].expand(2, -1, -1, -1) | x[:1].expand_as(x) | x[:1].broadcast_to(x.shape)",
    "repeat": "x.repeat(1, 1, 2, 1) | x.tile((2, 1))",
    "cast": "x.double() | x.to(torch.float64) | x.type(torch.double) | x.to('cpu', dtype=torch.double) | x.type_as(W.double())",
    "detach": "x.detach() | x.data",
    "zeros": "x + torch.zeros_like(x) | x + x.new_zeros(x.shape) | x + torch.zeros(2, 3, 4, 4) | x + torch.full(x.shape, 0.0)",
    "arange": "x * torch.arange(4) | x * torch.arange(0, 4, 1, device=x.device, dtype=torch.long)",
    "literal": "x * torch.tensor([1.0, 2, 3, 4]) | x * x.new_tensor((1, 2, 3, 4)) | x * torch.Tensor([1, 2, 3, 4])",
    "conv": "F.conv2d(x, W, padding=1) | torch.conv2d(x, W, None, (1, 1), (1, 1)) | F.conv2d(x, W, padding='same')",
    "pool": "F.avg_pool2d(x, 2) | F.avg_pool2d(x, (2, 2), 2, (0, 0)) | nn.AvgPool2d(2)(x)",
    "max pool": "F.max_pool2d(x, 2) | nn.MaxPool2d((2, 2))(x) | torch.max_pool2d(x, 2)",
    "adaptive": "F.adaptive_avg_pool2d(x, 1) | nn.AdaptiveAvgPool2d((1, 1))(x)",
    "resample": "F.interpolate(x, scale_factor=2) | nn.Upsample(scale_factor=(2.0, 2.0))(x)",
    "pad": "F.pad(x, (1, 1)) | F.pad(x, [1, 1, 0, 0], 'constant', 0)",
    "layer norm": "F.layer_norm(x, (4,)) | torch.layer_norm(x, [4]) | F.layer_norm(x, x.shape[-1:], eps=1e-5)",
    "group norm": "F.group_norm(x, 1) | torch.group_norm(x, 1, None, None, 1e-5, False)",
    "dropout": "F.dropout(x, 0.5, False) | torch.dropout(x, 0.5, False) | nn.Dropout().eval()(x)",
    "attention": "F.scaled_dot_product_attention(x, x, x) | F.scaled_dot_product_attention(x, x, x, None, 0, scale=0.5)",
    "einsum": "torch.einsum('bhij,bhkj->bhik', x, x) | torch.einsum('abcd, abed -> abce', [x, x])",
    "unused": "x.exp() | (x.sin().sum(), x.clone().add_(1), x.exp())[2]",
    "order": "(lambda a, b: a - b)(x.sin(), x.cos()) | (lambda b, a: a - b)(x.cos(), x.sin())",
}  # fmt: skip
#: Compute the same, and pass with a note.
INERT = {
    "idle cast": "x.exp() | x.exp().float()",
    "copy": "x.exp() * 2 | x.exp().clone() * 2",
    "in place": "(x.sin() + 1).relu() | F.relu(x.sin().add_(1), inplace=True)",
    "scaled in place": "(x.pow(2) + 1) * 3 - x.half() | x.pow(2).add_(1).mul_(3).sub_(x.half())",
    "padded, then in place": "(y := x + 1) + F.pad(y, (1, -1)) | (y := x + 1).add_(F.pad(y, (1, -1)))",
    "idle dropout": "x.exp() | F.dropout(x.exp(), 0.0)",
    "once or twice": "x.exp() - x.exp().sin() | (e := x.exp()) - e.sin()",
    "idle dtype": "x.softmax(-1) | x.softmax(-1, dtype=torch.float32)",
    "inverse": "1 / x | x.reciprocal()",
    "fill": "x.masked_fill(x > 0, 2) | torch.where(x > 0, 2.0, x)",
    "linear": "F.linear(x, x[0, 0]) | x @ x[0, 0].T",
    "kept axis": "x.mean(1, keepdim=True) | x.mean(1).unsqueeze(1)",
    "subtraction": "x - 1 | x + -1",
    "root": "x.abs().sqrt() | x.abs() ** 0.5",
    "inverse root": "x.abs().rsqrt() | 1 / x.abs().sqrt()",
    "negative power": "x.abs().rsqrt() | x.abs() ** -0.5",
    "negation": "-x | x * -1",
    "cast range": "x * torch.arange(4).float() | x * torch.arange(4.0)",
    "times one": "x.exp() | x.exp() * 1.0",
    "reciprocal": "x / math.sqrt(8) | x * 8 ** -0.5",
    "square": "x * x | x ** 2",
    "slices": "(p := x.chunk(2, -1))[0] * p[1].sin() | x[..., :2] * x[..., 2:].sin()",
    "unbind": "(p := x.unbind(0))[0] - p[1] | x[0] - x[1]",
}
#: Look alike, and are not.
DIFFERENT = {
    "alpha": "torch.add(x, x.exp(), alpha=2) | torch.add(x.exp(), x, alpha=2)",
    "integers": "x.long() * 2 | x.long() * 2.0",
    "zero's sign": "1 / (x.abs() * 0.0) | 1 / (x.abs() * -0.0)",
    "list index": "x[0, 1] | x[[0, 1]]",
    "square transpose": "x.mT.reshape(2, -1) | x.reshape(2, -1)",
    "axis": "x.softmax(2) | x.softmax(3)",
    "implicit einsum": "torch.einsum('ij', x[0, 0]) | torch.einsum('ji', x[0, 0])",
    "matrix norm": "torch.linalg.norm(x, 1, (2, 3)) | torch.linalg.norm(x, 1, (3, 2))",
    "integer fill": "x.long().masked_fill(x > 0, 0.5) | torch.where(x > 0, 0.5, x.long())",
    "uneven pieces": "torch.split(x, [n := (x > 0).any().sum().item(), 2 - n])[0] | torch.split(x, [n := (x > 0).any().sum().item(), 2 - n])[1]",
    "pool stride": "F.max_pool2d(x, 2) | F.max_pool2d(x, 2, 1)",
    "clobbered": "(y := x.exp() - 1).relu() + y | (y := x.exp() - 1).relu_() + y",
    "clobbered view": "(y := x.exp())[0].mul(2) + y | (y := x.exp())[0].mul_(2) + y",
    "lost copy": "(y := x.exp()).clone().add_(1) * y | (y := x.exp()).add_(1) * y",
    "copy of a view": "(y := x.exp()).mT.contiguous().add_(1) * y | (y := x.exp()).mT.add_(1) * y",
    "read before write": "((y := x.exp()).sum(), y.add_(1))[0] + y | ((y := x.exp()).add_(1), y.sum())[1] + y",
    "through set_": "(torch.empty(0).set_(y := x + 1).mul_(2), y)[1] | (torch.empty(0).set_(y := x + 1).mul_(3), y)[1]",
    "through an unsafe split": "((y := x + 1).unsafe_split_with_sizes([1, 1])[0].mul_(2), y)[1] | x + 1",
    "through dequantize": "((y := x + 1).dequantize().mul_(2), y)[1] | x + 1",
    "through an unlisted view": "(torch.ops.aten.numpy_T(y := x + 1).mul_(2), y)[1] | x + 1",
    "through an old-style index": "((y := x + 1)[[slice(None), 0]].mul_(2), y)[1] | x + 1",
    "true flag": "(F.silu(y := x + 1, inplace=1), y)[1] | x + 1",
    "copy by position": "((y := x + 1).to(x.dtype, False, True).mul_(2), y)[1] | ((y := x + 1).to(x.dtype, False, False).mul_(2), y)[1]",
    "ravel copies": "((y := x + 1)[..., ::2].ravel().mul_(2), y)[1] | ((y := x + 1)[..., ::2].flatten().mul_(2), y)[1]",
    "strides read": "x.mT.contiguous().as_strided((8,), (1,)) | x.mT.as_strided((8,), (1,))",
    "strides of a copy": "x[..., ::2].clone().as_strided((8,), (1,)) | x[..., ::2].as_strided((8,), (1,))",
    "channels last": "(y := x.contiguous(memory_format=torch.channels_last)).contiguous().as_strided((8,), (1,)) | x.contiguous(memory_format=torch.channels_last).as_strided((8,), (1,))",
    "strides allow a view": "((y := x.mT.contiguous() + 1).flatten().mul_(2), y)[1] | ((y := x.mT + 1).flatten().mul_(2), y)[1]",
    "a sum lies as its first operand": "(x + x.mT.exp()).as_strided((8,), (1,)) | (x.mT.exp() + x).as_strided((8,), (1,))",
    "so does a comparison": "(x < x.mT).as_strided((8,), (1,)) | (x.mT > x).as_strided((8,), (1,))",
    "a swap before a write to a reshape": "((y := x + x.mT).flatten()[:2].zero_(), y)[1] | ((y := x.mT + x).flatten()[:2].zero_(), y)[1]",
    "a swap before a write to what is contiguous": "((y := x * x.mT).contiguous().zero_(), y)[1] | ((y := x.mT * x).contiguous().zero_(), y)[1]",
    "another way to subtract before a write": "((y := x - x.mT).flatten()[:2].zero_(), y)[1] | ((y := -x.mT + x).flatten()[:2].zero_(), y)[1]",
    "a comparison turned before a write": "((y := x < x.mT).flatten()[:8].zero_(), y)[1] | ((y := x.mT > x).flatten()[:8].zero_(), y)[1]",
    "a swap after what reorders inside": "(x + x.rot90(1, (2, 3))).as_strided((8,), (1,)) | (x.rot90(1, (2, 3)) + x).as_strided((8,), (1,))",
    "a swap before a strided copy": "torch.as_strided_copy(x + x.mT.exp(), (8,), (1,)) | torch.as_strided_copy(x.mT.exp() + x, (8,), (1,))",
    "a swap before a write under a reshape": "((y := x + x.mT).flatten(), y.zero_())[0] | ((y := x.mT + x).flatten(), y.zero_())[0]",
    "write to overlaps": "(x + 1).unfold(3, 2, 1).add_(1) | (x + 1).unfold(3, 2, 1) + 1",
    "reads what it writes": "(y := x + 1)[..., 1:].add_(y[..., :-1]) | (y := x + 1)[..., 1:] + y[..., :-1]",
    "promoted": "x.half().add_(x).float() | (x.half() + x).float()",
    "pooling draws": "(p := lambda: F.fractional_max_pool2d(x.repeat(1, 1, 5, 5), 2, 8, return_indices=True)[0])() + p() | (p := F.fractional_max_pool2d(x.repeat(1, 1, 5, 5), 2, 8, return_indices=True)[0]) + p",
    "one draw or two": "torch.rand(3) - torch.rand(3) | (r := torch.rand(3)) - r",
    "unused draw": "torch.rand(3) | (torch.rand(2), torch.rand(3))[1]",
    "order of draws": "torch.rand(3) - torch.randn(3) | (lambda b, a: a - b)(torch.randn(3), torch.rand(3))",
}


def functions(spellings):
    return [eval(f"lambda x: {text}") for text in spellings.split(" | ")]


def run(function, *first):
    torch.manual_seed(0)
    return function(*first, floats(2, 3, 4, 4))


def checked_graphs(spellings):
    graphs = [capture(function, floats(2, 3, 4, 4)) for function in functions(spellings)]
    for function, graph in zip(functions(spellings), graphs):
        torch.testing.assert_close(run(replay(graph), None), run(function))
        assert canonical_snapshot(graph._snapshot) == graph._snapshot
    return graphs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SAME)
def test_spellings_have_one_form(name):
    first, *others = checked_graphs(SAME[name])
    for other in others:
        assert other.code == first.code


@pytest.mark.parametrize("name", INERT)
def test_what_changes_no_result_is_a_note(name):
    a, b = checked_graphs(INERT[name])
    torch.testing.assert_close(*map(run, functions(INERT[name])))
    for found in (diff(a, b), diff(b, a)):
        assert not found and found.kinds == ("inert",)
    assert diff(a, b, strict=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", DIFFERENT)
def test_lookalikes_stay_apart(name):
    a, b = checked_graphs(DIFFERENT[name])
    first, second = map(run, functions(DIFFERENT[name]))
    assert first.dtype != second.dtype or not torch.equal(first, second)
    assert diff(a, b) and diff(b, a)


def test_a_bound_past_the_end_is_kept_for_longer_inputs():
    assert diff(*checked_graphs("x[..., :512] | x[..., :256]"))


@pytest.mark.parametrize(
    ("layer", "unfused"),
    [
        (nn.Linear(4, 3), lambda m, x: m.bias + F.linear(x, m.weight)),
        (nn.Conv2d(3, 3, 1), lambda m, x: F.conv2d(x, m.weight) + m.bias.view(1, -1, 1, 1)),
        (nn.Conv2d(3, 3, 1), lambda m, x: F.conv2d(x, m.weight) + m.bias[:, None, None]),
        (
            nn.ConvTranspose2d(3, 3, 1),
            lambda m, x: F.conv_transpose2d(x, m.weight) + m.bias.view(3, 1, 1),
        ),
    ],
)
def test_split_bias_makes_fused_and_unfused_equal(layer, unfused):
    other, x = Net(unfused, weight=layer.weight, bias=layer.bias), floats(2, 3, 4, 4)
    with pytest.raises(AssertionError, match="graph changed"):
        assert_same_graph(layer, other, x, strict=True)
    assert_same_graph(layer, other, x)
    assert "rewritten" not in str(diff(*(capture(m, x, split_bias=True) for m in (layer, other))))
    torch.testing.assert_close(replay(capture(layer, x, split_bias=True))(layer, x), layer(x))


def test_split_bias_keeps_a_view_that_stops_the_gradient():
    def view(self):
        return self.bias.view(1, 4)

    old, new = (
        Net(lambda self, x, f=f: x + f(self), bias=torch.nn.Parameter(floats(4)))
        for f in (view, torch.no_grad()(view))
    )
    with pytest.raises(AssertionError, match="gradient"):
        assert_same_graph(old, new, floats(2, 4), split_bias=True)
