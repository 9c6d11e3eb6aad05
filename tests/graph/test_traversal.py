"""The graph's walks and slices."""

from itertools import count, islice

from pytest_graphsnap.graph import traversal
from pytest_graphsnap.graph.node import Node
from pytest_graphsnap.graph.values import Ref, State

NODES = [
    Node("input", ("x",), {}),
    Node("input", ("y",), {}),
    Node("torch.mul", (Ref(0), State("weight")), {}),
    Node("torch.sin", (Ref(1),), {}),
    Node("Tensor.add_", (Ref(3), Ref(2)), {}),
    Node("torch.cos", (Ref(3),), {}),
]


def test_a_search_is_lazy_and_visits_nothing_twice():
    assert list(traversal.reachable([0], lambda n: [(n + 1) % 3, 0])) == [0, 1, 2]
    numbers = count(1)
    assert list(islice(traversal.reachable([0], lambda _: [next(numbers)]), 3)) == [0, 1, 2]


def test_ancestors():
    assert traversal.ancestors(NODES, [4]) == {0, 1, 2, 3, 4}
    assert traversal.ancestors(NODES, [4], excluding={3}) == {0, 2, 4}


def test_descendants():
    assert traversal.descendants(NODES, [0]) == {0, 2, 4}
    assert traversal.descendants(NODES, [0], through_writes=True) == {0, 2, 3, 4, 5}


def test_a_slice_is_renumbered():
    nodes, position = traversal.sliced(NODES, [3, 4], 10, lambda operand: f"was {operand.index}")
    assert [node.args for node in nodes] == [("was 1",), (Ref(10), "was 2")]
    assert position == {3: 10, 4: 11}


def test_a_dropped_node_reads_nothing():
    assert traversal.used(NODES) == {0, 1, 2, 3}
    assert traversal.used(traversal.without(NODES, {4})) == {0, 1, 3}


def test_upstream_stops_at_the_first_source():
    asked = []

    def step(index):
        asked.append(index)
        return index == 3 or traversal.producers(NODES[index])

    upstream = traversal.Upstream(step)
    assert 4 in upstream and 5 in upstream and asked == [4, 3, 5]
    assert 2 not in upstream
