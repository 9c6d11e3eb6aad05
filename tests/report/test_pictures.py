from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture, diff
from pytest_graphsnap.report.pictures.condition_scenes import condition_scenes
from pytest_graphsnap.report.pictures.diff_scene import diff_scenes
from pytest_graphsnap.report.pictures.dot import BOXES, to_svg
from pytest_graphsnap.report.pictures.graph_scene import graph_scene
from pytest_graphsnap.report.pictures.module_tree import diff_tree
from pytest_graphsnap.report.pictures.page import with_page
from pytest_graphsnap.report.pictures.scene import Box, Scene
from pytest_graphsnap.report.pictures.side_by_side import MOST_ROWS, side_by_side
from tests.cli.helpers import Net, net
from tests.support import Net as Small
from tests.support import parse

X = torch.ones(2, 8)


def scene_of(found):
    return dict(diff_scenes(found._verdict.first, found.changes)).get("The forward pass")


def marked(scene):
    return [box.lines for box in scene.boxes.values() if box.lines[0][0] in "+-~"]


def test_additions_removals_and_edits_are_told_apart_without_colour():
    old, new = Net(last=nn.Softmax(-1)), Net(approximate="tanh")
    new.layers[2].register_forward_hook(lambda module, inputs, output: output.tanh())
    scene = scene_of(diff(capture(old, X), capture(new, X)))
    assert [lines[0] for lines in marked(scene)] == [
        "~ EDITED  layers.0.act.gelu",
        "+ ADDED  layers.2.tanh",
        "- REMOVED  last.softmax",
    ]
    assert marked(scene)[0][1:] == ("was: F.gelu(up)", 'now: F.gelu(up, approximate="tanh")')
    assert "drawn in the first" in scene.caption[0]
    outlines = {
        frozenset(item for item in BOXES[style].items() if "color" not in item[0])
        for style in ("added", "removed", "edited", "operation")
    }
    assert len(outlines) == 4


def test_a_change_inside_a_repeat_of_another_is_still_drawn():
    def network(edited):
        def layer(number):
            first = nn.Sequential(nn.Linear(8, 8))
            if edited and number == 2:
                first.append(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
            return Small(lambda m, x: m.first(x).sin() * (3 if edited else 2), first=first)

        return nn.Sequential(*map(layer, range(3)))

    found = diff(capture(network(False), X), capture(network(True), X))
    drawn = [lines[0] for lines in marked(scene_of(found))]
    assert sum("mul" in line for line in drawn) == 1 and any("tanh" in line for line in drawn)


def test_rewiring_shows_the_old_arrow_and_the_new():
    old, new = (lambda x: x.sin().cos() + x), (lambda x: (y := x.sin()).cos() + y)
    arrows = scene_of(diff(capture(old, X), capture(new, X))).arrows
    changed = {(arrow.style, arrow.label) for arrow in arrows if arrow.style != "value"}
    assert changed == {("removed", "- f32[2, 8]"), ("added", "+ f32[2, 8]")}


def test_the_backward_pass_is_drawn_too():
    found = diff(parse(net(backward=True)), parse(net(backward=True, approximate="tanh")))
    _, (_, backward) = diff_scenes(found._verdict.first, found.changes)
    ((title, was, now),) = marked(backward)
    assert title.startswith("~ EDITED  layers.0.act.") and "gelu_backward" in was
    assert 'approximate="tanh"' in now


def test_a_condition_is_drawn_where_it_alone_shows_a_change():
    def varied(scale):
        model = Small(lambda self, x: x.exp() * scale if self.training else x.exp())
        return capture(model.eval(), X, vary={"train": True})

    old, new = varied(2), varied(3)
    found = diff(old, new)
    page = with_page(found._report, found._verdict).page
    ((title, drawn),) = page["scenes"]
    assert title == "The forward pass, in train mode"
    assert "now: torch.mul(exp, 3.0)" in str(drawn)
    assert ("in train mode", "fails") in page["conditions"]
    scene = dict(condition_scenes(old._snapshot, ()))["in train mode"]
    assert marked(scene) == [("+ ADDED  mul", "torch.mul(exp, 2.0)")]


def test_a_change_of_state_alone_has_no_picture():
    frozen = Net()
    frozen.head.requires_grad_(False)
    assert scene_of(diff(capture(Net(), X), capture(frozen, X))) is None


@pytest.mark.parametrize(
    "text", ["<b>x</b>", "a\\", '\\"]; x [label="', "\\N \\G \\n", "&lt; &#65; &", "{a|b}", "é中"]
)
def test_graphviz_draws_text_as_it_is(text):
    pytest.importorskip("pygraphviz")
    boxes = {key: Box((text,), "operation", (text,)) for key in ("n0", "n1")}
    svg = ElementTree.fromstring(to_svg(Scene(boxes)))
    assert [element.text for element in svg.findall(".//{*}text")] == [text] * 3


def test_a_large_graph_opens_its_first_layer_and_folds_the_rest():
    scene = graph_scene(parse(net(depth=100))._snapshot.graph)
    titles = [box.lines[0] for box in scene.boxes.values()]
    assert titles[2:] == [
        "layers.0.act.gelu", "layers.0.down.linear", "layers.0.add", "layers.{1..99}",
        "head.linear", "return head",
    ]  # fmt: skip
    assert "403 operations are folded into 8 boxes" in scene.caption[0]
    assert len(graph_scene(parse(net(depth=100))._snapshot.graph, most=None).boxes) == 403


def test_a_large_graph_without_modules_is_folded_too():
    def model(x):
        for _ in range(100):
            x = x.sin()
        return x

    assert 1 < len(graph_scene(capture(model, X)._snapshot.graph, most=20).boxes) <= 20


def test_the_tree_marks_what_changed():
    old, new = parse(net()), parse(net(depth=4, classes=3))
    tree = diff_tree(old._snapshot.graph, new._snapshot.graph, diff(old, new).changes)
    layers, head = tree["children"]
    assert [(b["name"], b["mark"]) for b in layers["children"]] == [("{0..2}", ""), ("3", "added")]
    assert (head["mark"], head["facts"]) == ("changed", "18 -> 27 parameters, linear")


def test_code_side_by_side():
    lines = [f"line {number}" for number in range(20)]
    edited = [*lines[:10], "line one 10", "new", *lines[11:]]
    rows = side_by_side("\n".join(lines), "\n".join(edited))
    assert [row["skipped"] for row in rows if row["skipped"]] == ["7 equal lines", "6 equal lines"]
    assert [(row["old"], row["new"]) for row in rows if row["differs"]] == [
        (
            {"number": 11, "parts": ["line ", "", "10"]},
            {"number": 11, "parts": ["line ", "one ", "10"]},
        ),
        (None, {"number": 12, "parts": ["new", "", ""]}),
    ]


def test_very_long_code_is_cut_off_and_says_so():
    rows = side_by_side(*("".join(f"{n}\n{n}{x}\n" for n in range(10_000)) for x in "ab"))
    assert len(rows) == MOST_ROWS + 1
    assert rows[-1]["skipped"].startswith("Not shown: 9,250 more lines")
