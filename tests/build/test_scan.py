"""`scan` on a real image, whose SBOM the build wrote."""

import json

import pytest

pytestmark = pytest.mark.engine


@pytest.mark.extended
def test_each_finding_of_a_built_image_has_a_remedy_that_works(advisories, project):
    project.spec("scanned", "packages: [six, idna==3.6]\nconstraints: [six<1.16]")
    project("lock", "scanned")
    project.spec("scanned", "packages: [six, idna==3.6]")
    project.build("scanned")
    assert "scanned is clean" in project("scan", "scanned").stdout

    advisories.add("DSA-1-1", "openssl", "99", ecosystem="Debian:12")
    advisories.add("DSA-2-1", "util-linux", "3", ecosystem="Debian:12")
    advisories.add("A-1", "six", "1.16.0")
    advisories.add("A-2", "idna", "3.7")
    advisories.add("A-3", "pip", "99")

    def scan():
        return {
            it["id"]: it
            for it in json.loads(project("scan", "scanned", "--json", status=1).stdout)["findings"]
        }

    found = scan()
    assert any("/libssl3@" in purl for purl in found["DSA-1-1"]["package"]["purls"])
    # Its version has an epoch that its source's has not.
    assert any("/bsdutils@1" in purl for purl in found["DSA-2-1"]["package"]["purls"])
    assert {id: (it["fits"], it["remedy"].partition(": ")[0]) for id, it in found.items()} == {
        "DSA-1-1": (True, "imgbuild build scanned --refresh-os"),
        "DSA-2-1": (True, "imgbuild build scanned --refresh-os"),
        "A-1": (True, "imgbuild lock scanned --upgrade-vulnerable"),
        "A-2": (False, "This resolves"),
        "A-3": (None, "No lock pins it"),
    }
    assert found["A-2"]["held_by"] == ["images/scanned.yaml:4 (idna==3.6)"]

    offline = project("scan", "scanned", "--offline", status=1)
    assert ("cannot tell which fixes" in offline.stderr, "A-2 (unknown) in idna" in offline.stdout) == (
        True,
        True,
    )

    assert "six 1.15.0 -> 1.16.0" in project("lock", "scanned", "--upgrade-vulnerable").stdout
    assert scan()["A-1"]["remedy"] == "imgbuild build scanned"
    project.build("scanned")
    assert "A-1" not in scan()
