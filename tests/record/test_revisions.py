"""`graphsnap compare` and `log`, in real repositories."""

import json
import os
import signal
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from pytest_graphsnap.cli.run_commands import _tell
from pytest_graphsnap.record.journal import Entry, What
from pytest_graphsnap.record.own_code import OtherCodeError, check_own_code
from pytest_graphsnap.report.schema import Change, Report
from tests.cli.helpers import commit, git, graphsnap, write
from tests.record.projects import NET, PYTHON, SCRIPT, committed

COMPARE = ("compare", "--base", "main", "--", PYTHON, "run.py")
#: As setuptools and others install a project in place.
FINDER = """import importlib.util, sys
class Editable:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "net" else None
sys.meta_path.append(Editable())
"""


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_base_runs_its_own_code_with_ignored_data_and_nothing_is_touched(monkeypatch, scratch):
    script = f"{SCRIPT}assert open('data/rows').read()\nopen('data/rows', 'w'), open('log', 'w')"
    committed({"src/net.py": NET.format("ReLU"), "run.py": script, ".gitignore": "data/"})
    write("data/rows", "1")
    write("src/net.py", NET.format("Tanh"))
    git("stash")
    write("src/net.py", NET.format("Sigmoid"))
    finder = write("../site/sitecustomize.py", FINDER.format(os.path.abspath("src/net.py")))
    monkeypatch.setenv("PYTHONPATH", str(finder.parent.resolve()))
    before = everything()
    found = graphsnap("compare", "--format", "json", *COMPARE[1:])
    run, snapshot = json.loads(found.stdout)["snapshots"]
    assert run["summary"].startswith("src/net.py:4: ")
    assert found.exit_code == 1 and snapshot["path"] == "run/sequential.train.gsnap"
    assert "sigmoid" in str(snapshot["changes"])
    assert everything() == before and not list(scratch.glob("graphsnap-*"))


ATTENDING = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return (x @ x.mT * 0.5).masked_fill(future, -torch.inf).softmax(-1) @ x
net = Net()
net(torch.randn(5, 4))
net.eval()(torch.randn(1, 4))
"""


@pytest.mark.slow
def test_a_rewrite_has_its_line_and_passes_where_one_call_is_too_small_to_verify_it():
    committed({"run.py": ATTENDING})
    fused = "torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)  #"
    write("run.py", ATTENDING.replace("return ", f"return {fused}"))
    found = graphsnap("compare", "--format", "json", *COMPARE[1:])
    changes = [
        each for report in json.loads(found.stdout)["snapshots"] for each in report["changes"]
    ]
    assert found.exit_code == 0 and [each["source"]["line"] for each in changes] == [5, 5]
    assert "graph changed" not in found.stdout


#: Plays the tests of a file, as pytest would name them.
SUITE = """import os, torch
for test in {}:
    os.environ["PYTEST_CURRENT_TEST"] = f"{{test}} (call)"
    torch.nn.ReLU()(torch.arange(8.0) / {})
"""


@pytest.mark.slow
def test_values_are_compared_in_tests_that_moved_and_no_renamed_one_passes_unseen():
    committed({"run.py": SUITE.format(["a.py::x", "a.py::y", "a.py::z"], 255)})
    write("run.py", SUITE.format(["b.py::x", "b.py::y", "b.py::v", "b.py::w"], 2))
    found = json.loads(graphsnap("compare", "--format", "json", *COMPARE[1:]).stdout)
    failed = {each["path"]: each["status"] for each in found["snapshots"] if each["failed"]}
    assert failed == {"b::x": "changed", "b::y": "changed", "a::z": "error"}


@pytest.mark.slow
def test_a_child_that_was_not_followed_is_an_error_and_no_pass():
    committed({"net.py": NET.format("ReLU"), "run.py": SCRIPT, "child.py": SCRIPT})
    line = f"{PYTHON} run.py; PYTHONPATH=. {PYTHON} child.py"
    found = graphsnap("record", "-o", "out", "sh", "-c", line)
    assert "could not follow child.py" in found.output
    assert graphsnap("diff", "out", "out").exit_code == 2


@pytest.mark.slow
def test_ranks_that_would_wait_for_each_other_are_reported_with_both_lines():
    script = """import torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank():
    dist.all_reduce(torch.ones(2))
dist.barrier()
"""
    committed({"run.py": script})
    launcher = PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    launcher += "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    found = graphsnap("compare", "--base", "main", "--", *launcher, "run.py")
    assert found.exit_code == 2 and "run.py:4" in found.output and "run.py:5" in found.output


@pytest.mark.slow
def test_an_installed_copy_is_an_error_and_no_pass(monkeypatch):
    committed({"src/net.py": NET.format("ReLU"), "run.py": SCRIPT})
    monkeypatch.setenv(
        "PYTHONPATH", str(write("../site/net.py", NET.format("GELU")).parent.resolve())
    )
    found = graphsnap(*COMPARE)
    assert found.exit_code == 2 and "and not from src/net.py" in found.output


@pytest.mark.parametrize(
    ("ran", "installed", "is_copy"), [(True, "bc", False), (True, "a", True), (False, "bc", True)]
)
def test_a_library_may_have_the_name_of_a_package_in_a_folder(tmp_path, ran, installed, is_copy):
    place, tracked = tmp_path.resolve(), {"src/datasets/__init__.py", "src/datasets/a.py"}
    files = {f"datasets.{name}": f"/site/datasets/{name}.py" for name in installed}
    files["datasets"] = "/site/datasets/__init__.py"
    if ran:
        files["src.datasets"] = str(place / "src/datasets/__init__.py")
    entries = [Entry(What.IMPORTED, *each) for each in files.items()]
    with pytest.raises(OtherCodeError, match="and not from") if is_copy else nullcontext():
        check_own_code(entries, place, place, tracked)


TWO_TESTS = """import os, torch
os.environ["PYTEST_CURRENT_TEST"] = "test.py::a (call)"
torch.nn.ModuleDict.forward = lambda self, x: self.head(x)
torch.nn.ModuleDict(dict(head=torch.nn.{}()))(torch.randn(4))
os.environ["PYTEST_CURRENT_TEST"] = "test.py::b (call)"
class Late(torch.nn.Module):
    def forward(self, x):
        return x * {} if step else x + 1
