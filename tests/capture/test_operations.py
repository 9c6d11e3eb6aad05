"""torch's own samples of operations and modules: recorded, written, read back and replayed."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from pytest_graphsnap import capture, diff
from tests import samples
from tests.support import replay

pytestmark = pytest.mark.filterwarnings("ignore")
#: Each of these once went wrong, so a run always takes them.
ALWAYS = (
    "empty_like",
    "hsplit",
    "polygamma",
    "nn.functional.max_unpool1d",
    "nn.functional.fractional_max_pool2d",
)


class Call(nn.Module):
    """A function or a module, with all of its arguments fixed but the tensors."""

    def __init__(self, inner, args, kwargs):
        super().__init__()
        leaves, self._spec = tree_flatten((list(args), dict(kwargs)))
        self.inner = inner
        self._fixed = {at: leaf for at, leaf in enumerate(leaves) if not torch.is_tensor(leaf)}

    def forward(self, *tensors):
        given, count = iter(tensors), len(tensors) + len(self._fixed)
        leaves = [self._fixed[at] if at in self._fixed else next(given) for at in range(count)]
        args, kwargs = tree_unflatten(leaves, self._spec)
        return self.inner(*args, **kwargs)


def plain(tree):
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, tuple):
            found += plain(list(leaf))
        elif torch.is_tensor(leaf) or isinstance(leaf, int | float | complex):
            found.append(torch.as_tensor(leaf).detach().to_dense())
    return found


def outcome(function, inputs):
    """Return a call's results, and what it left of its inputs."""
    torch.manual_seed(0)
    given = samples.cloned(inputs)
    return plain((function(*given), given))


def check(name, inner, args, kwargs, stored):
    """Return whether there was anything to check: torch refuses some of its own samples."""
    model = Call(inner, args, kwargs)
    inputs = tuple(
        leaf.detach() for leaf in tree_leaves((list(args), dict(kwargs))) if torch.is_tensor(leaf)
    )
    try:
        expected = outcome(copy.deepcopy(model) if isinstance(inner, nn.Module) else model, inputs)
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return False
    try:
        graph = capture(model, given := samples.cloned(inputs))
        torch.testing.assert_close(plain(given), plain(inputs), rtol=0, atol=0, equal_nan=True)
        stored.write_text(graph.code, encoding="utf-8")
        assert not diff(stored, capture(model, samples.cloned(inputs)))
        assert not graph.gaps
        got = outcome(lambda *tensors: replay(graph)(model, *tensors), inputs)
        if "empty" in name or "resize" in name:  # Their elements are whatever was in memory.
            got, expected = ([torch.zeros_like(t) for t in side] for side in (got, expected))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    except Exception as error:
        error.add_note(f"in a sample of {name}")
        raise
    return True


@pytest.mark.slow
def test_operations_replay(tmp_path):
    every, checked = samples.operations(), 0
    for op in [*samples.some(every, 120), *(op for op in every if op.name in ALWAYS)]:
        for function, count in ((op.op, 3), (op.inplace_variant, 1), (op.method_variant, 1)):
            for args, kwargs in samples.samples_of(op, count) if function else ():
                checked += check(op.full_name, function, args, kwargs, tmp_path / "stored.gsnap")
    assert checked > 300


@pytest.mark.slow
def test_modules_replay(tmp_path):
    checked = 0
    for info in samples.some(samples.modules(), 20):
        for training in (False, True):
            made = info.module_inputs_func(info, "cpu", torch.float32, False, training)
            for sample in samples.some((s for s in made if s.forward_input), 2):
                built, called = sample.constructor_input, sample.forward_input
                module = info.module_cls(*built.args, **built.kwargs).train(training)
                if "Lazy" in info.name:  # Or its copy would draw other weights.
                    module(*samples.cloned(called.args), **called.kwargs)
                checked += check(
                    info.name, module, called.args, called.kwargs, tmp_path / "stored.gsnap"
                )
    assert checked > 40
