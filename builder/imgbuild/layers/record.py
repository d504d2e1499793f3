"""Holding a wheel's members to its RECORD."""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass

from imgbuild.streams.deflate import Content

_ALGORITHMS = {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}


class BadWheel(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class RecordHash:
    algorithm: str
    value: str


def encode_hash(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


def read_hashes(
    record: str, members: dict[str, zipfile.ZipInfo], exempt: Collection[str]
) -> dict[str, RecordHash]:
    """Return the hash that RECORD gives for each member, once the two agree on names and sizes."""
    recorded = {}
    for row in filter(None, csv.reader(io.StringIO(record, newline=""))):
        if len(row) != 3:
            raise BadWheel(f"RECORD has a row that is not a path, a hash and a size: {','.join(row)!r}")
        name, stated, size = row[0].replace("\\", "/"), row[1], row[2]
        if name in exempt or not stated or name.endswith("/") or is_bytecode_cache(name):
            continue
        if name not in members:
            raise BadWheel(f"RECORD lists {name!r}, which is not in the wheel")
        if size and size != str(members[name].file_size):
            raise BadWheel(
                f"{name!r} differs from RECORD: it has {members[name].file_size} bytes, not {size}"
            )
        algorithm, _, value = stated.partition("=")
        if algorithm not in _ALGORITHMS:
            raise BadWheel(f"RECORD has an unknown kind of hash for {name!r}: {algorithm!r}")
        recorded[name] = RecordHash(algorithm, value)
    for name in members:
        if name not in recorded and name not in exempt:
            raise BadWheel(f"{name!r} is not listed with a hash in RECORD")
    return recorded


def is_bytecode_cache(name: str) -> bool:
    """Tell whether a member is cached bytecode.

    Installers leave these out: they could differ from the source that people read.
    """
    return "/__pycache__/" in f"/{name}"


def checked(content: Content, expected: RecordHash | None, on_sha256: Callable[[bytes], None]) -> Content:
    """Pass `content` through, and raise at its end unless it has the hash that RECORD gives."""
    hashes = {name: hashlib.new(name) for name in {"sha256", expected.algorithm if expected else "sha256"}}
    for packed, plain in content:
        for running in hashes.values():
            running.update(plain)
        yield packed, plain
    if expected:
        digest = hashes[expected.algorithm].digest()
        # Some build tools spell the right hash in hex, or in ordinary base64.
        if expected.value not in (encode_hash(digest), digest.hex(), *_other_base64(digest)):
            raise BadWheel("its content differs from the hash in RECORD")
    on_sha256(hashes["sha256"].digest())


def _other_base64(digest: bytes) -> tuple[str, ...]:
    ordinary = base64.b64encode(digest).decode()
    return ordinary, ordinary.rstrip("="), base64.urlsafe_b64encode(digest).decode()
