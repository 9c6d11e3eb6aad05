"""The models of the files beside this one. `python -m tests.format3.cases` adds missing files."""

import random
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture
from tests.support import Net, floats

HERE = Path(__file__).parent


@torch.library.custom_op("format3::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x * 0.5


def convolutions():
    stages = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in ((3, 4), (4, 6), (6, 9))
    ]
    return capture(nn.Sequential(*stages).eval(), floats(2, 3, 16, 16), vary=True)


def buffers():
    model = Net(lambda self, x: (x * self.mask + self.noise) @ self.table + self.flat[:4])
    model.register_buffer("mask", torch.ones(4, 4).tril())
    model.register_buffer("noise", floats(4, 4))
    model.register_buffer("table", torch.arange(16.0).view(4, 4).cos().sort().values)
    model.register_buffer("flat", torch.ones(512))
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return capture(model, floats(4, 4))


def later_calls():
    def forward(self, x):
        x, self.rate = halve(x) * self.rate, 0.0
        return OrderedDict(b=x if random.random() < 2 else -x, a=x + 1)

    return capture(Net(forward, rate=0.5), floats(2, 4))


def data():
    def forward(self, batch):
        return {"scores": self.embed(torch.tensor(batch["ids"])), "file": batch["file"]}

    batch = {"ids": [[4, 7], [9, 2]], "file": "scans/a_17.png"}
    return capture(Net(forward, embed=nn.Embedding(10, 4)), (batch,))


def step_for_a_gpu():
    model, target, weights = nn.Linear(4, 4), floats(2, 4, seed=2), floats(2, seed=3)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()
    average = {"weight": model.weight.detach().clone()}

    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.mse_loss(model(x), target, reduction="none").mean(1) @ weights
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        average["weight"].lerp_(model.weight.detach(), 0.1)

    return capture(step, floats(2, 4))


def masks():
    def forward(self, x, mask):
        if (mask.sum(1) > 99).any():
            x = x * 2
        return x * mask[..., None]

    return capture(Net(forward), (floats(2, 5, 4), torch.ones(2, 5, dtype=torch.bool)), vary=True)


BUILDERS = {
    build.__name__: build
    for build in (convolutions, buffers, later_calls, data, step_for_a_gpu, masks)
}


def recorded(name):
    torch.manual_seed(0)
    return BUILDERS[name]()


if __name__ == "__main__":
    for name in BUILDERS:
        if not (file := HERE / f"{name}.gsnap").exists():
            file.write_bytes(recorded(name).code.encode())
