"""Brings what earlier releases wrote into today's form, so that no other code needs to know the old ones.

A migration runs when its data is opened. The keys and the names that stand here are those of past releases,
and so never change.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import cast

from filelock import FileLock
from packageurl import PackageURL

from imgbuild.check.host_faults import host_remedy
from imgbuild.check.results import FAILED, GPU_REQUIRED, HOST, SKIPPED, WRONG_NUMBERS
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.claims import lacking_code, obstacle, with_claimed_gpus
from imgbuild.host import progress
from imgbuild.host.cache import Folder, cache_in_use, read_sealed, sealed
from imgbuild.host.files import MALFORMED, Json, write_atomic
from imgbuild.lock import Lock, Stack
from imgbuild.oci.joining import joined_layer
from imgbuild.oci.model import CONFIG, Descriptor, Image, Layer
from imgbuild.oci.records import ImageRecord, read_record, update_record
from imgbuild.oci.store import DamagedLayer, Store

_CACHE_VERSION = b"2\n"
_SCANS = "[0-9a-f]" * 64 + "-1.json"
_CONTENTS = "[0-9a-f]" * 64 + "-*-1.json"
# Each field of an image's record, with the start of the key and the field of the note that held it.
_NOTES = {
    "path": ("spec of", "path"),
    "kept": ("kept with", "kept"),
    "checked": ("checked", "time"),
    "provenance": ("circumstances of", "facts"),
    "attachments": ("attachments of", "digests"),
}
# The SHA-256 of each earlier build.sh that gives the same stages.
_STAGE_SCRIPTS = (
    "edb458cf2c1da124995c8eb931948d376203f9aa6a11b7274f916c318514238f",
    "c131875250d6de50909e70bd22f7297664d110a05c2bd767c013d3ef68c9e4b6",
)
_FIRST_PROBE = "0.1.0+85227ab1040a"
"""The one released probe that failed an image for its host's faults."""
_WRONG_NUMBERS = re.compile(r"wrong result|the result (has \d+ values|the shape)")
_CUT_SHORT = re.compile(r"did not finish in time|crashed with SIG(KILL|TERM)|exited with status 137")


def migrate_cache(store: Store) -> None:
    """Migrate the cache, unless it bears today's version mark.

    Each step is atomic, can be repeated, and leaves what an earlier release reads. The mark comes last, so
    after a kill the next command carries on. A failure stops no command, since `prune` may be its remedy.
    """
    mark = store.root / "imgbuild-version"

    def is_current() -> bool:
        return mark.is_file() and mark.read_bytes() == _CACHE_VERSION

    if is_current():
        return
    try:
        with cache_in_use(), FileLock(Folder.LOCKS.path() / "migration"):
            if not is_current():
                _merge_notes(store)
                _convert_contents()
                for sha256 in _seal_scans():
                    _join_wheel(store, sha256)
                store.write(mark, _CACHE_VERSION)
    except (OSError, SurroundingsError) as error:
        progress.warn(f"cannot bring the cache up to date, so some of it may be made again: {error}")


def _merge_notes(store: Store) -> None:
    """Gather the separate notes about each image into its record."""
    blobs = [(Descriptor.from_json(note), note) for _, note in store.notes()]
    for config in {blob for blob, _ in blobs if blob.media_type == CONFIG}:
        fields: Json = {"searched": True} if store.read_note(f"searched {config.digest}") else {}
        for field, (start, name) in _NOTES.items():
            if note := store.read_note(f"{start} {config.digest}"):
                fields[field] = note[name]
        _fill_record(store, config, fields)
    for manifest, note in blobs:
        if "from" in note and store.path(manifest.digest).exists():
            with suppress(SurroundingsError):
                _fill_record(store, store.read_image(manifest).config, {"borrowed": note["from"]})


def _fill_record(store: Store, config: Descriptor, fields: Json) -> None:
    if lacking := {name: it for name, it in fields.items() if name not in read_record(store, config.digest)}:
        update_record(store, config, **cast(ImageRecord, lacking))


def _seal_scans() -> list[str]:
    """Give a checksum to each scan that has none, and return the hashes of all the scanned wheels."""
    paths = [path for path in Folder.SCANS.path().glob(_SCANS) if path.is_file() and not path.is_symlink()]
    for path in paths:
        with suppress(*MALFORMED):
            if (scan := json.loads(path.read_bytes())).keys() == {"libraries", "binaries"}:
                write_atomic(path, sealed(scan))
    return [path.name.partition("-")[0] for path in paths]


