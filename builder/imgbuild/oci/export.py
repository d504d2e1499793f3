"""Copying an image out of the store, as an OCI layout of its own."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import cache_in_use, require_free_space
from imgbuild.host.files import MALFORMED, atomic_file, write_atomic
from imgbuild.oci import model
from imgbuild.oci.model import LAYOUT_MARKER, Descriptor, Image, layout_files
from imgbuild.oci.store import Store, damaged


def export_layout(store: Store, image: Image, name: str, folder: Path) -> None:
    """Write `image`, which engines will call `name`, into an empty folder or an existing layout."""
    try:
        _check_target(store, folder)
        with cache_in_use(), _removed_on_failure(folder):
            write_atomic(folder / "oci-layout", LAYOUT_MARKER)
            _copy_blobs(store, image, folder)
            # Exports into one layout take turns here, so that none drops another's entry.
            with FileLock(store.root / "export.lock"):
                _write_names(image, name, folder)
    except OSError as error:
        raise SurroundingsError(f"could not write the layout {folder}: {error}") from error


def _check_target(store: Store, folder: Path) -> None:
    remedy = "Name a new or empty folder, or an earlier export."
    if folder.resolve() == store.root.resolve():
        raise BadInput(f"{folder} is imgbuild's own cache", remedy)
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder", remedy)
    if folder.exists() and any(folder.iterdir()) and not (folder / "oci-layout").is_file():
        raise BadInput(f"{folder} holds other files, and is not an OCI layout", remedy)
    try:
        model.index_entries(folder)
    except MALFORMED:
        raise BadInput(f"{folder / 'index.json'} is not an OCI index", remedy) from None


@contextmanager
def _removed_on_failure(folder: Path) -> Iterator[None]:
    is_new = not folder.exists()
    try:
        yield
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _copy_blobs(store: Store, image: Image, folder: Path) -> None:
    """Copy the blobs. They are not linked, since a change to an export must not reach the cache."""

    def target(blob: Descriptor) -> Path:
        return folder / store.path(blob.digest).relative_to(store.root)

    missing = [blob for blob in image.blobs if not _holds(target(blob), blob)]
    total = sum(blob.size for blob in missing)
    require_free_space(folder, total)
    with progress.step(f"Writing {folder}", total) as advance:
        for blob in missing:
            if not store.has(blob):
                raise damaged(blob)
            with store.path(blob.digest).open("rb") as source, atomic_file(target(blob)) as copy:
                while chunk := source.read(1 << 20):
                    advance(copy.write(chunk))


def _holds(path: Path, blob: Descriptor) -> bool:
    return path.is_file() and model.digest_of_file(path) == blob.digest


def _write_names(image: Image, name: str, folder: Path) -> None:
    try:
        for_docker = [dict(entry) for entry in json.loads((folder / "manifest.json").read_bytes())]
    except (FileNotFoundError, *MALFORMED):
        for_docker = []
    for filename, data in layout_files(image, name, model.index_entries(folder), for_docker).items():
        write_atomic(folder / filename, data)
