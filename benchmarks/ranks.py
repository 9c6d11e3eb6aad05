"""`assert_parallel` against one step under torchrun, in wall time. Needs Linux."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from .timing import row

MODEL = """
import sys, time, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), torch.randn(8, 16, 64)

def parallelize(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
"""
STEP = """
import os
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=size)
parallelize(model)(x).sum().backward()
dist.destroy_process_group()
"""
CHECKS = """
from pytest_graphsnap import assert_parallel
for _ in range(int(sys.argv[2])):
    assert_parallel(model, parallelize, x, world_size=int(sys.argv[1]), backward=True)
"""
#: With these and a file to meet in, torchrun too listens on loopback alone.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "OMP_NUM_THREADS": "1",
}


def _measured(*words: str, memory: bool = False) -> float:
    """Return a Python command's seconds, or the peak megabytes of all its processes together.

    A page that processes share is counted once.
    """
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *words], env=os.environ | ENVIRONMENT)
    while memory and process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        except psutil.Error:
            continue
        time.sleep(0.05)
    if code := process.wait():
        raise subprocess.CalledProcessError(code, words)
    return peak / 1e6 if memory else time.perf_counter() - start


def _torchrun(ranks: int, memory: bool = False) -> float:
    with TemporaryDirectory() as folder:
        (script := Path(folder, "step.py")).write_text(MODEL + STEP)
        meeting = ("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1")
        options = (*meeting, f"--rdzv-endpoint={folder}/agent", f"--nproc-per-node={ranks}")
        words = ("-m", "torch.distributed.run", *options, str(script), f"{folder}/ranks")
        return _measured(*words, memory=memory)


def _checks(ranks: int, times: int = 1, memory: bool = False) -> float:
    return _measured("-c", MODEL + CHECKS, str(ranks), str(times), memory=memory)


def run() -> bool:
    rounds = [(_torchrun(2), _checks(2), _checks(2, times=10)) for _ in range(3)]
    one, ten = (median(each[at] / each[0] for each in rounds) for at in (1, 2))
    step, check, checks = map(median, zip(*rounds))
    print(f"2 ranks: torchrun {step:.1f} s, one check {check:.1f} s, ten checks {checks:.1f} s")
    for name, measure in (("torchrun", _torchrun), ("one check", _checks)):
        print(f"8 ranks: {name} {measure(8):.1f} s, {measure(8, memory=True):,.0f} MB")
    return all(
        [
            row("a process with one check over one torchrun step, 2 ranks", one, "<= 1", one <= 1),
            row("a process with ten checks over one torchrun step", ten, "<= 5", ten <= 5),
        ]
    )
