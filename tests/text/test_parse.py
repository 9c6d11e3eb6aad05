"""Files as people keep them, files that are damaged, and files that are hostile."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_graphsnap import SnapshotError
from pytest_graphsnap.text.parse import preamble
from tests.support import parse
from tests.text.fuzz import SAMPLES, exercise

TEXT = (Path(__file__).parents[1] / "format1" / "language_model.gsnap").read_text()
LICENCE = "# Copyright the authors\n# =======\n# SPDX-License-Identifier: MIT\n\n"

KEPT = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + TEXT,
    "trailing spaces": TEXT.replace("\n", "  \n"),
    "no last newline": TEXT.rstrip(),
    "tabs": TEXT.replace("\n        ", "\n\t\t").replace("\n    ", "\n\t"),
    "licence": LICENCE + TEXT,
    "licence as a docstring": '"""Licence\n=======\n\nMIT"""\n' + TEXT,
    "comments": TEXT.replace("\n\n\ndef ", "  # why\n\n# größe\ndef "),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_file_as_people_keep_it_reads_the_same(name):
    assert parse(KEPT[name].encode()) == parse(TEXT)


def test_a_copy_that_powershell_redirected_reads_the_same():
    data = (LICENCE + TEXT).replace("\n", "\r\n").encode("utf-16")
    assert parse(data) == parse(TEXT) and preamble(data) == LICENCE


@pytest.mark.slow
@pytest.mark.parametrize("formatter", [["ruff", "format", "--isolated", "-"], ["black", "-q", "-"]])
def test_a_formatter_changes_nothing(formatter):
    text = (Path(__file__).parents[1] / "format1" / "training.gsnap").read_text()
    for before in (TEXT, text):
        command = [sys.executable, "-m", *formatter]
        after = subprocess.run(
            command, input=before, capture_output=True, text=True, check=True
        ).stdout
        assert after != before and parse(after) == parse(before)


def test_the_comments_above_the_version_line_are_found():
    assert preamble(KEPT["licence"].encode()) == LICENCE
    assert preamble(f"<<<<<<< HEAD\n{TEXT}".encode()) == ""


def test_a_licence_is_kept_unless_it_has_python_read_the_file_in_another_encoding():
    for kept in (
        "# -*- coding: utf-8 -*-\n" + LICENCE,
        LICENCE + "# Positional encoding: rotary\n",
    ):
        assert preamble((kept + TEXT).encode()) == kept
    assert preamble(f"#\n# coding: utf-7\n{LICENCE}{TEXT}".encode()) == ""


def program(body, rest=""):
    head = '# graphsnap 2\nimport torch\nSTATE = {}\ndef forward(self, x: "f32[2]"):\n'
    return f"{head}    {body}\n    return x\n{rest}\n__all__ = ['forward']\n"


DOUBLING = (
    "".join(
        f"def f{n}(self, x):\n    f{n + 1}(self, x)\n    f{n + 1}(self, x)\n" for n in range(40)
    )
    + "def f40(self, x):\n    torch.rand(2)\n"
)
REFUSED = {
    "conflict": (TEXT.replace("STATE", "<<<<<<< HEAD\nSTATE", 1), r":5: .*merge-conflict"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n", "git lfs pull"),
    "empty": ("", ":1: the file is empty"),
    "latin-1": (TEXT.replace("\nSTATE", "\n# größe\nSTATE").encode("latin-1"), ":5: .*not UTF-8"),
    "zeroed": (TEXT.replace("STATE", "\0" * 5, 1), ":5: the file has NUL bytes"),
    "newer": (TEXT.replace("graphsnap 1", "graphsnap 4"), "format 4.*Upgrade"),
    "no version": (TEXT.replace("# graphsnap 1", ""), "is missing"),
    "import": (program("pass", "import os"), ":7: this statement"),
    "call": (program('__import__("os").system("x")'), ":5: "),
    "undefined": (program('y: "f32[2]" = torch.exp(z)'), ":5: `z` is not defined"),
    "power": (program("for i in range(10**12): torch.rand(2)"), "limit of [\\d,]+ nodes"),
    "long loop": (program("for i in range(999999999): torch.rand(2)"), "limit of [\\d,]+ nodes"),
    "doubling": (program("f0(self, x)", DOUBLING), "limit of [\\d,]+ nodes"),
    "recursion": (program("f(self, x)", "def f(self, x):\n    f(self, x)"), "nest past the limit"),
    "nesting": (program("torch.rand(" + "[" * 100 + "]" * 100 + ")"), "nested past the limit"),
    "deep nesting": (program("x" + "[0]" * 100_000), "limit"),
    "comprehension": (
        program("torch.rand([x for i in range(99999999)])"),
        "limit of [\\d,]+ nodes",
    ),
    "state": (
        program("pass").replace("{}", '{"a.{0..99999}.{0..99999}": "param f32[1]"}'),
        "limit of [\\d,]+ nodes",
    ),
    "parts": (program('y: "((f32[1] * 99999) * 99999)" = torch.rand(2)'), "more than 1,000,000"),
    "squares": (program("n = 3\n    for i in range(99): n = n * n"), ":6: this expression"),
    "tables": (program("t = (1,)\n    for i in range(60): t = (t, t)"), ":6: .*table"),
    "formula": (program('y: "f32[width]" = torch.rand(2)'), ":5: `width` is not defined"),
    "no formula": (program('y: "f32[2] @ {+}" = torch.rand(2)'), ":5: '\\+' is not a formula"),
    "f-string": (program('keep(f"{x!r}", x)'), ":5: a string can only be filled"),
    "keywords": (program("f(self, m=1)", "def f(self, *, n):\n    n"), ":5: .*do not fit `f`"),
    "unwritable": (program(f"torch.rand(0x{'f' * 9000})", "CONDITIONS = {}"), ":4: .*limit"),
    "size": ("# graphsnap 1\n" + "#" * 2**25, "limit of 32 MiB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_gets_its_line_cause_and_remedy(name):
    text, cause = REFUSED[name]
    with pytest.raises(SnapshotError, match=cause) as caught:
        parse(text, "a.gsnap")
    assert str(caught.value).startswith("a.gsnap:") and "--snapshot-update" in str(caught.value)


def test_a_file_cut_off_anywhere_is_refused():
    for end in [*range(0, len(TEXT) - 20, 97), *range(len(TEXT) - 20, len(TEXT) - 1)]:
        with pytest.raises(SnapshotError):
            parse(TEXT[:end])


PIECES = [
    *'()[]{},:="@|.-*\n',
    "self",
    "x",
    "0",
    "-1",
    "None",
    "i",
    "torch.add",
    "f32[2]",
    "return",
]


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(SAMPLES), st.data())
def test_any_text_gives_a_graph_or_our_own_error(sample, data):
    text = sample
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        copied = data.draw(st.integers(0, len(text)))
        new = data.draw(st.sampled_from([*PIECES, text[copied : copied + 9]]) | st.text(max_size=3))
        text = text[:start] + new + text[start + data.draw(st.integers(0, 9)) :]
    outcome = exercise(text.encode(errors="replace"), sample)
    assert isinstance(outcome, SnapshotError) or outcome.startswith("graph ")
