"""Rewrites that agree on ordinary values. Each has a witness, which plain torch confirms."""

from functools import partial
from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_graphsnap.verify.answer import Aspect, Case, Reason, Unknown
from tests.support import Net, compared, effect, floats

X = floats(2, 6, 8)
MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
IDS = torch.tensor([[5, 6, 102, 102, 102, 102]] * 2)
LONG = torch.ones(32, 4096, dtype=torch.bool)


def net(function):
    torch.manual_seed(0)
    model = Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8), table=nn.Embedding(200, 8))
    model.register_buffer("memory", torch.zeros(8))
    return model


def why_it_fails(found):
    assert found.failed
    answer = effect(found)
    if isinstance(answer, Unknown):
        return answer.reason
    return answer.case if answer.aspect is Aspect.VALUES else answer.aspect


def masked(m, x, mask):
    return m.a(x).masked_fill(mask[..., None] == 0, -inf)


def waves(dtype):
    return lambda m, x: x * torch.arange(len(x)).to(dtype).float().cos()[:, None]


def causal(dtype):
    return lambda m, x: x @ x.T * ((at := torch.arange(len(x), dtype=dtype))[:, None] >= at)


def filled(dtype):
    def forward(m, x):
        table = torch.zeros(len(x), dtype=dtype)
        table[:] = torch.arange(len(x))
        return x * table.float().cos()[:, None]

    return forward


def by_default(dtype):
    def forward(m, x):
        torch.set_default_dtype(dtype)
        try:
            return x * (torch.arange(len(x)) / 3).float()[:, None]
        finally:
            torch.set_default_dtype(torch.float32)

    return forward


