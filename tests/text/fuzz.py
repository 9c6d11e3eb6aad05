"""Fuzzes the parser, and the comparison of what it accepts, with atheris: `make fuzz`."""

import random
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

_HELPER = re.compile(
    r"^(?:class|def (?!forward|joint|\w+_(?:block|aten)))(?s:.*?)\n\n\n", re.MULTILINE
)
#: Without their helpers, which the parser passes over.
SAMPLES = [
    _HELPER.sub("", file.read_text())
    for file in sorted(Path(__file__).parents[1].glob("format[0-9]/*.gsnap"))
]
ODD = [b"0", b"-1", b"i", b"999999999", b"1.5", b"()", b"{}", b"self", b"None", b"SIZE.batch"]


@cache
def _baseline(text):
    from pytest_graphsnap import Graph
    from pytest_graphsnap.text.parse import parse

    return Graph(parse(text))


def exercise(data, sample):
    """Return our own error, or the report against `sample`. Any other exception is a bug."""
    from pytest_graphsnap import Graph, SnapshotError, diff
    from pytest_graphsnap.text.parse import parse
    from tests.graph.invariants import assert_well_formed

    try:
        graph = Graph(parse(data))
    except SnapshotError as error:
        return error
    assert_well_formed(graph._snapshot)
    graph.regions()
    assert graph.code
    return str(diff(_baseline(sample), graph)) + str(diff(graph, _baseline(sample)))


def main():
    import atheris

    with atheris.instrument_imports(include=["pytest_graphsnap"]):
        exercise(SAMPLES[0].encode(), SAMPLES[0])
    small = [text for text in SAMPLES if len(text) < 6000]

    def mutate(data, most, seed):
        """Most changes of bytes are no longer Python, so mostly swap words, strings or lines."""
        chance = random.Random(seed)
        tokens = re.findall(chance.choice((rb'\w+|"[^"\n]*"|\s+|.', rb"\w+|\s+|.", rb".*\n")), data)
        if chance.random() < 0.2 or not tokens:
            return atheris.Mutate(data, most)
        at, other = chance.randrange(len(tokens)), chance.randrange(len(tokens))
        if chance.random() < 0.5:  # A word for a word keeps the syntax.
            words = [n for n, token in enumerate(tokens) if token[:1].isalnum()] or [at]
            tokens[chance.choice(words)] = chance.choice([tokens[chance.choice(words)], *ODD])
            return b"".join(tokens)[:most]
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
