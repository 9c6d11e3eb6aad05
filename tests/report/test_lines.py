"""The lines of one entry: their names, their order, and the table of a reorganised model."""

import torch
import torch.nn.functional as F
from torch import nn

from pytest_graphsnap.report.wording.change_wording import shortened
from tests.support import Net, chain, compared, floats

X = floats(2, 8)


def lines(before, after):
    (change,) = compared(before, after, X).changes
    return [f"{sign} {text}" for sign, text in change.lines]


def linear():
    return nn.Linear(8, 8)


def test_modules_of_one_name_are_told_apart():
    def model(op):
        parts = {name: chain(up=linear(), down=linear()) for name in ("time", "text")}
        return Net(lambda m, x: op(m.time(x), m.text(x)), **parts)

    assert lines(model(torch.div), model(torch.sub)) == [
        "- div = torch.div(time.down, text.down)",
        "+ sub = torch.sub(time.down, text.down)",
    ]


def test_calls_of_one_module_are_told_apart():
    def model(op):
        return Net(lambda m, x: op(m.f(x), m.f(x.exp())), f=linear())

    assert lines(model(torch.div), model(torch.sub))[1] == "+ sub = torch.sub(f, f_1)"


def test_a_value_has_one_name_on_both_sides():
    def model(order):
        def forward(x):
            a, b = (torch.arange(start, start + 8.0) for start in (1, 2))
            return x * a / b if order else x * b / a

        return forward

    found = lines(model(True), model(False))
    assert not any("arange, not arange" in line for line in found)
    removed, added = ({line[2:] for line in found if line[0] == sign} for sign in "-+")
    assert removed and added and removed.isdisjoint(added)


def test_removed_and_added_lines_stand_together_in_the_order_of_the_run():
    def before(x):
        y = x.exp()
        return F.elu(y.sin().cos() * y, 0.5)

    def after(x):
        y = x.exp()
        return F.elu(torch.maximum(y, x).tanh().abs().sqrt() * y, 0.25)

    found = [line.partition(" = ")[0] for line in lines(before, after)]
    assert found == [
        "- sin", "- cos", "+ maximum", "+ tanh", "+ abs", "+ sqrt",
        "- elu", "+ elu", "  alpha: 0.5 -> 0.25",
    ]  # fmt: skip


def test_shortening_keeps_some_of_both_signs():
    long = [(sign, str(at)) for sign in "-+" for at in range(9)]
    kept = [("-", "0"), ("-", "1"), ("+", "0"), ("+", "1"), (" ", "... 14 more lines")]
    assert shortened(long, 4) == (kept, 14)


def attend(x, q, k, v, out):
    return x + out(F.scaled_dot_product_attention(q(x), k(x), v(x)))


def nested_layer():
    def body(m, x, out):
        return attend(x, m.query, m.key, m.value, out)

    inner = Net(body, query=linear(), key=linear(), value=linear())
    return Net(lambda m, x: m.attention(x, m.out), attention=inner, out=linear())


def flat_layer():
    parts = {name: linear() for name in ("q", "k", "v", "out")}
    return Net(lambda m, x: attend(x, m.q, m.k, m.v, m.out), **parts)


def test_a_reorganised_model_is_one_table_of_keys():
    before = chain(encoder=chain(layer=nn.Sequential(*(nested_layer() for _ in range(4)))))
    after = chain(layers=nn.Sequential(*(flat_layer() for _ in range(4))))
    assert [" ".join(line.split()) for line in lines(before, after)] == [
        "32 checkpoint keys renamed, and 8 operations moved with them:",
        "encoder.layer.{0..3}.attention.key.{bias,weight} -> layers.{0..3}.k.{bias,weight}",
        "encoder.layer.{0..3}.attention.query.{bias,weight} -> layers.{0..3}.q.{bias,weight}",
        "encoder.layer.{0..3}.attention.value.{bias,weight} -> layers.{0..3}.v.{bias,weight}",
        "encoder.layer.{0..3}.out.{bias,weight} -> layers.{0..3}.out.{bias,weight}",
    ]


def test_layers_that_get_other_numbers_are_listed_in_step():
    def stack(depth):
        return nn.Sequential(*(chain(a=linear(), b=linear()) for _ in range(depth)))

    before = chain(low=stack(2), high=chain(rest=stack(3)))
    assert [" ".join(line.split()) for line in lines(before, chain(layers=stack(5)))[1:]] == [
        "high.rest.{0..2}.* -> layers.{2..4}.*",
        "low.{0..1}.* -> layers.{0..1}.*",
    ]
