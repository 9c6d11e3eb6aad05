import copy

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture
from tests.training.loops import BATCH, Job, adamw

EVERYTHING = "scaled_backward unscale clip scaled_step update schedule"
CLIP = nn.utils.clip_grad_norm_.__closure__[0].cell_contents


def contents(job):
    tensors = [job.net.state_dict(), job.optimizer.state_dict()["state"]]
    tensors.append([parameter.grad for parameter in job.net.parameters()])
    plain = job.optimizer.state_dict()["param_groups"], job.scheduler.state_dict()
    return copy.deepcopy((tensors, (*plain, job.scaler.state_dict())))


def fail(job):
    raise KeyError("the user's own")


@pytest.mark.parametrize("hidden", [False, True], ids=["in sight", "only met"])
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("raises", [False, True], ids=["returns", "raises"])
def test_everything_is_put_back(hidden, warm, raises):
    job = Job(
        EVERYTHING,
        lambda net: adamw(net, fused=True),
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
    )
    if warm:
        job(*BATCH)
    job.actions += [fail] * raises
    find = {0: job}.get
    step, before = (lambda x, y: find(0)(x, y)) if hidden else job, contents(job)
    if raises:
        with pytest.raises(KeyError, match="the user's own") as error:
            capture(step, BATCH)
        assert error.traceback[-1].name == "fail" and error.value.__context__ is None
    else:
        capture(step, BATCH, warmup=warm)
    tensors, plain = contents(job)
    torch.testing.assert_close(tensors, before[0], rtol=0, atol=0)
    assert plain == before[1]
    assert nn.utils.clip_grad_norm_.__closure__[0].cell_contents is CLIP


def test_an_optimizer_that_raises_leaves_no_mode_behind():
    class Broken(torch.optim.Optimizer):
        def step(self):
            raise KeyError("broken")

    with pytest.raises(KeyError, match="broken"):
        capture(Job(optimizer=lambda net: Broken(net.parameters(), {})), BATCH)
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()
