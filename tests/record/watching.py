"""Watches a program in this process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap.capture.live.watcher import Watcher
from pytest_graphsnap.facade import Graph
from pytest_graphsnap.text.parse import parse
from pytest_graphsnap.text.write import write


class Heard:
    def __init__(self, seeded=True):
        self.names, self.graphs, self.skipped, self.sizes = [], {}, {}, []
        self.news, self.put_off, self.losses = [], {}, []
        self.seeded = lambda: seeded

    def scope(self):
        return "program"

    def store(self, scope, name, snapshot):
        self.names.append(name)
        self.graphs[name] = Graph(parse(write(snapshot).encode(), name))

    def skip(self, scope, name, reason, unless_stored=False):
        (self.put_off if unless_stored else self.skipped)[name] = reason

    def lost(self, scope, reason):
        self.losses.append(reason)

    def resized(self, scope, name):
        self.sizes.append(name)

    def later(self, scope, name, news):
        self.news.append(news)

    def end_if_enough(self, calls):
        pass


def watched(program, seed=0, seeded=True, **options):
    heard = Heard(seeded)
    torch.manual_seed(seed)
    with Watcher(heard).watching():
        heard.result = program(**options)
    heard.random = torch.get_rng_state()
    return heard


def assert_as_without_us(program, **options):
    heard = watched(program, **options)
    torch.manual_seed(0)
    torch.testing.assert_close(heard.result, program(**options), rtol=0, atol=0)
    assert torch.equal(heard.random, torch.get_rng_state())
    return heard


def net():
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2)
    return nn.Sequential(*layers)


def once(rate=0.1):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    F.mse_loss(model(torch.randn(4, 8)), torch.randn(4, 2)).backward()
    optimizer.step()
    return copy.deepcopy(model).state_dict()


def step_of(heard):
    (name,) = (name for name in heard.names if name.endswith(".step"))
    return heard.graphs[name]
