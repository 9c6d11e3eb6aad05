import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, diff
from tests.support import parse
from tests.training.loops import BATCH, Job, adamw, compared, model, sentences

PLAIN, CLIPPED = "backward step zero", "backward clip step zero"
SCALED = "scaled_backward unscale clip scaled_step update zero"


def halve(job):
    job.net.head.weight.grad.mul_(0.5)


def average(job):
    job.net.head.bias.data.lerp_(job.net.norm.bias.data, 0.1)


def clear(job):
    for parameter in job.net.parameters():
        parameter.grad = None


def negate(job):
    job.net.head.weight.grad = -job.net.head.weight.grad


def clip_in_two(job):
    norm = nn.utils.get_total_norm([p.grad for p in job.net.parameters()])
    nn.utils.clip_grads_with_norm_(job.net.parameters(), 1.0, norm)


def log(job):
    print(f"{sum(p.grad.norm() for p in job.net.parameters() if p.grad is not None).item()}")


def set_rate(job):
    job.optimizer.param_groups[0]["lr"] = 0.5


CHANGES = [
    (PLAIN, "backward step", "zero_grad is no longer called"),
    (PLAIN, "backward zero", "optimizer.step is no longer called"),
    (PLAIN, "backward zero step", "zero_grad now runs before optimizer.step"),
    (PLAIN, "backward step step zero", "optimizer.step runs 2 times in a row, not 1"),
    (PLAIN, CLIPPED, "clip_grad_norm_ is now called (max_norm=1.0, norm_type=2.0)"),
    (CLIPPED, "backward step clip zero", "optimizer.step now runs before clip_grad_norm_"),
    (CLIPPED, "clip backward step zero", "clip_grad_norm_ is no longer called"),
    (
        CLIPPED,
        ["backward", lambda job: job.clip(5), "step", "zero"],
        "clip_grad_norm_: max_norm: 1.0 -> 5.0",
    ),
    (
        CLIPPED,
        ["backward", lambda j: nn.utils.clip_grad_norm_(j.net[1:].parameters(), 1), "step", "zero"],
        "clip_grad_norm_ no longer applies to embed.weight",
    ),
    (
        PLAIN,
        ["backward", "step", lambda job: job.net[1:].zero_grad()],
        "zero_grad no longer applies to embed.weight",
    ),
    (SCALED, SCALED.replace("unscale ", ""), "clip_grad_norm_ now runs before unscale_"),
    (SCALED, SCALED.replace("update ", ""), "scaler.update is no longer called"),
    (
        SCALED,
        SCALED.replace("scaled_step", "step"),
        "optimizer.step: skips_overflows: True -> False",
    ),
    (
        ["backward", halve, "clip", "step"],
        ["backward", "clip", halve, "step"],
        "clip_grad_norm_ now runs before the step's own use of gradients",
    ),
    (
        ["backward", "step", average],
        ["backward", average, "step"],
        "removed: the use of updated weights",
    ),
    (PLAIN, [*PLAIN.split(), set_rate], "added: a change to param_groups (lr=0.5)"),
]


@pytest.mark.parametrize(("before", "after", "sentence"), CHANGES)
def test_a_change_is_one_sentence(before, after, sentence):
    found = compared(Job(before), Job(after))
    assert found and sentences(found) == [sentence]


REFACTORS = [
    (PLAIN, "zero backward step"),
    (PLAIN, "zero backward step zero"),
    (PLAIN, ["backward", "step", clear]),
    (PLAIN, ["backward", "step", lambda job: job.net.zero_grad()]),
    (PLAIN, ["backward", log, "step", "zero"]),
    (PLAIN, ["backward", lambda job: job.clip(float("inf")), "step", "zero"]),
    (CLIPPED, ["backward", clip_in_two, "step", "zero"]),
    (SCALED, SCALED.replace("update zero", "zero update")),
    (SCALED.replace("clip ", ""), SCALED.replace("unscale clip ", "")),
]


@pytest.mark.parametrize(("before", "after"), REFACTORS)
def test_a_refactor_is_the_same_file(before, after):
    assert capture(Job(before), BATCH).code == capture(Job(after), BATCH).code


def test_zeros_for_none_matter_only_where_a_gradient_may_be_missing():
    def found(net):
        zeros = ["backward", "step", lambda job: job.optimizer.zero_grad(set_to_none=False)]
        return compared(Job(net=net), Job(zeros, net=net))

    net = model()
    assert found(net).kinds == ("inert",)
    net.spare = nn.Parameter(torch.ones(2))
    assert found(net) and sentences(found(net)) == ["zero_grad: set_to_none: True -> False"]


def double_data(job):
    job.net.head.weight.grad.data = job.net.head.weight.grad.data * 2


@pytest.mark.parametrize("edit", [negate, double_data])
def test_a_gradient_that_is_assigned_is_compared(edit):
    assert compared(Job(), Job(["backward", edit, "step", "zero"]))


@pytest.mark.parametrize("actions", [PLAIN, SCALED])
def test_an_optimizers_hooks_are_the_steps_own_code(actions):
    hooked = Job(actions)
    hooked.optimizer.register_step_post_hook(lambda *_: average(hooked))
    assert "lerp_" in str(compared(Job(actions), hooked))


