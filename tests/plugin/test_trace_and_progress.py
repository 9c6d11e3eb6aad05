import subprocess
import sys
from pathlib import Path

TEST = """
    import os, time, pytest, torch

    @pytest.mark.parametrize("name", ["a/b"])
    def test_it(graph_snapshot, name):
        model = torch.nn.LayerNorm(4, float(os.environ.get("EPS", 1e-5)))
        model.register_forward_hook(lambda *_: time.sleep(float(os.environ.get("SLEEP", 0))))
        graph_snapshot(model, torch.ones(4), backward=True)
"""


def test_tlparse_shows_the_code_the_joint_graph_and_the_diff(project, monkeypatch):
    project.write("test_model.py", TEST)
    project.run("--snapshot-update").assert_outcomes(passed=1)
    monkeypatch.setenv("EPS", "0.5")
    monkeypatch.setenv("TORCH_TRACE", str(project.path / "trace"))
    project.spawn("-n", "1").assert_outcomes(failed=1)
    (log,) = (file for file in (project.path / "trace").iterdir() if file.stat().st_size)
    tlparse = Path(sys.executable).with_name("tlparse")
    subprocess.run([tlparse, log, "-o", "parsed", "--no-browser"], check=True, capture_output=True)
    found = {
        f.stem.split("_")[-2]: f.read_text() for f in project.path.glob("parsed/*/graphsnap_*")
    }
    assert found["code"].startswith("# graphsnap 3") and found["diff"].startswith("graph changed")
    assert "native_layer_norm_backward" in found["joint"]


def test_nothing_is_emitted_without_torch_trace(project, monkeypatch):
    emitted = []
    monkeypatch.setattr("torch._logging.trace_structured", lambda *a, **k: emitted.append(a))
    project.write("test_model.py", TEST)
    project.run("--snapshot-update").assert_outcomes(passed=1)
    assert not emitted


def test_a_slow_capture_shows_progress_on_a_terminal_only(project, monkeypatch):
    project.write("test_model.py", TEST)
    project.write(
        "conftest.py", "from pytest_graphsnap.store import progress\nprogress.PATIENCE = 0\n"
    )
    monkeypatch.setenv("SLEEP", "0.3")
    code = "import pty, sys; pty.spawn([sys.executable, '-m', 'pytest'])"
    shown = subprocess.run(
        [sys.executable, "-c", code], input=b"", capture_output=True, timeout=120
    ).stdout
    assert b" recording __graphs__/test_model/" in shown
    assert "recording" not in project.spawn().stdout.str()
