"""Tries the chosen laws on one model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...capture.distributed import world
from ...errors import CaptureError
from .law import Breach, Chosen, Law, LawsAnswer, Obstacle, Untried
from .leaks import batch, causal, padding
from .repeatable import repeatable
from .specimen import Specimen
from .used import used

__tracebackhide__ = True
#: Each takes the model and the globs that it excuses, and may raise `Untried`.
_LAWS: dict[Law, Callable[[Specimen, Sequence[str]], Breach | None]] = {
    Law.REPEATABLE: repeatable,
    Law.BATCH: batch,
    Law.PADDING: padding,
    Law.CAUSAL: causal,
    Law.USED: used,
}


def try_laws(
    model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, chosen: Chosen
) -> LawsAnswer:
    if world.active():
        raise CaptureError(
            "a process group is open, and a rank that raises would leave the others waiting. "
            "Check the laws on the unsharded model, before the group is opened."
        )
    specimen = Specimen(model, inputs, kwargs)
    answer = LawsAnswer(not_wide=specimen.not_wide)
    for law in (law for law in _LAWS if law in chosen.excused):
        try:
            if specimen.is_step and law is not Law.USED:
                raise Untried(Obstacle.TRAINING_STEP)
            if breach := _LAWS[law](specimen, chosen.excused[law]):
                answer.breaches.append(breach)
        except Untried as untried:
            answer.untried[law] = untried.obstacle
    return answer
