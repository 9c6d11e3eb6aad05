"""A node that repeats a call is the node that would have been made for it."""

import pytest

from pytest_graphsnap.graph.node import Node
from pytest_graphsnap.graph.syntax import template
from pytest_graphsnap.graph.values import Make, Ref, State

CALLS = {
    "first arguments": lambda a, b: ((a, b, 2.0), {"dim": 1}),
    "keywords": lambda a, b: ((a, 3), {"eps": 0.1, "bias": b, "training": False}),
    "keywords only": lambda a, b: ((), {"weight": a, "bias": b}),
    "after a number": lambda a, b: ((1, a), {"out": b}),
    "in a tuple": lambda a, b: (((a, b),), {"dim": 0}),
    "alone and in a tuple": lambda a, b: ((a, (a,)), {"bias": b}),
    "in a keyword's list": lambda a, b: ((), {"size": Make("list", (a,)), "fill": b}),
    "a keyword before a list": lambda a, b: ((1,), {"fill": a, "size": Make("list", (b,))}),
}


@pytest.mark.parametrize("name", CALLS)
def test_repeated(name):
    first = Node("torch.f", *CALLS[name](Ref(0), State("w")))
    made = Node("torch.f", *CALLS[name](State("v"), Ref(5, (1,))), module="m")
    again = first.repeated(made.operands, None, "m", (), (), None, 1)
    assert again == made and list(again.kwargs) == list(made.kwargs)
    assert template(again) == template(made) == template(first)
    assert first == Node("torch.f", *CALLS[name](Ref(0), State("w")))


def test_an_edited_node_has_a_text_of_its_own():
    node = Node("torch.mul", (Ref(0), 2), {}).repeated([Ref(1)], None, "", (), (), None, 1)
    assert template(node) == "torch.mul(\0, 2)"
    assert template(node.calling("torch.mul", Ref(1), 2.0)) == "torch.mul(\0, 2.0)"
    assert template(node.rewired(lambda _: 3)) == "torch.mul(3, 2)"
