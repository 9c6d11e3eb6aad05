"""A swap of two identical modules is no rename, where their names tell them apart."""

import pytest
import torch.nn.functional as F
from torch import nn

from tests.support import Net, chain, compared, floats

OLD = ("attention.query", "attention.key", "attention.value")
NEW = {
    "moved up": ("query", "key", "value"),
    "shortened": ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    "moved and shortened": ("attn.to_q", "attn.to_k", "attn.to_v"),
}


def model(paths, stack="layers", swapped=None, order=(0, 1, 2)):
    def layer(at):
        def forward(self, x):
            turns = (1, 0, 2) if at == swapped else (0, 1, 2)
            return F.scaled_dot_product_attention(*(self.get_submodule(paths[n])(x) for n in turns))

        home = paths[0].rpartition(".")[0]
        linears = {path.rpartition(".")[2]: nn.Linear(4, 4) for path in paths}
        return Net(forward, **{home: chain(**linears)} if home else linears)

    def forward(self, x):
        for at in order:
            x = getattr(self, stack)[at](x)
        return x

    return Net(forward, **{stack: nn.ModuleList(map(layer, range(3)))})


def fails(new):
    return compared(model(OLD), new, floats(2, 4), policy={"allow": "state"}).failed


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["layers", "blocks"])
@pytest.mark.parametrize("name", NEW)
def test_a_swap_inside_a_reorganisation_is_a_change_of_computation(name, stack):
    assert not fails(model(NEW[name], stack))
    assert fails(model(NEW[name], stack, swapped=1))
    assert fails(model(NEW[name], stack, order=(0, 2, 1)))


def test_names_that_say_nothing_leave_it_to_the_turn():
    assert not fails(model(("first", "second", "third"), "blocks"))
