import pytest
import torch
from torch import nn

from pytest_graphsnap import SettingsError, capture, diff

X = torch.ones(2, 4)


def crossing(graph, common=None):
    return [region.output for region in graph.regions(common)[:-1]]


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, mask):
        return x + super().forward(x) * mask


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Masked() for _ in range(3))

    def forward(self, mask, x):
        mask = mask * 2
        for layer in self.layers:
            x = layer(x, mask)
        return x


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Masked(), Masked()

    def forward(self, x, mask):
        return self.second(self.first(x, mask), mask)


class UNet(nn.Module):
    def __init__(self, skips=True):
        super().__init__()
        self.skips = skips
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.down = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.up = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        x, kept = self.stem(x), []
        for layer in self.down:
            kept.append(x)
            x = layer(x)
        for layer in self.up:
            x = layer(x) + kept.pop() if self.skips else layer(x)
        return self.head(x)


def test_regions_are_a_chain_that_holds_each_operation_once():
    graph = capture(UNet(skips=False), X)
    regions = graph.regions()
    assert [name for r in regions for name in r.nodes] == [n.name for n in graph.nodes[1:-1]]
    assert [r.input for r in regions] == [None, *crossing(graph)]
    assert [r.modules for r in regions[:2]] == [("stem",), ("down.0",)]
    assert regions[-1].output is None


def test_a_skip_connection_blocks_cuts():
    assert crossing(capture(UNet(), X)) == ["stem.linear", "add_1"]


def test_the_diff_says_when_a_cut_goes():
    found = diff(capture(UNet(skips=False), X), capture(UNet(), X))
    assert any("cut into stages after down.0.linear" in text for text in found._report.remarks)


def test_a_float_mask_that_every_block_reads_is_common():
    graph = capture(Stack(), (torch.ones(2, 1), X))
    assert crossing(graph) == ["layers.0.add", "layers.1.add"]
    assert {region.common for region in graph.regions()} == {("mul",)}
    assert crossing(capture(Named(), (X, torch.ones(2, 1)))) == ["first.add"]


def test_names_take_the_place_of_the_search():
    graph = capture(Stack(), (torch.ones(2, 1), X))
    assert crossing(graph, []) == []
    assert crossing(graph, ["mask"]) == crossing(graph, "mul") == crossing(graph)
    assert crossing(capture(UNet(), X), ["stem"])[0] == "down.0.linear"


def test_an_unknown_common_name_is_an_error():
    with pytest.raises(SettingsError, match=r"'msak' is no input.*Did you mean 'mask'"):
        capture(Stack(), (torch.ones(2, 1), X)).regions(["msak"])


def test_an_in_place_operation_stays_with_its_producer():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
    assert [r.modules for r in capture(model, X).regions()] == [("0", "1"), ("2",)]


def test_a_write_through_a_view_stays_too():
    def model(x):
        y = x.sin()
        y[0].zero_()
        return y.cos()

    assert "sin" not in [region.nodes[-1] for region in capture(model, X).regions()]


def test_parallel_branches_are_one_region():
    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    class Mixture(nn.Module):
        def forward(self, x):
            x = x.sin()
            return torch.stack([expert(x) for expert in self.experts]).cos()

    model = Mixture()
    model.experts = experts
    assert crossing(capture(model, X)) == ["sin", "stack"]


def test_a_cache_of_tuples_stays_with_its_layers():
    class Cached(nn.ModuleList):
        def forward(self, x):
            cache = []
            for layer in self:
                key = layer(x)
                cache.append((key, key))
                x = x + key
            return x, cache

    assert crossing(capture(Cached(nn.Linear(4, 4) for _ in range(3)), X)) == ["add", "add_1"]


def test_a_tensor_left_on_the_model_makes_no_region():
    class Keeper(nn.Module):
        def forward(self, x):
            self.last = x.sin()
            return self.last.cos()

    assert [region.nodes for region in capture(Keeper(), X).regions()] == [("sin",), ("cos",)]


@pytest.mark.parametrize("call", ["no cache", "prefill", "decode", "float mask"])
def test_llama_is_cut_between_layers_and_sublayers(call):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=2,
        vocab_size=32,
    )  # fmt: skip
    model, tokens = transformers.LlamaModel(config).eval(), torch.ones(2, 4, dtype=torch.long)
    inputs = {"input_ids": tokens, "use_cache": call != "no cache"}
    if call == "decode":
        with torch.no_grad():
            _, (key, cache) = model(**inputs).items()
        inputs |= {"input_ids": tokens[:, :1], key: cache}
    if call == "float mask":
        inputs = {"attention_mask": torch.zeros(2, 1, 4, 4), "inputs_embeds": torch.ones(2, 4, 16)}
    cuts = [name for name in crossing(capture(model, inputs)) if name.startswith("layers")]
    assert cuts == [f"layers.{i}.{add}" for i in range(3) for add in ("add", "add_1")]
