"""The captures behind the format-2 files beside this one. The files must never be rewritten.

`python -m tests.format2.cases` writes the file of a new case.
"""

from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pytest_graphsnap import Graph, capture, fake_world
from pytest_graphsnap.capture.ignored_calls import with_calls
from tests.format1 import cases as earlier
from tests.support import Net, chain, floats

HERE = Path(__file__).parent
OFF = dict.fromkeys(["sizes", "thresholds", "train", "bfloat16", "autocast", "masks"], False)


def _block(width=4, rate=0.1):
    def forward(self, x):
        return x + F.dropout(self.down(self.up(x).relu()), rate)

    return Net(forward, up=nn.Linear(4, width), down=nn.Linear(width, 4))


def stages():
    def stage(width):
        return nn.Sequential(*(_block(width, width / 100 + i / 10) for i in range(3)))

    sizes = (4, 9, 5, 7, 6, 4)
    flat = (m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.Tanh(), nn.ReLU()))
    model = chain(stages=nn.Sequential(*map(stage, (6, 8, 10))), head=nn.Sequential(*flat))
    return capture(model, floats(2, 4))


def _layers(count):
    def attend(self, x, past, scale):
        keys = torch.cat([past, self.key(x)])
        return keys, x + keys.mean(0) * scale

    def forward(self, x, cache, scales, first=0):
        for at, layer in enumerate(self.layers):
            cache[at + first], x = layer(x, cache[at + first], scales[at % 2])
        return x

    layers = nn.ModuleList(Net(attend, key=nn.Linear(4, 4)) for _ in range(count))
    return Net(forward, layers=layers)


def caches():
    def forward(self, x, cache, a, b):
        x = self.upper(self.lower(x, cache, (a, b)), cache, (b, a), first=4)
        return self.last(x, [a[None], b[None]], (a, a)) + torch.cat(cache[:4]).sum()

    model = Net(forward, lower=_layers(4), upper=_layers(4), last=_layers(2))
    return capture(model, (floats(1, 4), list(floats(8, 2, 4)), floats(4), floats(4, seed=2)))


def generation():
    inner = _layers(3)

    def forward(self, x):
        cache, scale, results = [torch.zeros(0, 4) for _ in self.layers], x.sum(), []
        for _ in range(7):
            x = inner.function(self, x, cache, (scale, scale)).tanh()
            results.append(x)
        return torch.cat(results)

    return capture(Net(forward, layers=inner.layers), floats(1, 4))


def sampler():
    def forward(self, x):
        seen = []
        for step in range(8):
            seen.append(self.cell(x * (1 - step / 8)))
            x = x - sum(0.5**age * one for age, one in enumerate(seen[:-4:-1], 1))
        return torch.stack(seen[2:])

    return capture(Net(forward, cell=_block(rate=0)), floats(2, 4))


def recurrence():
    def forward(self, x):
        for _ in range(7):
            x = self.cell(x).tanh()
        return x

    return capture(Net(forward, cell=nn.Linear(4, 4, bias=False)), floats(2, 4), backward=True)


def conditions():
    def forward(self, x, mask):
        if not mask.all():
            x = x * mask[..., None]
        if x.size(1) > 40:
            x = self.extra(x) if self.training else x * self.scale
        if self.training:
            self.seen = x.sum()
        for _ in range(5):
            x = torch.cat([x, self.proj(x[:, -1:]), x[:, :1]], 1)
        return F.dropout(x.flatten(0, 1).float(), 0.5, self.training) / x.size(1)

    model = Net(forward, proj=nn.Linear(4, 4), extra=_block(), scale=torch.tensor(2.0)).eval()
    return capture(model, floats(2, 5, 4), kwargs={"mask": torch.ones(2, 5).long()}, vary=True)


def conditions_without_graphs():
    def forward(self, x):
        y = self.proj(x.float())
        return y * 2 if x.size(1) > 5000 and y.sum() > 0 else y

    vary = OFF | {"sizes": True, "thresholds": True, "bfloat16": True}
    return capture(Net(forward, proj=nn.Linear(4, 4)), floats(2, 5, 4), vary=vary)


def step():
    model = chain(body=nn.Linear(4, 4), head=nn.Linear(4, 1))
    groups = [{"params": model.body.parameters(), "lr": 0.01}, {"params": model.head.parameters()}]
    optimizer, scaler = torch.optim.AdamW(groups), torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30])

    def call(x):
        for part in x:
            scaler.scale(model(part).sum()).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        return norm

    return capture(call, floats(2, 4))


def step_under_conditions():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def call(x):
        loss = model(x).sum()
        if model.training:
            loss.backward()
            optimizer.step()
        return loss.detach()

    return capture(call, floats(2, 4), vary=OFF | {"train": True})


def measures():
    def forward(self, x):
        x = self.norm(self.layers(x))
        print(end="")
        return self.embed(x.argmax(-1)).masked_fill(torch.eye(2, 16).bool(), -1e9)

    layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model = Net(forward, layers=layers, norm=nn.LayerNorm(16), embed=nn.Embedding(16, 16, 0))
    options = {"init": True, "cost": True, "compile": True, "numerics": True}
    return Graph(with_calls(["norm"], lambda: capture(model, floats(2, 16), **options)._snapshot))


def checkpoint():
    extra = type("Extra", (nn.Module,), {"get_extra_state": lambda _: {"amax": torch.ones(2)}})
    parts = {name: nn.Linear(4, 4) for name in ("proj", "twin", "tied")}
    model = Net(lambda m, x: m.proj(x) @ m.turned, extra=extra(), **parts)
    model.twin.weight.data, model.tied.weight = model.proj.weight.data.t(), model.proj.weight
    model.turned = model.proj.weight.t()
    model.twin.bias.requires_grad_(False)

    def edit(module, state, *_):
        state["proj.weight"] = state["proj.weight"].half()
        del state["proj.bias"]

    model.register_state_dict_post_hook(edit)
    return capture(model, floats(4))


def left_behind():
    def forward(self, x, batch):
        if self._table is None:
            self._table = torch.arange(4.0).flip(0)
        self.calls, self.state, self.last = self.calls + 1, None, x * self._table
        del batch["y"]
        return self.last

    model = Net(forward, _table=None, calls=0, state=floats(4))
    return capture(model, (floats(4), {"y": floats(4)}))


def exported():
    shapes = ({0: torch.export.Dim("rows", max=64)},)
    return capture(torch.export.export(nn.Linear(4, 2), (floats(3, 4),), dynamic_shapes=shapes))


def communication_hook():
    with fake_world(2):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        model.register_comm_hook(None, allreduce_hook)
        return capture(model, torch.ones(2), backward=True)


def divided_gradients():
    with fake_world(2):
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        model.set_gradient_divide_factor(3.0)
        return capture(model, torch.ones(2), backward=True)


_CODE = stages, caches, generation, sampler, recurrence, left_behind, exported
_TABLES = conditions, conditions_without_graphs, step, step_under_conditions, measures, checkpoint
_TAGS = communication_hook, divided_gradients
_AGAIN = earlier.other_models, earlier.checkpoint_details, earlier.out_of_sight, earlier.focused
BUILDERS = {build.__name__: build for build in (*_CODE, *_TABLES, *_TAGS, *_AGAIN)}


def recorded(name):
    torch.manual_seed(0)
    return BUILDERS[name]()


if __name__ == "__main__":
    for name in BUILDERS:
        if not (file := HERE / f"{name}.gsnap").exists():
            file.write_bytes(recorded(name).code.encode())
