"""Starts the ranks of one trial, listens to them, and ends them.

Ranks are forks of this process, which take milliseconds and have its closures and patches. Where
a fork would not work, they are forks of a clean server process, and get their job by cloudpickle.
"""

from __future__ import annotations

import importlib
import io
import ipaddress
import marshal
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection, wait
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import psutil
import torch
import torch._dynamo  # DTensor and optimizers import it, and each rank would do so anew.
import torch.distributed as dist

from ...capture.pytorch import frames, private
from ...errors import CaptureError
from ...verify.live.places import Frame
from ...verify.live.trace import user_stack
from .call_log import CallLog
from .rank_findings import Broken, Call, Deadlock, Died, RankError, Standstill, Unwaited
from .rank_run import Job, RankResult, RankRun

__tracebackhide__ = True
#: Each rank looks at itself so often, in seconds. It is idle if it used under a tenth of that.
_TICK = 0.25
#: For how many ticks all ranks have to be idle inside torch, before that is a deadlock.
_PATIENCE = 10


class _Busy:
    """The message of a rank that is at work."""


def run_ranks(job: Job, world_size: int) -> list[RankResult]:
    """Return each rank's result, or raise `Broken`. No rank or file outlives the call."""
    method = start_method()
    context: Any = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload([__name__])
    given = job if method == "fork" else _pickled(job)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="graphsnap-ranks-"))
        ranks = {}
        for rank in range(world_size):
            reader, writer = map(stack.enter_context, context.Pipe(duplex=False))
            process = context.Process(target=_main, args=(given, rank, world_size, folder, writer))
            stack.enter_context(_running(process))
            writer.close()
            ranks[reader] = process
        results = _Supervisor(ranks).results()
    for name in results[0].imported if method == "fork" else ():  # The next forks will have them.
        with suppress(ImportError), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)
    return results


def start_method() -> str:
    """Return "fork" if autograd runs in a fork, which it may not beside an accelerator."""
    if sys.platform == "linux" and not torch.accelerator.is_available():
        probe = multiprocessing.get_context("fork").Process(target=_try_autograd)
        with _running(probe):
            probe.join()
            if probe.exitcode == 0:
                return "fork"
    return "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"


def _try_autograd() -> None:
    with suppress(RuntimeError), torch.inference_mode(False):
        torch.ones((), requires_grad=True).backward()
        os._exit(0)
    os._exit(1)


@contextmanager
def _running(process: Any) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of a fork while there are threads.
            process.start()
        yield
    finally:
        if process.pid is not None:
            process.kill()
            process.join()
            process.close()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file name of a function's code, which cloudpickle drops and reports need."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(job: Job) -> bytes:
    """Pickle a job, along with the test modules that only pytest can import."""
    with ExitStack() as stack:
        for module in set(filter(_needs_pytest, list(sys.modules.values()))):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(buffer := io.BytesIO()).dump(job)
            return buffer.getvalue()
        except Exception as error:
            raise CaptureError(
                f"on this machine the model and `parallelize` are pickled for the ranks, and that "
                f"failed: {error}. Make such objects inside `parallelize`. On Linux, hiding the "
                "GPUs with CUDA_VISIBLE_DEVICES= lets the ranks be forked instead."
            ) from error


def _needs_pytest(module: Any) -> bool:
    loader = vars(module).get("__loader__") if type(module) is ModuleType else None
    if type(loader).__name__ != "AssertionRewritingHook" or frames.is_ours(module.__file__):
        return False
    return not PathFinder.find_spec(module.__name__.partition(".")[0])


