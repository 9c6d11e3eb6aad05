import multiprocessing.util
import sys
import tempfile
import textwrap

import pytest
import torch
from _pytest.pytester import SysModulesSnapshot
from hypothesis import HealthCheck, settings

torch.set_num_threads(1)
# Fixed now, since a test's own TMPDIR may be too long for the socket of a DataLoader's worker.
multiprocessing.util.get_temp_dir()

# Seeded, so that a run is repeatable. `--hypothesis-profile=deep` searches further.
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=100,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.register_profile(
    "deep", settings.get_profile("quick"), derandomize=False, max_examples=1500
)
settings.load_profile("quick")

#: Keeps the runs inside tests independent of which other plugins are installed.
QUIET = ("-p", "no:randomly", "-p", "no:hypothesispytest", "-p", "no:anyio")


def pytest_collection_modifyitems(items):
    for item in items:
        if "pytester" in item.fixturenames:  # It runs pytest again.
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _as_on_a_laptop(monkeypatch):
    for name in (
        "CI",
        "GITHUB_ACTIONS",
        "GITHUB_STEP_SUMMARY",
        "PYTEST_XDIST_WORKER",
        "FORCE_COLOR",
    ):
        monkeypatch.delenv(name, raising=False)

    def forget_only_the_project(self):
        """pytester drops every module that a run imported, but torch's cannot be imported twice."""
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            if file.startswith(tempfile.gettempdir()) and "/pytest-of-" in file:
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_only_the_project)


class Project:
    """A user's project in a temporary folder."""

    def __init__(self, pytester, monkeypatch):
        self.pytester, self.path = pytester, pytester.path
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        monkeypatch.setenv("COLUMNS", "200")
        self.write("pytest.ini", "[pytest]\n")

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")

    def edit(self, name, before, after):
        text = (self.path / name).read_text(encoding="utf-8")
        assert before in text
        (self.path / name).write_text(text.replace(before, after), encoding="utf-8")

    def run(self, *flags):
        return self.pytester.runpytest_inprocess(*QUIET, *flags)

    def spawn(self, *flags):
        return self.pytester.runpytest_subprocess(*QUIET, *flags, timeout=180)

    def snapshots(self):
        found = sorted(self.path.rglob("*.gsnap"))
        return {file.relative_to(self.path).as_posix(): file.read_bytes() for file in found}


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)
