"""The model, its inputs and the random state survive every run."""

import copy
import random
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from pytest_graphsnap import CaptureError, capture
from tests.support import Net, floats


def vandal(self, x, log, fail=False):
    self.calls += 1
    self.seen.append(x)
    self.extra = x * 2
    self.norm(x)
    with torch.no_grad():
        self.linear.weight.mul_(2)
        self.linear.bias.data = self.linear.bias + 1
        self.table[0].add_(1)
    self.linear.weight.requires_grad_(False)
    log["last"] = x.add_(torch.rand(4, generator=self.generator)).unsqueeze_(0)
    random.random(), np.random.rand(), torch.rand(1)
    if fail:
        raise ZeroDivisionError("the user's own")
    return self.linear(x)


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("warmup", [0, 2])
def test_everything_is_put_back(fail, warmup):
    model = Net(
        vandal, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), calls=0, seen=[],
        table=[torch.zeros(300, 300)], generator=torch.Generator().manual_seed(3),
    )  # fmt: skip
    x, log, before = floats(3, 4), {}, copy.deepcopy(model.state_dict())
    states = random.getstate(), np.random.get_state()[2], torch.get_rng_state()
    drawn = model.generator.get_state()
    if fail:
        with pytest.raises(ZeroDivisionError, match="the user's own"):
            capture(model, (x, log, True), warmup=warmup)
    else:
        capture(model, (x, log), warmup=warmup)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.calls, model.seen, log, hasattr(model, "extra")) == (0, [], {}, False)
    assert torch.equal(x, floats(3, 4)) and not model.table[0].any()
    assert model.linear.weight.requires_grad
    assert (random.getstate(), np.random.get_state()[2]) == states[:2]
    assert torch.equal(torch.get_rng_state(), states[2])
    assert torch.equal(model.generator.get_state(), drawn)
    assert "as_subclass" not in vars(torch.Tensor)
    assert nn.Module.__call__.__name__ == "_wrapped_call_impl"


def test_a_pending_backward_still_runs():
    model = Net(
        lambda self, x: x * self.weight.detach().add_(1), weight=nn.Parameter(torch.ones(2))
    )
    loss = (model.weight * model.weight).sum()
    capture(model, torch.ones(2))
    loss.backward()
    assert model.weight.grad.tolist() == [2, 2]


def test_lazy_modules_stay_initialised_and_nothing_else():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    first = capture(model, floats(5, 4))
    assert model[0].weight.shape == (3, 4) and model[0].weight.abs().sum() > 0
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    assert not model[0]._forward_pre_hooks
    assert capture(model, floats(5, 4)).code == first.code


def test_a_pruned_module_keeps_its_weight():
    model = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    weight = model.weight
    assert "weight_mask" in capture(model, floats(2, 4)).code
    assert model.weight is weight


def test_a_write_from_another_thread_is_declared_and_undone():
    def forward(self, x):
        thread = threading.Thread(target=x.zero_)
        thread.start()
        thread.join()
        return x + 1

    x = floats(3)
    assert "written out of sight" in capture(Net(forward), x).gaps[0].reason
    assert torch.equal(x, floats(3))


def test_a_write_through_numpy_is_undone():
    x = floats(400, 400)
    assert capture(lambda x: (x.numpy().fill(0), x + 1)[1], x).gaps
    assert torch.equal(x, floats(400, 400))


@pytest.mark.parametrize("inputs", [(), (floats(4), floats(4)), {"x": floats(4)}, {0: floats(4)}])
def test_inputs_that_do_not_fit_get_the_signature_and_the_rule(inputs):
    with pytest.raises(CaptureError, match=r"(?s)Linear.forward\(input\).*write `\(value,\)`"):
        capture(nn.Linear(4, 4), inputs)


@pytest.mark.parametrize(("model", "words"), [(nn.Linear, "Pass an instance"), (3, "callable")])
def test_what_is_no_model_is_refused(model, words):
    with pytest.raises(CaptureError, match=words):
        capture(model, floats(4))


def test_numpy_arrays_are_put_back():
    def forward(self, image):
        self.counts += 1
        return torch.from_numpy(image).div_(255)

    model, image = Net(forward, counts=np.zeros(2)), np.full(2, 255.0)
    capture(model, image)
    assert (model.counts.tolist(), image.tolist()) == ([0, 0], [255, 255])


def test_a_training_step_leaves_weights_gradients_and_optimizer_as_they_were():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    for _ in range(2):  # Before the optimizer has any state, and after.
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
        gradient = model.weight.grad
        capture(step, floats(2))
        after = [model.state_dict(), optimizer.state_dict()["state"]]
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert model.weight.grad is gradient
        step(floats(2))


def test_a_loss_with_weights_of_its_own_gets_no_gradient():
    head = nn.Linear(2, 1)
    capture(nn.Linear(2, 2), floats(2), backward=head)
    assert head.weight.grad is None


def test_a_hook_that_forward_puts_on_a_parameter_is_removed():
    def forward(self, x):
        self.weight.register_hook(torch.zeros_like)
        return x * self.weight

    model = Net(forward, weight=nn.Parameter(floats(2)))
    capture(model, floats(2))
    model.weight.sum().backward()
    assert model.weight.grad.tolist() == [1, 1]