class _Supervisor:
    """Follows the ranks' messages until each has ended, or none can go on."""

    def __init__(self, ranks: dict[Connection, Any]) -> None:
        self._readers, self._processes = list(ranks), list(ranks.values())
        self._log = CallLog()
        self._ended: dict[int, RankResult | RankError | Died] = {}
        #: What each rank has said while idle, since any rank last did something.
        self._idle: dict[int, list[Standstill]] = {}

    def results(self) -> list[RankResult]:
        ranks = range(len(self._readers))
        while not all(map(self._is_still, ranks)):
            running = [self._readers[rank] for rank in ranks if rank not in self._ended]
            for reader in wait(running):
                self._hear(self._readers.index(reader))  # type: ignore[arg-type]
        ends = [self._ended.get(rank) for rank in ranks]
        for end in ends:
            if isinstance(end, Died):  # The others' errors only say that it is gone.
                raise Broken(end)
        if errors := [end for end in ends if isinstance(end, RankError)]:
            alike = tuple(each.ranks[0] for each in errors if each.error == errors[0].error)
            raise Broken(RankError(alike, errors[0].error, errors[0].traceback))
        if None in ends or any(map(self._log.unanswered, ranks)):
            raise Broken(Deadlock(tuple(map(self._standstill, ranks))))
        return [end for end in ends if isinstance(end, RankResult)]

    def _hear(self, rank: int) -> None:
        try:
            message = pickle.loads(self._readers[rank].recv_bytes())
        except (EOFError, OSError):
            self._processes[rank].join(1)
            message = Died(rank, self._processes[rank].exitcode, self._log.last(rank))
        if isinstance(message, Standstill):
            self._idle.setdefault(rank, []).append(message)
            return
        self._idle.clear()
        if isinstance(message, CaptureError):
            raise message
        if isinstance(message, Unwaited):
            raise Broken(message)
        if isinstance(message, Call) and (conflict := self._log.add(message)):
            raise Broken(conflict)
        if isinstance(message, RankResult | RankError | Died):
            self._ended[rank] = message

    def _is_still(self, rank: int) -> bool:
        idle = len(self._idle.get(rank, ())) >= _PATIENCE
        return rank in self._ended or self._log.is_blocked(rank) or idle

    def _standstill(self, rank: int) -> Standstill:
        call, last = self._log.unanswered(rank), self._log.last(rank)
        if rank in self._ended:
            return Standstill(rank, unanswered=call)
        if last and self._log.is_blocked(rank):
            return Standstill(rank, last.kind, last.stack, last)
        idle = self._idle[rank][-1]
        return Standstill(rank, idle.function, idle.stack, call)


# In a rank's process.


def _main(job: Job | bytes, rank: int, world_size: int, folder: str, writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends the ranks.
    lock, ended = threading.Lock(), threading.Event()

    def tell(message: Any) -> None:
        data = pickle.dumps(message)  # A connection's own pickler would share tensors by files.
        with lock, suppress(OSError):
            writer.send_bytes(data)

    watcher = threading.Thread(target=_watch, args=(rank, folder, tell, ended))
    watcher.start()
    end: RankResult | RankError | CaptureError
    try:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        _join(rank, world_size, folder)
        known = set(sys.modules)
        end = RankRun(pickle.loads(job) if isinstance(job, bytes) else job, tell).result()
        end.imported = [
            name for name in [*sys.modules] if name[:6] == "torch." and name not in known
        ]
    except CaptureError as error:
        end = error
    except BaseException as error:
        lines = traceback.extract_tb(error.__traceback__)
        stack = [Frame(line.filename, line.lineno or 0, line.name) for line in reversed(lines)]
        own = [frame for frame in stack if frames.is_users(frame.file)]
        # The line that raised is kept even in a library, unless we raised or called it.
        raising = [] if any(frames.is_ours(frame.file) for frame in stack[:2]) else stack[:1]
        text = f"{type(error).__name__}: {error}"
        end = RankError((rank,), text, tuple(dict.fromkeys([*raising, *own])))
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    ended.set()
    tell(end)
    watcher.join()  # The others may still be reading from this rank's sockets.


def _join(rank: int, world_size: int, folder: str) -> None:
    """Make the process group. The ranks meet in a file, and gloo listens on loopback alone."""
    numbers = {"RANK": rank, "WORLD_SIZE": world_size}
    for name, number in numbers.items():
        os.environ[name] = os.environ[f"LOCAL_{name}"] = str(number)
    os.environ["GLOO_SOCKET_IFNAME"] = _loopback()
    private.forget_process_groups()
    store = dist.FileStore(os.path.join(folder, "store"), world_size)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


def _loopback() -> str:
    """Return an interface whose first address, which gloo takes, is a loopback one."""
    for name, addresses in psutil.net_if_addrs().items():
        first = [each.address for each in addresses if each.family == socket.AF_INET][:1]
        if first and ipaddress.ip_address(first[0]).is_loopback:
            return str(name)
    raise CaptureError(
        "the ranks talk over loopback, and this machine has no such interface. Bring `lo` up."
    )


def _watch(rank: int, folder: str, tell: Callable[[Any], None], ended: threading.Event) -> None:
    """At each tick, send a `Standstill` if the rank is idle inside torch, and otherwise `_Busy`.

    A rank that waits for a slow disk is busy. If the parent is gone, end the rank and remove its
    folder.
    """
    parent: Any = multiprocessing.parent_process()
    position, used = None, time.process_time()
    while not wait([parent.sentinel], _TICK):
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        idle = position == (frame.f_code, frame.f_lasti) and time.process_time() < used + _TICK / 10
        idle = idle and psutil.Process().status() != psutil.STATUS_DISK_SLEEP
        position, used = (frame.f_code, frame.f_lasti), time.process_time()
        if not ended.is_set():
            function = frames.entered_function(frame) if idle else ""
            tell(Standstill(rank, function, user_stack(frame)) if function else _Busy())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
