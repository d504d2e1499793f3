"""The lock: every file of an image by name, size and hash, and no address.

Its text is JSON with one line for each file, so that a diff shows one line for each change.
"""

import json
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from imgbuild.errors import BadInput
from imgbuild.host.files import rewrite
from imgbuild.spec.model import Origin, Pin, Published, Spec
from imgbuild.spec.text import line_at

FORMAT = 2
"""The one that is written. Format 1 is the same without sources and URLs."""
_LOCK_BYTES = 16 * 1024 * 1024
_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_ONE_LINE_EACH = {"wheels", "conda", "constraints", "requires", "build_conda", "files"}
_NESTED = {"sources", "built_requires", "models"}

# These values reach Dockerfiles, shells and paths, and a lock may come from anyone's pull request.
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]*$", max_length=200)]
_Version = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+!-]*$", max_length=200)]
_FileName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+!-]*\.(whl|conda|tar\.bz2)$", max_length=255)
]
_Dotted = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)*$", max_length=40)]
_Minor = Annotated[str, Field(pattern=r"^[0-9]+\.[0-9]+$", max_length=10)]
_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.+-]*$", max_length=200)]
_Constraint = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*[<>=!][A-Za-z0-9<>=!.,*+]+$")]
_Platform = Annotated[str, Field(pattern=r"^linux/[a-z0-9]+$")]
_Code = Annotated[str, Field(pattern=r"^(sm|compute)_[0-9]+[af]?$")]
_Gpu = Annotated[str, Field(pattern=r"^sm_[0-9]+$")]


def _optional(empty: object, pattern: str | None = None) -> Any:
    """Declare a field that is written only if it has a value."""
    return Field(default=empty, pattern=pattern, exclude_if=operator.not_)


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class LockedFile(_Value):
    name: _Name
    version: _Version
    filename: _FileName
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class Wheel(LockedFile):
    role: Literal["cuda", "cudnn", "framework", "other"] = "other"
    source: Literal["index", "local", "placeholder", "url", "page"] = "index"
    """A placeholder is metadata that imgbuild writes. The spec has the place of a local wheel, of one at a
    URL, and of a flat page of wheels."""
    code: tuple[_Code, ...] = _optional(())
    """What its binaries were found to hold, if that is not machine code for every GPU of the stack."""


class Source(LockedFile):
    """A package to build. The file is its archive, or else the tar of its commit or folder."""

    filename: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+!-]*$", max_length=255)]
    kind: Literal["index", "page", "url", "git", "folder", "file"] = "index"
    address: str = _optional("", pattern=r"^([0-9a-f]{16})?$")
    """The digest of its address in the spec."""
    commit: str = _optional("", pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})?$")
    compiler: Literal["none", "c", "cuda"] = "none"
    gpus: tuple[_Gpu, ...] = _optional(())
    """The architectures that it is compiled for, if it has kernels."""
    system: tuple[_Name, ...] = _optional(())
    """The OS packages that its compilers come in."""
    shares: tuple[_Name, ...] = _optional(())
    """The wheels of the stack that it is built against."""
    requires: tuple[Wheel, ...] = _optional(())
    """The wheels that only its build has."""
    built_requires: tuple["Source", ...] = _optional(())
    """The same, for those that are themselves built from source."""


class CondaPackage(LockedFile):
    role: Literal["python", "nvcc", "env"]
    """`env` is for the spec's `conda`."""
    build: _Name
    subdir: _Name
    license: str = Field(default="", pattern=r"^[^\x00-\x1f]*$")
    channel: str = _optional("", pattern=r"^([A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)*)?$")
    """Its name, unless that is conda-forge. The user's conda settings have its address."""
    named: bool = _optional(False)
    """Whether the spec asks for it, or for a package of which it is a part."""
    provides: tuple[tuple[_Name, _Version], ...] = _optional(())
    """The Python packages that it installs, with their versions."""

    @property
    def key(self) -> str:
        """Its name among a stack's files, where a wheel or another role may have the same one."""
        return f"conda{'-env' * (self.role == 'env')}.{self.name}"


