"""Programs that are watched as they run, in this process."""

import math
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_graphsnap import diff
from pytest_graphsnap.capture.live import giving_up
from pytest_graphsnap.capture.live.drawn_constants import looks_drawn
from pytest_graphsnap.capture.live.scope import MOST_SNAPSHOTS
from pytest_graphsnap.capture.tape import operation
from tests.record.watching import assert_as_without_us, net, once, step_of, watched


def train(decay=0.1, smoothing=0.0, clip=1.0, every=4, gamma=0.5, log=False, workers=0, shift=0):
    model = net()
    data = TensorDataset(torch.randn(64, 8), torch.randint(2, (64,)))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)
    losses = []
    for _ in range(2):
        for at, (x, y) in enumerate(DataLoader(data, 8, shuffle=True, num_workers=workers), 1):
            out = model(x)
            if log:
                float((out.argmax(-1) == torch.zeros_like(y)).sum() / torch.tensor(8.0))
            loss = F.cross_entropy(out + shift if shift else out, y, label_smoothing=smoothing)
            loss.backward()
            if at % every == 0:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        scheduler.step()
    with torch.no_grad():
        model.eval()(data.tensors[0])
    assert {type(loss) for loss in losses} == {float}
    return losses, model.state_dict()


def adversarial(weight=1.0):
    maker, judge = net(), nn.Linear(2, 1)
    for_maker, for_judge = (torch.optim.SGD(m.parameters(), 0.1) for m in (maker, judge))
    for _ in range(3):
        for_judge.zero_grad()
        judge(torch.randn(4, 2)).mean().neg().backward()
        fake = maker(torch.randn(4, 8))
        judge(fake.detach()).mean().backward()
        for_judge.step()
        for_maker.zero_grad()
        (judge(fake).mean() * -weight).backward()
        for_maker.step()
    return maker.state_dict(), judge.state_dict()


def with_closure(rate=0.1):
    model, x = net(), torch.randn(4, 8)
    optimizer = torch.optim.LBFGS(model.parameters(), rate, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return model.state_dict()


def by_hand(rate=0.1):
    model = net()
    for _ in range(3):
        model(torch.randn(4, 8)).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= rate * weight.grad
                weight.grad = None
    return model.state_dict()


def scaled(first=2.0**10):
    model, scaler = net(), torch.amp.GradScaler("cpu", init_scale=first)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        with torch.autocast("cpu"):
            loss = model(torch.randn(4, 8)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("program", [train, adversarial, with_closure, by_hand, scaled, once])
def test_training_runs_as_it_would_and_its_step_is_the_same_for_other_data(program):
    heard = assert_as_without_us(program)
    step = step_of(heard)
    assert all("closure" in gap.reason for gap in step.gaps) and step.joint and not heard.skipped
    assert step.code == step_of(watched(program, seed=1)).code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "edit", "words"),
    [
        (train, {"decay": 0.2}, "weight_decay: 0.1 -> 0.2"),
        (train, {"smoothing": 0.1}, "label_smoothing"),
        (train, {"clip": 5.0}, "max_norm: 1.0 -> 5.0"),
        (train, {"every": 8}, "backward"),
        (train, {"gamma": 0.9}, "schedule"),
        (adversarial, {"weight": 2.0}, "-2.0"),
        (with_closure, {"rate": 0.2}, "lr: 0.1 -> 0.2"),
        (by_hand, {"rate": 0.2}, "0.2"),
        (scaled, {"first": 4.0}, "4.0"),
        (once, {"rate": 0.2}, "lr: 0.1 -> 0.2"),
    ],
)
def test_a_change_to_the_loop_fails(program, edit, words):
    found = diff(step_of(watched(program)), step_of(watched(program, **edit)))
    assert found.failed and words in str(found)


@pytest.mark.slow
@pytest.mark.parametrize("edit", [{"log": True}, {"workers": 1}])
def test_logging_and_loading_are_no_part_of_a_step(edit):
    assert step_of(watched(train)).code == step_of(watched(train, **edit)).code


def test_the_rates_of_a_scheduler_that_steps_once_in_an_epoch_are_told():
    assert watched(train).news == ["lr 0.0005"]


def test_another_loss_that_comes_later_is_listed():
    def program():
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for at in range(4):
            if at < 2:
                model(torch.randn(4, 8)).sum().backward()
            else:
                model(torch.randn(4, 8)).mean().backward()
            optimizer.step()

    ((name, reason),) = watched(program).skipped.items()
    assert name.startswith("backward in test_live.py") and "outside the training steps" in reason


def test_each_kind_of_call_is_recorded_once():
    def program():
        model = net()
        for rows in (2, 3, 4):
            F.relu(nn.Softmax(dim=1)(model.train()(torch.ones(rows, 8))))
            model.eval()(torch.ones(2, 8))

    heard = watched(program)
    assert heard.names == ["Sequential.train", "Softmax.train", "Sequential.eval"]
    assert heard.sizes == ["Sequential.train", "Softmax.train"]


def test_a_generation_is_its_first_step_and_one_more():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)
    config.eos_token_id = config.bos_token_id = None

    def program():
        model = transformers.GPT2LMHeadModel(config).eval()
        return model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=12, do_sample=True)

    assert assert_as_without_us(program).names == ["GPT2LMHeadModel.eval"] * 2


