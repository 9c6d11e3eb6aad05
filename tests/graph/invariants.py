"""The invariants of a graph that every layer relies on."""

from pytest_graphsnap.graph.traversal import producers


def assert_well_formed(snapshot):
    for graph in (graph for recording in snapshot.recordings for graph in recording.graphs):
        nodes = graph.nodes
        assert [at for at, node in enumerate(nodes) if node.op == "return"] == [len(nodes) - 1]
        assert len({node.name for node in nodes}) == len(nodes), "two nodes have one name"
        for index, node in enumerate(nodes):
            assert all(0 <= at < index for at in producers(node)), f"{node.name} reads ahead"
