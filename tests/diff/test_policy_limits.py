"""`ignore=` and `allow=` pass what they name, and no more."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import assert_same_graph, capture, diff
from tests.support import Net, chain, compared, floats

X, MASK = floats(2, 6, 8), torch.ones(6, 6, dtype=torch.bool).tril()


def attend(self, x, mask=None, causal=False, scale=1.0):
    h = self.proj(x) * scale
    return F.scaled_dot_product_attention(h, h, h, mask, is_causal=causal), h.tanh()


def model(call, inner=attend):
    attn = Net(inner, proj=nn.Linear(8, 8))
    return Net(lambda self, x, mask: call(self.attn, x, mask).sin(), attn=attn)


def plain(attn, x, mask):
    return attn(x, mask, scale=8**-0.5)[0]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda attn, x, mask: attn(x, scale=8**-0.5)[0], "is given other arguments"),
        (lambda attn, x, mask: attn(x, mask, scale=7**-0.5)[0], "is given other arguments"),
        (lambda attn, x, mask: attn(x, mask, scale=8**-0.5)[1], "has another of its results read"),
        (lambda attn, x, mask: plain(attn, plain(attn, x, mask), mask), "is no longer called as"),
        (torch.no_grad()(plain), "has moved into or out of `no_grad`"),
    ],
)
def test_what_the_caller_of_an_ignored_module_does(call, words):
    with pytest.raises(AssertionError, match=f"attn, which is ignored, {words}"):
        assert_same_graph(model(plain), model(call), (X, MASK), ignore="attn")


@pytest.mark.parametrize(
    "inner",
    [
        lambda self, x, mask, scale: attend(self, x, None, True, scale),
        lambda self, h, other_name, scale: attend(self, h, other_name, scale=2 * scale),
        lambda self, x, mask, scale: (*attend(self, x, mask, scale=scale)[::-1], x.cos()),
        torch.no_grad()(attend),
    ],
)
def test_the_same_done_inside_it_passes(inner):
    assert_same_graph(model(plain), model(plain, inner), (X, MASK), ignore="attn")


def test_a_call_that_is_only_spelt_otherwise_passes():
    def respelt(attn, x, mask):
        return attn(x, mask=mask, causal=False, scale=8**-0.5)[0]

    assert_same_graph(model(plain), model(respelt), (X, MASK), ignore="attn")


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda attn, x, mask: plain(attn, plain(attn, x, mask), mask), "compute"),
        (torch.no_grad()(plain), "gradient"),
    ],
)
def test_what_graphs_alone_show_of_a_call(call, kind):
    found = compared(model(plain), model(call), (X, MASK), policy={"ignore": "attn"})
    assert found and found.kinds == (kind,)


def test_the_fixture_stores_the_calls_of_what_it_ignores(pytester):
    def run(causal, options, *flags):
        pytester.makepyfile(
            test_it=f"""
            import torch
            from tests.diff.test_policy_limits import X, MASK, model

            def test(graph_snapshot):
                net = model(lambda attn, x, mask: attn(x, causal={causal})[0])
                graph_snapshot(net, (X, MASK), {options})
            """
        )
        result = pytester.runpytest(*flags)
        return result, next(pytester.path.rglob("*.gsnap")).read_text()

    assert "CALLS" not in run(True, "", "--snapshot-update")[1]
    run(True, "ignore='attn'")[0].assert_outcomes(passed=1)
    text = run(True, "ignore='attn'", "--snapshot-update")[1]
    assert '"attn": "1x (tensor, causal=True) -> out[0]"' in text
    run(False, "ignore='attn'")[0].stdout.fnmatch_lines(["*attn, *is given other arguments*"])


def test_an_ignored_module_may_not_give_another_type():
    def build(axis):
        pool, total = Net(lambda _, x: x.sum(axis)), Net(lambda _, x: x.amax())
        return capture(chain(pool=pool, total=total), X)

    found = diff(build(1), build(2), ignore="pool")
    assert found and found.kinds == ("shape",)
    assert not diff(build(1), build(2), ignore="pool", allow="shape")


@pytest.mark.parametrize(
    ("after", "kind", "words"),
    [
        (lambda x: x.sum(2), "shape", "output has another type: float32[2, 8] -> float32[2, 6]"),
        (lambda x: x.argmax(1), "dtype", "output has another type: float32[2, 8] -> int64[2, 8]"),
        (lambda x: x.tanh_().sum(1), "interface", "x is now written to"),
    ],
)
def test_an_allowed_operation_may_not_change_the_interface(after, kind, words):
    old, new = capture(lambda x: x.sum(1), X), capture(after, X)
    assert diff(old, new).kinds == ("compute",)
    found = diff(old, new, allow="compute")
    assert found and words in str(found)
    assert not diff(old, new, allow=["compute", kind])


@pytest.mark.parametrize(
    ("before", "after", "fails"),
    [
        (lambda h: h * h, lambda h: (h.half() * h.detach().half()).float(), True),
        (lambda h: (h - 1).square(), lambda h: (g := h.detach()) * g - 2 * g + 1, True),
        (lambda h: h * h, lambda h: h.detach().square(), False),
    ],
)
def test_an_allowed_detach_hides_no_loss_of_accuracy(before, after, fails):
    old, new = (Net(lambda m, x, f=f: f(m.up(x)), up=nn.Linear(8, 8)) for f in (before, after))
    assert bool(compared(old, new, X, policy={"allow": "gradient"})) == fails


def test_a_write_to_one_input_hides_none_to_another():
    forms = (
        lambda x, y: x.relu() + y.relu(),
        lambda x, y: x.relu_() + y.relu(),
        lambda x, y: x.relu_() + y[:].t().relu_().t(),
    )
    none, one, two = (capture(form, (floats(2, 3), floats(2, 3))) for form in forms)
    for old, new, written, other in ((none, one, "x", "y"), (one, two, "y", "x")):
        report = str(diff(old, new, allow="compute"))
        assert f"{written} is now written to" in report and f"{other} is now" not in report


def test_an_allowed_cast_hides_no_other_number_of_heads():
    def heads(count, dtype):
        return lambda x: x.to(dtype).reshape(2, 6, count, -1).softmax(-1).flatten(2).float()

    old, policy = heads(2, torch.float32), {"allow": "dtype"}
    assert not compared(old, heads(2, torch.bfloat16), X, policy=policy)
    assert "shape" in compared(old, heads(4, torch.bfloat16), X, policy=policy).kinds


def test_an_ignored_module_may_not_change_the_keys_of_others():
    first, norm, last = nn.Linear(8, 4), nn.LayerNorm(4), nn.Linear(4, 2)
    old, new = nn.Sequential(first, nn.ReLU(), last), nn.Sequential(first, norm, nn.ReLU(), last)
    found = compared(old, new, X, policy={"ignore": "1"})
    assert found and "renumbered" in str(found)
    assert not compared(old, new, X, policy={"ignore": "[123]"})

    old = chain(first=first, norm=norm, head=chain(last=last))
    new = chain(first=first, head=chain(norm=norm, last=last))
    found = compared(old, new, X, policy={"ignore": "head"})
    assert found and "renamed" in str(found)

    old = Net(
        lambda m, x: m.head(x, m.gain), gain=norm.bias, head=Net(lambda m, x, g: x[0, 0, 0] * g)
    )
    new = Net(lambda m, x: m.head(x), head=Net(lambda m, x: x[0, 0, 0] * m.gain, gain=norm.bias))
    assert compared(old, new, X, policy={"ignore": "head"}).kinds == ("state",)
