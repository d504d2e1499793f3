"""An image's record of what it was built from, and how a spec differs from that now.

The record is a label of `NAME=DIGEST` pairs: one for each key of the merged spec, one for the lock, and
one for each copied file. It holds nothing that differs between two checkouts, so any machine can compare it.
"""

import dataclasses
import hashlib
import json
import os
import stat
from collections import defaultdict
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

from imgbuild.errors import BadInput
from imgbuild.fetch.digest import solving_keys
from imgbuild.image.copies import SET_ID, copied_files, source_of
from imgbuild.image.folders import FileEntry, Files, files_digest, read_entries
from imgbuild.image.parcel import make_parcel
from imgbuild.lock import Lock, existing_lock
from imgbuild.migrations import migrate_lock
from imgbuild.spec.model import Spec

INPUTS_LABEL = "imgbuild.inputs"
LOCK_CHANGED = "the lock has changed"

# containerd refuses a label of over 4096 bytes. Beyond this, folders are listed in place of their files.
_ROOM_FOR_FILES = 3000
_FILES = "files"
_NOT_INPUTS = (
    "path",
    "parent",
    "published",
    "certificate_files",
    "origins",
    "requirement_files",
    "stale_lock",
    "left_out",
    "routes",
    "supports",
    "cutoffs",
    "only_binary",
    "vulnerability_gate",
    "vulnerability_exceptions",
    "optional_platforms",
)
_KEY_NAMES = {
    "search_path": "path",
    "setup_files": "setup",
    "wheels": "packages",
    "more_indexes": "requirements",
}


def inputs_record(spec: Spec, lock: Lock, copied: Mapping[str, FileEntry]) -> str:
    names, depth = [name for name, entry in copied.items() if not stat.S_ISDIR(entry.mode)], 1
    for finer in range(2, max((name.count("/") for name in copied), default=0) + 2):
        if len(_text(dict.fromkeys((_group(name, finer) for name in names), _digest("")))) > _ROOM_FOR_FILES:
            break
        depth = finer
    return _text({**_key_digests(spec), "lock": _lock_digest(lock), **_file_digests(copied, depth)})


def recorded_inputs(labels: Mapping[str, str]) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in labels.get(INPUTS_LABEL, "").split(",") if pair)
    return {unquote(name): digest for name, _, digest in pairs}


def changed_inputs(spec: Spec, labels: Mapping[str, str]) -> list[str] | None:
    """List what has changed since the image with these labels was built. None means no record."""
    if INPUTS_LABEL not in labels:
        return None
    then = recorded_inputs(labels)
    lock = then.pop("lock", None)
    files = {name: then.pop(name) for name in list(then) if name.partition("/")[0] == _FILES}

    keys = dict.fromkeys(_KEY_NAMES.get(key, key) for key in _differing(then, _key_digests(spec)))
    changes = [f"{spec.origin(key)}: `{key}` has changed" for key in keys]
    if _lock_differs(spec, lock):
        changes.append(LOCK_CHANGED)
    # With other entries in `copy`, the numbers in the files' names mean something else.
    return changes if "copy" in keys else changes + _changed_files(spec, files)


def describe_changes(changes: Sequence[str]) -> str:
    lines = [*changes[:10], f"and {len(changes) - 10} more"] if len(changes) > 11 else changes
    return "\n".join(f"  {line}" for line in lines)


def _changed_files(spec: Spec, then: Mapping[str, str]) -> list[str]:
    depth = max((name.count("/") + 1 for name in then), default=2)
    now = _file_digests(read_entries(copied_files(spec)), depth)
    changes = []
    for name in _differing(then, now):
        path = os.path.relpath(source_of(spec, name)) if "/" in name else "a copied file"
        verb = "is new" if name not in then else "has gone" if name not in now else "has changed"
        changes.append(f"{path if path.isprintable() else repr(path)} {verb}")
    return changes


def _lock_differs(spec: Spec, digest: str | None) -> bool:
    """Tell whether the lock has changed. A machine that only promotes may have the spec without its lock."""
    try:
        lock = existing_lock(spec)
    except BadInput:
        return True
    # An earlier release recorded the lock as it was written.
    return lock is not None and digest not in (_lock_digest(lock), _lock_digest(migrate_lock(lock)))


def _key_digests(spec: Spec) -> dict[str, str]:
    """Hash each key of the spec.

    Unset keys are left out, so that a key added by a later imgbuild makes no image stale.
    """
    unset = Spec("", spec.path)
    values = {
        field.name: getattr(spec, field.name)
        for field in dataclasses.fields(spec)
        if field.name not in _NOT_INPUTS and getattr(spec, field.name) != getattr(unset, field.name)
    }
    if spec.copy:
        values["copy"] = list(zip(copied_files(spec), (copy.target for copy in spec.copy), strict=True))
    values |= {
        key: files_digest(_named_files(spec, key)) for key in ("setup_files", "probe_files") if key in values
    }
    if spec.template:
        values["template"] = spec.template.read_bytes().hex()
    solving = solving_keys(spec)
    values |= {key: solving[key] for key in solving if key in values or (key == "wheels" and solving[key])}
    return {key: _digest(value) for key, value in values.items()}


def _named_files(spec: Spec, key: str) -> Files:
    if key == "probe_files":
        return {"": make_parcel(spec) or b""}
    return {f"{at}/{word}": path for at, files in enumerate(spec.setup_files) for word, path in files.items()}


def _lock_digest(lock: Lock) -> str:
    return _digest(lock.model_dump(mode="json", exclude_defaults=True))


def _file_digests(copied: Mapping[str, FileEntry], depth: int) -> dict[str, str]:
    """Hash the files, grouped by the first `depth` parts of each path.

    As in git, folders and umask do not count.
    """
    groups = defaultdict(list)
    for name, (mode, digest) in sorted(copied.items()):
        if not stat.S_ISDIR(mode):
            member = (name, stat.S_ISLNK(mode), mode & (stat.S_IXUSR | SET_ID), digest)
            groups[_group(name, depth)].append(member)
    return {group: _digest(members) for group, members in groups.items()}


def _group(name: str, depth: int) -> str:
    return "/".join([_FILES, *name.split("/")[1:depth]])


def _differing(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name in {**now, **then} if then.get(name) != now.get(name)]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=vars).encode()).hexdigest()[:12]


def _text(digests: Mapping[str, str]) -> str:
    return ",".join(f"{quote(os.fsencode(name))}={digest}" for name, digest in digests.items())
