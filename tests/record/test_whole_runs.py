"""Two versions of a training program, compared by their values."""

from functools import cache, partial

import pytest

from tests.record import following

pytestmark = pytest.mark.slow
compared = partial(following.compared, follow=cache(following.follow))

TRAIN = """\
import copy, random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(3); np.random.seed(3)
SCALE = 0.5


class Rows(torch.utils.data.Dataset):
    rows = np.random.rand(12, 5).astype("float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        row = (self.rows[at] - 0.5) / SCALE + 0.1 * np.random.randn(5).astype("float32")
        return torch.from_numpy(row), at % 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate = nn.Linear(5, 8), nn.Linear(5, 8)
        self.head = nn.Linear(8, 3)

    def mix(self, x):
        return F.dropout(F.relu(self.up(x)), 0.2, self.training) * self.gate(x)

    def forward(self, x):
        return self.head(self.mix(x))


net = Net()
average = copy.deepcopy(net).requires_grad_(False)
loader = torch.utils.data.DataLoader(Rows(), 4, shuffle=True, num_workers=0)
optimizer = torch.optim.AdamW(net.parameters(), 1e-2, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 500)
step, total = 0, 0.0
for epoch in range(6):
    for x, labels in loader:
        noisy = x + 0.1 * torch.randn_like(x)
        logits = net(noisy)
        loss = F.cross_entropy(logits.clamp(max=50.0), labels)
        if step >= 14:
            loss = loss + 0.1 * logits.square().mean()
        optimizer.zero_grad()
        (loss / 3).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 100.0)
        optimizer.step()
        scheduler.step()
        for kept, weight in zip(average.parameters(), net.parameters()):
            kept.lerp_(weight.detach(), 1e-5)
        step += 1
        total += loss.item()
net.eval()
with torch.no_grad():
    chances = (net(x) / 0.7).softmax(-1)
print(chances.multinomial(1).tolist(), next(net.parameters()).norm().item())
"""
ROUNDS_OTHERWISE = (
    "self.head(self.mix(x))",
    "self.head(self.mix(x) * 3) / 3 + self.head.bias / 1.5",
)


def edited(*edits, source=TRAIN):
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    return source


def line_of(text, source=TRAIN):
    return source[: source.index(text)].count("\n") + 1


@pytest.mark.parametrize("beside", [(), (ROUNDS_OTHERWISE,)], ids=["alone", "beside a rewrite"])
@pytest.mark.parametrize(
    ("old", "new", "claim"),
    [
        ("at % 3", "at % 2", "`labels` differs from step 0 on"),
        ("SCALE = 0.5", "SCALE = 0.4", "`x` differs from step 0 on"),
        ("x + 0.1 * torch", "x + 0.2 * torch", "`noisy` differs from step 0 on"),
        ("net(noisy)", "net(x)", "differs from step 0 on"),
        ("loss / 3", "loss / 4", "the gradient of `up.weight` differs from step 0 on"),
        ("loss + 0.1 *", "loss + 0.3 *", "`loss` differs from step 14 on"),
        ("        optimizer.zero_grad()\n", "", "the gradient of `up.weight` differs from step 1"),
        ("/ 0.7", "* 0.7", "`chances` differs from step 18 on"),
        ("1e-5)", "2e-5)", "`lerp` has other numbers"),
        ("max=50.0", "max=40.0", "`clamp` has other numbers"),
        ("weight_decay=1e-4", "weight_decay=2e-4", "`weight_decay` differs for `up.weight`"),
        ("optimizer, 500", "optimizer, 600", "the schedule is not"),
        ("100.0)", "200.0)", "the clipping and scaling is not"),
    ],
)
def test_a_change_is_found_at_its_line(old, new, claim, beside):
    found = compared(TRAIN, edited((old, new), *beside)).divergence
    assert claim in found.claim and found.suspects[0].line == line_of(old)


@pytest.mark.parametrize(
    "edit",
    [
        ROUNDS_OTHERWISE,
        ("loss / 3", "loss * (1 / 3)"),
        ("logits", "scores"),
        ("self.up, self.gate =", "self.gate, self.up ="),
        ("seed(3)", "seed(4)"),
        # A worker that is not forked could not import a script that runs inside this process.
        ("num_workers=0", "num_workers=1, multiprocessing_context='fork'"),
        ("self.mix(x))", "checkpoint(self.mix, x, use_reentrant=False))"),
        ("net = Net()", "net = Net(); nn.init.normal_(net.up.weight); nn.init.zeros_(net.up.bias)"),
        ("total += loss.item()", "total = total + loss.detach(); print(logits.max().item())"),
        ("F.cross_entropy(", "nn.CrossEntropyLoss()("),
        ("weight_decay=1e-4", "weight_decay=1e-4, foreach=True"),
        ("zero_grad()", "zero_grad(set_to_none=False)"),
        ("step += 1", "step += 1; net.eval(); net(torch.randn_like(x)).sum().item(); net.train()"),
    ],
    ids=lambda edit: edit[1][-30:],
)
def test_a_refactor_is_followed_to_the_end_and_agrees(edit):
    found = compared(TRAIN, edited(edit))
    assert (found.divergence, found.horizon, found.obstacle) == (None, None, "")


def test_a_seed_in_every_step_and_another_number_of_steps_are_changes():
    reseeded = edited(("        noisy =", "        torch.manual_seed(0)\n        noisy ="))
    assert compared(TRAIN, reseeded).divergence.step == 1
    assert compared(TRAIN, edited(("range(6)", "range(7)"))).divergence


