import pytest

from imgbuild.errors import Refused
from imgbuild.solve.update import ensure_lock
from support.solving import stack_of, stock_with_cuda, write_spec


@pytest.fixture
def tiny(index, empty_cache):
    """The only index, with stand-ins for CUDA. For behaviour that does not depend on real releases."""
    stock_with_cuda(index.folder)
    return index


@pytest.fixture
def solve(write):
    return lambda text: stack_of(ensure_lock(write(text)))


@pytest.fixture
def refuse(write):
    def refuse(text, error=Refused):
        spec = write(text)
        with pytest.raises(error) as caught:
            ensure_lock(spec)
        assert not spec.lock_path.exists()
        return str(caught.value)

    return refuse


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, name="app": write_spec(tmp_path, text, name)
