"""Draws live runs side by side, up to the place where they part."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from ...verify.live.places import Parting, Place
from ..wording.place_wording import frame_text, title
from .scene import Arrow, Box, Scene

_MOST_AGREEING, _MOST_BETWEEN = 5, 3


def runs_scene(runs: Mapping[str, Parting]) -> Scene:
    scene = Scene(caption=["Plain: both runs have these values. Dotted: it only moves values."])
    for number, (name, parting) in enumerate(runs.items()):
        between = {place.stack[:1]: place for place in parting.between}.values()
        rows = [
            *((place, "operation") for place in parting.agreeing[:_MOST_AGREEING][::-1]),
            *((place, "boundary") for place in list(between)[:_MOST_BETWEEN][::-1]),
            (parting.first, "edited"),
        ]
        keys = [f"r{number}s{at}" for at in range(len(rows))]
        for key, (place, style) in zip(keys, rows):
            scene.boxes[key] = Box(_lines(place, style == "edited"), style, (name,))
        scene.arrows += [Arrow(tail, head, "") for tail, head in pairwise(keys)]
    return scene


def _lines(place: Place, differs: bool) -> tuple[str, ...]:
    mark = ["FIRST DIFFERENCE"] if differs else []
    return (*mark, f"{title(place)} {place.shape}", *map(frame_text, place.stack[:1]))
