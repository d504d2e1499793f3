from functools import cache

import pytest

from imgbuild import fetch
from support.solving import stock_with_cuda, write_spec

_read_once = cache(fetch.project_files)


@pytest.fixture
def real_index(monkeypatch):
    """Every solve reads the same twenty pages, which do not change during a run."""
    monkeypatch.setattr(fetch, "project_files", lambda name, index, settings: _read_once(name, index))


@pytest.fixture
def tiny(index, empty_cache):
    """The only index, with stand-ins for CUDA. For behaviour that does not depend on real releases."""
    stock_with_cuda(index.folder)
    return index


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, name="app": write_spec(tmp_path, text, name)
