"""`publish --on`, with a made-up backend whose answers are fixtures. tests/remote has the real ones."""

import json
from types import SimpleNamespace

import pytest

from imgbuild.errors import SurroundingsError
from imgbuild.host.process import Outcome
from imgbuild.probe.images import SiteRun
from support.releases import compose_image, make_receipt, prove


@pytest.fixture
def backend(monkeypatch):
    def site(target, architecture):
        def run(arguments):
            backend.asked.append(architecture)
            if architecture in backend.lacks:
                raise SurroundingsError("no node fits")
            failed = backend.fails.get(architecture)
            answer = make_receipt(target.image.id, architecture, failed=failed).to_json()
            return SiteRun(Outcome(int(bool(failed)), json.dumps(answer, indent=2), ""), target.image.id)

        backend.target = target
        return SimpleNamespace(run=run)

    backend = SimpleNamespace(kind="slurm", asked=[], lacks=[], fails={})
    backend.sites = lambda target, architectures: [site(target, it) for it in architectures]
    monkeypatch.setattr("imgbuild.cli.publishing.find_backend", lambda on, options: backend if on else None)
    return backend


def test_one_command_releases_and_probes_only_what_is_missing(site, backend):
    site.write_spec("tested_on: [A100, A10G]")
    image = prove(compose_image(), "sm_80")
    backend.lacks = ["sm_86"]
    assert "demo: no node fits" in site.refusal("--on=slurm", status=3)
    assert set(site.tags()) == {"_candidate-demo"}

    backend.lacks = []
    for _ in range(2):
        assert set(site.publish("--on=slurm")["passed_on"]) == {"sm_80", "sm_86"}
    assert (backend.asked, site.tags()["demo"]) == (["sm_86", "sm_86"], image.manifest.digest)
    receipts = [json.loads(it.data) for it in site.attachments(image, "receipt.json")]
    assert {(it.get("site"), it.get("digest")) for it in receipts} == {
        (None, None),
        ("slurm", image.manifest.digest),
    }


def test_a_failure_is_attached_though_another_architecture_has_no_node(site, backend):
    site.write_spec("tested_on: [A100, A10G]")
    prove(compose_image())
    backend.lacks, backend.fails = ["sm_86"], {"sm_80": "gpu.kernel"}
    assert "gpu.kernel on A100" in site.refusal("--on=slurm", status=3)
    site.move_to("promoter")
    assert "gpu.kernel on A100" in site.refusal("--allow-no-gpu")


def test_only_this_images_digests_name_it(site, backend):
    site.write_spec(name="other")
    other = prove(compose_image(name="other"))
    site.run("publish", "other", "--to", site.to, "--stage")
    site.write_spec("tested_on: [A100]")
    image = prove(compose_image())
    site.publish("--on=slurm")
    digests = (image.id, image.manifest.digest, other.id, other.manifest.digest)
    assert list(map(backend.target.is_named_by, digests)) == [True, True, False, False]
