"""A local copy of OSV's advisories: one all.zip for each ecosystem."""

import json
import os
import re
import time
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import platformdirs
from packaging.utils import canonicalize_name

from imgbuild import progress
from imgbuild.advisories.model import PYPI, Package
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.files import MALFORMED

VARIABLE = "OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY"
_HOME = "https://osv-vulnerabilities.storage.googleapis.com"
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
_OLD_AFTER_DAYS = 7
_UNREADABLE: tuple[type[Exception], ...] = (OSError, EOFError, zipfile.BadZipFile, zlib.error, *MALFORMED)


@dataclass(frozen=True)
class Database:
    folder: Path

    def lay_out(self, packages: Collection[Package], target: Path) -> str:
        """Put what osv-scanner needs for these packages under `target`, and return the oldest file's day.

        It would carry on without a file that is missing or damaged, and find nothing.
        """
        times = []
        for ecosystem in sorted({it.ecosystem.partition(":")[0] for it in packages}):
            path, copy = self._path(ecosystem), target / "osv-scanner" / ecosystem / "all.zip"
            copy.parent.mkdir(parents=True)
            with _opened(path, ecosystem) as archive:
                _copy_records(archive, copy, {it.name for it in packages}, normalise=ecosystem == PYPI)
            times.append(path.stat().st_mtime)
        oldest = min(times, default=time.time())
        if (days := int(time.time() - oldest) // 86400) > _OLD_AFTER_DAYS:
            progress.warn(f"the advisories in {self.folder} are {days} days old")
        return datetime.fromtimestamp(oldest, UTC).date().isoformat()

    def _path(self, ecosystem: str) -> Path:
        folder = self.folder if (self.folder / ecosystem).is_dir() else self.folder / "osv-scanner"
        return folder / ecosystem / "all.zip"


def find_database(folder: str | Path | None = None, *, offline: bool = False) -> Database | None:
    """Return the local database that was asked for. None means that osv-scanner asks osv.dev."""
    if folder == "":
        raise BadInput("--database is empty", "Name the folder that holds osv-scanner/ECOSYSTEM/all.zip.")
    named = folder or os.environ.get(VARIABLE)
    return Database(Path(named or platformdirs.user_cache_dir()).expanduser()) if named or offline else None


@contextmanager
def _opened(path: Path, ecosystem: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith(".json") for name in archive.namelist()):
                raise ValueError("it holds no record")
            yield archive
    except _UNREADABLE as error:
        reason = error.strerror if isinstance(error, OSError) else str(error)
        raise SurroundingsError(
            f"cannot read the advisories for {ecosystem} in {path}: {reason}",
            f"Nothing was scanned. Save {_HOME}/{ecosystem}/all.zip there.",
        ) from None


def _copy_records(archive: zipfile.ZipFile, target: Path, names: Collection[str], *, normalise: bool) -> None:
    """Copy the records that name these packages. osv-scanner would compare every record with every package.

    Python's names must be normalised, since to osv-scanner Jinja2 is not jinja2.
    """
    spell: Callable[[str], str] = cache(canonicalize_name) if normalise else str
    with zipfile.ZipFile(target, "w") as copy:
        for member in (it for it in archive.infolist() if it.filename.endswith(".json")):
            text = archive.read(member).decode()
            # Most records need no parsing. One in which this finds no name may be damaged, and gets it.
            if (named := _NAME.findall(text)) and not any(spell(it) in names or "\\" in it for it in named):
                continue
            record = json.loads(text)
            for package in (it["package"] for it in record.get("affected") or () if "package" in it):
                package["name"] = spell(package["name"])
            copy.writestr(member.filename, json.dumps(record))