class Base(_Value):
    reference: str = Field(pattern=r"^[A-Za-z0-9\[][A-Za-z0-9_.:/@\[\]-]*$")
    """As the spec names it, never a mirror's name for it."""
    digest: str | None = Field(default=None, pattern=r"^sha256:[0-9a-f]{64}$")
    """Of the manifest or index. None when no registry answered at lock time."""
    distro: _Word
    """`ID` in os-release."""
    suite: _Word = ""
    """`VERSION_CODENAME` in os-release."""
    glibc: _Dotted
    apt: bool
    python: _Minor | None = None
    """The minor version that the base's own packages offer."""
    user: str = Field(default="", pattern=r"^[A-Za-z0-9_.:@-]*$")
    """The base's own USER, which the Dockerfile restores."""


ROLES = ("cuda", "cudnn", "framework", "other")
"""The order of a spec's own wheels in a lock."""


class Stack(_Value):
    """What one platform's image holds."""

    cuda: _Dotted
    cudnn: _Version | None
    bundled_by: str = _optional("", pattern=r"^[a-z0-9-]*$")
    """The package that has this CUDA and cuDNN inside it. There are then none of NVIDIA's wheels."""
    python: _Minor
    """The minor version. It is the base's own unless `conda` has packages in the python role."""
    wheels: tuple[Wheel, ...]
    """In layer order: the parent's first, then CUDA, cuDNN, frameworks, and the rest by falling size."""
    conda: tuple[CondaPackage, ...] = ()
    system: tuple[_Name, ...] = ()
    """Debian packages that the stack needs beyond the `os` stage, such as a compiler."""
    interfaces: tuple[Literal["egl", "opencl", "video", "vulkan"], ...] = _optional(())
    """The ways besides CUDA in which its packages use a GPU."""
    constraints: tuple[_Constraint, ...] = ()
    """The lines of the constraints file that guards a child image's installs."""
    driver: _Dotted
    """The oldest host driver that runs this stack."""
    ptx_driver: _Dotted | None = None
    """The oldest that can also compile its PTX."""
    gpus: tuple[_Gpu, ...] = ()
    """The architectures served, such as sm_86."""
    sources: tuple[Source, ...] = _optional(())
    build_conda: tuple[CondaPackage, ...] = _optional(())
    """nvcc's parts, where the sources need them and the image has none."""

    @property
    def files(self) -> tuple[Wheel | Source | CondaPackage, ...]:
        return (*self.wheels, *self.sources, *self.conda)

    @property
    def packages(self) -> dict[str, str]:
        """Each Python package's version, by name."""
        return {file.name: file.version for file in (*self.wheels, *self.sources)}

    @property
    def conda_env(self) -> tuple[CondaPackage, ...]:
        return tuple(package for package in self.conda if package.role == "env")

    @property
    def frameworks(self) -> dict[str, str]:
        """The version of each wheel in the framework role, by name."""
        return {wheel.name: wheel.version for wheel in self.wheels if wheel.role == "framework"}

    @property
    def download_size(self) -> int:
        return sum(file.size for file in self.files)


def is_inner_path(path: str) -> bool:
    """Tell whether a path stays in its folder, and can be in a layer."""
    parts = path.split("/")
    return path.isprintable() and not any(it in ("", ".", "..") or it.startswith(".wh.") for it in parts)


def _inner_path(path: str) -> str:
    if not is_inner_path(path):
        raise ValueError("not a path within a folder")
    return path


_Path = Annotated[str, AfterValidator(_inner_path)]


class ModelFile(_Value):
    path: _Path
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class Model(_Value):
    """A repository's files at one commit, or the one file of a URL."""

    name: _Path
    request: str = Field(pattern=r"^[0-9a-f]{16}$")
    """The digest of its address, or of its name and revision, in the spec."""
    selection: str = Field(pattern=r"^[0-9a-f]{16}$")
    """That of the spec's choice of files."""
    commit: str = _optional("", pattern=r"^([0-9a-f]{40})?$")
    aliases: tuple[Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")], ...] = _optional(())
    license: str = _optional("", pattern=r"^[^\x00-\x1f]*$")
    library: str = _optional("", pattern=r"^[^\x00-\x1f]*$")
    task: str = _optional("", pattern=r"^[^\x00-\x1f]*$")
    """These two are as the hub states them."""
    files: tuple[ModelFile, ...] = Field(min_length=1)

    @property
    def version(self) -> str:
        return self.commit or self.files[0].sha256

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def _well_formed(pin: Pin) -> Pin:
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]* sha256:[0-9a-f]{64}", f"{pin.reference} {pin.digest}"):
        raise ValueError("not an image and its digest")
    return pin


