"""Follows each page of the manual in an empty project, as a reader would."""

import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from pytest_graphsnap.cli.main import main
from tests.cli.helpers import git, net

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|toml|diff|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def page_name(page):
    return page.name


def apply(project, block):
    for before, after in re.findall(r"^-(.*)\n\+(.*)$", block, re.MULTILINE):
        (file,) = (file for file in project.path.glob("*.py") if before in file.read_text())
        project.edit(file.name, before, after)


def run(project, command):
    program, *arguments = shlex.split(command)
    if program == "cat":
        return 0, Path(*arguments).read_text()
    if program == "git":
        return 0, git(*arguments)
    if program == "graphsnap":
        words = [sys.executable if word == "python" else word for word in arguments]
        result = CliRunner().invoke(main, words)
        return result.exit_code, result.output
    assert program == "pytest"
    result = project.run("--import-mode=importlib", *arguments)
    return result.ret, result.stdout.str()


def follow(project, block):
    for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        code, printed = run(project, command)
        assert code == bool(
            re.match(r"=== .*changed|graph changed|\.\.\.(not equivalent|broken law)", shown)
            or re.match(r".* (differ from one device's|do not match)", shown)
        ), printed
        # Lines that stand apart in pytest's summary may have others between them.
        joint = r"\n(?s:.*?)" if "--snapshot-update" in command else r"\n"
        lines = (re.escape(line).replace(r"\.\.\.", "(?s:.*?)") for line in shown.splitlines())
        assert re.search(joint.join(lines), printed), printed


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=page_name)
def test_the_examples_do_what_the_page_says(project, monkeypatch, page):
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # A recording would be named after this test.
    project.write("test_net.gsnap", net())  # What docs/ci.md shows.
    namespace = {}
    for language, block in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", block):
            project.write(named[1], block)
            assert language == "python" or tomllib.loads(block)
        elif language == "python":
            exec(block, namespace)
        else:
            {"diff": apply, "console": follow}[language](project, block)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
