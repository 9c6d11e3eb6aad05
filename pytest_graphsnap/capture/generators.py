"""Random generators: saving and seeding the global ones, and following a model's use of them."""

from __future__ import annotations

import random
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ..graph.values import Ref, State, Value
from .describe import tensor_type

if TYPE_CHECKING:
    from .tape import Tape


class RandomState:
    """The global generators of torch, `random` and NumPy, as they are now."""

    def __init__(self) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        numpy = sys.modules.get("numpy")
        self._numpy = numpy and numpy.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state_all(self._cuda)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _fresh_seed(generator: torch.Generator) -> int | None:
    """Return a generator's seed, if nothing has been drawn since it was set."""
    seed = generator.initial_seed()
    fresh = torch.Generator(generator.device).manual_seed(seed)
    return seed if torch.equal(fresh.get_state(), generator.get_state()) else None


class Generators:
    """No mode is told of seeding, so a generator's state is looked at around each draw."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._known: dict[int, tuple[torch.Generator, Value]] = {}
        self._left = torch.get_rng_state()
        self._saved: dict[int, Ref] = {}

    def given(self, generator: torch.Generator, ref: Ref) -> None:
        self._known[id(generator)] = (generator, ref)

    def encode(self, generator: torch.Generator) -> Value:
        tape = self._tape
        tape.guard.watch_generator(generator)
        if path := tape.holdings.path_of(generator, tape.place.module):
            return State(path)
        if generator is torch.default_generator:
            return None
        if id(generator) not in self._known:
            seed = _fresh_seed(generator)
            op, detail = (
                ("gap", "a generator of unknown state") if seed is None else ("seeded", seed)
            )
            self.given(generator, tape.add(op, (detail,), {}, "any"))
        return self._known[id(generator)][1]

    def before_draw(self) -> None:
        tape, state = self._tape, torch.get_rng_state()
        key = hash(bytes(state.tolist()))
        if not torch.equal(self._left, state):
            self._jumped(self._saved.get(key))
        # Unused, and so dropped, unless the model comes back to this state.
        self._saved.setdefault(key, tape.add("torch.get_rng_state", (), {}, tensor_type(state)))

    def _jumped(self, earlier: Ref | None) -> None:
        tape = self._tape
        if earlier is not None:  # As `fork_rng` and activation checkpointing do.
            tape.nodes[earlier.index] = replace(tape.nodes[earlier.index], tags=("random",))
            tape.add("torch.set_rng_state", (earlier,), {}, None, ("random",))
        elif (seed := _fresh_seed(torch.default_generator)) is not None:
            tape.add("torch.manual_seed", (seed,), {}, None, ("random",))
        else:
            tape.add("escape", ("the random generator was set or used out of sight",), {})

    def after_draw(self) -> None:
        self._left = torch.get_rng_state()