class Noisy(nn.Linear):
    def forward(self, x):
        print("called")
        for _ in range(20):
            x = super().forward(x).add_(torch.rand(()))
        return x


def noisy():
    return Noisy(2, 2)(torch.ones(2))


def test_a_call_past_the_limit_runs_on_once_and_is_listed(monkeypatch, capsys):
    monkeypatch.setattr(giving_up, "_MOST_NODES", 10)
    heard = assert_as_without_us(noisy)
    assert not heard.names and heard.skipped == {"Noisy.train": "it runs more than 10 operations"}
    assert capsys.readouterr().out == "called\n" * 2


@pytest.mark.parametrize("when", ["prepare", "finish"])
@pytest.mark.parametrize("program", [noisy, train])
def test_an_error_of_ours_never_reaches_the_program(monkeypatch, program, when):
    real, calls = getattr(operation, when), iter(range(10**9))

    def failing(*args):
        return real(*args) if next(calls) != 8 else 1 / 0

    monkeypatch.setattr(operation, when, failing)
    assert "ZeroDivisionError" in str(assert_as_without_us(program).skipped)


def test_a_call_that_raises_does_so_and_the_next_is_recorded():
    def program():
        model = nn.Linear(2, 2)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.ones(1, 3))
        model(torch.ones(1, 2))

    assert watched(program).names == ["Linear.train"]


def test_attention_keeps_its_fast_path():
    def program():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        with torch.no_grad():
            return layer(torch.randn(2, 4, 8))

    assert assert_as_without_us(program).names == ["TransformerEncoderLayer.eval"]


def test_a_compiled_model_still_runs_compiled():
    graphs = []

    def program():
        def backend(graph, _):
            graphs.append(graph)
            return graph

        model = torch.compile(net(), backend=backend, fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()

    heard = watched(program)
    assert len(graphs) == 1 and heard.names == ["Sequential.train"]
    assert "TORCHDYNAMO_DISABLE" in heard.skipped["Sequential.step"]


def test_what_a_method_does_between_its_modules_is_declared():
    heard = watched(lambda: net().forward(torch.ones(2, 8)))
    assert heard.names == [f"Sequential.{at}.train" for at in range(5)]
    assert "called directly" in heard.skipped["Sequential"]


def test_models_without_end_are_not_recorded_without_end():
    heard = watched(lambda: [nn.Linear(1, 1)(torch.ones(1)) for _ in range(MOST_SNAPSHOTS + 5)])
    assert len(heard.names) == MOST_SNAPSHOTS and "only the first" in heard.skipped["Linear.train"]


class Projection(nn.Module):
    def __init__(self, base=100.0):
        super().__init__()
        self.drawn, self.table = torch.randn(8, 8), base ** -torch.linspace(0, 1, 8)

    def forward(self, x):
        return x @ self.drawn * self.table


def test_what_is_drawn_without_a_seed_is_declared_and_the_rest_compared():
    def graph(seed, seeded=False, **options):
        heard = watched(lambda: Projection(**options)(torch.ones(8)), seed, seeded)
        return heard.graphs["Projection.train"]

    assert not diff(graph(0), graph(1)) and "drawn looks randomly drawn" in str(graph(0).gaps[0])
    assert diff(graph(0), graph(1, base=200.0))
    assert diff(graph(0, seeded=True), graph(1, seeded=True))


def test_computed_tables_do_not_look_drawn():
    angles = torch.arange(64)[:, None] * 10_000 ** -torch.linspace(0, 1, 16)
    tables = [
        angles.sin(),
        torch.stack([angles.sin(), angles.cos()], -1).flatten(1),
        torch.cat([angles.sin(), angles.cos()], -1)[:16],
        torch.ones(16, 16).tril(),
        torch.full((8, 8), -math.inf).triu(1),
        torch.hann_window(400),
        torch.arange(8),
        (torch.arange(16)[:, None] - torch.arange(16)).abs(),
    ]
    assert not any(map(looks_drawn, tables))
    torch.manual_seed(0)
    assert all(map(looks_drawn, [torch.randn(16), torch.rand(300, 4), torch.randperm(50)]))


def test_modules_that_differ_in_a_private_setting_are_each_recorded():
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self._factor = factor

        def forward(self, x):
            return x * self._factor

    heard = watched(lambda: [Scale(factor)(torch.ones(2)) for factor in (2, 3, 2)])
    assert heard.names == ["Scale.train"] * 2


@pytest.mark.parametrize(
    "bind", [lambda step: step, lambda step: lambda: step(), lambda step: partial(step, None)]
)
def test_trying_a_copy_of_an_optimizer_does_not_step_the_programs_own(bind):
    class Own(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, 0.1)
            self.update, self.history, self.total = bind(super().step), deque(), np.zeros(1)

        def step(self):
            self.history.append(1)
            self.total += 1
            self.update()

    def program():
        model = nn.Linear(2, 2)
        optimizer = Own(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return model.state_dict(), len(optimizer.history), optimizer.total

    assert "could not be run" not in step_of(assert_as_without_us(program)).code
