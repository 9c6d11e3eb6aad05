"""One cause is told once for a whole run, and two causes are never told as one."""

import re
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.report.across_snapshots import decision_on, sorted_by_cause
from pytest_graphsnap.report.formats import documents, run_text
from pytest_graphsnap.report.formats.questions import Questions
from pytest_graphsnap.report.schema import Change, Part, Report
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
        f"=== cause 1, in 3 snapshots: {unknown}; it breaks no checkpoint",
        "in graphs/: net4, net5, net6",
        "",
        "norm, final, ln  LayerNorm  [compute]",
        f"  - {call})",
        f"  + {call}, eps=0.001)",
        "    eps: default -> 0.001",
        "",
        "=== graphs/net6.gsnap (changed)",
        run[2].summary,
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
    text = documents.render(run, kind).rpartition("</nav>")[2]
    assert text.count("eps=0.001") == text.count("bias: parameter") == 1
    assert "Cause 1, in 3 snapshots" in text and all(f"net{n}" in text for n in (4, 5, 6))


def test_a_further_cause_is_another_question_which_points_to_the_first(run):
    assert decision_on(run[0]) == decision_on(run[1]) != decision_on(run[2])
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


def three(body):
    layers = {name: nn.Linear(4, 4) for name in "qkv"}
    return Net(lambda self, x: body(self.q(x), self.k(x), self.v(x)), **layers)


def gated(more):
    return three(lambda q, k, v: more(q.sin() * k.cos() * v, q, k, v))


def tied(name):
    model = attention()
    model.v.weight = getattr(model, name).weight
    return model


def scaled(*by):
    return Net(lambda self, x: (x * by[0]).sin() + (x.cos() * by[1]).tan())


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
    "the order of its operands": [
        (gated(lambda y, *_: y), gated(more))
        for more in (lambda y, q, k, v: y + (q - k), lambda y, q, k, v: y + (k - q))
    ],
    "the source of a new residual": [
        (gated(lambda y, *_: y), gated(lambda y, *read, at=at: y + read[at])) for at in (0, 2)
    ],
    "the new output": [
        (gated(lambda y, *_: (y,)), gated(lambda y, *read, at=at: (y, read[at]))) for at in (0, 2)
    ],
    "the new operand": [
        (gated(lambda y, q, *_: torch.cat([y, q])), gated(more))
        for more in (
            lambda y, q, k, v: torch.cat([y, q, k]),
            lambda y, q, k, v: torch.cat([y, q, v]),
        )
    ],
    "the tensor that is tied to": [(attention(), tied(name)) for name in "qk"],
    "which of two equal calls": [(scaled(2, 2), scaled(*by)) for by in ((3, 2), (2, 3))],
    "the values of a new constant": [
        (Net(lambda self, x: x), Net(lambda self, x: x * self.by, by=torch.arange(4.0) * by))
        for by in (1, 0)
    ],
    "the mode of what was added": [
        (gated(lambda y, *_: y), gated(lambda y, *_, f=f: y + f(y)))
        for f in (torch.exp, torch.no_grad()(torch.exp))
    ],
    "the order of what was added": [
        (torch.exp, lambda x: x.exp().sin().cos()),
        (torch.exp, lambda x: x.exp().cos().sin()),
    ],
}


@pytest.mark.parametrize("name", SAME)
def test_sizes_and_depth_make_no_other_cause(name):
    a, b = (record(*case) for case in SAME[name])
    assert a.failed and decision_on(a) == decision_on(b)


@pytest.mark.parametrize("name", DIFFERENT)
def test_what_makes_another_cause(name):
    a, b = (record(*case, name=str(at)) for at, case in enumerate(DIFFERENT[name]))
    assert a.failed and b.failed and decision_on(a) != decision_on(b)
    assert sorted_by_cause([a, b]).singles


def stepped(times, edit):
    def forward(self, x):
        for _ in range(times):
            x = self.cell(x)
        return x

    return Net(forward, cell=Net(lambda self, x: edit(x.exp()).sin()))


OTHERWISE = {
    "in b: torch.reshape(_, shape=(4, 3))": [
        (torch.exp, lambda x, n=n: x.exp().reshape(n, -1).softmax(1), 6) for n in (3, 4)
    ],
    "in b: torch.arange(5, 9)": [
        (torch.exp, lambda x, n=n: x.exp() + torch.arange(n, n + 4)) for n in (2, 5)
    ],
    "in b: 2 times": [(stepped(n, lambda x: x), stepped(n, lambda x: x * 2)) for n in (1, 2)],
}


@pytest.mark.parametrize("line", OTHERWISE)
def test_a_shared_cause_says_where_its_sizes_or_its_count_differ(line):
    a, b = (record(*case, name=name) for name, case in zip("ab", OTHERWISE[line]))
    assert line in run_text.render([a, b]) and line in Questions(0, False).text(1, [a, b])


