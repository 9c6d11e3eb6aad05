"""Every release must read these files whole, and pass the models that they were written from."""

import re

import pytest
import torch
import torch.nn.functional as F

from pytest_graphsnap import Graph, capture, diff, load
from pytest_graphsnap.capture.ignored_calls import with_calls
from tests.format2.cases import BUILDERS, HERE, recorded
from tests.support import OLDEST_TORCH, Net, parse

#: Each piece of syntax that format 1 lacks.
SYNTAX = {
    "code": r"""
        def \w+\(self, .*\*, \w+ | \w=\(\(.*\)\)\[i\] | \w=\w+\[i\] | \w = \(.*\)\[i // 3\]
        \w=2 \* i \+ \d | "f32\[2, \w+_dim1\] | @ \{i \+ 1\} | of:\w+_\{\w+\} | \)\[i % 2\]
        for step in range | older_\w+ = last_ | \*\(\w+\[i\] for | tuple\(\w+\[i\] for
        \{0: \w+, 1: | \{at: .* for at in | keep\(f" | return each_
    """,
    "statements": r"""
        \| given | \| memo | \| note | "\(removed\)" | accepts\( | gradient_norm\( | \| mask
        \| table | \| unawaited | hook: | divided-by: | reduction: | Tree\(self, \w+=
    """,
    "conditions": r"""
        SIZES = | UNVARIED = | SIZE\.\w+ = | assert SIZE | float\(SIZE | \[batch, length
        \+ \(length \+ | "sampled at | "above .* in train mode" | "in bfloat16" | "under autocast"
        "with padding" | "in eval mode" | "raises | "not recorded: | "types in | "STATE \w
        "forward: \w+\.\.\w | "forward: after | \w#2 | _block": \[ | "STEP": | "joint": \[\]
    """,
    "steps": r"""
        "event": | "times": | "optimizer": | "rule": | "keeps": | "schedule": | "turns": | \{all\}
    """,
    "measures": r"""
        INIT = | random std= | "constant | COST = | BREAKS = | CALLS = | "unmasked
    """,
    "state": r"""
        saved-as | unsaved | wrapped | "extra | "part | shares | passed" | met"
    """,
}


def test_each_file_has_its_model():
    assert {file.stem for file in HERE.glob("*.gsnap")} == set(BUILDERS)


@pytest.mark.parametrize("topic", SYNTAX)
def test_the_files_hold_all_the_syntax(topic):
    text = "".join(file.read_text() for file in HERE.glob("*.gsnap"))
    pieces = re.split(r" \| |\s*\n\s*", SYNTAX[topic].strip())
    assert [piece for piece in pieces if not re.search(piece, text)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_a_stored_file_still_passes(name):
    if OLDEST_TORCH and name == "measures":
        pytest.skip("`compile=` is refused")
    stored, live = load(HERE / f"{name}.gsnap"), recorded(name)
    assert parse(stored.code) == stored and stored.code.startswith("# graphsnap 2\n")
    for old, new in ((stored, live), (parse(live.code), stored)):
        found = diff(old, new, strict=True)
        assert not found, str(found)


def test_a_final_copy_that_format_2_left_out_still_passes():
    def copied(x):
        return torch.ops.aten.clone.default(x.t(), memory_format=torch.contiguous_format)

    x = torch.ones(2, 3)
    stored = capture(lambda x: x.t(), x).code
    assert diff(parse(stored), capture(copied, x)).failed
    assert not diff(parse(stored.replace("graphsnap 3", "graphsnap 2")), capture(copied, x))


@pytest.mark.parametrize("name", ["held_target", "enclosed_target"])
def test_a_constant_that_format_2_left_out_of_a_loss_still_passes(name):
    stored, target = load(HERE / f"recorded_otherwise/{name}.gsnap"), torch.full((3,), 1.5)

    def graph(beta):
        held = {"t": target} if name == "held_target" else {}
        return capture(Net(lambda m, x: F.smooth_l1_loss(target, x, beta=beta), **held), target + 1)

    assert not diff(stored, graph(0), strict=True)
    assert "beta" in str(diff(stored, graph(0.5)))


def test_a_lost_gradient_that_format_2_did_not_mark_still_passes():
    parts = {"student": {"model": Net(lambda m, x: x @ m.fc.weight, fc=torch.nn.Linear(3, 3))}}
    parts["student"]["model"].eval()
    live = capture(lambda x: parts["student"]["model"](x), torch.ones(3), vary={"sizes": False})
    stored = live.code.replace(" no-gradient", "")
    assert diff(parse(stored), live).failed
    assert not diff(parse(stored.replace("graphsnap 3", "graphsnap 2")), live)


def test_tokens_that_format_2_kept_one_by_one_still_pass():
    def remember(m, ids):
        m.seen.extend(ids)
        m.last = ids[-1]
        return m.embed(torch.tensor(ids))

    live = capture(Net(remember, embed=torch.nn.Embedding(5000, 2), seen=[0], last=0), [4321, 2023])
    assert not diff(HERE / "recorded_otherwise/kept_tokens.gsnap", live, strict=True)


def test_an_ignored_module_may_change_where_format_2_wrote_out_its_list():
    model = Net(lambda m, b: m.load(b["row"]), load=Net(lambda m, row: torch.tensor(row) + 2))
    live = Graph(with_calls(["load"], lambda: capture(model, ({"row": [0.5, 7.0]},))._snapshot))
    found = diff(HERE / "recorded_otherwise/ignored_row.gsnap", live, ignore="load")
    assert not found, str(found)
