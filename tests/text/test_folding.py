"""What repeats is written once, whatever its numbers, and reads back exactly."""

import difflib
import re
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from torch import nn

from pytest_graphsnap import capture, diff
from tests.corpus import zoo
from tests.support import Net, assert_holds, floats, parse, replay
from tests.text import loopy


def exact(model, *inputs, **options):
    """Return the file of a model, having checked that it reads back and computes the same."""
    graph = capture(model, inputs, **options)
    assert parse(graph.code) == graph
    results = []
    for call in (lambda: model(*inputs), lambda: replay(graph)(model, *inputs)):
        torch.manual_seed(0)
        results.append(call())
    assert_holds(results[1], results[0])
    return graph.code


def lines(code):
    """Count a file's lines from `forward` on, as if no long one were broken."""
    return len(re.sub(r",\n +", ", ", code[code.index("def forward") :]).splitlines())


@pytest.mark.slow
@given(loopy.rounds())
def test_any_repetition_reads_back_exactly_and_computes_the_same(rounds):
    model = loopy.Repeater(rounds)
    graph = capture(model, loopy.inputs())
    assert parse(graph.code) == graph
    torch.testing.assert_close(replay(graph)(model, *loopy.inputs()), model(*loopy.inputs()))


def changes(old, new):
    """Return the lines that are added, and those that are removed."""
    found = list(difflib.unified_diff(old.split("\n"), new.split("\n"), n=0))[2:]
    return ([line[1:].strip() for line in found if line[0] == sign] for sign in "+-")


def block(width=8, rate=0.1):
    def forward(self, x):
        return x + F.dropout(self.down(self.up(x).relu()), rate)

    return Net(forward, up=nn.Linear(8, width), down=nn.Linear(width, 8))


def stack(layer):
    return nn.Sequential(*map(layer, range(12)))


def refine(self, x):
    for _ in range(12):
        x = (x + self.cell(x) * 0.5).tanh()
    return x


def mix(self, x):
    chosen, total = self.router(x).argmax(-1), torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        total = total + expert(x) * (chosen == number)[:, None]
    return total