class Parent(_Value):
    """What a fork must remember to tell, with no network, that its parent has moved since."""

    shipped_digest: str | None = None
    """The spec digest of the nearest ancestor that comes with imgbuild."""
    differs: tuple[_Name, ...] = ()
    """The parent's pins that the fork did not take: package names, and `base`."""
    image: Annotated[Pin, AfterValidator(_well_formed)] | None = _optional(None)
    """The published image that it is built on."""


class Lock(_Value):
    format: int = 1
    """The default is part of digests that are already recorded, so it does not follow FORMAT."""
    spec_digest: str
    parent: Parent | None = None
    base: Base
    platforms: dict[_Platform, Stack] = Field(min_length=1)
    models: tuple[Model, ...] = _optional(())

    @property
    def built_on(self) -> Pin | None:
        return self.parent.image if self.parent else None


def unless_the_same(lock: Lock, previous: Lock | None) -> Lock:
    """Return the new lock, or the previous one if only its format differs: that is not worth a rewrite."""
    return previous if previous and lock.model_copy(update={"format": previous.format}) == previous else lock


def with_nested(sources: Iterable[Source]) -> Iterator[Source]:
    """Yield each source, after those that are built only for it."""
    for source in sources:
        yield from with_nested(source.built_requires)
        yield source


def dump_lock(lock: Lock) -> str:
    return _dump(lock.model_dump(mode="json"), "", "") + "\n"


def write_lock(path: Path, lock: Lock) -> None:
    rewrite(path, dump_lock(lock))


def read_lock(path: Path) -> Lock:
    redo = f"Restore it from version control, or delete it and run `imgbuild lock {path.stem}`."

    def damaged(how: object, line: int = 1) -> BadInput:
        return BadInput(f"the lock is damaged: {how}", redo, origin=Origin(path, line))

    try:
        with path.open("rb") as stream:
            data = stream.read(_LOCK_BYTES + 1)
        if len(data) > _LOCK_BYTES:
            raise BadInput(
                f"the lock is over the limit of {_LOCK_BYTES >> 20} MiB", redo, origin=Origin(path, 1)
            )
        # Editors and PowerShell add byte-order marks.
        text = data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise BadInput(f"{path} does not exist", f"Run `imgbuild lock {path.stem}`.") from None
    except (IsADirectoryError, UnicodeDecodeError):
        raise damaged("it is not a text file") from None

    if marker := _MERGE_MARKER.search(text):
        raise BadInput(
            "the lock has merge conflict markers",
            f"Take either side whole (`git checkout --ours {path}`), then run `imgbuild lock {path.stem}`.",
            origin=Origin(path, line_at(text, marker.start())),
        )
    try:
        document = json.loads(text)
    except RecursionError:
        raise damaged("it nests too deeply") from None
    except ValueError as error:
        raise damaged(error, getattr(error, "lineno", 1)) from None

    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise BadInput(
            f"a newer imgbuild wrote this lock (format {version}; this one reads up to format {FORMAT})",
            "Upgrade imgbuild.",
            origin=Origin(path, _line_of(text, "format")),
        )
    if version not in range(1, FORMAT + 1):
        raise damaged("it has no format version")
    try:
        lock = Lock.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise damaged(f"{place}: {first['msg']}", _line_of(text, first["input"])) from None

    for stack in lock.platforms.values():
        if name := _inconsistent_wheel(stack):
            raise damaged(f"{name} is listed twice, or under another name or version", _line_of(text, name))
        if name := _inconsistent_source(stack):
            how = f"{name} is listed twice, or is built against what the lock lacks"
            raise damaged(how, _line_of(text, name))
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
    return line_at(text, max(text.find(json.dumps(value)), 0))


