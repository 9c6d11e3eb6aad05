"""One test for each of torch's files and functions that the stack is searched for."""

import sys

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from pytest_graphsnap import capture, fake_world
from pytest_graphsnap.capture.pytorch import frames, private
from pytest_graphsnap.graph.modes import CUSTOM_GRAD, NO_GRAD
from tests.support import Net


class Asking(private.DispatchMode):
    """Asks a question at each ATen operation."""

    def __init__(self, question):
        super().__init__()
        self.answers, self.question = [], question

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.answers.append(self.question(func, args))
        return func(*args, **kwargs or {})


def test_the_users_line_is_neither_torchs_nor_generated():
    traced = torch.fx.symbolic_trace(nn.ReLU())
    line = sys._getframe().f_lineno + 1
    graph = capture(lambda x: traced(x), torch.ones(1))
    assert graph.nodes[1].source == (__file__, line)


def test_a_recomputation_and_a_hook_are_told_from_the_forward():
    seen = []

    def look(x):
        seen.append((frames.recomputing(None), frames.called_back()))
        return x.sin().sin()

    x = torch.ones((), requires_grad=True)
    x.register_hook(look)
    checkpoint(look, x, use_reentrant=False).backward()
    assert seen[1:] == [(True, True), (False, True)]


def test_a_block_ends_in_the_grad_mode_that_it_began_in():
    def run(x):
        with torch.no_grad():
            x = x.sin()
        return checkpoint(torch.cos, x.requires_grad_(), use_reentrant=True).exp()

    with torch.no_grad():
        modes = {node.op: node.modes for node in capture(run, torch.ones(1)).nodes}
    assert (modes["torch.sin"], modes["torch.cos"], modes["torch.exp"]) == ((NO_GRAD,), (), ())


def test_a_modules_backward_hook_is_no_custom_function():
    model = nn.Linear(1, 1)
    model.register_full_backward_hook(lambda *_: None)
    graph = capture(model, torch.ones(1, requires_grad=True))
    assert not any(CUSTOM_GRAD in node.modes for node in graph.nodes)


def test_a_wrappers_work_ends_where_it_calls_the_model():
    inside = []
    model = Net(
        lambda m, x: inside.append(frames.framework_step(None)) or m.a(x), a=nn.Linear(2, 2)
    )
    with fake_world(2):
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        with Asking(lambda *_: frames.framework_step(None)) as mode:
            model(torch.ones(2))
        assert any("unshard" in (step or "") for step in mode.answers)
        model = nn.parallel.DistributedDataParallel(Net(model.function, a=nn.Linear(2, 2)))
        model(torch.ones(2))
    assert inside == [None, None]


def test_ddps_stock_hooks_are_known():
    with fake_world(2):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        model.register_comm_hook(None, allreduce_hook)
        assert "hook:div_" in capture(model, torch.ones(2), backward=True).code


def test_a_reductions_name():
    x = torch.ones(2)
    with fake_world(2), Asking(lambda _, args: frames.reduction_name(args[2])) as mode:
        torch.distributed.all_reduce(x, torch.distributed.ReduceOp.MAX)
    assert mode.answers == ["max"]


def test_the_fsdp_group_that_is_running(monkeypatch):
    seen, gather = [], torch.ops.fsdp.all_gather_copy_in
    monkeypatch.setattr(
        torch.ops.fsdp,
        "all_gather_copy_in",
        lambda *args: (seen.append(frames.running_fsdp_group()), gather(*args))[1],
    )
    with fake_world(2):
        model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        model.set_gradient_divide_factor(3.0)
        model(torch.ones(2))
    assert seen == [(model, 3.0)] and frames.running_fsdp_group() is None
