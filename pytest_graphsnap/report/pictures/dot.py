"""Writes a scene as DOT, and has Graphviz lay that out as SVG."""

from __future__ import annotations

import shutil
import subprocess
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ...errors import GraphsnapError
from ..wording.words import printable
from .scene import Scene

#: Each differs from the others in its outline or its shape, and not in colour alone.
BOXES: dict[str, dict[str, str]] = {
    "operation": {},
    "end": {"shape": "box", "style": "filled", "fillcolor": "#eaeef2"},
    "folded": {"shape": "box3d", "style": "filled", "fillcolor": "#eaeef2"},
    "boundary": {"style": "rounded,dotted", "fontcolor": "#57606a"},
    "backward": {"style": "filled", "fillcolor": "#ddf4ff", "color": "#0969da"},
    "accumulate": {"shape": "octagon", "style": "filled,bold", "fillcolor": "#fbefff"},
    "gradient": {"shape": "folder", "style": "filled", "fillcolor": "#ddf4ff"},
    "gap": {"shape": "doubleoctagon", "style": "filled", "fillcolor": "#fff1e5"},
    "note": {"shape": "note", "style": "filled", "fillcolor": "#fff1e5"},
    "added": {"style": "filled", "fillcolor": "#dafbe1", "color": "#1a7f37", "penwidth": "3"},
    "removed": {"style": "filled,dashed", "fillcolor": "#ffebe9", "color": "#cf222e"},
    "edited": {"style": "filled", "fillcolor": "#fff8c5", "color": "#9a6700", "peripheries": "2"},
}
ARROWS: dict[str, dict[str, str]] = {
    "value": {},
    "saved": {"style": "dashed", "weight": "0"},
    "added": {"color": "#1a7f37", "fontcolor": "#1a7f37", "penwidth": "2.2"},
    "removed": {"color": "#cf222e", "fontcolor": "#cf222e", "style": "dashed"},
}
_FONT = "Helvetica,Arial,sans-serif"
_WIDTH, _LONGEST = 56, 400
_SECONDS = 30
#: Curving many long arrows around boxes takes minutes, so beyond this length they go straight.
_MOST_LENGTH = 1500
_HASTY = {"splines": "line", "nslimit": "2", "mclimit": "0.3"}
_PYGRAPHVIZ = (
    "import sys, pygraphviz; graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode()); "
    "sys.stdout.buffer.write(graph.draw(format='svg', prog='dot'))"
)
NO_ENGINE = "Pictures need Graphviz: run `pip install pygraphviz`, or put `dot` on PATH."


class LayoutError(GraphsnapError):
    """A picture cannot be laid out."""


def to_dot(scene: Scene) -> str:
    import graphviz

    effort = _HASTY if _length_of_arrows(scene) > _MOST_LENGTH else {}
    root = graphviz.Digraph(
        "model",
        graph_attr={"fontname": _FONT, "fontsize": "10", "ranksep": "0.25", **effort},
        node_attr={
            "fontname": _FONT, "fontsize": "11", "shape": "box", "style": "rounded,filled",
            "fillcolor": "white", "color": "#57606a", "height": "0.3", "margin": "0.15,0.06",
        },
        edge_attr={"fontname": _FONT, "fontsize": "9", "color": "#57606a", "arrowsize": "0.7"},
    )  # fmt: skip
    root.attr(newrank="true", labeljust="l")
    members: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key, box in scene.boxes.items():
        for depth in range(1, len(box.frames) + 1):
            members[box.frames[:depth]].append(key)
    # A frame is drawn if it holds several boxes, and not the very same as a frame within it.
    frames = {tuple(keys): path for path, keys in members.items() if len(keys) > 1}
    clusters: dict[tuple[str, ...], Any] = {}
    for number, path in enumerate(sorted(frames.values(), key=len)):
        style = {"label": _label(path[-1:]), "color": "#afb8c1", "style": "rounded"}
        clusters[path] = graphviz.Digraph(f"cluster_{number}", graph_attr=style)

    def home(path: tuple[str, ...]) -> Any:
        above = (path[:depth] for depth in range(len(path), 0, -1))
        return next((clusters[found] for found in above if found in clusters), root)

    for key, box in scene.boxes.items():
        home(box.frames).node(key, _label(box.lines), **BOXES[box.style])
    for path in reversed(clusters):
        home(path[:-1]).subgraph(clusters[path])
    for arrow in scene.arrows:
        root.edge(arrow.tail, arrow.head, _label([f" {arrow.label}"]), **ARROWS[arrow.style])
    if scene.caption:
        root.attr(label=_label(scene.caption, 110))
    return str(root.source)


def _length_of_arrows(scene: Scene) -> int:
    """Estimate how many rows of boxes the arrows pass, in all."""
    row: dict[str, int] = defaultdict(int)
    for arrow in scene.arrows:
        row[arrow.head] = max(row[arrow.head], row[arrow.tail] + 1)
    return sum(abs(row[arrow.head] - row[arrow.tail]) for arrow in scene.arrows)


def _label(lines: Iterable[str], width: int = _WIDTH) -> str:
    """Return lines as a label, escaped: Graphviz reads backslashes, entities and HTML in one."""
    rows: list[str] = []
    for line in map(printable, lines):
        if len(line) > _LONGEST:
            line = line[:_LONGEST] + "..."
        rows += textwrap.wrap(line, width, subsequent_indent="    ") if line[width:] else [line]
    # A label that ends in a line break cannot be taken for HTML.
    return "".join(row.replace("\\", "\\\\").replace("&", "&amp;") + "\\l" for row in rows)


def to_svg(scene: Scene) -> str:
    """Lay out with pygraphviz, or else with `dot` on PATH."""
    try:
        import pygraphviz
    except ImportError:
        if (program := shutil.which("dot")) is None:
            raise LayoutError(NO_ENGINE) from None
        return _with_program(scene, program, "-Tsvg")
    if _length_of_arrows(scene) > _MOST_LENGTH:
        # This may take hours, and only another process can be stopped.
        return _with_program(scene, sys.executable, "-P", "-c", _PYGRAPHVIZ)
    try:
        return str(pygraphviz.AGraph(string=to_dot(scene)).draw(format="svg", prog="dot").decode())
    except (OSError, ValueError) as error:
        raise _failed(str(error)) from None


def _with_program(scene: Scene, *command: str) -> str:
    try:
        done = subprocess.run(
            command, input=to_dot(scene).encode(), capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _failed(f"it took over {_SECONDS} seconds") from None
    except OSError as error:
        raise _failed(str(error)) from None
    if done.returncode:
        raise _failed(done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace")


def _failed(said: str) -> LayoutError:
    return LayoutError(
        f"Graphviz could not lay the picture out ({' '.join(said.split())[:200]}). "
        "Draw a part of it with `graphsnap show --focus MODULE`."
    )
