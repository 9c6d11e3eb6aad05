"""Small models as snapshot text, throwaway git repositories, and the command."""

import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from click.testing import CliRunner
from torch import nn

from pytest_graphsnap import capture
from pytest_graphsnap.cli.main import main

FOLDER = Path("tests/__graphs__/test_model")
#: Means something in HTML, Markdown, DOT, rich's markup, a workflow command and a terminal.
ODD = '<img src=x onerror=alert(1)>&lt; ```"\\N\\" [bold]*x*[/] @all 100%,\n::error::\x1b[2J'


class Block(nn.Module):
    def __init__(self, width, approximate):
        super().__init__()
        self.up = nn.Linear(8, width)
        self.act = nn.GELU(approximate)
        self.down = nn.Linear(width, 8)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Net(nn.Module):
    def __init__(self, width=16, approximate="none", depth=3, classes=2, last=None):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, approximate) for _ in range(depth))
        self.head = nn.Linear(8, classes)
        self.last = last or nn.Identity()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.last(self.head(x))


@cache
def net(focus=None, backward=False, **options):
    return capture(Net(**options), torch.ones(2, 8), focus=focus, backward=backward).code


@cache
def conv():
    return capture(nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3)).code


@cache
def odd(approximate):
    model = nn.Sequential()
    model.add_module(ODD, nn.GELU(approximate))
    return capture(model, torch.ones(2)).code


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def graphsnap(*words, typed=None):
    environment = {"FORCE_COLOR": None, "NO_COLOR": None}
    return CliRunner(env=environment).invoke(main, list(map(str, words)), typed)


def git(*words, cwd=None):
    """Run git with no settings but these, whatever the machine's are."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", *who, *map(str, words)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit():
    git("add", "-A")
    git("commit", "--allow-empty", "-m", "Change")


def start_repository(folder, monkeypatch):
    """Commit one snapshot to main, and go to a new branch. Return the snapshot's path."""
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    git("init", "-b", "main")
    path = write(FOLDER / "test_net.gsnap", net())
    commit()
    git("switch", "-c", "feature")
    return path
