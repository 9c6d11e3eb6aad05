"""Runs the benchmarks that are named, or all. Exits with 1 if a target is missed."""

import importlib
import logging
import platform
import sys
import warnings

import torch
import transformers

# torchlens patches torch, so it comes last.
NAMES = (
    "overhead",
    "tooling",
    "measures",
    "steps",
    "scaling",
    "rewrites",
    "vary",
    "ports",
    "recording",
    "ranks",
    "limits",
    "tracers",
)

torch.set_num_threads(1)
warnings.simplefilter("ignore")
logging.disable(logging.ERROR)
print(
    f"Python {platform.python_version()}, torch {torch.__version__}, "
    f"transformers {transformers.__version__}"
)
met = [importlib.import_module(f"benchmarks.{name}").run() for name in sys.argv[1:] or NAMES]
sys.exit(0 if all(met) else 1)
