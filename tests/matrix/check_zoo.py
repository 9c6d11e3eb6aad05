import pytest

from tests.corpus import zoo


@pytest.mark.parametrize("name", zoo.names())
def test_forward(graph_snapshot, name):
    model, _, inputs = zoo.build(name)
    graph_snapshot(model, inputs)
