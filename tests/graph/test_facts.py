"""The table of operations, held against torch's schemas and against what its samples really do."""

import contextlib
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from pytest_graphsnap.capture.pytorch.functions import Kind, identify
from pytest_graphsnap.graph import ops
from pytest_graphsnap.graph.facts import UNKNOWN, Aliases, Draws, Saves, facts, row_name, rows
from pytest_graphsnap.graph.node import Node
from pytest_graphsnap.graph.tags import Writes
from pytest_graphsnap.graph.types import TensorType
from pytest_graphsnap.graph.values import Ref
from tests import samples

pytestmark = pytest.mark.filterwarnings("ignore")


def named(trait):
    return [name for stated, names in rows() if trait in stated for name in names]


def aten_schemas():
    for schema in torch._C._jit_get_all_schemas():
        space, _, name = schema.name.partition("::")
        if space == "aten" and any("Tensor" in str(r.type) for r in schema.returns):
            yield f"torch.ops.aten.{name}.{schema.overload_name or 'default'}", schema


def test_each_name_has_one_row():
    counts = Counter(named("aliases"))
    assert [name for _, names in rows() for name in names if counts[name] != 1] == []


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases lack some of the names")
def test_each_name_is_one_of_torchs():
    spaces = (torch, F, torch.Tensor, torch.linalg, torch.special, torch.fft, torch.nn.init)
    real = {row_name(f"torch.{name}") for space in spaces for name in dir(space)}
    real |= {row_name(f"torch.ops.aten.{n[6:]}") for n in torch._C._dispatch_get_all_op_names()}
    real |= {"to_local", "redistribute", "full_tensor"}  # DTensor's.
    assert [name for name in named("aliases") if name.isidentifier() and name not in real] == []


def test_a_schema_that_aliases_is_said_to():
    views = [
        op
        for op, schema in aten_schemas()
        if any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
        and torch._C._dispatch_has_kernel(
            op.replace("torch.ops.aten.", "aten::").removesuffix(".default")
        )
    ]
    assert len(views) > 50
    assert [op for op in views if facts(op).aliases is Aliases.NONE] == []


def test_a_seeded_operator_is_said_to_draw_or_takes_a_rate():
    silent = []
    for op, schema in aten_schemas():
        *_, name, overload = op.split(".")
        seeded = (
            torch.Tag.nondeterministic_seeded
            in getattr(getattr(torch.ops.aten, name), overload).tags
        )
        rated = {"dropout", "dropout_p"} & {argument.name for argument in schema.arguments}
        if seeded and not rated and facts(op).draws is Draws.IF_ASKED:
            silent.append(op)
    assert [op for op in silent if "_nested_tensor_softmax" not in op] == []  # Tagged in error.


def test_a_twin_that_autocast_changes_is_said_to_widen():
    def cast(name):
        overloads = getattr(torch.ops.aten, name).overloads()
        names = [f"aten::{name}.{overload}".removesuffix(".default") for overload in overloads]
        return any(
            torch._C._dispatch_has_kernel(n)
            and torch._C._dispatch_has_kernel_for_dispatch_key(n, key)
            for n in names
            for key in ("AutocastCPU", "AutocastCUDA")
        )

    changed = [name for name in named("twin") if cast(name)]
    assert changed and [name for name in changed if not facts(f"torch.{name}").widens] == []


def test_what_commutes_does():
    a, b = torch.tensor([[3], [0], [-2]]), torch.tensor([1, 0, 3], dtype=torch.int32)
    for name in [name for name in named("commutes") if name.isidentifier()]:
        x, y = (a, b) if "bitwise" in name else (a.double(), b.float())
        function = getattr(torch, name)
        torch.testing.assert_close(function(x, y), function(y, x), rtol=0, atol=0)


def test_the_worst_is_assumed_of_the_rest():
    for op in ("torch.new_thing", "torch.ops.aten.new_thing.default", "torch.sparse.softmax"):
        assert facts(op) is UNKNOWN
    assert (UNKNOWN.aliases, UNKNOWN.saves, UNKNOWN.evaluable) == (Aliases.ANY, Saves.ALL, False)


