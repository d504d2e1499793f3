import gzip
import itertools
import os
import threading
import tracemalloc

import pytest

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.oci import model
from imgbuild.oci.model import Layer, digest_of
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Manifest, Repository
from imgbuild.oci.session import NoAnswer
from support.fronts import DROP, Reply, front
from support.registries import pull_image, push_image, resolve_digest

AMD64 = {"os": "linux", "architecture": "amd64"}
DOCKER = "application/vnd.docker."


@pytest.fixture
def name(shared_registry, repository):
    return f"{shared_registry.host}/{repository}"


def put_manifest(name, manifest, tag):
    with Repository(Reference.parse(name), push=True) as client:
        client.put_manifest(manifest, tag)


def test_an_image_comes_back_as_it_was_pushed(name, store, image, other_store):
    assert push_image(store, image, f"{name}:a") == resolve_digest(f"{name}:a") == image.manifest.digest
    assert pull_image(f"{name}:a", "linux/amd64", other_store) == image
    assert all(other_store.has(layer.blob) for layer in image.layers)


def test_a_layer_of_many_gzip_members_is_pulled(name, store, other_store):
    parts = [os.urandom(1_200_000), bytes(5 << 20), b"", b"end"]
    layer = Layer(store.put(model.LAYER_GZIP, map(gzip.compress, parts)), digest_of(b"".join(parts)))
    push_image(store, store.put_image(AMD64, [layer]), name)
    assert pull_image(name, "linux/amd64", other_store).layers == (layer,)


def test_an_uncompressed_layer_is_pulled_as_it_is(name, store, other_store):
    layer = Layer(store.put("application/vnd.oci.image.layer.v1.tar", [b"tar"]), digest_of(b"tar"))
    push_image(store, store.put_image(AMD64, [layer]), name)
    (pulled,) = pull_image(name, "linux/amd64", other_store).layers
    assert (pulled, other_store.read(pulled.blob)) == (layer, b"tar")


def test_a_layer_of_an_unknown_kind_gets_a_remedy(name, store, other_store):
    layer = Layer(store.put("application/vnd.oci.image.layer.v1.tar+xz", [b"z"]), digest_of(b"tar"))
    push_image(store, store.put_image(AMD64, [layer]), name)
    with pytest.raises(BadInput, match="--dest-compress-format gzip"):
        pull_image(name, "linux/amd64", other_store)


def test_dockers_own_media_types_are_read(name, store, image, other_store):
    push_image(store, image, name)
    manifest = Manifest.of(
        f"{DOCKER}distribution.manifest.v2+json",
        config={**image.config.to_json(), "mediaType": f"{DOCKER}container.image.v1+json"},
        layers=[
            {**it.blob.to_json(), "mediaType": f"{DOCKER}image.rootfs.diff.tar.gzip"} for it in image.layers
        ],
    )
    put_manifest(name, manifest, None)
    entries = [{**manifest.descriptor.to_json(), "platform": AMD64}]
    put_manifest(name, Manifest.of(f"{DOCKER}distribution.manifest.list.v2+json", manifests=entries), "list")
    assert pull_image(f"{name}:list", "linux/amd64", other_store) == image


def test_an_index_gives_the_platform_asked_for(name, store, image, other_store):
    arm = store.put_image({"os": "linux", "architecture": "arm64"}, image.layers[1:])
    platforms = [(image, AMD64), (arm, {"os": "linux", "architecture": "arm64", "variant": "v8"})]
    for each, _ in platforms:
        push_image(store, each, name)
    entries = [{**each.manifest.to_json(), "platform": platform} for each, platform in platforms]
    put_manifest(name, Manifest.of(model.INDEX, manifests=entries), "both")
    assert pull_image(f"{name}:both", "linux/arm64", other_store).id == arm.id
    with pytest.raises(BadInput, match="It offers: linux/amd64, linux/arm64/v8"):
        pull_image(f"{name}:both", "linux/s390x", other_store)


def test_a_layer_that_belies_its_diff_id_is_not_kept(name, store, image, other_store):
    liar = Layer(image.layers[1].blob, digest_of(b"something else"))
    push_image(store, store.put_image(AMD64, [liar]), name)
    with pytest.raises(SurroundingsError, match="does not match its diff ID"):
        pull_image(name, "linux/amd64", other_store)
    assert not other_store.has(liar.blob)


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_bytes_that_changed_on_the_way_are_refused(
    shared_registry, repository, name, store, image, other_store, part
):
    push_image(store, image, name)
    digest = {"manifest": image.manifest, "config": image.config, "layer": image.layers[1].blob}[part].digest

    def damage(request):
        reply = server.forward(request)
        if digest in request.path:
            reply.body = reply.body[:4] + bytes([reply.body[4] ^ 1]) + reply.body[5:]
        return reply

    with front(shared_registry, damage) as server, pytest.raises(SurroundingsError, match="match its digest"):
        pull_image(f"{server.host}/{repository}@{image.manifest.digest}", "linux/amd64", other_store)


