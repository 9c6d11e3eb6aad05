"""A rule leaves a call that it does not understand, and a bug in one is not hidden."""

import random

import pytest
import torch

from pytest_graphsnap import capture
from pytest_graphsnap.canonical.draft import Draft
from pytest_graphsnap.canonical.engine import RuleError, Rules, simplify
from pytest_graphsnap.canonical.form import canonicalize
from pytest_graphsnap.canonical.rules import SPLIT_BIAS_RULES
from pytest_graphsnap.canonical.rules.spelling import SYNONYMS
from pytest_graphsnap.diff import inert
from pytest_graphsnap.graph.facts import rows
from pytest_graphsnap.graph.model import Entry, Graph
from pytest_graphsnap.graph.node import Node
from pytest_graphsnap.graph.types import TensorType
from pytest_graphsnap.graph.values import ELLIPSIS, EVERYTHING, Make, Ref, State, Sym
from tests.samples import EVERYTHING as AT_LENGTH
from tests.support import chain, floats

TYPES = [
    *[TensorType("float32", shape) for shape in [(2, 3), (2, 3), (), (0,), (None, 3), (1, 3, 2)]],
    TensorType("bool", (2, 3)), TensorType("int64", (3,)),
    TensorType("float32", (2, 3), "sparse_coo"),
    (TensorType("float32", (1, 3)),) * 2, (), "int", "any", None,
]  # fmt: skip
OPERANDS = [Ref(0), Ref(0), Ref(1), Ref(2), Ref(2), Ref(2, (0,)), State("w"), State("lost")]
PLAIN = [
    None, True, False, 0, 0, 1, 1, -1, 2, 7, -7, 10**400, 0.5, 0.0, "same", "T", "data", "i->i",
    Sym("torch.float32"), Sym("torch.contiguous_format"), ELLIPSIS, EVERYTHING,
]  # fmt: skip
KEYS = """dim dims dim0 dim1 shape size dtype out inplace p train training min max alpha bias pad
    value mode step start end length index padding dilation stride kernel_size output_size scale
    scale_factor ord unbiased correction fill_value rounding_mode memory_format copy keepdim reduce
    source destination negative_slope max_norm running_mean""".split()


def ruled_operations():
    """Group the names by the rules that they meet, so that each rule gets its share of calls."""
    names = [name.lstrip("@") for _, names in rows() for name in names]
    forms = ("{}", "torch.{}", "F.{}", "Tensor.{}", "Tensor.{}_", "torch.linalg.{}")
    forms += tuple(f"torch.ops.aten.{{}}.{overload}" for overload in ("default", "Tensor", "int"))
    groups = {}
    for op in dict.fromkeys([*SYNONYMS, *(f.format(name) for name in names for f in forms)]):
        if rules := (*SPLIT_BIAS_RULES.by_op(op), *inert.RULES.by_op(op)):
            groups.setdefault(rules, []).append(op)
    return list(groups.values())


def any_value(chance, depth=0):
    kind = chance.randrange(10 if depth < 2 else 7)
    if kind < 7:
        return chance.choice(OPERANDS if kind < 2 else PLAIN)
    items = tuple(any_value(chance, depth + 1) for _ in range(3))
    some = items[: chance.randrange(4)]
    return some if kind < 9 else chance.choice([Make("slice", items), Make("list", some)])


def any_call(chance, op, keys):
    count = chance.choice([0, 1, 1, 1, 2, 2, 3])
    args = [
        chance.choice(OPERANDS) if chance.random() < 0.6 else any_value(chance)
        for _ in range(count)
    ]
    kwargs = {
        key: any_value(chance) for key in chance.sample(keys, min(len(keys), chance.randrange(4)))
    }
    return Node(op, tuple(args), kwargs, chance.choice(TYPES))


def keys_named_by(op):
    """Most keywords mean nothing to a rule, so prefer those that its code names."""
    named = {
        c
        for rule, _ in (*SPLIT_BIAS_RULES.by_op(op), *inert.RULES.by_op(op))
        for c in rule.__code__.co_consts
    }
    return [key for key in KEYS if key in named]


@pytest.mark.slow
def test_no_call_makes_a_rule_raise():
    chance, rewritten, groups = random.Random(0), 0, ruled_operations()
    for group in groups * (3000 if AT_LENGTH else 100):
        op = chance.choice(group)
        feeder = chance.choice(["torch.reshape", "torch.permute", "torch.transpose", "getitem", op])
        inputs = [Node("input", (name,), {}, chance.choice(TYPES[:-1])) for name in "xy"]
        first = any_call(chance, feeder, ["shape", "dims", "dim0", "dim1"])
        first = first.rewired(lambda operand: Ref(0) if type(operand) is Ref else operand)
        call = any_call(chance, op, keys_named_by(op) + chance.sample(KEYS, 2))
        write = Node("Tensor.mul_", (Ref(3), 2.0), {}, call.type)
        body = [first, call, write][: chance.choice([2, 2, 3])]
        nodes = (*inputs, *body, Node("return", (Ref(len(body) + 1),), {}))
        graph = Graph(nodes, state={"w": Entry("param", TYPES[0])})
        inert.Relaxed(canonical := canonicalize(graph, split_bias=True))
        rewritten += op not in [node.op for node in canonical.nodes]
    assert rewritten > len(groups)


def test_a_bug_in_a_rule_is_an_error_that_names_the_rule_and_the_node():
    rules = Rules()

    @rules.on("torch.tanh")
    def careless(node, draft):
        return node.kwargs["dim"]

    nodes = capture(chain(act=torch.nn.Tanh()), floats(2)).nodes
    with pytest.raises(RuleError, match=r"`careless` failed on `torch.tanh\(_\)` in act.*KeyError"):
        simplify(Draft(nodes, {}), rules)
