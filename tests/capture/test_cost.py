"""`cost=True`: FLOPs, peak memory, syncs and dropped work."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pytest_graphsnap import capture, weightless
from tests.support import Net, both, chain, compared, floats, parse

X = floats(2, 5, 8)


def usage(model, inputs, **options):
    stored = parse(capture(model, inputs, cost=True, **options).code)
    return stored._snapshot.main.measures.cost


def net(body):
    return Net(body, proj=nn.Linear(8, 8))


def llama(layers, attention="sdpa"):
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=layers, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=50, use_cache=False, attn_implementation=attention,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("place", [contextlib.nullcontext, weightless])
def test_a_llama_has_the_flops_of_the_closed_form(attention, place):
    batch, length, width, inner, narrow, vocabulary, layers = 2, 7, 32, 48, 16, 50, 3
    with place():
        model = llama(layers, attention)
    found = usage(model, torch.zeros(batch, length, dtype=torch.long))
    weights = layers * (2 * width * (width + narrow) + 3 * width * inner) + width * vocabulary
    expected = batch * length * (2 * weights + layers * 4 * length * width)
    assert found[""].flops - found["model.rotary_emb"].flops == expected


def test_the_table_is_as_short_at_any_depth_and_the_same_without_weights():
    tokens = torch.zeros(1, 4, dtype=torch.long)
    sizes = [len(capture(llama(n), tokens, cost=True).code.splitlines()) for n in (3, 12)]
    assert sizes[0] == sizes[1]
    with weightless():
        empty = llama(3)
    assert usage(empty, tokens) == usage(llama(3), tokens)


LAYERS = {
    "convolution": lambda: (nn.Conv1d(5, 10, 3, groups=5), X),
    "transposed": lambda: (nn.ConvTranspose1d(5, 3, 3, stride=2), X),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), X),
    "cross attention": lambda: (
        nn.MultiheadAttention(8, 2, kdim=4, vdim=4),
        (X, *[floats(3, 5, 4)] * 2),
    ),
    "lstm": lambda: (nn.LSTM(8, 6, 2, bidirectional=True), X),
    "gru": lambda: (nn.GRU(8, 6), X),
    "cell": lambda: (nn.LSTMCell(8, 6), X[0]),
    "einsum": lambda: (net(lambda m, x: torch.einsum("btd, ed", x, m.proj.weight)), X),
}


@pytest.mark.parametrize("name", LAYERS)
def test_flops_are_those_that_torch_counts_with_its_fused_kernels_off(name):
    model, inputs = LAYERS[name]()
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with unfused, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*inputs if isinstance(inputs, tuple) else (inputs,))
    assert usage(model, inputs)[""].flops == counter.get_total_flops() > 0


def test_the_backward_pass_is_counted():
    model = nn.Sequential(nn.Conv1d(5, 5, 1), nn.ConvTranspose1d(5, 5, 1), nn.Linear(8, 4))
    with FlopCounterMode(display=False) as counter:
        model(X).sum().backward()
    assert usage(model, X, backward=True)[""].flops == counter.get_total_flops()
    x = floats(1, 2, 5, 8).requires_grad_()
    attention = Net(lambda m, x: F.scaled_dot_product_attention(x, x, x))
    assert usage(attention, x, backward=True)[""].flops == 3.5 * usage(attention, x)[""].flops
    lstm = nn.LSTM(8, 6)
    assert usage(lstm, X, backward=True)[""].flops > 2 * usage(lstm, X)[""].flops


def test_the_peak_follows_each_tensor_to_its_last_use():
    assert usage(Net(lambda m, x: x.exp().exp().exp()), X)[""].peak == 2 * X.nbytes
    assert usage(Net(lambda m, x: x.exp().mT.exp_()[0]), X)[""].peak == X.nbytes
    assert usage(nn.Dropout(), X)[""].peak == X.nbytes
    assert usage(Net(lambda m, x: x.exp().double()), X)[""].peak == 3 * X.nbytes


def test_holding_all_parts_at_once_fails_although_the_graph_is_the_same():
    def build(new):
        def body(m, x):
            parts = ((x * k).exp() for k in range(2, 8))
            return [part.sum() for part in (list(parts) if new else parts)]

        return Net(body)

    assert not both(build, X).changes
    (change,) = both(build, X, cost=True).changes
    assert change.lines == ((" ", "peak bytes of activations: 660 -> 2,240 (+239%)"),)


def test_checkpointing_lowers_the_peak_of_training_and_adds_flops():
    def build(saving):
        blocks = [nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(6)]

        def body(m, x):
            for block in m.blocks:
                x = checkpoint(block, x, use_reentrant=False) if saving else block(x)
            return x

        return usage(Net(body, blocks=nn.ModuleList(blocks)), X, backward=True)[""]

    assert build(True).peak < build(False).peak / 2
    assert build(True).flops > build(False).flops


@pytest.mark.parametrize(
    "read",
    [
        lambda h: h.sum().item(),
        lambda h: h.tolist(),
        lambda h: bool(h.isnan().any()),
        lambda h: torch.equal(h, h),
        lambda h: h.cpu(),
        lambda h: f"{h.sum():.2f}",
        lambda h: str(h),
        lambda h: h.detach().numpy(),
        lambda h: h.nonzero(),
        lambda h: h[h > 0][torch.tensor([0])],
    ],
)
def test_a_read_on_the_host_is_a_sync(read):
    found = usage(chain(inner=net(lambda m, x: (read(h := m.proj(x)), h)[1])), X)
    assert (found[""].syncs, found["inner"].syncs, found["inner.proj"].syncs) == (1, 1, 0)


def test_dropped_work_fails_and_dropping_less_is_a_note():
    def build(new):
        return chain(a=net(lambda m, x: [m.proj(x) for _ in range(1 + new)][-1]), b=nn.Linear(8, 8))

    assert "outputs are the same: only the cost changed" in str(both(build, X, cost=True))
    (change,) = both(build, X, cost=True).changes
    assert (change.where, [text for _, text in change.lines]) == (
        "a.proj",
        [
            "FLOPs: 1,280 -> 2,560 (+100%); in the whole model 2,560 -> 3,840 (+50%)",
            "bytes of results that are dropped: 0 -> 320",
        ],
    )
    less = compared(build(True), build(False), X, cost=True)
    assert not less and less.kinds == ("inert",)
    for policy in ({"allow": "cost"}, {"ignore": "a"}):
        assert not compared(build(False), build(True), X, policy=policy, cost=True)
    assert compared(build(False), build(True), X, cost=True, focus="a")
    assert not compared(build(False), build(True), X, cost=True, focus="b")


def test_dropped_elementwise_work_fails():
    found = both(lambda new: net(lambda m, x: (new and x.softmax(-1), m.proj(x))[1]), X, cost=True)
    assert found.kinds == ("cost",)


@pytest.mark.parametrize(("rows", "fails"), [(1, False), (3, True)])
def test_flops_have_a_tolerance(rows, fails):
    def build(new):
        return net(lambda m, x: (new and m.proj(x[:rows]), m.proj(x))[1])

    assert bool(both(build, floats(100, 8), cost=True)) is fails


def test_work_that_moves_into_a_module_costs_no_more():
    def build(new):
        inner = Net(lambda m, x: (x @ x.mT).exp() if new else x)
        return Net(lambda m, x: m.inner(x) if new else (x @ x.mT).exp(), inner=inner)

    assert not both(build, X, cost=True)


def test_other_values_cost_the_same():
    model = net(lambda m, x: m.proj(x[x[..., 0] > 0]))
    assert not compared(model, model, X, X.abs(), cost=True).changes
