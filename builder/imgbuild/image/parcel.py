"""What the probe needs of a spec beyond the image: the service's checks, and `probe_files`.

It is a zip that a label of the image names by its digest, so that receipts are bound to it too. It stays in
the cache, and is published as an attachment.
"""

import io
import os
import re
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.host.files import canonical_json
from imgbuild.host.progress import format_size
from imgbuild.image.program import write_member
from imgbuild.oci.model import Descriptor, digest_of
from imgbuild.oci.store import Store
from imgbuild.spec.model import Spec
from imgbuild.spec.walking import walk

PARCEL = "application/vnd.imgbuild.probe.v1+zip"
PARCEL_LABEL = "imgbuild.probe"
_LARGEST = 30_000_000


def make_parcel(spec: Spec) -> bytes | None:
    check = spec.healthcheck if spec.healthcheck and spec.healthcheck.command != ("NONE",) else None
    inherited = inherited_files(spec)
    if not (check or spec.probe_files or inherited):
        return None
    files: dict[str, Path] = {}
    for copy in spec.probe_files:
        inside = (
            walk(copy.source, skips=lambda _, it: it.name == "__pycache__") if copy.source.is_dir() else ()
        )
        files |= {f"{copy.target}/{name}": Path(it.path) for name, it in inside} or {copy.target: copy.source}
    files = {name: path for name, path in files.items() if path.is_file()}
    if (size := sum(map(os.path.getsize, files.values()))) > _LARGEST:
        raise BadInput(
            f"these files have {format_size(size)}, which is over the limit of {format_size(_LARGEST)}",
            "Name only what the probes read. Larger data can be an entry of `models`.",
            origin=spec.origin("probe_files"),
        )
    service = check and {
        "check": check.command,
        "retries": check.retries,
        "probes": [*spec.service_probes.items()],
    }
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        write_member(archive, "service.json", canonical_json(check and service and service | check.times))
        own = {f"files/{name}": (path.read_bytes(), path.stat().st_mode) for name, path in files.items()}
        for name, (content, mode) in sorted((inherited | own).items()):
            write_member(archive, name, content, 0o755 if mode & stat.S_IXUSR else 0o644)
    return stream.getvalue()


def inherited_files(spec: Spec) -> dict[str, tuple[bytes, int]]:
    """Return the content and the mode of each of a published parent's `probe_files`."""
    if not (spec.published and spec.published.parcel):
        return {}
    with zipfile.ZipFile(spec.published.parcel) as archive:
        members = (it for it in archive.infolist() if it.filename.startswith("files/"))
        return {it.filename: (archive.read(it), it.external_attr >> 16) for it in members}


def parcel_label(parcel: bytes | None) -> dict[str, str]:
    return {PARCEL_LABEL: f"{digest_of(parcel)} {len(parcel)}"} if parcel else {}


def parcel_of(labels: Mapping[str, str]) -> Descriptor | None:
    found = re.fullmatch(r"(sha256:[0-9a-f]{64}) (\d{1,9})", labels.get(PARCEL_LABEL, ""))
    return Descriptor(PARCEL, found[1], int(found[2])) if found else None


def keep_parcel(store: Store, spec: Spec) -> None:
    """Put a spec's parcel into the cache, for an image that `docker build` may have made."""
    if parcel := make_parcel(spec):
        store.put(PARCEL, [parcel])