def scribble(tensor):
    """Writes with no announcement, and counts no version."""
    thread = threading.Thread(target=lambda: tensor.data.fill_(7))
    thread.start()
    thread.join()


EFFECTS = {
    "clip": lambda m, x: nn.utils.clip_grad_norm_(m.parameters(), 0.01),
    "clip foreach": lambda m, x: nn.utils.clip_grad_value_(m.parameters(), 0.01, foreach=True),
    "zero_grad": lambda m, x: m.zero_grad(set_to_none=False),
    "assigned": lambda m, x: setattr(m.norm.weight, "grad", torch.ones(300)),
    "input's gradient": lambda m, x: setattr(x, "grad", x.clone()),
    "half": lambda m, x: m.half(),
    "to meta": lambda m, x: m.to_empty(device="meta"),
    "data": lambda m, x: setattr(m.proj.weight, "data", torch.zeros(2, dtype=torch.float64)),
    "loaded": lambda m, x: m.proj.load_state_dict(nn.Linear(300, 300).state_dict()),
    "freed": lambda m, x: m.proj.weight.untyped_storage().resize_(0),
    "frozen": lambda m, x: m.requires_grad_(False),
    "parametrized": lambda m, x: nn.utils.parametrizations.weight_norm(m.proj),
    "fused": lambda m, x: torch.optim.AdamW(m.parameters(), fused=True).step(),
    "unseen": lambda m, x: [scribble(t) for t in (x, m.proj.weight, m.norm.running_var)],
}


@pytest.mark.slow
@pytest.mark.parametrize("effect", EFFECTS)
def test_whatever_is_done_to_tensors_is_undone(effect):
    def contents():
        tensors = [x, *model.state_dict(keep_vars=True).values()]
        facts = [(id(t), id(t.grad), t.dtype, t.requires_grad) for t in tensors]
        values = [t.tolist() for t in (*tensors, model.proj.weight.grad)]
        return facts, values, type(model.proj)

    def forward(self, x):
        EFFECTS[effect](self, x)
        return x + 1

    model = Net(forward, proj=nn.Linear(300, 300), norm=nn.BatchNorm1d(300))
    x = floats(300, 300)
    model.proj(x).sum().backward()
    before = contents()
    capture(model, x)
    assert contents() == before


@pytest.mark.parametrize("hooked", [False, True])
def test_a_fused_optimizer_is_put_back_wherever_it_is_kept(hooked):
    model = nn.Linear(2, 2)
    job = {"optimizers": [torch.optim.AdamW(model.parameters(), fused=True)]}

    def step(x):
        model(x).sum().backward()
        job["optimizers"][0].step()

    step(floats(2))
    before = copy.deepcopy(job["optimizers"][0].state_dict()["state"])
    capture(Net(lambda m, x: step(x)) if hooked else step, floats(2))
    torch.testing.assert_close(job["optimizers"][0].state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize("fill", [OrderedDict.__setitem__, setattr])
def test_an_empty_ordered_dict_is_emptied_again(fill):
    cache = OrderedDict()
    graph = capture(lambda x, cache: fill(cache, "last", x.sin()) or x, (floats(3), cache))
    assert [node.op for node in graph.nodes].count("keep") == 1
    assert (cache, vars(cache)) == ({}, {})


@pytest.mark.parametrize(
    "write", [lambda x: x.mul_(2), lambda x: x.t_(), lambda x: x.zero_(), lambda x: x.neg_()]
)
def test_a_sparse_tensor_is_put_back(write):
    dense = floats(3, 3).triu()
    x, model = dense.to_sparse(), Net(lambda self, x: write(x) + write(self.table))
    model.register_buffer("table", dense.to_sparse())
    capture(model, x)
    assert torch.equal(x.to_dense(), dense) and torch.equal(model.table.to_dense(), dense)


def test_a_model_may_delete_a_method_that_is_followed():
    class Once(nn.Linear):
        def helper(self, x):
            return x * 2

        def forward(self, x):
            self.helper = torch.sin
            x = self.helper(x)
            del self.helper
            return super().forward(x)

    before = dict(vars(nn.Module))
    graph = capture(nn.Sequential(Once(4, 4), nn.ReLU()), floats(2, 4), focus="0")
    assert "torch.sin" in graph.code and dict(vars(nn.Module)) == before


def test_an_attribute_that_is_only_named_like_a_table_of_hooks_is_put_back():
    model = Net(lambda m, x: m._hooks.append(1) or x + 1, _hooks=[0])
    capture(model, floats(2))
    assert model._hooks == [0]


def test_a_lazy_module_that_cannot_initialise_raises_its_error_and_leaves_no_mode():
    model = nn.Sequential(nn.LazyConv2d(4, 3))
    with pytest.raises(RuntimeError, match="Expected 3D"):
        capture(model, floats(2, 3))
    assert not torch._C._len_torch_dispatch_stack() and not model[0]._forward_hooks
    assert "conv2d" in capture(model, floats(1, 2, 3, 3)).code and not model[0]._forward_hooks
