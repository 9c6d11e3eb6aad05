"""Rewrites that compute the same pass, and their look-alikes fail."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, diff, weightless
from pytest_graphsnap.diff.explain import upstream
from pytest_graphsnap.runtime import budget
from tests.corpus import hidden, rewrites
from tests.support import Net, compared, floats, parse

X = floats(2, 5, 8)


def silu(fused):
    return capture(lambda x: F.silu(x) if fused else x * x.sigmoid(), X)


@pytest.mark.parametrize("pair", [*rewrites.PAIRS, *hidden.PAIRS], ids=lambda pair: pair.name)
def test_pair(pair):
    options = dict(pair.options)
    policy = {name: options.pop(name, None) for name in ("allow", "ignore")}
    before, after = (capture(*side(), **options) for side in (pair.before, pair.after))
    found = diff(parse(before.code), after, **policy)
    assert bool(found) == (pair.verdict == "changed"), found
    assert [word for word in pair.mentions if word not in str(found).lower()] == []


def test_a_rewrite_is_one_note_that_strict_refuses():
    found = diff(silu(False), silu(True))
    assert not found and found.outputs == "same" and "trials in float64" in str(found)
    assert [change.kinds for change in found.changes] == [("inert",)]
    assert diff(silu(False), silu(True), strict=True)


def test_a_rewrite_beside_a_change_is_not_blamed():
    def model(new):
        act = Net(lambda m, x: F.silu(x) if new else x * x.sigmoid())
        return nn.Sequential(act, nn.Linear(8, 8), nn.GELU("tanh" if new else "none"))

    found = compared(model(False), model(True), X)
    assert [(change.modules, change.failed) for change in found.changes] == [
        (("2",), True),
        (("0",), False),
    ]


@pytest.mark.parametrize(
    "old, new, outputs, words",
    [
        (lambda x: x * 2, lambda x: x * 2.06, "differ", "outputs differ by 3e-2"),
        (lambda x: x.clamp(max=65000), lambda x: x + 0, "differ", "for example with values around"),
        (lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True), "differ", "overflow"),
        (lambda x: x * x, lambda x: x * x.detach(), "differ", "gradients only"),
        (lambda x: x * 2, lambda x: {"y": x * 2}, "same", "only the interface changed"),
        (lambda x: x * 2, lambda x: x * 2 + 0 * x.as_strided((8,), (1,)), "unknown", "as_strided"),
    ],
)
def test_a_failure_says_what_happens_to_the_results(old, new, outputs, words):
    found = compared(old, new, X.clone().requires_grad_())
    assert found and found.outputs == outputs
    assert words in str(found).splitlines()[1]


def test_a_tensor_of_unknown_size_counts_toward_the_models_largest():
    def model(x, table):
        chosen = x[x[:, 0] > 0][:, :, None] * x[0]
        ones = torch.ones(64, 64).mean(0) if table else torch.ones(64)
        return chosen.sum() + ones * x[0]

    assert not compared(lambda x: model(x, False), lambda x: model(x, True), floats(4, 64))


def test_evaluation_leaves_the_caller_as_it_was():
    old, new, state = silu(False), silu(True), torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        assert not diff(old, new)
        assert not torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_default_dtype() is torch.float32


def written(body, shape="2"):
    head = f'# graphsnap 1\nimport torch\nSTATE = {{}}\ndef forward(self, x: "f32[{shape}]"):\n'
    head += '    n: "i64[]" = torch.argmax(x)\n'
    return parse(f'{head}    y: "f32[{shape}]" = {body}\n    return y\n__all__ = ["forward"]\n')


def test_only_listed_operations_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = diff(written("torch.relu(x)"), written('torch.save(x, "written")'))
    assert "`torch.save` cannot be evaluated" in str(found) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "body", ["torch.arange(1000000000000)", "torch.eye(1000000)", "n.repeat(1000000000000)"]
)
def test_no_annotation_is_trusted_with_memory(body):
    found = diff(written("torch.relu(x)"), written(body))
    assert found and "too large" in str(found)


def giant(forward):
    with weightless():
        up, down = nn.Linear(16384, 53248), nn.Linear(53248, 16384)
    return Net(lambda m, x: m.down(forward(m.up(x), x)), up=up, down=down)


@pytest.mark.slow
@pytest.mark.parametrize(
    "old, new",
    [
        (lambda h, x: F.silu(h) * x[..., :1], lambda h, x: x[..., :1] * h.sigmoid() * h),
        (
            lambda h, x: h * (h.pow(2).mean(-1, True) + 1e-6).rsqrt(),
            lambda h, x: F.rms_norm(h, (53248,), eps=1e-6),
        ),
    ],
    ids=["regrouped", "fused"],
)
def test_a_rewrite_between_weights_that_are_too_large_to_make(old, new):
    found = compared(giant(old), giant(new), torch.zeros(128, 16384))
    assert not found and "on shortened axes" in str(found)


def test_more_edits_than_the_budget_covers_are_not_tried(monkeypatch):
    old, new = (capture(lambda x, n=n: (x * n).sin() * n, X) for n in (2, 3))
    monkeypatch.setattr(budget, "FOR_A_COMPARISON", 100 * budget.OVERHEAD)
    monkeypatch.delattr(upstream.Tester, "test")
    found = diff(old, new)
    assert found and "used up its budget" in str(found)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_a_cap_that_leaves_no_room_for_torch_fails_a_rewrite_and_says_why(tmp_path):
    for name, new in (("old", False), ("new", True)):
        (tmp_path / f"{name}.gsnap").write_text(silu(new).code)
    program = "from pytest_graphsnap.cli.main import main; main()"
    command = f"ulimit -v 400000; {sys.executable} -c '{program}' diff old.gsnap new.gsnap"
    done = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 1 and b"too little memory is left" in done.stdout
