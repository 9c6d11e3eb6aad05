"""Format 1 did not know that a fractional pool with indices draws."""

import pytest
import torch
import torch.nn.functional as F

from pytest_graphsnap import capture, diff

X = torch.ones(1, 2, 8, 8)
SHAPE = "f32[1, 2, 4, 4]"
ESCAPE = 'escape("the random generator was set or used out of sight")'
POOL = (
    f'p: "({SHAPE}, i64[1, 2, 4, 4])" = '
    "F.fractional_max_pool2d_with_indices(x, kernel_size=2, output_size=4, return_indices=True)"
)
DROP = 'd: "f32[1, 2, 8, 8]" = F.dropout(x, p=0.5)'


def pool(x, size=2):
    return F.fractional_max_pool2d(x, size, output_size=4, return_indices=True)[0]


def seeded(x, size=2):
    torch.manual_seed(3)
    return pool(x, size)


def forked(x, size=2):
    with torch.random.fork_rng():
        return seeded(x, size)


def reordered(x, size=2):
    pooled = pool(x, size)
    return F.dropout(x), pooled


def seeded_for_dropout(x, seed=2):
    torch.manual_seed(seed)
    return F.dropout(x), pool(x)


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (seeded, [ESCAPE, POOL, "return p[0]"]),
        (forked, [POOL, "return p[0]"]),
        (reordered, [ESCAPE, DROP, POOL, "return (d, p[0])"]),
        (
            seeded_for_dropout,
            [ESCAPE, '_: "| random" = torch.manual_seed(2)', DROP, POOL, "return (d, p[0])"],
        ),
    ],
)
def test_an_unchanged_model_passes_and_a_changed_one_fails(tmp_path, model, body):
    stored = tmp_path / "old.gsnap"
    head = '# graphsnap 1\nimport torch\nSTATE = {}\ndef forward(self, x: "f32[1, 2, 8, 8]"):'
    stored.write_text("\n    ".join([head, *body]) + '\n__all__ = ["forward"]\n')
    assert not diff(stored, capture(model, X))
    assert diff(stored, capture(lambda x: model(x, 3), X))