def _dump(value: object, key: str, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict):
        rows = [f"{inner}{json.dumps(name)}: {_dump(item, name, inner)}" for name, item in value.items()]
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    if isinstance(value, list) and value and key in _ONE_LINE_EACH:
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    if isinstance(value, list) and key in _NESTED:
        return "[\n" + ",\n".join(inner + _dump(item, "", inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def existing_lock(spec: Spec) -> Lock | None:
    return read_lock(spec.lock_path) if spec.lock_path.exists() else None


@cache
def published_lock(parent: Published) -> Lock:
    return Lock.model_validate_json(parent.lock)


@dataclass(frozen=True)
class Change:
    name: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        if self.old is None:
            return f"+ {self.name} {self.new}"
        if self.new is None:
            return f"- {self.name} {self.old}"
        return f"  {self.name} {self.old} -> {self.new}"


def lock_changes(old: Lock, new: Lock) -> list[Change]:
    changes = list(filter(None, [parent_change(old.built_on, new.built_on), base_change(old.base, new.base)]))
    for platform in dict.fromkeys([*old.platforms, *new.platforms]):
        before, after = old.platforms.get(platform), new.platforms.get(platform)
        if before is None or after is None:
            changes.append(Change("platform", platform if before else None, platform if after else None))
            continue
        suffix = f" ({platform})" if len(new.platforms) > 1 else ""
        changes += [
            Change(each.name + suffix, each.old, each.new) for each in chain(*stack_changes(before, after))
        ]
    return changes + model_changes(old.models, new.models)


def model_changes(old: Iterable[Model], new: Iterable[Model]) -> list[Change]:
    before, after = (
        {f"model {it.name}": f"{it.version[:12]} ({len(it.files)} files)" for it in models}
        for models in (old, new)
    )
    names = (name for name in sorted(before | after) if before.get(name) != after.get(name))
    return [Change(name, before.get(name), after.get(name)) for name in names]


def parent_change(old: Pin | None, new: Pin | None) -> Change | None:
    if old and new and str(old) == str(new) and old.documents != new.documents:
        return Change("parent's rules", old.documents, new.documents)
    before, after = (
        f"{it.reference.partition('@')[0]} ({it.digest[:19]})" if it else None for it in (old, new)
    )
    return Change("parent", before, after) if old != new else None


def replaced_parts(parent: Stack, child: Stack) -> list[Change]:
    """List what a child changes of Python, the GPU stack and conda's packages, which a layer cannot undo."""
    fixed = {"CUDA", "Python", *(it.key for it in parent.conda)}
    fixed |= {it.name for it in parent.wheels if it.role != "other"} | ({"cuDNN"} if parent.cudnn else set())
    return [it for it in chain(*stack_changes(parent, child)) if it.name in fixed]


def base_change(old: Base, new: Base) -> Change | None:
    before, after = (f"{base.reference} ({(base.digest or 'no digest')[:19]})" for base in (old, new))
    return Change("base", before, after) if before != after else None


def stack_changes(old: Stack, new: Stack) -> tuple[list[Change], list[Change]]:
    """Return the changes of CUDA, cuDNN and Python, and those of the files."""
    headline = (
        ("CUDA", old.cuda, new.cuda),
        ("cuDNN", old.cudnn, new.cudnn),
        ("Python", old.python, new.python),
    )
    before, after = files_by_name(old), files_by_name(new)
    files = (file_change(name, before.get(name), after.get(name)) for name in sorted(before | after))
    return [Change(*row) for row in headline if row[1] != row[2]], list(filter(None, files))


def files_by_name(stack: Stack) -> dict[str, Wheel | Source | CondaPackage]:
    return {file.key if isinstance(file, CondaPackage) else file.name: file for file in stack.files}


def file_change(name: str, old: LockedFile | None, new: LockedFile | None) -> Change | None:
    if old is None or new is None or old.version != new.version:
        return Change(name, old.version if old else None, new.version if new else None)
    if old.sha256 != new.sha256:
        return Change(name, _with_hash(old), _with_hash(new))
    return None


def _with_hash(file: LockedFile) -> str:
    commit = file.commit if isinstance(file, Source) else ""
    return f"{file.version} ({(commit or file.sha256)[:8]})"
