"""The checkpoint, as `state_dict()` or `checkpoint=` really gives it."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from pytest_graphsnap import CaptureError, SettingsError, assert_same_graph, capture, weightless
from tests.support import Net, both, compared, floats, parse

X = floats(2, 4)


def net(**more):
    return Net(lambda m, x: m.proj(x), **{"proj": nn.Linear(4, 3), **more})


def hooked(edit):
    model = net()
    model.register_state_dict_post_hook(lambda module, state, prefix, meta: edit(state, prefix))
    return model


def drop(state, prefix):
    del state[prefix + "proj.bias"]


def turn(state, prefix):
    state[prefix + "proj.weight"] = state[prefix + "proj.weight"].t()


def halve(state, prefix):
    state[prefix + "proj.weight"] = state[prefix + "proj.weight"].half()


def with_extra(state):
    kind = type("Extra", (nn.Module,), {"get_extra_state": lambda self: state})
    return net(extra=kind())


class Packed(torch.Tensor):
    """Says float32, and holds integers and scales."""

    def __new__(cls, codes, scales):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Packed(args[0].codes, args[0].scales)
        plain = (a.codes * a.scales.mean() if isinstance(a, Packed) else a for a in args)
        return func(*plain, **kwargs or {})


def packed(dtype=torch.int8, groups=2):
    model = net()
    weight = Packed(torch.ones(3, 4, dtype=dtype), torch.ones(groups))
    model.proj.weight = nn.Parameter(weight, requires_grad=False)
    return model


def twins(shared):
    model = net(other=nn.Linear(3, 4))
    if shared:
        model.other.weight.data = model.proj.weight.data.t()
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


#: Each edit, and whether the old checkpoint still has the keys and shapes of the new.
EDITS = {
    "compiled part": (lambda new: net(proj=compiled(nn.Linear(4, 3))) if new else net(), False),
    "parallel part": (lambda new: net(proj=nn.DataParallel(net().proj)) if new else net(), False),
    "hook under compile": (lambda new: compiled(hooked(drop) if new else net()), True),
    "transposed": (lambda new: hooked(turn) if new else net(), False),
    "saved in half": (lambda new: hooked(halve) if new else net(), True),
    "extra key": (lambda new: with_extra({"rate" if new else "p": 1}), False),
    "extra shape": (lambda new: with_extra({"amax": torch.ones(2 + new)}), False),
    "packed dtype": (lambda new: packed(torch.int16 if new else torch.int8), True),
    "packed groups": (lambda new: packed(groups=2 + new), False),
    "shared storage": (twins, True),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_to_the_checkpoint_fails(edit):
    build, loads = EDITS[edit]
    found = both(build, X)
    assert found and found.checkpoints_load == loads
    code = capture(build(True), X).code
    assert parse(code).code == code


@pytest.mark.parametrize("build", [net, lambda: hooked(drop), lambda: hooked(turn)])
def test_a_wrapper_that_keeps_the_keys_passes(build):
    wrapped = build()
    wrapped.proj = checkpoint_wrapper(wrapped.proj)
    assert not compared(build(), wrapped, X)
    assert not compared(build(), compiled(build()), X).changes


def test_neighbours_in_a_flat_buffer_share_nothing():
    flat = net()
    nn.utils.vector_to_parameters(floats(15), flat.parameters())
    assert not compared(net(), flat, X).changes


def test_a_hook_harms_nothing():
    model = hooked(lambda state, prefix: state["proj.bias"].data.zero_() is None or None)
    capture(model, X)
    assert model.proj.bias.all()


def test_a_view_of_a_weight_is_compared_by_where_it_lies():
    def build(row=0):
        model = Net(lambda m, x: x + m.row, proj=nn.Linear(4, 3))
        model.row = model.proj.weight[row]
        return model

    assert not compared(build(), build(), X).changes
    with weightless():
        empty = build()
    assert not compared(build(), empty, X).changes
    assert compared(build(0), build(1), X)


def test_the_shipped_state_of_a_lora_model():
    import peft

    def build(name="default", rank=2):
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=["proj"])
        return peft.get_peft_model(net(), config, adapter_name=name)

    def shipped(model):
        return peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter)

    assert_same_graph(build(), build(), X, checkpoint=shipped)
    assert not compared(build(), build("chat"), X).checkpoints_load
    renamed = compared(build(), build("chat"), X, checkpoint=shipped)
    assert renamed.checkpoints_load and "still load" in str(renamed)
    assert not compared(build(), build(rank=3), X, checkpoint=shipped).checkpoints_load


def test_nothing_is_said_of_checkpoints_where_there_are_none():
    found = compared(torch.sin, torch.cos, X)
    assert found.checkpoints_load is True and "checkpoint" not in str(found)


def test_a_bad_checkpoint_function_is_explained():
    with pytest.raises(SettingsError, match="takes a function from the model"):
        capture(net(), X, checkpoint="model.pt")
    with pytest.raises(CaptureError, match=r"returned a list\. It must return a mapping"):
        capture(net(), X, checkpoint=lambda model: list(model.parameters()))
