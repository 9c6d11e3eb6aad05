"""`graphsnap show`."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ..canonical.focus import check_focus
from ..graph.model import Graph
from ..report.formats import listing
from ..report.pictures.dot import to_dot, to_svg
from ..report.pictures.graph_scene import graph_scene
from ..report.pictures.module_tree import Branch, graph_tree
from ..report.wording.words import printable
from ..store.files import load, shown
from . import console

_FORMATS = ("text", "dot", "svg", "html")


@click.command(short_help="Print or draw one snapshot.")
@click.argument("file", type=console.PATH)
@click.option("--flat", is_flag=True, help="Print the code unfolded, one line for each operation.")
@click.option("--regions", is_flag=True, help="Print where a single activation crosses.")
@click.option(
    "--common",
    multiple=True,
    metavar="NAME",
    help="With --regions: an input, node or module whose values block no cut. Repeatable.",
)
@click.option(
    "--focus", multiple=True, metavar="MODULE", help="Show only this module or glob. Repeatable."
)
@click.option(
    "--format", "kind", type=click.Choice(_FORMATS), help="Default: by --output's suffix, or text."
)
@console.output_option
def show(
    file: Path,
    flat: bool,
    regions: bool,
    common: tuple[str, ...],
    focus: tuple[str, ...],
    kind: str | None,
    output: Path | None,
) -> None:
    """Print a snapshot's module tree with parameter counts, or draw its graph."""
    kind = console.format_for(kind, output, _FORMATS)
    if flat + regions + (kind != "text") > 1:
        raise click.UsageError("choose one of --flat, --regions and a picture's --format.")
    if common and not regions:
        raise click.UsageError("--common needs --regions.")
    snapshot = load(file)
    graph, joint = snapshot.graph, snapshot.main.joint
    check_focus(graph, focus)
    if kind == "html":
        from ..report.formats.html import graph_page

        text = graph_page(snapshot, shown(file), focus)
    elif kind == "svg":
        text = to_svg(graph_scene(joint or graph, focus))
    elif kind == "dot":
        text = to_dot(graph_scene(joint or graph, focus, most=None))
    elif flat:
        text = _joined(listing.flat(snapshot, focus))
    elif regions:
        text = _joined(listing.regions(graph, common or None, focus))
    else:
        notes = listing.notes(snapshot, focus)
        text = tree_text(graph, focus, not output and console.has_colour())
        text += _joined(["", *notes]) if notes else ""
    console.emit(text, output, kind)


def _joined(lines: Sequence[str]) -> str:
    return "".join(printable(line) + "\n" for line in lines)


def tree_text(graph: Graph, focus: Sequence[str], colour: bool) -> str:
    from rich.console import Console
    from rich.text import Text
    from rich.tree import Tree

    def label(branch: Branch) -> Text:  # A Text holds no markup.
        facts = f"  {printable(branch['facts'])}".rstrip()
        return Text.assemble((printable(branch["name"]), "bold"), (facts, "dim"))

    top = graph_tree(graph, focus)
    root = Tree(label(top))
    stack = [(root, top)]
    while stack:
        tree, branch = stack.pop()
        stack += [(tree.add(label(child)), child) for child in branch["children"]]
    # rich draws the branches in ASCII if the encoding has nothing better.
    file = io.TextIOWrapper(io.BytesIO(), sys.stdout.encoding or "utf-8")
    screen = Console(file=file, width=10_000, color_system="standard" if colour else None)
    with screen.capture() as captured:
        screen.print(root)
    return captured.get()
