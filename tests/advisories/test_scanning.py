"""The real osv-scanner, on an SBOM of imgbuild's and advisories that are made up."""

import os
import shutil
import zipfile

import pytest

from imgbuild.advisories.scanning import VARIABLE, find_database, scan_sbom
from imgbuild.errors import SurroundingsError
from imgbuild.publish.sbom import InstalledPackages, make_sbom
from support.advisories import days_ago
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
    def scan(distro=("debian", "12"), wheels=WHEELS, system=SYSTEM, stack=STACK, offline=False, **more):
        inventory = InstalledPackages(
            wheels=[{"name": name, "version": version} for name, version in wheels.items()],
            os=[{"name": name, "version": version, "source": source} for name, version, source in system],
            distro={"id": distro[0], "version": distro[1]},
            **more,
        )
        return scan_sbom(make_sbom("demo", compose_image(), stack, inventory), find_database(offline=offline))

    return scan


def fixes(report):
    return {finding.id: finding.fixed for finding in report.findings}


def test_with_no_advisory_it_is_clean_and_still_says_what_is_not_covered(scan):
    report = scan()
    assert (report.status, report.packages, report.scanner) == ("clean", 6, "osv-scanner 2.2.2")
    assert "do not cover NVIDIA's libraries" in report.to_json()["notice"]


def test_a_program_that_scans_offline_gets_the_local_database(advisories, empty_cache):
    advisories.add("A-1", "jinja2", "3.1.5")
    wheels = [{"name": "Jinja2", "version": "3.1.4"}]
    inventory = InstalledPackages(wheels=wheels, os=[], distro={"id": "debian", "version": "12"})
    report = scan_sbom(make_sbom("demo", compose_image(), STACK, inventory), offline=True)
    assert fixes(report) == {"A-1": "3.1.5"}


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
    unimportant = {"ecosystem_specific": {"urgency": "unimportant"}}
    advisories.add("A-3", "bash", ecosystem=DEBIAN, severity="critical", affected=unimportant)
    vector = "CVSS:4.0/AV:N/AC:L/AT:N/PR:N/UI:N/VC:H/VI:N/VA:N/SC:N/SI:N/SA:N"
    advisories.add("A-4", "torch", affected={"severity": [{"type": "CVSS_V4", "score": vector}]})
    advisories.add("A-0", "torch")
    findings = scan().findings
    assert [(it.id, it.severity) for it in findings] == [
        ("A-1", "critical"),
        ("A-4", "high"),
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


@pytest.mark.parametrize("ecosystem", [DEBIAN, "PyPI"])
@pytest.mark.parametrize(
    "beside",
    [
        {"modified": days_ago(900)},
        {"modified": days_ago(-30)},
        {"modified": "yesterday"},
        {"withdrawn": days_ago(0)},
        {"affected": {"package": {"ecosystem": "Debian:13", "name": "bash"}}},
    ],
)
def test_an_old_ecosystem_gives_no_result_whatever_lies_beside_it(scan, advisories, ecosystem, beside):
    advisories.path(ecosystem.partition(":")[0]).unlink()
    advisories.add("A-1", "unrelated", ecosystem=ecosystem, modified=days_ago(9))
    advisories.add("A-2", "bash", ecosystem=ecosystem, **beside)
    with pytest.raises(SurroundingsError, match=f"newest record about {ecosystem} .* days ago") as refusal:
        scan()
    assert "all.zip there" in refusal.value.remedy


def test_a_database_of_another_ecosystem_or_release_gives_no_result(scan, advisories):
    with pytest.raises(SurroundingsError, match="no record about Debian:13"):
        scan(("debian", "13"))
    debian, pypi, ubuntu = map(advisories.path, ("Debian", "PyPI", "Ubuntu"))
    shutil.copytree(debian.parent, ubuntu.parent)
    with pytest.raises(SurroundingsError, match="no record about Ubuntu:24"):
        scan(("ubuntu", "24.04"))
    shutil.copy(pypi, debian)
    shutil.copy(ubuntu, pypi)
    with pytest.raises(SurroundingsError, match="no record about Debian:12"):
        scan()
    with pytest.raises(SurroundingsError, match="no record about PyPI"):
        scan(system=[])


def test_the_day_is_that_of_the_records_in_the_newest_of_osv_scanners_folders(scan, advisories, monkeypatch):
    day = days_ago(6)
    advisories.path("PyPI").unlink()
    advisories.add("A-1", "torch", modified=day)
    advisories.add("A-2", "unrelated", modified=days_ago(-400))
    os.utime(advisories.path("PyPI"), (0, 0))
    (advisories.folder / "osv-scanner").rename(advisories.folder / "osv-scalibr")
    advisories.add("A-3", "torch", modified=days_ago(30))
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda: advisories.folder)
    os.environ[VARIABLE] = ""
    report = scan(offline=True)
    assert (report.database, list(fixes(report))) == (day[:10], ["A-1"])
    shutil.rmtree(advisories.folder / "osv-scalibr" / "PyPI")
    with pytest.raises(SurroundingsError, match="days ago"):
        scan(offline=True)