@pytest.mark.parametrize(
    "op",
    """torch.save torch.load torch.from_file torch.compile torch.cond torch.manual_seed
    torch.set_default_dtype torch.distributed.gather torch.distributed.all_reduce torch.hub.load
    torch.os.truncate torch.sparse.mm torch.as_strided_copy Tensor.set_ Tensor.resize_
    Tensor.apply_ Tensor.type Tensor.backward Tensor.register_hook torch._unsafe_index getattr add
    torch.ops.aten._unsafe_index.Tensor torch.ops.aten._reshape_alias.default torch.ops.mine.add
    torch.ops.aten.remainder.int torch.ops.aten.remainder torch.ops.aten.mul.left_t operator.pow
    torch.ops.aten.relu._op torch.ops.aten.relu.default._op operator.attrgetter operator.getitem
    F.triplet_margin_with_distance_loss gap opaque""".split(),
)
def test_what_reaches_outside_its_operands_is_not_evaluable(op):
    assert not ops.evaluable(op)


def test_what_models_are_made_of_is_evaluable():
    used = """getitem setitem accumulate Tensor.add_ Tensor.copy_ Tensor.to torch.zeros F.one_hot
    torch._grouped_mm F.scaled_dot_product_attention F.dropout F.interpolate torch.linalg.norm
    torch.ops.aten.linalg_vector_norm.default torch.ops.aten.native_layer_norm_backward.default
    torch.ops.aten.mul.Tensor torch.ops.aten.div.Tensor_mode torch.ops.aten.select.int""".split()
    assert [op for op in used if not ops.evaluable(op)] == []


def test_reading_the_table_needs_no_torch():
    code = "from pytest_graphsnap.graph import ops; import sys; ops.evaluable('torch.add')"
    subprocess.run([sys.executable, "-c", code + "; assert 'torch' not in sys.modules"], check=True)


def storage(tensor):
    dense = tensor.layout is torch.strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if dense else None


def tensors(tree):
    parts = tree if isinstance(tree, tuple) else [tree]  # torch's named results are leaves.
    return [leaf for leaf in tree_leaves(list(parts)) if torch.is_tensor(leaf)]


def unchanged(now, before):
    return now.shape == before.shape and bool(((now == before) | (now != now)).all())


