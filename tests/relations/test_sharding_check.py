"""`assert_parallel`: what it compares, and what its reports say."""

import inspect
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pytest_graphsnap import CaptureError, SettingsError, assert_parallel, fake_world
from pytest_graphsnap.relations.parallel.shards import Origins, unrounded
from pytest_graphsnap.verify.live import reference_trials
from tests.corpus.ways_to_shard import WAYS, Block, X, mine, sum_gradients, whole
from tests.support import OLDEST_TORCH

pytestmark = pytest.mark.slow


def check(parallelize, model=None, inputs=X, **options):
    assert_parallel(model or Block(), parallelize, inputs, **{"world_size": 2, **options})


def report(*args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


@pytest.fixture
def one_trial(monkeypatch):
    """Each trial starts the ranks anew."""
    monkeypatch.setattr(reference_trials, "_GAINS", {})


@pytest.mark.parametrize("name", WAYS)
def test_a_way_to_shard_passes_and_its_fault_is_named(name, one_trial, recwarn):
    if OLDEST_TORCH and name in ("hybrid_shards_on_a_square_mesh", "pipeline_split_by_tracing"):
        pytest.skip("a limit of this torch, which docs/accuracy.md lists")
    way = WAYS[name]
    options = {"inputs": way.inputs, "backward": way.backward, "world_size": way.world_size}
    check(partial(way.parallelize, wrong=False), way.build(), **options)
    assert not [each for each in recwarn if "float64" in str(each.message)]
    text = report(partial(way.parallelize, wrong=True), way.build(), **options)
    assert way.says in text and len(text.splitlines()) <= 40, text
    assert "# here" in text or "# here" not in inspect.getsource(way.parallelize)


def test_values_are_followed_from_one_rank_to_another():
    def call(model, x):
        if dist.get_rank() == 0:
            dist.send(model.up(model.norm(x)).relu(), 1)
            dist.broadcast(out := torch.empty_like(x), 1)
        else:
            dist.recv(hidden := torch.empty(4, 6, 16), 0)
            dist.broadcast(out := x + model.down(hidden), 1)
        return out

    text = report(lambda model: partial(call, model))
    assert "first differs at addmm in down, on rank 1" in text and ".relu(), 1)" in text
    assert "last agrees at addmm in up, on rank 0" in text
    assert "the reference first differs at gelu" in text


def test_a_fault_that_only_large_values_show():
    text = report(lambda model: lambda x: model(x.clamp(-6, 6)))
    assert text.startswith("outputs differ from one device's, on large random weights and inputs")


def test_the_model_and_the_random_state_are_left_alone(one_trial):
    model = Block()
    weight, random = model.up.weight.clone(), torch.get_rng_state()
    check(lambda copy: copy, model, backward=True)
    assert torch.equal(model.up.weight, weight) and model.up.weight.grad is None
    assert torch.equal(torch.get_rng_state(), random) and not dist.is_initialized()


def test_the_callers_own_process_group_is_left_alone(one_trial):
    with fake_world(8):
        check(lambda model: lambda x: whole(model(mine(x))))
        assert dist.get_world_size() == 8


def test_a_step_that_is_a_closure():
    model = Block()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    text = report(lambda copy: lambda x: copy(mine(x)), step)
    assert "the update of norm.weight is a partial sum" in text


def frozen_on_rank_1(model):
    model.up.bias.requires_grad_(dist.get_rank() == 0)
    return model


def detached(model):
    bias = model.down.bias.detach()
    del model.down.bias
    model.down.bias = bias
    return model


def data_parallel(model):
    sum_gradients(*model.parameters())
    return lambda x: whole(model(mine(x)))


@pytest.mark.parametrize(
    ("parallelize", "said"),
    [
        (
            lambda model: lambda x: model(mine(x)),
            "output is [2, 6, 8] on ranks 0, 1, and [4, 6, 8]",
        ),
        (lambda model: model if dist.get_rank() else lambda x: None, "output is missing on rank 0"),
        (frozen_on_rank_1, "the gradient of up.bias is missing on rank 1"),
        (detached, "the gradient of down.bias is on no rank"),
        (data_parallel, "the gradient of the input x is a partial sum"),
    ],
)
def test_what_a_rank_lacks(parallelize, said):
    assert said in report(parallelize, inputs=X.clone().requires_grad_(), backward=True)


def test_equal_replicas_that_are_nearly_right_are_no_partial_sum():
    def parallelize(model):
        model.up.bias.register_hook(lambda gradient: gradient * (1 + 3e-7))
        return model

    text = report(parallelize, backward=True)
    assert "the gradient of up.bias differs by 3e-07" in text and "partial" not in text


def test_values_that_a_mask_drops_are_missed_where_the_reference_uses_them():
    def parallelize(model):
        return lambda x: model[1:](model[0](x) * (torch.arange(6) > 0)[:, None])

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8, bias=False))
    assert "the reference first differs at tanh in 1" in report(parallelize, model, backward=True)


