"""Another measurement of the process gets the data that it would get alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from coverage import Coverage, CoverageData
from coverage.python import PythonFileReporter

import pytest_graphsnap

MODEL = """\
    import threading
    import other

    def forward(x, pool):
        if x == 1:
            pool.submit(other.helper, 1).result()
            thread = threading.Thread(target=elsewhere)
            thread.start(), thread.join()
        return sum(other.helper(2) for _ in range(x))

    def elsewhere():
        return other.helper(4)
"""
OTHER = "def helper(n):\n" + "".join(f"    if n == {n}:\n        return n\n" for n in range(5))
#: As a session does, it enters and leaves at different depths, with a thread that was there before.
PROGRAM = """\
    import os
    from concurrent.futures import ThreadPoolExecutor
    from contextlib import ExitStack, nullcontext
    from pytest_graphsnap.cov.tracer import Tracer
    import model, other

    def test_it():
        pool, lines, file = ThreadPoolExecutor(1), set(), os.path.realpath("model.py")
        pool.submit(other.helper, 0).result()
        tracer = os.environ["OURS"] and Tracer(frozenset([file]))
        for x in (1, 2):
            stack = ExitStack()
            stack.enter_context(tracer.tracing(lambda: True, lines) if tracer else nullcontext())
            model.forward(x, pool)
            stack.close()
        pool.submit(other.helper, 3).result()
        assert sorted(lines) == list(zip([file] * 5, range(5, 10))) * bool(tracer)
"""
RUN = "-m coverage run main.py"
WAYS = {
    "lines": ("", RUN),
    "branches and contexts": ("branch = true\ndynamic_context = test_function", RUN),
    "other files": ("omit = model.py", RUN),
    "the tracer in Python": ("timid = true\nbranch = true", RUN),
    "the tracer in Python, other files": ("timid = true\nomit = model.py", RUN),
    "sys.monitoring": ("core = sysmon", RUN),
    "a subprocess": ("", "child.py"),
    "pytest-cov": ("", "-m pytest -p pytest_cov --cov=. --cov-branch --cov-context=test"),
}


def arcs_of(data, name):
    """Under sys.monitoring, the default from Python 3.14, any trace function makes some lines
    report twice. coverage.py takes that for a jump that the code does not have, and ignores it."""
    arcs = set(data.arcs(name) or ())
    if sys.version_info >= (3, 14):
        arcs &= PythonFileReporter(name, Coverage(data_file=None, config_file=False)).arcs()
    return sorted(arcs)


def measured(folder, command, ours):
    env = {"OURS": ours, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["PYTHONPATH"] = str(Path(pytest_graphsnap.__file__).parents[1])
    if command == "child.py":
        env["COVERAGE_PROCESS_START"] = "tox.ini"
    subprocess.run([sys.executable, *command.split()], env=os.environ | env, check=True)
    found = {}
    for file in list(folder.glob(".coverage*")):
        data = CoverageData(file)
        data.read()
        for name in data.measured_files():
            if lines := data.contexts_by_lineno(name):
                contexts = {line: sorted(names) for line, names in lines.items()}
                found[Path(name).name] = contexts, arcs_of(data, name)
        file.unlink()
    return found


@pytest.mark.parametrize("way", WAYS)
def test_the_other_measurement_is_unchanged(project, way):
    settings, command = WAYS[way]
    if "sysmon" in settings and sys.version_info < (3, 12):
        pytest.skip("sys.monitoring is new in Python 3.12")
    project.write("tox.ini", f"[coverage:run]\nsource = .\n{settings}\n")
    project.write("model.py", MODEL), project.write("other.py", OTHER)
    project.write("test_it.py", PROGRAM)
    project.write("main.py", "import test_it\ntest_it.test_it()")
    project.write("child.py", "import coverage\ncoverage.process_startup()\nimport main")
    alone = measured(project.path, command, "")
    assert len(alone["other.py"][0]) == 11 and 17 in alone["test_it.py"][0]
    assert measured(project.path, command, "yes") == alone
