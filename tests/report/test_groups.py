"""One cause is told once for a whole run, and two causes are never told as one."""

import re
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.report import formats, run_text
from pytest_graphsnap.report.groups import by_cause, causes_in
from pytest_graphsnap.report.outcome import Outcome
from pytest_graphsnap.report.questions import Questions
from pytest_graphsnap.report.record import record_of
from tests.report.records import changed
from tests.support import Net


def record(before, after, width=4, name="net", **options):
    x = torch.ones(2, width)
    sides = (capture(model, x, **options) for model in (before, after))
    return changed(*sides, path=f"graphs/{name}.gsnap", evaluate=False)


def normed(width, name, eps, bias=True):
    layers = {f"first_{width}": nn.Linear(width, width, bias), name: nn.LayerNorm(width, eps)}
    return nn.Sequential(OrderedDict(layers))


@pytest.fixture(scope="module")
def run():
    """Three models have one edit, and the last has another too."""
    return [
        record(normed(n, name, 1e-5), normed(n, name, 1e-3, bias=n < 6), n, f"net{n}")
        for n, name in ((4, "norm"), (5, "ln"), (6, "final"))
    ]


def test_the_text_tells_a_shared_cause_once_and_the_rest_after_it(run):
    unknown = "whether outputs differ is unknown: evaluation is turned off"
    call = "norm = F.layer_norm(first_4, normalized_shape=(4,), weight=self.weight, bias=self.bias"
    assert re.sub(r", \S+py:\d+", "", run_text.render(run)).splitlines() == [
        f"=== cause 1, in 3 snapshots: {unknown}; existing checkpoints no longer load in 1",
        "in graphs/: net4, net5, net6",
        "",
        "norm, final, ln  LayerNorm  [compute]",
        f"  - {call})",
        f"  + {call}, eps=0.001)",
        "    eps: default -> 0.001",
        "",
        "=== graphs/net6.gsnap (changed)",
        run[2]["summary"],
        unknown,
        "",
        "first_6  Linear  [compute, state]",
        "  - bias: parameter float32[6]",
        "  - first_6 = F.linear(input, self.weight, bias=self.bias)",
        "  + first_6 = F.linear(input, self.weight)",
        "    bias: a tensor -> default",
        "",
        "and cause 1, above",
        "",
        "3 changed; the gate fails on 3 snapshots",
    ]


@pytest.mark.parametrize("kind", ["markdown", "html"])
def test_the_other_formats_tell_it_once_and_name_every_snapshot(run, kind):
    text = formats.render(run, kind).rpartition("</nav>")[2]
    assert text.count("eps=0.001") == text.count("bias: parameter") == 1
    assert "Cause 1, in 3 snapshots" in text and all(f"net{n}" in text for n in (4, 5, 6))


def test_a_further_cause_is_another_question_which_points_to_the_first(run):
    assert causes_in(run[0]) == causes_in(run[1]) != causes_in(run[2])
    questions = Questions(0, False)
    first, second = questions.text(1, run[:2]), questions.text(2, run[2:])
    assert first.startswith("graphs/net4.gsnap  norm\ngraphs/net5.gsnap  ln\n")
    assert "bias: parameter" in second and "as in question 1: + final = " in second
    assert "eps: default" in first and "eps: default" not in second


def attention(q=1, k=1, v=1, swap=lambda *operands: operands):
    def forward(self, x):
        parts = (self.q(x), self.k(x), self.v(x))
        scaled = (t if by == 1 else t * by for t, by in zip(parts, (q, k, v)))
        return F.scaled_dot_product_attention(*swap(*scaled))

    return Net(forward, **{name: nn.Linear(4, 4) for name in "qkv"})


def mlp(width, inner):
    return nn.Sequential(nn.Linear(width, inner), nn.Linear(inner, width))


