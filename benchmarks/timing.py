"""Ways to measure that every benchmark shares."""

import gc
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Pair(NamedTuple):
    first: float
    second: float
    ratio: float


def cpu_seconds(work: Callable[[], object], runs: int = 3) -> float:
    """The least CPU time of some runs, which is what other load on the machine disturbs least."""
    return min(interleaved([work], runs))


def interleaved(works: list[Callable[[], object]], runs: int) -> list[float]:
    """The least CPU time of each, taking turns so that all meet the same conditions."""
    best = [float("inf")] * len(works)
    for _ in range(runs):
        for at, work in enumerate(works):
            gc.collect()
            best[at] = min(best[at], _once(work))
    return best


def paired(
    first: Callable[[], object], second: Callable[[], object], rounds: int, runs: int = 1
) -> Pair:
    """Medians over rounds that run both, for a machine whose speed changes between rounds.

    In a round, each counts by the least of `runs` in a row.
    """
    seconds = [[min(map(_once, [work] * runs)) for work in (first, second)] for _ in range(rounds)]
    return Pair(*map(median, zip(*seconds)), median(a / b for a, b in seconds))


def _once(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def command_seconds(command: list[str], folder: Path, codes: tuple[int, ...] = (0,)) -> float:
    """The CPU time of a command and its children. It must exit with one of `codes`."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode in codes, done.stdout + done.stderr
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def in_new_process(module: str, *arguments: str) -> str:
    """Peak memory never goes down again, so each figure needs a process of its own."""
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def peak_megabytes() -> float:
    """Linux only. Unlike getrusage, this does not start from the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def row(label: str, value: float, target: str, met: bool, unit: str = "x") -> bool:
    print(f"{label:<66}{value:>8.2f}{unit:<4} target {target:<8}{'' if met else 'MISSED'}")
    return met
