"""`assert_laws` on models that keep a law, and on the same models with one fault."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import CaptureError, SettingsError, assert_laws
from tests.support import Net, chain, floats

X, TIME_FIRST = floats(2, 5, 8), floats(6, 2, 8)
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
CASES = {}


def case(law, *mentions):
    return lambda make: CASES.setdefault(make.__name__, (make, law, mentions))


def net(function, **members):
    return Net(function, proj=nn.Linear(8, 8), **members)


def attend(x, memory, keeps):
    return (x @ memory.mT).masked_fill(~keeps, -1e9).softmax(-1) @ memory


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        assert_laws(*arguments, **options)
    assert len(str(caught.value).splitlines()) <= 30
    return str(caught.value)


@case("batch", "changes the result of row", "native_batch_norm in norm")
def images_are_normalised_by_their_batch(wrong):
    norm = nn.BatchNorm2d(4, track_running_stats=not wrong)
    return chain(conv=nn.Conv2d(3, 4, 3), norm=norm).train(), floats(1, 3, 8, 8)


@case("batch", "mask[-1:]")
def first_rows_mask_serves_all(wrong):
    def body(m, x, mask):
        return m.proj(x).mul((mask[-1:] if wrong else mask)[..., None]).sum(1)

    return net(body), {"x": X, "mask": MASK}


@case("batch", "look at the indexing")
def rows_trade_places(wrong):
    return net(lambda m, x: m.proj(x).flip(0 if wrong else 2)), X


@case("batch", "mean")
def loss_and_cache_stand_beside_the_rows(wrong):
    def body(m, x):
        y = m.proj(x)
        return {
            "loss": y.sum(),
            "flat": y.flatten(0, 1),
            "logits": y - y.mean(0 if wrong else 1, True),
        }

    return net(body), X


@case("batch", "row 0 changes the result of row 1")
def batch_size_is_fixed_and_the_mask_idle(wrong):
    def body(m, x, mask):
        first, second = m.proj(x)
        return torch.stack([first, second + first * wrong])

    return net(body), (X, MASK)


@case("batch", "cumsum")
def time_comes_first_beside_a_mask(wrong):
    def body(m, x, padding_mask):
        return m.proj(x).masked_fill(padding_mask.T[..., None], 0).cumsum(1 if wrong else 0)

    return net(body), {"x": TIME_FIRST, "padding_mask": torch.arange(6) > torch.tensor([[9], [1]])}


@case("padding", "memory -> output")
def encoders_mask_is_ignored(wrong):
    def body(m, memory, memory_mask, x, mask):
        x = attend(x, m.proj(x), mask.bool()[:, None])
        return attend(x, memory, memory_mask.bool()[:, None] | wrong)

    return net(body), {
        "memory": floats(2, 7, 8),
        "memory_mask": torch.ones(2, 7),
        "x": X,
        "mask": MASK,
    }


@case("padding", "NaN", "left")
def row_that_sees_nothing_gives_nan(wrong):
    def body(m, x, mask):
        keeps = mask.bool()[:, None] & torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()
        for _ in range(2):
            x = (x @ x.mT).masked_fill(~keeps, -torch.inf if wrong else -1e9).softmax(-1) @ m.proj(
                x
            )
        return x

    return net(body), (X, MASK)


@case("padding", "changes the result at position")
def additive_mask_has_no_padding(wrong):
    def body(m, x, mask):
        return (x @ m.proj(x).mT + mask[:, 0].clamp(min=-1 if wrong else -1e30)).softmax(-1) @ x

    return net(body), {"x": X, "mask": torch.zeros(2, 1, 1, 5)}


@case("padding", "cutting off padding")
def padding_is_zeroed_and_then_read(wrong):
    def body(m, x, mask):
        return m.proj(x).masked_fill(mask[..., None] == 0, 0 if wrong else -torch.inf).amax(1)

    return net(body), (X, MASK)


@case("padding", "changes the result")
def two_masks_of_one_axis(wrong):
    def body(m, x, mask, same_mask):
        x = attend(x, m.proj(x), mask.bool()[:, None] | wrong)
        return (x * same_mask[..., None]).sum(1)

    return net(body), (X, MASK, MASK.clone())


@case("padding", "mean")
def unnamed_mask_has_no_padding(wrong):
    def body(m, x, mask):
        return m.proj(x).mean(1) if wrong else (m.proj(x) * mask[..., None]).sum(1)

    return net(body), (X, torch.ones_like(MASK))


@case("causal", "token ", "changes the result at position")
def decoder_sees_one_token_ahead(wrong):
    def body(m, source, ids):
        x, length = m.embed(ids), ids.size(1)
        x = attend(x, x, torch.ones(length, length, dtype=torch.bool).tril(int(wrong)))
        memory = attend(source, m.proj(source), torch.tensor(True))
        return attend(x, memory, torch.tensor(True)), memory

    return net(body, embed=nn.Embedding(20, 8)), (
        floats(2, 7, 8),
        torch.ones(2, 6, dtype=torch.long),
    )


@case("causal", "token")
def chunks_are_mixed_within(wrong):
    def body(m, x):
        chunks = m.proj(x).unflatten(1, (4, 4))
        return (chunks + chunks.mean(2, True) if wrong else chunks.cumsum(2)).flatten(1, 2)

    return net(body), floats(2, 16, 8)


@case("repeatable", "a second call changes output")
def state_is_carried_over(wrong):
    def body(m, x):
        m.last = m.proj(x) + (m.last if wrong and m.last is not None else 0)
        return m.last

    return net(body, last=None), X


@case("repeatable", "the first call changes norm.running_mean")
def statistics_learn_in_eval_mode(wrong):
    def body(m, x):
        return F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=wrong)

    return Net(body, norm=nn.BatchNorm1d(5)), X


@case("used", "experts.3.weight")
def expert_is_out_of_reach(wrong):
    count = 4 if wrong else 64

    def body(m, x):
        tokens = x.flatten(0, 1)
        share, chosen = m.router(tokens).softmax(-1).max(-1)
        chosen = torch.arange(len(tokens)) % 3 if wrong else chosen
        return torch.stack([s * m.experts[e](t) for s, e, t in zip(share, chosen, tokens)])

    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(count))
    return Net(body, router=nn.Linear(8, count), experts=experts), X


@case("used", "gradient is zero", "router.weight")
def one_share_is_normalised(wrong):
    def body(m, x):
        share = m.router(x).softmax(-1).topk(1 if wrong else 2).values
        return (share / share.sum(-1, keepdim=True))[..., :1] * m.proj(x)

    return net(body, router=nn.Linear(8, 4)), X


@case("used", "the input mask")
def mask_is_dropped_beside_a_bias_that_cancels(wrong):
    def body(m, x, mask):
        scores = x @ m.proj(x).mT
        return (scores if wrong else scores - 1e9 * (1 - mask[:, None])).softmax(-1)

    return net(body), {"x": X, "mask": MASK}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CASES)
def test_the_right_one_passes(name):
    make, law, _ = CASES[name]
    assert_laws(*make(False), laws=law)


@pytest.mark.parametrize("name", CASES)
def test_the_wrong_one_fails_and_says_why(name):
    make, law, mentions = CASES[name]
    report = failure(*make(True), laws=law)
    assert [word for word in (f"broken law: {law}", *mentions) if word not in report] == [], report


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_torchs_own_time_first_layers_keep_the_laws():
    assert_laws(nn.LSTM(8, 8), TIME_FIRST, laws=["batch", "causal", "repeatable", "used"])
    both, later = nn.Transformer(8, 2, 1, 1, 8), torch.ones(6, 6, dtype=torch.bool).triu(1)
    assert_laws(both, (floats(7, 2, 8), TIME_FIRST), kwargs={"tgt_mask": later}, laws="causal")
    assert "causal" in failure(nn.GRU(8, 8, bidirectional=True), TIME_FIRST, laws="causal")


@pytest.mark.parametrize(
    ("model", "inputs", "laws", "said"),
    [
        (nn.Linear(8, 8), X, "padding", "no input is a padding mask"),
        (lambda x, lengths: x, (X, torch.tensor([5, 3])), "padding", "computes the lengths"),
        (nn.Linear(8, 8), X[0, 0], "batch", "no batch axis"),
        (nn.Conv2d(3, 3, 1), floats(2, 3, 8, 8), "causal", "no axis of positions"),
        (lambda x: x.sum(), X, "batch", "no result has"),
        (lambda x: x.cumsum(0), TIME_FIRST, "batch", "time-first"),
        (lambda x: x.flip(0), TIME_FIRST, "causal", "time-first"),
        (lambda x: x * torch.nan, X, "batch", "NaN"),
        (nn.Linear(7, 8), X, True, "the model raised RuntimeError"),
    ],
)
def test_a_law_that_cannot_be_tried_is_an_error(model, inputs, laws, said):
    with pytest.raises(CaptureError, match=said):
        assert_laws(model, inputs, laws=laws)


@pytest.mark.parametrize(
    ("laws", "said"),
    [
        ("casual", "Did you mean 'causal'"),
        (3, "takes"),
        ({"used": 1}, "globs"),
        (False, "every law"),
    ],
)
def test_a_bad_choice_is_an_error(laws, said):
    with pytest.raises(SettingsError, match=said):
        assert_laws(nn.ReLU(), X, laws=laws)


def test_a_mapping_turns_laws_on_and_off_and_excuses_modules():
    def model(after):
        mix = Net(lambda m, x: x - x.mean(0))
        return net(lambda m, x: after(x + m.mix(m.proj(x))), mix=mix, idle=nn.Linear(1, 1))

    assert "broken laws: batch, used" in failure(model(torch.tanh), X)
    assert_laws(model(torch.tanh), X, laws={"batch": False, "used": ["id*"]})
    assert_laws(model(torch.tanh), X, laws={"batch": "mix", "used": False})
    assert "amax" in failure(model(lambda x: x - x.amax(0)), X, laws={"batch": "mix"})
    later = model(lambda x: x.flip(1))
    assert "broken law: causal" in failure(
        later, X, laws={"causal": True, "batch": False, "used": False}
    )


def test_the_model_is_left_as_it_was():
    model = chain(proj=nn.Linear(8, 8), norm=nn.BatchNorm1d(5), drop=nn.Dropout())
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert_laws(model, X, laws={"causal": True})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and model.proj.weight.grad is None
    assert torch.equal(torch.get_rng_state(), random)


TESTS = """
import torch
from torch import nn
from pytest_graphsnap import weightless

