"""Files just within the limits are compared and reported in 1 GB. Needs Linux."""

import os
import resource
import subprocess
import sys
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from pytest_graphsnap import SnapshotError
from pytest_graphsnap.text import limits
from pytest_graphsnap.text.parse import parse

from .timing import row

CAP = 1_000_000 * 1024
COMMAND = (sys.executable, "-c", "from pytest_graphsnap.cli.main import main; main()")


def snapshot(body: str, state: str = "") -> str:
    head = f'# graphsnap 2\nimport torch\nSTATE = {{{state}}}\ndef forward(self, x: "f32[2]"):\n'
    return f'{head}    {body}\n    return x\n__all__ = ["forward"]\n'


def loop(times: int, statement: str) -> str:
    return f"for i in range({times}):\n        {statement}"


def chain(count: int, n: int) -> str:
    return snapshot(loop(count, f'x: "f32[2]" = torch.mul(x, {n})'))


def layers(count: int, n: int) -> str:
    step = f'x: "f32[2] @ {{i}}" = torch.add(x, self[i].w, alpha={n})'
    return snapshot(loop(count, step), f'"{{0..{count - 1}}}.w": "param f32[2]"')


def named_modules(count: int, n: int) -> str:
    return snapshot(loop(count, f'x: "f32[2] @ m{{i}}" = torch.mul(x, {n})'))


def tensors(count: int, n: int) -> str:
    return snapshot('""', f'"w{{1..{count}}}": "param f32[{n}]"')


def constants(count: int, n: int) -> str:
    values = ", ".join([f"{n}.5"] * 256)
    state = f'"{{0..{count - 1}}}.c": "const f32[256] values [{values}]"'
    return snapshot(loop(count, 'x: "f32[2]" = torch.add(x, self[i].c)'), state)


def deep_paths(count: int, n: int) -> str:
    path = ".".join(["a"] * (limits.MAX_DEPTH - 1))
    return snapshot(loop(count, f'x: "f32[2] @ {path}.{{i}}" = torch.mul(x, {n})'))


def deep_tensors(count: int, n: int) -> str:
    path = ".".join(["module"] * (limits.MAX_DEPTH - 1))
    return snapshot('""', f'"{{1..{count}}}.{path}": "param f32[{n}]"')


def one_long_list(count: int, n: int) -> str:
    return snapshot(f'x: "f32[2]" = torch.cat([x for i in range({count})], dim={n})')


def many_arguments(count: int, n: int) -> str:
    return snapshot(loop(count, f'x: "f32[2]" = torch.stack([x for i in range(20)], dim={n})'))


def long_file(count: int, n: int) -> str:
    return snapshot("\n    ".join(f'x: "f32[2]" = torch.mul(x, {at}{n})' for at in range(1, count)))


def long_file_evaluated(count: int, n: int) -> str:
    """Few enough lines change for torch to be loaded, and too many to be set aside."""
    numbers = (f"{at}{n if at % 25 == 1 else 0}" for at in range(1, count))
    return snapshot("\n    ".join(f'x: "f32[2]" = torch.mul(x, {number})' for number in numbers))


def layers_evaluated(count: int, n: int) -> str:
    edit = f'x: "f32[2]" = torch.mul(x, {n})'
    steps = loop(count, 'x: "f32[2] @ {i}" = torch.add(x, self[i].w)')
    return snapshot(f"{edit}\n    {steps}\n    {edit}", f'"{{0..{count - 1}}}.w": "param f32[2]"')


#: Each takes how many parts it has, and a number that changes all or some of them.
Shape = Callable[[int, int], str]
SHAPES: tuple[Shape, ...] = (
    chain, layers, named_modules, tensors, constants, deep_paths, deep_tensors, one_long_list,
    many_arguments, long_file, long_file_evaluated, layers_evaluated,
)  # fmt: skip


def largest(shape: Shape, shrunk: int = 100) -> int:
    """Find the most parts that are let in, by trying with limits that are `shrunk`."""

    def is_refused(count: int) -> bool:
        try:
            parse(shape(count, 2))
        except SnapshotError:
            return True
        return False

    small = {name: getattr(limits, name) // shrunk for name in ("MAX_SIZE", "MAX_TOKENS")}
    with patch.multiple(limits, **small):
        found = bisect_left(range(small["MAX_SIZE"] * 16), True, lo=2, key=is_refused) - 1
    count = found * shrunk
    while is_refused(count):  # Larger indices make longer paths.
        count -= count // 100
    return count


def measured(folder: Path, *words: str) -> tuple[int, float, int]:
    """Return a command's exit code, CPU seconds and peak megabytes."""
    process = subprocess.Popen(
        [*COMMAND, *words],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
    )
    _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def run() -> bool:
    met = []
    for shape in SHAPES:
        count = largest(shape)
        with TemporaryDirectory() as temporary:
            for n in (1, 2):
                Path(temporary, f"{n}.gsnap").write_text(shape(count, n + 1))
            # The HTML report does the work of every other format, and more.
            code, seconds, peak = measured(
                Path(temporary), "diff", "1.gsnap", "2.gsnap", "--format=html"
            )
        label = f"HTML diff of {shape.__name__}, {count:,} parts ({seconds:.0f} s, exit {code})"
        met.append(row(label, peak, "finishes in 1 GB", code == 1, " MB"))
    return all(met)
