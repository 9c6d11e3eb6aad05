import copy

import pytest
import torch
from torch import nn

from pytest_graphsnap import CaptureError, SettingsError, capture, diff, weightless
from pytest_graphsnap.capture.pytorch.digests import sketch
from pytest_graphsnap.diff.settle import settled
from tests.corpus import pairs, zoo
from tests.support import Net, compared, floats


def edited(edit, **options):
    torch.manual_seed(0)
    before = pairs.Stack(3)
    after = copy.deepcopy(before)
    with torch.no_grad():
        edit(after)
    return compared(before, after, pairs.hidden(), **{"numerics": True, **options})


def test_the_first_module_that_diverges_is_named():
    (change,) = edited(lambda m: m.layers[1].mlp.up.weight.mul_(1.01)).changes
    assert (change.kinds, change.where) == (("numerics",), "layers.1.mlp.up")


def test_the_first_nan_is_named():
    def edit(model):
        model.layers[0].norm1.bias.add_(1)
        model.layers[2].attn.v_proj.bias[0] = torch.nan

    text = str(edited(edit))
    assert "the output of layers.0.norm1 is the first to diverge" in text
    assert "the first NaN or infinity is in the output of layers.2.attn.v_proj" in text


def test_rounding_passes_unless_exact_and_an_update_leaves_it():
    def nudge(model):
        model.layers[0].mlp.up.weight.mul_(1 + 2e-7)

    found = edited(nudge, backward=lambda out: out[..., 0].sum())
    assert not found.changes and found.old.code != found.new.code
    assert settled(found.old._snapshot.main, found.new._snapshot.main) == found.old._snapshot.main
    assert edited(nudge, numerics="exact") and not edited(lambda m: None, numerics="exact")


@pytest.mark.parametrize("loose", [0.1, (0.1, 0.0), {"rtol": 0, "atol": 0.1}])
def test_tolerances(loose):
    assert not edited(lambda m: m.layers[1].mlp.up.weight.mul_(1.01), numerics=loose)


def test_a_gradient_has_a_fingerprint():
    def scale(model):
        model.norm.bias.register_hook(lambda grad: grad * 2)

    assert "the gradient of norm.bias is the first" in str(edited(scale, backward=True))


@pytest.mark.parametrize("size", [2, 100, 5000, 1_100_000])
def test_a_sketch_sees_a_permutation(size):
    x = floats(size)
    assert not sketch(x).close(sketch(x.roll(1)), 1e-4)
    assert sketch(x).close(sketch(x * (1 + 1e-6)), 1e-4)


def test_another_thread_count_passes():
    model, _, inputs = zoo.build("llama")
    one = capture(model, inputs, numerics=True, backward=True)
    torch.set_num_threads(2)
    try:
        assert not diff(one, capture(model, inputs, numerics=True, backward=True)).changes
    finally:
        torch.set_num_threads(1)


def test_a_persistent_table_is_compared_only_with_numerics():
    before, after = nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4).eval()
    after.running_var.mul_(2)
    assert not compared(before, after, floats(3, 4))
    assert compared(before, after, floats(3, 4), numerics=True)


def test_the_code_above_the_fingerprints_is_unchanged():
    model = nn.Linear(4, 4)
    code = capture(model, floats(4), numerics=True).code
    assert capture(model, floats(4)).code.startswith(code[: code.index("NUMERICS")])


def test_meta_tensors_and_bad_options_are_errors():
    with weightless():
        model = nn.Linear(4, 4)
    with pytest.raises(CaptureError, match="needs real values"):
        capture(model, floats(4), numerics=True)
    for bad in ("close", -1, {"tol": 1}):
        with pytest.raises(SettingsError, match='True, "exact", or tolerances'):
            capture(nn.ReLU(), floats(4), numerics=bad)


def test_a_leaf_that_forward_makes_has_no_fingerprint():
    def forward(x):
        return x * torch.ones(4).requires_grad_()

    graph = capture(forward, floats(4).requires_grad_(), backward=True, numerics=True)
    assert [s.path for s in graph._snapshot.main.numerics.samples if s.role == "gradient"] == ["x"]


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_large_mask_value_does_not_drown_the_rest(fill):
    def build(shift):
        mask = nn.Buffer(torch.full((4, 4), fill).triu(1))
        bias = nn.Parameter(floats(4) + shift)
        return Net(lambda self, x: x + self.bias + self.mask, mask=mask, bias=bias)

    assert compared(build(0), build(0.01), floats(4, 4), numerics=True).kinds == ("numerics",)
    assert not compared(build(0), build(1e-6), floats(4, 4), numerics=True)


def test_independent_calls_of_one_module_may_trade_places():
    def build(scales, shift=0.0):
        def forward(self, x):
            found = {scale: self.part(x * scale) for scale in scales}
            return found[2] - found[3] * found[4]

        return Net(
            forward, part=Net(lambda self, x: x + self.bias, bias=nn.Parameter(floats(4) + shift))
        )

    before, x = build((2, 3, 4)), floats(3, 4)
    assert not compared(before, build((4, 2, 3)), x, numerics=True).changes
    assert compared(before, build((4, 2, 3), 0.1), x, numerics=True).kinds == ("numerics",)
