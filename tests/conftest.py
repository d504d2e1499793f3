import compileall
import gc
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from support.caches import share_downloads
from support.cli import ROOT

pytest_plugins = [
    "support.advisories",
    "support.engines",
    "support.hub",
    "support.images",
    "support.indexes",
    "support.channels",
    "support.recording",
    "support.registries",
]

# A background job inherits an ignored SIGINT, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The processes of a parallel run inherit the folder from the first."""
    # Where PYTHONDONTWRITEBYTECODE is set, each command would compile every file that has been edited.
    compileall.compile_dir(ROOT / "builder", quiet=2)
    if not os.environ.get("IMGBUILD_TEST_CACHE"):
        os.environ["IMGBUILD_TEST_CACHE"] = folder = tempfile.mkdtemp(prefix="imgbuild-test-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session")
def run_cache():
    """The cache that all processes of the run share; never the user's own.

    IMGBUILD_TEST_CACHE names a folder to keep between runs.
    """
    folder = Path(os.environ["IMGBUILD_TEST_CACHE"]).absolute()
    folder.mkdir(exist_ok=True)
    # Some tests run its programs as another user.
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session", autouse=True)
def shared_cache(run_cache):
    """The cache of this process's tests. No test asks a public registry for a base.

    In a parallel run, each process has its own images, since tests move tags and prune.
    """
    cache = run_cache / os.environ.get("PYTEST_XDIST_WORKER", "")
    if not cache.exists():
        share_downloads(run_cache, cache)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("IMGBUILD_")]:
            if not name.startswith("IMGBUILD_TEST_"):
                patch.delenv(name)
        patch.setenv("IMGBUILD_CACHE", str(cache))
        patch.setenv("IMGBUILD_BASE_SOURCE", "bootstrap")
        # The engines' clients are started thousands of times, and spend a quarter of that collecting garbage.
        patch.setenv("GOGC", "400")
        yield cache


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


COSTLY = ("environments", "recording")
# While one process makes the os stage, the others have work that needs none. The shortest tests come last.
FIRST = ("build/test_build.py", "probe", "solve", "build", "base", "remote", "repair", "engine", "publish")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, fixtures in TIERS.items():
            if fixtures.intersection(item.fixturenames):
                item.add_marker(marker)
        # Tests that share a costly fixture stay in one process.
        group = next((it for it in COSTLY if it in item.fixturenames), _place(item))
        item.add_marker(pytest.mark.xdist_group(group))
    yield
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=_turn)
    # Otherwise each full collection walks all the modules and tests again.
    gc.freeze()


def _place(item):
    return item.path.relative_to(item.config.rootpath).as_posix().removeprefix("tests/")


def _turn(item):
    return next((turn for turn, start in enumerate(FIRST) if _place(item).startswith(start)), len(FIRST))


@pytest.fixture(autouse=True)
def loopback_only(request, monkeypatch):
    """Fail a test that looks a host up, in this process, without saying that it needs the network."""
    if not any(map(request.node.get_closest_marker, ("network", "engine", "extended"))):
        resolve = socket.getaddrinfo

        def resolve_loopback(host, *arguments, **options):
            assert host in ("localhost", "127.0.0.1", "::1", None), f"{host}: mark this test `network`"
            return resolve(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
