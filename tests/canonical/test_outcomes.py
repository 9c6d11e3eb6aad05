"""A node whose outcome is remembered comes out as if the rules had looked at it."""

from itertools import cycle

import pytest
import torch
import torch.nn.functional as F

from pytest_graphsnap import capture
from pytest_graphsnap.canonical import outcomes
from pytest_graphsnap.canonical.draft import Draft
from pytest_graphsnap.canonical.engine import Rules, simplify
from pytest_graphsnap.canonical.rules import RULES, SPLIT_BIAS_RULES
from pytest_graphsnap.graph.modes import NO_GRAD
from pytest_graphsnap.graph.node import Node
from pytest_graphsnap.graph.types import TensorType
from pytest_graphsnap.graph.values import Ref
from tests.corpus import zoo


def assert_as_if_looked_at(monkeypatch, model, inputs, **options):
    def recorded():
        graph = capture(model, inputs, **options)
        return graph.code, graph.nodes, [node.source for node in graph.nodes]

    first, later = recorded(), recorded()
    for rules in RULES, SPLIT_BIAS_RULES:
        monkeypatch.setattr(rules, "outcomes", None)
    assert first == later == recorded()


def written_to(x):
    copy = x.t().contiguous()
    copy.add_(1)
    return copy


LOOKALIKES = {
    "the operand's dtype": lambda x: [a / 2 for a in (x * x, (x * x).long() * 3, x * 3)],
    "the operand's shape": lambda x: [a[:, :3] for a in (x.repeat(1, 2), x.repeat(1, 1))],
    "the result's shape": lambda x: [a.view(-1) for a in (x.exp(), x[:2].exp(), x.exp())],
    "a view before": lambda x: [a.view(1, 9) for a in (x.exp(), x.exp().view(9).view(3, 3))],
    "a transpose before": lambda x: [a.transpose(0, 1) for a in (x.sin(), x.transpose(0, 1))],
    "a write after": lambda x: [x.exp().t().contiguous(), written_to(x.exp())],
    "nothing to do": lambda x: [x.exp().view(3, 3), torch.no_grad()(x.exp().view)(3, 3)],
    "parts of a result": lambda x: [a[:, :2] for a in x.repeat(1, 2).split([4, 2], 1)],
    "no operand left": lambda x: [x.exp().new_ones(2), x.exp().new_ones(2)],
    "a write by a flag": lambda x: [F.relu(x.exp(), flag) for flag in (False, True, False, True)],
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_nodes_that_only_look_alike(monkeypatch, name):
    assert_as_if_looked_at(monkeypatch, LOOKALIKES[name], torch.ones(3, 3))


@pytest.mark.parametrize("split_bias", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_real_architectures(monkeypatch, name, split_bias):
    model, _, inputs = zoo.build(name)
    assert_as_if_looked_at(monkeypatch, model, inputs, split_bias=split_bias)


def simplified(rule, modes, dtypes=("float32",)):
    """Return a chain of equal calls, and how often the rule was asked."""
    rules, asked, vector = Rules(remembering=True), [], TensorType("float32", (2,))
    rules.on("torch.sin")(lambda node, draft: asked.append(node) or rule(node, draft))
    sine, nodes = Node("torch.sin", (Ref(0),), {}), [Node("input", ("x",), {}, vector)]
    for mode, result in zip(modes, cycle([TensorType(dtype, (2,)) for dtype in dtypes])):
        nodes.append(Node("torch.exp", (Ref(len(nodes) - 1),), {}, vector))
        nodes.append(sine.repeated([Ref(len(nodes) - 1)], result, "", (), mode, None, -1))
    draft = Draft([*nodes, Node("return", (Ref(len(nodes) - 1),), {})], {})
    simplify(draft, rules)
    return draft.nodes[2:-1:2], len(asked)


def cosine_if(wanted):
    return lambda node, draft: (
        node.calling("torch.cos", *node.args) if wanted(node, draft) else None
    )


def test_a_rule_is_asked_once_for_each_mode():
    nodes, asked = simplified(cosine_if(lambda node, _: node.modes), [(), (NO_GRAD,)] * 3)
    assert [node.op for node in nodes] == ["torch.sin", "torch.cos"] * 3 and asked == 2


def test_a_rule_is_asked_once_for_each_type_of_result():
    rule = cosine_if(lambda node, _: node.dtype == "float16")
    nodes, asked = simplified(rule, [()] * 4, ("float32", "float16"))
    assert [node.op for node in nodes] == ["torch.sin", "torch.cos"] * 2 and asked == 2


def test_a_rule_that_looks_further_is_asked_each_time():
    nodes, _ = simplified(cosine_if(lambda _, draft: draft.index > 4), [()] * 3)
    assert [node.op for node in nodes] == ["torch.sin", "torch.sin", "torch.cos"]


def test_a_result_that_reads_its_operand_twice_reads_its_own():
    nodes, _ = simplified(lambda node, _: node.calling("torch.cat", node.args * 2), [()] * 2)
    assert [node.args for node in nodes] == [((Ref(1), Ref(1)),), ((Ref(3), Ref(3)),)]


def test_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(outcomes, "_MOST", 8)
    capture(lambda x: [x.new_ones(n).exp() + 1 for n in range(1, 20)], torch.ones(3))
    assert 0 < len(RULES.outcomes._known) <= 8
