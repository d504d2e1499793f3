"""Small JSON files in the cache that carry their own checksum, so that a damaged one counts as missing."""

import hashlib
import json
from pathlib import Path

from imgbuild.files import MALFORMED, Json, canonical_json


def sealed(value: Json) -> bytes:
    return canonical_json({**value, "check": _checksum(value)})


def read_sealed(path: Path, *, or_unsealed: bool = False) -> Json | None:
    """Read a sealed file, or return None if it is missing or damaged.

    `or_unsealed` is for a kind of file that older caches hold without a checksum.
    """
    try:
        value: Json = json.loads(path.read_bytes())
        if or_unsealed and value.get("check") is None:
            return value
        return value if value.pop("check") == _checksum(value) else None
    except (FileNotFoundError, *MALFORMED):
        return None


def _checksum(value: Json) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()[:16]
