"""`--graphsnap-cov`, as a user meets it."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

NET = """\
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Attention(nn.Module):
        def __init__(self, fused=True, rate=0.1, scale=0.5):
            super().__init__()
            self.fused, self.gain = fused, scale
            self.qkv, self.drop = nn.Linear(4, 12), nn.Dropout(rate)

        def forward(self, x):
            q, k, v = self.qkv(x * self.gain).chunk(3, dim=-1)
            if self.fused:
                return self.drop(F.scaled_dot_product_attention(q, k, v))
            scores = q @ k.mT / q.shape[-1]  # The square root is missing.
            return scores.softmax(-1) @ v

    class Net(nn.Module):
        def __init__(self, outputs=3, **options):
            super().__init__()
            self.layers = nn.Sequential(Attention(**options), Attention(**options))
            self.head = nn.Linear(4, outputs)

        def forward(self, x, y):
            logits = self.head(self.layers(x).mean(1))
            if logits.shape[-1] == 1:
                return F.mse_loss(logits, y.float())  # It broadcasts to a square.
            return F.cross_entropy(logits, y)
"""
HEADER = """
import pytest, torch
from torch import nn
import pytest_graphsnap
from net import *

inputs = torch.ones(2, 3, 4), torch.zeros(2, dtype=torch.long)
"""
PLAIN = "graph_snapshot(Net(), inputs)"
UNFUSED = "graph_snapshot(Net(fused=False), inputs)"
ONE_OUTPUT = "graph_snapshot(Net(outputs=1), inputs)"


def write(project, *tests, net=NET):
    project.write("net.py", net)
    bodies = [f"\ndef test_{n}(graph_snapshot):\n    {body}\n" for n, body in enumerate(tests)]
    project.write("test_net.py", HEADER + "".join(bodies))


def measure(project, *flags):
    """Return the exit code, and the lines of the summary's section."""
    result = project.run("--snapshot-update", "--graphsnap-cov=net", *flags)
    after = result.stdout.str().partition(" graphsnap: coverage ")[2].split("\n")[1:]
    end = next(n for n, line in enumerate(after) if line.startswith(("--", "==")))
    return result.ret, after[:end]


def test_a_loss_that_is_wrong_only_for_a_head_with_one_output(project):
    write(project, PLAIN, UNFUSED)
    assert measure(project) == (
        0,
        ["snapshots reach 8 of 9 lines of model code (88.88%)", "net.py: 1 line not reached: 27"],
    )
    assert "mse_loss" in NET.splitlines()[27 - 1]


def test_an_attention_scale_that_is_wrong_only_on_the_unfused_path(project):
    write(project, PLAIN, ONE_OUTPUT)
    assert measure(project)[1][1:] == ["net.py: 2 lines not reached: 15-16"]
    assert "square root" in NET.splitlines()[15 - 1]
    write(project, PLAIN, ONE_OUTPUT, UNFUSED)
    everything = ["snapshots reach 9 of 9 lines of model code (100%)"]
    assert measure(project, "--graphsnap-cov-fail-under=100") == (0, everything)


@pytest.mark.parametrize(
    "pins_nothing",
    [
        "Net(fused=False)(*inputs)",
        "pytest_graphsnap.capture(Net(fused=False), inputs)",
        "graph_snapshot(Net(fused=False), inputs, focus='head')",
        "graph_snapshot(Net(fused=False), inputs, ignore='layers')",
        f"{UNFUSED}; pytest.xfail()",
        "pytest.raises(ValueError, graph_snapshot, Net(fused=False), (inputs[0], inputs[1][:1]))",
        "m = Attention(fused=False); "
        "graph_snapshot(lambda x: (m(x), setattr(m, 'fused', True))[0], inputs[0], warmup=1)",
    ],
)
def test_what_runs_and_is_not_pinned_does_not_count(project, pins_nothing):
    write(project, PLAIN, ONE_OUTPUT, pins_nothing)
    code, said = measure(project)
    assert (code, said[-1]) == (0, "net.py: 2 lines not reached: 15-16")


