import difflib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pytest_graphsnap import capture, diff
from pytest_graphsnap.graph import paths
from tests.corpus import pairs
from tests.support import Net, assert_holds, chain, floats, parse, replay


def changed_lines(before, after):
    old, new = (capture(model, pairs.hidden()).code.splitlines() for model in (before, after))
    return [line for line in difflib.ndiff(old, new) if line[0] in "+-"]


def with_activation(layers, place):
    model = pairs.Stack(32)
    for at in layers:
        layer = model.layers[at]
        if place == "end":
            layer.mlp.add_module("extra", nn.ReLU())
        else:
            layer.get_submodule(place).register_forward_hook(lambda m, args, out: out.tanh())
    return model


@pytest.mark.parametrize("place", ["end", "mlp.act", "attn", "attn.q_proj", ""])
def test_an_activation_in_every_layer_changes_few_lines(place):
    assert 0 < len(changed_lines(pairs.Stack(32), with_activation(range(32), place))) <= 6


@pytest.mark.parametrize("at", [0, 7, 31])
def test_an_activation_in_one_layer_adds_a_variant_and_renames_nothing(at):
    lines = changed_lines(pairs.Stack(32), with_activation([at], "end"))
    assert f"+ def layers_{at}_mlp_block(self, x):" in lines
    removed = {line[2:].strip() for line in lines if line[0] == "-"}
    assert removed <= {"for i in range(32):", "layers = x"}


def masked(self, x, masks):
    saved = []
    for at, layer in enumerate(self.layers):
        x = layer(x, masks[at % 2])
        saved.append(x)
    return saved


def test_layers_fold_with_alternating_arguments_and_collected_results():
    def model(depth):
        layer = lambda: Net(lambda s, x, mask: s.proj(x) * mask, proj=nn.Linear(4, 4))  # noqa: E731
        return Net(masked, layers=nn.ModuleList(layer() for _ in range(depth)))

    deep, inputs = model(30), (floats(4), (floats(4), floats(4, seed=2)))
    graph = capture(deep, inputs)
    assert len(graph.code.splitlines()) == len(capture(model(6), inputs).code.splitlines())
    assert parse(graph.code) == graph
    torch.testing.assert_close(replay(graph)(deep, *inputs), deep(*inputs))


def test_a_flat_sequential_folds_with_a_stride():
    model = nn.Sequential(*(m for _ in range(9) for m in (nn.Linear(4, 4), nn.Tanh())))
    graph = capture(model, floats(4))
    assert "for i in range(0, 18, 2):" in graph.code and parse(graph.code) == graph
    assert_holds(replay(graph)(model, floats(4)), model(floats(4)))


@pytest.mark.slow
@given(
    st.lists(
        st.text(min_size=1).filter(lambda s: "." not in s), min_size=1, max_size=3, unique=True
    ),
    st.text(),
)
def test_any_name_and_any_string_stay_text(names, text):
    names = [name for name in names if not hasattr(nn.ModuleDict(), name)]
    parts = nn.ModuleDict({name: nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for name in names})

    def forward(self, batch, **named):
        return {
            text: [part(batch[text]) for part in self.parts.values()],
            0: (text, *named.values()),
        }

    model, x = Net(forward, parts=parts), floats(2)
    named = {} if text == "self" else {text: x + 1}
    graph = capture(model, ({text: x},), kwargs=named)
    assert parse(graph.code.encode()) == graph
    got, expected = replay(graph)(model, {text: x}, **named), model({text: x}, **named)
    assert got[0][0] == text
    torch.testing.assert_close(got[text], expected[text])


@given(
    st.sets(st.tuples(st.integers(0, 12), st.sampled_from(["a", "0{", "07"]), st.integers(0, 3)))
)
def test_patterns_expand_to_exactly_the_paths_that_were_folded(parts):
    given_paths = ["layers.{}.{}.{}".format(*part) for part in parts]
    patterns = paths.fold(map(paths.escape, given_paths))
    assert sorted(p for pattern in patterns for p in paths.expand(pattern)) == sorted(given_paths)


def test_a_long_irregular_set_of_layers_takes_several_rows():
    experts = (nn.Parameter(floats(2), requires_grad=at % 7 in (0, 2, 5)) for at in range(700))
    graph = capture(
        Net(lambda m, x: x * m.experts[0], experts=nn.ParameterList(experts)), floats(2)
    )
    assert parse(graph.code) == graph


def test_a_name_with_a_space_that_is_not_ascii_reads_back():
    model = chain(**{"a\u3000b\xa0": nn.Linear(2, 2), "c": nn.Linear(2, 2)})
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    graph = capture(lambda x: (model(x).sum().backward(), optimizer.step()), floats(2))
    assert not diff(parse(graph.code), graph).changes


def test_depth_meets_no_recursion_limit():
    def forward(x):
        for _ in range(3000):
            x = (x + x.sin()).cos()
        return x

    graph = capture(forward, floats(2))
    assert len(parse(graph.code).nodes) == 9002
