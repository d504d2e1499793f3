"""A lock as text: JSON with one line for each file, so that a diff shows one line for each change."""

import json
import re
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pydantic import ValidationError

from imgbuild.errors import BadInput
from imgbuild.files import rewrite
from imgbuild.lock.model import FORMAT, Lock, Stack, with_nested
from imgbuild.spec.model import Spec

LOCK_BYTES = 16 * 1024 * 1024
_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_ONE_LINE_EACH = {"wheels", "conda", "constraints", "requires", "build_conda"}
_SOURCES = {"sources", "built_requires"}


def dump_lock(lock: Lock) -> str:
    return _dump(lock.model_dump(mode="json"), "", "") + "\n"


def write_lock(path: Path, lock: Lock) -> None:
    rewrite(path, dump_lock(lock))


def read_lock(path: Path) -> Lock:
    redo = f"Restore it from version control, or delete it and run `imgbuild lock {path.stem}`."
    try:
        # Bytes, so that json finds the encoding: editors and PowerShell add BOMs.
        with path.open("rb") as stream:
            data = stream.read(LOCK_BYTES + 1)
        if len(data) > LOCK_BYTES:
            raise BadInput(f"{path}:1: the lock is over the limit of {LOCK_BYTES >> 20} MiB", redo)
        text = data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise BadInput(f"{path} does not exist", f"Run `imgbuild lock {path.stem}`.") from None
    except (IsADirectoryError, UnicodeDecodeError):
        raise BadInput(f"{path}:1: the lock is damaged: it is not a text file", redo) from None

    if marker := _MERGE_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise BadInput(
            f"{path}:{line}: the lock has merge conflict markers",
            f"Take either side whole (`git checkout --ours {path}`), then run `imgbuild lock {path.stem}`.",
        )
    try:
        document = json.loads(text)
    except RecursionError:
        raise BadInput(f"{path}:1: the lock is damaged: it nests too deeply", redo) from None
    except ValueError as error:
        raise BadInput(f"{path}:{getattr(error, 'lineno', 1)}: the lock is damaged: {error}", redo) from None

    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise BadInput(
            f"{path}:{_line_of(text, 'format')}: a newer imgbuild wrote this lock "
            f"(format {version}; this one reads up to format {FORMAT})",
            "Upgrade imgbuild.",
        )
    if version not in range(1, FORMAT + 1):
        raise BadInput(f"{path}:1: the lock is damaged: it has no format version", redo)
    try:
        lock = Lock.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        line = _line_of(text, first["input"])
        raise BadInput(f"{path}:{line}: the lock is damaged: {place}: {first['msg']}", redo) from None

    for stack in lock.platforms.values():
        if filename := _inconsistent_wheel(stack):
            raise BadInput(
                f"{path}:{_line_of(text, filename)}: the lock is damaged: "
                f"{filename} is listed twice, or under another name or version",
                redo,
            )
        if name := _inconsistent_source(stack):
            message = f"{name} is listed twice, or is built against what the lock lacks"
            raise BadInput(f"{path}:{_line_of(text, name)}: the lock is damaged: {message}", redo)
    return lock


def _inconsistent_source(stack: Stack) -> str | None:
    """Find a repeated source, or one that shares a wheel which the stack lacks."""
    wheels = {wheel.name for wheel in stack.wheels}
    seen = set(wheels)
    for source in stack.sources:
        if source.name in seen or not all(wheels.issuperset(it.shares) for it in with_nested([source])):
            return source.name
        seen.add(source.name)
    return None


def _inconsistent_wheel(stack: Stack) -> str | None:
    seen = set()
    for wheel in stack.wheels:
        try:
            name, version, _, _ = parse_wheel_filename(wheel.filename)
            if name in seen or (name, version) != (wheel.name, Version(wheel.version)):
                return wheel.filename
        except (InvalidWheelFilename, InvalidVersion):
            return wheel.filename
        seen.add(name)
    return None


def _line_of(text: str, value: object) -> int:
    return text.count("\n", 0, max(text.find(json.dumps(value)), 0)) + 1


def _dump(value: object, key: str, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict):
        rows = [f"{inner}{json.dumps(name)}: {_dump(item, name, inner)}" for name, item in value.items()]
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    if isinstance(value, list) and value and key in _ONE_LINE_EACH:
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    if isinstance(value, list) and key in _SOURCES:
        return "[\n" + ",\n".join(inner + _dump(item, "", inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def existing_lock(spec: Spec) -> Lock | None:
    return read_lock(spec.lock_path) if spec.lock_path.exists() else None
