"""What runs in place of an unchecked kernel gives its results, and refuses what does not fit."""

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_graphsnap.graph.facts import rows
from pytest_graphsnap.runtime.stand_ins import stand_in
from tests.support import floats

MASK = torch.tensor([[0.0, 1, 0, -torch.inf], [-torch.inf] * 4] * 2).double()
attend = F.scaled_dot_product_attention
#: Each takes a tensor of shape [2, 4, 4, 4].
MODELS = {
    "convolution": lambda x: F.conv2d(x, x[:, :2, :3, :3], x[:, 0, 0, 0], 2, 1, groups=2),
    "transposed": lambda x: F.conv_transpose1d(x[0], x[1], stride=2),
    "pools": lambda x: F.avg_pool2d(F.avg_pool3d(x, 2, 1), 2, padding=1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "pads": lambda x: F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (1,) * 6, "replicate"),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1] + 1, 0),
    "causal": lambda x: attend(x, x.sin(), x.cos(), is_causal=True),
    "masked": lambda x: attend(x, x.sin(), x.cos(), MASK, scale=0.3),
    "shared heads": lambda x: attend(x, x[:, :2].sin(), x[:, 2:].cos(), enable_gqa=True),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if other := stand_in(f"torch.ops.{func}"):
            self.seen.append((other, args, kwargs or {}, result))
        return result


@pytest.mark.parametrize("name", MODELS)
def test_a_stand_in_agrees_with_its_kernel_and_checks_its_operands(name):
    x = floats(2, 4, 4, 4).double().requires_grad_()
    with Calls() as calls:
        MODELS[name](x).sin().sum().backward()
    assert calls.seen
    for other, (first, *rest), kwargs, expected in calls.seen:
        with torch.no_grad():
            torch.testing.assert_close(other(first, *rest, **kwargs), expected)
            with pytest.raises(RuntimeError):
                other(first[:0], *rest, **kwargs)


def test_each_unchecked_kernel_has_a_stand_in_or_a_decomposition():
    names = [name for stated, names in rows() if stated.get("unchecked") for name in names]
    rest = [name for name in names if not stand_in(f"torch.ops.aten.{name}.default")]
    assert [n for n in rest if getattr(torch.ops.aten, n).default not in decomposition_table] == []