def test_each_condition_of_vary_counts_and_no_trial_does(project):
    net = """\
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                if self.training:
                    x = x * 2
                if x.shape[1] > 1000:
                    x = x * 3
                if x.dtype == torch.bfloat16:
                    return x.view(-1, 1001)
                if x.shape[2] != 4:
                    return x.view(-1, 1001)
                return x
    """
    call = "graph_snapshot(Net().eval(), inputs[0], vary={})"
    write(project, call.format(False), net=net)
    assert measure(project)[1][1:] == ["net.py: 4 lines not reached: 6, 8, 10, 12"]
    write(project, call.format(True), net=net)
    assert measure(project)[1][1:] == ["net.py: 2 lines not reached: 10, 12"]


def test_a_focus_counts_for_its_modules(project):
    write(project, "graph_snapshot(Net(fused=False), inputs, focus='layers.0')")
    assert measure(project)[1][1:] == [
        "net.py: 5 lines not reached: 14, 25-28",
        "modules not reached: Attention.drop, Net.head, Net.layers.1",
    ]


def test_a_backward_function_counts_only_with_backward(project):
    net = """\
        import torch

        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return 2 * x

            @staticmethod
            def backward(ctx, grad):
                return 2 * grad
    """
    call = "graph_snapshot(Twice.apply, torch.ones(2, requires_grad=True), backward={})"
    write(project, call.format(False), net=net)
    assert measure(project)[1][1:] == ["net.py: 1 line not reached: 10"]
    write(project, call.format(True), net=net)
    assert measure(project)[1][1:] == []


def test_the_backward_function_of_an_ignored_module_does_not_count(project):
    net = """\
        import torch

        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)

            @staticmethod
            def backward(ctx, grad):
                return 2 * grad

        class Layer(torch.nn.Linear):
            def forward(self, x):
                return Twice.apply(super().forward(x))
    """
    call = "graph_snapshot(nn.Sequential(Layer(4, 4), nn.ReLU()), inputs[0], backward=True, {})"
    write(project, call.format("ignore='0'"), net=net)
    assert measure(project)[1][1:] == ["net.py: 2 lines not reached: 8-12"]
    write(project, call.format("ignore='1'"), net=net)
    assert measure(project)[1][1:] == []


def test_a_result_that_no_snapshot_uses_is_named(project):
    net = "import torch\ndef model(x):\n    aux = x.pow(2).mean()\n    return x.exp(), aux\n"
    dropping = "graph_snapshot(lambda x: model(x)[0], inputs[0])"
    write(project, dropping, net=net)
    assert measure(project)[1][1:] == ["a result that is never used hides mistakes: net.py:3"]
    write(project, dropping, "graph_snapshot(model, inputs[0])", net=net)
    assert measure(project)[1][1:] == []


def test_modules_and_parameters(project):
    net = """\
        import torch
        from torch import nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(4))
                self.gate, self.skip = nn.Parameter(torch.ones(4)), nn.Identity()
                self.alias, self.read, self.none = self.skip, nn.Linear(4, 4), nn.ModuleList()
                self.tied = nn.Embedding(4, 4)
                self.tied.weight = self.read.weight

            def forward(self, x, expert):
                return self.skip(self.experts[expert](x)) @ self.read.weight
    """
    calls = [f"graph_snapshot(Net(), (inputs[0], {expert}))" for expert in (0, 1)]
    write(project, *calls, net=net)
    assert measure(project)[1][1:] == [
        "modules not reached: Net.experts.{2..3}",
        "parameters not reached: Net.gate, Net.read.bias",
    ]


