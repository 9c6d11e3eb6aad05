"""What the command prints where a CI service or a shell reads along."""

import html
import json
import os
from types import SimpleNamespace

import click
import pytest
import torch
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.cli.main import main
from pytest_graphsnap.report.formats.logs import defused
from tests.cli.helpers import graphsnap, net, write

NAMES = ["::stop-commands::x", "  ::error::x", "a ##[error]x", "##vso[task]"]


def commands_in(text):
    return [
        line
        for line in text.splitlines()
        if line.lstrip().startswith("::") or "##[" in line or "##vso[" in line
    ]


@pytest.mark.parametrize("name", NAMES)
def test_a_modules_name_is_no_command(name):
    for side, act in ("old", nn.ReLU()), ("new", nn.Tanh()):
        model = nn.Sequential()
        model.add_module(name, nn.Sequential(nn.Linear(2, 2), act))
        write(f"{side}.gsnap", capture(model, torch.zeros(2)).code)
    runs = [("diff", "old.gsnap", "new.gsnap", "--format", f) for f in ("text", "markdown", "html")]
    shows = ("--flat", "--regions", "--format=text", "--format=dot", "--format=html")
    for words in [*runs, *(("show", "new.gsnap", option) for option in shows), ("show", name)]:
        output = graphsnap(*words).output
        assert output and not commands_in(output), words
    output = graphsnap("diff", "old.gsnap", "new.gsnap", "--format", "json").output
    assert not commands_in(output)
    assert json.loads(output)["snapshots"][0]["changes"][0]["modules"] == [f"{name}.1"]


def test_only_what_would_be_a_command_is_escaped():
    text = "a::b ## [c] x[::2]\n ::d::\n###[e]"
    assert defused(text) == "a::b ## [c] x[::2]\n \\x3a:d::\n###\\x5be]"
    assert html.unescape(defused(text, "html")) == text


def test_a_glob_of_modules_is_not_expanded_to_file_names_on_windows(monkeypatch, capsys):
    write("net.gsnap", net()), write("headings.txt", "")
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr("sys.argv", ["graphsnap", "show", "net.gsnap", "--focus", "head*"])
    main(standalone_mode=False)
    assert "head  18 parameters" in capsys.readouterr().out


def test_a_blind_spot_of_many_snapshots_is_one_line():
    code = capture(lambda x: torch.from_numpy(x.numpy() + 1).exp(), torch.ones(2)).code
    for name in "abc":
        write(f"many/{name}.gsnap", code)
    for kind in ("text", "markdown"):
        one = graphsnap("diff", "many/a.gsnap", "many/a.gsnap", "--format", kind).output
        many = graphsnap("diff", "many", "many", "--format", kind).output
        assert one.count("many/a.gsnap: gap in") == many.count("3 snapshots: gap in") > 0
        assert one.count("gap in") == many.count("gap in")
