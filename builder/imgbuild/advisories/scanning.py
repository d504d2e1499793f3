"""Runs osv-scanner on osv.dev or on a local database, and makes sure that it looked at every package."""

import json
import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path

import platformdirs
from packageurl import PackageURL
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.advisories.policy import PYPI, OsvPackage, Report, Vulnerability, release_of
from imgbuild.advisories.records import entries_about, findings_of, is_listed, packages_of
from imgbuild.context import Context
from imgbuild.errors import BadInput, ImgbuildError, SurroundingsError
from imgbuild.fetch.conda import conda_environment
from imgbuild.host import process
from imgbuild.host.cache import scratch_dir
from imgbuild.host.credentials import redact
from imgbuild.host.files import MALFORMED, Json
from imgbuild.host.platforms import AMD64, own_platform
from imgbuild.solve.index import PackageIndex
from imgbuild.spec.model import Spec

VARIABLE = "OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY"
_FOLDERS = ("osv-scanner", "osv-scalibr")
"""Where osv-scanner keeps its zips: the second from 2.5."""
_MOST_DAYS = 7
_HOME = "https://osv-vulnerabilities.storage.googleapis.com"
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
_DAY = re.compile(r'"modified"\s*:\s*"(.{10})')
_UNREADABLE: tuple[type[Exception], ...] = (
    OSError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    *MALFORMED,
)
# Scanners have been tampered with, so this one is pinned by hash. conda-forge has no other platform.
_PINNED = (
    'osv-scanner[version="==2.2.2", sha256=c2299c6fae8f56728af112ab161ea10e04abab49c315a3a9b419f6892f5a659c]'
)
_FOUND_SOME = 1
# It says these, and carries on.
_GAPS = re.compile(
    r"^.*(could not load db|is not a valid JSON|Could not read |Error during ).*", re.MULTILINE
)
_CONTROL = "imgbuild-control"
# The example in osv.dev's own manual.
_KNOWN_VULNERABLE = OsvPackage(ecosystem=PYPI, name="jinja2", version="2.4.1")


@dataclass(frozen=True)
class Database:
    """A local copy of OSV's advisories: one all.zip for each ecosystem, judged by its records alone."""

    folder: Path

    def read(self, packages: Sequence[OsvPackage]) -> tuple[date, dict[str, Json]]:
        """Return the day of the oldest ecosystem, and by their IDs the records that name these packages."""
        ecosystems = sorted({it.ecosystem for it in packages})
        each = [self._newest([it for it in packages if it.ecosystem == name]) for name in ecosystems]
        day = min((day for day, _ in each), default=datetime.now(UTC).date())
        return day, {id: record for _, records in each for id, record in records.items()}

    def _newest(self, packages: Sequence[OsvPackage]) -> tuple[date, dict[str, Json]]:
        """An upgrade of osv-scanner leaves the old folder beside the new one."""
        family, release = packages[0].family, release_of(packages[0].ecosystem)
        paths = [self.folder / it / family / "all.zip" for it in (*_FOLDERS, "")]
        today, copies, faults = datetime.now(UTC).date(), [], []
        for path in list(filter(os.path.exists, paths)) or paths[:1]:
            try:
                day, records = _read(path, packages, today)
            except _UNREADABLE as error:
                faults.append((path, error.strerror if isinstance(error, OSError) else str(error)))
                continue
            if day == date.min:
                faults.append((path, f"it holds no record about {release} that is dated {today} or earlier"))
            elif (days := (today - day).days) > _MOST_DAYS:
                age = f"{day}, which is {days} days ago; the limit is {_MOST_DAYS}"
                faults.append((path, f"its newest record about {release} is of {age}"))
            else:
                copies.append((day, records))
        if copies:
            return max(copies, key=lambda it: it[0])
        remedy = f"Nothing was scanned. Save today's {_HOME}/{family}/all.zip there."
        if family != release:
            remedy += f" If this is today's, OSV does not follow {release}: move to another base."
        causes = (f"cannot use the advisories for {family} in {path}: {why}" for path, why in faults)
        raise SurroundingsError("\n".join(causes), remedy)


def find_database(folder: str | Path | None = None, *, offline: bool = False) -> Database | None:
    """Return the local database that was asked for. None means that osv-scanner asks osv.dev."""
    if folder == "":
        raise BadInput("--database is empty", "Name the folder that holds osv-scanner/ECOSYSTEM/all.zip.")
    named = folder or os.environ.get(VARIABLE)
    if offline and not named:
        named = os.environ.get("OSV_SCALIBR_LOCAL_DB_CACHE_DIRECTORY") or platformdirs.user_cache_dir()
    return Database(Path(named).expanduser()) if named else None