class Witness:
    """Runs calls, and notes each thing that one does although the table says that it does not."""

    def __init__(self):
        self.lies, self.seen = set(), Counter()

    def run(self, func, args, kwargs, with_autograd):
        function = identify(func)
        if function.kind is not Kind.OPERATION or function.attribute:
            return func(*args, **kwargs)
        node, given = self._node(function, args[::-1] if function.reflected else args, kwargs)
        dense = {ref: t for ref, t in given.items() if storage(t) and not t.is_conj()}
        before = {ref: (storage(t), t.detach().clone()) for ref, t in dense.items()}
        kept, state = [], torch.get_rng_state()
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.detach()) or kept[-1], lambda t: t
        )
        with hooks if with_autograd else contextlib.nullcontext():
            result = func(*args, **kwargs)
        results = tensors(result)
        types = [TensorType(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for t in results]
        node = Node(node.op, node.args, node.kwargs, tuple(types) or None, tags=node.tags)

        def places(refs):
            return {before[ref][0] for ref in refs if ref in before}

        theirs, made = places(before), set(map(storage, results)) - {None}
        changed = [ref for ref, t in dense.items() if not unchanged(t.detach(), before[ref][1])]
        self._check(node, "aliases", made & theirs, places(ops.aliased(node)))
        self._check(node, "writes", places(changed), places(ops.written(node)))
        drew = not torch.equal(state, torch.get_rng_state())
        self._check(node, "draws", {True} if drew else set(), {ops.draws(node)})
        operands, keeps_result = ops.saved(node)
        allowed = places(operands) | (made if keeps_result else set())
        self._check(node, "saves", set(map(storage, kept)) & (theirs | made), allowed)
        if ops.is_contiguous(node):
            self._check(node, "is contiguous", {t.is_contiguous() for t in results}, {True})
        return result

    def _node(self, function, args, kwargs):
        given = {}

        def encode(value):
            if not torch.is_tensor(value):
                return tuple(map(encode, value)) if isinstance(value, list | tuple) else value
            given[ref := Ref(len(given))] = value
            return ref

        plan = function.plan(args, kwargs)
        operands, keywords = plan.bind(args, kwargs)
        tags = tuple(Writes(int(at) if at.isdigit() else at) for at in plan.writes)
        keywords = {key: encode(value) for key, value in keywords.items()}
        return Node(function.op, encode(operands), keywords, tags=tags), given

    def _check(self, node, what, real, stated):
        self.seen[what] += bool(real)
        if not real <= stated:
            self.lies.add(f"{node.op} {what}")


class Functions(TorchFunctionMode):
    def __init__(self, witness):
        super().__init__()
        self.witness = witness

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.witness.run(func, args, kwargs or {}, with_autograd=True)


class Operators(TorchDispatchMode):
    def __init__(self, witness):
        super().__init__()
        self.witness = witness

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.witness.run(func, args, kwargs or {}, with_autograd=False)


def accepts(function, args, kwargs):
    try:
        function(*samples.cloned(args), **samples.cloned(kwargs))
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return False
    return True


def turned(tree):
    """The same values, with the axes in reverse order in memory."""

    def turn(t):
        if not torch.is_tensor(t) or t.layout is not torch.strided:
            return t
        axes = list(reversed(range(t.dim())))
        return t.permute(axes).contiguous().permute(axes)

    return tree_map(turn, tree)


def variants(op, args, kwargs):
    yield op.op, args, kwargs
    if op.inplace_variant:
        yield op.inplace_variant, args, kwargs
    if facts("torch." + op.name.rpartition(".")[2]).contiguous:
        yield op.op, turned(args), kwargs


@pytest.mark.slow
def test_samples_do_only_what_the_table_says():
    witness = Witness()
    for op in samples.operations():
        for sample in samples.samples_of(op, 3, requires_grad=op.supports_autograd):
            for function, args, kwargs in variants(op, *sample):
                if not accepts(function, args, kwargs):
                    continue
                copies = samples.cloned((args, kwargs)), samples.cloned((args, kwargs))
                with Functions(witness):
                    function(*copies[0][0], **copies[0][1])
                with Operators(witness):
                    results = tensors(function(*copies[1][0], **copies[1][1]))
                    roots = [t for t in results if t.requires_grad and storage(t)]
                    with contextlib.suppress(RuntimeError):  # Not every formula exists.
                        torch.autograd.backward(roots, [torch.ones_like(t) for t in roots])
    assert not witness.lies, "\n".join(sorted(witness.lies))
    assert len(witness.seen) == 5 and min(witness.seen.values()) > 10


X = torch.linspace(-2, 2, 48).view(2, 3, 8)
#: What torch has no samples of.
OTHER_CALLS = [
    lambda x: x.dequantize(),
    lambda x: torch.empty(0).set_(x.detach()),
    lambda x: x.unsafe_split_with_sizes([1, 1]),
    lambda x: F.silu(x, inplace=1),
    lambda x: F.pad(x, (1, 1), mode="reflect"),
    lambda x: 2**x,
    lambda x: x[torch.tensor([1, 0])],
    lambda x: torch.batch_norm_update_stats(x.detach(), torch.zeros(3), torch.ones(3), 0.1),
    lambda x: torch.instance_norm(
        x, None, None, torch.zeros(3), torch.ones(3), True, 0.1, 1e-5, False
    ),
    lambda x: F.fractional_max_pool2d(x, 2, output_size=2, return_indices=True),
    lambda x: F.gumbel_softmax(x),
    lambda x: torch.nn.init.trunc_normal_(x.detach()),
    lambda x: torch.nn.LSTM(8, 4, 2, dropout=0.5)(x),
]


@pytest.mark.parametrize("call", OTHER_CALLS)
def test_other_calls_do_only_what_the_table_says(call):
    witness, x = Witness(), X.clone().requires_grad_().clone()
    with Functions(witness):
        call(x)
    assert not witness.lies and any(witness.seen.values())
