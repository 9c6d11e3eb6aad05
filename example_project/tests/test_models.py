import pytest
import torch
from models import Cache, Config, ConvNet, LanguageModel


@pytest.fixture
def lm():
    return LanguageModel(Config()).eval()


@pytest.fixture
def tokens():
    return torch.randint(256, (2, 12))


def test_decoding_agrees_with_one_pass(lm, tokens):
    """An ordinary test. It stays green whatever the attention scale is."""
    cache = Cache()
    lm(tokens[:, :-1], cache)
    last = lm(tokens[:, -1:], cache)
    torch.testing.assert_close(last, lm(tokens)[:, -1:], rtol=1e-3, atol=1e-3)


def test_language_model(graph_snapshot, lm, tokens):
    graph_snapshot(lm, tokens, laws={"causal": True})


def test_decoding_step(graph_snapshot, lm, tokens):
    cache = Cache()
    lm(tokens[:, :-1], cache)
    graph_snapshot(lm, tokens[:, -1:], kwargs={"cache": cache})


def test_conv_net(graph_snapshot):
    graph_snapshot(ConvNet().eval(), torch.randn(2, 3, 16, 16))