model = Late()
for step in range(2):
    print(model(torch.randn(4)))
"""


@pytest.mark.slow
def test_an_ignored_change_excuses_only_the_values_of_its_own_test():
    settings = '[tool.graphsnap]\nignore = ["head"]'
    committed({"run.py": TWO_TESTS.format("ReLU", 2), "pyproject.toml": settings})
    write("run.py", TWO_TESTS.format("Tanh", 3))
    found = graphsnap(*COMPARE)
    assert found.exit_code == 1 and "test::b (changed)" in found.output, found.output
    assert "test::a: values from step 0 on, as an ignored module has changed" in found.output


@pytest.mark.slow
def test_a_path_into_the_work_tree_is_an_error_and_no_pass():
    script = SCRIPT.replace(
        "from net import build", f"exec(open({os.path.abspath('net.py')!r}).read())"
    )
    committed({"net.py": NET.format("ReLU"), "run.py": script})
    write("net.py", NET.format("GELU"))
    found = graphsnap(*COMPARE)
    assert found.exit_code == 2 and "opened the work tree's net.py" in found.output


@pytest.mark.slow
def test_a_path_in_a_shells_line_leads_into_the_copy_and_a_seed_of_0_counts():
    drawn = "from torch import nn, manual_seed, randn\nmanual_seed(0)\nTABLE = randn(8, 8) * {}\n"
    net = "class Net(nn.Module):\n    forward = lambda _, x: x @ TABLE\nbuild = Net\n"
    committed({"model.py": drawn.format(1) + net, "run.py": SCRIPT})
    write("model.py", drawn.format(2) + net)
    line = f"cat {os.path.abspath('model.py')} > net.py; {PYTHON} run.py"
    assert graphsnap("compare", "--base", "main", "sh", "-c", line).exit_code == 1


@pytest.mark.slow
def test_a_log_steps_over_a_broken_commit_and_reports_the_change_once():
    committed({"net.py": NET.format("ReLU"), "run.py": SCRIPT})
    for name, text in ("run.py", "raise SystemExit('broken')"), ("net.py", NET.format("GELU")):
        write("run.py", SCRIPT)
        write(name, text)
        commit()
    found = graphsnap("log", "HEAD~2..", "--", PYTHON, "run.py")
    start, broken, changed, *report = (line[11:] for line in found.stdout.splitlines())
    assert found.exit_code == 1 and "3 of 3" in found.stderr
    assert start == "Change: the start, with 1 snapshot"
    assert broken.startswith("Change: stepped over") and broken.endswith("exited with 1: broken")
    assert changed == "Change: CHANGED (2 changed)" and str(report).count("F.gelu") == 1


@pytest.mark.slow
def test_a_log_that_passes_says_what_was_not_recorded():
    script = f"{SCRIPT}torch.vmap(model)(torch.ones(2, 8))"
    committed({"net.py": NET.format("ReLU"), "run.py": script})
    for name, text in ("README", "more"), ("run.py", f"{script}  # tidy"):
        write(name, text)
        commit()
    found = graphsnap("log", "HEAD~2..", "--", PYTHON, "run.py")
    assert found.stdout.count("not run, since") == 1 and "2 of 3" not in found.stderr
    assert found.exit_code == 0 and "not recorded: Sequential in run" in found.stdout


def test_a_log_does_not_say_that_an_allowed_change_computes_the_same(capsys):
    change = Change(("compute",), ("",), (), failed=False)
    assert _tell("c", [Report("run", "changed", False, "", (change,))], 0, set()) == 0
    assert capsys.readouterr().out == "c: passes with allowed changes (1 changed)\n"


@pytest.mark.parametrize(
    ("span", "words"),
    [("HEAD", "It printed:\nno data"), ("HEAD..", "holds no commit"), ("x..y", "does not know")],
)
def test_a_log_that_compares_nothing_is_an_error(span, words):
    committed({"run.py": "raise SystemExit('no data')"})
    found = graphsnap("log", span, "--", PYTHON, "run.py")
    assert found.exit_code == 2 and words in found.output


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_nothing_is_left_after_an_interruption(scratch, number):
    sign = scratch.parent / "pid"
    program = f"import os, time; open('x', 'w').write(str(os.getpid())); os.system('cp x {sign}')"
    committed({"run.py": f"{program}; time.sleep(600)"})
    main = "from pytest_graphsnap.cli.main import main; main()"
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    process = subprocess.Popen([PYTHON, "-c", main, *COMPARE], preexec_fn=default)
    while process.poll() is None and not (sign.exists() and sign.read_text()):
        time.sleep(0.05)
    process.send_signal(number)
    assert process.wait() == 2 and not list(scratch.glob("graphsnap-*"))
    assert not psutil.pid_exists(int(sign.read_text()))
