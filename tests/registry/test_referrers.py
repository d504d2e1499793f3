from dataclasses import replace

import httpx
import pytest

from imgbuild.oci import model
from imgbuild.oci.reference import Reference
from imgbuild.oci.referrers import Artifact, attach, list_referrers, read_artifact
from imgbuild.oci.repository import Manifest, Repository
from support.fronts import Reply, add_referrers_api, front
from support.registries import push_image

NOTES = [Artifact("application/vnd.tests.note", f"{number}.txt", b"note %d" % number) for number in range(5)]


@pytest.fixture
def server(shared_registry):
    with front(shared_registry) as server:
        yield server


@pytest.fixture
def client(server, repository, store, image):
    reference = Reference.parse(f"{server.host}/{repository}")
    push_image(store, image, reference)
    with Repository(reference, push=True) as client:
        yield client


def attached(client, image):
    return {read_artifact(client, image.manifest, it) for _, it in list_referrers(client, image.manifest)}


def fallback_tag(image):
    return image.manifest.digest.replace(":", "-")


def test_without_the_api_referrers_gather_under_the_fallback_tag(client, image, shared_registry, repository):
    attach(client, image.manifest, NOTES[:2])
    attach(client, image.manifest, NOTES[1:])
    assert attached(client, image) == set(NOTES)
    assert len(client.require_manifest(fallback_tag(image)).content["manifests"]) == len(NOTES)


def test_with_the_api_no_tag_is_made(client, image, server, shared_registry, repository):
    add_referrers_api(server)
    attach(client, image.manifest, NOTES)
    assert attached(client, image) == set(NOTES)
    assert list(shared_registry.tags(repository)) == ["latest"]


def test_attaching_again_writes_nothing(client, image, server):
    attach(client, image.manifest, NOTES)
    server.requests.clear()
    attach(client, image.manifest, NOTES)
    assert {request.method for request in server.requests} == {"GET"}


def test_an_entry_that_a_rival_overwrites_is_put_back_beside_the_rivals(client, image, server):
    attach(client, image.manifest, NOTES[:1])
    rivals = [client.require_manifest(fallback_tag(image))]
    client.put_manifest(Manifest.of(model.INDEX, manifests=[]), fallback_tag(image))

    def overwrite(request):
        reply = server.forward(request)
        if rivals and request.method == "PUT" and fallback_tag(image) in request.path:
            del request.headers["Content-Length"]
            server.forward(replace(request, body=rivals.pop().data))
        return reply

    server.hook = overwrite
    attach(client, image.manifest, NOTES[1:2])
    assert attached(client, image) == set(NOTES[:2])


def test_a_referrer_that_was_deleted_blocks_no_new_one(client, image, shared_registry):
    attach(client, image.manifest, NOTES[:1])
    gone = NOTES[0].manifest(image.manifest).digest
    httpx.delete(f"{shared_registry.url}{client.path}/manifests/{gone}", trust_env=False).raise_for_status()
    attach(client, image.manifest, NOTES[1:2])
    assert attached(client, image) == {NOTES[1]}


def test_a_referrer_of_another_subject_is_not_read(client, image):
    attach(client, image.manifest, NOTES[:1])
    assert read_artifact(client, image.config, NOTES[0].manifest(image.manifest).descriptor) is None


def test_a_redirect_to_another_host_means_no_api_and_is_not_followed(client, image, server):
    with front(None, lambda request: Reply(429)) as other:
        away = Reply(303, {"Location": f"http://{other.host}/page"})
        server.hook = lambda request: away if "/referrers/" in request.path else None
        attach(client, image.manifest, NOTES)
        assert attached(client, image) == set(NOTES)
    assert other.requests == []
    assert sum("/referrers/" in request.path for request in server.requests) == 1


def test_the_subject_header_is_no_proof_of_the_api(client, image, server):
    def hook(request):
        reply = server.forward(request)
        reply.headers["OCI-Subject"] = image.manifest.digest
        return reply

    server.hook = hook
    attach(client, image.manifest, NOTES)
    assert attached(client, image) == set(NOTES)
