"""`graphsnap record`, with real processes."""

import subprocess
from pathlib import Path

import pytest

from tests.cli.helpers import graphsnap, write
from tests.record.projects import NET, PYTHON, SCRIPT


def stored(folder="out"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.gsnap"))


@pytest.mark.slow
def test_a_script_prints_what_it_would_and_two_recordings_are_compared(capfd):
    write("run.py", f"import torch; torch.manual_seed(1)\n{SCRIPT}print(torch.rand(()).item())")
    for folder, activation in ("old", "ReLU"), ("new", "Sigmoid"):
        write("net.py", NET.format(activation))
        assert graphsnap("record", "-o", folder, "--", PYTHON, "run.py").exit_code == 0
    plain = subprocess.run([PYTHON, "run.py"], capture_output=True, text=True)
    assert capfd.readouterr() == (plain.stdout * 2, "")
    assert stored("new") == ["run/sequential.train.gsnap"]
    found = graphsnap("diff", "old", "new")
    assert found.exit_code == 1 and "sigmoid" in found.output


@pytest.mark.slow
def test_workers_children_and_shared_fixtures_are_followed():
    write("net.py", NET.format("ReLU"))
    write(
        "test_net.py",
        """import multiprocessing, pytest, torch
from net import build

@pytest.fixture(scope="module")
def warm():
    build()(torch.ones(1, 8))

def child():
    build().eval()(torch.ones(1, 8))

def test_child(warm):
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()

def test_step(warm):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(1, 8)).sum().backward()
    optimizer.step()

def test_no_mode_is_left_and_a_loop_is_ended():
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    model = build()
    while True:
        model(torch.ones(1, 8))
""",
    )
    words = (PYTHON, "-m", "pytest", "-q", "-n", "1", "-W", "error::pytest.PytestWarning")
    assert graphsnap("record", "-o", "out", "--max-calls", 5, "--", *words).exit_code == 0
    assert stored() == [
        "test_net/test_child/sequential.eval.gsnap",
        "test_net/test_no_mode_is_left_and_a_loop_is_ended/sequential.train.gsnap",
        "test_net/test_step/sequential.step.gsnap",
        "test_net/warm/sequential.train.gsnap",
    ]


@pytest.mark.slow
def test_each_rank_of_an_endless_run_is_recorded():
    write("net.py", NET.format("ReLU"))
    write(
        "train.py",
        """import torch
from net import build

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(build())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    )
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    local = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    words = (PYTHON, *launch, *local, "train.py")
    assert graphsnap("record", "-o", "out", "--max-calls", 3, "--", *words).exit_code == 0
    kinds = ("step", "train")
    assert stored() == [f"train/sequential.{k}=rank{r}.gsnap" for k in kinds for r in (0, 1)]
    assert "all_reduce" in Path("out/train/sequential.step=rank1.gsnap").read_text()


def test_a_process_without_torch_gets_none_and_keeps_its_sitecustomize(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(write("site/sitecustomize.py", "MINE = 1").parent))
    program = "import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules)"
    found = graphsnap("record", "-o", "out", "--", PYTHON, "-c", program)
    assert capfd.readouterr().out == "1 False\n"
    assert found.exit_code == 2 and "ran no model" in found.output and not Path("out").exists()


def test_a_command_that_fails_is_an_error():
    found = graphsnap("record", "-o", "out", "--", PYTHON, "-c", "raise SystemExit(3)")
    assert found.exit_code == 2 and "exited with 3" in found.output
    found = graphsnap("record", "-o", "out", "--", "no-such-program")
    assert found.exit_code == 2 and "cannot be started" in found.output
    assert "sh -c" in graphsnap("record", "-o", "out", "--", "python run.py").output


def test_stored_snapshots_are_never_replaced():
    kept = write("out/test_model/test_net.gsnap", "mine")
    found = graphsnap("record", "-o", "out", "--", PYTHON, "-c", "open('ran', 'w')")
    assert found.exit_code == 2 and "no part of a recording" in found.output
    assert kept.read_text() == "mine" and not Path("ran").exists()
