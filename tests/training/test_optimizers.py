import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from pytest_graphsnap import capture
from pytest_graphsnap.capture.training.schedule import schedules
from pytest_graphsnap.graph.step import STEPS
from tests.training.loops import BATCH, Job, adamw, compared, model, sentences

SCHEDULED = "backward step schedule zero"


def groups(exempt, order=1):
    def build(net):
        named = list(net.named_parameters())
        both = [
            {"params": [p for name, p in named if name not in exempt], "weight_decay": 0.1},
            {"params": [p for name, p in named if name in exempt], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(both[::order])

    return build


def own(update):
    class Own(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    state["step"] = state.get("step", 0) + 1
                    state["mean"] = 0.9 * state.get("mean", 0) + p.grad
                    p.sub_(group["lr"] * update(state["mean"], state["step"]))

    return lambda net: Own(net.parameters(), {"lr": 0.0})


def normed(mean, step):
    return mean / (mean.abs() + 1e-8)


def waiting(steps):
    class Waiting(torch.optim.SGD):
        wait, count = steps, 0

        def step(self):
            self.count += 1
            if self.count % self.wait > 2:
                super().step()

    return lambda net: Waiting(net.parameters(), 0.1)


RULE = "the update rule of Own"
CHANGES = [
    (waiting(1000), waiting(2000), "every parameter: self.wait: 1000 -> 2000"),
    (
        adamw,
        lambda net: torch.optim.AdamW([*net.parameters(), net.head.weight]),
        "every parameter: repeated parameters: 0 -> 1",
    ),
    (
        groups({"head.bias", "norm.weight"}),
        groups({"head.bias"}),
        "norm.weight: weight_decay: 0.0 -> 0.1",
    ),
    (adamw, lambda net: adamw(net, lr=0.1), "every parameter: lr: 0.001 -> 0.1"),
    (
        adamw,
        lambda net: adamw(net, betas=(0.9, 0.95)),
        "every parameter: betas[1]: 0.999 -> 0.95",
    ),
    (adamw, lambda net: adamw(net[1:]), "embed.weight gets a gradient and is never updated"),
    (lambda net: adamw(net[1:]), adamw, "embed.weight is now updated, by AdamW"),
    (
        adamw,
        lambda net: torch.optim.Adam(net.parameters(), weight_decay=0.01),
        "every parameter: the optimizer AdamW -> Adam",
    ),
    (
        own(normed),
        own(lambda mean, step: normed(mean, step) * (1 if step < 5000 else 2)),
        f"every parameter: {RULE} changed: it gives other weights for ordinary and tiny and huge "
        "gradients",
    ),
    (
        own(normed),
        own(lambda mean, step: mean / (mean.abs() + 2e-8)),
        f"every parameter: {RULE} changed: it gives other weights for tiny gradients",
    ),
    (
        own(lambda mean, step: mean),
        own(lambda mean, step: mean.clamp(-100, 100) if mean.dim() == 2 else mean),
        f"embed.weight, head.weight: {RULE} changed: it gives other weights for huge gradients",
    ),
    (
        own(normed),
        own(lambda mean, step: normed(mean.bfloat16(), step)),
        f"every parameter: {RULE} computes in bfloat16, not in float64",
    ),
]


@pytest.mark.filterwarnings("ignore:optimizer contains")
@pytest.mark.parametrize(("before", "after", "sentence"), CHANGES)
def test_a_change_is_one_sentence(before, after, sentence):
    found = compared(Job(optimizer=before), Job(optimizer=after))
    assert found and sentences(found) == [sentence]


REFACTORS = [
    (groups({"head.bias"}), groups({"head.bias"}, order=-1)),
    (adamw, lambda net: adamw(net, foreach=True)),
    (adamw, lambda net: adamw(net, fused=True)),
    (adamw, lambda net: torch.optim.AdamW(net.named_parameters())),
    (adamw, lambda net: torch.optim.AdamW([{"params": [p]} for p in net.parameters()])),
    (own(normed), own(lambda mean, step: (1e-8 + mean.square().sqrt()).reciprocal() * mean)),
]


@pytest.mark.parametrize(("before", "after"), REFACTORS)
def test_a_refactor_is_no_change(before, after):
    assert not compared(Job(optimizer=before), Job(optimizer=after)).changes


ALL = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind.__name__ not in ("Optimizer", "LBFGS")
]


@pytest.mark.parametrize("kind", ALL)
def test_each_of_torchs_optimizers_has_a_rule_whatever_its_state(kind):
    net = nn.Embedding(8, 4, sparse=kind is torch.optim.SparseAdam)
    optimizer, ids = kind(net.parameters(), lr=0.1), torch.arange(4)

    def step(ids):
        net(ids).square().sum().backward()
        optimizer.step()

    cold = capture(step, ids)
    step(ids)
    assert '"rule"' in cold.code and not cold.gaps and capture(step, ids).code == cold.code


def test_an_optimizers_own_count_of_steps_is_state():
    (warm := Job(optimizer=waiting(1000)))(*BATCH)
    assert not compared(Job(optimizer=waiting(1000)), warm).changes


def test_an_optimizer_that_cannot_be_copied_is_a_gap():
    class Fixed(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(torch.ones(8, 8))

    (gap,) = capture(Job(optimizer=lambda net: Fixed(net.parameters(), {})), BATCH).gaps
    assert "the update rule of Fixed is not compared" in gap.reason


def test_a_new_parameter_that_no_optimizer_has_is_named():
    net = model().append(nn.LayerNorm(8, bias=False))
    found = compared(Job(), Job(optimizer=lambda net: adamw(net[:3]), net=net))
    assert "3.weight gets a gradient and is never updated" in sentences(found)


def by_formula(formula):
    return lambda optimizer: schedulers.LambdaLR(optimizer, formula)


def warmed(optimizer, steps=100):
    parts = schedulers.LinearLR(optimizer, 0.1, 1, steps), schedulers.StepLR(optimizer, 300)
    return schedulers.SequentialLR(optimizer, list(parts), [steps])


class Counting(schedulers.LRScheduler):
    count = -1

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.base_lrs[0] / (1 + self.count)


SCHEDULERS = [
    warmed,
    Counting,
    lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.5 if step == 333 else 1),
    by_formula(lambda step: min(step / 70, 1)),
    lambda o: schedulers.MultiStepLR(o, [30, 700]),
    lambda o: schedulers.CosineAnnealingLR(o, 1500, 1e-5),
    lambda o: schedulers.CosineAnnealingWarmRestarts(o, 70, 2),
    lambda o: schedulers.OneCycleLR(o, 0.1, 1500),
    lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 300)]),
]


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("build", SCHEDULERS)
def test_the_rates_are_those_of_really_stepping(build):
    scheduler = build(optimizer := adamw(model()))
    (schedule,), group, real = schedules(scheduler), optimizer.param_groups[0], []
    for _ in range(1001):
        real.append(group["lr"] / group["initial_lr"])
        scheduler.step()
    wanted = [real[step] for step in STEPS if step <= 1000]
    assert list(schedule.rates[: len(wanted)]) == pytest.approx(wanted, rel=1e-5)
    assert schedules(scheduler) == [schedule]


