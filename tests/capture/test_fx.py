import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from pytest_graphsnap import CaptureError, capture, diff
from tests.corpus import pairs, zoo
from tests.support import assert_holds, both, chain, floats, parse, replay


class Small(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.conv, self.norm, self.scale = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), scale
        self.head = nn.Sequential(nn.Linear(16, 2), nn.Dropout(0.1))

    def forward(self, x):
        y = F.relu(self.norm(self.conv(x))) * torch.tensor(self.scale)
        a, b = (1 - y.view(x.size(0) * 1, -1)).chunk(2, dim=1)
        return {"out": self.head(torch.cat([b, a], 1))}


class Branching(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        with torch.no_grad():
            y = x.cos()
        return torch.cond(x.sum() > 0, lambda y: y * self.scale, lambda y: y - 1, (y,))


X = floats(2, 3, 2, 2)
TRACERS = {
    "symbolic": fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (X,)),
    "dynamic": lambda model: torch.export.export(
        model, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    ),
    "decomposed": lambda model: torch.export.export(model, (X,)).run_decompositions(),
    "make_fx": lambda model: make_fx(model)(X),
}


@pytest.mark.slow
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_program_is_pinned_without_inputs(tracer):
    model = Small().eval()
    program = TRACERS[tracer](model)
    graph = capture(program)
    assert parse(graph.code) == graph and not graph.gaps
    runnable = program.module() if hasattr(program, "graph_signature") else program
    assert_holds(replay(graph)(runnable, X), model(X))
    assert_holds(graph.to_fx(program)(X), model(X))
    assert not diff(graph, capture(TRACERS[tracer](Small().eval()))).changes
    assert "3.0" in str(diff(graph, capture(TRACERS[tracer](Small(3.0).eval()))))


def test_a_compiler_pass_is_caught():
    module = fx.symbolic_trace(Small().eval())
    before = capture(module)
    module.graph.find_nodes(op="call_function", target=operator.sub)[0].target = operator.add
    assert "torch.add" in str(diff(before, capture(module)))
    module.norm.eps = 0.5
    assert "norm" in [change.where for change in diff(before, capture(module)).changes]


@pytest.mark.slow
def test_an_export_keeps_its_modules_and_takes_inputs_too():
    program = torch.export.export(pairs.Stack(3), (pairs.hidden(),))
    assert "for i in range(3)" in capture(program).code
    assert capture(program, pairs.hidden()).nodes[-2].shape == (2, 5, 8)


def test_an_exported_llama():
    model, _, inputs = zoo.build("llama")
    model.config.use_cache = False
    program = torch.export.export(model, (), inputs)
    assert_holds(replay(capture(program))(program.module(), *inputs.values()), model(**inputs))


def test_both_sides_of_an_exported_cond_are_pinned():
    before, after = (torch.export.export(Branching(s), (X,)) for s in (2.0, 3.0))
    assert diff(capture(before), capture(after))
    assert "torch.no_grad" in capture(before).code
    assert_holds(replay(capture(before))(before.module(), X), Branching()(X))


def test_to_fx_carries_the_module_stack_and_shares_the_weights():
    model = chain(mlp=chain(up=nn.Linear(4, 4), act=nn.ReLU()))
    module = capture(model, floats(4)).to_fx(model)
    (relu,) = module.graph.find_nodes(op="call_function", target=torch.relu)
    assert relu.meta["nn_module_stack"] == {
        "mlp": ("mlp", nn.Sequential),
        "mlp.act": ("mlp.act", nn.ReLU),
    }
    assert module.mlp.up.weight is model.mlp.up.weight
    assert torch.equal(pickle.loads(pickle.dumps(module))(floats(4)), model(floats(4)))


def test_to_fx_names_what_the_model_lacks():
    with pytest.raises(CaptureError, match=r"no `up\.weight`"):
        capture(chain(up=nn.Linear(4, 4)), floats(4)).to_fx(nn.ReLU())


@pytest.mark.parametrize(
    "edit", [{"nhead": 4}, {"dropout": 0.2}, {"layer_norm_eps": 1e-3}, {"activation": F.mish}]
)
def test_the_settings_inside_an_untraceable_module_are_compared(edit):
    def build(new):
        settings = {"nhead": 2, "activation": F.silu} | (edit if new else {})
        layer = nn.TransformerEncoderLayer(8, dim_feedforward=8, **settings)
        return fx.symbolic_trace(nn.Sequential(layer))

    found = both(build, ())
    assert found.failed and "setting of" in str(found)
