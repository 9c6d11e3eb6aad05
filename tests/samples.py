"""torch's own samples of its operations and modules.

A run takes a seeded part of them. GRAPHSNAP_SAMPLES=all takes every one, which needs minutes.
"""

import itertools
import os
import random

import torch
from torch.utils._pytree import tree_map

from pytest_graphsnap.capture.restore.random_state import seed_everything

EVERYTHING = os.environ.get("GRAPHSNAP_SAMPLES") == "all"


def operations():
    # Seconds to import, so not while tests are collected.
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]


def modules():
    from torch.testing._internal.common_modules import module_db

    return list(module_db)


def some(items, count):
    items = list(items)
    return items if EVERYTHING else random.Random(0).sample(items, min(count, len(items)))


def samples_of(op, count, requires_grad=False):
    """Yield the arguments and keywords of some calls."""
    seed_everything(0)
    # `op.sample_inputs` searches the stack for a unittest, which takes most of a test's time.
    made = itertools.islice(op.sample_inputs_func(op, "cpu", torch.float32, requires_grad), 60)
    for sample in some(made, count):
        yield (sample.input, *sample.args), sample.kwargs


def cloned(tree):
    """Give each tensor a storage of its own. One that needs a gradient is no longer a leaf."""
    return tree_map(lambda value: value.clone() if torch.is_tensor(value) else value, tree)
