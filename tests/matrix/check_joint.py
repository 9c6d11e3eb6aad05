import pytest

from tests.corpus import zoo


@pytest.mark.parametrize("name", zoo.names()[::3])
def test_joint(graph_snapshot, name):
    model, _, inputs = zoo.build(name)
    graph_snapshot(model, inputs, backward=True)
