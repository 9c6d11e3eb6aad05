"""The captures behind the format-1 files beside this one. The files must never be rewritten."""

import numpy as np
import torch
import torch.distributed as dist

from example_project.models import Cache, Config, LanguageModel
from pytest_graphsnap import capture, fake_world
from tests.corpus import models, pairs, sharded
from tests.support import Net

CASES = {case.name: case for case in models.CASES}


def language_model():
    model, tokens, cache = LanguageModel(Config()).eval(), torch.arange(24).view(2, 12), Cache()
    model(tokens, cache)
    return capture(model, tokens, kwargs={"cache": cache})


def training():
    return capture(pairs.Stack(3), pairs.hidden(), backward=True, numerics={"rtol": 1e-3})


def focused():
    return capture(pairs.Stack(3), pairs.hidden(), focus="layers.*.mlp", split_bias=True)


def tensor_parallel():
    with sharded.tensor_parallel_mlp() as (model, args):
        return capture(model, args)


def constants():
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            self.kept = x @ self.table[:4, :4]
        return x.masked_fill(self.mask[0, :4], -torch.inf) * self.small

    table, mask = torch.arange(400.0).view(20, 20).cos(), torch.eye(20).bool()
    return capture(Net(forward, table=table, mask=mask, small=torch.arange(4)), torch.ones(4, 4))


def fully_sharded():
    with sharded.BUILDERS["fsdp2"]() as (model, args):
        return capture(model, args, backward=True)


def tables():
    positive, mask = torch.linspace(1e-6, 1, 300), torch.full((20, 20), -torch.inf).triu(1)
    model = Net(lambda m, x: m.a(x) * m.positive[:4] + m.mask[0, :4], positive=positive, mask=mask)
    model.a = torch.nn.Linear(4, 4)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.__delitem__("a.bias"))
    return capture(model, torch.ones(4))


def other_models():
    teacher = torch.nn.Linear(4, 4)
    model = Net(lambda m, x, student: student(x) - teacher(x) + m.own(x), own=torch.nn.Linear(4, 4))
    return capture(model, (torch.ones(2, 4), torch.nn.Linear(4, 4)), backward=True)


def checkpoint_details():
    model = Net(lambda m, x: m.a(x) @ m.turned, a=torch.nn.DataParallel(torch.nn.Linear(4, 4)))
    model.turned = model.a.module.weight.t()
    return capture(model, torch.ones(4))


def out_of_sight():
    def call(x):
        dist.all_reduce(y := x * 2, async_op=True)
        x.sin().data_ptr(), x.numpy()
        return y * torch.from_numpy(np.float32([9, 5, 3, 1])) + torch.empty_like(x)

    with fake_world(2):
        return capture(call, torch.ones(4))


def training_step(rate=0.1, factor=2):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)

    def step(x):
        (loss := model(x).sum() * factor).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return capture(step, torch.ones(2))


def operand_order():
    def call(x):
        both = x.T + x.exp(), x.exp() * x.T, x < x.T, x.T.sin() + x.to_sparse()
        return [one.as_strided((4,), (1,)) for one in both]

    return capture(call, torch.ones(4, 4))


def _awkward(name):
    def build():
        model, args, kwargs = CASES[name].build()
        return capture(model, args, kwargs=kwargs)

    return build


_OWN = language_model, training, focused, tensor_parallel, fully_sharded, constants, tables
_STATE = other_models, checkpoint_details, out_of_sight, training_step, operand_order
BUILDERS = {build.__name__: build for build in (*_OWN, *_STATE)}
BUILDERS |= {
    name: _awkward(name)
    for name in "item_into_slice value_branch nested_containers odd_module_names numpy_round_trip "
    "special_scalars inplace_through_views shadowing_names".split()
}