def test_dropout_is_named():
    model = nn.Sequential(Block(), nn.Dropout())
    assert "turn dropout off" in report(data_parallel, model)


def test_ranks_that_round_on_purpose():
    def in_bfloat16(model, factor=1):
        model.bfloat16().up.bias.register_hook(lambda gradient: gradient * factor)
        return lambda x: model(x.bfloat16())

    text = report(in_bfloat16)
    assert "the difference is rounding" in text and "pass `tolerance=`" in text
    check(in_bfloat16, backward=True, tolerance=0.05)
    text = report(partial(in_bfloat16, factor=2), backward=True, tolerance=0.05)
    assert "the gradient of up.bias" in text and "rounding" not in text


def test_code_that_cannot_run_in_float64_is_compared_in_its_own_dtype(one_trial):
    with pytest.warns(UserWarning, match="cannot run in float64"):
        check(lambda m: lambda x: m(x.view(torch.int32).view(torch.float32)), backward=True)


def test_a_table_that_ranks_compute_anew_in_float64_is_only_rounding(one_trial):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 1000 / torch.arange(3, 11))

        def forward(self, x):
            return (x * self.rates).sin()

    check(lambda model: Rotary(), Rotary())


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"world_size": 0}, SettingsError, "world_size= takes a number of ranks"),
        ({"parallelize": Block()}, CaptureError, "`parallelize` must be a function"),
        ({"parallelize": lambda model: None}, CaptureError, "has to return what to call"),
        ({"model": lambda x: None}, CaptureError, "nothing was compared"),
        ({"model": nn.ReLU(), "backward": True}, CaptureError, "found no gradient"),
    ],
)
def test_bad_arguments(one_trial, arguments, error, said):
    with pytest.raises(error, match=re.escape(said)):
        check(**{"parallelize": lambda model: model, **arguments})


def test_elements_are_found_in_any_layout():
    a, b = torch.rand(3, 4, dtype=torch.float64), torch.rand(5, dtype=torch.float64)
    b[4] = b[0]
    origins = Origins({"a": a, "b": b})
    held = torch.cat([b[:2], torch.zeros(1), a.T[1]])
    found = [(name, here.tolist(), there.tolist()) for name, here, there in origins.of(held)]
    assert found == [("a", [3, 4, 5], [1, 5, 9]), ("b", [1], [1])]
    assert origins.ambiguous("b").tolist() == [True, False, False, False, True]
    assert unrounded(b.bfloat16(), [a.flatten(), b + 1, b]) is b
    assert not len(unrounded(b.bfloat16(), [b + 1]))


# The recipes of the manual, which tests/test_docs.py runs as they stand.

RECIPES = Path(__file__).parents[2] / "docs/parallel.md"
#: For each recipe: what is replaced, by what, and what the report then says.
FAULTS = {
    "test_megatron_tp.py": [
        ('2 if "linear_fc1" in name else 1', "1", "in decoder.layers.0.mlp, on rank 0"),
        ("part.register_hook(summed)", "pass", "q_layernorm.weight is a partial sum"),
        (
            "    return model\n",
            "    model.output_layer.allreduce_dgrad = False\n"
            "    model.output_layer.disable_grad_reduce = True\n    return model\n",
            "in the backward pass of output_layer",
        ),
    ],
    "test_llama_2d.py": [
        ("2 * gradient", "gradient", "is 0.5 times the reference's"),
        ('mesh["dp"].get_local_rank()', 'mesh["tp"].get_local_rank()', "self_attn.o_proj"),
        (
            '"mlp.down_proj": RowwiseParallel()',
            '"mlp.down_proj": RowwiseParallel(output_layouts=torch.distributed.tensor.Partial())',
            "differs at mm in model.layers.0.mlp.down_proj, on rank",
        ),
    ],
    "test_pipeline.py": [
        ("model.layers[2:]", "model.layers[3:]", "first differs at addmm in layers.3.0, on rank 1"),
        ("loss_fn=F.mse_loss", "loss_fn=F.mse_loss, scale_grads=False", "4 times the reference's"),
        (
            "    stage = ",
            "    layers.register_forward_pre_hook(lambda _, args: args[0].detach() + 0 * args[0])\n"
            "    stage = ",
            "the gradient of layers.0.0.weight differs by 1 of its largest element, on rank 0",
        ),
    ],
}


@pytest.mark.parametrize(("file", "nth"), [(file, nth) for file in FAULTS for nth in range(3)])
def test_a_fault_in_a_real_stack(project, file, nth):
    if OLDEST_TORCH and file == "test_pipeline.py":
        pytest.skip("a limit of this torch, which docs/accuracy.md lists")
    before, after, said = FAULTS[file][nth]
    project.write(file, re.search(rf"^# {file}\n(.*?)^```", RECIPES.read_text(), re.M | re.S)[1])
    project.edit(file, before, after)
    result = project.run("--tb=short", "--disable-warnings")
    result.assert_outcomes(failed=1)
    assert "differ from one device's" in result.stdout.str() and said in result.stdout.str()
