"""Raw kernels, NumPy, caches outside the model, waits, and constants without values."""

import ctypes
import functools
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from pytest_graphsnap import capture, diff, fake_world, weightless
from tests.support import Net, both, compared, floats, parse, replay

X = floats(2, 4)


def double(source, target):
    read, write = ((ctypes.c_float * 8).from_address(t.data_ptr()) for t in (source, target))
    write[:] = [2 * value for value in read]
    return target


KERNELS = {
    "removed": lambda new: lambda x: x.sin() if new else double(h := x.sin(), h),
    "other source": lambda new: lambda x: double(x.cos() if new else x.sin(), torch.empty(2, 4)),
    "other target": lambda new: lambda x: (double(*[a := x + 1, x * 2][:: 1 - 2 * new]), a)[1],
    "by storage": lambda new: (
        lambda x: double((x.cos() if new else x.sin()).untyped_storage(), torch.empty(2, 4))
    ),
    "twice": lambda new: lambda x: double(h := double(x, x) + 1, h) if new else double(x, x) + 1,
    "on an input": lambda new: lambda x: (new or double(x, x), x + 1)[1],
}


@pytest.mark.parametrize("edit", KERNELS)
def test_a_change_around_a_raw_kernel_fails(edit):
    assert both(KERNELS[edit], X)
    assert "addresses" in capture(KERNELS[edit](False), X).gaps[0].reason
    assert torch.equal(X, floats(2, 4))


def test_a_raw_kernel_in_a_backward_pass_is_seen():
    def build(new):
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, g: g + 0 if new else double(h := g + 0, h))

        return Net(lambda m, x: Twice.apply(m.proj(x)).sin(), proj=nn.Linear(4, 4))

    assert "gradient" in both(build, X, backward=True).kinds


def test_addresses_that_are_only_compared_launch_nothing():
    def checked(x):
        h = x.sin()
        assert h.data_ptr() != x.data_ptr() and len({h.data_ptr(), x.data_ptr()}) == 2
        return h

    assert capture(checked, X).code == capture(lambda x: x.sin(), X).code


def test_an_address_is_no_launch_if_only_its_alignment_is_tested():
    def tested(x):
        return (x.clone() if x.data_ptr() % 4 else x).sin()

    def launched(x):
        address = x.data_ptr()
        assert address % 4 == 0
        ctypes.string_at(address, 4)
        return x.sin()

    assert capture(tested, X).code == capture(lambda x: x.sin(), X).code
    assert "addresses" in capture(launched, X).gaps[0].reason


def test_what_feeds_an_extension_is_kept():
    def build(new):
        def call(x):
            x.cos() if new else x.sin()  # An extension would read this, and fill the other.
            return torch.empty_like(x) + 1

        return call

    assert both(build, X)
    assert "filled out of sight" in capture(build(False), X).gaps[0].reason
    assert not capture(lambda x: torch.empty_like(x).copy_(x), X).gaps


def test_a_returned_empty_tensor_is_a_gap_only_if_something_filled_it():
    def filled(x):
        out = torch.empty_like(x)
        thread = threading.Thread(target=lambda: out.numpy().fill(0))
        thread.start()
        thread.join()
        return out

    assert "filled out of sight" in capture(filled, X).gaps[0].reason
    assert not capture(lambda x: (x + 1, torch.empty_like(x)), X).gaps


@pytest.mark.parametrize(
    "leaves", [lambda x: x.numpy().copy(), lambda x: torch.arange(3.0).numpy()]
)
def test_a_table_from_numpy_is_a_constant_whatever_left_before(leaves):
    def build(new):
        return lambda x: (leaves(x), x * torch.from_numpy(np.float32([9, 5, 3, new])))[1]

    assert both(build, X)
    torch.testing.assert_close(replay(capture(build(0), X))(None, X), build(0)(X))


@pytest.mark.parametrize("through", [np.tanh, np.argsort, lambda a: a > 50, lambda a: abs(a) < 0.5])
def test_a_round_trip_stays_a_gap(through):
    def call(x):
        return x * torch.from_numpy(through(x.numpy()))

    assert capture(call, X).code == capture(call, floats(2, 4, seed=2)).code


@pytest.mark.parametrize("kept", ["lru_cache", "dict"])
@pytest.mark.parametrize("size", [4, 80])
def test_a_cache_outside_the_model_needs_no_warmup(kept, size):
    def build(offset=0):
        def mask(n):
            table = torch.zeros(n, n)
            table[0] = torch.rand(n, generator=torch.Generator().manual_seed(0))
            return table.add_(1).triu_(offset)

        cache, cached = {}, functools.lru_cache(mask)
        if kept == "lru_cache":
            return lambda x: x + cached(len(x))
        return lambda x: x + (cache.get(len(x)) or cache.setdefault(len(x), [mask(len(x))]))[0]

    x, model = floats(size, size), build()
    cold, warm = capture(model, x), capture(model, x)
    assert cold.code == warm.code
    assert diff(cold, capture(build(1), x))


def test_a_model_that_fills_no_cache_runs_once():
    seen = []
    capture(lambda x: seen.append(x * 2) or x + torch.ones(4), X)
    assert len(seen) == 1


@pytest.mark.parametrize("when", ["never", "late", "overlapped"])
def test_a_collective_must_be_waited_for_before_its_result_is_read(when):
    def record(when):
        def run(x):
            y = x * 2
            work = dist.all_reduce(y, async_op=when != "at once")
            other = x.sin()
            if when == "overlapped":
                work.wait()
            total = y.view(-1) + 1
            if when == "late":
                work.wait()
            return total, other

        with fake_world(2):
            return capture(run, X)

    kinds = diff(parse(record("at once").code), record(when)).kinds
    assert set(kinds) == (set() if when == "overlapped" else {"sharding"})


BESIDE = {
    "factory": lambda weight, fill: torch.full((4,), fill, device=weight.device),
    "to": lambda weight, fill: torch.full((4,), fill).to(weight.device),
    "like": lambda weight, fill: torch.full((4,), fill).to(weight),
    "new": lambda weight, fill: weight.new_full((4,), fill),
    "full_like": lambda weight, fill: torch.full_like(weight[0], fill),
}


@pytest.mark.parametrize("way", BESIDE)
def test_weightless_keeps_a_buffer_on_the_device_of_a_weight_real(way):
    def build(fill):
        model = Net(lambda m, x: m.proj(x) + m.mask, proj=nn.Linear(4, 4))
        model.register_buffer("mask", BESIDE[way](model.proj.weight, fill), persistent=False)
        model.scaled = nn.Parameter(model.proj.bias * model.mask)
        return model.to(model.proj.weight.device)

    with weightless():
        empty, other = build(1.0), build(2.0)
        assert torch.ones(1, device="meta").is_meta and empty.scaled.is_meta
    assert not compared(build(1.0), empty, X).changes
    assert compared(empty, other, X)


@pytest.mark.parametrize("inputs", [(), floats(4, 8)])
def test_an_export_keeps_its_ranges(inputs):
    def export(name="batch", **bounds):
        shapes = ({0: torch.export.Dim(name, **bounds)},) if name else None
        program = torch.export.export(nn.Linear(8, 8), (floats(4, 8),), dynamic_shapes=shapes)
        return parse(capture(program, inputs).code)

    stored = export(max=64)
    assert not diff(stored, export("rows", max=64)).changes
    assert diff(stored, export(max=32)) and diff(stored, export(None))
