"""The pins that a solve starts from, and whether a lock is still what its spec and its parent say.

Nothing here uses the network.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.check.nvidia import BY_NAME, FAMILIES, NVCC_WHEEL, toolkit_wheel
from imgbuild.errors import Refused
from imgbuild.fetch.digest import spec_digest
from imgbuild.fetch.rules import PROJECTS, SUBSTITUTES
from imgbuild.host.files import shipped
from imgbuild.lock import (
    Base,
    Change,
    CondaPackage,
    Lock,
    LockedFile,
    Model,
    Parent,
    Source,
    Stack,
    Wheel,
    base_change,
    existing_lock,
    file_change,
    files_by_name,
    model_changes,
    parent_change,
    published_lock,
    unless_the_same,
)
from imgbuild.migrations import migrate_lock
from imgbuild.solve.inherited import on_published
from imgbuild.solve.target import Target
from imgbuild.spec.model import ModelRequest, Package, Spec, StaleLock

WORDS = ("base", "cuda", "cudnn", "nccl", "nvcc", "python")
"""What may be upgraded by name, besides packages."""


@dataclass(frozen=True)
class Upgrade:
    everything: bool = False
    packages: tuple[str, ...] = ()

    def touches(self, lock: Lock) -> bool:
        stacks = lock.platforms.values()
        return (
            self.everything
            or self.names("base")
            or self.names("cuda")
            or any(self.frees(it) for stack in stacks for it in (*stack.wheels, *stack.sources))
            or any(self.names(package.role) for stack in stacks for package in stack.conda)
            or any(self.frees_conda(package) for stack in stacks for package in stack.conda_env)
        )

    def frees_model(self, name: str, request: ModelRequest) -> bool:
        return any(each.lower() in (name.lower(), request.location.lower()) for each in self.packages)

    def frees_conda(self, package: CondaPackage) -> bool:
        return any(map(self.names, [canonicalize_name(package.name), *dict(package.provides)]))

    def names(self, word: str) -> bool:
        return any(canonicalize_name(each) == word for each in self.packages)

    def frees(self, wheel: LockedFile) -> bool:
        """Tell whether a wheel may be upgraded.

        A package that is released in step with another moves with it.
        """
        leaders = [PROJECTS[wheel.name].follows] if wheel.name in PROJECTS else []
        leaders += [each.winner for each in SUBSTITUTES if each.loser == wheel.name]
        followed = any(self.names(leader) for leader in leaders if leader)
        return followed or any(wheel.name in wheels_named(word) for word in self.packages)


def wheels_named(word: str) -> set[str]:
    """List the wheels that a name may mean.

    `cudnn` is nvidia-cudnn-cu11, -cu12 and -cu13, and so for NVIDIA's other libraries.
    """
    name = canonicalize_name(word)
    short = name.removeprefix("cuda-")
    if short == "nvcc":
        return {name, *(toolkit_wheel(NVCC_WHEEL, major) for major in FAMILIES)}
    return {name, *(BY_NAME[short].wheel_for(major) for major in FAMILIES if short in BY_NAME)}


@dataclass(frozen=True)
class KeptPins:
    pins: dict[str, str] = field(default_factory=dict)
    cuda: Version | None = None
    order: tuple[Wheel, ...] = ()
    conda: tuple[CondaPackage, ...] = ()
    files: dict[str, Wheel | Source] = field(default_factory=dict)
    """The entry behind each pin."""

    @property
    def archives(self) -> frozenset[str]:
        return frozenset(it.name for it in self.files.values() if isinstance(it, Source) and not it.address)


@dataclass(frozen=True)
class Hints:
    """What a project's authors used. Each is kept if the packages resolve with it, and refuses nothing.

    cuDNN gives way first, then CUDA, then the versions.
    """

    cuda: str | None = None
    cudnn: str | None = None
    """Both are spelt as in a spec, whose own keys win."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """By normalised name. None of them is installed for being here."""


@dataclass(frozen=True)
class Start:
    """The locks that a solve starts from: the last one and the parent's, less what is to be upgraded."""

    previous: Lock | None = None
    parent: Lock | None = None
    upgrade: Upgrade = Upgrade()
    follow_parent: bool = True
    hints: Hints = field(default_factory=Hints)
    models: tuple[Model, ...] | None = None
    """Those for the new lock, which the solver only passes on. None keeps the last ones."""

    @property
    def differs(self) -> tuple[str, ...]:
        """Where the fork already went its own way."""
        return self.previous.parent.differs if self.previous and self.previous.parent else ()

    def pinned_base(self, reference: str) -> Base | None:
        follows = self.follow_parent and "base" not in self.differs
        locks = (self.parent, self.previous) if follows else (self.previous, self.parent)
        return next(
            (it.base for it in locks if it and it.base.reference == reference and it.base.digest), None
        )

    def pinned_model(self, name: str, request: ModelRequest) -> Model | None:
        """Find the entry whose commit or hash a model keeps."""
        own = None if self.upgrade.everything else self.previous
        follows = self.follow_parent and f"model {name}" not in self.differs
        locks = filter(None, (self.parent, own) if follows else (own, self.parent))
        entries = (it for lock in locks for it in lock.models if it.request == request.version)
        return None if self.upgrade.frees_model(name, request) else next(entries, None)

    def finished(self, spec: Spec, lock: Lock) -> Lock:
        """Give a lock its models, and its record of where it differs from the parent's."""
        kept = self.previous.models if self.previous else ()
        lock = lock.model_copy(update={"models": kept if self.models is None else self.models})
        lock = on_published(spec, lock) if spec.published else lock
        if spec.parent or spec.published:
            lock = lock.model_copy(update={"parent": self._parent_record(spec, lock)})
        return unless_the_same(lock, self.previous)

    def _parent_record(self, spec: Spec, lock: Lock) -> Parent:
        previous, parent = self.previous, self.parent
        differs = {change.name for change in _differences(lock, parent)} if parent else set()
        if previous and previous.parent and parent and not self.follow_parent:
            # What the fork has yet to take from its parent stays news.
            differs -= {change.name for change in _parent_changes(previous, parent)}
        ancestor = _shipped_ancestor(spec)
        return Parent(
            shipped_digest=spec_digest(ancestor) if ancestor else None,
            differs=tuple(sorted(differs)),
            image=spec.published.pin if spec.published else None,
        )


