import hashlib
import os
import random

import pytest

from imgbuild.fetch import listing as network
from imgbuild.lock import Wheel
from support.wheels import make_wheel


@pytest.fixture(autouse=True)
def unconfigured(tmp_path, monkeypatch, empty_cache):
    """A user with no settings of their own, whose retries do not wait."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith(
            ("PIP_", "UV_", "SSL_", "XDG_", "CONDA")
        ):
            monkeypatch.delenv(name)
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(network, "FIRST_PAUSE", 0)


@pytest.fixture
def configure(monkeypatch):
    def configure(**variables):
        for name, value in variables.items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, str(value))

    return configure


@pytest.fixture
def publish():
    """Puts a wheel in a folder, and returns its entry in a lock. Another `build` has another hash."""

    def publish(folder, name="tool", version="1.0", *, size=100, build=0, source="index"):
        path = make_wheel(folder, name, version, {"data": random.Random(build).randbytes(size)})
        data = path.read_bytes()
        sha256 = hashlib.sha256(data).hexdigest()
        return Wheel(
            name=name, version=version, filename=path.name, size=len(data), sha256=sha256, source=source
        )

    return publish
