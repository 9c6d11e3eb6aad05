"""`init=True`: the distribution that each parameter starts from."""

import contextlib
import itertools
import math

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pytest_graphsnap import CaptureError, capture, diff, fake_world, weightless
from pytest_graphsnap.diff.settle import settled
from pytest_graphsnap.graph import starts
from pytest_graphsnap.report.wording.uncovered import blind_spots
from tests.corpus import zoo
from tests.support import OLDEST_TORCH, Net, compared, parse

X = torch.ones(1)
PLACES = pytest.mark.parametrize("place", [contextlib.nullcontext, weightless])


def holding(initialise, shape=(64, 64), seed=0, place=contextlib.nullcontext):
    torch.manual_seed(seed)
    with place():
        model = Net(lambda m, x: x + 1, weight=nn.Parameter(torch.empty(shape)))
        with torch.no_grad():
            initialise(model.weight)
    return model


def table(model):
    code = capture(model, X, init=True).code
    return code[code.index("INIT = {") : code.index("__all__")].splitlines()[1:-2]


def padded(w):
    w.normal_()[3].zero_()


def forget_gate(w):
    w.zero_()[16:32].fill_(1)


def thirds(w):
    for part, std in zip(w.chunk(3), (0.5, 0.5, 2)):
        nn.init.normal_(part, std=std)


def as_timm_truncates(w):
    w.uniform_(-0.9545, 0.9545).erfinv_().mul_(0.1 * math.sqrt(2)).clamp_(-0.2, 0.2)


INITIALISERS = {
    "normal": nn.init.normal_,
    "narrow": lambda w: w.data.normal_(std=0.02),
    "scaled": lambda w: w.normal_(std=0.02).div_(2),
    "shifted": lambda w: nn.init.normal_(w, 1, 0.02),
    "uniform": lambda w: w.uniform_(-(3**0.5), 3**0.5),
    "kaiming": lambda w: nn.init.kaiming_uniform_(w.T, a=8),
    "truncated": lambda w: nn.init.trunc_normal_(w, std=3, a=-4, b=4),
    "by hand": as_timm_truncates,
    "orthogonal": lambda w: nn.init.orthogonal_(w, 2),
    "sparse": lambda w: nn.init.sparse_(w, 0.5),
    "copied": lambda w: w.copy_(torch.rand(64, 64).mul(5).exp().log1p()),
    "counted": lambda w: w.copy_(torch.arange(1.0, 65).log().expand(64, 64)),
    "zeros": nn.init.zeros_,
    "ones": nn.init.ones_,
    "small": lambda w: nn.init.constant_(w, 1e-6),
    "eye": nn.init.eye_,
    "padded": padded,
    "forget gate": forget_gate,
    "thirds": thirds,
}


@pytest.mark.slow
def test_each_initialiser_is_told_from_every_other_but_not_from_itself():
    ways = ((0, contextlib.nullcontext), (1, contextlib.nullcontext), (2, weightless))
    found = [
        (name, parse(capture(holding(f, seed=seed, place=place), X, init=True).code))
        for name, f in INITIALISERS.items()
        for seed, place in ways
        if not (OLDEST_TORCH and place is weightless and name in ("orthogonal", "sparse"))
    ]
    pairs = itertools.combinations(found, 2)
    assert [(a, b) for (a, x), (b, y) in pairs if bool(diff(x, y)) != (a != b)] == []


def test_without_weights_the_figures_are_the_laws_own_whatever_the_seed():
    for seed in (0, 1):
        assert table(holding(lambda w: w.normal_(0.5, 0.02), (8,), seed, weightless)) == [
            '    "weight": "random std=0.02 mean=0.5 kurtosis=3 n=32768",'
        ]
    a, b = (holding(lambda w, s=s: w.normal_(0, s), (8,), place=weightless) for s in (0.02, 0.022))
    assert compared(a, b, X, init=True).kinds == ("init",)


@pytest.mark.slow
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize("size", [1, 2, 8, 64])
def test_other_seeds_pass_for_small_tensors(draw, size):
    graphs = [
        capture(holding(lambda w: w.copy_(draw(size)), (size,), seed), X, init=True)
        for seed in range(60)
    ]
    found = [graph._snapshot.main.measures.init["weight"] for graph in graphs]
    pairs = itertools.combinations(found, 2)
    assert not any(starts.difference(a, b, starts.limit_for(4)) for a, b in pairs)


def test_a_draw_that_is_tiled_counts_once():
    a, b = (holding(lambda w: w.copy_(torch.randn(8)), (512, 8), seed) for seed in (0, 1))
    assert not compared(a, b, X, init=True)


