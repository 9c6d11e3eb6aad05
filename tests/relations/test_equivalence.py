"""`assert_equivalent` on pairs that are right, and on the same pairs with one fault."""

import copy
import random
import warnings
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_graphsnap import CaptureError, SettingsError, assert_equivalent
from tests.support import chain, floats

X = floats(2, 5, 8)
IDS = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 0, 0]])
SPARSE = floats(2, 2).to_sparse()
PAIRS = {}


def pair(*mentions):
    return lambda make: PAIRS.setdefault(make.__name__, (make, mentions))


class Body(nn.Module):
    def __init__(self, body, **members):
        super().__init__()
        self.body, self.proj = body, nn.Linear(8, 8)
        for name, member in members.items():
            (self.register_buffer if type(member) is torch.Tensor else self.__setattr__)(
                name, member
            )

    def forward(self, *inputs):
        return self.body(self, *inputs)


def linears(*names):
    return {name: nn.Linear(8, 8) for name in names}


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        assert_equivalent(*arguments, **options)
    assert len(str(caught.value).splitlines()) <= 40
    return str(caught.value)


@pair("qkv.weight[8:16] holds v.weight, where k.weight is expected")
def fused_projections(wrong):
    split = Body(lambda m, x: attend(m.q(x), m.k(x), m.v(x)), **linears("q", "k", "v"))
    fused = Body(lambda m, x: attend(*m.qkv(x).chunk(3, -1)), qkv=nn.Linear(8, 24))

    def convert(state):
        for kind in ("weight", "bias"):
            parts = [state.pop(f"{name}.{kind}") for name in ("qvk" if wrong else "qkv")]
            state[f"qkv.{kind}"] = torch.cat(parts)
        return state

    return split, fused, X, {"weights": convert, "backward": True}


@pair("w holds proj.weight, where its transpose is expected")
def square_weight_is_transposed(wrong):
    port = Body(lambda m, x: x @ m.w + m.proj.bias, w=nn.Parameter(torch.empty(8, 8)))

    def convert(state):
        return {**state, "w": state["proj.weight"] if wrong else state["proj.weight"].T}

    return Body(lambda m, x: m.proj(x)), port, X, {"weights": convert}


@pair("b.weight holds a.weight, where b.weight is expected")
def one_weight_is_used_twice(wrong):
    model = chain(a=nn.Linear(8, 8, bias=False), act=nn.Tanh(), b=nn.Linear(8, 8, bias=False))

    def convert(state):
        return {**state, "b.weight": state["a.weight" if wrong else "b.weight"]}

    return model, copy.deepcopy(model), X, {"weights": convert}


@pair("gradient of weight is 2 times the reference's")
def converter_goes_through_numpy(wrong):
    port = nn.Linear(8, 4)
    if wrong:
        port.weight.register_hook(lambda gradient: 2 * gradient)

    def convert(state):
        return {key: torch.from_numpy(value.numpy().copy()) for key, value in state.items()}

    return nn.Linear(8, 4), port, X, {"weights": convert, "backward": True}


@pair("outputs differ", "reads")
def converter_writes_to_its_argument(wrong):
    def convert(state):
        state["weight"] *= 3 if wrong else 2
        return state

    reference = nn.Linear(8, 4, bias=False)
    return lambda x: 2 * reference(x), nn.Linear(8, 4, bias=False), X, {"weights": convert}


@pair("outputs differ by", "rsqrt")
def epsilon_of_a_norm_that_casts_to_float32(wrong):
    def norm(m, x):
        x = m.proj(x).float()
        return x * (x.square().mean(-1, keepdim=True) + (2e-9 if wrong else 1e-9)).rsqrt()

    return Body(lambda m, x: F.rms_norm(m.proj(x), (8,), eps=1e-9)), Body(norm), X / 100, {}


@pair("large random", "clamp")
def clamp_that_only_large_values_reach(wrong):
    port = Body(lambda m, x: m.proj(x).clamp(max=10 if wrong else torch.inf))
    return Body(lambda m, x: m.proj(x)), port, X, {}


