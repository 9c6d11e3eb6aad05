import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_graphsnap import CaptureError, capture, diff
from pytest_graphsnap.graph.tags import PartOf
from tests.corpus import models, pairs, zoo
from tests.support import Net, both, chain, compared, floats, parse, replay, unseen

CASES = {case.name: case.build for case in models.CASES}
BUILDERS = {
    name: CASES[name]
    for name in "mixture_of_experts shared_modules tied_weights checkpointing batchnorm_training "
    "parametrized_weights scripted_parts vmap_inside_forward value_branch einsum_forms "
    "random_layer_drop odd_module_names grad_inside_forward".split()
} | {name: lambda name=name: zoo.build(name) for name in ("llama", "bert", "mixtral", "t5")}


def loss(output):
    parts = [output] if isinstance(output, torch.Tensor) else output
    parts = parts.values() if hasattr(parts, "values") else parts
    return sum(p.square().mean() for p in parts if getattr(p, "requires_grad", False))


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_replayed_gradients_equal_autograds(name):
    model, args, kwargs = BUILDERS[name]()
    model.train()
    torch.manual_seed(0)
    graph = capture(model, args, kwargs=kwargs, backward=loss)
    assert parse(graph.code) == graph and not unseen(graph)
    assert all(parameter.grad is None for parameter in model.parameters())
    got = replay(graph, "joint")(model, *args, **kwargs)

    model, args, kwargs = BUILDERS[name]()
    torch.manual_seed(0)
    loss(model.train()(*args, **kwargs)).backward()
    expected = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(got, expected)
    unreached = {
        path
        for path, entry in graph._snapshot.main.state.items()
        if entry.unreached and not entry.tied
    }
    assert len(unreached) == len(list(model.parameters())) - len(expected)


def test_the_joint_graph_is_folded_named_and_tied_to_the_forward():
    short, deep = (capture(pairs.Stack(n), pairs.hidden(), backward=True) for n in (4, 12))
    assert len(deep.code.splitlines()) == len(short.code.splitlines())
    nodes = {node.name: node for node in deep.joint.nodes}
    assert PartOf("linear") in nodes["layers.3.mlp.up.grad_weight"].tags
    assert len(nodes["layers.3.attn.accumulate"].args) == 3  # From q, k and v.


def test_gradients_are_left_as_found_and_the_callers_graph_is_not_entered():
    model, source = nn.Linear(4, 4), floats(4).requires_grad_()
    model.weight.grad = before = torch.ones(4, 4)
    x = source.exp()
    with torch.no_grad():
        graph = capture(model, x, backward=True)
    assert model.weight.grad is before and before.eq(1).all() and model.bias.grad is None
    assert source.grad is None
    assert "input" in replay(graph, "joint")(model, x)
    x.sum().backward()


def stack(edit=lambda model: None):
    model = pairs.Stack(3)
    edit(model)
    return model


def report(before, after, inputs=None):
    return compared(before, after, pairs.hidden() if inputs is None else inputs, backward=True)


def test_a_hook_on_a_parameter_or_an_activation_is_caught():
    def on_activation(module, args, out):
        out.register_hook(lambda grad: grad * 0.5)

    for edit, where in (
        (lambda m: m.layers[1].mlp.up.weight.register_hook(lambda g: g * 0.5), "layers.1.mlp.up"),
        (lambda m: m.layers[1].mlp.up.register_forward_hook(on_activation), "layers.1.mlp.up"),
    ):
        (change,) = report(stack(), stack(edit)).changes
        assert (change.kinds, change.where, change.title) == (
            ("gradient",),
            where,
            "in a gradient hook",
        )


def test_a_hook_that_only_looks_is_no_change():
    hooked = stack(lambda m: m.layers[0].register_full_backward_hook(lambda *a: None))
    assert not compared(stack(), hooked, pairs.hidden().requires_grad_()).changes
    seen = []
    watched = stack(lambda m: m.layers[0].register_full_backward_hook(lambda *a: seen.append(1)))
    assert not report(stack(), watched, pairs.hidden().requires_grad_()).changes and seen


