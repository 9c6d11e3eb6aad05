"""The law `used`: each trainable parameter gets a gradient, and each input has an effect."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...graph.paths import covers, join, last_part, parent_of
from ...verify.live.closeness import Closeness, largest_finite
from ...verify.live.random_values import redrawn
from .law import Breach, Law, Obstacle, Untried, Unused
from .specimen import Specimen, shapes_of

__tracebackhide__ = True
#: So many trials are made before a parameter counts as unused, and so many while experts vary.
_TRIALS, _TRIALS_WITH_EXPERTS = 4, 12
#: The number of the one trial that runs in eval mode.
_IN_EVAL = 1
#: A gradient below this share of the largest is rounding: in float64, and in the model's dtype.
_ROUNDING = {True: 1e-13, False: 1e-7}


def used(specimen: Specimen, excused: Sequence[str]) -> Breach | None:
    """Find the parameters and inputs without effect. This draws other weights, so run it last."""
    inputs = () if specimen.is_step else tuple(_idle_inputs(specimen))
    weights = specimen.subject.weights.items()
    wanted = [name for name, w in weights if w.requires_grad and not covers(name, excused)]
    reached, trials = _learning(specimen, wanted)
    routed = _routed(trials)
    missing = [name for name in _missing(wanted, reached, trials) if _kind(name) not in routed]
    inputs = tuple(name for name in inputs if not covers(name, excused))
    if not (missing or inputs):
        return None
    never, zero = ([name for name in missing if (name in reached) is hit] for hit in (False, True))
    return Breach(Law.USED, Unused(tuple(never), tuple(zero), inputs))


def _learning(specimen: Specimen, wanted: list[str]) -> tuple[set[str], list[set[str]]]:
    """Run backward passes until each `wanted` parameter has had a gradient that is not zero.

    Return those that got any `.grad`, and for each trial those whose gradient was above rounding.
    """
    reached, trials = set[str](), list[set[str]]()
    for number in range(_TRIALS_WITH_EXPERTS if wanted else 0):
        if (gradients := _gradients(specimen, number)) is not None:
            reached |= gradients.keys()
            floor = _ROUNDING[specimen.wide] * max(gradients.values(), default=0.0)
            trials.append({name for name, size in gradients.items() if size > floor})
        missing = _missing(wanted, reached, trials)
        waiting = _routed(trials).intersection(map(_kind, missing))
        if not missing or (number + 1 >= _TRIALS and not waiting):
            break
    if wanted and not trials:
        raise Untried(Obstacle.NO_TRIAL)
    return reached, trials


def _gradients(specimen: Specimen, number: int) -> dict[str, float] | None:
    """Return the size of each gradient in one trial, or None if the model raises."""
    inputs = specimen.inputs({})
    if number:
        specimen.draw_weights()
        inputs = [specimen.other_values(at, tensor) for at, tensor in enumerate(inputs)]
    seeds = (
        {} if specimen.is_step else {path: at for at, path in enumerate(specimen.first.returned)}
    )
    result = specimen.run(inputs, backward=seeds, training=number != _IN_EVAL, seed=number)
    if result is None:
        return None
    # An optimizer's step may have cleared the gradients. NaN is not zero either.
    sizes = {name: 1.0 for name in result.updated if specimen.is_step}
    return {
        name: largest_finite(g.to_dense().nan_to_num(1.0)) for name, g in result.gradients.items()
    } | sizes


def _missing(wanted: list[str], reached: set[str], trials: list[set[str]]) -> list[str]:
    """Return the parameters that never learnt, but for biases that a softmax or a norm cancels."""
    learning = set[str]().union(*trials)

    def is_cancelled(name: str) -> bool:
        weight = join(parent_of(name), last_part(name).replace("bias", "weight"))
        return name in reached and weight in learning

    return [name for name in wanted if name not in learning and not is_cancelled(name)]


def _kind(name: str) -> str:
    """Return a name without its last number, which is the same for a layer's experts."""
    return re.sub(r"\d+(?=[._]|$)(?!.*[._]\d+(?:\.|$))", "#", name, count=1)


def _routed(trials: list[set[str]]) -> set[str]:
    """Return the kinds of parameter of which other ones learn on other data, as experts do."""
    in_training = [*trials[:_IN_EVAL], *trials[_IN_EVAL + 1 :]]
    varying = set[str]().union(*in_training) - set.intersection(*in_training or [set()])
    return set(map(_kind, varying))


def _idle_inputs(specimen: Specimen) -> Iterator[str]:
    """Yield the inputs whose other values change no result, in eval mode or in train mode."""
    inputs = specimen.inputs({})
    for at, given in enumerate(specimen.given.tensors):
        others = [
            other for other in _others(specimen, at, inputs[at]) if not other.equal(inputs[at])
        ]
        changed = [[*inputs[:at], other, *inputs[at + 1 :]] for other in others]
        effects = (_has_effect(specimen, each, mode) for mode in (False, True) for each in changed)
        if changed and not any(effects):
            yield given.name


def _has_effect(specimen: Specimen, changed: list[Tensor], training: bool) -> bool:
    """Return whether the model gives other results than on the given inputs, or raises."""
    before = specimen.run(specimen.inputs({}), training=True) if training else specimen.first
    if before is None:
        return False
    after = specimen.run(changed, training=training)
    if after is None or shapes_of(before) != shapes_of(after):
        return True
    exact = Closeness(1e-12 if specimen.wide else 1e-7, of_largest=True)
    return any(
        exact.gap(a, after.returned[path]) is not None for path, a in before.returned.items()
    )


def _others(specimen: Specimen, at: int, tensor: Tensor) -> list[Tensor]:
    """Return other values for an input. A mask is tried with its first and its last part masked."""
    if not tensor.numel() or tensor.is_complex():
        return []
    if at in (*specimen.masks, *specimen.given.masks()):
        early = (torch.arange(tensor.shape[-1]) < tensor.shape[-1] / 2).expand(tensor.shape)
        return [specimen.masking(at, tensor, part) for part in (early, ~early)]
    if tensor.dtype is torch.bool:
        return [~tensor]
    if specimen.given.tensors[at].is_mask:
        return [tensor.flip(-1)] if tensor.dim() else []
    return [redrawn(tensor, specimen.generator, specimen.subject.rows.get(at, 0)) for _ in range(2)]
