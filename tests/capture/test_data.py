"""Data stays out of snapshots, other data passes, and the code's own constants are compared."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_graphsnap import Graph, capture, diff, load
from pytest_graphsnap.capture.ignored_calls import with_calls
from tests.support import Net, floats, parse

FORMAT_2 = Path(__file__).parents[1] / "format2" / "with_data"
#: Each case takes the number that its data holds, and a constant of its code.
CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def rows(secret):
    return [[secret, 7, secret + 1], [3, secret + 2, 9]]


def language_step(load_batch, factor):
    model = nn.Sequential(nn.Embedding(5000, 4), nn.Linear(4, 5000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        x, y = load_batch()
        loss = F.cross_entropy(model(x).transpose(1, 2), y, reduction="none")
        (loss * torch.tensor([1.0, factor, 1.0])).mean().backward()
        optimizer.step()

    return capture(step)


@case
def loader_of_lists(secret, factor):
    pairs = [(row, row[::-1]) for row in rows(secret)]
    loader = DataLoader(pairs, 2, collate_fn=lambda batch: torch.tensor(batch).unbind(1))
    return language_step(lambda: next(iter(loader)), factor)


@case
def loader_of_tensors(secret, factor):
    x = torch.tensor(rows(secret))
    return language_step(lambda: next(iter(DataLoader(TensorDataset(x, x + 1), 2))), factor)


@case
def arrays(secret, factor):
    def get_batch():
        array = np.array(rows(secret), dtype=np.uint16)
        x = torch.stack([torch.from_numpy(row.astype(np.int64)) for row in array])
        return x, torch.as_tensor(array.astype(np.int32) + 1, dtype=torch.long)

    return language_step(get_batch, factor)


@case
def enclosed_tensors(secret, factor):
    x, y = torch.tensor(rows(secret)), torch.tensor(rows(secret + 3))
    return language_step(lambda: (x, y), factor)


@case
def normalised_in_the_loader(secret, factor):
    mean, model = [0.5, factor, 0.5], nn.Linear(3, 1)

    def collate(batch):
        return torch.tensor(batch, dtype=torch.float32) - torch.as_tensor(mean).view(1, 3)

    def step():
        model(next(iter(DataLoader(rows(secret), 2, collate_fn=collate)))).sum().backward()

    return capture(step)


@case
def held_by_a_trainer(secret, factor):
    class Trainer:
        def __init__(self):
            self.model, self.scale = nn.Linear(3, 3), torch.tensor([1.0, factor, 1.0])
            self.x = torch.tensor(rows(secret)).float()

        def step(self):
            (self.model(self.x) * self.scale).sum().backward()

    return capture(Trainer().step)


@case
def list_of_tokens(secret, factor):
    def forward(self, ids):
        return self.embed(torch.tensor(ids)) * torch.from_numpy(np.arange(4.0) * factor)

    return capture(Net(forward, embed=nn.Embedding(5000, 4)), (rows(secret),))


@case
def tokenized_text(secret, factor):
    def forward(self, image, text):
        ids = [int(word) for word in text.split()]
        return self.embed(torch.tensor(ids)) * image * factor

    return capture(Net(forward, embed=nn.Embedding(5000, 4)), (floats(4), f"{secret} 5"))


@case
def tokens_read_into_python(secret, factor):
    def forward(self, ids):
        return self.embed(ids) * factor, " ".join(chr(each) for each in ids[0].tolist())

    return capture(Net(forward, embed=nn.Embedding(5000, 4)), torch.tensor(rows(secret)))


@case
def handed_on(secret, factor):
    def forward(self, batch, patient):
        scores = self.layer(batch["x"])
        self.latest, self.seen[batch["file"][0]] = patient, scores
        by_name = {Path(batch["file"][0]).stem: scores}
        return {**batch, "by_name": by_name, "kind": "sum" if factor == 2 else "mean"}

    batch = {"x": floats(2, 4), "file": [f"scans/scan_{secret}.png"], "id": secret}
    batch |= {"boxes": rows(secret), "pixels": np.array(rows(secret))}
    model = Net(forward, layer=nn.Linear(4, 4), latest="", seen={})
    return capture(model, (batch, f"patient{secret}"))


@case
def strings_of_an_optimizer(secret, factor):
    class Logged(torch.optim.SGD):
        def step(self, closure=None, tag=""):
            assert self.mode in ("plain", "cautious")
            return super().step(closure)

    model = nn.Linear(4, 4)
    optimizer = Logged([{"params": model.parameters(), "log": Path(f"run{secret}")}], lr=0.1)
    optimizer.token, optimizer.mode = f"key-{secret}", "plain" if factor == 2 else "cautious"
    tag = f"job {secret}"

    def step(x):
        model(x).sum().backward()
        optimizer.step(tag=tag)

    return capture(step, floats(2, 4))


#: The cases so far have files that the last release of format 2 wrote.
STORED = list(CASES)


def masked_step(load_batch, factor):
    model = nn.Embedding(5000, 4)

    def step():
        batch = load_batch()
        hidden = model(batch["ids"]).masked_fill(batch["mask"][..., None] == 0, 0.0)
        (hidden.sum((1, 2)) * batch.get("weight", 1.0) * factor).sum().backward()

    return capture(step)


def mask_of(secret):
    return [[1, 1, secret % 2], [1, 1 - secret % 2, 0]]


@case
def mask_of_a_collator(secret, factor):
    def collate(_):
        return {"ids": torch.tensor(rows(secret)), "mask": torch.tensor(mask_of(secret))}

    return masked_step(lambda: next(iter(DataLoader([0, 1], 2, collate_fn=collate))), factor)


@case
def columns_of_a_table(secret, factor):
    table = {"ids": rows(secret), "mask": mask_of(secret), "weight": [secret / 7, 0.5]}
    return masked_step(lambda: {k: torch.tensor(v) for k, v in table.items()}, factor)


@case
def padded_by_hand(secret, factor):
    def load_batch():
        ids = torch.zeros(2, 5, dtype=torch.long)
        first, second = rows(secret)
        ids[0, :3] = torch.tensor(first)
        ids[1].narrow(0, 0, 3).copy_(torch.tensor(second))
        return {"ids": ids, "mask": ids != 0}

    return masked_step(load_batch, factor)


@case
def tokens_as_keys_and_results(secret, factor):
    def forward(self, ids):
        scores = self.embed(torch.tensor(ids)) * factor
        return {ids[0][0]: scores}, max(ids[0])

    return capture(Net(forward, embed=nn.Embedding(5000, 4)), (rows(secret),))


@pytest.mark.parametrize(
    ("loss", "before", "after"),
    [
        (F.binary_cross_entropy_with_logits, torch.ones(4, 4), torch.full((4, 4), 0.9)),
        (F.mse_loss, torch.eye(4), torch.ones(4, 4).triu()),
        (F.cross_entropy, torch.arange(4), torch.arange(4).flip(0)),
        (lambda y, prior: F.kl_div(y, prior, reduction="sum"), floats(4), floats(4) * 2),
        (lambda y, prior: F.mse_loss(y, prior.expand_as(y)), floats(4), floats(4) * 2),
    ],
)
def test_a_target_that_the_code_builds_is_compared(loss, before, after):
    def graph(target):
        model = nn.Linear(4, 4)
        return capture(lambda x: loss(model(x), target).backward(), floats(4, 4))

    assert not diff(parse(graph(before).code), graph(before)).failed
    assert diff(parse(graph(before).code), graph(after)).failed


@pytest.mark.parametrize("name", CASES)
def test_data_is_not_written_and_other_data_passes(name):
    first = CASES[name](4242, 2.0)
    assert "424" not in first.code
    stored = parse(first.code)
    assert not (found := diff(stored, CASES[name](1717, 2.0))).failed, str(found)
    assert (found := diff(stored, CASES[name](1717, 3.0))).failed and "171" not in str(found)


@pytest.mark.parametrize("name", STORED)
def test_a_file_of_format_2_that_holds_data_still_passes(name):
    stored, live = load(FORMAT_2 / f"{name}.gsnap"), CASES[name](4242, 2.0)
    for new in (live, parse(live.code)):
        assert not (found := diff(stored, new)).failed, str(found)
    assert diff(stored, CASES[name](4242, 3.0)).failed


def test_a_table_that_a_model_runs_a_layer_on_is_no_data():
    def graph(scale):
        def forward(self, size):
            return self.layer(torch.from_numpy(np.arange(4, dtype=np.float32) * scale)) * size[0]

        return capture(Net(forward, layer=nn.Linear(4, 4)), ((8, 8),))

    assert diff(graph(1), graph(2)).failed


def test_a_word_that_a_module_was_built_with_is_compared():
    def graph(layout):
        return capture(Net(lambda self, x: (x, self.layout), layout=layout), floats(2))

    assert diff(graph("nchw"), graph("nhwc")).failed


def test_a_batch_that_is_typed_into_the_step_is_code():
    model = nn.Embedding(5000, 4)
    assert "4242" in capture(lambda: model(torch.tensor([4242, 1])).sum().backward()).code


def test_what_may_be_either_is_compared_but_not_written():
    def graph(secret):
        model, x, table = nn.Linear(3, 1), floats(2, 3), torch.tensor(rows(secret)).float()
        return capture(lambda: model(table + x).sum().backward())

    assert "4242" not in graph(4242).code
    assert not diff(parse(graph(4242).code), graph(4242)).failed
    assert diff(parse(graph(4242).code), graph(1717)).failed


def test_tokens_that_a_call_leaves_on_the_model_stay_out():
    def remember(m, ids):
        m.seen.extend(ids)
        return m.embed(torch.tensor(ids))

    model = Net(remember, embed=nn.Embedding(5000, 2), seen=[0])
    assert "4321" not in capture(model, [4321, 2023]).code


def test_a_list_that_an_ignored_module_is_given_stays_out():
    model = Net(lambda m, row: m.load(row), load=Net(lambda m, row: torch.tensor(row) + 1))
    snapshot = with_calls(["load"], lambda: capture(model, [0.4321, 7.0])._snapshot)
    assert "CALLS" in Graph(snapshot).code and "4321" not in Graph(snapshot).code
    assert not diff(parse(Graph(snapshot).code), Graph(snapshot), ignore="load")
