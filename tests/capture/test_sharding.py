import socket
import subprocess
import sys
import warnings
from dataclasses import astuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pytest_graphsnap import CaptureError, SettingsError, capture, diff, fake_world, weightless
from pytest_graphsnap.graph.ops import collectives
from tests.corpus import sharded
from tests.support import Net, floats, parse, replay

X = floats(4, 16)


def communication(graph):
    return [astuple(found) for node in graph.nodes for found in collectives(node)]


def parallel(world=8, up=None, down=None, **options):
    with fake_world(world):
        plan = {"up": up or ColwiseParallel(), "down": down or RowwiseParallel()}
        model = parallelize_module(sharded.MLP(), init_device_mesh("cpu", (world,)), plan)
        return capture(model, X, **options)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", sharded.BUILDERS)
def test_every_call_gives_the_same_graph(name, backward):
    with sharded.BUILDERS[name]() as (model, args):
        graphs = [capture(model, args, backward=backward) for _ in range(2)]
        for _ in range(2):
            model(*args).sum().backward()
            graphs.append(capture(model, args, backward=backward))
        assert {graph.code for graph in graphs} == {graphs[0].code}
        assert parse(graphs[0].code) == graphs[0] and not graphs[0].gaps
        assert replay(graphs[0])(model, *args).shape == (4, 16)
        if backward:
            kinds = {kind for kind, _, _ in communication(graphs[0].joint)}
            assert kinds == (
                {"all_gather", "reduce_scatter"} if name == "fsdp2" else {"all_reduce"}
            )


def test_placements_are_on_parameters_and_nodes():
    graph = parallel()
    assert '"up.weight": "param f32[64, 16]{Shard(0) on 8}"' in graph.code
    assert "f32[4, 16]{Partial(sum) on 8}" in graph.code
    assert communication(graph) == [("all_reduce", 8, 256)]


def test_one_more_all_gather_fails_with_counts_and_bytes():
    gathered = (
        ColwiseParallel(output_layouts=Replicate()),
        RowwiseParallel(input_layouts=Replicate()),
    )
    found = diff(parallel(), parallel(8, *gathered))
    assert "sharding" in found.kinds and "compute" not in found.kinds
    assert "all_gather in a group of 8: 0 calls, 0 bytes -> 1 call, 1,024 bytes" in str(found)


def test_a_collective_that_dtensor_implies_is_seen():
    with fake_world(4):
        mesh = init_device_mesh("cpu", (4,))
        x = distribute_tensor(floats(8, 8), mesh, [Shard(1)])
        assert communication(capture(lambda x: x.softmax(-1), x))


def test_fsdp_that_gathers_again_in_the_backward_pass_is_caught():
    def graph(reshard):
        with fake_world(4):
            model, mesh = sharded.MLP(), init_device_mesh("cpu", (4,))
            for module in (model.up, model.down, model):
                fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
            return capture(model, X, backward=True)

    found = diff(graph(False), graph(True))
    assert found.kinds == ("sharding",) and "backward all_gather in a group of 4: 0 calls" in str(
        found
    )


def fsdp_layers(edit, **options):
    with fake_world(4):
        model, mesh = sharded.MLP(), init_device_mesh("cpu", (4,))
        for module in (model.up, model.down, model):
            fully_shard(module, mesh=mesh)
        edit(model.up)
        return capture(model, X, backward=True, **options)


@pytest.mark.parametrize("focus", [None, "up"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.set_gradient_divide_factor(3.0),
        lambda layer: layer.set_requires_gradient_sync(False),
    ],
)
def test_how_fsdp_reduces_a_layers_gradients(edit, focus):
    before = fsdp_layers(lambda layer: layer.set_gradient_divide_factor(2.0), focus=focus)
    found = diff(parse(before.code), fsdp_layers(edit, focus=focus))
    assert found and "up" in [c.where for c in found.changes if "sharding" in c.kinds]


def own_hook(divisor=4, op=dist.ReduceOp.SUM):
    def hook(_, bucket):
        dist.all_reduce(bucket.buffer().div_(divisor), op)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    return hook


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (own_hook(), own_hook(divisor=1)),
        (own_hook(), own_hook(op=dist.ReduceOp.MAX)),
        (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook),
    ],
)
def test_what_a_ddp_communication_hook_does(before, after):
    def graph(hook):
        with fake_world(4):
            model = torch.nn.parallel.DistributedDataParallel(sharded.MLP())
            model.register_comm_hook(None, hook)
            first, second = (capture(model, X, backward=True) for _ in range(2))
            assert first.code == second.code
            return parse(first.code)

    assert diff(graph(before), graph(after)).kinds == ("sharding",)