def halves(width):
    return lambda x: x[:, : width // 2].reshape(width) + torch.arange(width)


HELPER = (lambda self, x: x.exp(), lambda self, x: x.sin().exp() * 3)
SAME = {
    "sizes in what was added": [(torch.exp, halves(n), n) for n in (4, 10)],
    "a size doubled": [(mlp(n, 2 * n), mlp(n, 4 * n), n) for n in (4, 6)],
    "other neighbours around the module": [
        tuple(nn.Sequential(first, Net(body), last) for body in HELPER)
        for first, last in ((nn.ReLU(), nn.Tanh()), (nn.GELU(), nn.Softmax(-1)))
    ],
    "a layer in a deeper stack": [
        tuple(nn.Sequential(*(mlp(4, 8) for _ in range(n + more))) for more in (0, 1))
        for n in (2, 5)
    ],
}
DIFFERENT = {
    "the new number": [(nn.LayerNorm(4), nn.LayerNorm(4, eps)) for eps in (1e-3, 1e-4)],
    "the old number": [(nn.LayerNorm(4, eps), nn.LayerNorm(4)) for eps in (1e-3, 1e-4)],
    "the operation": [(nn.ReLU(), act) for act in (nn.Tanh(), nn.GELU())],
    "the axis": [(torch.exp, lambda x, at=at: x.exp().cumsum(at)) for at in (0, 1)],
    "an index": [(torch.exp, lambda x, n=n: x.exp()[:, :n], 16) for n in (3, 5)],
    "the factor of a size": [(mlp(4, 8), mlp(4, inner)) for inner in (16, 12)],
    "the operand": [(attention(), attention(q=2)), (attention(), attention(v=2))],
    "one operand or two": [(attention(), attention(q=2)), (attention(), attention(q=2, k=2))],
    "the wiring": [
        (attention(), attention(swap=lambda q, k, v: (k, q, v))),
        (attention(), attention(swap=lambda q, k, v: (v, k, q))),
    ],
    "the order of what was added": [
        (torch.exp, lambda x: x.exp().sin().cos()),
        (torch.exp, lambda x: x.exp().cos().sin()),
    ],
}


@pytest.mark.parametrize("name", SAME)
def test_sizes_and_depth_make_no_other_cause(name):
    a, b = (record(*case) for case in SAME[name])
    assert a["failed"] and causes_in(a) == causes_in(b)


@pytest.mark.parametrize("name", DIFFERENT)
def test_what_makes_another_cause(name):
    a, b = (record(*case, name=str(at)) for at, case in enumerate(DIFFERENT[name]))
    assert a["failed"] and b["failed"] and causes_in(a) != causes_in(b)
    assert by_cause([a, b]).singles


def test_an_edit_in_train_mode_is_not_hidden_behind_one_in_the_same_module():
    def stored(scale, shift):
        model = Net(lambda self, x: x * scale + shift if self.training else x * scale)
        return capture(model.eval(), torch.ones(2, 4), vary={"train": True}).code

    a, b = (changed(stored(2, 1), stored(3, shift), evaluate=False) for shift in (1, 5))
    assert causes_in(a) != causes_in(b) and "only in train mode" in run_text.render([b])


def test_a_warning_that_all_have_is_told_with_their_cause(run):
    warned = [{**r, "warnings": ["look"], "remarks": [*r["remarks"], "look"]} for r in run[:2]]
    assert run_text.render(warned).count("look") == 1
    text = run_text.render([warned[0], run[1]])
    assert "=== graphs/net4.gsnap (changed)" in text and "\nlook\n" in text


def test_the_page_of_a_thousand_snapshots_stays_small():
    one = changed(*(capture(act, torch.ones(2)) for act in (nn.ReLU(), nn.Tanh())), pages=True)
    page = formats.render([{**one, "path": f"{n}.gsnap"} for n in range(1000)], "html")
    assert len(page) < 600_000 and page.count("<img") <= 1
    assert page.count('href="#c1"') == 1000


def test_many_removed_snapshots_are_one_list():
    gone = [record_of(Outcome(f"graphs/net{n}.gsnap", "removed", True)) for n in range(5)]
    head, names, *_ = run_text.render(gone).splitlines()
    assert head.startswith("=== 5 snapshots removed; a removal always fails")
    assert names == "in graphs/: net0, net1, net2, net3, net4"
