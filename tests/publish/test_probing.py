"""`publish --on`, with a made-up place whose answers are fixtures. tests/remote has the real ones."""

import json
from types import SimpleNamespace

import pytest

from imgbuild.errors import SurroundingsError
from imgbuild.host.process import Outcome
from imgbuild.probe.images import SiteRun
from support.releases import compose_image, make_receipt, prove


@pytest.fixture
def place(monkeypatch):
    def site(target, architecture):
        def run(arguments):
            place.asked.append(architecture)
            if architecture in place.lacks:
                raise SurroundingsError("no node fits")
            failed = place.fails.get(architecture)
            answer = make_receipt(target.image.id, architecture, failed=failed).to_json()
            return SiteRun(Outcome(int(bool(failed)), json.dumps(answer, indent=2), ""), target.image.id)

        place.target = target
        return SimpleNamespace(run=run)

    place = SimpleNamespace(kind="slurm", asked=[], lacks=[], fails={})
    place.sites = lambda target, architectures: [site(target, it) for it in architectures]
    monkeypatch.setattr("imgbuild.cli.publishing.find_place", lambda on, options: place if on else None)
    return place


def test_one_command_releases_and_probes_only_what_is_missing(site, place):
    site.write_spec("tested_on: [A100, A10G]")
    image = prove(compose_image(), "sm_80")
    place.lacks = ["sm_86"]
    assert "demo: no node fits" in site.refusal("--on=slurm", status=3)
    assert set(site.tags()) == {"_candidate-demo"}

    place.lacks = []
    for _ in range(2):
        assert set(site.publish("--on=slurm")["passed_on"]) == {"sm_80", "sm_86"}
    assert (place.asked, site.tags()["demo"]) == (["sm_86", "sm_86"], image.manifest.digest)
    receipts = [json.loads(it.data) for it in site.attachments(image, "receipt.json")]
    assert {(it.get("site"), it.get("digest")) for it in receipts} == {
        (None, None),
        ("slurm", image.manifest.digest),
    }


def test_a_failure_is_attached_though_another_architecture_has_no_node(site, place):
    site.write_spec("tested_on: [A100, A10G]")
    prove(compose_image())
    place.lacks, place.fails = ["sm_86"], {"sm_80": "gpu.kernel"}
    assert "gpu.kernel on A100" in site.refusal("--on=slurm", status=3)
    site.move_to("promoter")
    assert "gpu.kernel on A100" in site.refusal("--allow-no-gpu")


def test_only_this_images_digests_name_it(site, place):
    site.write_spec(name="other")
    other = prove(compose_image(name="other"))
    site.run("publish", "other", "--to", site.to, "--stage")
    site.write_spec("tested_on: [A100]")
    image = prove(compose_image())
    site.publish("--on=slurm")
    digests = (image.id, image.manifest.digest, other.id, other.manifest.digest)
    assert list(map(place.target.is_named_by, digests)) == [True, True, False, False]
