import os

import pytest

from imgbuild.oci.store import Store


@pytest.fixture(autouse=True)
def isolated(no_logins, short_pauses):
    pass


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def other_store(tmp_path):
    return Store(tmp_path / "other-store")


@pytest.fixture
def image(store):
    """Its layers are new to every registry, and one takes several chunks."""
    layers = [store.put_tar([os.urandom(size)]) for size in (2_500_000, 1000, 10)]
    return store.put_image({"os": "linux", "architecture": "amd64"}, layers)
