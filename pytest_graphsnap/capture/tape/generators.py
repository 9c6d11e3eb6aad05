"""Follows a model's use of random generators."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...graph.tags import Flag
from ...graph.values import Ref, State, Value
from ..pytorch.tensor_types import tensor_type
from .node_list import NodeList


def _fresh_seed(generator: torch.Generator) -> int | None:
    """Return a generator's seed, if nothing has been drawn since it was set."""
    seed = generator.initial_seed()
    fresh = torch.Generator(generator.device).manual_seed(seed)
    return seed if torch.equal(fresh.get_state(), generator.get_state()) else None


class Generators:
    """Records seeding, of which no mode is told, by comparing states around each draw."""

    def __init__(self, tape: NodeList) -> None:
        self._tape = tape
        #: Each generator object, what stands for it, and the state that it was last seen in.
        self._known: dict[int, tuple[torch.Generator, Value, torch.Tensor]] = {}
        self._in_use: list[torch.Generator] = []
        self._last_state = torch.get_rng_state()
        self._saved: dict[int, Ref] = {}
        for value, _ in tape.holdings.held.values():
            if type(value) is torch.Generator:
                self.given(value, None)

    def given(self, generator: torch.Generator, value: Value) -> None:
        """Note a generator as it is now. One that the model holds needs no `value`."""
        self._known[id(generator)] = (generator, value, generator.get_state())

    def encode(self, generator: torch.Generator) -> Value:
        """Return the operand for a `generator=`. Add a node if it is new, or was seeded again."""
        tape = self._tape
        for listener in tape.listeners:
            listener.met_generator(generator)
        path = tape.holdings.path_of(generator, tape.position.module)
        if generator is torch.default_generator:
            return State(path) if path else None
        self._in_use.append(generator)
        known = self._known.get(id(generator))
        if known is None or not torch.equal(known[2], generator.get_state()):
            seed = _fresh_seed(generator)
            op, arg = ("gap", "a generator of unknown state") if seed is None else ("seeded", seed)
            self.given(generator, tape.add(op, (arg,), {}, "any"))
        return self._known[id(generator)][1] or State(path or "")

    def before_draw(self) -> None:
        self._save(self._last_state)
        state = torch.get_rng_state()
        if not torch.equal(self._last_state, state):
            self._record_jump(state)
            self._save(state)

    def after_draw(self) -> None:
        self._last_state = torch.get_rng_state()
        while self._in_use:
            generator = self._in_use.pop()
            self.given(generator, self._known[id(generator)][1])

    def finish(self) -> None:
        """Record a change of state after the last draw, since the caller goes on from there."""
        if not torch.equal(self._last_state, state := torch.get_rng_state()):
            self._record_jump(state)

    def _save(self, state: torch.Tensor) -> None:
        """Add a `get_rng_state` node. It is dropped later, unless the model restores this state."""
        if (key := _key(state)) not in self._saved:
            self._saved[key] = self._tape.add("torch.get_rng_state", (), {}, tensor_type(state))

    def _record_jump(self, state: torch.Tensor) -> None:
        """Record how the default generator got to a state without a recorded draw."""
        tape, earlier = self._tape, self._saved.get(_key(state))
        if earlier is not None:  # As `fork_rng` and activation checkpointing do.
            tape.nodes[earlier.index] = replace(tape.nodes[earlier.index], tags=(Flag.RANDOM,))
            tape.add("torch.set_rng_state", (earlier,), {}, None, (Flag.RANDOM,))
        elif (seed := _fresh_seed(torch.default_generator)) is not None:
            tape.add("torch.manual_seed", (seed,), {}, None, (Flag.RANDOM,))
        else:
            tape.add("escape", ("the random generator was set or used out of sight",), {})


def _key(state: torch.Tensor) -> int:
    return hash(bytes(state.tolist()))