class Model(nn.Linear):
    def forward(self, x, idle=None):
        return nn.functional.dropout(x @ self.weight)

def test_broken(graph_snapshot):
    graph_snapshot(Model(4, 4).eval(), (torch.randn(9, 4), torch.randn(9)))

def test_weightless(graph_snapshot):
    with weightless():
        model = nn.Linear(4, 4)
    graph_snapshot(model, torch.randn(3, 4))
"""


def test_a_project_turns_them_on_and_no_update_accepts_a_broken_one(project):
    project.write("pyproject.toml", "[tool.graphsnap]\nlaws = true\n")
    project.write("test_m.py", TESTS)
    result = project.run("--snapshot-update", "--graphsnap-report=r.html")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["broken laws: repeatable, used", "*test_m.py:8*", "*laws: *meta*"])
    assert list(project.snapshots()) == ["__graphs__/test_m/test_weightless.gsnap"]
    assert "broken laws" in (project.path / "r.html").read_text()


def test_a_first_snapshot_says_what_its_graph_shows(project):
    project.write("test_m.py", TESTS)
    said = project.run("--snapshot-update").stdout.str()
    assert "nothing reads bias, idle; 1 random draw in eval mode" in said
    assert said.count("laws=True") == 1 and "laws=True" not in project.run().stdout.str()


def test_a_second_call_is_not_traced_back_to_memory_that_the_first_freed():
    make, law, _ = CASES["state_is_carried_over"]
    assert not any("reads" in failure(*make(True), laws=law) for _ in range(8))


def test_a_second_call_that_raises_is_an_error():
    def body(m, x):
        m.seen.append(m.proj(x))
        return torch.cat(m.seen) + x

    with pytest.raises(CaptureError, match=r"`repeatable`: a second call .* raised RuntimeError"):
        assert_laws(net(body, seen=[]), X)


def test_the_row_that_is_named_leaks_past_the_excused_module():
    norm = nn.BatchNorm1d(8, track_running_stats=False)
    model = net(lambda m, x: m.norm(m.proj(x)) + x.roll(2, 0), norm=norm)
    said = failure(model, floats(4, 8), laws={"batch": ["norm"], "used": False})
    assert "row 2 changes the result of row 0" in said


def test_an_input_that_changes_only_a_shape_is_used():
    model = net(lambda m, x, gate: m.proj(x) if gate == 1 else m.proj(x).flatten())
    assert_laws(model, (X, torch.tensor(1.0)), laws="used")


def test_tokens_may_be_uint16():
    model = Net(lambda m, ids: m.table(ids.long()).cumsum(0), table=nn.Embedding(10, 8))
    ids = torch.arange(10).to(torch.uint16)
    for given in (ids, ids.view(2, 5)):
        assert "changes the result of row" in failure(model, given)