def _convert_contents() -> None:
    for path in Folder.SCANS.path().glob(_CONTENTS):
        if path.is_file() and (old := read_sealed(path)) and (new := migrate_contents(old)) != old:
            write_atomic(path, sealed(new))


def migrate_contents(value: Json) -> Json:
    """Give each library in what the solver read of a wheel a CRC, for which no solve asks."""
    libraries = value.get("libraries")
    return value | {"libraries": dict.fromkeys(libraries, 0)} if isinstance(libraries, list) else value


def _join_wheel(store: Store, sha256: str) -> None:
    """Join a wheel's layer and its bytecode. Format 1 had each stream in a gzip member of its own.

    Merged layers are left, since they are made again from these with no network and no engine.
    """
    if wheel := _joined(store, "wheel", sha256):
        for minor in range(8, 16):
            _joined(store, "bytecode", f"cpython 3.{minor} {wheel.diff_id}")


def _joined(store: Store, kind: str, source: str) -> Layer | None:
    old = store.recall(f"{kind} 1 {source}")
    if old and not store.recall(f"{kind} 2 {source}"):
        with suppress(DamagedLayer):
            store.remember(f"{kind} 2 {source}", joined_layer(store, old))
    return old


def migrate_stage(
    store: Store, tag: str, tag_with_script: Callable[[str], str], is_clean: Callable[[Image], bool]
) -> Image | None:
    """Give today's tag to the stage that an earlier build.sh made. An offline cache may hold only that.

    This waits until a build misses the stage: only the spec can tell its old tag, and which passwords to
    search it for, which that release did not do.
    """
    stage = next(filter(None, (store.get(tag_with_script(it)) for it in _STAGE_SCRIPTS)), None)
    if not (stage and is_clean(stage)):
        return None
    store.tag(tag, stage)
    return stage


def migrate_lock(lock: Lock) -> Lock:
    """Drop the GPUs that a stack's compilers cannot target, which earlier locks claim."""
    stacks = {platform: with_claimed_gpus(stack) for platform, stack in lock.platforms.items()}
    return lock.model_copy(update={"platforms": stacks})


def migrate_gpu_code(found: Mapping[str, str], stack: Stack) -> dict[str, str]:
    """Correct the same claims among a receipt's verdicts. Only the lock beside it can tell which they are."""
    wrong = (it for it, code in found.items() if (obstacle if code == "native" else lacking_code)(stack, it))
    return {**found, **dict.fromkeys(wrong, "unsupported")}


def migrate_receipt(value: Json) -> Json:
    """Give a valid receipt's checks the `origin` and `cause` that earlier probes said only in words."""
    checks = [dict(check) for check in value["checks"]]
    old = [check for check in checks if "origin" not in check]
    failed = [check for check in old if check["status"] == FAILED and check["id"] != GPU_REQUIRED.id]
    for check in old:
        if check["status"] == SKIPPED and check["remedy"]:
            check["origin"] = HOST
    for check in failed:
        if _WRONG_NUMBERS.search(check["summary"]):
            check["cause"] = WRONG_NUMBERS
    if value["probe_version"] == _FIRST_PROBE and _blames_the_host(value, failed):
        for check in failed:
            check["origin"] = HOST
    return value | {"checks": checks}


def _blames_the_host(value: Json, failed: list[Json]) -> bool:
    """Tell whether the first probe failed an image for its host, or on a GPU that it does not serve."""
    lines = [line for check in failed for line in check["summary"].splitlines()]
    if not lines or any("cause" in check or not check["id"].startswith("gpu.") for check in failed):
        return False
    verdicts = {value["facts"]["gpus"].get(gpu["architecture"]) for gpu in value["gpus"]}
    return verdicts == {"unsupported"} or all(
        " is too old for CUDA " in line
        or host_remedy(line, None if _CUT_SHORT.search(line) else 0, only_ptx=verdicts == {"ptx"})
        for line in lines
    )


def migrate_purl(purl: PackageURL) -> PackageURL:
    """Give a Debian package in an earlier SBOM its source's version, which lacks a rebuild's +b1."""
    qualifiers = purl.qualifiers if isinstance(purl.qualifiers, dict) else {}
    source, rebuilt = qualifiers.get("upstream", purl.name), re.fullmatch(r"(.+)\+b\d+", purl.version or "")
    if purl.type != "deb" or not rebuilt or "@" in source:
        return purl
    return purl._replace(qualifiers=qualifiers | {"upstream": f"{source}@{rebuilt[1]}"})
