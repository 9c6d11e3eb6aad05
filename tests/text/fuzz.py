"""Fuzzes the parser, and the comparison of what it accepts, with atheris: `make fuzz`."""

import random
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

SAMPLES = [
    file.read_text() for file in sorted((Path(__file__).parents[1] / "format1").glob("*.gsnap"))
]


@cache
def _baseline(text):
    from pytest_graphsnap import Graph
    from pytest_graphsnap.text.parse import parse

    return Graph(parse(text))


def exercise(data, sample):
    """Return our own error, or the report against `sample`. Any other exception is a bug."""
    from pytest_graphsnap import Graph, SnapshotError, diff
    from pytest_graphsnap.text.parse import parse

    try:
        graph = Graph(parse(data))
    except SnapshotError as error:
        return error
    graph._snapshot.lint()
    graph.regions()
    assert graph.code
    return str(diff(_baseline(sample), graph)) + str(diff(graph, _baseline(sample)))


def main():
    import atheris

    with atheris.instrument_imports(include=["pytest_graphsnap"]):
        exercise(SAMPLES[0].encode(), SAMPLES[0])
    small = sorted(SAMPLES, key=len)[:3]

    def mutate(data, most, seed):
        """Most changes of bytes are no longer Python, so half of the time swap whole tokens."""
        chance = random.Random(seed)
        tokens = re.findall(rb'\w+|"[^"\n]*"|\s+|.', data)
        if chance.random() < 0.5 or not tokens:
            return atheris.Mutate(data, most)
        at, other = chance.randrange(len(tokens)), chance.randrange(len(tokens))
        tokens[at : at + chance.choice((1, 1, 2, 3))] = tokens[
            other : other + chance.choice((0, 1, 1, 3))
        ]
        return b"".join(tokens)[:most]

    def test_one(data):
        exercise(data, min(small, key=lambda text: abs(len(text) - len(data))))

    with tempfile.TemporaryDirectory() as corpus:
        for number, text in enumerate(small):
            Path(corpus, str(number)).write_text(text)
        atheris.Setup([*sys.argv, corpus], test_one, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