@pair("outputs differ", "table: each side")
def table_is_rounded_on_one_side(wrong):
    def table(base):
        return (torch.arange(5.0)[:, None] * 300 * base ** -(torch.arange(8.0) / 8)).cos()

    def computed(m, x):
        return m.proj(x) * table(10.0)

    kept = Body(lambda m, x: m.proj(x) * m.table, table=table(10.0).float())
    if wrong:
        return kept, Body(kept.body, table=table(10.01)), X, {}
    return Body(computed), Body(lambda m, x: m.proj(x) * m.table, table=_in64(table).float()), X, {}


def _in64(table):
    torch.set_default_dtype(torch.float64)
    try:
        return table(10.0)
    finally:
        torch.set_default_dtype(torch.float32)


@pair("outputs differ", "half()")
def cast_to_a_narrower_dtype(wrong):
    port = Body(lambda m, x: m.proj(x).half().float() if wrong else m.proj(x).double().float())
    return Body(lambda m, x: m.proj(x)), port, X, {}


@pair("own dtypes")
def cast_that_aliases_only_in_float32(wrong):
    def body(m, x):
        y = m.proj(x)
        return (y.float() if wrong else y.clone()).mul_(2) + y

    return Body(lambda m, x: 3 * m.proj(x)), Body(body), X, {}


@pair("outputs differ")
def view_of_a_weight_in_a_closure(wrong):
    proj = nn.Linear(8, 8, bias=False)
    half = proj.weight.detach()[4 if wrong else 0 :][:4]
    return lambda x: proj(x)[..., :4], lambda x: x @ half.T, X, {}


