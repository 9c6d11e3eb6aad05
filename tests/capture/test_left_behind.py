"""What a call leaves on the model and in its arguments, and outputs in unusual containers."""

import dataclasses
import queue
import time
from collections import UserDict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import DynamicCache, LlamaModel

from pytest_graphsnap import capture, diff
from pytest_graphsnap.graph.tags import Flag
from tests.corpus import zoo
from tests.support import Net, both, floats, parse

X = floats(3, 4)


def keeps(graph):
    return {node.args[0]: node for node in graph.nodes if node.op == "keep"}


def running(statements, **members):
    """Return a module that computes `k` and `v`, runs the statements, and returns both."""

    def forward(self, x, cache=None):
        k, v = x.sin(), x.cos()
        exec(statements, {"self": self, "cache": cache, "k": k, "v": v, "torch": torch, "x": x})
        return k, v

    return Net(forward, **members)


@dataclasses.dataclass(slots=True)
class Slotted:
    k: object = None
    v: object = None


IN_AN_ARGUMENT = {
    "appended": ([], "cache.append(k)", "pass"),
    "swapped": ({}, "cache.update(k=k, v=v)", "cache.update(k=v, v=k)"),
    "swapped in slots": (Slotted(), "cache.k, cache.v = k, v", "cache.k, cache.v = v, k"),
    "popped": (UserDict(y=X + 1), "cache['y']", "cache.pop('y')"),
    "a word popped": ({"task": "a"}, "pass", "del cache['task']"),
    "a flag set": ({}, "cache['done'] = True", "cache['done'] = False"),
    "reset": (SimpleNamespace(k=X + 1), "cache.k = None", "pass"),
    "trimmed": (deque([X + 1, X + 2, X + 3]), "cache.pop()", "cache.pop(), cache.pop()"),
    "added to a set": (set(), "cache.add(k)", "cache.add(v)"),
}


@pytest.mark.parametrize("focus", [None, "part"])
@pytest.mark.parametrize("name", IN_AN_ARGUMENT)
def test_a_slot_of_an_argument_is_pinned(name, focus):
    cache, *edits = IN_AN_ARGUMENT[name]
    found = both(
        lambda new: Net(lambda self, *given: self.part(*given), part=running(edits[new])),
        (X, cache),
        focus=focus,
    )
    assert found


ON_THE_MODEL = {
    "swapped": ("self.a, self.b = self.b, self.a", "pass"),
    "set to another weight": ("self.a = self.b", "self.a = self.memory[0]"),
    "popped": ("self.memory.pop()", "pass"),
    "cut": ("self.memory = self.memory[:1]", "self.memory = self.memory[:]"),
    "reset": ("self._state = None", "pass"),
    "reset to zeros": ("self._state = torch.zeros(4)", "torch.zeros(4)"),
    "modules swapped": ("self.up, self.down = self.down, self.up", "pass"),
}


@pytest.mark.parametrize("focus", [None, "part"])
@pytest.mark.parametrize("name", ON_THE_MODEL)
def test_a_slot_of_the_model_is_pinned(name, focus):
    def build(new):
        buffers = {"a": nn.Buffer(X + 1), "b": nn.Buffer(X + 2), "_state": X + 3}
        modules = {"up": nn.ReLU(), "down": nn.Tanh()}
        part = running(ON_THE_MODEL[name][new], memory=[X + 4, X + 5], **buffers, **modules)
        return Net(lambda self, x: self.part(x), part=part)

    assert both(build, X, focus=focus)


def test_focus_pins_a_cache_that_its_module_shares_with_the_rest():
    def build(new):
        shared = {}
        part = running(f"self.shared.update(k={'kv'[new]}, v={'vk'[new]})", shared=shared)
        return Net(lambda self, x: self.part(x), part=part, shared=shared)

    assert both(build, X, focus="part")


def test_a_new_container_of_the_same_tensors_leaves_nothing():
    assert not keeps(capture(running("self.memory = self.memory[:]", memory=[X + 1]), X))


class Extras(dict):
    def __init__(self, tensor):
        self.extra = tensor


def queued(tensor):
    waiting = queue.SimpleQueue()
    waiting.put(tensor)
    return waiting


@pytest.mark.parametrize(
    "holding",
    [
        lambda t: {t, X},
        lambda t: frozenset({(1, t)}),
        lambda t: {"a": t}.values(),
        lambda t: {"a": t}.items(),
        lambda t: {t: 1}.keys(),
        lambda t: SimpleNamespace(inner={t}),
        lambda t: slice(t),
        ValueError,
        Extras,
        queued,
    ],
)
def test_an_output_in_any_container_is_pinned(holding):
    assert both(lambda new: lambda x: (1, holding(x.sin() if new else x.cos())), X)


