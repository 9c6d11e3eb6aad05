"""Steps of deep, sharded and weightless models."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pytest_graphsnap import capture, diff, fake_world, weightless
from tests.support import Net, chain, parse
from tests.training.loops import BATCH, Job, adamw, sentences

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped")
FULL = "scaled_backward unscale clip scaled_step update schedule zero"


def mlp():
    return chain(up=nn.Linear(8, 16, bias=False), act=nn.SiLU(), down=nn.Linear(16, 8, bias=False))


def stepped(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 10)


@pytest.mark.parametrize("depth", [2, 40])
def test_a_step_is_at_most_40_lines_longer_than_its_joint_graph(depth):
    def by_layer(net):
        rates = [{"params": layer.parameters(), "lr": 0.9**at} for at, layer in enumerate(net)]
        return torch.optim.AdamW(rates)

    net = nn.Sequential(*(mlp() for _ in range(depth)))
    alone = capture(net, BATCH[0], backward=True).code.count("\n")
    assert capture(Job(FULL, by_layer, stepped, net), BATCH).code.count("\n") <= alone + 40


def test_a_weightless_step_is_the_real_one():
    with weightless():
        net = mlp()
    jobs = (
        Job(FULL, lambda n: adamw(n, fused=not n.up.weight.is_meta), stepped, n)
        for n in (net, mlp())
    )
    assert not diff(*(capture(job, BATCH) for job in jobs))


def fsdp(net, reduce_in=torch.float32):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_in, torch.float32)
    for module in (net.up, net.down, net):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    return net


def tensor_parallel(net):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(net, init_device_mesh("cpu", (2,)), plan)


def selectively(net, kept=(torch.ops.aten.mm.default,)):
    def forward(self, x):
        def contexts():
            return create_selective_checkpoint_contexts(list(kept))

        return checkpoint(self.inner, x, use_reentrant=False, context_fn=contexts)

    return Net(forward, inner=tensor_parallel(net))


def record(wrap, actions="backward clip step zero", building=contextlib.nullcontext, **options):
    with fake_world(2):
        with building():
            net = mlp()
        job = Job(actions, net=wrap(net, **options))
        first, second = capture(job, BATCH), capture(job, BATCH)
    assert first.code == second.code and not first.gaps
    return parse(first.code)


@pytest.mark.parametrize(
    ("wrap", "collective"),
    [
        (fsdp, "reduce_scatter"),
        (nn.parallel.DistributedDataParallel, "all_reduce"),
        (tensor_parallel, "all_reduce"),
        (selectively, "all_reduce"),
    ],
)
def test_a_sharded_step(wrap, collective):
    stored = record(wrap)
    assert collective in stored.code
    found = diff(stored, record(wrap, "backward step zero"))
    assert sentences(found) == ["clip_grad_norm_ is no longer called"]


@pytest.mark.parametrize("wrap", [fsdp, tensor_parallel])
def test_a_sharded_step_needs_no_weights(wrap):
    assert not diff(record(wrap), record(wrap, building=weightless))


def test_what_is_reduced_and_recomputed_is_compared():
    assert "sharding" in diff(record(fsdp), record(fsdp, reduce_in=torch.bfloat16)).kinds
    assert diff(record(selectively), record(selectively, kept=()))


def test_selective_checkpointing_needs_no_weights():
    assert "recompute" in record(selectively, building=weightless).code