def descend(job):
    for parameter in job.net.parameters():
        parameter.data.sub_(parameter.grad)


@pytest.mark.parametrize("edit", [halve, negate, double_data, average, descend])
def test_what_a_step_writes_afterwards_leaves_its_backward_pass_pinned(edit):
    def job(factor):
        net = model()
        net.norm.weight.register_hook(lambda gradient: gradient * factor)
        return Job(["backward", edit, "step"], net=net)

    assert compared(job(2), job(3)).kinds == ("gradient",)


def test_an_update_written_in_a_hook_leaves_every_gradient_pinned():
    def update(parameter):
        parameter.data.sub_(parameter.grad.clamp_(-1, 1))
        net.embed.weight.data.mul_(0.9)

    net = model()
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    graph = capture(Job("backward", net=net), BATCH)
    assert sum(node.op == "gradient" for node in graph.joint.nodes) == 5


def test_a_shuffled_loader_pins_no_seed():
    def step(x, y):
        job(*next(iter(torch.utils.data.DataLoader([(x, y)], batch_size=None, shuffle=True))))

    job = Job()
    first = capture(step, BATCH)
    torch.manual_seed(1)
    assert capture(step, BATCH).code == first.code and not first.gaps


@pytest.mark.parametrize("run", [torch.Tensor.backward, torch.autograd.backward])
def test_a_backward_pass_is_recorded_with_no_option_and_no_optimizer(run):
    def step(factor):
        net = model()
        net.head.weight.register_hook(lambda gradient: gradient * factor)
        return lambda x, y: run(F.mse_loss(net(x), y))

    assert compared(step(2), step(-2)).kinds == ("gradient",)
    assert capture(step(2), BATCH).code == capture(step(2), BATCH, backward=True).code


def test_each_pass_of_two_optimizers_is_compared():
    def gan(factor=2, clears=True):
        maker, critic = model(), model()
        first, second = adamw(critic), adamw(maker)

        def step(x, y):
            score = critic(maker(x).detach())
            score.register_hook(lambda gradient: gradient * factor)
            first.zero_grad() if clears else None
            score.mean().backward()
            first.step()
            first.zero_grad()
            critic(maker(x)).square().mean().backward()
            second.step()
            second.zero_grad()

        return step

    assert not compared(gan(), gan()).changes
    assert compared(gan(), gan(factor=3)).kinds == ("gradient",)
    assert "zero_grad no longer applies to critic." in str(compared(gan(), gan(clears=False)))


def test_an_optimizer_inside_the_backward_pass_leaves_the_gradients_pinned():
    def step(factor):
        net = model()
        net.head.weight.register_hook(lambda gradient: gradient * factor)
        optimizers = {p: torch.optim.SGD([p], 0.1) for p in net.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(
                lambda p: optimizers[p].step() or optimizers[p].zero_grad()
            )
        return lambda x, y: F.mse_loss(net(x), y).backward()

    assert compared(step(2), step(3)).kinds == ("gradient",)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.LBFGS])
def test_a_closure_is_recorded_once(optimizer):
    job = Job(optimizer=lambda net: optimizer(net.parameters()))

    def step(x, y):
        def closure():
            job.zero()
            (loss := F.mse_loss(job.net(x), y)).backward()
            return loss

        return job.optimizer.step(closure).detach()

    graph = capture(step, BATCH)
    assert graph.code.count("mse_loss(") == 1
    assert any("closure" in gap.reason for gap in graph.gaps) == (optimizer is torch.optim.LBFGS)


def test_a_model_and_its_optimizer_may_be_arguments():
    def step(net, optimizer, x, y):
        F.mse_loss(net(x), y).backward()
        optimizer.step()

    job = Job()
    cold = capture(step, (job.net, job.optimizer, *BATCH))
    job(*BATCH)
    assert capture(step, (job.net, job.optimizer, *BATCH)).code == cold.code


def test_focus_and_ignore_narrow_a_step():
    def job(net):
        return torch.optim.AdamW([{"params": net.embed.parameters(), "eps": 1}, rest(net)])

    def rest(net):
        return {"params": net[1:].parameters()}

    old, new = capture(Job(), BATCH), capture(Job(optimizer=job), BATCH)
    assert diff(old, new) and not diff(parse(old.code), new, ignore="net.embed")
    assert not compared(Job(), Job(optimizer=job), focus="net.head")
    assert compared(Job(), Job(optimizer=job), focus="net.embed")


def test_numerics_hold_the_gradients_of_a_step():
    assert "gradient" in capture(Job(), BATCH, numerics=True).code.partition("NUMERICS")[2]


def test_a_module_may_differentiate_inside_and_be_differentiated():
    class Adapting(nn.Linear):
        def forward(self, x):
            (probe := x.detach().requires_grad_()).square().sum().backward()
            return super().forward(x + probe.grad)

    assert "gradient(self.weight" in capture(Adapting(8, 8), BATCH[0], backward=True).code