def test_a_set_of_outputs_is_steady():
    codes = {capture(lambda x: {x + n for n in range(9)}, X).code for _ in range(3)}
    assert len(codes) == 1


def test_a_plain_attribute_is_kept_as_a_note_and_only_where_its_value_is_steady():
    class Stepper:
        rate = index = _ready = None

        def __call__(self, x):
            self.rate, self.at, self._ready = 0.5, time.time(), True
            self.index = x.argmax().item()
            return x.flatten()[self.index]

    graph = capture(Stepper(), X)
    assert graph.code == capture(Stepper(), -X).code and 'keep("rate", 0.5)' in graph.code
    assert {name: node.tags for name, node in keeps(graph).items()} == dict.fromkeys(
        ("rate", "at", "index"), (Flag.NOTE,)
    )


def test_switching_the_mode_of_many_modules_is_one_note():
    model = running("self.stack.eval()", stack=nn.Sequential(*(nn.ReLU() for _ in range(5))))
    assert [node.module for node in capture(model, X).nodes if node.op == "keep"] == ["stack"]


@pytest.mark.parametrize(
    ("statements", "is_memo"),
    [
        ("self._cache['cpu'] = self.table.flip(0)", True),
        ("self._other = torch.arange(4), self.table.exp()", True),
        ("self.public = self.table.flip(0)", False),
        ("self._cache[0] = self.table + k", False),
        ("self._cache[0] = torch.rand(4)", False),
        ("t = torch.zeros(3, 4); t[0] = x[0]; self._cache[0] = t", False),
        ("self._cache[0] = self.steps.add_(1) * 2", False),
        ("self._cache[0] = self.steps * 2; self.steps = self.steps + 1", False),
    ],
)
def test_a_memo_is_private_and_the_same_for_every_call(statements, is_memo):
    members = {"table": nn.Parameter(floats(4)), "steps": nn.Buffer(torch.ones(1)), "_cache": {}}
    found = keeps(capture(running(statements, **members), X)).values()
    assert {Flag.MEMO in node.tags for node in found} == {is_memo}


def test_a_cache_that_is_also_returned_takes_a_few_lines_at_any_depth():
    def record(layers):
        config = zoo.small_config("llama")
        config.num_hidden_layers = layers
        inputs = {
            "input_ids": torch.ones(1, 3).long(),
            "past_key_values": DynamicCache(config=config),
        }
        return capture(LlamaModel(config).eval(), inputs)

    shallow, deep = record(3), record(5)
    assert "past_key_values" in keeps(deep)
    assert shallow.code.count("\n") == deep.code.count("\n")


def test_a_format_1_file_is_compared_only_in_what_it_recorded():
    def record(value):
        statements = f"cache.update(k=k, new=k * {value}); cache.pop('y'); self.rate = 1"
        return capture(running(statements), (X, {"y": None}))

    lines = record(2).code.replace("graphsnap 3", "graphsnap 1").split("\n")
    released = [line for line in lines if "= keep(" not in line or '"new' in line.replace("\\", "")]
    stored = parse("\n".join(released).replace('_: "| given" = ', ""))
    assert len(keeps(stored)) == 1 and not diff(stored, record(2)).changes
    assert diff(stored, record(3))


@pytest.mark.parametrize(
    "edits", [("pass", "self.rate = 0.0"), ("self.rate = 0.5", "self.rate = 0.0")]
)
def test_an_overwritten_attribute_is_only_a_note(edits):
    found = both(lambda new: running(edits[new], rate=0.1), X)
    assert not found and "rate" in str(found) and diff(found.old, found.new, strict=True)


def test_a_memo_may_come_or_go_but_not_hold_something_else():
    def record(ending):
        def forward(self, x):
            cos, sin = self.table.cos(), self.table.sin()
            exec(ending, {"self": self, "cos": cos, "sin": sin})
            return x * cos + sin

        return capture(Net(forward, table=nn.Parameter(floats(4))), X)

    none, memo = record("pass"), record("self._cos, self._sin = cos, sin")
    assert not diff(none, memo) and not diff(memo, none)
    assert diff(memo, record("self._cos, self._sin = sin, cos"))


def test_a_hook_that_is_left_on_an_argument_fails():
    def leaking(x, act):
        result = act(x)
        act.register_forward_hook(lambda module, args, output: output * 2)
        return result

    act = nn.ReLU()
    assert diff(capture(lambda x, act: act(x), (X, act)), capture(leaking, (X, act)))
    assert not act._forward_hooks
