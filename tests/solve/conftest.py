import pytest

from support.solving import stock_with_cuda, write_spec


@pytest.fixture
def tiny(index, empty_cache):
    """The only index, with stand-ins for CUDA. For behaviour that does not depend on real releases."""
    stock_with_cuda(index.folder)
    return index


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, name="app": write_spec(tmp_path, text, name)
