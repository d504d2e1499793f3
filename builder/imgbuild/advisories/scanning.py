"""Runs osv-scanner, and makes sure that it looked at every package."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime

from imgbuild.advisories.database import VARIABLE, Database
from imgbuild.advisories.model import Finding, Package, Report, Skipped
from imgbuild.advisories.packages import packages_of
from imgbuild.advisories.records import findings_of
from imgbuild.cache.scratch import scratch_dir
from imgbuild.errors import SurroundingsError
from imgbuild.fetch import conda_environment, index_settings
from imgbuild.files import MALFORMED
from imgbuild.net.credentials import redact
from imgbuild.platforms import AMD64, own_platform

# Scanners have been tampered with, so this one is pinned by hash. conda-forge has no other platform.
_PINNED = (
    'osv-scanner[version="==2.2.2", sha256=c2299c6fae8f56728af112ab161ea10e04abab49c315a3a9b419f6892f5a659c]'
)
_FOUND_SOME = 1
# It says these, and carries on.
_GAPS = re.compile(r"^.*(could not load db|is not a valid JSON|Could not read ).*", re.MULTILINE)


def scan_sbom(sbom: bytes, database: Database | None = None, *, offline: bool = False) -> Report:
    """Scan the packages of an SBOM that imgbuild wrote. Without `database`, their names go to osv.dev."""
    subject, (packages, skipped) = json.loads(sbom)["metadata"]["component"], packages_of(sbom)
    findings, passed_over, day = scan_packages(packages, database, offline=offline)
    version = _run([find_scanner(offline=offline), "--version"]).stdout.partition("\n")[0].rpartition(" ")[2]
    return Report(
        name=subject["name"],
        image_id=subject["version"],
        created=datetime.now(UTC).replace(microsecond=0),
        scanner=f"osv-scanner {version}",
        database=day,
        packages=len(packages) - len(passed_over),
        findings=tuple(findings),
        skipped=(*skipped, *passed_over),
    )


def scan_packages(
    packages: Sequence[Package], database: Database | None, *, offline: bool = False
) -> tuple[list[Finding], list[Skipped], str]:
    """Return the findings, the worst first; the packages that were passed over; and the database's day."""
    listed = [{"package": it.model_dump(exclude={"purls"})} for it in packages]
    command = [find_scanner(offline=offline), "scan", "source", "--format=json", "--all-packages"]
    with scratch_dir() as folder:
        day = database.lay_out(packages, folder) if database else "online"
        (folder / "packages.json").write_text(json.dumps({"results": [{"packages": listed}]}))
        command += [
            f"--lockfile=osv-scanner:{folder / 'packages.json'}",
            *(["--offline"] if database else []),
        ]
        result = _run(
            command, {VARIABLE: str(folder)} if database else index_settings().network_environment()
        )
    try:
        if result.returncode not in (0, _FOUND_SOME) or _GAPS.search(result.stderr):
            raise ValueError
        entries = [entry for source in json.loads(result.stdout)["results"] for entry in source["packages"]]
        scanned = {
            (it["package"]["ecosystem"], it["package"]["name"], it["package"]["version"]): it
            for it in entries
        }
        pairs = [(it, scanned.get((it.ecosystem, it.name, it.version))) for it in packages]
        findings = [finding for package, entry in pairs if entry for finding in findings_of(package, entry)]
    except MALFORMED:
        raise _failure(result, database) from None
    skipped = [
        Skipped(name=f"{it.name} {it.version}", reason="osv-scanner passed over it")
        for it, entry in pairs
        if not entry
    ]
    return (
        sorted(findings, key=lambda it: (it.severity == "unknown", -it.rank, it.package.name, it.id)),
        skipped,
        day,
    )


def find_scanner(*, offline: bool = False) -> str:
    if found := shutil.which("osv-scanner"):
        return found
    if own_platform() != AMD64.name or os.uname().sysname != "Linux":
        raise SurroundingsError(
            "there is no osv-scanner on PATH, and conda-forge has none for this host",
            "Install osv-scanner 2.",
        )
    try:
        return str(conda_environment("osv-scanner", [_PINNED], offline=offline) / "bin" / "osv-scanner")
    except SurroundingsError as error:
        remedy = "Put osv-scanner 2 on PATH, or scan once with the network and --database."
        raise SurroundingsError(error.message, remedy) from None


def _run(command: Sequence[str], env: dict[str, str] | None = None) -> "subprocess.CompletedProcess[str]":
    variables = {**os.environ, **(env or {})}
    return subprocess.run(
        command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )


def _failure(result: "subprocess.CompletedProcess[str]", database: Database | None) -> SurroundingsError:
    gap = _GAPS.search(result.stderr)
    cause = gap[0] if gap else result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
    check = (
        f"the files in {database.folder}" if database else "that osv.dev is in reach, or pass --database DIR"
    )
    return SurroundingsError(
        f"osv-scanner did not finish the scan: {redact(cause)[-400:]}",
        f"Check {check}. imgbuild needs osv-scanner 2.",
    )
