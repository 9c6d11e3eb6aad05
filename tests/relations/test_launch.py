"""The ranks of `assert_parallel`: those that do not get to the end, and what they leave behind."""

import ipaddress
import os
import signal
import tempfile
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from pytest_graphsnap import CaptureError, assert_parallel
from pytest_graphsnap.relations.parallel import launch
from pytest_graphsnap.verify.live import reference_trials
from tests.corpus.ways_to_shard import X, summed

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick_and_tidy(monkeypatch, tmp_path):
    monkeypatch.setattr(reference_trials, "_GAINS", {})
    monkeypatch.setattr(launch, "_TICK", 0.1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not list(tmp_path.glob("graphsnap*"))


def check(talk, world_size=2):
    """Each rank calls `talk` with the input and its rank, and then computes what it should."""

    def parallelize(model):
        return lambda x: (talk(x.clone(), dist.get_rank()), model(x))[1]

    assert_parallel(nn.Linear(8, 2), parallelize, X, world_size=world_size)


def in_two_groups(x, rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    summed(x, groups[rank])


def too_early(x, rank):
    work = dist.all_reduce(x, async_op=True)
    x * 2
    work.wait()


BREAKDOWNS = {
    "skipped": (
        lambda x, rank: rank or summed(x),
        "rank 0: waits in all_reduce (sum) of 192 float64 elements among ranks 0, 1",
        "rank 1: has returned",
    ),
    "other order": (
        lambda x, rank: dist.broadcast(x, 0) if rank else summed(x),
        "rank 0: calls all_reduce",
        "rank 1: calls broadcast of 192 float64 elements with root 0",
    ),
    "other size": (lambda x, rank: summed(x[rank:]), "of 192 float64", "of 144 float64"),
    "other root": (lambda x, rank: dist.broadcast(x, rank), "with root 0", "with root 1"),
    "other reduction": (
        lambda x, rank: dist.all_reduce(x, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
        "(sum)",
        "(max)",
    ),
    "other group": (in_two_groups, "(group 1)", "(group 2)"),
    "other splits": (
        lambda x, rank: dist.all_to_all_single(x.clone(), x, [2, 2], [1, 3]),
        "sends [48, 144] and expects [96, 96]",
    ),
    "both receive": (
        lambda x, rank: dist.recv(x, 1 - rank),
        "rank 0: waits in recv of 192 float64 elements from rank 1 to rank 0",
    ),
    "never received": (lambda x, rank: rank or dist.isend(x, 1), "with no answer to its send"),
    "group on one rank": (lambda x, rank: rank or dist.new_group(), "rank 0: waits in new_group"),
    "not waited for": (too_early, "does not wait for an asynchronous all_reduce", "x * 2"),
    "raised": (
        lambda x, rank: {0: 0}[rank] + summed(x),
        "rank 1 raised KeyError: 1",
        "{0: 0}[rank]",
    ),
    "died": (lambda x, rank: (summed(x), rank and os._exit(3)), "rank 1 died, with exit code 3"),
}


@pytest.mark.parametrize("name", BREAKDOWNS)
def test_a_breakdown_is_a_report_with_its_line(name):
    talk, *said = BREAKDOWNS[name]
    with pytest.raises(AssertionError) as caught:
        check(talk)
    assert [words for words in (*said, "test_launch.py:") if words not in str(caught.value)] == []


def test_calls_that_match_pass(recwarn):
    def talk(x, rank):
        dist.all_gather_object([None] * 3, "a" * rank)
        dist.gather(x, None if rank else [x.clone() for _ in range(3)])
        dist.scatter(x.clone(), None if rank else [x] * 3)
        work = dist.all_reduce(x[:2], async_op=True)
        x[2:] * 2  # Another bucket of the same buffer.
        work.wait()
        if rank == 0:
            time.sleep(20 * launch._TICK)  # The others wait for longer than in a deadlock.
            dist.send(torch.tensor(1.0, dtype=torch.float32), 1)
            dist.send(x, 2)
        elif rank == 1:
            dist.recv(torch.zeros((), dtype=torch.float32), 0)
        else:
            dist.recv(x)
        dist.barrier()

    check(talk, world_size=3)
    assert not recwarn


def test_ranks_listen_on_loopback_alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")

    def talk(x, rank):
        summed(x, dist.new_group())
        addresses = [each.laddr.ip for each in psutil.Process().net_connections()]
        assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)

    check(talk)


def test_ctrl_c_ends_the_ranks():
    def talk(x, rank):
        dist.barrier()
        os.kill(os.getppid() if rank else os.getpid(), signal.SIGINT)
        time.sleep(60)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            check(talk)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ranks_end_when_their_parent_is_killed(tmp_path):
    def talk(x, rank):
        (tmp_path / f"{os.getpid()}.pid").touch()
        dist.barrier()
        if rank:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    if not (parent := os.fork()):
        try:
            check(talk)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(parent, 0)[1]) == -signal.SIGKILL

    def is_alive(file):
        try:
            return psutil.Process(int(file.stem)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    files, deadline = list(tmp_path.glob("*.pid")), time.monotonic() + 30
    while any(map(is_alive, files)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(files) == 2 and not any(map(is_alive, files))


def test_where_forks_do_not_work_the_job_is_pickled(project):
    """This is how a machine with a GPU does it. Here it is also under xdist."""
    project.write(
        "tests/test_served.py",
        """
        import os, pytest, torch
        from pytest_graphsnap import assert_parallel
        from pytest_graphsnap.verify.live import reference_trials

        class Net(torch.nn.Linear):
            pass

        def test_it(monkeypatch):
            monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
            monkeypatch.setattr(reference_trials, "_GAINS", {})
            here = os.getpid()

            def parallelize(model, factor=1):
                assert os.getppid() != here
                return lambda x: model(x) * factor

            arguments = {"inputs": torch.ones(2, 2), "world_size": 2, "backward": True}
            assert_parallel(Net(2, 2), parallelize, **arguments)
            with pytest.raises(AssertionError, match=r"(?s)2 times.*test_served.py:.*factor"):
                assert_parallel(Net(2, 2), lambda model: parallelize(model, 2), **arguments)
        """.removeprefix("\n"),
    )
    project.spawn("-n1", "--import-mode=importlib").assert_outcomes(passed=1)


def test_a_job_that_cannot_be_pickled(monkeypatch):
    monkeypatch.setattr(launch, "start_method", lambda: "spawn")
    lock = threading.Lock()
    with pytest.raises(CaptureError, match="Make such objects inside `parallelize`"):
        check(lambda x, rank: lock)
