"""What the plugin and the command add to a run."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from pytest_graphsnap import capture

from .timing import command_seconds, row

TESTS = """
import pytest, torch, transformers
from benchmarks.timing import paired
from pytest_graphsnap import capture, weightless
from tests.corpus import zoo

torch.set_num_threads(1)

def build(name):
    if name != "405b":
        return zoo.build(name)[::2]
    with weightless():
        model = transformers.LlamaForCausalLM(zoo.llama_405b_config()).eval()
    return model, torch.zeros(1, 128, dtype=torch.long)

@pytest.mark.parametrize("name", ["llama", "405b"])
def test_call(graph_snapshot, name):
    model, inputs = build(name)
    both = paired(lambda: graph_snapshot(model, inputs), lambda: capture(model, inputs).code, 15)
    print(f"\\nRATIO {name} {both.ratio}")
"""


def _least(commands: list[list[str]], folder: Path, runs: int) -> list[float]:
    """The least CPU time of each command, taking turns."""
    best = [float("inf")] * len(commands)
    for _ in range(runs):
        for at, command in enumerate(commands):
            best[at] = min(best[at], command_seconds(command, folder, codes=(0, 1)))
    return best


def _whole_call(folder: Path, pytest: list[str]) -> list[bool]:
    (folder / "test_call.py").write_text(TESTS)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    for flag in ("--snapshot-update", "-s"):
        done = subprocess.run(
            [*pytest, "test_call.py", flag],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            check=True,
        )
    found = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("RATIO")]
    return [
        row(
            f"a passing graph_snapshot over its capture, {name}",
            float(ratio),
            "<= 1.25",
            float(ratio) <= 1.25,
        )
        for name, ratio in found
    ]


def _command(folder: Path) -> list[bool]:
    """Only a change that is evaluated may cost the import of torch."""
    buffered = nn.LayerNorm(4)
    buffered.register_buffer("steps", torch.zeros(()))
    models = {"old": nn.LayerNorm(4), "buffer": buffered, "eps": nn.LayerNorm(4, 1e-6)}
    for name, model in models.items():
        (folder / f"{name}.gsnap").write_text(capture(model, torch.ones(4)).code)
    diff = [str(Path(sys.executable).with_name("graphsnap")), "diff", "old.gsnap"]
    commands = [
        [*diff, "buffer.gsnap"],
        [*diff, "eps.gsnap", "--no-evaluate"],
        [*diff, "eps.gsnap"],
    ]
    *ours, torch_ = _least([*commands, [sys.executable, "-c", "import torch"]], folder, runs=5)
    *quick, evaluated = (seconds / torch_ for seconds in ours)
    print(f"graphsnap diff over importing torch, evaluating: {evaluated:.2f}x")
    return [
        row(f"graphsnap diff over importing torch, {label}", ratio, "<= 0.33", ratio <= 0.33)
        for label, ratio in zip(("nothing to evaluate", "--no-evaluate"), quick)
    ]


def run() -> bool:
    pytest = [sys.executable, "-m", "pytest", "-q"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_plain.py").write_text("def test_plain():\n    assert 1 + 1 == 2\n")
        on, off = _least([pytest, [*pytest, "-p", "no:graphsnap"]], folder, runs=20)
        met = [
            row("pytest with the plugin over pytest without", on / off, "<= 1.05", on <= 1.05 * off)
        ]
        return all([*met, *_command(folder), *_whole_call(folder, pytest)])
