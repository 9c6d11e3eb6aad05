"""What programs are written against. Entries may be added here, and never changed or removed."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

import pytest_graphsnap as public
from pytest_graphsnap.cli.main import main
from pytest_graphsnap.diff.policy import KINDS
from pytest_graphsnap.options import FixtureOptions, options_of
from pytest_graphsnap.store.pyproject import Settings

SIGNATURES = {
    "capture": "(model, inputs=(), *, kwargs=None, warmup=0, focus=None, backward=False, "
    "numerics=False, split_bias=False, "
    "vary=False, checkpoint=None, init=False, cost=False, compile=False)",
    "load": "(path)",
    "diff": "(old, new, *, allow=None, ignore=None, strict=False)",
    "assert_same_graph": "(a, b, inputs=(), *, kwargs=None, warmup=0, focus=None, allow=None, "
    "ignore=None, strict=False, backward=False, numerics=False, split_bias=False, "
    "vary=False, checkpoint=None, init=False, cost=False, compile=False)",
    "assert_equivalent": "(reference, other, inputs=(), *, kwargs=None, weights=None, "
    "backward=False, vary=False, tolerance=None)",
    "assert_parallel": "(model, parallelize, inputs=(), *, world_size, kwargs=None, "
    "backward=False, tolerance=None)",
    "assert_laws": "(model, inputs=(), *, kwargs=None, laws=True)",
    "weightless": "()",
    "fake_world": "(world_size, rank=0)",
    "GraphSnapshot.__call__": "(self, model, inputs=(), *, name=None, migrate=None, laws=None, "
    "kwargs=None, warmup=0, "
    "focus=None, allow=None, ignore=None, backward=False, numerics=False, split_bias=False, "
    "vary=None, checkpoint=None, init=None, cost=None, compile=None)",
    "Graph.regions": "(self, common=None)",
    "Graph.to_fx": "(self, model)",
}
ATTRIBUTES = {
    "Graph": "code nodes gaps joint",
    "Node": "name op module shape dtype source",
    "Gap": "node module reason source",
    "Region": "nodes modules input output common",
    "Diff": "failed changes kinds checkpoints_load outputs old new",
    "Change": "kinds modules where failed title lines class_name source",
}
ERRORS = ["GraphsnapError", "CaptureError", "SettingsError", "SnapshotError"]
COMMANDS = {
    "diff": "paths --base --fail-on --strict --no-evaluate --format=text|markdown|json|html "
    "-o --output -v --verbose",
    "record": "--max-calls -o --output words",
    "compare": "--max-calls --base --fail-on --strict --no-evaluate "
    "--format=text|markdown|json|html -o --output -v --verbose --share --init words",
    "log": "--max-calls --fail-on --strict --no-evaluate -v --verbose --share --init span words",
    "show": "file --flat --regions --common --focus --format=text|dot|svg|html -o --output",
    "review": "paths -v --verbose",
    "accept": "paths",
    "reject": "paths",
}


def test_the_names():
    names = {name.partition(".")[0] for name in (*SIGNATURES, *ATTRIBUTES, *ERRORS)}
    assert sorted(public.__all__) == sorted(names)
    assert all(issubclass(getattr(public, name), public.GraphsnapError) for name in ERRORS)
    assert issubclass(public.SettingsError, ValueError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    function = public
    for part in name.split("."):
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    pinned = inspect.signature(eval(f"lambda {SIGNATURES[name][1:-1]}: None"))
    # Signatures are equal whatever the order of their keyword-only parameters.
    assert inspect.Signature([p.replace(annotation=p.empty) for p in parameters]) == pinned


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'allow'"):
        public.capture(nn.ReLU(), torch.ones(2), allow="shape")


def test_each_option_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/fixture.md").read_text()
    assert [name for name in options_of(FixtureOptions) if f"`{name}=" not in manual] == []


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_type_has_its_attributes(name):
    x = torch.ones(2)
    graph = public.capture(lambda x: torch.from_numpy(x.numpy() + 1).exp(), x)
    found = public.diff(graph, public.capture(nn.ReLU(), x))
    values = graph, graph.nodes[0], graph.gaps[0], graph.regions()[0], found, found.changes[0]
    (value,) = (value for value in values if type(value) is getattr(public, name))
    assert [wanted for wanted in ATTRIBUTES[name].split() if not hasattr(value, wanted)] == []


def test_the_commands():
    def words(parameter):
        choices = "|".join(getattr(parameter.type, "choices", ()))
        return [f"{flag}={choices}" if choices else flag for flag in parameter.opts]

    assert {
        name: " ".join(word for parameter in command.params for word in words(parameter))
        for name, command in main.commands.items()
    } == COMMANDS


def test_the_flags_settings_and_kinds(project):
    flags = ["*--graphsnap-strict *", "*--graphsnap-fail-on*", "*--graphsnap-report*"]
    flags += ["*--graphsnap-cov=PACKAGE*", "*--graphsnap-cov-fail-under=N*"]
    flags += ["*--graphsnap-cov-xml=PATH*"]
    project.run("--help").stdout.fnmatch_lines(flags)
    settings = {name for name, option in options_of(FixtureOptions).items() if option.is_setting}
    assert settings == {"focus", "ignore", "allow", "vary", "init", "cost", "compile", "laws"}
    assert Settings() == Settings({}, strict=False, evaluate=True, seed=0)
    assert " ".join(KINDS) == (
        "compute shape dtype state interface gradient sharding numerics cost init layout inert"
    )