@pytest.mark.parametrize(
    ("before", "after", "sentence"),
    [
        (warmed, lambda o: warmed(o, 200), "the schedule's lr at step 1: 0.000109 -> 0.0001045"),
        (
            by_formula(lambda step: 0.1 ** (step >= 7000)),
            by_formula(lambda step: 0.1 ** (step >= 7001)),
            "a change of the schedule's lr moved: step 7,000 -> step 7,001",
        ),
    ],
)
def test_a_schedule_changes(before, after, sentence):
    found = compared(Job(SCHEDULED, scheduler=before), Job(SCHEDULED, scheduler=after))
    assert found and sentences(found) == [f"every parameter: {sentence}"]


def test_a_schedule_is_the_same_in_another_class_and_at_another_step():
    old = Job(SCHEDULED, scheduler=lambda o: schedulers.CosineAnnealingLR(o, 900))
    new = Job(SCHEDULED, scheduler=by_formula(lambda at: (1 + math.cos(math.pi * at / 900)) / 2))
    new(*BATCH)
    assert not compared(old, new).changes


def test_a_scheduler_that_is_not_stepped_or_too_early():
    def found(actions):
        formula = by_formula(lambda step: 0.9**step)
        return compared(Job(SCHEDULED, scheduler=formula), Job(actions, scheduler=formula))

    assert not found("backward step zero schedule").changes
    assert sentences(found("backward step zero")) == ["scheduler.step is no longer called"]
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        early = found("backward schedule step zero")
    assert sentences(early) == ["scheduler.step now runs before optimizer.step"]


@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_schedule_that_does_not_reach_the_step():
    def halve(job):
        job.optimizer.param_groups[0]["lr"] /= 2

    def job(actions=SCHEDULED):
        return Job(actions, scheduler=lambda optimizer: schedulers.StepLR(optimizer, 10))

    astray = job()
    astray.scheduler = schedulers.StepLR(adamw(astray.net), 10)
    assert sentences(compared(job(), astray)) == [
        "every parameter: a schedule no longer sets the lr"
    ]
    halved = job([halve, *SCHEDULED.split()])
    assert sentences(compared(job(), halved)) == ["every parameter: lr: 0.001 -> 0.0005"]


def test_a_scheduler_that_follows_a_metric_has_settings():
    def job(patience):
        actions = ["backward", "step", lambda job: job.scheduler.step(1.0)]
        return Job(actions, scheduler=lambda o: schedulers.ReduceLROnPlateau(o, patience=patience))

    assert sentences(compared(job(3), job(5))) == ["every parameter: patience: 3 -> 5"]
