"""Gates the first model of each of timm's families, as the recipe for a zoo does.

timm needs torchvision, which the development environment lacks. So this is no part of `make bench`:
run `python -m benchmarks.timm_zoo [FOLDER]` where timm is installed. FOLDER keeps the snapshots.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TEST = """
import pytest
import timm
import torch

from pytest_graphsnap import weightless

FAMILIES = (timm.list_models(module=family) for family in timm.list_modules())


@pytest.mark.parametrize("name", [names[0] for names in FAMILIES if names])
def test_zoo(graph_snapshot, name):
    with weightless():
        model = timm.create_model(name).eval()
    graph_snapshot(model, torch.zeros(2, *model.default_cfg["input_size"]))
"""


def _run_pytest(folder: Path, label: str, *arguments: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", *arguments]
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    shown = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
    print(f"{label}: {time.monotonic() - start:.0f} s ({shown})")
    return done.returncode == 0


def run(folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "test_zoo.py").write_text(TEST)
    if not (_run_pytest(folder, "write", "--snapshot-update") and _run_pytest(folder, "check")):
        return False
    files = [path.read_bytes() for path in folder.rglob("*.gsnap")]
    lines = [file.splitlines() for file in files]
    widest = max(len(line) for each in lines for line in each)
    print(
        f"{len(files)} files, {sum(map(len, files)) / 1e6:.1f} MB in all, "
        f"{median(map(len, lines)):.0f} lines at the median, "
        f"and {widest} characters in the longest line"
    )
    return True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if run(Path(sys.argv[1] if sys.argv[1:] else scratch)) else 1)