def test_a_neutral_setting_is_named_until_a_snapshot_has_another_value(project):
    neutral = "graph_snapshot(Net(rate=0.0, scale=1.0), inputs)"
    write(project, neutral)
    assert measure(project)[1][2:] == [
        "a dropout rate of 0 hides mistakes: Attention.drop.p",
        "a scale of 1 hides mistakes: net.py:12",
    ]
    write(project, neutral, PLAIN)
    assert measure(project)[1][2:] == []


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("F.dropout(x, 0.0, False)", "a dropout rate of 0"),
        ("F.scaled_dot_product_attention(x, x, x, scale=1.0)", "a scale of 1"),
        ("0.5 * (x / 1)", "a scale of 1"),
        ("x.exp().mul_(0)", "a weight of 0"),
        ("x + 0", "an offset of 0"),
        ("x ** 1", "an exponent of 1"),
        ("sum([x, x.exp()])", None),
        ("1 / (1 - x) + 1", None),
    ],
)
def test_the_kinds_of_neutral_numbers(project, expression, said):
    net = f"import torch.nn.functional as F\ndef model(x):\n    return {expression}\n"
    write(project, "graph_snapshot(model, inputs[0])", net=net)
    assert measure(project)[1][1:] == [f"{said} hides mistakes: net.py:3"] * bool(said)


@pytest.mark.parametrize(("least", "code"), [("66.66", 0), ("66.7", 1), ("0", 0)])
def test_fail_under(project, least, code):
    write(project, PLAIN)
    assert measure(project, f"--graphsnap-cov-fail-under={least}")[0] == code


@pytest.mark.parametrize(
    ("third", "flags"),
    [(UNFUSED, ("-k", "not test_2")), ("pytest.skip()", ()), ("assert False", ("-x",))],
)
def test_a_part_of_a_run_says_so_and_does_not_pass_the_gate(project, third, flags):
    write(project, PLAIN, ONE_OUTPUT, third)
    assert measure(project, "--graphsnap-cov-fail-under=90", *flags) == (
        1,
        [
            "snapshots reach 7 of 9 lines of model code (77.77%), which fails "
            "--graphsnap-cov-fail-under=90",
            "1 test with snapshots did not pass or did not run, so a whole run may reach more",
            "net.py: 2 lines not reached: 15-16",
        ],
    )


def test_a_run_that_only_collects_has_no_coverage(project):
    write(project, PLAIN)
    result = project.run("--graphsnap-cov=net", "--graphsnap-cov-fail-under=90", "--collect-only")
    assert result.ret == 0 and "graphsnap: coverage" not in result.stdout.str()


def test_no_model_code_is_no_pass(project):
    write(project, "graph_snapshot(nn.ReLU(), inputs[0])", net="SIZE = 2")
    assert measure(project) == (0, ["the package has no lines of model code"])
    assert measure(project, "--graphsnap-cov-fail-under=1")[0] == 1
    code, said = measure(project, "--graphsnap-cov-xml=c.xml")
    assert code == 4 and said[-1].startswith("ERROR: there is no model code to write")


@pytest.mark.parametrize("names", [["lib.nets"], ["lib/nets"], ["lib.nets.a", "lib/nets/b.py"]])
def test_a_package_has_files_that_nothing_imports(project, names):
    write(project, PLAIN)
    model = "raise SystemExit\ndef forward(x):\n    return x\n"
    for name in ("__init__", "other", "nets/a", "nets/b", "nets/test_a", "nets/.cache/c"):
        project.write(f"lib/{name}.py", model)
    said = measure(project, "test_net.py", *(f"--graphsnap-cov={name}" for name in names))[1]
    assert said[2:] == [f"lib/nets/{name}.py: 1 line not reached: 3" for name in "ab"]


def test_the_summary_stays_short_and_says_what_it_cannot_read(project):
    write(project, PLAIN)
    for number in range(20):
        project.write(f"lib/m{number}.py", "def forward(x):\n    return x\n")
    project.write("lib/old.py", "print 1")
    assert measure(project, "--graphsnap-cov=lib")[1][9:] == [
        "and 13 lines in 13 more files",
        "left out, since Python cannot read them: lib/old.py",
        "see them all with -v",
    ]
    assert len(measure(project, "--graphsnap-cov=lib", "-v")[1]) == 23


