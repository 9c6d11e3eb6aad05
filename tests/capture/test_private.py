"""One test for each private torch API, so that a release that moves one fails here first."""

import inspect
import subprocess
import sys

import pytest
import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.overrides import TorchFunctionMode

from pytest_graphsnap import fake_world
from pytest_graphsnap.capture.intercept.session_patches import without_compiling
from pytest_graphsnap.capture.pytorch import private
from pytest_graphsnap.capture.pytorch.patch_table import Target, patched


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Operators(private.DispatchMode):
    def __init__(self, look=lambda func, args: func):
        super().__init__()
        self.seen, self.look = [], look

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(self.look(func, args))
        return func(*args, **kwargs or {})


def test_grad_switches_reach_a_function_mode_and_our_own_looks_do_not():
    x = torch.ones(1)
    with Functions() as mode:
        with private.no_torch_function():
            x.exp()
            assert not private.subclasses_enabled()
        with torch.no_grad():
            assert private.subclasses_enabled()
    assert set(mode.seen) == {private.set_grad_enabled}
    assert nn.Parameter.__torch_function__ is private.disabled_torch_function


def test_rewrapping_reaches_no_mode():
    x = torch.ones(1)
    with Functions() as mode:
        assert nn.Parameter(x) is not x.as_subclass(torch.Tensor)
    assert not mode.seen


def test_regions_can_be_told():
    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + private.forward_ad_enabled()

    assert private.forward_ad_enabled() and Look.apply(torch.zeros(1)) == 0
    with torch.autocast("cpu"):
        assert private.any_autocast_enabled()
    inside = torch.vmap(lambda x: x + (private.current_transform() is not None))(torch.zeros(1))
    assert (
        inside == 1 and private.current_transform() is None and not private.any_autocast_enabled()
    )


def test_a_dispatch_mode_can_step_aside():
    x = torch.ones(1)
    with Operators() as mode:
        assert not hasattr(mode, "_mode_key") and mode.suspend()
        x.exp()
        mode.resume()
        with private.no_dispatch_mode():
            x.cos()
        x.sin()
    assert mode.seen == [torch.ops.aten.sin.default]
    assert isinstance(mode.seen[0], private.Operator)
    assert isinstance(torch.ops.aten.sin, private.OperatorPacket)
    assert isinstance(torch.ops.higher_order.cond, private.HigherOrderOperator)


def test_the_running_autograd_node_tells_when_it_was_made():
    number = private.next_sequence_number()
    y, seed = torch.ones((), requires_grad=True).sin(), torch.ones(())
    with Operators(lambda *_: private.sequence_number(private.current_autograd_node())) as mode:
        y.backward(seed)
    assert mode.seen[0] == number


def test_fake_tensors_follow_autocast():
    with private.fake_mode(), torch.autocast("cpu"):
        assert private.faking() and (torch.empty(2, 2) @ torch.empty(2, 2)).dtype is torch.bfloat16
    assert not private.faking()


def test_schemas_name_the_arguments():
    schema = private.schema_of(torch.ops.aten.gelu.default)
    assert [argument.name for argument in schema.arguments] == ["self", "approximate"]
    assert schema in private.schemas("aten::gelu")


def test_storages_and_versions():
    x = torch.ones(4)
    assert private.storage_id(x) == private.storage_id(x[1:]) != private.storage_id(x.clone())
    assert private.is_view(x[1:]) and not private.is_view(x)
    assert private.version(x.add_(1)) == 1
    private.set_version(x, 0)
    assert private.version(x) == 0


def test_a_modules_registries():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("table", torch.ones(1), persistent=False)
    parameters, buffers, children, transient = private.registered(module)
    assert (list(parameters), list(buffers), children, transient) == (
        ["weight", "bias"],
        ["table"],
        {},
        {"table"},
    )
    assert set(private.REGISTRIES) <= vars(module).keys() and not private.edits_state_dict(module)
    module.register_state_dict_post_hook(lambda *_: None)
    assert private.edits_state_dict(module)
    assert any(table for name, table in vars(module).items() if private.is_hook_table(name))


def test_wrappers_are_known_and_dynamo_is_kept_out():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    compiled = torch.compile(nn.ReLU(), backend=lambda *_: pytest.fail("compiled"))
    assert private.is_compiled(type(compiled))
    assert private.is_checkpoint_wrapper(type(checkpoint_wrapper(nn.ReLU())))
    with without_compiling():
        assert compiled(-torch.ones(1)) == 0


def test_distributed_internals():
    with fake_world(2):
        world, mesh = torch.distributed.group.WORLD, init_device_mesh("cpu", (2,))
        assert private.group_named(world.group_name) is world
        assert "ProcessGroup" in str(private.script_type(world.boxed()))
        assert private.local_part(distribute_tensor(torch.ones(4), mesh, [Shard(0)])).shape == (2,)
        assert not private.has_comm_hook(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))
        model = fully_shard(nn.Linear(2, 2), mesh=mesh)
        model(torch.ones(2))
        assert [len(order) for order in private.forward_order(model)] == [1, 1]


def test_the_names_that_reach_a_mode():
    x, names = torch.ones(1), private.QUERIES.split()
    with Functions() as functions, Operators() as operators:
        x.item(), x.exp(), F.gelu(x)
    assert functions.seen[1].__qualname__.startswith(private.TENSOR_CLASSES)
    assert functions.seen[2] is private.NN_BUILTINS["torch._C._nn"].gelu
    assert str(operators.seen[0]) == f"aten.{private.ITEM}.default"
    assert all(hasattr(torch.Tensor, name) or hasattr(torch, name) for name in names)
    assert "ceil_mode" in inspect.signature(private.with_signature(F.max_pool2d)).parameters


