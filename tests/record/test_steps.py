"""What a program does around its model's call, and after its first step."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import diff
from tests.record.watching import assert_as_without_us, net, once, step_of, watched


def loop(loss, after=lambda model, optimizer, at: None, rounds=3):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for at in range(rounds):
        loss(model, torch.randn(3, 4), torch.randint(2, (3,))).backward()
        optimizer.step()
        optimizer.zero_grad()
        after(model, optimizer, at)
    return model.state_dict()


def plain_loss(model, x, y):
    return F.cross_entropy(model(x), y)


def taught(number, used=True, rounds=3):
    teacher = nn.Linear(4, 2).eval()

    def loss(model, x, y):
        with torch.no_grad():
            soft = F.softmax(teacher(x) / number, -1)
        return F.cross_entropy(model(x), soft if used else y)

    return loop(loss, rounds=rounds)


def penalised(number):
    def loss(model, x, y):
        model(x).mean().backward()
        model(-x).mean().backward()
        return model(x * x).square().mean() * number

    return loop(loss)


def weighted(number):
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, number]))
    return loop(lambda model, x, y: criterion(model(x), y))


def with_many_classes(number):
    weight = torch.tensor([3.0, 1.0, 4.0, 1.5, 5.0, 9.0, number, 6.0, 5.5, 3.5])
    return loop(lambda model, x, y: F.cross_entropy(model(x).repeat(1, 5), y, weight))


def by_class(number):
    alpha = torch.tensor([0.25, number])
    return loop(lambda m, x, y: (F.cross_entropy(m(x), y, reduction="none") * alpha[y]).mean())


def by_coordinate(number):
    weights, rewards, rows = torch.tensor([0.25, number]), torch.rand(7), torch.rand(3, 2)

    def loss(model, x, y):
        out, centre = model(x), rows.mean(0)
        return ((out - centre) * weights * rewards[y, None]).sum() + rewards[y].sum()

    return loop(loss)


def typed_out(number):
    if number == 2.0:
        return loop(lambda model, x, y: (model(x) * torch.tensor([0.25, 2.0])).sum())
    return loop(lambda model, x, y: (model(x) * torch.tensor([0.25, 3.0])).sum())


def labelled(number):
    return loop(lambda model, x, y: F.mse_loss(model(x), torch.full((3, 2), number)))


def smoothed(number):
    return loop(lambda model, x, y: F.cross_entropy(model(x), F.one_hot(y, 2) / number))


def averaged(number):
    kept = [torch.zeros(2, 4)]

    def average(model, optimizer, at):
        kept[0] = kept[0] / number + model.weight.detach()

    return loop(plain_loss, average), kept


def with_momentum(number):
    model, speed = nn.Linear(4, 2, bias=False), torch.zeros(2, 4)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(model(torch.randn(3, 4)).sum(), model.weight)
        model.weight.data -= speed.div_(number).add_(gradient)
    return model.state_dict()


def with_baseline(number):
    total = torch.ones(())  # The next step would read it.

    def loss(model, x, y):
        value = plain_loss(model, x, y)
        total.add_((value.detach() - total) / number)
        return value

    return loop(loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        taught,
        penalised,
        weighted,
        with_many_classes,
        by_class,
        by_coordinate,
        typed_out,
        labelled,
        smoothed,
        averaged,
        with_momentum,
        with_baseline,
    ],
)
def test_a_number_beside_the_models_results_is_in_the_step(program):
    heard = assert_as_without_us(program, number=2.0)
    old, same, new = (
        each.graphs["Linear.step"]
        for each in (heard, watched(program, 1, number=2.0), watched(program, number=3.0))
    )
    assert not heard.skipped and old.code == same.code and diff(old, new).failed


def rewarded(rows):
    def loss(model, x, y):
        total, returned = 0, 0
        for score, (reward, _) in zip(model(x)[:, 0], rows):
            returned = reward + 0.9 * returned
            total = total + weighed(score, reward) + (returned - score) * 0.375
        return total

    return loop(loss)


def weighed(score, weight):
    return score * weight


def tagged(rows):
    def loss(model, x, y):
        logits, target = model(x).repeat(1, 3), torch.zeros(3, 6)
        for row in range(3):
            target[row, rows[row][1]] = 1.0
        return F.binary_cross_entropy_with_logits(logits, target * 0.375)

    return loop(loss)


@pytest.mark.slow
@pytest.mark.parametrize("program", [rewarded, tagged])
def test_rewards_and_labels_from_python_are_inputs(program):
    one, other = ([(math.e / (at + n), [at + n, 0]) for at in range(3)] for n in (1, 2))
    old, new = (step_of(assert_as_without_us(program, rows=rows)).code for rows in (one, other))
    assert old == new and "0.375" in old


@pytest.mark.slow
def test_a_call_before_the_step_joins_it_only_if_it_feeds_the_loss_and_is_else_listed():
    assert watched(taught, number=2.0).names.count("Linear.step") == 2
    assert watched(taught, number=2.0, used=False).names.count("Linear.step") == 1
    assert "earlier calls" in watched(taught, number=2.0, rounds=1).skipped["Linear.step"]


@pytest.mark.slow
def test_what_a_policy_was_given_is_still_data_when_it_is_replayed():
    def replaying(same):
        def loss(model, x, y):
            with torch.no_grad():
                model(x)
                batch = torch.cat([x if same else torch.randn(3, 4)] * 2)
                target = model(batch) * 0.9
            return F.mse_loss(model(batch), target)

        return watched(loop, loss=loss).graphs["Linear.step"].code

    assert replaying(True) == replaying(False) and "0.9" in replaying(True)


def test_a_total_for_the_log_and_a_loss_as_a_module_change_no_step():
    total = torch.zeros(())

    def loss(model, x, y):
        value = nn.CrossEntropyLoss()(model(x), y)
        float(total.add_(value.detach()) / 2)
        return value

    old, new = (watched(loop, loss=each) for each in (plain_loss, loss))
    assert old.names == new.names and step_of(old).code == step_of(new).code


def test_later_rates_and_thawed_weights_are_told():
    def after(model, optimizer, at):
        optimizer.param_groups[0]["lr"] /= 2
        model.bias.requires_grad_(at > 1)

    heard = watched(loop, loss=plain_loss, after=after, rounds=6)
    rates = ["lr 0.05", "lr 0.025", "2 trained tensors", "lr 0.00625"]
    assert heard.news == ["1 trained tensors", *rates]
    assert not watched(loop, loss=plain_loss).news


def test_another_loss_through_the_same_helper_is_listed():
    def program():
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        update = lambda loss: (loss.backward(), optimizer.step())  # noqa: E731
        update(model(torch.randn(4, 8)).sum())
        update(model(torch.randn(4, 8)).mean())

    line = program.__code__.co_firstlineno + 5
    assert list(watched(program).skipped) == [f"backward in test_steps.py, line {line}"]


def in_a_thread(model, x, y):
    out = model(x)
    thread = threading.Thread(target=nn.Tanh(), args=(x,))
    thread.start()
    thread.join()
    return out.sum()


@pytest.mark.parametrize(
    ("program", "name", "words"),
    [
        (lambda: torch.vmap(nn.Tanh())(torch.ones(2)), "Tanh", "torch.func"),
        (lambda: loop(in_a_thread), "Tanh", "another thread"),
        (lambda: torch.compile(plain_loss, backend="eager"), "what plain_loss calls", "compiled"),
    ],
)
def test_a_call_that_cannot_be_watched_is_listed(program, name, words):
    assert words in watched(program).skipped[name]


def test_a_step_ends_with_its_thread_and_later_calls_are_recorded():
    def program():
        thread = threading.Thread(target=once)
        thread.start()
        thread.join()
        nn.Tanh()(torch.ones(1))

    heard = watched(program)
    assert heard.names == ["Sequential.step", "Tanh.train"] and not heard.skipped


def test_a_step_is_put_off_in_case_its_process_is_killed():
    assert "process ended" in watched(once).put_off["Sequential.step"]
