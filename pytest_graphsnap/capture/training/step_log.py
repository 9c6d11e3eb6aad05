"""Notes what a training step does, and sums that up as a Step."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from ...canonical.step_events import canonical_step
from ...graph.model import Graph, Origin
from ...graph.node import Node
from ...graph.step import Action, Event, Group, Names, Rule, Schedule, Setting, Step
from ...graph.step import names as in_order
from ...graph.tags import Flag
from ...graph.values import Ref, State
from ..pytorch import private
from ..pytorch.frames import user_line
from ..tape.tape import Tape
from .group_settings import group_settings, setting
from .housekeeping import fetches_gradient
from .schedule import schedules
from .update_rule import marks, update_rules

_UNTRIED = "the update rule of {} is not compared, since a copy of it could not be run"
_OWN_RULE = "{} is compared on small stand-ins, which show no branch on a weight's size or name"
_SET_BY_HAND = "the step sets `{}` itself, and only its value at this step is compared"
_ALSO_SCHEDULED = "a scheduler also sets `{}`, of which only the value at this step is compared"
_BUILT_INSIDE = "the call builds its {}, so no state is carried from one step to the next"
_CLOSURE = "a closure is recorded once, so what it returns and its later calls are not compared"


@dataclass
class _Group:
    """One of an optimizer's `param_groups`."""

    optimizer: Any
    live: dict[str, Any]
    names: Names
    #: At the first step, and when they were last looked at.
    settings: dict[str, Setting]
    latest: dict[str, Setting]
    stepped: bool = False
    #: The rate that a scheduler had given it by its first step.
    scheduled: Setting = None
    schedules: dict[Any, Schedule] = field(default_factory=dict)

    def now(self) -> dict[str, Setting]:
        return group_settings(self.optimizer, self.live)


