"""Whatever goes wrong, no tag names an incomplete or unproven image, and a rerun finishes."""

import itertools
import os
import shutil
import signal
import subprocess
import threading
from contextlib import nullcontext

import pytest

from imgbuild.oci.store import Store
from support.cli import COMMAND
from support.fronts import DROP, Reply
from support.registries import pull_image
from support.releases import compose_image, prove


def assert_releases_are_sound(site):
    site.server.hook = lambda request: None
    for tag in site.tags():
        pull_image(f"{site.to}:{tag}", "linux/amd64", Store(site.folder / f"pulled-{tag}"))
        verdict = site.verify(tag=tag)
        assert (verdict["gpu"], len(verdict["attachments"])) == ("passed", 7)


def start_publishing(site, machine="builder"):
    environment = {**os.environ, "IMGBUILD_CACHE": str(site.folder / machine)}
    command = [*COMMAND, "publish", "demo", "--to", site.to]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_a_registry_killed_during_an_upload_keeps_the_old_release(site, registry, monkeypatch):
    site.server.registry = registry
    prove(compose_image(), "sm_86")
    site.publish()
    before, new = site.tags(), prove(compose_image(size=5 << 20), "sm_86")

    sent = []

    # Straight to the registry, which dies with half of the layer in hand.
    def kill_halfway(count):
        sent.append(count)
        if sum(sent) > 2 << 20:
            registry.stop()

    with monkeypatch.context() as patch:
        patch.setattr("imgbuild.oci.transfer.step", lambda *_: nullcontext(kill_halfway))
        _, message = site.run("publish", "demo", "--to", f"{registry.host}/{site.repository}", status=3)
    assert "Run the command again" in message
    registry.start()
    assert site.tags() == before
    assert_releases_are_sound(site)
    site.publish()
    assert site.tags()["demo"] == new.manifest.digest
    assert_releases_are_sound(site)


def test_an_outage_at_each_manifest_in_turn_exposes_nothing(site):
    """Each run gets one new manifest or tag through before the registry stops taking them."""
    image, taken = prove(compose_image(), "sm_86"), []

    def one_more(request):
        if request.method == "PUT" and "/manifests/" in request.path and request.path not in taken:
            if len(taken) == allowed:
                return DROP
            taken.append(request.path)
        return None

    for allowed in range(8):
        site.server.hook = one_more
        site.run("publish", "demo", "--to", site.to, status=3)
        assert ("demo" in site.tags(), len(taken)) == (False, allowed)
        assert_releases_are_sound(site)
    assert site.publish()["uploads"] == []
    assert site.tags()["demo"] == image.manifest.digest


def test_a_500_on_every_fifth_request_is_outlasted(site):
    image, count = prove(compose_image(), "sm_86"), itertools.count(1)
    site.server.hook = lambda request: Reply(500) if next(count) % 5 == 0 else None
    site.publish()
    assert site.tags()["demo"] == image.manifest.digest
    assert_releases_are_sound(site)


def test_a_manifest_refused_while_a_rival_stores_its_blob_is_sent_again(site):
    image = prove(compose_image(), "sm_86")
    refusals = [Reply(400, body=b'{"errors": [{"code": "DIGEST_INVALID"}]}')]
    site.server.hook = lambda it: (
        refusals.pop() if refusals and it.method == "PUT" and "/manifests/" in it.path else None
    )
    site.publish()
    assert not refusals
    assert site.tags()["demo"] == image.manifest.digest


@pytest.mark.parametrize("same_image", [True, False])
def test_two_publishers_at_once_both_leave_whole_releases(site, same_image):
    first = prove(compose_image(), "sm_86")
    shutil.copytree(site.folder / "builder", site.folder / "rival", ignore=shutil.ignore_patterns("receipts"))
    site.move_to("rival")
    second = prove(first if same_image else compose_image(), "sm_80")
    together, arrivals = threading.Barrier(2, timeout=60), itertools.count()

    def collide(request):
        """Both have read the list of attachments before either writes it."""
        if request.method == "PUT" and "/manifests/sha256-" in request.path and next(arrivals) < 2:
            together.wait()

    site.server.hook = collide
    for publisher in [start_publishing(site), start_publishing(site, "rival")]:
        assert publisher.communicate() and publisher.returncode == 0
    assert set(site.tags().values()) == {first.manifest.digest, second.manifest.digest}
    assert_releases_are_sound(site)
    if same_image:
        assert site.verify()["passed_on"].keys() == {"sm_80", "sm_86"}


def test_a_failure_reported_during_the_upload_stops_the_tags(site):
    image = prove(compose_image(), "sm_86")
    late = [lambda: site.report(image, "sm_80", failed="gpu.kernel")]
    site.server.hook = lambda request: late.pop()() if late and request.is_upload else None
    assert "gpu.kernel on A100" in site.refusal()
    assert site.tags() == {}


def test_ctrl_c_ends_an_upload_to_a_registry_that_has_gone_silent(site):
    prove(compose_image(), "sm_86")
    uploading, finished = threading.Event(), threading.Event()

    def go_silent(request):
        if request.is_upload:
            uploading.set()
            finished.wait()

    site.server.hook = go_silent
    publisher = start_publishing(site)
    try:
        assert uploading.wait(60)
        publisher.send_signal(signal.SIGINT)
        assert "Traceback" not in publisher.communicate(timeout=60)[1]
    finally:
        finished.set()
        publisher.kill()
    assert (publisher.returncode, site.tags()) == (130, {})