def kept_pins(start: Start, platform: str) -> KeptPins:
    upgrade, differs, follow_parent = start.upgrade, start.differs, start.follow_parent
    own = _stack(start.previous, platform) if not upgrade.everything else None
    inherited = _stack(start.parent, platform)
    # The last of these wins, except where the fork already went its own way.
    stacks = [stack for stack in ((own, inherited) if follow_parent else (inherited, own)) if stack]

    files = {name: file for stack in stacks for name, file in _packages(stack).items()}
    files |= {name: file for name, file in (_packages(own) if own else {}).items() if name in differs}
    files = {name: file for name, file in files.items() if not upgrade.frees(file)}
    runtime_differs = own and any(name in differs for name in wheels_named("cudart") | wheels_named("cublas"))
    leading = own if runtime_differs else (stacks[-1] if stacks else None)

    conda: list[CondaPackage] = []
    for role in ("python", "nvcc"):
        groups = [
            [each for each in (*stack.conda, *stack.build_conda) if each.role == role] for stack in stacks
        ]
        if own and any(each.key in differs for each in own.conda if each.role == role):
            groups.append([each for each in own.conda if each.role == role])
        if not upgrade.names(role):
            conda += next(filter(None, reversed(groups)), [])
    env = {it.name: it for stack in stacks for it in stack.conda_env}
    env |= {it.name: it for it in (own.conda_env if own else ()) if it.key in differs}
    conda += (it for it in env.values() if not upgrade.frees_conda(it))

    first = inherited if follow_parent else own
    return KeptPins(
        {name: file.version for name, file in files.items()},
        Version(leading.cuda) if leading and not upgrade.names("cuda") else None,
        first.wheels if first else (),
        tuple(conda),
        files,
    )


def _packages(stack: Stack) -> dict[str, Wheel | Source]:
    files: list[Wheel | Source] = [*stack.wheels, *stack.sources]
    return {file.name: file for file in files}


def _stack(lock: Lock | None, platform: str) -> Stack | None:
    """Find the stack whose pins a platform starts from. A new platform starts from another's versions."""
    if lock is None:
        return None
    other = next(iter(lock.platforms.values()))
    return lock.platforms.get(platform) or other.model_copy(update={"conda": (), "build_conda": ()})


@dataclass(frozen=True)
class Status:
    state: Literal["current", "missing", "stale", "parent-moved"]
    lock: Lock | None
    summary: str = ""
    changes: tuple[Change, ...] = ()
    """The parent's pins that `imgbuild lock` would take."""
    shipped_spec_changed: bool = False
    """Then the lock is stale through no edit of the user's."""
    only_models: bool = False
    """It is stale, and nothing needs solving."""

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"  {change}" for change in self.changes)])


