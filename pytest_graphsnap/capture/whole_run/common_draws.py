"""Gives two revisions the same random numbers, whatever their seeds and their order of drawing.

Each draw gets a seed of its own, made from what is drawn: "the second normal draw of 64 elements in
step 3". A generator that is put back into an earlier state repeats its draw, as it would without
us. Activation checkpointing needs that, and a program that seeds in every step still shows it.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import random
import sys
import threading
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..pytorch import frames, private
from ..pytorch.patch_table import Target, Wrapper, patched

#: The kernels that all of torch's random functions end in.
_KERNELS = (
    "uniform_ normal_ normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor random_ "
    "random_.from random_.to bernoulli_.float bernoulli_.Tensor bernoulli.out exponential_ cauchy_ "
    "geometric_ log_normal_ multinomial randperm.generator_out poisson binomial _standard_gamma "
    "_sample_dirichlet native_dropout"
).split()
_SHUFFLE = "randperm"
#: How many generator states, and how many seeds of the program's, are remembered.
_MOST_STATES, _MOST_SEEDS = 4_096, 64


class _Thread(threading.local):
    drawing = False
    #: A checksum of the indices of the batch that a data loader is making.
    batch: int | None = None


class CommonDraws:
    def __init__(self, seed: int, purpose: Callable[[torch.Tensor | None], Hashable]) -> None:
        """`purpose` is given a draw's first tensor. Draws for each purpose are counted apart."""
        self._seed, self._purpose, self._thread = seed, purpose, _Thread()
        self._counts: Counter[Hashable] = Counter()
        self._shuffles: Counter[Hashable] = Counter()
        self._repeats: dict[Hashable, int] = {}
        self._seeds: dict[tuple[str, int], int] = {}
        self._step, self._seeded_by_program = 0, False
        numpy = sys.modules.get("numpy")
        #: The global generators of Python and NumPy: their own `seed`, and how to save and restore.
        self._globals: list[tuple[Any, Any, Any]] = [
            (random.seed, random.getstate, random.setstate)
        ]
        if numpy:
            self._globals += [(numpy.random.seed, numpy.random.get_state, numpy.random.set_state)]

    def begin_step(self, step: int) -> None:
        self._step = step
        self._counts.clear()

    def begin_test(self) -> None:
        """Forget all draws, since which tests a process runs before this one may differ."""
        self._step = 0
        for table in self._counts, self._shuffles, self._repeats, self._seeds:
            table.clear()
        for seed, _, _ in self._globals:
            seed(self._seed)

    @contextmanager
    def steering(self) -> Iterator[None]:
        wrappers: dict[Target, Wrapper] = {
            Target.PYTHON_SEED: partial(self._seeding, "python"),
            Target.NUMPY_SEED: partial(self._seeding, "numpy"),
            Target.NUMPY_GENERATOR: partial(self._seeding, "generator"),
            Target.PYTHON_SHUFFLE: partial(self._shuffling, random.random),
            Target.FETCH_BATCH: self._fetching,
        }
        if numpy := sys.modules.get("numpy"):
            wrappers[Target.NUMPY_SHUFFLE] = partial(self._shuffling, numpy.random.random)
            wrappers[Target.NUMPY_PERMUTATION] = partial(self._permuting, numpy)
        with private.overriding_kernels() as library, patched(wrappers):
            with warnings.catch_warnings(action="ignore"):
                for device in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
                    for name in _KERNELS:
                        real = torch.library.get_kernel(f"aten::{name}", device)
                        kernel = partial(self._draw, name.partition(".")[0], real)
                        library.impl(name, kernel, device, with_keyset=True, allow_override=True)
            yield

    def _draw(self, name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one of torch's kernels from the draw's own seed, and move its generator on."""
        with private.no_torch_function():
            if self._thread.drawing:
                return kernel.call_boxed(keys, *args, **kwargs)
            given = (*args, *kwargs.values())
            tensor = next(each for each in given if isinstance(each, torch.Tensor))
            generators = (each for each in given if isinstance(each, torch.Generator))
            generator = next(generators, None) or _default_generator(tensor.device)
            size = args[0] if name == _SHUFFLE else tensor.numel()
            with self.natively():
                state = generator.get_state()
                label = hash(ctypes.string_at(state.data_ptr(), state.numel()))
                seed = self._seed_for(name, size, label, generator.initial_seed(), tensor)
                generator.manual_seed(seed)
                try:
                    return kernel.call_boxed(keys, *args, **kwargs)
                finally:
                    generator.set_state(state)
                    torch.empty((), device=generator.device).uniform_(generator=generator)

    @contextmanager
    def natively(self) -> Iterator[None]:
        """Draw from the generators as they are."""
        self._thread.drawing = True
        try:
            with private.no_dispatch_mode():
                yield
        finally:
            self._thread.drawing = False

    def _seed_for(
        self, name: str, size: int, state: Hashable, own_seed: int, tensor: torch.Tensor | None
    ) -> int:
        """Return a hash of what is drawn, and of how often that has been drawn.

        A generator `state` that was seen before gets its earlier seed. Ranks and child processes
        mix in `own_seed`, from which their generator started.
        """
        batch = self._thread.batch
        if (seed := self._repeats.get((name, size, state, batch))) is not None:
            return seed
        if batch is not None:
            kind: Hashable = (name, size, batch)
        elif name == _SHUFFLE:  # Workers fetch ahead, so a loader shuffles in an earlier step.
            kind = (name, size)
        else:
            kind = (name, size, self._step, self._purpose(tensor))
        counts = self._shuffles if name == _SHUFFLE and batch is None else self._counts
        counts[kind] += 1
        # Only their seeds tell ranks and child processes apart.
        apart = own_seed if _is_one_of_several() and (batch is None or _is_a_rank()) else 0
        seed = zlib.crc32(repr((kind, counts[kind], apart)).encode())
        if len(self._repeats) == _MOST_STATES:
            del self._repeats[next(iter(self._repeats))]
        self._repeats[name, size, state, batch] = seed
        return seed

    def _seeding(self, library: str, real: Any) -> Any:
        """Wrap a library's `seed`, so that the number which the program gives does not matter.

        Its n-th distinct `int` becomes our seed plus n, until `_MOST_SEEDS` are known. Workers and
        ranks keep their own. In any process, no seed would mean the system's entropy, so a common
        one takes its place.
        """

        def seeding(*args: Any, **kwargs: Any) -> Any:
            given = [*args, *kwargs.values(), None][0]
            if _is_one_of_several() or self._thread.batch is not None:
                self._seeded_by_program |= not frames.called_by_torch()
            elif type(given) is int and len(self._seeds) < _MOST_SEEDS:
                known = sum(each == library for each, _ in self._seeds)
                return real(self._seeds.setdefault((library, given), self._seed + known))
            if given is None:
                return real(self._seed_for(library, 0, object(), torch.initial_seed(), None))
            return real(*args, **kwargs)

        return seeding

    def _shuffling(self, draw: Callable[[], float], real: Any) -> Any:
        """Wrap a `shuffle`, so that it gives the order that `torch.randperm` would."""

        def shuffle(x: Any) -> None:
            items = x  # The real functions call it `x`.
            is_array = type(items).__module__ == "numpy"
            if not (is_array or type(items) is list):
                return real(items)  # type: ignore[no-any-return]
            state = draw()  # It stands for the generator's state, and moves that on.
            seed = self._seed_for(_SHUFFLE, len(items), state, hash(state), None)
            with private.no_torch_function(), self.natively():
                generator = torch.Generator().manual_seed(seed)
                order = torch.randperm(len(items), generator=generator, device="cpu").tolist()
            items[:] = items[order] if is_array else [items[at] for at in order]

        return shuffle

    def _permuting(self, numpy: Any, real: Any) -> Any:
        def permutation(x: Any) -> Any:
            items = numpy.arange(x) if isinstance(x, int | numpy.integer) else numpy.array(x)
            numpy.random.shuffle(items)
            return items

        return permutation

    def _fetching(self, real: Any) -> Any:
        """Wrap the making of a batch, so that it draws the same in any worker, or in none."""

        def fetch(fetcher: Any, indices: Any) -> Any:
            worker = torch.utils.data.get_worker_info()
            if worker and (self._seeded_by_program or worker.seed != torch.initial_seed()):
                return real(fetcher, indices)  # How the program seeds its workers is compared.
            outer, counts = self._thread.batch, self._counts
            self._thread.batch = batch = zlib.crc32(repr(indices).encode())
            self._counts, states = Counter(), [save() for _, save, _ in self._globals]
            for seed, _, _ in self._globals:
                seed(batch)
            try:
                return real(fetcher, indices)
            finally:
                self._thread.batch, self._counts = outer, counts
                for (_, _, restore), state in zip(self._globals, states):
                    restore(state)

        return fetch


def _default_generator(device: torch.device) -> torch.Generator:
    on_a_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_a_gpu else torch.default_generator


def _is_a_rank() -> bool:
    in_a_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return in_a_group or os.environ.get("WORLD_SIZE", "1") != "1"


def _is_one_of_several() -> bool:
    return _is_a_rank() or multiprocessing.parent_process() is not None
