"""Habits of hosted registries, played by a server in front of a real one."""

import json
import threading
import time
from types import SimpleNamespace

import pytest

from imgbuild.oci import transfer
from support.fronts import DROP, Reply, add_referrers_api
from support.registries import Registry
from support.releases import compose_image, prove


def error(status, code, message):
    return Reply(status, {}, json.dumps({"errors": [{"code": code, "message": message}]}).encode())


@pytest.mark.parametrize("options", [[], ["--stage"]])
@pytest.mark.parametrize(
    "answer",
    [
        error(400, "TAG_INVALID", "The image tag already exists and cannot be overwritten"),
        error(412, "PRECONDITION", "configured as immutable"),
    ],
)
def test_immutable_tags_are_recognised_and_the_exemptions_are_enough(site, options, answer):
    exempt = ("sha256-",)

    def hook(request):
        tag = request.path.partition("/manifests/")[2]
        taken = tag in site.server.registry.tags(site.repository)
        return answer if request.method == "PUT" and taken and not tag.startswith(exempt) else None

    site.server.hook = hook
    prove(compose_image(), "sm_86")
    site.publish(*options)
    prove(compose_image(), "sm_86")
    assert "NAME, _candidate-* and sha256-*" in site.refusal(*options, status=3)
    exempt += ("_candidate-",)
    site.server.hook = lambda request: None if request.path.endswith("/demo") else hook(request)
    site.publish(*options)
    site.publish(*options)


def test_uploads_that_miss_a_time_limit_together_go_up_one_at_a_time(site):
    image = prove(compose_image(size=100_000), "sm_86")
    layers = {layer.blob.digest for layer in image.layers}
    running, both, first = set(), threading.Barrier(2), set()
    shared_again = []

    def hook(request):
        if not request.is_upload or (digest := request.query["digest"][0]) not in layers:
            return None
        if digest not in first:
            first.add(digest)
            both.wait(30)
            return DROP
        running.add(digest)
        time.sleep(0.1)
        shared_again.append(len(running) > 1)
        running.remove(digest)
        return None

    site.server.hook = hook
    assert "one at a time" in site.run("publish", "demo", "--to", site.to)[1]
    assert shared_again == [False, False]


def test_a_layer_that_cannot_meet_the_limit_alone_names_the_limit(site, monkeypatch):
    monkeypatch.setattr(transfer, "_LONG_UPLOAD", 0)
    prove(compose_image(size=100_000), "sm_86")
    site.server.hook = lambda request: DROP if request.is_upload and len(request.body) > 100_000 else None
    refusal = site.refusal(status=3)
    assert "GHCR allows 10 minutes" in refusal
    assert site.tags() == {}


@pytest.mark.parametrize("exists", [True, False])
def test_a_dry_run_asks_for_no_right_to_push(site, exists, monkeypatch):
    """Quay creates a repository when it grants that right, and denies reading one that does not exist."""
    login = Registry.client_env(SimpleNamespace(host=site.server.host, ca=None), site.folder / "docker")
    monkeypatch.setenv("DOCKER_CONFIG", login["DOCKER_CONFIG"])
    scopes = []

    def hook(request):
        if request.path.startswith("/token"):
            scopes.extend(request.query.get("scope", []))
            return Reply(200, {}, b'{"token": "granted"}')
        if exists and request.headers["Authorization"] == "Bearer granted":
            return None
        return Reply(401, {"WWW-Authenticate": f'Bearer realm="http://{site.server.host}/token"'})

    site.server.hook = hook
    prove(compose_image(), "sm_86")
    assert "demo" in site.run("publish", "demo", "--to", site.to, "--dry-run")[0]
    assert set(scopes) == {f"repository:{site.repository}:pull"}


@pytest.mark.parametrize("has_api", [True, False])
def test_few_manifests_are_downloaded_since_docker_hub_counts_each_as_a_pull(site, has_api):
    if has_api:
        add_referrers_api(site.server)
    counts = {}

    def count(name, machine, action):
        site.move_to(machine)
        site.server.requests.clear()
        action()
        counts[name] = len(site.server.pulls())

    image = prove(compose_image())
    count("stage", "builder", lambda: site.publish("--stage"))
    for gpu in ("sm_80", "sm_86"):
        site.report(image, gpu)
    count("promote", "promoter", site.publish)
    count("verify", "reader", site.verify)
    count("verify again", "reader", site.verify)
    site.move_to("next")
    prove(compose_image(), "sm_86")
    count("publish", "next", site.publish)
    count("unchanged", "next", site.publish)
    cold = 1 if has_api else 2  # The image, and its list of attachments where that is a manifest too.
    assert counts == {
        "stage": 0,
        "promote": cold,
        "verify": cold,
        "verify again": 0,
        "publish": cold,
        "unchanged": 0,
    }


def test_a_registry_that_takes_no_head_request_for_a_manifest_is_read_all_the_same(site):
    site.server.hook = lambda it: Reply(405) if it.method == "HEAD" and "/manifests/" in it.path else None
    prove(compose_image(), "sm_86")
    assert (site.publish()["moved"], site.publish()["moved"], site.verify()["gpu"]) == (True, False, "passed")


def test_a_spent_quota_is_named_and_moves_no_tag(site):
    prove(compose_image(), "sm_86")
    site.publish("--stage")
    site.move_to("promoter")
    spent = error(429, "TOOMANYREQUESTS", "You have reached your pull rate limit")
    site.server.hook = lambda it: spent if it.method == "GET" and "/manifests/" in it.path else None
    said = site.refusal(status=3)
    assert ("pull rate limit" in said, "docker login" in said, "demo" in site.tags()) == (True, True, False)
