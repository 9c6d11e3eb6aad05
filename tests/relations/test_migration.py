"""`migrate=`: a stored graph as the reference of a model with another checkpoint."""

import json

import pytest

pytestmark = pytest.mark.slow
MODEL = """
import torch
import torch.nn.functional as F
from torch import nn

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(8, 16), nn.Linear(8, 16)
        self.down, self.drop = nn.Linear(16, 8), nn.Dropout(0.1)
        self.register_buffer("table", torch.arange(128.0).view(8, 16).cos(), persistent=False)

    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        return self.down(self.drop(F.silu(gate) * up) + self.table.sum(0))

def convert(old):
    for kind in ("weight", "bias"):
        old[f"both.{kind}"] = torch.cat([old.pop(f"gate.{kind}"), old.pop(f"up.{kind}")])
    return old

def test_it(graph_snapshot):
    graph_snapshot(Gated().eval(), torch.ones(2, 5, 8), OPTIONS)
"""


def fused(project, options="", migrate="migrate=convert, "):
    project.write("test_m.py", MODEL.replace("OPTIONS", options))
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit(
        "test_m.py", "gate, self.up = nn.Linear(8, 16), nn.Linear(8, 16)", "both = nn.Linear(8, 32)"
    )
    project.edit("test_m.py", "self.gate(x), self.up(x)", "self.both(x).chunk(2, -1)")
    project.edit("test_m.py", "5, 8), ", f"5, 8), {migrate}")


def said(project, *flags):
    result = project.run(*flags)
    result.assert_outcomes(failed=1)
    return result.stdout.str()


@pytest.mark.parametrize("options", ["", "vary=True", "numerics=True", "backward=True"])
def test_it_passes_with_a_note_and_is_idle_after_an_update(project, options):
    fused(project, options)
    result = project.run("--graphsnap-report=r.json")
    result.assert_outcomes(passed=1)
    assert "after `migrate=` the results are the same" in (project.path / "r.json").read_text()
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.run("--graphsnap-strict").assert_outcomes(passed=1)
    project.edit("test_m.py", "F.silu", "F.gelu")
    assert (
        "migrate" not in said(project).partition("short test summary")[0].split("graph changed")[1]
    )


def test_a_wrong_converter_is_told_which_weight_is_misplaced(project):
    fused(project)
    project.edit("test_m.py", 'f"gate.{kind}"), old.pop(f"up.', 'f"up.{kind}"), old.pop(f"gate.')
    report = said(project, "--graphsnap-report=r.html", "--graphsnap-report=r.json")
    assert "after `migrate=`, outputs differ by" in report
    assert "both.weight[0:16] holds up.weight, where gate.weight is expected" in report
    assert "the new model first differs at silu" in report and "test_m.py:15" in report
    assert "Up to the first difference" in (project.path / "r.html").read_text()
    assert json.loads((project.path / "r.json").read_text())


@pytest.mark.parametrize(
    ("options", "before", "after", "reason"),
    [
        ("", "F.silu(gate)", "F.gelu(gate)", "first differs at gelu"),
        ("", "* up)", "* up.detach())", "detach"),
        ("", "Dropout(0.1)", "Dropout(0.2)", "dropout differs in train mode"),
        ("", ".cos()", ".sin()", "reads table"),
        ("", "self.both(x)", "self.both(x).half().float()", "float16"),
        ("", "        return self.down", "        x.mul_(2)\n        return self.down", "mul_"),
        ("", "    return old", "    return {}", "leaves out"),
        ("vary=True", "* up)", "* up * (1 if len(x) > 1 else 2))", "at batch 1"),
    ],
)
def test_it_excuses_nothing_else(project, options, before, after, reason):
    fused(project, options)
    project.edit("test_m.py", before, after)
    assert reason in said(project)


def test_a_gate_on_checkpoints_still_fails(project):
    fused(project)
    assert "checkpoints no longer load" in said(project, "--graphsnap-fail-on=checkpoint")


def test_without_it_the_report_points_to_it(project):
    fused(project, "numerics=True", migrate="")
    report = said(project)
    assert "weights were fused, split or transposed; pass `migrate=`" in report
    assert "differ by" not in report and "first to diverge" not in report


def test_a_failure_of_assert_equivalent_is_in_the_reports(project):
    project.write(
        "test_p.py",
        """
        import torch
        from pytest_graphsnap import assert_equivalent

        def test_it():
            assert_equivalent(torch.sin, lambda x: x.cos(), torch.randn(9))  # <b>
        """,
    )
    said(project, "--graphsnap-report=r.html", "--graphsnap-report=r.md")
    page = (project.path / "r.html").read_text()
    assert "Up to the first difference" in page and "# <b>" not in page
    assert "first differs at cos" in (project.path / "r.md").read_text()


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_integer_weights_hide_nothing_before_them(project, dtype):
    source = f"""
        import torch
        from torch import nn

        class Quantized(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("codes", torch.randint(-99, 99, (64, 64), dtype=torch.{dtype}))
                self.scale = nn.Parameter(torch.ones(64))

            def forward(self, x):
                return x.relu() @ self.codes.float() * self.scale

        def convert(old):
            return old | dict(scale=old["scale"].reshape(1, 64))

        def test_it(graph_snapshot):
            graph_snapshot(Quantized(), torch.randn(2, 64), migrate=convert)
        """
    project.write("test_m.py", source)
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit("test_m.py", "ones(64)", "ones(1, 64)")
    project.run().assert_outcomes(passed=1)
    project.edit("test_m.py", "relu", "tanh")
    assert "first differs at tanh" in said(project)


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("nn.Dropout(0.1)", "nn.Dropout(0.1); self.up.weight.data *= 3", "numerics"),
        ("self.up(x)", "self.up(x).clamp(max=1e4)", "compute"),
    ],
)
def test_a_converter_that_is_not_needed_excuses_nothing(project, old, new, kind):
    project.write("test_m.py", MODEL.replace("OPTIONS", "numerics=True, migrate=dict"))
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit("test_m.py", old, new)
    assert f"({kind})" in said(project)


def test_a_converter_may_keep_the_keys_and_shapes(project):
    negate = "lambda old: {k: -v if k.startswith('up') else v for k, v in old.items()}"
    project.write("test_m.py", MODEL.replace("OPTIONS", f"migrate={negate}"))
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit("test_m.py", "F.silu(gate) * up", "F.silu(gate) * -up")
    project.run().assert_outcomes(passed=1)
