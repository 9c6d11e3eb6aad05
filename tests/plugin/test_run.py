"""What holds for a whole run: `--graphsnap-fail-on`, and what it prints."""

import pytest

from tests.cli.test_logs import commands_in

MODEL = """
    import torch
    from torch import nn

    def test_it(graph_snapshot):
        model = nn.Sequential(nn.Linear(8, 4), nn.ReLU())
        graph_snapshot(model, torch.zeros(2, 8), allow="shape")
"""


@pytest.mark.parametrize(
    ("edit", "flags", "code"),
    [
        (("8, 4", "8, 6"), (), 0),
        (("8, 4", "8, 6"), ("--graphsnap-fail-on=checkpoint",), 1),
        (("8, 4", "8, 6"), ("--graphsnap-fail-on=dtype",), 0),
        (("8, 4", "8, 6"), ("--graphsnap-fail-on=state,shape", "--graphsnap-fail-on=dtype"), 1),
        (("ReLU", "Tanh"), (), 1),
        (("ReLU", "Tanh"), ("--graphsnap-fail-on=checkpoint",), 0),
    ],
)
def test_fail_on_names_every_kind_that_fails(project, edit, flags, code):
    project.write("test_it.py", MODEL)
    project.run("--snapshot-update")
    project.edit("test_it.py", *edit)
    assert project.run(*flags).ret == code


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--graphsnap-fail-on=chekpoint",), "Did you mean 'checkpoint'?"),
        (("--graphsnap-fail-on=",), "takes a string"),
        (("--graphsnap-fail-on=shape", "--graphsnap-strict"), "Leave --graphsnap-strict out"),
    ],
)
def test_a_wrong_fail_on_stops_the_run(project, flags, said):
    result = project.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and said in result.stderr.str()


def test_a_modules_name_is_no_command(project, monkeypatch):
    names = ["::stop-commands::x", "a ##[error]x"]
    layers = f"OrderedDict((name, nn.ReLU()) for name in {names})"
    project.write("test_it.py", MODEL.replace("nn.Linear(8, 4), nn.ReLU()", layers))
    project.edit("test_it.py", "import torch", "from collections import OrderedDict\nimport torch")
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit("test_it.py", "ReLU", "Tanh")
    monkeypatch.setenv("CI", "true"), monkeypatch.setenv("GITHUB_ACTIONS", "true")
    for flags in ((), ("--graphsnap-fail-on=dtype",), ("--snapshot-update",)):
        output = project.run(*flags).stdout.str()
        assert "stop-commands" in output and "##[" not in output
        assert all(
            line.startswith(("::error file=", "::notice file=")) for line in commands_in(output)
        )


def test_a_blind_spot_of_many_snapshots_is_one_line(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch

        @pytest.mark.parametrize("size", [1, 2, 3])
        def test_it(graph_snapshot, size):
            graph_snapshot(lambda x: torch.from_numpy(x.numpy() + 1).exp(), torch.ones(size))
        """,
    )
    many = project.run("--snapshot-update").stdout.str()
    one = project.run("test_it.py::test_it[1]").stdout.str()
    assert one.count("test_it[1].gsnap: gap in") == many.count("3 snapshots: gap in") > 0
    assert one.count("gap in") == many.count("gap in")
