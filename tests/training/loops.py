"""Small training steps, made of parts that a test swaps."""

import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap import capture, diff
from tests.support import chain, floats, parse, unseen

BATCH = (floats(4, 8), floats(4, 8, seed=2))


def model():
    torch.manual_seed(0)
    return chain(embed=nn.Linear(8, 8, bias=False), norm=nn.LayerNorm(8), head=nn.Linear(8, 8))


def adamw(net, **settings):
    return torch.optim.AdamW(net.parameters(), **settings)


class Job:
    """A step that is spelled as a list of its methods, or of functions that take the job."""

    def __init__(self, actions="backward step zero", optimizer=adamw, scheduler=None, net=None):
        self.actions = actions.split() if isinstance(actions, str) else actions
        self.net = model() if net is None else net
        self.optimizer = optimizer(self.net)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu")

    def __call__(self, x, y):
        loss = F.mse_loss(self.net(x), y)
        for action in self.actions:
            if action == "backward":
                loss.backward()
            elif action == "scaled_backward":
                self.scaler.scale(loss).backward()
            else:
                getattr(self, action)() if isinstance(action, str) else action(self)
        return loss.detach()

    def step(self):
        self.optimizer.step()

    def zero(self):
        self.optimizer.zero_grad()

    def schedule(self):
        self.scheduler.step()

    def clip(self, limit=1.0):
        return nn.utils.clip_grad_norm_(self.net.parameters(), limit)

    def unscale(self):
        self.scaler.unscale_(self.optimizer)

    def scaled_step(self):
        self.scaler.step(self.optimizer)

    def update(self):
        self.scaler.update()


def compared(before, after, inputs=BATCH, **options):
    stored = capture(before, inputs, **options)
    assert parse(stored.code) == stored and not unseen(stored)
    return diff(parse(stored.code), capture(after, inputs, **options))


def sentences(found):
    texts = (text.replace("net.", "") for change in found.changes for _, text in change.lines)
    return [text for text in texts if "the step sets `" not in text]