def test_a_new_operation_is_told_with_a_mode_of_its_own():
    (change,) = record(*DIFFERENT["the mode of what was added"][1]).changes
    assert "under no_grad" in [text for _, text in change.lines]


def test_another_operand_in_one_layer_is_another_entry():
    def layers(*read):
        return nn.Sequential(*(gated(lambda y, *qkv, at=at: y + qkv[at]) for at in read))

    plain = nn.Sequential(*(gated(lambda y, *_: y) for _ in range(3)))
    changes = record(plain, layers(0, 2, 0)).changes
    assert [(list(c.modules), c.lines[0][1][-2]) for c in changes] == [
        (["0", "2"], "q"),
        (["1"], "v"),
    ]


def test_an_edit_in_train_mode_is_not_hidden_behind_one_in_the_same_module():
    def stored(scale, shift):
        model = Net(lambda self, x: x * scale + shift if self.training else x * scale)
        return capture(model.eval(), torch.ones(2, 4), vary={"train": True}).code

    a, b = (changed(stored(2, 1), stored(3, shift), evaluate=False) for shift in (1, 5))
    assert decision_on(a) != decision_on(b) and "only in train mode" in run_text.render([b])


def test_a_warning_that_all_have_is_told_with_their_cause(run):
    warned = [replace(r, warnings=("look",)) for r in run[:2]]
    assert run_text.render(warned).count("look") == 1
    text = run_text.render([warned[0], run[1]])
    assert "=== graphs/net4.gsnap (changed)" in text and "\nlook\n" in text


def test_the_page_of_a_thousand_snapshots_stays_small():
    one = changed(*(capture(act, torch.ones(2)) for act in (nn.ReLU(), nn.Tanh())), pages=True)
    page = documents.render([replace(one, path=f"{n}.gsnap") for n in range(1000)], "html")
    assert len(page) < 600_000 and page.count("<img") <= 1
    assert page.count('href="#c1"') == 1000


def test_many_removed_snapshots_are_one_list():
    gone = [Report(f"graphs/net{n}.gsnap", "removed", True, "") for n in range(5)]
    head, names, *_ = run_text.render(gone).splitlines()
    assert head.startswith("=== 5 snapshots removed; a removal always fails")
    assert names == "in graphs/: net0, net1, net2, net3, net4"


def test_a_cause_is_not_headed_with_what_another_does_beside_it():
    def model(frozen, slope):
        layers = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(slope))
        layers[0].bias.requires_grad_(not frozen)
        return capture(layers, torch.ones(2, 4))

    reports = [changed(model(False, 0.1), model(True, s), path=f"{s}.gsnap") for s in (0.2, 0.3)]
    assert all(report.effect.outputs == "differ" for report in reports)
    head = run_text.render(reports).splitlines()[0]
    assert head.startswith("=== cause 1, in 2 snapshots: its results are the same; existing")


def stages(make):
    widths = zip((4, 8, 16), (8, 16, 32))
    return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), make(b)) for a, b in widths))


@pytest.mark.parametrize(
    ("before", "after", "variant"),
    [
        (nn.LayerNorm, lambda n: nn.LayerNorm(n, 1e-3), None),
        (
            lambda n: Net(lambda self, x: x.exp()),
            lambda n: Net(lambda self, x: x.exp() + torch.arange(n)),
            "in 2.1: torch.arange(32)",
        ),
        (
            lambda n: Net(lambda self, x: x * n**-0.5),
            lambda n: Net(lambda self, x: x * n**-1.0),
            "in 1.1: torch.mul(_, 0.0625)",
        ),
        (
            lambda n: Net(lambda self, x: x * self.table, table=torch.arange(n)),
            lambda n: Net(lambda self, x: x * self.table, table=torch.arange(n) + 1),
            "in 1.1: table [16]",
        ),
    ],
)
def test_one_edit_to_a_class_is_one_entry_at_every_shape(before, after, variant):
    (change,) = record(stages(before), stages(after)).changes
    assert change.where == "{0..2}.1"
    assert variant in change.variants if variant else not change.variants


def test_numbers_that_do_not_follow_the_shapes_are_other_edits():
    after = stages(lambda n: nn.LayerNorm(n, 1e-3 if n < 32 else 1e-4))
    assert [c.where for c in record(stages(nn.LayerNorm), after).changes] == ["{0..1}.1", "2.1"]


@pytest.mark.parametrize("kind", ["text", "markdown", "html", "json"])
def test_a_report_needs_no_graph(kind):
    change = Change(("compute",), ("",), (Part(((" ", "targets differ"),)),), True)
    reports = [Report(f"{name}.py", "changed", True, "the run changed", (change,)) for name in "ab"]
    text = run_text.render(reports) if kind == "text" else documents.render(reports, kind)
    assert text.rpartition("</nav>")[2].count("targets differ") == (2 if kind == "json" else 1)