def lock_status(spec: Spec) -> Status:
    digest = spec_digest(spec)
    lock = migrate_lock(found) if (found := existing_lock(spec)) else None
    if spec.stale_lock:
        return Status("stale", lock, str(stale_project(spec.stale_lock)))
    if lock is None:
        return Status("missing", None, f"{spec.name} has no lock")
    parent = existing_lock(spec.parent) if spec.parent else None
    changes = tuple(_parent_changes(lock, parent)) if parent and lock.parent else ()
    pin = spec.published.pin if spec.published else None
    if other := parent_change(lock.built_on, pin):
        return Status("stale", lock, f"the lock of {spec.name} is stale: it is for another parent", (other,))
    if parent and (other := parent_change(pin, parent.built_on)):
        changes = (other, *changes)
    would = "; locking again would change:" if changes else ""

    is_unlisted = any(unlisted_files(spec, stack) for stack in lock.platforms.values())
    has_removed = any(
        Target(platform, Version(lock.base.glibc), stack.python).removed(spec).keys() & stack.packages
        for platform, stack in lock.platforms.items()
    )
    if (
        lock.spec_digest != digest
        or set(lock.platforms) != set(spec.all_platforms)
        or is_unlisted
        or has_removed
    ):
        ancestor = _shipped_ancestor(spec)
        if ancestor and lock.parent and lock.parent.shipped_digest not in (None, spec_digest(ancestor)):
            summary = f"the parent of {spec.name} moved: the spec {ancestor.name} has changed{would}"
            return Status("stale", lock, summary, changes, shipped_spec_changed=True)
        moved = f", and its parent {spec.parent.name} moved{would}" if spec.parent and changes else ""
        return Status(
            "stale", lock, f"the lock of {spec.name} is stale: the spec has changed{moved}", changes
        )
    inherited = published_lock(spec.published).models if spec.published else ()
    own = (it for it in lock.models if it.name in spec.models or it not in inherited)
    locked = [(it.name, it.request, it.selection) for it in own]
    if locked != [(name, it.version, it.selection) for name, it in spec.models.items()]:
        summary = f"the lock of {spec.name} is stale: `models` has changed"
        return Status("stale", lock, summary, changes, only_models=not changes)
    if spec.parent and changes:
        summary = f"the parent of {spec.name} moved: {spec.parent.name} has other pins{would}"
        return Status("parent-moved", lock, summary, changes)
    return Status("current", lock, f"the lock of {spec.name} is current")


def stale_project(stale: StaleLock) -> Refused:
    return Refused(
        f"this lock is stale: {stale.reason}",
        f"Run `{stale.command}` in {stale.origin.file.parent}.",
        origin=stale.origin,
    )


def unlisted_files(spec: Spec, stack: Stack) -> list[tuple[Package, LockedFile]]:
    """List the files whose release has hashes in a project's file, and whose own is not among them."""
    locked: list[LockedFile] = [*stack.sources, *(it for it in stack.wheels if it.source != "placeholder")]
    files = {file.name: file for file in locked}
    return [
        (package, file)
        for package in (*spec.packages, *spec.constraints)
        if package.hashes and (file := files.get(package.name)) and file.sha256 not in package.hashes
        if Requirement(package.requirement).specifier.contains(file.version, prereleases=True)
    ]


def _shipped_ancestor(spec: Spec) -> Spec | None:
    """Return the nearest ancestor that an upgrade of imgbuild could change under a user's fork."""
    ancestor: Spec | None = spec
    while ancestor and not ancestor.path.is_relative_to(shipped("images")):
        ancestor = ancestor.parent
    return None if ancestor is spec else ancestor


def _parent_changes(lock: Lock, parent: Lock) -> list[Change]:
    """List where the fork differs from its parent now, and did not when it was locked."""
    known = lock.parent.differs if lock.parent else ()
    return [change for change in _differences(lock, parent) if change.name not in known]


def _differences(lock: Lock, parent: Lock) -> list[Change]:
    changes = []
    # A parent that was locked with no registry in reach pins no digest, and so asks for none.
    if parent.base.digest or parent.base.reference != lock.base.reference:
        changes.append(base_change(lock.base, parent.base))
    for platform in sorted(lock.platforms.keys() & parent.platforms.keys()):
        own = files_by_name(lock.platforms[platform])
        theirs = files_by_name(parent.platforms[platform])
        changes += [file_change(name, own.get(name), theirs[name]) for name in sorted(theirs)]
    changes += model_changes(
        (it for it in lock.models if it.name in {m.name for m in parent.models}), parent.models
    )
    return list(dict.fromkeys(filter(None, changes)))