def _read(path: Path, packages: Sequence[OsvPackage], today: date) -> tuple[date, dict[str, Json]]:
    """Return the day of the newest record about these packages' release, and the records that name them."""
    spell, release = cache(canonicalize_name), release_of(packages[0].ecosystem)
    names, newest, records = {spell(it.name) for it in packages}, date.min, {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # macOS adds a ._NAME beside each file that it zips.
            if not member.filename.endswith(".json") or member.filename.rpartition("/")[2].startswith("._"):
                continue
            text = archive.read(member).decode()
            # Most records need no parsing. One in which this finds no name may be damaged, and gets it.
            named = _NAME.findall(text)
            is_wanted = not named or any(spell(it) in names or "\\" in it for it in named)
            if not is_wanted and max(_DAY.findall(text), default="") <= newest.isoformat():
                continue
            if (record := json.loads(text)).get("withdrawn"):
                continue
            if is_wanted:
                records[record["id"]] = record
            about = (it["package"]["ecosystem"] for it in record.get("affected") or () if "package" in it)
            if release in map(release_of, about):
                with suppress(*MALFORMED):
                    # A day's grace, for clocks and time zones.
                    if (day := date.fromisoformat(record["modified"][:10])) <= today + timedelta(1):
                        newest = max(newest, day)
    return newest, records


def scan_sbom(
    sbom: bytes,
    database: Database | None = None,
    *,
    offline: bool = False,
    spec: Spec | None = None,
    context: Context | None = None,
) -> Report:
    """Scan the packages of an SBOM that imgbuild wrote. Without `database`, their names go to osv.dev.

    If `offline` forbids that, osv-scanner's own local database is used. The indexes of `spec` are asked
    whether a release follows the last one that a record calls affected.
    """
    subject, (packages, skipped, kernel) = json.loads(sbom)["metadata"]["component"], packages_of(sbom)
    context = context or Context(offline=offline)
    scanner = OsvScanner(database or (find_database(offline=True) if context.offline else None), context)
    index = PackageIndex(spec, context.indexes) if spec and not context.offline else None
    findings, day = scanner.scan(packages, index)
    return Report(
        name=subject["name"],
        image_id=subject["version"],
        created=datetime.now(UTC).replace(microsecond=0),
        scanner=f"osv-scanner {scanner.version}",
        database=day,
        packages=len(packages),
        findings=tuple(findings),
        skipped=tuple(skipped),
        kernel=tuple(kernel),
    )


class OsvScanner:
    def __init__(self, database: Database | None, context: Context) -> None:
        self._database, self._program = database, find_scanner(offline=context.offline)
        self._environment = {**os.environ, **({} if database else context.indexes.network_environment())}
        self.version = self._run("--version").stdout.partition("\n")[0].rpartition(" ")[2]

    def scan(
        self, packages: Sequence[OsvPackage], index: PackageIndex | None
    ) -> tuple[list[Vulnerability], str]:
        """Return the findings, the worst first, and the database's day."""
        day, local = self._database.read(packages) if self._database else ("online", {})
        try:
            matched = self._match_locally(packages, local)
            if not self._database:
                matched = self._match([*packages, _KNOWN_VULNERABLE], None)
                if not matched[_KNOWN_VULNERABLE]:
                    raise self._failure("osv.dev's answer lacks a well-known vulnerability", online=True)
            findings = [it for package in packages for it in findings_of(package, matched[package], local)]
        except MALFORMED as error:
            raise self._failure(f"a record is not in OSV's format ({error!r})") from None
        findings = [_with_later_release(it, index) if index else it for it in findings]
        findings.sort(key=lambda it: (it.severity == "unknown", -it.rank, it.package.name, it.id))
        return findings, str(day)

    def _match_locally(
        self, packages: Sequence[OsvPackage], local: Mapping[str, Json]
    ) -> dict[OsvPackage, list[Json]]:
        """Each ecosystem also gets a control: a package and a record that must match.

        Some releases of osv-scanner find nothing, with no word, in a list or a folder that they misread.
        That goes for osv.dev's answers too, so the controls are tried before those.
        """
        controls = [
            OsvPackage(ecosystem=it, name=_CONTROL, version="1") for it in {it.ecosystem for it in packages}
        ]
        entries = [
            {"package": {"ecosystem": it.ecosystem, "name": it.name}, "versions": ["1"]} for it in controls
        ]
        records = {**local, _CONTROL: {"id": _CONTROL, "affected": entries}}
        asked = [*controls, *(packages if self._database else ())]
        with scratch_dir() as folder:
            _lay_out(records, asked, folder)
            matched = self._match(asked, folder) if asked else {}
        if missed := [it.ecosystem for it in controls if not matched[it]]:
            raise self._failure(f"it missed a vulnerability that was planted for {min(missed)}")
        return {package: [records[it["id"]] for it in found] for package, found in matched.items()}

    def _match(self, packages: Sequence[OsvPackage], zips: Path | None) -> dict[OsvPackage, list[Json]]:
        options = ["--offline", f"--local-db-path={zips}"] if zips else []
        with scratch_dir() as folder:
            # In one list, two ecosystems' packages of one name and version would be taken for one.
            for family in {it.family for it in packages}:
                options.append(self._list([it for it in packages if it.family == family], folder / family))
            result = self._run("scan", "source", "--format=json", "--all-packages", "--no-ignore", *options)
        gap = _GAPS.search(result.stderr)
        try:
            if gap or result.status not in (0, _FOUND_SOME):
                raise ValueError
            found = {}
            for entry in (it for source in json.loads(result.stdout)["results"] for it in source["packages"]):
                ecosystem, name, version = (entry["package"][key] for key in ("ecosystem", "name", "version"))
                found[ecosystem.partition(":")[0], name, version] = entry.get("vulnerabilities") or []
            if result.status == _FOUND_SOME and not any(found.values()):
                raise ValueError
        except MALFORMED:
            said = gap[0] if gap else result.stderr.strip().rpartition("\n")[2]
            raise self._failure(
                said or f"no result, and exit status {result.status}", online=not zips
            ) from None
        if missed := [it for it in packages if (it.family, it.name, it.version) not in found]:
            raise self._failure(f"it passed over {missed[0].name} {missed[0].version}")
        return {it: found[it.family, it.name, it.version] for it in packages}

    def _list(self, packages: Sequence[OsvPackage], path: Path) -> str:
        """Write the packages down in the one form from which this osv-scanner takes a Debian release."""
        if re.match(r"2\.[0-4]\.", self.version):
            listed = [
                {"package": {"ecosystem": release_of(it.ecosystem), "name": it.name, "version": it.version}}
                for it in packages
            ]
            path.write_text(json.dumps({"results": [{"packages": listed}]}))
            return f"--lockfile=osv-scanner:{path}"
        path = path.with_suffix(".cdx.json")
        components = [
            {"type": "library", "name": it.name, "version": it.version, "purl": _purl(it)} for it in packages
        ]
        path.write_text(
            json.dumps({"bomFormat": "CycloneDX", "specVersion": "1.5", "components": components})
        )
        return f"--lockfile=:{path}"

    def _run(self, *arguments: str) -> process.Outcome:
        try:
            return process.run([self._program, *arguments], env=self._environment)
        except OSError as error:
            raise self._failure(f"it cannot be started: {error.strerror}") from None

    def _failure(self, cause: str, *, online: bool = False) -> SurroundingsError:
        check = "Check that osv.dev is in reach, or pass --database DIR. " if online else ""
        check += f"Check the files in {self._database.folder}. " if self._database else ""
        return SurroundingsError(
            f"osv-scanner did not finish the scan: {redact(cause)[-400:]}",
            f"{check}{self._program} must be osv-scanner 2.2.2 or later.",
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


def _purl(package: OsvPackage) -> str:
    if package.ecosystem == PYPI:
        return str(PackageURL("pypi", None, package.name, package.version))
    distro = {"distro": release_of(package.ecosystem).lower().replace(":", "-")}
    return str(PackageURL("deb", package.family.lower(), package.name, package.version, distro))


def _lay_out(records: Mapping[str, Json], packages: Sequence[OsvPackage], folder: Path) -> None:
    """Write the zips that osv-scanner reads, with no more than it needs to compare versions.

    It takes Jinja2 for another package than jinja2, and gives up on a record at its first GIT range.
    Newer releases drop a record that has a field which they do not know.
    """
    by_name = defaultdict(list)
    for package in packages:
        by_name[canonicalize_name(package.name)].append(package)
    for family in {it.family for it in packages}:
        first, second = (folder / it / family / "all.zip" for it in _FOLDERS)
        first.parent.mkdir(parents=True)
        second.parent.mkdir(parents=True)
        with zipfile.ZipFile(first, "w") as archive:
            for number, (id, record) in enumerate(records.items()):
                names = {
                    canonicalize_name(it["package"]["name"])
                    for it in record.get("affected") or ()
                    if "package" in it
                }
                named = (it for name in names for it in by_name[name] if it.family == family)
                if affected := [_bare(entry, it) for it in named for entry in entries_about(record, it)]:
                    archive.writestr(f"{number}.json", json.dumps({"id": id, "affected": affected}))
        shutil.copyfile(first, second)


def _bare(entry: Json, package: OsvPackage) -> Json:
    ranges = (it for it in entry.get("ranges") or () if it["type"] != "GIT")
    is_named = package.version in (entry.get("versions") or ())
    is_named |= package.ecosystem == PYPI and is_listed(entry, package.version)
    return {
        "package": {"ecosystem": package.family, "name": package.name},
        "ranges": [{"type": "ECOSYSTEM", "events": it["events"]} for it in ranges],
        "versions": [package.version] * is_named,
    }


def _with_later_release(finding: Vulnerability, index: PackageIndex) -> Vulnerability:
    """Name the release after the last affected one. There is none only if the index ends with that."""
    if not finding.last_affected or finding.package.ecosystem != PYPI:
        return finding
    try:
        releases = [Version(it.public) for it in index.releases(finding.package.name)]
    except ImgbuildError:
        return finding
    later = (it for it in releases if it > Version(finding.package.version) and not it.is_prerelease)
    if fixed := next((str(it) for it in later if not finding.affects(str(it))), None):
        return finding.model_copy(update={"fixed": fixed})
    is_newest = Version(finding.last_affected) in releases
    return finding.model_copy(update={"last_affected": None}) if is_newest else finding