@pytest.fixture
def wrap_scanner(scanner, advisories, tmp_path):
    """Puts a shell script on PATH in its place, in which $REAL is the real one."""

    def wrap(script, version="2.2.2"):
        (path := tmp_path / "bin" / "osv-scanner").parent.mkdir()
        said = f'[ "$1" = --version ] && exec echo "osv-scanner version: {version}"'
        path.write_text(f"#!/bin/sh\nREAL={scanner}\n{said}\n{script}\n")
        path.chmod(0o755)
        os.environ["PATH"] = f"{path.parent}:{os.environ['PATH']}"

    return wrap


def test_a_scanner_from_2_5_gets_an_sbom_and_its_own_folder_by_a_flag(scan, advisories, wrap_scanner):
    wrap_scanner(
        f"""unset {VARIABLE}
        for it; do case $it in
          --lockfile=osv-scanner:*) exit 127;;
          --local-db-path=*) (cd "${{it#*=}}" && rm -r osv-scanner && mv osv-scalibr osv-scanner);;
        esac; done
        exec $REAL "$@" """,
        "2.5.0",
    )
    advisories.add("DSA-1-1", "bash", "1:1", ecosystem=DEBIAN)
    advisories.add("DSA-2-1", "openssl", "3.5.0-1", ecosystem="Debian:13")
    advisories.add("DSA-3-1", "openssl", "3.0.11-1~deb12u2", ecosystem=DEBIAN)
    advisories.add("A-1", "Jinja2", "4")
    assert fixes(scan()) == {"DSA-1-1": "1:1", "A-1": "4"}


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("exit 0", "no result, and exit status 0"),
        ('$REAL "$@" 2>&1; kill -9 $$', "no result"),
        ("""echo '{"results": []}'""", "passed over"),
        ("""$REAL "$@" | sed 's/"vulnerabilities"/"others"/'""", "missed a vulnerability that was planted"),
        ('$REAL "$@"; echo "Error during extraction: timeout" >&2', "timeout"),
    ],
)
def test_a_scanner_that_did_not_look_gives_no_result(scan, wrap_scanner, script, said):
    wrap_scanner(script)
    with pytest.raises(SurroundingsError, match=said):
        scan()


def test_an_answer_from_osv_dev_that_knows_nothing_gives_no_result(scan, advisories, wrap_scanner):
    # The fixture's records stand in for osv.dev.
    local = f"--offline --local-db-path={advisories.folder}"
    wrap_scanner(f'case $* in *--offline*) exec $REAL "$@";; *) exec $REAL "$@" {local};; esac')
    os.environ[VARIABLE] = ""
    with pytest.raises(SurroundingsError, match="lacks a well-known"):
        scan()
    advisories.add("A-1", "jinja2", "2.8")
    advisories.add("A-2", "bash", "6", ecosystem=DEBIAN)
    report = scan()
    assert (report.database, fixes(report)) == ("online", {"A-2": "6"})


def described(report):
    return {it.id: (it.severity, it.fixed, it.aliases, it.listed_in) for it in report.findings}


def test_each_cve_of_a_debian_advisory_is_a_finding_with_its_own_severity_and_fix(scan, advisories):
    def add(id, fixed, *cves, ecosystem=DEBIAN, **more):
        advisories.add(id, "bash", fixed, ecosystem=ecosystem, upstream=cves, **more)

    add("DSA-1-1", "7", *(f"{prefix}CVE-1-{n}" for n in range(1, 5) for prefix in ("", "DEBIAN-")))
    add("DEBIAN-CVE-1-1", "6", "CVE-1-1", severity="low")
    add("DEBIAN-CVE-1-2", "7", "CVE-1-2", severity="critical")
    add("DEBIAN-CVE-1-4", "7", "CVE-1-4", ecosystem="Debian:11")
    add("DLA-2-1", "9", "CVE-1-5")
    add("DEBIAN-CVE-1-5", "8", "CVE-1-5", severity="high")
    add("DSA-3-1", "9", aliases=["CVE-1-6", "CVE-1-7"])
    assert described(scan()) == {
        "DEBIAN-CVE-1-1": ("low", "6", ("CVE-1-1",), ("DSA-1-1",)),
        "DEBIAN-CVE-1-2": ("critical", "7", ("CVE-1-2",), ("DSA-1-1",)),
        "CVE-1-3": ("unknown", "7", ("DEBIAN-CVE-1-3",), ("DSA-1-1",)),
        "DEBIAN-CVE-1-5": ("high", "8", ("CVE-1-5", "DLA-2-1"), ()),
        "CVE-1-6": ("unknown", "9", (), ("DSA-3-1",)),
        "CVE-1-7": ("unknown", "9", (), ("DSA-3-1",)),
    }


