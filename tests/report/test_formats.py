"""Markdown, JSON and GitHub's annotations."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from pytest_graphsnap import GraphsnapError
from pytest_graphsnap.report.formats import documents, github, markdown
from pytest_graphsnap.report.schema import Part
from pytest_graphsnap.store.output import add_to_summary
from tests.cli.helpers import ODD, net
from tests.report.records import changed, odd_records

JSON_MANUAL = Path(__file__).parents[2] / "docs/json.md"


@pytest.fixture(scope="module")
def record():
    return changed(net(), net(approximate="tanh"))


def copies(record, number):
    return [replace(record, path=f"é{index}.gsnap") for index in range(number)]


def test_markdown(record):
    text = markdown.render([record])
    assert text.startswith(
        "## Model graphs: the gate fails on 1 snapshot\n\n1 changed\n\n### `test_net.gsnap`\n\n"
        "Changed, **fails**: `graph changed: 1 change in 3 layers (compute); "
    )
    assert "**compute** in `layers.{0..2}.act`\n\n```diff\n- act = F.gelu(up)\n+ act" in text


def test_users_text_is_only_ever_code_in_markdown():
    blocks = MarkdownIt("commonmark").parse(markdown.render(odd_records()))
    tokens = [token for block in blocks for token in block.children or [block]]
    assert {t.type for t in tokens if re.search("<img|@all|::error", t.content)} == {
        "code_inline",
        "fence",
    }
    assert not [token for token in tokens if token.type.startswith(("html", "link", "image"))]


def test_markdown_fits_its_limit_and_says_what_it_leaves_out(record):
    text = markdown.render([replace(copy, status="removed") for copy in copies(record, 1000)])
    assert len(text.encode()) <= 65_536
    left = re.search(r"Not shown: (\d+) more snapshots", text)
    assert text.count("### `") + int(left[1]) == 1000


def test_the_summary_keeps_what_is_there_and_stays_within_a_mebibyte(record, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("x" * (2**20 - 5000))
    add_to_summary(summary, copies(record, 100))
    assert summary.stat().st_size <= 2**20
    assert "x\n## Model graphs" in summary.read_text()
    summary.write_text("x" * (2**20 - 10))
    with pytest.raises(GraphsnapError, match="summary is full"):
        add_to_summary(summary, [record])


def test_the_manuals_json_is_what_is_written(record):
    example = re.search(r"```json\n(.*?)```", JSON_MANUAL.read_text(), re.DOTALL)[1]
    assert json.loads(documents.render([record], "json")) == json.loads(example)


def test_the_manual_has_every_json_field(record):
    rows = set(re.findall(r"^\| `(\w+)`", JSON_MANUAL.read_text(), re.MULTILINE))
    (written,) = json.loads(documents.render([record], "json"))["snapshots"]
    assert {*written, *written["changes"][0]} <= rows


def test_json_keeps_text_exactly_and_has_no_page():
    error, found = json.loads(documents.render(odd_records(pages=True), "json"))["snapshots"]
    assert error["summary"] == found["test"] == found["changes"][0]["modules"][0] == ODD
    assert "page" not in found


def test_an_annotation_is_one_line_with_three_properties():
    commands = github.commands(odd_records(), Path.cwd())
    assert len(commands) == 2
    for command in commands:
        assert command.isprintable()
        properties = re.fullmatch(r"::error ([^:]*)::.*", command)[1].split(",")
        assert [text.partition("=")[0] for text in properties] == ["file", "line", "title"]
        assert "100%25%2C" in properties[0]


def test_one_change_in_many_tests_is_one_annotation(record):
    change = replace(record.changes[0], source=("model.py", 7))
    (command,) = github.commands(copies(replace(record, changes=(change,)), 30), Path.cwd())
    assert command.startswith("::error file=model.py,line=7,title=graph changed%3A layers.")
    assert "and 29 more%0A- act = F.gelu(up)%0A+ act" in command


def test_annotations_keep_to_githubs_limits(record):
    change = replace(record.changes[0], parts=(Part(record.changes[0].lines * 500),))
    commands = github.commands(copies(replace(record, changes=(change,)), 30), Path.cwd())
    assert len(commands) == 10
    assert commands[-1] == "::error title=graphsnap::21 more changes; see the job summary"
    assert len(commands[0].split("::")[2].replace("%0A", "\n")) <= 4096
