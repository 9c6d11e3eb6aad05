"""What a run does not prove unused: snapshots behind links, and of empty parameter lists."""

import sys

import pytest

TEST = """
    import torch

    def {name}(graph_snapshot):
        graph_snapshot(torch.exp, torch.ones(2))
"""
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
UPDATE = ("--snapshot-update", "--import-mode=importlib")
#: Links, and the module that the folder `slow` has beside `unit/test_unit.py`.
LAYOUTS = {
    "both": ({"unit/__graphs__": "../graphs", "slow/__graphs__": "../graphs"}, "test_slow"),
    "one": ({"slow/__graphs__": "../unit/__graphs__"}, "test_slow"),
    "same module name": ({"slow/__graphs__": "../unit/__graphs__"}, "test_unit"),
    "module": ({"slow/__graphs__/test_slow": "../../unit/__graphs__/test_unit"}, "test_slow"),
}


def stored(project):
    return sorted({(project.path / name).name for name in project.snapshots()})


def lay_out(project, links, module):
    project.write("unit/test_unit.py", TEST.format(name="test_a"))
    project.write(f"slow/{module}.py", TEST.format(name="test_b"))
    for link, target in links.items():
        (project.path / link).parent.mkdir(exist_ok=True)
        (project.path / link).symlink_to(target)
    project.run(*UPDATE).assert_outcomes(passed=2)


@needs_links
@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders_that_share_their_snapshots_keep_each_others(project, layout):
    lay_out(project, *LAYOUTS[layout])
    for chosen in ((), ("unit",), ("slow",)):
        assert "unused" not in project.run(*UPDATE, *chosen).stdout.str()
        assert stored(project) == ["test_a.gsnap", "test_b.gsnap"]


@needs_links
@pytest.mark.parametrize("layout", ["both", "one", "same module name"])
def test_what_no_folder_asks_for_is_still_removed_once(project, layout):
    lay_out(project, *LAYOUTS[layout])
    project.edit("unit/test_unit.py", "test_a", "test_c")
    assert project.run(*UPDATE).stdout.str().count("is removed") == 1
    assert stored(project) == ["test_b.gsnap", "test_c.gsnap"]


@needs_links
def test_a_file_that_another_test_links_to_is_kept(project):
    lay_out(project, {}, "test_slow")
    link = project.path / "slow/__graphs__/test_slow/test_b.gsnap"
    link.unlink(), link.symlink_to("../../../unit/__graphs__/test_unit/test_a.gsnap")
    project.edit("unit/test_unit.py", "test_a", "test_c")
    project.run(*UPDATE, "unit")
    project.run("slow").assert_outcomes(passed=1)


@needs_links
def test_a_folder_outside_the_project_may_be_another_projects_too(project, tmp_path):
    theirs = tmp_path / "test_theirs/test_it.gsnap"
    theirs.parent.mkdir(), theirs.write_text("# graphsnap 1\n")
    lay_out(project, {"unit/__graphs__": tmp_path}, "test_slow")
    assert theirs.exists()


@pytest.mark.parametrize("mark", ["skip", "xfail"])
@pytest.mark.parametrize(
    "devices",
    [
        '@pytest.mark.parametrize("device", DEVICES)',
        '@pytest.mark.parametrize("device", DEVICES, ids=str)',
        "@pytest.fixture(params=DEVICES)\ndef device(): pass\n",
    ],
)
def test_an_empty_parameter_list_proves_nothing(project, devices, mark):
    project.write(
        "test_it.py",
        f'import pytest, torch\nDEVICES = ["gpu"]\n{devices}\n'
        '@pytest.mark.parametrize("batch", [2])\n'
        "def test_it(graph_snapshot, device, batch):\n"
        "    graph_snapshot(torch.exp, torch.ones(batch))\n",
    )
    project.run("--snapshot-update").assert_outcomes(passed=1)
    project.edit("test_it.py", '["gpu"]', "[]")
    result = project.run("-o", f"empty_parameter_set_mark={mark}")
    assert result.ret == 0 and "unused" not in result.stdout.str()


def test_a_pending_file_that_cannot_be_removed_is_no_crash(project):
    project.write("test_a.py", TEST.format(name="test_a"))
    project.run(*UPDATE)
    project.edit("test_a.py", "test_a", "test_b")
    (project.path / "__graphs__/test_a/test_a.gsnap.new").mkdir()
    result = project.run(*UPDATE)
    assert result.ret == 0 and "test_a.gsnap is unused, but cannot remove" in result.stdout.str()