IRREGULAR = {
    "rates": (lambda: stack(lambda i: block(rate=(i + 1) / 100)), "dropout_p=(0.01, 0.02, 0.03, "),
    "stages": (lambda: stack(lambda i: block(9 + i // 3)), 'up: "f32[2, up_dim1] @ up"'),
    "widths": (lambda: stack(lambda i: block(4 * i + 6)), "up_dim1=4 * i + 6"),
    "cell": (lambda: Net(refine, cell=block()), "for i in range(11):"),
    "experts": (
        lambda: Net(mix, router=nn.Linear(8, 12), experts=stack(lambda i: block(rate=0))),
        "self.experts[i]",
    ),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_an_irregular_stack_is_about_as_short_as_a_regular_one(name):
    build, sign = IRREGULAR[name]
    code = exact(build(), floats(2, 8))
    assert sign in code
    assert lines(code) <= 1.5 * lines(capture(stack(lambda i: block()), floats(2, 8)).code)


def test_a_number_in_one_layer_changes_few_lines():
    old, new = (
        capture(stack(lambda i, rate=rate: block(rate=rate if i == 5 else 0.1)), floats(2, 8)).code
        for rate in (0.1, 0.2)
    )
    added, _ = changes(old, new)
    assert len(added) == 3 and lines(old) == lines(new)


def test_equal_numbers_of_other_types_stay_apart():
    def layer(i):
        return Net(lambda m, x: torch.full((2,), (1, 1.0, True, 0.0, -0.0)[i % 5]).cumsum(0) / x)

    exact(stack(layer), floats(2))


def sampler(steps):
    def forward(self, x):
        seen = []
        for step in range(steps):
            seen.append(self.cell(x * (1 - step / steps) ** 0.5))
            x = x - sum(0.5**age * one for age, one in enumerate(seen[:-4:-1], 1))
        return x

    return Net(forward, cell=block(rate=0))


def test_a_multistep_sampler_keeps_its_history_in_variables():
    short, long = (exact(sampler(steps), floats(2, 8)) for steps in (9, 30))
    assert lines(short) == lines(long) and "older_cell" in long


def test_numbered_names_share_their_rows_of_state():
    names = ["layer_0", "layer_1", "layer_2", "layer_02", "fc1", "fc2", "a ", "a%", "a@"]
    model = nn.Sequential(OrderedDict((name, nn.Linear(2, 2, bias=False)) for name in names))
    code = exact(model, floats(1, 2))
    assert '"layer_{0..2}.weight": ' in code and '"fc1.weight": ' in code


def toy_generation(depth, tokens, odd=()):
    """Return the file. The `odd` layers have one more operation."""

    def forward(self, x):
        cache = [torch.zeros(0, 8) for _ in self.layers]
        for _ in range(tokens):
            for at, layer in enumerate(self.layers):
                cache[at], x = layer(x, cache[at])
            x = x.tanh()
        return x

    def attend(self, x, past):
        keys = torch.cat([past, self.key(x)])
        return keys, x + keys.mean(0)

    layers = nn.ModuleList(Net(attend, key=nn.Linear(8, 8)) for _ in range(depth))
    for at in odd:
        layers[at].key.register_forward_hook(lambda module, args, key: key.sin())
    return exact(Net(forward, layers=layers), floats(1, 8))


def test_a_loop_over_steps_holds_the_loop_over_layers():
    small, large = toy_generation(4, 6), toy_generation(9, 12)
    assert "for step in range(" in large and len(large) <= 1.05 * len(small)


@pytest.mark.parametrize("odd", [[0], [3], [5], [1, 4]])
def test_odd_layers_split_the_loop_but_not_the_cache(odd):
    added, removed = changes(toy_generation(6, 5), toy_generation(6, 5, odd))
    assert set(removed) == {"for i in range(6):"} and not any("= {}" in line for line in added)


def test_a_cache_that_is_written_in_place_is_one_loop():
    def code(depth):
        def forward(self, x, cache):
            for at, layer in enumerate(self.layers):
                cache["keys"][at] = x = layer(x) + cache["keys"][at]
            return x

        model = Net(forward, layers=nn.ModuleList(block() for _ in range(depth)))
        graph = capture(model, (floats(8), {"keys": list(floats(depth, 8))}))
        assert parse(graph.code) == graph
        return graph.code

    assert 'keep(f"inputs_1[\\"keys\\"][{i}]"' in code(4) and len(code(20)) <= 1.05 * len(code(4))


def llama(kind, depth=2):
    config = zoo.small_config("llama")
    config.num_hidden_layers, config.eos_token_id = depth, None
    return kind(config).eval()


@pytest.mark.parametrize("kind", ["LlamaModel", "LlamaForCausalLM"])
def test_a_decoding_step_does_not_grow_with_depth(kind):
    def code(depth):
        model, ids = llama(getattr(transformers, kind), depth), torch.ones(1, 5, dtype=torch.long)
        with torch.no_grad():
            cache = model(ids).past_key_values
        graph = capture(model, {"input_ids": ids[:, :1], "past_key_values": cache})
        assert parse(graph.code) == graph
        return graph.code

    deep = code(12)
    assert len(deep) <= 1.02 * len(code(4))
    assert "layers_block(self, x, rotary_emb_sin, rotary_emb_cos, keys, values):" in deep


@pytest.mark.slow
def test_generation_does_not_grow_with_its_length():
    model, ids = llama(transformers.LlamaForCausalLM), torch.arange(3, 8)[None]

    def generation(tokens):
        return lambda ids: model.generate(ids, max_new_tokens=tokens, do_sample=False)

    short, long = capture(generation(6), ids), capture(generation(12), ids)
    assert len(long.code) <= 1.02 * len(short.code) and parse(long.code) == long
    assert torch.equal(replay(long)(model, ids), generation(12)(ids))


def test_another_activation_in_one_layer_of_a_generation_only_adds_that_layer():
    model = llama(transformers.LlamaForCausalLM, 4)

    def record():
        return capture(lambda ids: model.generate(ids, max_new_tokens=5), torch.arange(3, 8)[None])

    old = record()
    model.model.layers[2].mlp.act_fn = nn.ReLU()
    new = record()
    added, removed = changes(old.code, new.code)
    assert removed == ["for i in range(4):"] * 2 and len(added) <= 50
    assert "_later_block" not in new.code and parse(new.code) == new


def test_the_backward_pass_of_an_irregular_stack_reads_back():
    exact(stack(lambda i: block(9 + i // 3, i / 20)), floats(2, 8), backward=True)
    exact(Net(refine, cell=block()), floats(2, 8), backward=True)


def test_a_loops_formulas_hold_for_other_sizes():
    def forward(self, x):
        for _ in range(6):
            x = torch.cat([x, self.cell(x[:, -1:]), x[:, :1]], 1)
        return x

    model, only = Net(forward, cell=block(rate=0)), {"float16": False, "autocast": False}
    graph = capture(model, floats(2, 5, 8), vary=only)
    assert "f32[batch, 2 * i + (length + 2), 8]" in graph.code
    assert not diff(parse(graph.code), graph, strict=True).changes
    assert capture(model, floats(3, 2, 8), vary=only).code == graph.code
    torch.testing.assert_close(replay(graph)(model, floats(4, 9, 8)), model(floats(4, 9, 8)))


def test_sizes_that_happen_to_be_equal_leave_no_trace():
    def layer(times):
        def forward(self, x):
            return self.up(x).mean(-1, True) * x.repeat(1, times, 1).sum() + x

        return Net(forward, up=nn.Linear(8, 8 * times))

    model, only = nn.Sequential(*map(layer, (2, 3, 5))), {"float16": False, "autocast": False}
    codes = {capture(model, floats(2, length, 8), vary=only).code for length in (8, 9)}
    assert len(codes) == 1


def convolution(channels_in, channels, kernel=3, stride=1):
    conv = nn.Conv2d(channels_in, channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU())


def test_a_convolutional_network_has_one_row_for_a_norm_and_plain_names_for_its_sizes():
    stages = (convolution(3, 4, 1), convolution(4, 6, 3, 2), convolution(6, 9, 3, 2))
    code = exact(nn.Sequential(*stages, convolution(9, 5, 5, 2)).eval(), floats(2, 3, 16, 16))
    assert '"1.1": "batch-norm f32[6]"' in code and "num_batches_tracked" not in code
    assert "_channels" in code and "_dim" not in code


def test_a_norm_that_is_not_like_the_others_keeps_its_rows():
    model = convolution(3, 4).eval()
    model[1].bias.requires_grad_(False)
    assert '"1.bias": "param f32[4] frozen"' in exact(model, floats(2, 3, 4, 4))


def test_a_setting_of_two_layers_is_no_formula_of_their_index():
    model = nn.Sequential(convolution(4, 4, 1), convolution(4, 4, 3), convolution(4, 4, 5))
    assert "padding=i" not in exact(model.eval(), floats(2, 4, 8, 8))