def test_a_download_that_is_cut_short_is_tried_again(
    shared_registry, repository, name, store, image, other_store
):
    push_image(store, image, name)
    cuts = [image.layers[0].blob.digest]

    def cut(request):
        reply = server.forward(request)
        if cuts and cuts[0] in request.path:
            reply.body = reply.body[:1_500_000]
            cuts.clear()
        return reply

    with front(shared_registry, cut) as server:
        assert pull_image(f"{server.host}/{repository}", "linux/amd64", other_store) == image
    assert not cuts


@pytest.mark.parametrize("fault", [Reply(500), Reply(503), Reply(429, {"Retry-After": "0"}), DROP])
def test_a_push_outlasts_a_fault_at_every_step(shared_registry, repository, name, store, image, fault):
    seen = set()

    def fail_each_once(request):
        step = (request.method, request.query.get("digest", [request.path])[0])
        return None if step in seen else seen.add(step) or fault

    with front(shared_registry, fail_each_once) as server:
        push_image(store, image, f"{server.host}/{repository}")
    assert resolve_digest(name) == image.manifest.digest


def test_a_wait_of_an_hour_is_not_sat_out(shared_registry):
    with front(shared_registry, lambda request: Reply(429, {"Retry-After": "3600"})) as server:
        with pytest.raises(SurroundingsError, match="429"):
            resolve_digest(f"{server.host}/a")
        assert len(server.requests) == 1


def test_blobs_that_the_repository_has_are_skipped(shared_registry, repository, name, store, image):
    push_image(store, image, name)
    with front(shared_registry) as server:
        push_image(store, image, f"{server.host}/{repository}:again")
    assert [request.method for request in server.requests] == ["HEAD"] * 4 + ["PUT"]


def test_blobs_that_a_neighbour_has_are_mounted(shared_registry, repository, name, store, image):
    with front(shared_registry) as server:
        push_image(store, image, f"{server.host}/{repository}/first")
        server.requests.clear()
        push_image(store, image, f"{server.host}/{repository}")
    assert not any(request.is_upload for request in server.requests)
    assert resolve_digest(name) == image.manifest.digest


def test_a_refused_mount_becomes_an_upload(shared_registry, repository, name, store, image):
    with front(shared_registry, lambda request: Reply(403) if "mount" in request.query else None) as server:
        push_image(store, image, f"{server.host}/{repository}/first")
        push_image(store, image, f"{server.host}/{repository}")
    assert resolve_digest(name) == image.manifest.digest


def test_blobs_go_up_side_by_side(shared_registry, repository, store, image):
    together, arrivals = threading.Barrier(3, timeout=20), itertools.count()

    def wait_for_the_others(request):
        if request.is_upload and next(arrivals) < 3:
            together.wait()

    with front(shared_registry, wait_for_the_others) as server:
        push_image(store, image, f"{server.host}/{repository}")
    assert not together.broken


def test_an_upload_is_streamed(name, store):
    layer = Layer(store.put(model.LAYER_GZIP, [os.urandom(1 << 20)] * 48), digest_of(b"unread"))
    image = store.put_image(AMD64, [layer])
    tracemalloc.start()
    try:
        push_image(store, image, name)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_a_damaged_cache_blob_is_named_and_removed(name, store, image):
    path = store.path(image.layers[1].blob.digest)
    path.chmod(0o644)
    path.write_bytes(bytes(image.layers[1].blob.size))
    with pytest.raises(SurroundingsError, match="was damaged"):
        push_image(store, image, name)
    assert not path.exists()


def test_a_stopped_registry_is_no_answer(registry):
    registry.stop()
    with pytest.raises(NoAnswer):
        resolve_digest(f"{registry.host}/a")


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500])
def test_a_refusal_is_an_answer(shared_registry, status):
    with front(shared_registry, lambda request: Reply(status)) as server:
        with pytest.raises(SurroundingsError, match=str(status)) as error:
            resolve_digest(f"{server.host}/a")
        assert not isinstance(error.value, NoAnswer)


@pytest.mark.parametrize(
    "body", [b"<html>", b"[]", b'{"config": {}}', b'{"manifests": [{"digest": "../x"}]}']
)
@pytest.mark.parametrize("kind", [model.MANIFEST, model.INDEX])
def test_nonsense_from_a_server_is_a_clear_error(shared_registry, other_store, body, kind):
    with front(shared_registry, lambda request: Reply(200, {"Content-Type": kind}, body)) as server:
        with pytest.raises((SurroundingsError, BadInput), match=server.host):
            pull_image(f"{server.host}/a", "linux/amd64", other_store)
        assert len(server.requests) == 1
