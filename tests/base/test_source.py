import pytest

from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.image import base as source
from imgbuild.image.base import SOURCE_LABEL, base_image, resolve_base
from imgbuild.oci.model import INDEX
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Manifest, Repository
from imgbuild.oci.store import Store
from support.fronts import Reply, front
from support.layers import member, tar_layer
from support.locks import BOOKWORM
from support.registries import push_image, running_registry

AMD64 = "linux/amd64"
GLIBC = member("usr/lib64/libc.so.6", b"\0GNU C Library (GNU libc) stable release version 2.34.\n")
SHELL = member("usr/bin/sh", b"")


def push(folder, reference, *layers, config=None):
    store = Store(folder / "pushed")
    settings = {"os": "linux", "architecture": "amd64", "config": config or {}}
    image = store.put_image(settings, [tar_layer(store, *entries) for entries in layers])
    push_image(store, image, reference)
    return image


@pytest.fixture
def hub(registry, tmp_path, empty_cache, monkeypatch):
    """A mirror of Docker Hub that has the default base."""
    monkeypatch.setenv("IMGBUILD_BASE_SOURCE", "auto")
    monkeypatch.setenv("IMGBUILD_BASE_MIRROR", registry.host)
    registry.image = push(tmp_path, f"{registry.host}/library/debian:bookworm-slim", [SHELL])
    return registry


@pytest.fixture
def no_debs(monkeypatch):
    """Stops a bootstrap at its start; the build tests run whole ones."""

    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(source, "bootstrap", stop)


def test_a_base_is_pinned_and_pulled_where_a_registry_answers(hub):
    base = resolve_base(BOOKWORM.reference, [AMD64], Context())
    assert base == BOOKWORM.model_copy(update={"digest": hub.image.manifest.digest})
    image = base_image(base, AMD64, Context())
    assert image.id == hub.image.id
    assert SOURCE_LABEL not in image.labels


def test_a_pulled_base_is_cached(hub):
    base_image(BOOKWORM, AMD64, Context())
    hub.stop()
    assert base_image(BOOKWORM, AMD64, Context(offline=True)).id == hub.image.id


def test_with_no_registry_the_lock_pins_nothing_and_the_build_bootstraps(hub, no_debs, capsys):
    hub.stop()
    assert resolve_base(BOOKWORM.reference, [AMD64], Context()) == BOOKWORM
    with pytest.raises(InterruptedError):
        base_image(BOOKWORM, AMD64, Context())
    assert "making the base from Debian's bookworm packages" in capsys.readouterr().err


@pytest.mark.parametrize("update", [{"digest": "sha256:" + "1" * 64}, {"reference": "ubuntu:24.04"}])
def test_a_pinned_or_foreign_base_is_never_substituted(hub, no_debs, update):
    hub.stop()
    with pytest.raises(SurroundingsError, match="cannot pull the base"):
        base_image(BOOKWORM.model_copy(update=update), AMD64, Context())


def test_a_401_is_an_answer(hub, no_debs, monkeypatch):
    with running_registry(password=True) as locked:
        monkeypatch.setenv("IMGBUILD_BASE_MIRROR", locked.host)
        with pytest.raises(SurroundingsError, match="login"):
            base_image(BOOKWORM, AMD64, Context())


def test_bootstrap_asks_no_registry(hub, monkeypatch):
    monkeypatch.setenv("IMGBUILD_BASE_SOURCE", "bootstrap")
    assert resolve_base(BOOKWORM.reference, [AMD64], Context()).digest is None


def test_bootstrap_stands_in_for_a_pinned_base_too(hub, no_debs, monkeypatch, capsys):
    pinned = resolve_base(BOOKWORM.reference, [AMD64], Context())
    hub.stop()
    monkeypatch.setenv("IMGBUILD_BASE_SOURCE", "bootstrap")
    with pytest.raises(InterruptedError):
        base_image(pinned, AMD64, Context())
    assert "the lock's digest is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    "reference", ["debian:bullseye-slim", "debian:11", "docker.io/library/debian:bullseye"]
)
def test_a_release_whose_support_has_ended_needs_an_archive_of_the_users_own(
    hub, reference, monkeypatch, capsys
):
    monkeypatch.setenv("IMGBUILD_BASE_SOURCE", "bootstrap")
    with pytest.raises(Refused, match=r"(?s)ended on 31 August 2026.*base: debian:bookworm-slim"):
        resolve_base(reference, [AMD64], Context())
    monkeypatch.setenv("IMGBUILD_APT_MIRROR", "http://127.0.0.1:1/debian")
    assert resolve_base(reference, [AMD64], Context()).suite == "bullseye"
    assert "ended on" in capsys.readouterr().err