def test_one_number_is_compared_if_it_was_typed_and_declared_if_not():
    def scalar(value, place=contextlib.nullcontext):
        with place():
            return Net(lambda m, x: x * m.scale, scale=nn.Parameter(torch.tensor(value)))

    assert compared(scalar(0.1), scalar(0.5), X, init=True)
    assert compared(scalar(0.0), scalar(math.e), X, init=True)
    assert compared(scalar(math.pi, weightless), scalar(math.e, weightless), X, init=True)
    assert blind_spots(capture(scalar(math.pi), X, init=True)._snapshot) == [
        "one initial value may be a draw; build under `weightless()` to pin it: scale"
    ]


@PLACES
def test_a_lost_depth_scaling_is_one_change(place):
    def gpt2(seed, scaled=True):
        torch.manual_seed(seed)
        config = transformers.GPT2Config(n_layer=4, n_embd=16, n_head=2, vocab_size=32)
        with place():
            model = transformers.GPT2LMHeadModel(config).eval()
            for layer in () if scaled else model.transformer.h:
                nn.init.normal_(layer.mlp.c_proj.weight, std=0.02)
        return model

    tokens = torch.zeros(1, 4, dtype=torch.long)
    assert not compared(gpt2(0), gpt2(1), tokens, init=True).changes
    (change,) = compared(gpt2(0), gpt2(1, scaled=False), tokens, init=True).changes
    assert (change.where, change.kinds) == ("transformer.h.{0..3}.mlp.c_proj", ("init",))


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_real_weights_and_none_agree(name):
    real, _, inputs = zoo.build(name)
    with weightless():
        empty = type(real)(real.config).eval()
    assert not compared(real, empty, inputs, init=True).changes


def stack(depth, seed, std=lambda layer: 0.02):
    torch.manual_seed(seed)
    layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(depth)))
    for at, layer in enumerate(layers):
        nn.init.normal_(layer.weight, std=std(at))
    return Net(lambda m, x: x + 1, layers=layers)


def test_a_deep_stack_is_one_row_and_shows_what_no_layer_would():
    assert len(table(stack(48, 0))) == 1
    assert not compared(stack(48, 0), stack(48, 1), X, init=True)
    (change,) = compared(stack(48, 0), stack(48, 1, lambda _: 0.025), X, init=True).changes
    assert change.where == "layers.{0..47}"
    odd = stack(48, 1, lambda at: 0.5 if at == 7 else 0.02)
    assert [c.where for c in compared(stack(48, 0), odd, X, init=True).changes] == ["layers.7"]


def test_an_update_keeps_the_figures_that_still_hold():
    old = parse(capture(stack(6, 0), X, init=True).code)._snapshot.main
    same, wider = (
        capture(model, X, init=True)._snapshot.main
        for model in (stack(6, 1), stack(6, 1, lambda _: 1.0))
    )
    assert settled(old, same).measures == old.measures
    assert settled(old, wider).measures == wider.measures


def test_a_cast_keeps_a_law_and_a_write_after_the_block_loses_it():
    def build():
        with weightless():
            return Net(lambda m, x: x + 1, proj=nn.Linear(4, 4))

    assert all("random" in row for row in table(build().double()))
    model = build()
    nn.init.zeros_(model.proj.bias)
    assert blind_spots(capture(model, X, init=True)._snapshot) == [
        "initial values unknown, so not compared: proj.bias"
    ]
    assert compared(build(), model, X, init=True).kinds == ("init",)


def test_a_lost_initialiser_fails_without_weights():
    a, b = (holding(f, place=weightless) for f in (nn.init.ones_, lambda w: None))
    assert "1 -> not initialised" in str(compared(a, b, X, init=True))


def test_where_it_cannot_work():
    assert "INIT = {}" in capture(nn.ReLU(), X, init=True).code
    with pytest.raises(CaptureError, match=r"inside `with weightless\(\):`"):
        capture(nn.Linear(1, 1, device="meta"), X, init=True)


@pytest.mark.parametrize("inside", [False, True])
def test_sharding_keeps_the_laws(inside):
    def rows(model):
        return capture(model, torch.ones(8), init=True)._snapshot.main.measures.init

    with fake_world(2):
        mesh = init_device_mesh("cpu", (2,))
        with weightless():
            whole, sharded = nn.Linear(8, 8), nn.Linear(8, 8)
            if inside:
                fully_shard(sharded, mesh=mesh)
        if not inside:
            fully_shard(sharded, mesh=mesh)
        assert rows(sharded) == rows(whole)


def test_a_weight_is_initialised_through_the_variable_that_it_was_built_in():
    with weightless():
        weight = nn.Parameter(torch.zeros(64, 64))
        model = Net(lambda m, x: x + 1, weight=weight)
        nn.init.normal_(weight)
    assert table(model) == table(holding(nn.init.normal_, place=weightless))
