import compileall
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from support.cli import ROOT

pytest_plugins = [
    "support.advisories",
    "support.engines",
    "support.images",
    "support.indexes",
    "support.recording",
    "support.registries",
]

# A background job inherits an ignored SIGINT, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Where PYTHONDONTWRITEBYTECODE is set, each command would compile every file that has been edited."""
    compileall.compile_dir(ROOT / "builder", quiet=2)


@pytest.fixture(scope="session", autouse=True)
def shared_cache():
    """One cache for the run, so that each download happens once; never the user's own.

    IMGBUILD_TEST_CACHE names a folder to keep between runs. No test asks a public registry for a base.
    """
    kept = os.environ.get("IMGBUILD_TEST_CACHE")
    cache = Path(kept or tempfile.mkdtemp(prefix="imgbuild-test-"))
    # Some tests run its programs as another user.
    cache.mkdir(exist_ok=True)
    cache.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("IMGBUILD_")]:
            if not name.startswith("IMGBUILD_TEST_"):
                patch.delenv(name)
        patch.setenv("IMGBUILD_CACHE", str(cache))
        patch.setenv("IMGBUILD_BASE_SOURCE", "bootstrap")
        yield cache
    if not kept:
        shutil.rmtree(cache, ignore_errors=True)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("IMGBUILD_CACHE", str(cache))
    return cache


# A test that uses one of these fixtures, however indirectly, is in that tier.
TIERS = {
    "network": {
        "registry",
        "secure_registry",
        "shared_registry",
        "locked",
        "baked",
        "environments",
        "scanner",
        "oras",
    },
    "heavy": {"environments", "recording"},
}
if os.environ.get("IMGBUILD_TEST_INDEX"):
    TIERS["network"].add("recording")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, fixtures in TIERS.items():
            if fixtures.intersection(item.fixturenames):
                item.add_marker(marker)


@pytest.fixture(autouse=True)
def loopback_only(request, monkeypatch):
    """Fail a test that looks a host up, in this process, without saying that it needs the network."""
    if not any(map(request.node.get_closest_marker, ("network", "engine", "extended"))):
        resolve = socket.getaddrinfo

        def resolve_loopback(host, *arguments, **options):
            assert host in ("localhost", "127.0.0.1", "::1", None), f"{host}: mark this test `network`"
            return resolve(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
