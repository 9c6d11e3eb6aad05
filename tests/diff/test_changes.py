"""One cause is one entry, of the right kind."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from pytest_graphsnap import SettingsError, assert_same_graph, capture, diff
from tests.corpus import pairs, zoo
from tests.support import Net, chain, compared, floats, replay

X = pairs.hidden()


def edited(edit, depth=12, **options):
    after = pairs.Stack(depth)
    edit(after)
    return compared(pairs.Stack(depth), after, X, **options)


def entries(found):
    return [(change.where, change.title, *change.kinds) for change in found.changes]


def use_gelu(model):
    for layer in model.layers:
        layer.mlp.act = nn.GELU()


def test_the_same_edit_in_all_layers_is_one_entry():
    assert entries(edited(use_gelu)) == [("layers.{0..11}.mlp.act", "", "compute")]


def test_an_edit_in_all_layers_and_another_in_one_are_two():
    def edit(model):
        use_gelu(model)
        model.layers[3].norm1.eps = 0.1

    assert [c.where for c in edited(edit).changes] == ["layers.{0..11}.mlp.act", "layers.3.norm1"]


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 5, 11])
def test_another_layer_inserted_or_removed_anywhere_is_one_entry(at):
    found = edited(lambda m: m.layers.insert(at, chain(a=nn.Linear(8, 8), b=nn.Tanh())))
    assert entries(found) == [(f"layers.{at}", "added", "compute", "state")]
    assert "renumbered" in str(found) and not found.checkpoints_load
    assert entries(diff(found.new, found.old)) == [(f"layers.{at}", "removed", "compute", "state")]


def llama(layers=12, **changes):
    config = zoo.small_config("llama")
    config.update({"num_hidden_layers": layers, **changes})
    return transformers.LlamaForCausalLM(config).eval()


TOKENS = torch.ones(2, 8, dtype=torch.long)


@pytest.mark.slow
def test_a_layer_added_to_a_llama_with_a_cache_is_one_entry():
    found = compared(llama(12), llama(13), TOKENS)
    assert entries(found) == [("model.layers.12", "added", "compute", "state")]


@pytest.mark.parametrize("shape", [(3, 8), (2, 11), (1, 5)])
def test_other_input_shapes_are_one_entry(shape):
    found = compared(llama(3), llama(3), TOKENS, torch.ones(shape, dtype=torch.long))
    assert [change.title for change in found.changes] == ["inputs changed"]
    assert f"input_ids: int64[2, 8] -> int64{list(shape)}" in str(found)


@pytest.mark.slow
def test_a_real_change_still_shows_beside_other_inputs():
    found = compared(llama(3), llama(3, hidden_act="relu"), TOKENS, TOKENS[:, :5])
    assert [change.where for change in found.changes] == [
        "(model)",
        "model.layers.{0..2}.mlp.act_fn",
    ]


def test_allowing_other_inputs_does_not_let_the_sizes_through():
    before, after = pairs.Attention(heads=2), pairs.Attention(heads=4)
    assert compared(before, after, X, X[:1], {"allow": "interface"})


def test_a_renamed_module_is_a_rename():
    def model(name):
        return chain(stem=nn.Linear(8, 8), **{name: pairs.Stack(3)})

    found = compared(model("encoder"), model("body"), X)
    assert entries(found) == [("body", "renamed", "state")]
    assert "renamed from encoder to body" in str(found) and not found.checkpoints_load


def test_a_module_renamed_in_every_layer_and_edited_is_two_entries():
    def model(name, act):
        layer = lambda: chain(**{name: chain(up=nn.Linear(8, 8), act=act())})  # noqa: E731
        return chain(layers=nn.Sequential(*(layer() for _ in range(4))))

    found = compared(model("mlp", nn.ReLU), model("ffn", nn.Tanh), X)
    assert entries(found) == [
        ("layers.{0..3}.ffn", "renamed", "state"),
        ("layers.{0..3}.ffn.act", "", "compute"),
    ]


def test_a_model_moved_into_a_wrapper_is_a_rename():
    found = compared(pairs.Stack(3), chain(body=pairs.Stack(3)), X)
    assert {change.title for change in found.changes if change.failed} == {"renamed"}


def test_a_model_that_is_moved_and_edited_is_one_rename_and_the_edit():
    after = chain(outer=chain(body=pairs.Stack(3)))
    use_gelu(after.outer.body)
    found = compared(chain(body=pairs.Stack(3)), after, X)
    assert [change.where for change in found.changes] == [
        "outer.body",
        "outer.body.layers.{0..2}.mlp.act",
    ]


def test_a_layer_wrapped_in_place_is_a_rename_and_an_addition():
    def wrap(model):
        for layer in model.layers:
            layer.mlp.down = chain(base=layer.mlp.down, act=nn.Tanh())

    assert [entry for entry in entries(edited(wrap)) if "layout" not in entry] == [
        ("layers.{0..11}.mlp.down.base", "", "state"),
        ("layers.{0..11}.mlp.down.act", "added", "compute"),
    ]


def test_renaming_what_holds_no_state_is_only_layout():
    found = compared(
        chain(a=nn.Linear(8, 8), act=nn.ReLU()), chain(a=nn.Linear(8, 8), relu=nn.ReLU()), X
    )
    assert not found and found.kinds == ("layout",)
    assert diff(found.old, found.new, strict=True)


def test_a_shift_of_numbered_modules_breaks_checkpoints():
    before = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    found = compared(before, nn.Sequential(before[0], nn.Identity(), before[1]), X)
    assert found.kinds == ("state",) and "renumbered: 1 is now 2" in str(found)


def test_what_happens_to_a_whole_module_is_one_line():
    frozen = edited(lambda m: m.layers.requires_grad_(False))
    assert entries(frozen) == [("layers", "", "state")] and frozen.checkpoints_load
    assert "all 192 tensors: frozen" in str(frozen)
    assert not diff(frozen.old, frozen.new, ignore="layers.*")
    assert diff(frozen.old, frozen.new, ignore="layers.1*")


@pytest.mark.slow
def test_a_model_cast_to_another_dtype_is_a_short_report():
    found = compared(llama(), llama().bfloat16(), TOKENS)
    assert "float32 -> bfloat16" in str(found) and len(found.changes) <= 5
    assert "equal in exact arithmetic" in str(found) and "budget" not in str(found)


@pytest.mark.parametrize(("scale", "passes"), [(2, True), (3, False)])
def test_allowing_another_dtype_allows_no_other_edit_beside_it(scale, passes):
    before = Net(lambda self, x: (x.exp() * 2).tanh())
    after = Net(lambda self, x: (x.double().exp() * scale).tanh().float())
    found = compared(before, after, X, policy={"allow": "dtype"})
    assert bool(found) is not passes


def test_allowing_another_dtype_does_not_allow_a_cast_that_stops_the_gradient():
    def cut(self, x):
        y = (x * self.scale).exp()
        with torch.no_grad():
            y = y.double()
        return (y * 2).float()

    def whole(self, x):
        return (x * self.scale).exp() * 2

    before, after = (Net(body, scale=nn.Parameter(torch.ones(()))) for body in (whole, cut))
    found = compared(before, after, X, policy={"allow": "dtype"})
    assert found and "gradient" in found.changes[0].kinds


def test_allowing_another_dtype_does_not_allow_reading_its_bits():
    half, bfloat = (
        lambda x, dtype=dtype: x.to(dtype).view(torch.int16)
        for dtype in (torch.float16, torch.bfloat16)
    )
    found = compared(half, bfloat, X, policy={"allow": "dtype"})
    assert found and "it reads the bits of another dtype" in str(found)


def test_an_unused_parameter_and_extra_state_are_part_of_the_checkpoint():
    class Versioned(nn.ReLU):
        def get_extra_state(self):
            return {"version": 2}

    for after in (Versioned(), Net(lambda self, x: x.relu(), spare=nn.Parameter(torch.ones(1)))):
        found = compared(nn.ReLU(), after, X)
        assert found and not found.checkpoints_load


def table(size, edit=lambda table: table, name="table"):
    values = edit(torch.arange(float(size)).cos())
    return Net(lambda self, x: x + getattr(self, name).sum(), **{name: values})


@pytest.mark.parametrize("size", [8, 1000, 300_000])
def test_a_constant_is_compared_within_rounding(size):
    assert not compared(table(size), table(size, lambda t: t.nextafter(t + 1)), X).changes
    assert compared(table(size), table(size, lambda t: t.flip(0)), X)
    assert compared(table(size), table(size, lambda t: t.index_fill(0, torch.tensor(5), 9.0)), X)


def test_a_constant_may_be_renamed_or_hoisted():
    assert compared(table(1000), table(1000, name="lookup"), X).kinds == ("layout",)
    inline = Net(lambda self, x: x[..., :2] * torch.tensor([0.1, 0.2]))
    hoisted = Net(lambda self, x: x[..., :2] * self.scale, scale=torch.tensor([0.1, 0.2]))
    assert compared(inline, hoisted, X).kinds == ("inert",)


def guarded(limit):
    def forward(self, x):
        if x.abs().max() > limit:
            return self.big(x).tanh() * 2
        return self.small(x)

    return Net(forward, big=nn.Linear(8, 8), small=nn.Linear(8, 8))


def test_a_branch_that_goes_the_other_way_is_said_first_and_alone():
    assert entries(compared(guarded(1), guarded(1), X, X / 100)) == [
        ("(model)", "a branch went the other way", "compute")
    ]


def test_a_branchs_condition_is_compared_and_its_removal_fails():
    assert "1.5" in str(compared(guarded(1), guarded(1.5), X))
    always = Net(lambda self, x: self.big(x).tanh() * 2, big=nn.Linear(8, 8), small=nn.Linear(8, 8))
    assert compared(guarded(1), always, X)


def test_logging_and_assertions_are_notes_either_way():
    def noisy(self, x):
        if x.isnan().any():
            raise ValueError("NaN")
        print(x.mean().item(), x.argmax().item(), x.detach().numpy().shape)
        return x.relu()

    found = compared(Net(lambda self, x: x.relu()), Net(noisy), X)
    assert not found and not diff(found.new, found.old) and found.kinds == ("inert",)
    assert not compared(Net(noisy), Net(noisy), X, X.flip(0))


def test_the_interface():
    def kinds(before, after, *inputs):
        return (found := compared(before, after, *inputs)).failed, *found.kinds

    x, y = floats(2), floats(2, seed=2)
    assert kinds(lambda a, b: a - b, lambda p, q: p - q, (x, y)) == (False, "layout")
    assert kinds(lambda a, b: a - b, lambda b, a: a - b, (x, y)) == (True, "interface")
    assert kinds(lambda a, b: a - b, lambda a, b: a - b, (x, y), {"b": y, "a": x}) == (False,)
    assert kinds(lambda a: a.exp(), lambda b: b.exp(), {"a": x}, {"b": x})[:2] == (
        True,
        "interface",
    )
    assert kinds(lambda a: {"p": a, "q": -a}, lambda a: {"q": -a, "p": a}, x) == (False,)
    assert kinds(lambda a: (a, -a), lambda a: (-a, a), x) == (True, "compute")
    assert kinds(lambda a: (a, -a), lambda a: [a, -a], x) == (True, "interface")


def test_a_flag_that_changed_the_graph_is_named():
    def model(x, scale):
        return x * scale

    assert "scale: 2 -> 3" in str(compared(model, model, (X, 2), (X, 3)))


def test_swapped_sources_are_named():
    pair = next(pair for pair in pairs.PAIRS if pair.name == "query_and_key_weights_swapped")
    report = str(diff(capture(*pair.before()), capture(*pair.after())))
    assert "operand 1 now comes from k_proj, not q_proj" in report


def test_a_lost_cut_is_mentioned():
    parts = {name: nn.Linear(8, 8) for name in "abc"}
    before = Net(lambda s, x: s.c(s.b(s.a(x))), **parts)
    after = Net(lambda s, x: s.c(s.b(s.a(x)) + x), **parts)
    assert "cut into stages after a.linear:" in str(compared(before, after, X))
    assert "cut" not in str(edited(lambda m: m.layers[1].mlp.add_module("extra", nn.ReLU())))


@pytest.mark.slow
def test_unrelated_graphs_get_a_labelled_summary():
    loop = functools.partial(functools.reduce, lambda x, n: F.pad(x, (0, 0)).cos() * n, range(900))
    report = str(compared(pairs.Stack(12), lambda x: loop(x), X))
    assert "summary: the graphs have little in common" in report and len(report.splitlines()) <= 60


def test_allow_and_ignore():
    found = edited(use_gelu)
    allowed = diff(found.old, found.new, allow=["compute"])
    assert not allowed and allowed.kinds == ("compute",)
    assert not diff(found.old, found.new, ignore="layers.*.mlp").changes
    assert entries(diff(found.old, found.new, ignore="layers.?")) == [
        ("layers.{10..11}.mlp.act", "", "compute")
    ]
    with pytest.raises(SettingsError, match="Did you mean 'compute'"):
        diff(found.old, found.new, allow="comptue")


def test_focus_pins_only_its_modules():
    assert not edited(use_gelu, focus="layers.*.attn").changes
    assert edited(use_gelu, focus=["norm", "layers.3"]).changes[0].where == "layers.3.mlp.act"
    assert not edited(use_gelu, 3, focus="layers.1.attn", backward=True).changes
    model = pairs.Stack(3)
    part = capture(model, X, focus="layers.1.mlp")
    assert torch.equal(replay(part)(model, X)[0], model.layers[1].mlp(X))
    assert diff(capture(model, X), part)
    with pytest.raises(SettingsError, match=r"matches no module.*Did you mean 'layers\.1'"):
        capture(model, X, focus=["norm", "layer.1"])


def test_assert_same_graph():
    model = pairs.Stack(2)
    assert_same_graph(model, copy.deepcopy(model), X, numerics="exact")
    with pytest.raises(AssertionError, match=r"^graph changed(.|\n)*layers\.2"):
        assert_same_graph(model, pairs.Stack(3), X)
