"""A local copy of OSV's advisories: one all.zip for each ecosystem, which is judged by its records alone."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path

import platformdirs
from packaging.utils import canonicalize_name

from imgbuild.advisories.model import Package, release_of
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.files import MALFORMED, Json

VARIABLE = "OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY"
FOLDERS = ("osv-scanner", "osv-scalibr")
"""Where osv-scanner keeps its zips: the second from 2.5."""
MOST_DAYS = 7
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


@dataclass(frozen=True)
class Database:
    folder: Path

    def read(self, packages: Sequence[Package]) -> tuple[date, dict[str, Json]]:
        """Return the day of the oldest ecosystem, and by their IDs the records that name these packages."""
        ecosystems = sorted({it.ecosystem for it in packages})
        each = [self._newest([it for it in packages if it.ecosystem == name]) for name in ecosystems]
        day = min((day for day, _ in each), default=datetime.now(UTC).date())
        return day, {id: record for _, records in each for id, record in records.items()}

    def _newest(self, packages: Sequence[Package]) -> tuple[date, dict[str, Json]]:
        """An upgrade of osv-scanner leaves the old folder beside the new one."""
        family, release = packages[0].family, release_of(packages[0].ecosystem)
        paths = [self.folder / it / family / "all.zip" for it in (*FOLDERS, "")]
        today, copies, faults = datetime.now(UTC).date(), [], []
        for path in list(filter(os.path.exists, paths)) or paths[:1]:
            try:
                day, records = _read(path, packages, today)
            except _UNREADABLE as error:
                faults.append((path, error.strerror if isinstance(error, OSError) else str(error)))
                continue
            if day == date.min:
                faults.append((path, f"it holds no record about {release} that is dated {today} or earlier"))
            elif (days := (today - day).days) > MOST_DAYS:
                age = f"{day}, which is {days} days ago; the limit is {MOST_DAYS}"
                faults.append((path, f"its newest record about {release} is of {age}"))
            else:
                copies.append((day, records))
        if copies:
            return max(copies, key=lambda it: it[0])
        raise SurroundingsError(
            "\n".join(f"cannot use the advisories for {family} in {path}: {why}" for path, why in faults),
            f"Nothing was scanned. Save today's {_HOME}/{family}/all.zip there."
            + f" If this is today's, OSV does not follow {release}: move to another base."
            * (family != release),
        )


def find_database(folder: str | Path | None = None, *, offline: bool = False) -> Database | None:
    """Return the local database that was asked for. None means that osv-scanner asks osv.dev."""
    if folder == "":
        raise BadInput("--database is empty", "Name the folder that holds osv-scanner/ECOSYSTEM/all.zip.")
    named = folder or os.environ.get(VARIABLE)
    if offline and not named:
        named = os.environ.get("OSV_SCALIBR_LOCAL_DB_CACHE_DIRECTORY") or platformdirs.user_cache_dir()
    return Database(Path(named).expanduser()) if named else None


def _read(path: Path, packages: Sequence[Package], today: date) -> tuple[date, dict[str, Json]]:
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