@pytest.mark.parametrize("filled", [0, 1])
def test_a_tag_that_lacks_a_platform_is_not_pinned(hub, filled):
    entry = {**hub.image.manifest.to_json(), "platform": {"os": "linux", "architecture": "amd64"}}
    with Repository(Reference.parse(f"{hub.host}/library/debian"), push=True) as client:
        client.put_manifest(Manifest.of(INDEX, manifests=[entry] * filled), "bookworm-slim")
    with pytest.raises(SurroundingsError, match="linux/arm64 at the moment"):
        resolve_base(BOOKWORM.reference, [AMD64, "linux/arm64"], Context())


def test_pinning_an_unchanged_tag_again_counts_as_no_pull(hub, monkeypatch):
    first = resolve_base(BOOKWORM.reference, [AMD64], Context())
    with front(hub) as server:
        monkeypatch.setenv("IMGBUILD_BASE_MIRROR", server.host)
        assert resolve_base(BOOKWORM.reference, [AMD64], Context()) == first
    assert {request.method for request in server.requests if "/manifests/" in request.path} == {"HEAD"}


def test_a_rate_limit_names_the_login_and_the_mirror(hub, no_debs, short_pauses, monkeypatch):
    with front(hub, lambda request: Reply(429)) as server:
        monkeypatch.setenv("IMGBUILD_BASE_MIRROR", server.host)
        with pytest.raises(
            SurroundingsError, match=r"(?s)limits the rate.*docker login.*IMGBUILD_BASE_MIRROR"
        ):
            resolve_base(BOOKWORM.reference, [AMD64], Context())
        with pytest.raises(SurroundingsError, match="limits the rate"):
            base_image(BOOKWORM, AMD64, Context())


def test_an_unknown_source_is_refused(monkeypatch):
    monkeypatch.setenv("IMGBUILD_BASE_SOURCE", "guess")
    with pytest.raises(BadInput, match="auto, pull, bootstrap"):
        resolve_base(BOOKWORM.reference, [AMD64], Context())


def test_a_companys_base_is_read_from_its_layers(hub, tmp_path):
    reference = f"{hub.host}/acme/base:9"
    release = member("etc/os-release", b'ID="rocky"\n')
    old_cuda, removal = member("opt/cuda/libcudart.so.12", b""), member("opt/.wh.cuda", b"")
    image = push(tmp_path, reference, [GLIBC, SHELL, release, old_cuda], [removal], config={"User": "app"})
    base = resolve_base(reference, [AMD64], Context())
    assert (base.distro, base.glibc, base.apt, base.python, base.user) == (
        "rocky",
        "2.34",
        False,
        None,
        "app",
    )
    assert base.digest == image.manifest.digest


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([GLIBC, SHELL, member("usr/local/cuda/lib64/libcudart.so.12", b"")], "two copies in reach"),
        ([SHELL, member("lib/ld-musl-x86_64.so.1", b"")], "uses musl"),
        ([GLIBC], "no /bin/sh"),
    ],
)
def test_a_base_that_cannot_work_is_refused_with_one_that_can(hub, tmp_path, entries, reason):
    push(tmp_path, f"{hub.host}/acme/base:1", entries)
    with pytest.raises(Refused, match=f"(?s){reason}.*debian:bookworm-slim"):
        resolve_base(f"{hub.host}/acme/base:1", [AMD64], Context())


@pytest.mark.parametrize("name", ["nvidia/cuda:12.1.1-runtime-ubuntu22.04", "alpine:3.20"])
def test_a_known_bad_base_is_refused_without_a_download(hub, name):
    hub.stop()
    with pytest.raises(Refused, match="debian:bookworm-slim"):
        resolve_base(name, [AMD64], Context())