def test_a_forward_change_is_not_listed_again():
    found = report(stack(), stack(lambda m: setattr(m.layers[1].mlp, "act", nn.GELU())))
    assert [(change.kinds, change.where) for change in found.changes] == [
        (("compute",), "layers.1.mlp.act")
    ]


def test_parameters_that_lose_their_gradient_are_named():
    def model(cut):
        parts = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}
        return Net(lambda self, x: self.b(self.a(x).detach() if cut else self.a(x)), **parts)

    found = report(model(False), model(True))
    assert found.kinds == ("gradient",) and "a: weight: gets no gradient any more" in str(found)
    assert '"a.weight": "param f32[8, 8] no-gradient"' in found.new.code


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_shows_only_with_backward(reentrant):
    def model(on):
        def forward(self, x):
            x = self.stem(x)
            return checkpoint(self.mlp, x, use_reentrant=reentrant) if on else self.mlp(x)

        return Net(forward, stem=nn.Linear(8, 8), mlp=chain(up=nn.Linear(8, 8), act=nn.Tanh()))

    assert not compared(model(False), model(True), pairs.hidden()).failed
    (change,) = report(model(False), model(True)).changes
    assert change.where == "mlp" and "now recomputed" in change.lines[0][1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_dropout_replays_with_the_mask_that_it_had(reentrant):
    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.mlp, x, use_reentrant=reentrant)
        return x

    mlp = chain(up=nn.Linear(8, 8), drop=nn.Dropout(), down=nn.Linear(8, 8))
    model = Net(forward, stem=nn.Linear(8, 8), mlp=mlp)
    torch.manual_seed(0)
    graph = capture(model, pairs.hidden(), backward=True)
    got = replay(graph, "joint")(model, pairs.hidden())
    torch.manual_seed(0)
    model(pairs.hidden()).sum().backward()
    torch.testing.assert_close(got, {name: p.grad for name, p in model.named_parameters()})
    torch.rand(1)
    assert not graph.gaps and capture(model, pairs.hidden(), backward=True).code == graph.code


def test_a_difference_in_torchs_own_backward_names_the_likely_cause():
    graph = capture(chain(a=nn.Linear(4, 4), b=nn.Tanh()), floats(2, 4), backward=True)
    found = diff(parse(graph.code.replace("tanh_backward", "tanh_backward_v0")), graph)
    assert found.kinds == ("gradient",) and "which torch and which device" in str(found)


def test_turning_backward_on_or_off_fails():
    plain, joint = (capture(nn.Linear(4, 4), floats(4), backward=on) for on in (False, True))
    assert "not stored yet" in str(diff(plain, joint)) and diff(joint, plain)


def test_a_loss_that_cannot_be_differentiated_is_an_error():
    with pytest.raises(CaptureError, match="nothing to differentiate"):
        capture(nn.Linear(4, 4).requires_grad_(False), floats(4), backward=True)
    with pytest.raises(CaptureError, match=r"one number.*shape \(4,\)"):
        capture(nn.Linear(4, 4), floats(4), backward=lambda out: out)


@pytest.mark.parametrize(
    "hooks",
    [
        [(torch.detach, torch.detach), (torch.round, torch.detach)],
        [(lambda t: t.half(), lambda t: t.float()), (lambda t: t.bfloat16(), lambda t: t.float())],
        [(torch.detach, torch.detach), (torch.detach, torch.sign)],
    ],
)
def test_saved_tensor_hooks_are_part_of_the_backward_pass(hooks):
    def build(new):
        def forward(self, x):
            with torch.autograd.graph.saved_tensors_hooks(*hooks[new]):
                return self.proj(x).sin()

        return Net(forward, proj=nn.Linear(4, 4))

    found = both(build, floats(3, 4), backward=True)
    assert found and "gradient" in found.kinds
