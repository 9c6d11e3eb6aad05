"""Each way to install gives a working fixture and command, in an environment of its own."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TEST = """
import os, sys, pytest_graphsnap, torch

def test_it(graph_snapshot):
    assert pytest_graphsnap.__file__.startswith(sys.prefix)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU(os.environ["GELU"]))
    graph_snapshot(model, torch.ones(2))
"""


def run(*command, code=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def sources(folder):
    clone = folder / "clone"
    shutil.copytree(ROOT / "pytest_graphsnap", clone / "pytest_graphsnap")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", clone)
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "All")):
        run(*git, *step)
    # This builds the wheel from the sdist, so the wheel stands for both.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone)
    (wheel,) = folder.glob("*.whl")
    return wheel, f"git+{clone.as_uri()}"


def environment(home):
    """Return an empty environment but for torch, which is linked in: it is large."""
    run(sys.executable, "-m", "venv", "--without-pip", home)
    (packages,) = home.glob("lib/python*/site-packages")
    torch = distribution("torch")
    for top in {file.parts[0] for file in torch.files} - {"..", "__pycache__"}:
        (packages / top).symlink_to(torch.locate_file(top))
    return home / "bin"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="links torch into the environment")
def test_a_wheel_works_and_a_git_url_installs_the_same_files(tmp_path):
    programs, (wheel, url) = environment(tmp_path / "env"), sources(tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    pins = tmp_path / "constraints.txt"  # Without torch's, so that pip leaves the linked one alone.
    pins.write_text(re.sub(r"(?m)^torch==.*", "", (ROOT / "constraints.txt").read_text()))

    def install(source):
        run(*pip, "install", "--no-compile", "-c", pins, source)
        (package,) = programs.parent.glob("lib/*/site-packages/pytest_graphsnap")
        return {file.relative_to(package): file.read_bytes() for file in package.rglob("*.*")}

    from_git = install(url)
    run(*pip, "uninstall", "-y", "pytest-graphsnap")
    assert install(wheel) == from_git and Path("py.typed") in from_git
    project = tmp_path / "project"
    project.mkdir()
    (project / "test_it.py").write_text(TEST)
    stored = "__graphs__/test_it/test_it.gsnap"
    before, after = ({"PATH": os.defpath, "GELU": kind} for kind in ("none", "tanh"))
    run(programs / "pytest", "--snapshot-update", cwd=project, env=before)
    assert "graph changed" in run(programs / "pytest", code=1, cwd=project, env=after)
    command = (programs / "graphsnap", "diff", stored, f"{stored}.new", "-o", "report.html")
    run(*command, code=1, cwd=project, env=after)
    assert "tanh" in (project / "report.html").read_text()
