"""Words for broken laws, and for what a first snapshot shows of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...graph import ops
from ...graph.model import Graph
from ...graph.traversal import producers, reachable, used
from ...graph.values import State
from ...relations.laws.law import Breach, Law, LawsAnswer, Leak, Obstacle, Unsteady, Unused
from ..schema import Line
from .place_wording import parting_lines
from .port_wording import not_wide_remark
from .words import count, listed

_STATEMENTS = {
    Law.BATCH: "no row's result may depend on another row",
    Law.PADDING: "nothing at a masked position may reach an unmasked result",
    Law.CAUSAL: "no position's result may depend on a later one",
    Law.REPEATABLE: "a call in eval mode must change nothing, and a second must give the same",
    Law.USED: "every trainable parameter must get a gradient, and every input have an effect",
}
_OBSTACLES = {
    Obstacle.NO_BATCH: "the inputs have no batch axis that takes two rows",
    Obstacle.NO_LENGTH: "the inputs have no axis of positions",
    Obstacle.NO_MASK: "no input is a padding mask of the shape [batch, length]. Pass one",
    Obstacle.OTHER_MASK: "padding can be varied only in a mask of the shape [batch, length]. Pass "
    "a function that takes one, and computes the lengths from it",
    Obstacle.NO_RESULT: "no result has the inputs' rows or positions. Return one that has",
    Obstacle.NOTHING_TO_CHANGE: "no input has values that can be changed along that axis",
    Obstacle.NO_TRIAL: "the model raises, or gives NaN, on the inputs of every trial",
    Obstacle.MAYBE_TIME_FIRST: "values cross the first axis and not the second, so the inputs may "
    "be time-first. If they are, pass a function that takes and returns the batch first",
    Obstacle.TRAINING_STEP: "the call is a training step, or returns nothing. Pass the model",
}
_MOST_NAMED = 4


def untried(law: Law, obstacle: Obstacle) -> str:
    return f"the law `{law}` could not be tried: {_OBSTACLES[obstacle]}."


def remarks(answer: LawsAnswer) -> Iterator[str]:
    """Yield what makes a pass weaker than usual. A law that does not apply is not among that."""
    if answer.not_wide:
        yield not_wide_remark(answer.not_wide)
    for law, obstacle in answer.untried.items():
        if obstacle in (Obstacle.NO_TRIAL, Obstacle.OTHER_MASK, Obstacle.MAYBE_TIME_FIRST):
            yield untried(law, obstacle)


def headline(breaches: Sequence[Breach]) -> str:
    return f"broken law{'s' * (len(breaches) > 1)}: {', '.join(one.law for one in breaches)}"


def lines(breaches: Sequence[Breach]) -> list[Line]:
    found: list[Line] = []
    for breach in breaches:
        found.append((" ", f"{breach.law}: {_STATEMENTS[breach.law]}"))
        found += [(" ", f"  {text}") for text in _witness(breach)]
        if breach.place:
            verb = "the calls part at" if breach.law is Law.REPEATABLE else "the leak begins at"
            told = parting_lines(replace(breach.place, agreeing=(), between=()), verb)
            found += [(" ", f"  {text}") for text in told]
    return found


def _witness(breach: Breach) -> Iterator[str]:
    match breach.witness:
        case Leak() as leak:
            yield _leak(breach.law, leak)
            if not (breach.place or leak.nan):
                yield "no line was found; look at the indexing, which makes no new values"
            if leak.left:
                yield "padding on the right does not leak"
            if leak.as_if_time_first:
                yield "nothing crosses the second axis, as if a layer took that for the batch"
        case Unsteady(result=result, amount=amount, changed=changed):
            if result:
                yield f"a second call changes {result} by {amount:.2g}"
            if changed:
                yield f"the first call changes {listed(changed, _MOST_NAMED)}"
        case Unused(without_gradient=never, zero_gradient=zero, inputs=inputs):
            for names, what in (
                (never, "no gradient reaches"),
                (zero, "the gradient is zero, in every trial, for"),
                (inputs, "other values changed no result for the input"),
            ):
                if names:
                    yield f"{what} {listed(names, _MOST_NAMED)}"
            globs = [name.rpartition(".")[0] or name for name in (*never, *zero, *inputs)]
            yield f'if that is meant, pass `laws={{"used": ["{globs[0]}"]}}`'


def _leak(law: Law, leak: Leak) -> str:
    side = "left" if leak.left else "right"
    if leak.nan:
        return f"padding on the {side} makes {leak.result} NaN where it is not masked"
    if leak.cut_off:
        return f"cutting off padding on the right changes {leak.result}, by {leak.amount:.2g}"
    noun = {Law.BATCH: "row", Law.PADDING: "masked position", Law.CAUSAL: "token"}[law]
    several = len(leak.changed) != 1
    which = f"{noun}{'s' * several} {listed(list(map(str, leak.changed)), _MOST_NAMED)}"
    where = "" if leak.moved is None else f" at position {leak.moved}"
    where = f" of row {leak.moved}" if law is Law.BATCH else where
    padded = f"with padding on the {side}, " if law is Law.PADDING else ""
    change = f"{listed(leak.inputs, 2)} -> {leak.result}, by {leak.amount:.2g}"
    return f"{padded}{which} change{'' if several else 's'} the result{where} ({change})"


def _unread(graph: Graph) -> list[str]:
    """Return the trainable parameters and the inputs that no node reads."""
    nodes = graph.nodes
    read = {o.path for node in nodes for o in node.operands if isinstance(o, State)}
    read |= {graph.state[path].tied for path in read if path in graph.state}
    idle = [
        path
        for path, entry in graph.state.items()
        if entry.kind == "param" and not (entry.frozen or entry.tied or path in read)
    ]
    taken = used(nodes)
    inputs = (n for at, n in enumerate(nodes) if n.op == "input" and at not in taken)
    return idle + [str(node.args[0]) for node in inputs]


def evident(graph: Graph, in_eval_mode: bool) -> str:
    """Return one line on what a graph shows to be unused or not repeatable, or ""."""
    nodes, idle = graph.nodes, _unread(graph)
    returned = reachable([len(nodes) - 1], lambda at: producers(nodes[at]))
    draws = [nodes[at].name for at in returned if in_eval_mode and ops.draws(nodes[at])]
    said = [f"nothing reads {listed(idle, 2)}"] if idle and not graph.gaps() else []
    if draws:
        said.append(f"{count(len(draws), 'random draw')} in eval mode ({listed(draws, 1)})")
    return f"{'; '.join(said)}; `laws=True` checks such things" if said else ""
