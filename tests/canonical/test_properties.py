import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pytest_graphsnap import capture, diff
from pytest_graphsnap.canonical.form import canonical_snapshot
from tests.graph.invariants import assert_well_formed
from tests.programs import Interpreter, Program, Step, inputs, mutated, outcome, programs, rewritten
from tests.support import parse, replay


def graph_of(program):
    return capture(Interpreter(program), inputs())


def same(a, b):
    return all(torch.allclose(x, y, rtol=1e-3, atol=1e-4, equal_nan=True) for x, y in zip(a, b))


@pytest.mark.slow
@given(programs())
def test_the_file_reads_back_exactly_and_computes_the_same(program):
    graph = graph_of(program)
    assert_well_formed(graph._snapshot)
    assert parse(graph.code) == graph
    assert same(outcome(program, replay(graph)), outcome(program))


#: A sum whose operands are swapped, and have both been written to.
POKE = Program((Step("add", 2, 2, 2), Step("poke", 1, 3, 2)), (0, 1), (4, 0))
STEPS = (Step("add", 2, 2, 2), Step("add", 3, 3, 2), Step("child", 4, 2, 2, 0, POKE))


@pytest.mark.slow
@given(programs())
@example(Program((*STEPS, Step("add", 2, 5, 2)), (0, 1, 2, 3), (6,)))
def test_canonicalising_twice_changes_nothing(program):
    graph = graph_of(program)
    assert canonical_snapshot(graph._snapshot) == graph._snapshot


@pytest.mark.slow
@given(programs(), st.data())
def test_a_rewrite_that_keeps_the_meaning_passes(program, data):
    other = data.draw(rewritten(program))
    assert same(outcome(program), outcome(other))
    assert not diff(graph_of(program), graph_of(other))


@pytest.mark.slow
@given(programs(), st.data())
def test_a_mutation_fails_if_it_changes_the_outcome(program, data):
    other = data.draw(mutated(program))
    assert diff(graph_of(program), graph_of(other)) or same(outcome(program), outcome(other))