def test_the_reports(project, monkeypatch):
    write(project, "graph_snapshot(Net(rate=0), inputs)")
    project.write("lib/<b>&.py", "def forward(x):\n    return x\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.path / "job.md"))
    flags = [f"--graphsnap-report=r.{kind}" for kind in ("json", "md", "html")]
    flags += ["--graphsnap-cov=lib", "--graphsnap-cov-xml=out/c.xml"]
    assert measure(project, *flags, "--graphsnap-cov-fail-under=75")[0] == 1
    assert json.loads((project.path / "r.json").read_text())["coverage"] == {
        "failed": True,
        "fail_under": 75,
        "percent": 60,
        "lines": 10,
        "reached": 6,
        "unfinished_tests": 0,
        "files": [
            {"path": "lib/<b>&.py", "lines": 1, "missing": [2]},
            {"path": "net.py", "lines": 9, "missing": [15, 16, 27]},
        ],
        "modules": [],
        "parameters": [],
        "settings": [{"kind": "rate", "place": "Attention.drop.p"}],
    }
    for name in ("r.md", "job.md"):
        assert (project.path / name).read_text().partition("### Coverage")[2] == (
            ": **fails**\n\n```text\n"
            "snapshots reach 6 of 10 lines of model code (60%), which fails "
            "--graphsnap-cov-fail-under=75\n"
            "net.py: 3 lines not reached: 15-16, 27\n"
            "lib/<b>&.py: 1 line not reached: 2\n"
            "a dropout rate of 0 hides mistakes: Attention.drop.p\n```\n"
        )
    page = (project.path / "r.html").read_text()
    assert "<li>lib/&lt;b&gt;&amp;.py: 1 line not reached: 2</li>" in page
    xml = ElementTree.parse(project.path / "out/c.xml").getroot()
    assert (xml.get("line-rate"), xml.findtext("sources/source")) == ("0.6", str(project.path))
    missing = {c.get("filename"): c.findall("lines/line[@hits='0']") for c in xml.iter("class")}
    assert [line.get("number") for line in missing["net.py"]] == ["15", "16", "27"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("cov=nett", "--graphsnap-cov=nett: no package, module or folder"),
        ("cov=net.inner", "no package, module or folder"),
        ("cov=sys", "no package, module or folder"),
        ("cov=", "takes the name of a package"),
        ("cov=net cov-fail-under=101", "give a number from 0 to 100"),
        ("cov=net cov-fail-under=nan", "give a number from 0 to 100"),
        ("cov=net cov-fail-under=90%", "give a number from 0 to 100"),
        ("cov-fail-under=0", "Add --graphsnap-cov=PACKAGE"),
        ("cov-xml=c.xml", "Add --graphsnap-cov=PACKAGE"),
        ("cov=net cov-xml=net.py", "name a file that ends in .xml"),
        ("cov=net cov-xml=net.py/c.xml", "cannot write there"),
    ],
)
def test_bad_input_stops_the_run_before_any_test(project, flags, said):
    write(project, PLAIN)
    result = project.run("--snapshot-update", *(f"--graphsnap-{flag}" for flag in flags.split()))
    assert result.ret == pytest.ExitCode.USAGE_ERROR and said in result.stderr.str()
    assert not project.snapshots()


def test_an_unknown_package_costs_no_snapshot(project):
    write(project, PLAIN)
    project.write("test_text.py", "def test_it(snapshot):\n    assert snapshot == 1\n")
    project.run("--snapshot-update")
    assert project.run("--snapshot-update", "--graphsnap-cov=nett").ret == 4
    assert project.snapshots() and (project.path / "__snapshots__/test_text.ambr").exists()


def test_xdists_workers_add_up(project):
    write(project, PLAIN, ONE_OUTPUT, "graph_snapshot(Net(fused=False, scale=1), inputs)", PLAIN)
    flags = "-n2", "--snapshot-update", "--graphsnap-cov=net", "--graphsnap-cov-fail-under=100"
    result = project.spawn(*flags)
    assert result.ret == 0 and "9 of 9 lines of model code (100%)\n--" in result.stdout.str()


def test_xdist_tells_of_an_unknown_package(project):
    project.write("test_it.py", "def test_it(): pass")
    result = project.spawn("-n1", "--graphsnap-cov=nett")
    assert result.ret == 4 and "ERROR: --graphsnap-cov=nett: no package" in result.stdout.str()


def test_without_the_flag_coverage_is_not_imported(project):
    project.write("test_it.py", "import sys\ndef test_it(): assert 'coverage' not in sys.modules")
    subprocess.run([sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"], check=True)
