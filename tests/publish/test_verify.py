import pytest

from imgbuild.oci.referrers import attach
from imgbuild.oci.store import Store
from imgbuild.probe.model import Receipt
from imgbuild.publish.attachments import receipt_artifact
from support import releases
from support.fronts import Reply
from support.registries import push_image
from support.releases import compose_image, make_receipt, prove


@pytest.fixture
def image(site):
    def publish():
        image = prove(compose_image(), "sm_86")
        site.publish()
        return image

    image = site.filled_by("released", publish)
    site.move_to("reader")
    return image


def test_it_shows_what_is_inside_without_downloading_a_layer(site, image):
    site.server.requests.clear()
    stdout, _ = site.run("verify", f"{site.to}:demo")
    assert all(text in stdout for text in ("12.1.1", "8.9.2.26", "torch 2.3.1", "A10G (sm_86)", image.id))
    asked = "".join(request.path for request in site.server.requests if request.method != "HEAD")
    assert not any(layer.blob.digest in asked for layer in image.layers)


def test_a_bare_name_is_looked_up_in_the_default_repository(site, image, monkeypatch):
    assert "IMGBUILD_REPOSITORY" in site.run("verify", "demo", status=2)[1]
    monkeypatch.setenv("IMGBUILD_REPOSITORY", site.to)
    assert image.manifest.digest in site.run("verify", "demo")[0]


def test_it_judges_the_gpu_and_driver_that_are_named(site, image):
    expected = {
        ("a10g", "535"): ("passed", "passed"),
        ("a10g", "525"): ("passed", "passed"),
        ("l4", "525.60.13"): ("passed", "passed"),
        ("a10g", "525.50"): ("passed", "failed"),
        ("p100", "535"): ("failed", "passed"),
        ("b200", "570"): ("failed", "passed"),
        ("sm_120", "570"): ("warning", "passed"),
        ("sm_120", "525"): ("failed", "passed"),
    }
    for (gpu, driver), statuses in expected.items():
        checks = site.verify("--gpu", gpu, "--driver", driver, status=int("failed" in statuses))["checks"]
        assert (checks["gpu"]["status"], checks["driver"]["status"]) == statuses, (gpu, driver)


def test_an_older_receipts_claim_of_a_gpu_that_the_compiler_lacks(site, image):
    receipt = make_receipt(image.id).to_json()
    receipt["facts"]["gpus"]["sm_103"] = "native"
    with site.client() as client:
        attach(client, image.manifest, [receipt_artifact(Receipt.model_validate(receipt))])
    assert "cannot compile kernels" in site.verify("--gpu", "B300", status=1)["checks"]["gpu"]["summary"]


def test_a_host_with_no_gpu_is_told_that_the_fit_is_unknown(site, image):
    checks = site.verify()["checks"]
    assert (checks["gpu"]["status"], checks["driver"]["status"]) == ("skipped", "skipped")


def test_it_asks_this_hosts_driver(site, image):
    program = site.folder / "bin/nvidia-smi"
    program.write_text("#!/bin/sh\necho 'Tesla P100-PCIE-16GB, 6.0, 470.82.01'\n")
    program.chmod(0o755)
    checks = site.verify(status=1)["checks"]
    assert "470.82.01 is too old" in checks["driver"]["summary"]
    assert "no code for sm_60" in checks["gpu"]["summary"]


def test_another_platform_does_not_fit(site, image):
    assert site.verify("--platform", "linux/arm64", status=1)["checks"]["platform"]["status"] == "failed"


def test_a_waiver_is_a_warning_unless_a_gpu_is_required(site):
    prove(compose_image())
    site.publish("--allow-no-gpu")
    verdict = site.verify()
    assert (verdict["gpu"], verdict["gpu_waived"], verdict["checks"]["tested"]["status"]) == (
        "not-run",
        True,
        "warning",
    )
    assert site.verify("--require-gpu", status=1)["checks"]["tested"]["status"] == "failed"


def test_a_candidate_does_not_verify(site):
    prove(compose_image())
    site.publish("--stage")
    assert site.verify(tag="_candidate-demo", status=1)["checks"]["tested"]["status"] == "failed"
    assert "staged, but not released" in site.run("verify", f"{site.to}:demo", status=3)[1]


def test_an_image_pushed_over_the_tag_does_not_verify_and_is_not_pulled(site, image):
    push_image(Store(), compose_image(), f"{site.to}:demo")
    assert "no passing receipt" in site.run("pull", f"{site.to}:demo", status=1)[0]


def test_a_failure_reported_after_the_release_shows(site, image):
    site.report(image, "sm_80", failed="gpu.kernel")
    assert site.verify(status=1)["gpu"] == "failed"


@pytest.mark.parametrize(
    "options",
    [["--driver", "new"], ["--gpu", "voodoo"], ["--key", ""], ["--key", "absent.pub"], ["--identity", "a"]],
)
def test_bad_usage_is_caught_before_any_request(site, options):
    site.run("verify", f"{site.to}:demo", *options, status=2)
    assert site.server.requests == []


@pytest.mark.parametrize("number", [0, 1])
def test_a_layer_that_the_registry_has_lost_fails(site, image, number):
    lost = image.layers[number].blob.digest
    assert site.verify()["checks"]["layers"]["status"] == "passed"
    site.server.hook = lambda request: Reply(404) if request.path.endswith(lost) else None
    check = site.verify(status=1)["checks"]["layers"]
    assert (check["status"], lost in check["summary"]) == ("failed", True)


def test_a_gpu_that_the_receipt_does_not_list_is_not_taken_for_native(site, monkeypatch):
    code = {"sm_90": "native", "sm_100": "ptx", "sm_103": "ptx", "sm_120": "ptx"}
    monkeypatch.setattr(releases, "CODE", code)
    monkeypatch.setattr(releases, "STACK", releases.STACK.model_copy(update={"gpus": (*code, "sm_107")}))
    prove(compose_image(), "sm_90")
    site.publish()
    for gpu in ("sm_100", "sm_107"):
        assert (
            site.verify("--gpu", gpu, "--driver", "525.60.13", status=1)["checks"]["gpu"]["status"]
            == "failed"
        )
