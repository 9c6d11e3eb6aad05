import sys

import pytest
import torch
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.report.pictures import dot
from tests.cli.helpers import Net, graphsnap, net, odd, write


def show(text, *words):
    return graphsnap("show", write("model.gsnap", text), *words)


def test_the_tree_counts_parameters_and_folds_equal_layers():
    assert show(net()).output == (
        "(model)  858 parameters\n"
        "├── layers  840 parameters\n"
        "│   └── {0..2}  3 equal layers, each: 280 parameters, add\n"
        "│       ├── up  144 parameters, linear\n"
        "│       ├── act  gelu\n"
        "│       └── down  136 parameters, linear\n"
        "└── head  18 parameters, linear\n"
    )


def test_a_layer_that_differs_stands_apart():
    model = Net()
    model.layers[1].act = nn.GELU("tanh")
    output = show(capture(model, torch.ones(2, 8)).code).output
    assert "{0,2}  2 equal layers" in output
    assert "── 1  280 parameters" in output


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    output = show(capture(model, torch.ones(4)).code).output
    assert output.startswith("(model)  16 parameters\n")
    assert "weight tied to 0.weight" in output


def test_flat_has_a_line_for_each_operation():
    assert show(net(), "--flat").output.count("F.gelu(") == 3
    lines = show(net(), "--flat", "--focus", "layers.1").output.splitlines()
    assert len(lines) == 4
    assert all(line.startswith("layers_1_") for line in lines)


def test_regions():
    assert show(net(depth=2), "--regions").output == (
        "3 regions, 2 cuts\n\n"
        "   1  layers.0  (4 operations)\n"
        "      --- layers.0.add: f32[2, 8]\n"
        "   2  layers.1  (4 operations)\n"
        "      --- layers.1.add: f32[2, 8]\n"
        "   3  head  (1 operation)\n"
    )


def test_focus_draws_one_part_and_its_boundary():
    dot = show(net(), "--format", "dot", "--focus", "layers.1").output
    assert dot.count("F.gelu(") == 1
    assert "boundary\\llayers.0.add\\l" in dot
    assert "boundary\\llayers.2.up.linear\\l" in dot
    assert "f32[2, 16]" in dot
    assert "head" not in dot


def test_the_backward_pass_is_drawn_with_accumulation_and_missing_gradients():
    model = Net()
    model.spare = nn.Linear(1, 1, bias=False)
    code = capture(model, torch.ones(2, 8), backward=True).code
    dot = show(code, "--format", "dot").output
    for text in ("forward pass", "backward pass", "(+) gradients accumulate", "spare.weight"):
        assert text in dot
    text = show(code).output
    assert "no gradient reaches spare.weight" in text
    assert "gradients accumulate in layers." in text
    assert "accumulate(" in show(code, "--flat").output


def test_gaps_are_shown():
    code = capture(lambda x: torch.from_numpy(x.numpy() * 2) + 1, torch.ones(2)).code
    assert "gap in (model): " in show(code).output
    assert "GAP: not covered by the gate" in show(code, "--format", "dot").output


def test_names_are_no_markup():
    output = show(odd("none")).output
    assert "[bold]*x*[/]" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--focus", "haed"], "Did you mean 'head'?"),
        (["--regions", "--common", "mask"], "common value 'mask' is no input"),
        (["--common", "x"], "--common needs --regions"),
        (["--flat", "--format", "svg"], "choose one of"),
    ],
)
def test_bad_input(words, said):
    result = show(net(), *words)
    assert result.exit_code == 2
    assert said in result.stderr


def test_without_a_layout_engine_only_svg_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", "")
    svg, page = show(net(), "--format", "svg"), show(net(), "--format", "html")
    assert (svg.exit_code, page.exit_code, show(net(), "--format", "dot").exit_code) == (2, 0, 0)
    assert "pip install pygraphviz" in svg.stderr
    assert "pip install pygraphviz" in page.output
    assert "858 parameters" in page.output


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
def test_dot_on_path_is_the_other_engine(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    program = write("dot", '#!/bin/sh\nread line\necho "$1 of $line"\n')
    program.chmod(0o755)
    assert show(net(), "--format", "svg").output == "-Tsvg of digraph model {\n"
    write("dot", "#!/bin/sh\necho out of memory >&2\nexit 1\n")
    assert "could not lay the picture out (out of memory)" in show(net(), "-o", "g.svg").stderr


def test_a_layout_of_many_long_arrows_can_be_stopped(monkeypatch):
    pytest.importorskip("pygraphviz")
    whole = show(net(), "--format", "svg").stdout
    monkeypatch.setattr(dot, "_MOST_LENGTH", 0)
    assert show(net(), "--format", "svg").stdout.count("<text") == whole.count("<text") > 0
    monkeypatch.setattr(dot, "_SECONDS", 0)
    page = show(net(), "--format", "html")
    assert page.exit_code == 0 and "it took over 0 seconds" in page.output