#: Why it fails, the old and the new code, the recorded inputs, and those that tell the two apart.
#: The reason is the kind of values on which results differ, or how else they do, or why it is open.
VALUES = {
    "padding is no longer left out": (
        Case.NAMED,
        lambda m, ids: (m.table(ids) * (ids != 102)[..., None]).sum(1) / (ids != 102).sum(1, True),
        lambda m, ids: m.table(ids).sum(1) / (ids != 102).sum(1, True),
        (IDS,),
        (IDS,),
    ),
    "the last end token for the first": (
        Case.NAMED,
        lambda m, ids: (ids == 102).int().argmax(-1),
        lambda m, ids: ((ids == 102) * torch.arange(6)).argmax(-1),
        (IDS,),
        (IDS,),
    ),
    "a count of zero tokens": (
        Case.EMPTY_MASK,
        lambda m, x, mask: (x[..., 0] * mask).sum() / mask.sum().clamp(min=1),
        lambda m, x, mask: (x[..., 0] * mask).sum() / mask.sum(),
        (X, MASK),
        (X, MASK * 0),
    ),
    "a count of zero labels": (
        Case.NAMED,
        lambda m, x, labels: x.sum() / (labels != -100).sum().clamp(min=1),
        lambda m, x, labels: x.sum() / (labels != -100).sum(),
        (X, IDS),
        (X, IDS * 0 - 100),
    ),
    "a product lets an infinity through": (
        Case.ORDINARY,
        lambda m, x, mask: masked(m, x, mask).log_softmax(1).masked_fill(mask[..., None] == 0, 0),
        lambda m, x, mask: masked(m, x, mask).log_softmax(1) * mask[..., None],
        (X, MASK),
        (X, MASK),
    ),
    "a product lets 0 / 0 through": (
        Case.EMPTY_ROW,
        lambda m, x, mask: torch.where(mask.any(1, True), x[:, 0] / mask.sum(1, True), 0),
        lambda m, x, mask: mask.any(1, True) * (x[:, 0] / mask.sum(1, True)),
        (X, MASK.bool()),
        (X, MASK > 1),
    ),
    "a guard against rounding": (
        Reason.BLIND,
        lambda m, x, y: F.cosine_similarity(x, y, -1).clamp(-1, 1).acos(),
        lambda m, x, y: F.cosine_similarity(x, y, -1).acos(),
        (X, X.flip(0)),
        (floats(99, 8), floats(99, 8)),
    ),
    "elements that cancel": (
        Case.ZEROS,
        lambda m, x: torch.where((x == 0).all(-1, True), m.a.bias, x),
        lambda m, x: torch.where(x.sum(-1, True) == 0, m.a.bias, x),
        (X,),
        (torch.tensor([1.0, -1.0] * 4),),
    ),
    "a long count in bfloat16": (
        Aspect.LOWER_PRECISION,
        lambda m, mask: mask.sum(-1).float(),
        lambda m, mask: mask.bfloat16().sum(-1).float(),
        (LONG,),
        (LONG[:, 5:],),
    ),
    "integers through float32": (
        Aspect.CANCELLATION,
        lambda m, n: n // 7,
        lambda m, n: (n / 7).floor().long(),
        (IDS,),
        (IDS + 2**31,),
    ),
    "positions in bfloat16": (
        Aspect.LOWER_PRECISION,
        waves(torch.float32),
        waves(torch.bfloat16),
        (X[0],),
        (floats(300, 8),),
    ),
    "positions that go through bfloat16 and back": (
        Aspect.LOWER_PRECISION,
        lambda m, x: x[torch.arange(len(x))],
        lambda m, x: x[torch.arange(len(x), dtype=torch.bfloat16).long()],
        (X[0],),
        (floats(299, 8),),
    ),
    "a causal mask from positions in bfloat16": (
        Aspect.LOWER_PRECISION,
        causal(torch.int64),
        causal(torch.bfloat16),
        (X[0],),
        (floats(300, 8),),
    ),
    "tokens counted in bfloat16": (
        Aspect.LOWER_PRECISION,
        lambda m, x: (x > -9).cumsum(0),
        lambda m, x: (x > -9).bfloat16().cumsum(0).long(),
        (X[0],),
        (floats(300, 8),),
    ),
    "positions in a byte": (
        Aspect.LOWER_PRECISION,
        waves(torch.float32),
        waves(torch.uint8),
        (X[0],),
        (floats(300, 8),),
    ),
    "positions written into bfloat16": (
        Aspect.LOWER_PRECISION,
        filled(torch.float32),
        filled(torch.bfloat16),
        (X[0],),
        (floats(300, 8),),
    ),
    "a mask's number is rounded": (
        Case.ORDINARY,
        lambda m, x: x + (x > 0).float() * -1e4,
        lambda m, x: x + (x > 0).bfloat16() * -1e4,
        (X,),
        (X,),
    ),
    "a mask's number no longer overflows": (
        Case.ORDINARY,
        lambda m, x: x + ((x > 0).half() * -(2.0**20)).float(),
        lambda m, x: x + (x > 0).float() * -(2.0**20),
        (X,),
        (X,),
    ),
    "a sum of constants is no longer rounded": (
        Case.ORDINARY,
        lambda m, x: x * ((x > 0).bfloat16() * 256 + 1).float(),
        lambda m, x: x * ((x > 0).float() * 256 + 1),
        (X,),
        (X,),
    ),
    "positions are rounded before what is rounded anyway": (
        Aspect.LOWER_PRECISION,
        lambda m, x: x * torch.arange(len(x)).sin().to(x)[:, None],
        lambda m, x: x * torch.arange(len(x)).to(x).float().sin().to(x)[:, None],
        (X[0].bfloat16(),),
        (floats(300, 8).bfloat16(),),
    ),
    "indices go through bfloat16": (
        Aspect.LOWER_PRECISION,
        lambda m, x: x.argsort(0),
        lambda m, x: x.argsort(0).bfloat16().long(),
        (X[0],),
        (floats(300, 8),),
    ),
    "a hash is no longer rounded": (
        Aspect.HIGHER_PRECISION,
        lambda m, ids: ((ids * 100_000_007).float() % 400).long(),
        lambda m, ids: (ids * 100_000_007) % 400,
        (IDS,),
        (IDS,),
    ),
    "a table in another default dtype": (
        Aspect.LOWER_PRECISION,
        by_default(torch.float32),
        by_default(torch.bfloat16),
        (X[0],),
        (X[0],),
    ),
    "a float compared with a flag": (
        Case.ZEROS,
        lambda m, x: x > (x > 0),
        lambda m, x: x >= (x > 0),
        (X,),
        (X * 0,),
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_values(name):
    reason, old, new, recorded, witness = VALUES[name]
    assert not torch.allclose(*(net(f)(*witness).double() for f in (old, new)), rtol=1e-9)
    assert why_it_fails(compared(net(old), net(new), recorded)) is reason


EXACT = {
    "ones": lambda x, dtype: x * torch.ones(6, 8, dtype=dtype).tril().flip(0).to(x),
    "all but the diagonal": lambda x, dtype: x * (1 - torch.eye(6, 8, dtype=dtype)).to(x),
    "a mask": lambda x, dtype: x + torch.full((6, 8), -inf, dtype=dtype).triu(1).to(x),
    "rounded once": lambda x, dtype: x + torch.full((8,), -1e9, dtype=dtype).bfloat16().to(x),
    "a half": lambda x, dtype: x * torch.tensor(0.5, dtype=dtype),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("x", [X, X.bfloat16()], ids=["float32", "bfloat16"])
def test_a_constant_that_comes_out_the_same_may_be_made_in_any_dtype(name, x):
    old, new = (partial(EXACT[name], dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    assert torch.equal(old(x), new(x))
    assert not compared(lambda x: old(x), lambda x: new(x), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_positions_may_be_cast_as_torch_would_cast_them(dtype):
    def old(x):
        return x * torch.arange(8)

    assert not compared(old, lambda x: x * torch.arange(8).to(dtype), X.to(dtype))


def custom(backward):
    class Flip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.flip(1))

    Flip.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return lambda m, x: Flip.apply(m.a(x))


def recomputed(activation, **options):
    def block(m, x):
        return F.dropout(activation(m.a(x)))

    return lambda m, x: checkpoint(block, m, x, use_reentrant=False, **options)


def remembering(keep):
    return lambda m, x: x * m.memory.copy_(keep(m.a(x)[0, 0])).detach().clone()


GRADIENTS = {
    "a backward ignores its argument": (custom(lambda g: g.flip(1)), custom(torch.ones_like)),
    "a backward forgets to flip": (custom(lambda g: g.flip(1)), custom(lambda g: g)),
    "recomputing draws anew, beside a rewrite": (
        recomputed(F.silu),
        recomputed(lambda h: h * h.sigmoid(), preserve_rng_state=False),
    ),
    "a gradient of zero for an unused layer": (
        lambda m, x: m.a(x) + 0 * m.b(x).sum(),
        lambda m, x: m.a(x),
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    def gradients(model):
        (model(X) * X).sum().backward()
        return [model.a.weight.grad.tolist(), model.b.weight.grad is None]

    old, new = GRADIENTS[name]
    assert gradients(net(old)) != gradients(net(new))
    reason = Aspect.DRAWS if "draws" in name else Aspect.GRADIENTS
    assert why_it_fails(compared(net(old), net(new), X, backward=True)) is reason


def test_a_buffer_that_keeps_the_graph():
    found = compared(net(remembering(torch.detach)), net(remembering(lambda h: h)), X)
    assert found and "gradients only" in str(found)


def test_an_output_that_can_no_longer_be_written_to():
    old, new = (lambda x: (x + 1).repeat(3, 1)), (lambda x: (x + 1).expand(3, -1))
    assert why_it_fails(compared(old, new, floats(1, 4))) is Aspect.ALIASING


def test_a_sparse_gradient():
    found = compared(nn.Embedding(200, 8, sparse=True), nn.Embedding(200, 8), IDS)
    assert found.failed and effect(found) == Unknown(Reason.NOT_PURE, "sparse")


@pytest.mark.parametrize("all_frozen", [False, True])
def test_no_grad_around_frozen_weights_matters_only_if_nothing_is_trained(all_frozen):
    old, new = net(torch.no_grad()(lambda m, i: m.table(i))), net(lambda m, i: m.table(i))
    for model in (old, new):
        (model if all_frozen else model.table).requires_grad_(False)
    assert bool(compared(old, new, IDS)) == all_frozen
