"""`sbom`, `scan` and the vulnerability gate, with the real osv-scanner and made-up advisories."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from imgbuild.oci.referrers import Artifact, attach
from support.advisories import days_ago
from support.releases import compose_image, prove

TODAY = datetime.now(UTC).date()


@pytest.fixture
def advisories(scanner, site, advisories):
    advisories.add("GHSA-1", "torch", "2.6.0", severity="high", aliases=["CVE-2025-1"])
    advisories.add("GHSA-2", "torch", severity="critical")
    advisories.add("DSA-1-1", "glibc", "2.36-9+deb12u1", ecosystem="Debian:12", severity="medium")
    return advisories


def gate(severity, until=None, name="cve-2025-1", more=""):
    exception = f"vulnerability_exceptions: {{{name}: {{reason: own models only, until: {until}{more}}}}}"
    return f"vulnerability_gate: {severity}\n" + (exception if until else "")


def test_sbom_is_the_same_here_and_published_and_takes_no_layer(site):
    assert "has not been built" in site.run("sbom", "demo", status=2)[1]
    image = prove(compose_image(), "sm_86")
    here = site.run("sbom", "demo")[0]
    site.publish()
    with site.client() as client:
        attach(client, image.manifest, [Artifact("application/vnd.cyclonedx+json", "other.json", b"{}")])
    site.move_to("reader")
    site.server.requests.clear()
    assert site.run("sbom", f"{site.to}:demo")[0] == here
    assert json.loads(here)["metadata"]["component"]["version"] == image.id
    assert not [it for it in site.server.requests for layer in image.layers if layer.blob.digest in it.path]


def test_scan_of_a_published_image_lists_each_finding_and_exits_1(site, advisories):
    prove(compose_image(), "sm_86")
    site.publish()
    assert site.verify()["scan"] is None
    said = site.run("scan", f"{site.to}:demo", status=1)[0]
    assert "DSA-1-1 (medium) in glibc 2.36-9: fixed in 2.36-9+deb12u1\n  installed as: libc6" in said
    assert "GHSA-2 (critical) in torch 2.3.1: no fix yet" in said
    assert "do not cover NVIDIA's libraries" in said
    assert "Nothing was scanned" in site.run("scan", f"{site.to}:demo", "--database", "none", status=3)[1]


@pytest.mark.parametrize(
    ("keys", "blocking"),
    [
        (gate("critical"), None),
        (gate("high"), "GHSA-1"),
        (gate("high", TODAY), None),
        (gate("high", TODAY - timedelta(1)), "GHSA-1"),
        (gate("medium", TODAY), "DSA-1-1"),
        (gate("none"), None),
    ],
)
def test_the_gate_holds_back_what_is_fixable_severe_and_not_excepted(site, advisories, keys, blocking):
    site.write_spec()
    prove(compose_image(spec=site.folder / "images/demo.yaml"), "sm_86")
    site.write_spec(keys)
    if blocking:
        said = site.refusal()
        assert [it for it in ("GHSA-1", "GHSA-2", "DSA-1-1") if f"  {it} (" in said] == [blocking]
        assert [it for it in site.server.requests if it.method not in ("GET", "HEAD")] == []
    else:
        site.publish()
        assert (site.verify()["scan"] is None) == ("none" in keys)


def test_an_unrated_finding_and_a_missing_database_do_not_pass_the_gate(site, advisories):
    site.write_spec(gate("critical"))
    prove(compose_image(), "sm_86")
    assert "Nothing was scanned" in site.refusal("--database", "none", status=3)
    advisories.add("PYSEC-1", "pip", "25.0")
    assert "PYSEC-1 (unknown)" in site.refusal()


def test_an_old_database_gives_the_gate_and_scan_no_result(site, advisories):
    site.write_spec(gate("critical"))
    prove(compose_image(), "sm_86")
    digest = site.publish("--stage")["digest"]
    advisories.path("PyPI").unlink()
    advisories.add("PYSEC-1", "unrelated", modified=days_ago(1900))
    assert "Nothing was scanned" in site.refusal("--candidate", digest, status=3)
    assert "days ago; the limit is 7" in site.run("scan", "demo", status=3)[1]


def test_an_exception_and_its_statement_cover_one_cve(site, advisories):
    advisories.add("DSA-2-1", "libstdc++6", "1:13", ecosystem="Debian:12", upstream=["CVE-1-1", "CVE-1-2"])
    advisories.add("DEBIAN-CVE-1-1", "libstdc++6", "1:13", ecosystem="Debian:12", severity="low")
    advisories.add("DEBIAN-CVE-1-2", "libstdc++6", "1:13", ecosystem="Debian:12", severity="critical")
    site.write_spec()
    image = prove(compose_image(spec=site.folder / "images/demo.yaml"), "sm_86")
    site.write_spec(gate("critical", TODAY, "CVE-1-1"))
    assert "  DEBIAN-CVE-1-2 (critical)" in site.refusal()
    site.write_spec(gate("critical", TODAY, "DSA-2-1"))
    assert "Name each: DEBIAN-CVE-1-2, DEBIAN-CVE-1-1" in site.refusal()
    site.write_spec(gate("critical", TODAY, "CVE-1-2", ", justification: component_not_present"))
    site.publish()
    (statement,) = json.loads(site.attachments(image, "exceptions.openvex.json")[0].data)["statements"]
    assert statement["vulnerability"] == {"name": "DEBIAN-CVE-1-2", "aliases": ["CVE-1-2"]}
    assert [it["@id"] for it in statement["products"][0]["subcomponents"]] == [
        "pkg:deb/debian/libstdc%2B%2B6@12.2",
        "pkg:deb/debian/libstdc%2B%2B6@1:12.2",
    ]


def test_every_platform_is_scanned_and_its_statements_name_the_index_too(site, advisories):
    advisories.add("GHSA-3", "nvidia-cudnn-cu12", "9", severity="critical")
    site.write_spec("platforms: [amd64, arm64]\n" + gate("critical", TODAY, "GHSA-3"))
    images = [prove(compose_image(platform=it), "sm_86") for it in ("linux/amd64", "linux/arm64")]
    index = site.publish()["digest"]
    for image in images:
        assert json.loads(site.attachments(image, "scan.json")[0].data)["image_id"] == image.id
        (statement,) = json.loads(site.attachments(image, "exceptions.openvex.json")[0].data)["statements"]
        products = statement["products"]
        assert [it["@id"].partition("@")[2] for it in products] == [image.manifest.digest, index]
        assert {"@id": "pkg:pypi/nvidia.cudnn.cu12@8.9.2.26"} in products[0]["subcomponents"]


def test_a_last_affected_release_and_malware_hold_a_release_back(site, advisories):
    advisories.add("GHSA-3", "pip", ("last_affected", "24.1"), severity="critical")
    advisories.add("MAL-1", "torch")
    site.write_spec(gate("critical"))
    prove(compose_image(), "sm_86")
    said = site.refusal()
    assert "  GHSA-3 (critical) in pip 24.0: " in said
    assert "  MAL-1 (unknown) in torch 2.3.1: malware" in said


def test_offline_the_advice_for_a_package_that_no_lock_pins_is_a_step(site, advisories):
    advisories.add("PYSEC-1", "pip", "25.0")
    site.write_spec()
    compose_image(spec=site.folder / "images/demo.yaml")
    found = json.loads(site.run("scan", "demo", "--offline", "--json", status=1)[0])["findings"]
    remedies = {it["id"]: it["remedy"] for it in found}
    assert "Add `run: [pip install 'pip>=25.0']`" in remedies["PYSEC-1"]
    assert "--upgrade-vulnerable" in remedies["GHSA-1"]


@pytest.mark.parametrize("justification", ["", "vulnerable_code_not_in_execute_path"])
def test_a_promotion_scans_again_and_attaches_the_result_and_the_exceptions(site, advisories, justification):
    site.write_spec(
        gate("high", TODAY + timedelta(9), more=f", justification: {justification}" * bool(justification))
    )
    image = prove(compose_image(), "sm_86")
    digest = site.publish("--stage")["digest"]
    site.move_to("promoter")
    site.publish("--candidate", digest)
    assert len(site.attachments(image, "scan.json")) == 1
    assert [it["id"] for it in site.verify()["scan"]["findings"] if it["exception"]] == ["GHSA-1"]
    assert "3 known in 5 packages; 2 with a fix, 1 excepted" in site.run("verify", f"{site.to}:demo")[0]

    (vex,) = site.attachments(image, "exceptions.openvex.json")
    (statement,) = json.loads(vex.data)["statements"]
    assert statement["status"] == ("not_affected" if justification else "affected")
    assert "own models only" in statement["impact_statement" if justification else "action_statement"]
    assert statement["vulnerability"] == {"name": "GHSA-1", "aliases": ["CVE-2025-1"]}
    (product,) = statement["products"]
    assert "?" not in product["@id"]
    assert digest.partition(":")[2] in product["@id"]
    assert product["subcomponents"] == [{"@id": "pkg:pypi/torch@2.3.1%2Bcu121"}]

    advisories.add("GHSA-3", "torch", "2.7.0", severity="critical")
    assert "GHSA-3" in site.refusal("--candidate", digest)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("vulnerability_gate: severe", "is not a severity"),
        ("vulnerability_exceptions: {CVE-1-1: {reason: x}}", "it has no `until`"),
        ("vulnerability_exceptions: {CVE-1-1: {until: 2027-01-01}}", "it has no `reason`"),
        ("vulnerability_exceptions: {CVE-1-1: {reason: x, until: soon}}", "is not a day"),
        ("vulnerability_exceptions: {CVE-1-1: harmless}", "expected a map"),
        ("vulnerability_exceptions: {torch: {reason: x, until: 2027-01-01}}", "is not an advisory's ID"),
        ("vulnerability_exceptions: {CVE-1-1: {reason: x, until: 2027-01-01, by: y}}", "The keys are reason"),
    ],
)
def test_an_exception_needs_an_id_a_reason_and_a_day(site, keys, said):
    site.write_spec(keys)
    assert said in site.refusal(status=2)
