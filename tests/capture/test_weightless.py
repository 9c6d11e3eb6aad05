import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_graphsnap import CaptureError, capture, diff, weightless
from pytest_graphsnap.report.wording.uncovered import blind_spots
from tests.corpus import models, zoo
from tests.support import Net, floats

CASES = {case.name: case for case in models.CASES}


def llama(**changes):
    config = zoo.small_config("llama")
    config.update(changes)
    return transformers.LlamaForCausalLM(config).eval()


TOKENS = torch.zeros(1, 8, dtype=torch.long)


@pytest.mark.slow
def test_llama_405b_is_a_short_file():
    with weightless():
        model = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    graph = capture(model, torch.zeros(1, 128, dtype=torch.long))
    assert graph._snapshot.graph.parameter_count() == 405_853_388_800
    assert len(graph.code.splitlines()) <= 200


def test_buffers_stay_real_and_tying_survives():
    with weightless():
        before = llama(tie_word_embeddings=True)
        after = llama(
            tie_word_embeddings=True, rope_parameters={"rope_type": "default", "rope_theta": 5e5}
        )
        shared, a, b = nn.Parameter(torch.ones(2)), nn.Module(), nn.Module()
        a.weight = b.weight = shared
    assert (
        before.lm_head.weight.is_meta and before.lm_head.weight is before.model.embed_tokens.weight
    )
    assert a.weight.is_meta and a.weight is b.weight
    assert "inv_freq: values changed" in str(diff(capture(before, TOKENS), capture(after, TOKENS)))
    assert not nn.Linear(2, 2).weight.is_meta


def test_a_model_built_on_meta_passes_and_says_what_is_unknown():
    with torch.device("meta"):
        graph = capture(model := llama(), TOKENS)
    assert capture(model, TOKENS).code == graph.code
    assert "no longer compared" in str(lost := diff(capture(llama(), TOKENS), graph)) and lost
    assert not diff(graph, capture(llama(), TOKENS))
    assert "not compared: model.rotary_emb.inv_freq" in blind_spots(graph._snapshot)[0]


@pytest.mark.parametrize(
    "name",
    "shared_modules tied_weights custom_cache_object batchnorm_training einsum_forms checkpointing "
    "vmap_inside_forward transformer_encoder_eval".split(),
)
def test_awkward_models_are_the_same_without_weights(name):
    real, args, kwargs = CASES[name].build()
    with weightless():
        light, _, _ = CASES[name].build()
    assert capture(light, args, kwargs=kwargs).code == capture(real, args, kwargs=kwargs).code


def test_a_model_that_differentiates_itself_runs_on_meta_inputs():
    model, (x,), _ = CASES["grad_inside_forward"].build()
    assert capture(model, x).code == capture(model.to("meta"), x.to("meta")).code


def writes(self, x):
    for _ in range(2):  # The second time, the shapes are remembered ones.
        y = self.proj(x)
        y.unsqueeze_(0).transpose_(1, 2)
        y[0, 0] += 1
        total = torch.zeros(1, 6, 3)
        total += y
        with torch.autocast("cpu", torch.bfloat16):
            low = self.proj(x).relu_()
    return total.mT.contiguous().view(-1), low


def test_views_writes_and_autocast_are_inferred_as_they_run():
    with weightless():
        light = Net(writes, proj=nn.Linear(4, 6))
    assert (
        capture(light, floats(3, 4)).code
        == capture(Net(writes, proj=nn.Linear(4, 6)), floats(3, 4)).code
    )


@pytest.mark.parametrize(
    "need",
    [
        lambda y: y if y.sum() > 0 else -y,
        lambda y: y * y.max().item(),
        lambda y: y[y > 0],
        lambda y: y.nonzero(),
        lambda y: torch.zeros(4).add_(y).tolist(),
    ],
)
def test_needing_a_value_names_the_line_and_the_ways_out(need):
    with weightless():
        model = Net(lambda self, x: need(self.proj(x)), proj=nn.Linear(4, 4))
    line = need.__code__.co_firstlineno
    with pytest.raises(CaptureError, match=rf"test_weightless.py:{line} needs .* real weights"):
        capture(model, floats(4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_backward_pass_that_mixes_real_and_meta_tensors(reentrant):
    def forward(self, x):
        def part(h):
            return self.a(h).tanh() * torch.arange(4.0, device=h.device)

        return checkpoint(part, x, use_reentrant=reentrant)

    with weightless():
        model = Net(forward, a=nn.Linear(4, 4))
    graph = capture(model, floats(2, 4).requires_grad_(), backward=True)
    assert 'region("recompute")' in graph.code and "no-gradient" not in graph.code


def test_real_lengths_decide_a_shape_each_time():
    with weightless():
        weight = nn.Linear(1, 2).bias
    seen = []
    model = Net(
        lambda m, *counts: seen.extend(len(m.w.repeat_interleave(n)) for n in counts), w=weight
    )
    capture(model, (torch.tensor([1, 2]), torch.tensor([3, 4])))
    assert seen == [3, 7]


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_packed_sequence_gives_the_same_snapshot(kind):
    def run(model, x):
        packed = nn.utils.rnn.pack_padded_sequence(model.embed(x), torch.tensor([3, 2]))
        return model.cell(packed)[0].data

    def build():
        return Net(run, embed=nn.Linear(4, 4), cell=kind(4, 4))

    with weightless():
        model = build()
    assert capture(model, floats(3, 2, 4)).code == capture(build(), floats(3, 2, 4)).code


def test_a_subclass_of_parameter_keeps_its_class():
    class Scaled(nn.Parameter):
        pass

    def build():
        return Net(lambda m, x: x * m.w * (1 + isinstance(m.w, Scaled)), w=Scaled(torch.ones(2)))

    with weightless():
        model = build()
    assert model.w.is_meta
    codes = [capture(each, torch.ones(2), init=True).code for each in (model, build())]
    assert codes[0] == codes[1]
