import pytest


@pytest.fixture
def no_engine(tmp_path, empty_cache, no_logins):
    return {"PATH": str(tmp_path), "IMGBUILD_ENGINE": "podman"}