def test_sharding_without_weights():
    with fake_world(8):
        with weightless():
            model, other = sharded.MLP(), sharded.MLP()
        mesh = init_device_mesh("cpu", (8,))
        parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        graph = capture(model, X)
        joint, real = (
            capture(fully_shard(one, mesh=mesh), X, backward=True) for one in (other, sharded.MLP())
        )
    assert graph.code == parallel().code
    assert "reduce_scatter" in joint.code and not diff(joint, real)


def test_an_explicit_collective_keeps_its_group_and_reduction():
    def graph(ranks, op):
        with fake_world(4):
            group = dist.new_group(ranks)
            found = capture(Net(lambda self, x: (dist.all_reduce(x, op, group), x)[1]), X)
            assert replay(found)(None, X.clone()).shape == X.shape
            return found

    base = graph([0, 1], dist.ReduceOp.SUM)
    assert diff(base, graph([0, 2], dist.ReduceOp.SUM)).kinds == ("sharding",)
    assert diff(base, graph([0, 1], dist.ReduceOp.MAX)).kinds == ("sharding",)


def partner(found, name):
    """Return the name of the new node that an old one is matched with."""
    matching = found._verdict.first.matching
    old, new = (side.nodes for side in matching.sides)
    return next(new[j].name for i, j in matching.to_new.items() if old[i].name == name)


@pytest.mark.parametrize("name", ["tp", "fsdp2"])
def test_the_diff_against_the_unsharded_model_shows_only_sharding(name):
    with sharded.BUILDERS[name]() as (model, args):
        found = diff(capture(sharded.MLP(), args), capture(model, args))
    assert found.kinds == ("sharding",)
    assert partner(found, "down.linear") == "down.linear"


def test_fake_world_cleans_up_and_checks_its_arguments():
    with fake_world(4, rank=3):
        assert (dist.get_world_size(), dist.get_rank()) == (4, 3)
        with pytest.raises(CaptureError, match="initialised already"), fake_world(2):
            pass
    assert not dist.is_initialized()
    with pytest.raises(SettingsError, match="rank from 0"), fake_world(2, rank=2):
        pass


RANK = """
import os, pytest, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from pytest_graphsnap import capture, fake_world
from torch import nn

def build(how):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    mesh = init_device_mesh("cpu", (2,))
    if how == "tp":
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if how == "fsdp":
        return fully_shard(model, mesh=mesh)
    return nn.parallel.DistributedDataParallel(model)

def test_it(graph_snapshot):
    rank, x, ways = int(os.environ["RANK"]), torch.ones(2, 4), ("tp", "fsdp", "ddp")
    dist.init_process_group("gloo", init_method=os.environ["STORE"], rank=rank, world_size=2)
    real = [graph_snapshot(build(how), x, name=how, backward=True).code for how in ways]
    dist.barrier()
    dist.destroy_process_group()
    with fake_world(2, rank):
        assert real == [capture(build(how), x, backward=True).code for how in ways]
"""


def test_a_fake_world_gives_what_two_real_processes_give(project, monkeypatch):
    project.write("test_ranks.py", RANK)
    monkeypatch.setenv("STORE", (project.path / "store").as_uri())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # Loopback.
    ranks = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        command = [sys.executable, "-m", "pytest", "-q", "--snapshot-update"]
        ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    try:
        outputs = [process.communicate(timeout=120)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0], outputs[0]
    names = {name.rpartition("/")[2] for name in project.snapshots()}
    assert names == {f"test_it@{how}=rank{r}.gsnap" for how in ("tp", "fsdp", "ddp") for r in "01"}


def megatron(tp, backward=False, split_bias=False, **config):
    from tests.corpus.megatron_gpt import tiny_gpt

    with warnings.catch_warnings(action="ignore"), tiny_gpt(tp, **config) as (model, args):
        graph = capture(model, args, warmup=1, backward=backward, split_bias=split_bias)
        if tp == 1:
            torch.testing.assert_close(replay(graph)(model, *args), model(*args))
        return graph


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
def test_megatron_gpt(tp):
    graph = megatron(tp, backward=True)
    assert graph.code == megatron(tp, backward=True).code and not graph.gaps
    assert bool(communication(graph)) == (tp == 2)
    found = diff(graph, megatron(tp, backward=True, layernorm_epsilon=1e-3))
    assert found.kinds == ("compute",) and len(found.changes) == 1


def test_megatron_sharding_is_lined_up_with_the_unsharded_model():
    found = diff(megatron(1, split_bias=True), megatron(2, split_bias=True))
    assert "forward all_reduce in a group of 2: 0 calls" in str(found)
    name = "decoder.layers.1.mlp.linear_fc2.matmul"
    assert partner(found, name) == name
