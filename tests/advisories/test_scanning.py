"""The real osv-scanner, on an SBOM of imgbuild's and advisories that are made up."""

import os
import time
import zipfile

import pytest

from imgbuild.advisories import find_database, scan_sbom
from imgbuild.advisories.database import VARIABLE
from imgbuild.errors import SurroundingsError
from imgbuild.publish.sbom import InstalledPackages, make_sbom
from support.fronts import Reply, front
from support.releases import STACK, compose_image

DEBIAN = "Debian:12"
SYSTEM = [
    ("libssl3", "3.0.11-1~deb12u2", "openssl"),
    ("openssl", "3.0.11-1~deb12u2", "openssl"),
    ("bash", "5.2.15-2+b7", "bash"),
    ("bsdutils", "1:2.38.1-5", "util-linux (2.38.1-5)"),
]
WHEELS = {"Jinja2": "3.1.4", "huggingface_hub": "0.20.0", "torch": "2.3.1+cu121"}


@pytest.fixture
def scan(advisories, empty_cache):
    def scan(distro=("debian", "12"), wheels=WHEELS, system=SYSTEM, stack=STACK, **more):
        inventory = InstalledPackages(
            wheels=[{"name": name, "version": version} for name, version in wheels.items()],
            os=[{"name": name, "version": version, "source": source} for name, version, source in system],
            distro={"id": distro[0], "version": distro[1]},
            **more,
        )
        return scan_sbom(make_sbom("demo", compose_image(), stack, inventory), find_database())

    return scan


def fixes(report):
    return {finding.id: finding.fixed for finding in report.findings}


def test_with_no_advisory_it_is_clean_and_still_says_what_is_not_covered(scan):
    report = scan()
    assert (report.status, report.packages, report.scanner) == ("clean", 6, "osv-scanner 2.2.2")
    assert "do not cover NVIDIA's libraries" in report.to_json()["notice"]


def test_debian_is_matched_by_source_package_its_version_and_this_release(scan, advisories):
    advisories.add("DSA-1-1", "openssl", "3.0.13-1~deb12u1", ecosystem=DEBIAN)
    advisories.add("DSA-2-1", "util-linux", "2.38.1-5+deb12u1", ecosystem=DEBIAN)
    advisories.add("DSA-3-1", "bash", "5.2.15-2+a1", ecosystem=DEBIAN)
    advisories.add("DSA-4-1", "bash", ecosystem=DEBIAN)
    advisories.add("DSA-5-1", "openssl", "3.0.11-1~deb12u2", ecosystem=DEBIAN)
    advisories.add("DSA-6-1", "openssl", "3.5.0-1", ecosystem="Debian:13")
    advisories.add("DSA-7-1", "openssl", ecosystem=DEBIAN, withdrawn="2026-01-01T00:00:00Z")
    report = scan()
    assert fixes(report) == {
        "DSA-1-1": "3.0.13-1~deb12u1",
        "DSA-2-1": "2.38.1-5+deb12u1",
        "DSA-3-1": "5.2.15-2+a1",
        "DSA-4-1": None,
    }
    (openssl,) = (it.package for it in report.findings if it.id == "DSA-1-1")
    assert [purl.partition("@")[0] for purl in openssl.purls] == [
        "pkg:deb/debian/libssl3",
        "pkg:deb/debian/openssl",
    ]
    assert "DSA-1-1" in fixes(scan(system=SYSTEM[:1]))


def test_ubuntu_is_matched_by_its_release(scan, advisories):
    low = [{"type": "Ubuntu", "score": "low"}]
    advisories.add(
        "USN-1-1", "openssl", "3.0.13-0ubuntu3", ecosystem="Ubuntu:24.04:LTS", affected={"severity": low}
    )
    advisories.add("USN-2-1", "openssl", "3.0.13-0ubuntu3", ecosystem="Ubuntu:22.04:LTS")
    report = scan(("ubuntu", "24.04"))
    assert (fixes(report), report.findings[0].severity) == ({"USN-1-1": "3.0.13-0ubuntu3"}, "low")


def test_python_is_matched_in_any_spelling_and_the_fix_is_the_first_clear_release(scan, advisories):
    advisories.add("GHSA-1", "Jinja2", "2.0", ("introduced", "3.0"), "3.1.5", aliases=["CVE-1-1"])
    advisories.add("PYSEC-1", "jinja2", "3.1.6", aliases=["CVE-1-1"])
    advisories.add("GHSA-2", "Huggingface_Hub", "0.21")
    advisories.add("GHSA-3", "torch", ("last_affected", "2.3.1"))
    advisories.add("GHSA-4", "torch", "2.3.1")
    report = scan()
    assert fixes(report) == {"GHSA-1": "3.1.6", "GHSA-2": "0.21", "GHSA-3": None}
    assert next(it for it in report.findings if it.id == "GHSA-1").aliases == ("CVE-1-1", "PYSEC-1")


def test_severity_comes_from_the_score_then_from_the_databases_word(scan, advisories):
    advisories.add("A-1", "torch", severity="critical", summary="red \x1b[31m\ntext")
    advisories.add("A-2", "torch", database_specific={"severity": "MODERATE"})
    advisories.add(
        "A-3", "bash", ecosystem=DEBIAN, affected={"ecosystem_specific": {"urgency": "unimportant"}}
    )
    advisories.add("A-0", "torch")
    findings = scan().findings
    assert [(it.id, it.severity) for it in findings] == [
        ("A-1", "critical"),
        ("A-2", "medium"),
        ("A-3", "low"),
        ("A-0", "unknown"),
    ]
    assert (findings[0].score, findings[0].summary) == (9.8, "red [31m text")


@pytest.mark.parametrize("ecosystem", ["Debian", "PyPI"])
@pytest.mark.parametrize("fault", ["missing", "no zip", "empty", "bad record"])
def test_a_database_that_is_not_whole_gives_no_result(scan, advisories, ecosystem, fault):
    advisories.add("A-1", "torch")
    advisories.add("A-2", "bash", ecosystem=DEBIAN)
    path = advisories.path(ecosystem)
    path.unlink()
    if fault == "no zip":
        path.write_text("<html>")
    elif fault != "missing":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(*(("README", "") if fault == "empty" else ("A-3.json", "{")))
    with pytest.raises(SurroundingsError, match=str(advisories.folder)):
        scan()


def test_an_old_database_is_mentioned(scan, advisories, capsys):
    os.utime(advisories.path("PyPI"), (0, time.time() - 40.5 * 86400))
    scan()
    assert "are 40 days old" in capsys.readouterr().err


def test_what_cannot_be_scanned_is_never_clean(scan):
    python = STACK.conda[0].model_copy(update={"name": "openssl", "role": "python"})
    for options, name in (
        ({"distro": ("rocky", "9")}, "bash 5.2.15-2+b7"),
        ({"system": []}, "the operating system"),
        ({"wheels": {"odd": "one point oh"}}, "odd one point oh"),
        ({"stack": STACK.model_copy(update={"conda": (python,)})}, "openssl 12.1.105"),
        ({"binaries": [{"path": "/srv/tool", "sha256": "c" * 64}]}, "/srv/tool"),
    ):
        report = scan(**options)
        assert (report.status, name in [it.name for it in report.skipped]) == ("incomplete", True)


@pytest.mark.extended
def test_online_with_no_answer_gives_no_result(scan, monkeypatch):
    os.environ[VARIABLE] = ""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    # All that it sends ends at this proxy.
    with front(None, lambda request: Reply(403)) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://{proxy.host}")
        with pytest.raises(SurroundingsError, match="pass --database"):
            scan()
