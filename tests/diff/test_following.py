"""An edit is followed downstream once, however many stages of a network have it."""

from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap.diff.explain.downstream import Follower
from tests.support import Net, compared, floats


def network(gated, head):
    stages = OrderedDict()
    for width in range(3, 7):
        stages[f"stage{width}"] = Net(gated, up=nn.Linear(width, width + 1))
    return nn.Sequential(stages | {"head": Net(head, out=nn.Linear(7, 2, bias=False))})


def test_an_edit_that_did_not_heal_is_not_followed_again_and_another_still_is():
    def gated(m, x):
        x = m.up(x)
        return x * x.sigmoid()

    def with_residual(m, x):
        x = m.up(x)
        return x * x.sigmoid() + x

    before = network(gated, lambda m, x: (m.out(x) * 2.0).sum(-1))
    after = network(with_residual, lambda m, x: m.out(x).sum(-1) * 2.0)
    with mock.patch.object(Follower, "follow", autospec=True, side_effect=Follower.follow) as spy:
        found = compared(before, after, floats(2, 3))
    [failed] = [change for change in found.changes if change.failed]
    assert "torch.add" in str(failed.lines) and len(failed.modules) == 4
    assert len(found.changes) == 2 and spy.call_count <= 3


def test_another_scale_in_the_next_stage_is_followed_and_heals():
    def stages(first, second, head):
        def stage(scale):
            return Net(lambda m, x: m.up(x) * scale, up=nn.Linear(3, 3))

        parts = OrderedDict(fc1=stage(first), act=nn.Tanh(), fc2=stage(second))
        return nn.Sequential(parts | {"head": Net(lambda m, x: x.sum(-1) * head)})

    found = compared(stages(2.0, 4.0, 8.0), stages(3.0, 8.0, 4.0), floats(2, 3))
    assert [change.modules for change in found.changes if change.failed] == [("fc1",)]


def test_a_relu_that_the_next_clamp_makes_needless_may_go_from_every_layer():
    def network(first):
        def layer():
            return Net(lambda m, x: F.hardtanh(first(m.fc(x)), 0, 20), fc=nn.Linear(3, 3))

        return nn.Sequential(layer(), layer())

    found = compared(network(F.relu), network(lambda x: x), floats(2, 3))
    assert not found.failed and found.outputs == "same"
    assert compared(network(F.relu), network(torch.abs), floats(2, 3)).outputs == "differ"


def test_swapped_operands_of_other_sizes_give_a_result_of_the_same_shape():
    def dense(order):
        def layer(width):
            return Net(lambda m, x: torch.cat([x, m.fc(x)][::order], 1), fc=nn.Linear(width, 2))

        return nn.Sequential(OrderedDict((f"layer{n}", layer(n)) for n in (3, 5, 7)))

    text = str(compared(dense(1), dense(-1), floats(2, 3)))
    assert "its results differ by" in text and "in shape" not in text


@pytest.mark.parametrize("length", [int, lambda traced: traced])
def test_a_scale_may_move_past_a_product_whose_shape_may_be_its_operands(length):
    def scores(before, after):
        def body(m, x, n):
            q, k = m.q(x), m.k(x)[: length(n.item())]
            return after(before(q) @ k.T)

        return Net(body, q=nn.Linear(3, 3), k=nn.Linear(3, 3))

    first, inputs = scores(lambda q: q * 0.5, lambda s: s), (floats(3, 3), torch.tensor(3))
    assert compared(first, scores(lambda q: q, lambda s: s * 0.5), inputs).outputs == "same"
    assert compared(scores(torch.tanh, lambda s: s), scores(lambda q: q, torch.tanh), inputs).failed
