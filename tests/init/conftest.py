import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "My Project").mkdir()
    monkeypatch.chdir(tmp_path / "My Project")
    return tmp_path / "My Project"