def test_a_pending_collective_waits_when_it_is_used():
    with fake_world(2):
        pending = funcol.all_reduce(torch.ones(1), "sum", torch.distributed.group.WORLD)
        assert type(pending).__name__ == private.PENDING_COLLECTIVE
        with Operators() as mode:
            pending.wait()
    assert [f"torch.ops.{op}" for op in mode.seen] == [private.WAIT]


def test_pack_hooks_can_be_wrapped():
    x, hooks = torch.ones((), requires_grad=True), torch.autograd.graph.saved_tensors_hooks
    with (
        patched({Target.PUSH_PACK_HOOKS: lambda push: lambda _, un: push(torch.zeros_like, un)}),
        hooks(torch.clone, torch.clone),
    ):
        x.sin().backward()
    assert x.grad == 1


def test_a_backward_pass_keeps_function_modes():
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(torch.neg)
    loss, seed = x * 2, torch.ones(())
    with Watch():
        private.run_backward([loss], [seed])
    assert seen == [torch.neg] and x.grad == -2


def test_hooks_are_numbered_and_a_bare_module_is_not_built():
    module = nn.Linear(1, 1)
    kept, _ = (module.register_forward_hook(print) for _ in range(2))
    assert private.hooks_since(module, kept.id + 1) == [(module._forward_hooks, kept.id + 1)]
    assert private.has_call_hooks(module) and not private.has_call_hooks(nn.Linear(1, 1))
    assert private.is_built(module) and not private.is_built(object.__new__(nn.Linear))


def test_a_function_mode_hears_how_a_module_reads_its_device():
    with Functions() as mode:
        nn.Identity().to("cpu")
    assert private.parse_to in mode.seen


def test_what_a_training_step_is_followed_by():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.5)
    clipping = "clip_grad_norm_ clip_grad_value_ get_total_norm clip_grads_with_norm_".split()
    for function in (type(optimizer).step, *(getattr(torch.nn.utils, name) for name in clipping)):
        (cell,) = private.wrapped_cells(function)
        assert cell.cell_contents is function.__wrapped__
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.StepLR(optimizer, 1), schedulers.StepLR(optimizer, 2)]
    assert private.scheduler_parts(schedulers.ChainedScheduler(parts)) == (parts, None)
    assert private.scheduler_parts(schedulers.SequentialLR(optimizer, parts, [3])) == (parts, [3])
    assert private.last_rates(parts[0]) == [0.5]
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(torch.ones(()))
    assert private.loss_scale(scaler) == (torch.tensor(4.0), 4.0)


def test_a_decomposition_is_found_by_its_operator():
    x, norm = torch.arange(6.0).reshape(2, 3), torch.ops.aten.native_layer_norm.default
    arguments = (x, [3], None, None, 1e-5)
    torch.testing.assert_close(private.decomposition(norm)(*arguments), norm(*arguments))


@pytest.mark.slow
def test_dynamo_is_kept_out_when_the_model_is_the_first_to_import_it():
    program = """
import torch
from pytest_graphsnap.capture.intercept.session_patches import without_compiling
real = torch.compile
with without_compiling():
    assert not torch.compile(lambda x: torch.compiler.is_compiling(), backend="eager")(1)
assert torch.compile is real
again = torch.compile(lambda x: (x + 1, torch.compiler.is_compiling()), backend="eager")
assert again(torch.ones(1))[1]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_modes_are_counted_but_for_a_default_device():
    with torch.device("cpu"):
        assert (private.function_depth(), private.dispatch_depth()) == (0, 0)
        with Functions(), Operators():
            assert (private.function_depth(), private.dispatch_depth()) == (1, 1)


def test_a_module_that_is_compiled_in_place_is_known():
    module = nn.ReLU()
    assert not private.is_compiled_module(module)
    assert private.is_compiled_module(torch.compile(nn.ReLU(), backend="eager"))
    module.compile(backend="eager")
    assert private.is_compiled_module(module)


def test_a_modules_hook_tables():
    module = nn.Linear(1, 1)
    assert any(table is module._forward_hooks for table in private.empty_hook_tables(module))
    module.register_full_backward_hook(print)
    assert private.empty_hook_tables(module) == ()
    assert private.empty_hook_tables(object.__new__(nn.Linear)) == ()


def test_sparse_parts():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    indices, values = private.sparse_parts(tensor)
    values.neg_()
    assert indices.tolist() == [[1, 1]] and tensor.to_dense().tolist() == [0, -5]


@pytest.mark.slow
def test_dynamo_skips_a_marked_frame_and_tells_it_that_it_is_on():
    seen = []

    def marked(x):
        seen.append((torch.compiler.is_compiling(), bool(private.dynamo_callback())))
        return x + 1

    private.never_compile_alone(marked)
    marked(torch.ones(1))
    torch.compile(marked, backend="eager")(torch.ones(1))
    assert seen == [(False, False), (False, True)]


def test_every_collective_passes_one_dispatch_key_and_gives_its_handle():
    seen = []

    def around(operator, named, run):
        seen.append((sorted(named), private.work_of(result := run())))
        return result

    with fake_world(2), private.around_collectives(around):
        handle = torch.distributed.all_reduce(torch.ones(2), async_op=True)
        funcol.all_reduce(torch.ones(2), "sum", torch.distributed.group.WORLD).wait()
    assert len(seen) == 2 and seen[0][1] is handle
    assert {"tensors", "process_group", "reduce_op"} <= set(seen[0][0])


def test_process_groups_can_be_forgotten():
    with fake_world(2):
        private.forget_process_groups()
        with fake_world(3):
            assert torch.distributed.group.WORLD.group_name == "0"
