"""Edits that leave the results as they are, and yet are not inert."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from pytest_graphsnap import capture, diff
from pytest_graphsnap.diff.inert import HarmlessWrite, IdleCast, IdleCopy, IdleDropout, Relaxed
from pytest_graphsnap.text.parse import parse
from tests.support import Net, compared, floats


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def plus(new, target, other):
    return target.add_(other) if new else target + other


#: With `new`, each writes in place, and then training raises.
BREAK_TRAINING = {
    "reflected padding": lambda h, new: plus(new, h, F.pad(h, (1, -1), mode="reflect")),
    "maximum": lambda h, new: plus(new, h, h.amax(-1, keepdim=True)),
    "index": lambda h, new: h[at := torch.arange(2)] + h[plus(new, at, 1)],
    "mask": lambda h, new: h.masked_fill(m := h > 0, 0) * (m.bitwise_not_() if new else ~m),
    "power of a number": lambda h, new: plus(new, 2**h, 1),
    "an unlisted operation": lambda h, new: plus(new, h, torch.special.log_ndtr(h).sum()),
    "a Function": lambda h, new: plus(new, h, Square.apply(h)),
    "its own operand": lambda h, new: h.mul_(h) if new else h * h,
    "saves only in place": lambda h, new: F.leaky_relu(h, inplace=new).add_(1),
    "negative slope": lambda h, new: F.leaky_relu(h, -0.5, inplace=new),
    "view as its dtype": lambda h, new: h.view(h.dtype) if new else h,
    "one of several views": lambda h, new: plus(new, h.chunk(2)[0], 1),
}


@pytest.mark.parametrize("name", BREAK_TRAINING)
def test_what_breaks_training_fails(name):
    old, new = (lambda x, new=new: BREAK_TRAINING[name](x + 1, new) for new in (False, True))
    old(floats(4, 2, 8).requires_grad_()).sum().backward()
    with pytest.raises(RuntimeError, match=r"in-?place|does not require grad"):
        new(floats(4, 2, 8).requires_grad_()).sum().backward()
    assert diff(capture(old, floats(4, 2, 8)), capture(new, floats(4, 2, 8)))


def test_a_write_that_escapes_autocast_fails():
    def product(x, new):
        with torch.autocast("cpu", torch.bfloat16):
            return ((x + 1).addmm_(x, x) if new else (x + 1).addmm(x, x)).float()

    assert not torch.equal(product(floats(4, 4), False), product(floats(4, 4), True))
    assert diff(*(capture(product, (floats(4, 4), new)) for new in (False, True)))


def test_two_results_that_become_one_tensor_fail():
    apart = capture(lambda x: ((y := x + 1).clone(), y.clone()), floats(3))
    assert diff(apart, capture(lambda x: (y := x + 1, y), floats(3)))


def test_a_copy_for_numpy_to_write_to_is_not_idle():
    def model(x, copy):
        y = x + 1
        (y.clone() if copy else y).numpy()[0] = 0
        return y * 2

    assert diff(*(capture(lambda x, c=c: model(x, c), floats(3)) for c in (True, False)))


def test_a_sparse_operand_keeps_its_side():
    code = capture(lambda a, b: b.exp() + a.to_sparse(), (floats(3), floats(3))).code
    space = {}
    exec(code, space)
    torch.testing.assert_close(
        space["forward"]({}, floats(3), floats(3)), floats(3).exp() + floats(3)
    )


def in_both_orders(parts, use):
    def joined(x, step):
        first, second = parts(x)[::step]
        return use(x, first + second)

    return (
        capture(fx.symbolic_trace(lambda x: joined(x, 1))),
        capture(fx.symbolic_trace(lambda x: joined(x, -1))),
    )


@pytest.mark.parametrize(
    ("parts", "use"),
    [
        (lambda x: (x.shape[:1], x.shape[1:]), lambda x, shape: x.view(shape)),
        (lambda x: (x.size()[:1], (-1,)), lambda x, shape: x.view(shape)),
        (lambda x: (x.split(1), x.chunk(2)), lambda x, pieces: torch.cat(pieces)),
    ],
)
def test_in_fx_sequences_do_not_commute(parts, use):
    assert diff(*in_both_orders(parts, use))


def test_in_fx_sizes_commute():
    assert not diff(*in_both_orders(lambda x: (x.shape[0], x.size(1)), lambda x, n: x * n))


def test_what_is_taken_out_is_tallied():
    def model(x):
        return F.dropout((x + 1).add_(2).float().sin().clone().cos(), 0.0).exp()

    tally = Relaxed(parse(capture(model, floats(3)).code).main.forward).taken_out
    parts = [HarmlessWrite("", "add"), IdleCast("", "float32"), IdleCopy(""), IdleDropout("")]
    assert tally == dict.fromkeys(parts, 1)


def test_idle_parts_of_two_kinds_are_two_entries():
    def model(a, b):
        return Net(lambda self, x: self.b(self.a(x)), a=Net(a), b=Net(b))

    before = model(lambda _, x: x.sin(), lambda _, x: x.cos())
    after = model(lambda _, x: x.sin().clone(), lambda _, x: F.dropout(x.cos(), 0.0))
    text = str(compared(before, after, torch.ones(2, 3)))
    assert "a copy that nothing writes to" in text and "a dropout of rate 0" in text