class StepLog:
    """Collects a step's events, settings, update rules and schedules. Call it unrecorded."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._events: list[Event] = []
        #: How many nodes there were at each event.
        self._places: list[int] = []
        self._optimizers: dict[Any, list[_Group]] = {}
        self._at_start: dict[int, tuple[Any, dict[str, Any]]] = {}
        #: The optimizers and schedulers that the call has built.
        self.built: list[Any] = []
        #: The optimizers that have had state after a step.
        self._stateful: dict[Any, None] = {}
        self._norms: dict[int, Names] = {}
        self._rules: list[Rule] = []
        self._actors: dict[Action, dict[Any, set[str]]] = defaultdict(dict)

    def expect(self, optimizers: Iterable[Any]) -> None:
        """Note the settings that these have before the call, to tell which the call sets."""
        groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
        self._at_start = {id(group): (group, dict(group)) for group in groups}

    @property
    def trains(self) -> bool:
        return any(event.action in (Action.BACKWARD, Action.STEP) for event in self._events)

    def add(self, action: Action, names: Iterable[str] = (), /, **settings: Any) -> None:
        plain = {key: setting(value) for key, value in settings.items()}
        self._events.append(Event(action, in_order(names), plain, source=user_line()))
        self._places.append(len(self._tape.nodes))

    def repeat(self, action: Action) -> None:
        """Note that the last event of this kind has happened again, unrecorded."""
        if last := next((e for e in reversed(self._events) if e.action is action), None):
            self._events.append(last)
            self._places.append(len(self._tape.nodes))

    def actors(self, action: Action) -> set[Any]:
        """Return the optimizers, or the schedulers, that have finished a step."""
        return set(self._actors[action])

    def count(self, action: Action) -> int:
        return sum(event.action is action for event in self._events)

    def measured(self, norm: Ref, names: Names) -> None:
        self._norms[norm.index] = names

    def is_current(self, norm: Ref) -> bool:
        """Whether nothing has touched the gradients since this norm of them was taken."""
        measured = set(self._norms[norm.index])
        since = self._events[bisect_right(self._places, norm.index) :]
        touched = any(not measured.isdisjoint(event.parameters) for event in since)
        return not touched and not any(map(fetches_gradient, self._tape.nodes[norm.index :]))

    def _which(self, action: Action, actor: Any, names: Names) -> dict[str, str]:
        """Return a setting that numbers the actor, if an earlier one has the same parameters."""
        known = self._actors[action]
        known[actor] = set(names)
        at = [other for other, its in known.items() if other is actor or its & known[actor]]
        number = at.index(actor) + 1
        return {"by": f"{type(actor).__name__}, number {number}"} if number > 1 else {}

    def names(self, parameters: Iterable[torch.Tensor]) -> Names:
        return in_order(self._name(tensor) for tensor in parameters if tensor.requires_grad)

    def _name(self, tensor: torch.Tensor) -> str:
        tape, holdings = self._tape, self._tape.holdings
        if id(tensor) not in holdings.held:
            tape.met.adopt_tensor(tensor)
        if id(tensor) not in holdings.held:  # A plain tensor is being trained, such as an input.
            holdings.hold(tensor, holdings.unused("parameter"), "param", Origin.MET)
            for listener in tape.listeners:
                listener.met_tensor(tensor)
        path = holdings.path_of(tensor, "") or ""
        return holdings.state[path].tied or path

    def names_in(self, optimizer: Any) -> Names:
        return self.names(p for group in optimizer.param_groups for p in group["params"])

    def _groups(self, optimizer: Any) -> list[_Group]:
        """Return its groups. At first sight of one, declare a gap for what the call set in it."""
        optimizer = innermost(optimizer)
        groups = self._optimizers.setdefault(optimizer, [])
        for live in optimizer.param_groups[len(groups) :]:
            _, before = self._at_start.get(id(live), (live, live))
            for key in (key for key in before if live.get(key) is not before[key]):
                self._tape.declare_gap(_SET_BY_HAND.format(key))
            settings = group_settings(optimizer, live)
            groups.append(_Group(optimizer, live, self.names(live["params"]), settings, settings))
        return groups

    def before_update(self, optimizer: Any, with_closure: bool) -> None:
        """Note the settings and the update rules of the groups that step for the first time."""
        groups = self._groups(optimizer)
        self._note_changes(groups)
        tried: dict[Any, list[Rule]] = {}
        for group in (group for group in groups if not group.stepped):
            group.stepped, group.settings = True, group.now()
            alike = defaultdict(list)
            for tensor in (tensor for tensor in group.live["params"] if tensor.requires_grad):
                alike[tensor.dim(), tensor.dtype, *sorted(marks(tensor).items())].append(tensor)
            for form, tensors in alike.items():
                key = (form, *(group.settings | {"lr": None}).items())
                if key not in tried:
                    tried[key] = update_rules(optimizer, group.live, tensors[0], with_closure)
                self._rules += [replace(r, parameters=self.names(tensors)) for r in tried[key]]
        if not all(tried.values()):
            self._tape.add("escape", (_UNTRIED.format(type(optimizer).__name__),), {})
        elif not type(innermost(optimizer)).__module__.startswith("torch."):
            self._tape.declare_gap(_OWN_RULE.format(type(optimizer).__name__))
        if with_closure and isinstance(optimizer, LBFGS):
            self._tape.declare_gap(_CLOSURE)

    def after_update(self, optimizer: Any, /, **settings: Any) -> None:
        """Add the event of a step. What the optimizer changed in its groups is no setting."""
        for group in self._groups(optimizer):
            now = group.now()
            kept = group.settings.items()
            group.settings = {k: v for k, v in kept if now.get(k) == group.latest.get(k)}
            group.latest = now
        if innermost(optimizer).state:
            self._stateful[innermost(optimizer)] = None
        names = self.names_in(optimizer)
        which = self._which(Action.STEP, innermost(optimizer), names)
        self.add(Action.STEP, names, **settings | which)

    def before_scheduling(self, scheduler: Any) -> None:
        groups = self._groups(scheduler.optimizer)
        self._note_changes(groups)
        self._note_rates(scheduler)
        if any(scheduler not in group.schedules for group in groups):
            for schedule, group in zip(schedules(scheduler), groups):
                group.schedules[scheduler] = replace(schedule, parameters=group.names)

    def after_scheduling(self, scheduler: Any, /, **settings: Any) -> None:
        for group in self._groups(scheduler.optimizer):
            before, group.latest = group.latest, group.now()
            for key in (key for key in before if key != "lr"):
                if group.latest.get(key) != before[key]:
                    self._tape.declare_gap(_ALSO_SCHEDULED.format(key))
        self._note_rates(scheduler)
        names = self.names_in(scheduler.optimizer)
        which = self._which(Action.SCHEDULE, scheduler, names)
        self.add(Action.SCHEDULE, names, **settings | which)

    def _note_rates(self, scheduler: Any) -> None:
        for group, rate in zip(self._groups(scheduler.optimizer), private.last_rates(scheduler)):
            if group.scheduled is None or not group.stepped:
                group.scheduled = setting(rate)

    def _note_changes(self, groups: Iterable[_Group]) -> None:
        for group in groups:
            now = group.now()
            changed = {key: value for key, value in now.items() if group.latest.get(key) != value}
            group.latest = now
            for key in changed:
                self._tape.declare_gap(_SET_BY_HAND.format(key))
            if changed and group.stepped:
                self.add(Action.SET, group.names, **changed)

    def finish(self) -> None:
        """Note what the step leaves in its optimizers. Call this before anything is put back."""
        for each in self.built:
            if each in self._stateful or each in self._actors[Action.SCHEDULE]:
                self._tape.declare_gap(_BUILT_INSIDE.format(type(each).__name__))
        for optimizer in self._stateful:
            if not optimizer.state:
                self._tape.add("keep", ("optimizer.state", ()), {}, None, (Flag.SETTING,))
        for groups in self._optimizers.values():
            self._note_changes(groups)
            for group in groups:  # A rate that a scheduler gave is stored as the initial one.
                if group.settings.get("lr") == group.scheduled and "initial_lr" in group.live:
                    group.settings = group.settings | {"lr": setting(group.live["initial_lr"])}

    def step(self, graph: Graph) -> Step:
        """Return the finished step. `graph` is canonical, so what is only logged is gone."""
        stepped = [group for each in self._optimizers.values() for group in each if group.stepped]
        groups = (Group(type(g.optimizer).__name__, g.names, g.settings) for g in stepped)
        found = (schedule for group in stepped for schedule in group.schedules.values())
        events = tuple(self._with_own_operations(graph))
        return canonical_step(Step(events, tuple(groups), tuple(self._rules), tuple(found)))

    def _with_own_operations(self, graph: Graph) -> Iterator[Event]:
        """Say where among the events the graph's operations use gradients or updated weights."""
        weights: Mapping[int, set[str]] = defaultdict(set)
        gradients: Mapping[int, set[str]] = defaultdict(set)

        def note(found: set[str], state: State) -> None:
            if entry := graph.state.get(state.path):
                found.add(entry.tied or state.path)

        for node in (node for node in graph.nodes if node.uid >= 0):
            at = bisect_right(self._places, node.uid)
            gradients[at].update(self._norms.get(node.uid, ()))
            for operand in node.operands:
                if isinstance(operand, State):
                    note((gradients if operand == _owner(node) else weights)[at], operand)
                elif owner := _owner(graph.nodes[operand.index]):
                    note(gradients[at], owner)
        updated: set[str] = set()
        for at, event in enumerate([*self._events, None]):
            uses = {Action.USE_WEIGHTS: weights[at] & updated, Action.USE_GRADIENTS: gradients[at]}
            yield from (Event(action, in_order(used)) for action, used in uses.items() if used)
            if event:
                updated.update(event.parameters if event.action is Action.STEP else ())
                yield event


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside a library's wrappers, which have no groups of their own."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return innermost(inner[0]) if inner and "param_groups" not in vars(optimizer) else optimizer


def _owner(node: Node) -> State | None:
    """Return the parameter whose gradient a node fetches or sets."""
    touches = fetches_gradient(node) or (node.op == "assign" and node.args[1:2] == ("grad",))
    return node.args[0] if touches and isinstance(node.args[0], State) else None