def test_a_schedule_that_has_not_acted_yet_may_not_go_or_come():
    without = edited(("scheduler = ", "# "), ("scheduler.step()", "pass"))
    for pair in (TRAIN, without), (without, TRAIN):
        assert compared(*pair).divergence.claim == "the schedule is not the same"


def test_a_compiled_model_is_followed():
    compiled = edited(("optimizer = ", "net = torch.compile(net)\noptimizer = "))
    assert compared(TRAIN, compiled).divergence is None
    found = compared(compiled, edited(("0.2, self", "0.3, self"), source=compiled)).divergence
    assert found.suspects[0].line == line_of("0.2, self")


def test_with_init_another_law_fails_and_another_order_does_not():
    wider = edited(("net = Net()", "net = Net(); nn.init.uniform_(net.up.weight, -0.5, 0.5)"))
    assert "`up.weight` starts from another" in compared(TRAIN, wider, True).divergence.claim
    reordered = edited(("self.up, self.gate =", "self.gate, self.up ="))
    assert compared(TRAIN, reordered, True).divergence is None


BY_HAND = """\
import numpy as np, torch
net, x = torch.nn.Linear(3, 1), torch.randn(6, 3)
for step in range(4):
    order = np.random.permutation(6)
    net(x[order[:2]]).square().mean().backward()
    with torch.no_grad():
        for weight in net.parameters():
            weight -= 0.1 * weight.grad
    net.zero_grad()
"""


def test_an_update_by_hand_is_compared_and_any_library_may_shuffle():
    found = compared(BY_HAND, BY_HAND.replace("0.1", "0.2")).divergence
    assert found.suspects[0].line == line_of("0.1", BY_HAND)
    shuffled = BY_HAND.replace("np.random.permutation", "torch.randperm")
    assert compared(BY_HAND, shuffled).divergence is None


SCORED = """\
import functools, time
import numpy as np, torch
import torch.nn.functional as F
ALPHA = torch.tensor([0.25, 0.75, 0.5])
MEAN = np.array([0.5, 0.4, 0.3], "float32")
net = torch.nn.Linear(3, 3)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(2):
    x, y = torch.randn(16, 3) - torch.from_numpy(MEAN), torch.randint(3, (16,))
    out = net(x)
    loss = (ALPHA[y] * F.cross_entropy(out, y, reduction="none")).mean()
    loss = loss + F.mse_loss(out, torch.full((16, 3), 0.9))
    torch.min(loss, loss.clamp(max=99)).backward(); optimizer.step(); optimizer.zero_grad()
def metrics(scores, labels):
    return {"error": float(np.abs(scores[:, 0] - labels).mean())}
scores = net(x).detach()
functools.singledispatch(metrics)(scores.numpy(), y.numpy())
hits = (scores.argmax(1) > 5).sum().item()
spread = scores.numpy().std(axis=0).mean()
stamp = time.time() % 1e-3
images = scores * 4
images = images.clamp(-0.1, 0.1)
print(hits, spread, stamp)
print(images.tolist())
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.25, 0.75", "0.75, 0.25"),
        ("0.5, 0.4", "0.5, 0.5"),
        ("0.9))", "1.0))"),
        ("torch.min(", "torch.max("),
        ("argmax", "argmin"),
        ("axis=0", "axis=1"),
        ("images = images.clamp(-0.1, 0.1)\n", ""),
    ],
)
def test_constants_of_a_loss_and_what_is_shown_are_compared(old, new):
    found = compared(SCORED, edited((old, new), source=SCORED)).divergence
    assert found.suspects[0].line == line_of(old, SCORED)


def test_a_metric_for_a_library_is_compared_and_a_time_is_not():
    assert "`metrics()`" in compared(SCORED, SCORED.replace("np.abs", "np.square")).divergence.claim
    assert compared(SCORED, SCORED.replace("print(hits,", "print('hits', hits,")).divergence is None
    assert compared(SCORED, SCORED.replace("* 4", "* 2 * 2")).divergence is None


def test_a_trace_hardly_grows_with_the_run():
    program = """import torch
net = torch.nn.Linear(2, 1); optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step in range({}):
    net(torch.randn(2, 2)).sum().backward(); optimizer.step(); optimizer.zero_grad()
"""
    short, long = (following.follow(program.format(n))[0] for n in (100, 1_000))
    assert long.steps == 1_000 and len(long.values) < 1.5 * len(short.values)


def test_a_loaded_bias_of_one_element_is_left_alone():
    program = """import torch
net = torch.nn.Linear(3, 1)
bias = torch.frombuffer(bytearray([0, 0, 0, 64]), dtype=torch.float32)
net.load_state_dict({"bias": bias}, strict=False)
assert net(torch.zeros(3)).item() == bias.item()
"""
    following.follow(program)


def test_no_pass_is_given_if_the_gradients_are_nan_but_for_unused_rows():
    program = """import torch
net = torch.nn.Sequential(torch.nn.Embedding(20, 4), torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
(net(torch.arange(3)).sum() - 100).sqrt().backward(); optimizer.step()
"""
    assert "NaN" in compared(program, program.replace("sqrt()", "sqrt().exp()")).obstacle


def test_an_operator_with_empty_in_its_name_keeps_its_result():
    program = """import torch
@torch.library.custom_op("whole_runs::fill_empty", mutates_args=())
def fill_empty(x: torch.Tensor) -> torch.Tensor:
    return x + 1
assert torch.nn.Identity()(fill_empty(torch.zeros(2))).all()
"""
    following.follow(program)


def test_an_array_is_compared_although_it_is_named_like_a_time():
    program = edited(("spread", "end_scores"), (".mean()\nstamp", "\nstamp"), source=SCORED)
    found = compared(program, program.replace("std(", "var(")).divergence
    assert found.claim.startswith("`end_scores` differs")
