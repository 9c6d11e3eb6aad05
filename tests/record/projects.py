"""A small project that knows nothing of us."""

import sys

from tests.cli.helpers import commit, git, write

PYTHON = sys.executable
NET = """from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 8), nn.{}(), nn.Linear(8, 2))
"""
SCRIPT = """import torch
from net import build

model = build()
for _ in range(3):
    model(torch.randn(4, 8))
"""


def committed(files):
    git("init", "-b", "main")
    for name, text in files.items():
        write(name, text)
    commit()
