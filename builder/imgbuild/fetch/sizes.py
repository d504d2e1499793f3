"""How large each locked wheel is once unpacked, and what it requires, without a download or a build."""

import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.evidence import UNREADABLE, open_wheel, read_metadata
from imgbuild.fetch.indexes import Listings
from imgbuild.fetch.listing import IndexFile, http_client
from imgbuild.fetch.pytorch_index import with_default_builds
from imgbuild.fetch.settings import IndexSettings
from imgbuild.host import progress
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.files import Json, write_atomic
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import Wheel
from imgbuild.spec.model import Spec


def describe_wheels(wheels: Sequence[Wheel], spec: Spec, settings: IndexSettings) -> list[Json]:
    """Return an inventory's entries for the wheels that can be read now, or have been before."""
    paths = {it: Folder.SCANS.path() / f"{it.sha256}-size-1.json" for it in wheels}
    local = {it.name: it.wheel.as_uri() for it in spec.packages if it.wheel}
    settings = replace(settings.for_spec(spec), retries=0)
    listings = Listings(with_default_builds(spec), settings)

    def read(wheel: Wheel) -> None:
        if wheel.source == "local":
            files = [IndexFile(wheel.filename, local[wheel.name])] if wheel.name in local else []
        else:
            is_listed = wheel.source in ("index", "page") and not settings.offline
            files = listings.files(wheel.name) if is_listed else []
        matching = (it for it in files if it.filename == wheel.filename and it.sha256 in (None, wheel.sha256))
        if file := next(matching, None):
            with suppress(*UNREADABLE), open_wheel(file, client, settings) as archive:
                write_atomic(paths[wheel], sealed(_describe(archive)))

    if unread := [it for it in wheels if not read_sealed(paths[it])]:
        try:
            with http_client(settings) as client:
                run_tasks(read, unread, 6)
        except SurroundingsError as error:
            progress.warn(f"some unpacked sizes are left out: {error.message}")
    return [
        {"name": it.name, "version": it.version, **found}
        for it in wheels
        if (found := read_sealed(paths[it]))
    ]


def _describe(archive: zipfile.ZipFile) -> Json:
    """The size leaves out what templates/tools/image/inventory.py does."""
    own = re.compile(r"[^/]+\.dist-info/|[^/]+\.data/scripts/|.*\.pyc$")
    size = sum(it.file_size for it in archive.infolist() if not own.match(it.filename))
    return {"size": size, "requires": read_metadata(archive)[1]}
