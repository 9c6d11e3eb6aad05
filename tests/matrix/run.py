"""Checks snapshots written here under other torch releases and Pythons: `make matrix`."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / ".matrix"
COMMON = ("transformers==5.27.1", "hypothesis", "expecttest", "peft", "pytest-cov", "pytest-xdist")
VISION = ("torchvision==0.29.1", "timm")
#: Our own tests of what depends on torch or on Python.
OWN = (
    "tests/capture",
    "tests/canonical",
    "tests/cov",
    "tests/diff",
    "tests/format1",
    "tests/format2",
    "tests/format3",
    "tests/record",
    "tests/relations",
    "-k",
    "not megatron",
)
#: Python, torch, and further packages.
CELLS = [
    ("3.11", "2.9.1", ()),
    ("3.11", "2.14.1", VISION),
    ("3.12", "2.9.1", ()),
    ("3.13", "2.14.1", ()),
    ("3.14", "2.14.1", ()),
]


def interpreter(version: str) -> str:
    pyenv = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    found = str(pyenv[-1]) if pyenv else shutil.which(f"python{version}")
    return found or sys.exit(f"Python {version} is not installed. Put python{version} on PATH.")


def environment(python: str, torch: str, extra: tuple[str, ...]) -> str:
    home = WORK / f"py{python}-torch{torch}"
    if not home.exists():
        subprocess.run([interpreter(python), "-m", "venv", home], check=True)
    packages = [f"torch=={torch}", *COMMON, *extra, "-e", str(ROOT)]
    subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)
    return str(home / "bin/python")


def passes(python: str, label: str, folder: Path, *arguments: str) -> bool:
    command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "CI": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    log = WORK / (label.replace(" ", "-").replace(",", "") + ".log")
    log.write_text(done.stdout + done.stderr)
    print(f"{label}: {done.stdout.strip().splitlines()[-1]}", flush=True)
    return done.returncode == 0


def cell_passes(project: Path, python: str, torch: str, extra: tuple[str, ...]) -> bool:
    other, cell = environment(python, torch, extra), f"Python {python}, torch {torch}"
    good = [
        passes(other, f"{cell}, zoo", project, "test_zoo.py"),
        passes(other, f"{cell}, example", ROOT / "example_project"),
        passes(other, f"{cell}, own tests", ROOT, *OWN),
    ]
    # Joint graphs may differ between releases. This measures how often.
    passes(other, f"{cell}, joint graphs", project, "test_joint.py")
    if extra:
        written = ("--snapshot-update", "test_vision.py")
        good.append(passes(other, f"{cell}, vision written", project, *written))
        good.append(passes(other, f"{cell}, vision", project, "test_vision.py"))
    return all(good)


def main() -> int:
    project = WORK / "project"
    shutil.rmtree(project, ignore_errors=True)
    project.mkdir(parents=True)
    (project / "pytest.ini").write_text("[pytest]\n")
    for name in ("zoo", "joint", "vision"):
        shutil.copy(Path(__file__).with_name(f"check_{name}.py"), project / f"test_{name}.py")
    good = [
        passes(
            sys.executable, "written", project, "--snapshot-update", "test_zoo.py", "test_joint.py"
        )
    ]
    with ThreadPoolExecutor(2) as pool:
        good += pool.map(lambda cell: cell_passes(project, *cell), CELLS)
    print(f"Logs are in {WORK}")
    return 0 if all(good) else 1


if __name__ == "__main__":
    sys.exit(main())