def test_ubuntus_notices_are_split_too_and_pros_records_count(scan, advisories):
    def add(id, fixed, ecosystem="Ubuntu:24.04:LTS", **more):
        advisories.add(id, "bash", fixed, ecosystem=ecosystem, **more)

    here = {"cves_map": {"cves": [{"id": "CVE-1-1", "severity": [{"type": "Ubuntu", "score": "high"}]}]}}
    add("USN-1-1", "6", upstream=["UBUNTU-CVE-1-1", "UBUNTU-CVE-1-2"], affected={"database_specific": here})
    add("USN-2-1", "7", related=["CVE-1-3", "CVE-1-4"])
    negligible = {"severity": [{"type": "Ubuntu", "score": "negligible"}]}
    add("UBUNTU-CVE-1-3", "7", related=["USN-2-1"], severity="critical", affected=negligible)
    add("UBUNTU-CVE-1-5", "7+esm1", "Ubuntu:Pro:24.04:LTS", severity="medium")
    add("UBUNTU-CVE-1-6", "7+fips1", "Ubuntu:Pro:FIPS:24.04:LTS")
    assert described(scan(("ubuntu", "24.04"))) == {
        "CVE-1-1": ("high", "6", ("UBUNTU-CVE-1-1",), ("USN-1-1",)),
        "UBUNTU-CVE-1-3": ("low", "7", ("CVE-1-3",), ("USN-2-1",)),
        "CVE-1-4": ("unknown", "7", (), ("USN-2-1",)),
        "UBUNTU-CVE-1-5": ("medium", "7+esm1", ("CVE-1-5",), ()),
    }


def test_pythons_records_are_joined_by_aliases_and_one_that_lags_hides_nothing(scan, advisories):
    advisories.add("GHSA-1", "torch", "2.5", database_specific={"severity": "CRITICAL"})
    advisories.add("PYSEC-1", "torch", aliases=["GHSA-1", "CVE-1-1"], severity="low")
    advisories.add("GHSA-2", "torch", "2.6", aliases=["CVE-1-2"], related=["CVE-1-1"], severity="medium")
    advisories.add("PYSEC-2", "torch", "2.7", aliases=["CVE-1-2", "CVE-1-3", "GHSA-2"], severity="high")
    advisories.add("GHSA-3", "torch", aliases=["CVE-1-2"], severity="critical", withdrawn=days_ago(1))
    git = {"type": "GIT", "repo": "https://git.example/torch", "events": [{"introduced": "0"}]}
    releases = {"type": "ECOSYSTEM", "events": [{"introduced": "0"}, {"fixed": "3"}]}
    advisories.add("PYSEC-4", "torch", affected={"ranges": [git, releases]})
    assert described(scan()) == {
        "GHSA-1": ("critical", "2.5", ("CVE-1-1", "PYSEC-1"), ()),
        "GHSA-2": ("medium", "2.6", ("CVE-1-2",), ("PYSEC-2",)),
        "CVE-1-3": ("high", "2.7", (), ("PYSEC-2",)),
        "PYSEC-4": ("unknown", "3", (), ()),
    }


def test_the_kernels_cves_are_left_out_and_the_report_says_so(scan, advisories):
    kernel = {"linux-libc-dev": "linux", "linux-perf": "linux", "linux-aws-headers-6.8.0-1": "linux-aws"}
    sources = kernel | {"libatm1": "linux-atm", "linux-base": "linux-base", "mount": "util-linux"}
    for source in set(sources.values()):
        advisories.add(f"A-{source}", source, "7", ecosystem=DEBIAN)
    report = scan(system=[(name, "6", source) for name, source in sources.items()])
    assert (set(fixes(report)), report.skipped) == ({"A-linux-atm", "A-linux-base", "A-util-linux"}, ())
    assert f"kernel's CVEs are left out ({', '.join(sorted(kernel))})" in report.to_json()["notice"]


def test_what_cannot_be_scanned_is_never_clean(scan, advisories):
    advisories.add("DLA-0-0", "unrelated", ecosystem="Debian:11")
    python = STACK.conda[0].model_copy(update={"name": "openssl", "role": "python"})
    for options, name in (
        ({"distro": ("rocky", "9")}, "bash 5.2.15-2+b7"),
        ({"distro": ("debian", "11")}, "Debian:11"),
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
