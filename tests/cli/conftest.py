import pytest

from tests.cli.helpers import start_repository


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))


@pytest.fixture
def snapshot(in_empty_folder, tmp_path, monkeypatch):
    return start_repository(tmp_path / "project", monkeypatch)