@pair("update of weight", "1.1 times")
def training_steps(wrong):
    def step(rate):
        model = nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)

        def call(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return call

    return step(0.1), step(0.11 if wrong else 0.1), X, {}


@pair("update of norm.running_mean")
def statistics_are_updated_twice(wrong):
    def model(wrapped):
        return Body(lambda m, x: wrapped(m.norm, m.proj(x)), norm=nn.BatchNorm1d(5))

    def again(norm, x):
        return checkpoint(norm, x, use_reentrant=True) if wrong else norm(x)

    return model(lambda norm, x: norm(x)), model(again), X, {"backward": True}


@pair("gradient of the input x", "in the backward pass", "in backward: return")
def custom_backward_of_the_input(wrong):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (2 * ctx.saved_tensors[0] + (0.1 if wrong else 0))

    def reference(x, m=Body(None)):  # noqa: B008
        return m.proj(x * x)

    def port(x, m=Body(None)):  # noqa: B008
        return m.proj(Square.apply(x))

    return reference, port, X, {"backward": True}


@pair("gradient of embed.weight")
def weights_are_tied_on_one_side(wrong):
    def model(tied):
        def body(m, ids):
            return m.head(m.embed(ids).tanh())

        made = Body(body, embed=nn.Embedding(9, 8), head=nn.Linear(8, 9, bias=False))
        made.head.weight = made.embed.weight if tied else made.head.weight
        return made

    return model(True), model(not wrong), IDS, {"backward": True}


@pair("first differs at mul")
def right_part_of_a_wrong_tensor_is_picked_out(wrong):
    def model(scale):
        def body(m, x):
            h = x * torch.tensor([1.5, scale])[:, None, None]
            return m.proj(h[[0]]).sum() + m.proj(h).softmax(-1)

        return Body(body)

    return model(1), model(2 if wrong else 1), X, {}


@pair("first differs at native_batch_norm in norm")
def later_layer_writes_to_chunks_of_one_tensor(wrong):
    def model(eps):
        return chain(norm=nn.BatchNorm1d(8, eps), cell=nn.GRUCell(8, 8)).eval()

    return model(1e-5), model(1e-2 if wrong else 1e-5), X[0], {}


@pair("above length 64")
def window_that_only_long_inputs_pass(wrong):
    def port(x):
        return (x[:, :64] if wrong and x.size(1) > 64 else x).sum(1)

    return lambda x: x.sum(1), port, X, {"vary": True}


@pair("only the other side raises", "at batch 1", "test_equivalence.py:")
def squeeze_drops_a_batch_of_one(wrong):
    def port(x):
        return (x[:, :, :1].squeeze() if wrong else x[:, :, 0]).sum(1)

    return lambda x: x[..., 0].sum(1), port, X, {"vary": True}


@pair("in train mode", "draws random numbers")
def dropout_is_left_out(wrong):
    def model(rate):
        return chain(proj=nn.Linear(8, 8), drop=nn.Dropout(rate)).eval()

    return model(0.5), model(0.0 if wrong else 0.5), X, {"vary": {"sizes": False}}


@pair("with padding")
def mask_is_ignored(wrong):
    def mean(x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    port = (lambda x, mask: x.mean(1)) if wrong else mean
    return mean, port, (X, torch.ones(2, 5, dtype=torch.long)), {"vary": {"sizes": False}}


@pair("tolerance 0.05", "first difference of any size")
def copy_in_bfloat16(wrong):
    reference = chain(a=nn.Linear(8, 8), act=nn.GELU(), b=nn.Linear(8, 8))
    port = copy.deepcopy(reference).bfloat16()
    port.act = nn.SiLU() if wrong else port.act
    return reference, port, X, {"tolerance": 0.05}


@pair("own weights")
def weights_are_rounded_in_place(wrong):
    reference = nn.Linear(8, 8)
    port, steps = copy.deepcopy(reference), 3 if wrong else 300
    port.weight.data = (port.weight.data * steps).round() / steps
    return reference, port, X, {"tolerance": 0.02}


@pair("output.b differs")
def other_containers(wrong):
    @dataclass
    class Both:
        a: torch.Tensor
        b: float

    named = namedtuple("named", "first second")
    return (
        lambda x: Both(x.exp(), float(x.sum())),
        lambda x: named(x.exp().numpy(), x.sum() + wrong),
        X,
        {},
    )


@pair("same values, in another order", "flip")
def result_is_in_another_order(wrong):
    return lambda x: x.exp(), lambda x: x.exp().flip(1) if wrong else x.exp(), X, {}


@pair("outputs differ")
def state_in_a_closure_is_put_back_between_runs(wrong):
    cache = []

    def stepped(x):
        for t in range(x.size(1) - wrong):
            cache.append(x[:, t])
        return torch.stack(cache).sum(0)

    return lambda x: x.sum(1), stepped, X, {}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PAIRS)
def test_the_right_one_passes(name):
    *arguments, options = PAIRS[name][0](False)
    assert_equivalent(*arguments, **options)


@pytest.mark.parametrize("name", PAIRS)
def test_the_wrong_one_fails_and_says_why(name):
    make, mentions = PAIRS[name]
    *arguments, options = make(True)
    report = failure(*arguments, **options)
    assert [word for word in mentions if word not in report] == [], report


def test_the_whole_report(monkeypatch, request):
    def gated(m, x):
        return m.down(F.silu(m.gate(x)) * m.up(x))

    def port(m, x):
        gate = m.gate(x)
        return m.down(F.gelu(gate) * m.up(x))

    monkeypatch.chdir(request.path.parent)
    line = port.__code__.co_firstlineno
    report = failure(*(Body(body, **linears("gate", "up", "down")) for body in (gated, port)), X)
    head, _, *lines = report.splitlines()
    assert head.endswith("on random weights and the given inputs, in float64")
    assert [text for text in lines if "called from" not in text] == [
        "  + the other first differs at gelu",
        f"  +   test_equivalence.py:{line + 2} in port: return m.down(F.gelu(gate) * m.up(x))",
        "  + last agrees at addmm in gate",
        f"  +   test_equivalence.py:{line + 1} in port: gate = m.gate(x)",
        "  - the reference first differs at silu",
        f"  -   test_equivalence.py:{line - 2} in gated: "
        "return m.down(F.silu(m.gate(x)) * m.up(x))",
        "  - last agrees at addmm in gate",
    ]


def test_code_that_cannot_run_in_float64_is_compared_in_its_own_dtype():
    def strict(x, shift=0.0):
        assert x.dtype == torch.float32, "float32 only"
        return x.exp() + shift

    with pytest.warns(UserWarning, match="cannot run in float64.*float32 only"):
        assert_equivalent(torch.exp, strict, X)
    assert "own dtypes" in failure(torch.exp, lambda x: strict(x, 0.01), X)


def test_a_step_in_numpy_float32_is_no_difference():
    def port(x):
        return x + torch.from_numpy(np.tanh(x.numpy().astype("float32")))

    assert_equivalent(lambda x: x + x.tanh(), port, X)


def test_a_model_from_inference_mode_is_an_error():
    with torch.inference_mode():
        model = nn.Linear(8, 2)
    with pytest.raises(CaptureError, match="inference_mode"):
        assert_equivalent(nn.Linear(8, 2), model, X)


def test_a_narrower_result_needs_a_tolerance():
    reference = nn.Embedding(9, 8)
    assert "`tolerance=`" in failure(reference, copy.deepcopy(reference).bfloat16(), IDS)


def test_one_tensor_stands_for_one_of_several_named_results():
    def reference(x):
        return {"loss": x.sum(), "logits": x.exp()}

    with pytest.warns(UserWarning, match=r"not compared.*output\.loss"):
        assert_equivalent(reference, torch.exp, X)


@pytest.mark.parametrize(
    ("reference", "other", "options", "said"),
    [
        (nn.Linear(8, 2), nn.Linear(8, 2), {"weights": lambda s: {"weight": s["weight"]}}, "bias"),
        (nn.Linear(8, 2), nn.Linear(8, 3), {"weights": dict}, r"mismatch for weight.*\[2, 8\]"),
        (nn.Linear(8, 2), nn.Linear(8, 2), {"weights": lambda s: s["w"]}, "raised KeyError"),
        (nn.Linear(8, 2), nn.Linear(8, 2), {"weights": lambda s: None}, "not a NoneType"),
        (nn.Linear(8, 2), chain(a=nn.Linear(8, 2)), {"weights": dict}, "Did you mean 'a.weight'"),
        (torch.exp, torch.exp, {"weights": dict}, "needs a module"),
        (nn.Linear(8, 2), nn.Linear(7, 2), {}, "the other raised RuntimeError"),
        (nn.Linear(7, 2), nn.Linear(8, 2), {}, "the reference raised RuntimeError"),
        (lambda x: (x, x + 1), lambda x: x, {}, "cannot be paired"),
        (lambda x: None, lambda x: None, {}, "nothing was compared"),
        (lambda x: x * torch.nan, lambda x: x, {}, "nothing was compared"),
        (lambda x: x > 0, lambda x: x > 0, {"backward": True}, "no gradient"),
        (nn.Linear, nn.ReLU(), {}, "the class Linear"),
        (nn.LazyLinear(2), nn.Linear(8, 2), {}, "lazy"),
        (nn.Linear(8, 2, device="meta"), nn.Linear(8, 2), {}, "meta device"),
    ],
)
def test_bad_input_is_an_error_with_its_cause(reference, other, options, said):
    with pytest.raises(CaptureError, match=said):
        assert_equivalent(reference, other, X, **options)


@pytest.mark.parametrize(
    "options", [{"weights": {}}, {"tolerance": -1}, {"tolerance": True}, {"vary": {"width": [3]}}]
)
def test_a_bad_option_is_an_error(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        assert_equivalent(nn.Linear(8, 2), nn.Linear(8, 2), X, **options)


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("convert", [None, dict])
def test_everything_is_left_as_it_was(wrong, convert):
    def body(m, x):
        m.calls.append(random.random())
        m.count += 1
        return m.norm(m.proj(x.mul_(2))) + 0 * torch.rand(())

    models = [Body(body, norm=nn.BatchNorm1d(5), calls=[], count=torch.zeros(())) for _ in "ab"]
    models[1].norm.eps += wrong
    models[0].proj.weight.grad = gradient = torch.ones(8, 8)
    pending, x = models[0].proj(X).sum(), X.clone()
    before = copy.deepcopy([model.state_dict() for model in models])
    addresses = [p.data_ptr() for model in models for p in model.parameters()]
    states = torch.get_rng_state(), random.getstate()
    with pytest.raises(AssertionError) if wrong else warnings.catch_warnings(action="error"):
        assert_equivalent(*models, x, weights=convert, backward=True, vary=True)
    torch.testing.assert_close([model.state_dict() for model in models], before, rtol=0, atol=0)
    assert addresses == [p.data_ptr() for model in models for p in model.parameters()]
    assert torch.equal(x, X) and all(model.training and not model.calls for model in models)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert models[0].proj.weight.grad is gradient and models[1].proj.weight.grad is None
    assert torch.get_default_dtype() is torch.float32
    pending.backward()
    assert not torch.equal(models[0].proj.weight.grad, torch.ones(8, 8))


def test_a_port_may_overwrite_an_input_only_as_the_reference_does():
    def plain(x):
        return (x * 2).tanh()

    def in_place(x):
        return x.mul_(2).tanh()

    with pytest.raises(AssertionError, match="the input x after the call is 2 times") as failure:
        assert_equivalent(plain, in_place, X)
    assert "x.mul_(2)" in str(failure.value)
    assert_equivalent(in_place, lambda x: x.add_(x).tanh(), X)
    assert_equivalent(in_place, plain, X)


@pytest.mark.parametrize("fill", [0.0, torch.finfo(torch.float32).max])
def test_a_tolerance_is_a_share_of_the_largest_element_that_is_no_fill(fill):
    def scaled(factor):
        return lambda x: F.pad(x * factor, (0, 1), value=fill)

    assert_equivalent(scaled(1), scaled(1.04), X, tolerance=0.05)
    assert "tolerance 0.05" in failure(scaled(1), scaled(1.09), X, tolerance=0.05)


@pytest.mark.parametrize(("rows", "options"), [(2, {"tolerance": 0.05}), (1, {"vary": True})])
def test_an_inputs_gradient_is_compared_in_every_trial(rows, options):
    reference = Body(lambda m, x: m.proj(x))
    other = Body(lambda m, x: m.proj(x.detach() if len(x) == rows else x))
    assert "the gradient of the input" in failure(reference, other, X, backward=True, **options)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("rows", "options"), [(2, {}), (1, {"vary": True})])
def test_a_reentrant_checkpoint_of_a_plain_input_trains_nothing(rows, options):
    def checkpointed(reentrant):
        def body(m, x):
            hidden = checkpoint(m.proj, x, use_reentrant=reentrant and len(x) == rows)
            return hidden * m.proj.bias

        return Body(body)

    said = failure(checkpointed(False), checkpointed(True), X, backward=True, **options)
    assert "gradient" in said and "proj.weight" in said


def test_an_input_that_the_reference_takes_out_of_torch_gets_no_gradient():
    def scaled(limit):
        return Body(lambda m, x: m.proj(torch.from_numpy(x.numpy()).clamp(max=limit)))

    assert "on large random" in failure(scaled(9), scaled(10), X, backward=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y.numpy()[::-1],
        lambda y: np.array(["no", "yes"])[(y > 1).long().numpy()],
        lambda y: SPARSE @ y.flatten(1),
    ],
    ids=["reversed array", "array of strings", "sparse table"],
)
@pytest.mark.filterwarnings("error")
def test_unusual_arrays_are_compared(form):
    assert_equivalent(lambda x: form(x * 2), lambda x: form(x + x), X)
    assert "outputs differ" in failure(lambda x: form(x * 2), lambda x: form(x * 3), X)


def test_a_weight_may_be_stored_in_float8():
    def model(scale):
        weight = nn.Parameter(floats(8, 8).to(torch.float8_e4m3fn), requires_grad=False)
        return Body(lambda m, x: x @ m.weight.float() * scale, weight=weight)

    assert_equivalent(model(1), model(1), X)
    assert "2 times" in failure(model(1), model(2), X)


@pytest.mark.parametrize("weights", [None, dict])
@pytest.mark.parametrize("name", ["ema", "running_mean"])
def test_a_moving_average_is_compared_whether_it_is_written_or_replaced(name, weights):
    def averaging(share, in_place):
        def body(m, x):
            old, mean = getattr(m, name), x.detach().mean((0, 1))
            setattr(m, name, (old.lerp_ if in_place else old.lerp)(mean, share))
            return m.proj(x)

        return Body(body, **{name: torch.ones(8)})

    for in_place in (True, False):
        reference = averaging(0.1, in_place)
        assert_equivalent(reference, averaging(0.1, not in_place), X, weights=weights)
        with pytest.raises(AssertionError, match=f"(?s)update.*{name}"):
            assert_equivalent(reference, averaging(0.2, in_place), X, weights=weights)
        assert getattr(reference, name).eq(1).all()
