"""Whether a lock is still what its spec and its parent say. Nothing here uses the network."""

from dataclasses import dataclass
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.errors import Refused
from imgbuild.lock import Change, base_change, file_change, files_by_name
from imgbuild.lock.digest import spec_digest
from imgbuild.lock.model import Lock, LockedFile, Stack
from imgbuild.lock.text import existing_lock
from imgbuild.paths import shipped
from imgbuild.solve.index.target import Target
from imgbuild.spec.model import Package, Spec, StaleLock


@dataclass(frozen=True)
class Status:
    state: Literal["current", "missing", "stale", "parent-moved"]
    lock: Lock | None
    summary: str = ""
    changes: tuple[Change, ...] = ()
    """The parent's pins that `imgbuild lock` would take."""
    shipped_spec_changed: bool = False
    """Then the lock is stale through no edit of the user's."""

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"  {change}" for change in self.changes)])


def lock_status(spec: Spec) -> Status:
    digest = spec_digest(spec)
    lock = existing_lock(spec)
    if spec.stale_lock:
        return Status("stale", lock, str(stale_project(spec.stale_lock)))
    if lock is None:
        return Status("missing", None, f"{spec.name} has no lock")
    parent = existing_lock(spec.parent) if spec.parent else None
    changes = tuple(parent_changes(lock, parent)) if parent and lock.parent else ()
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
        ancestor = shipped_ancestor(spec)
        if ancestor and lock.parent and lock.parent.shipped_digest not in (None, spec_digest(ancestor)):
            summary = f"the parent of {spec.name} moved: the spec {ancestor.name} has changed{would}"
            return Status("stale", lock, summary, changes, shipped_spec_changed=True)
        moved = f", and its parent {spec.parent.name} moved{would}" if spec.parent and changes else ""
        return Status(
            "stale", lock, f"the lock of {spec.name} is stale: the spec has changed{moved}", changes
        )
    if spec.parent and changes:
        summary = f"the parent of {spec.name} moved: {spec.parent.name} has other pins{would}"
        return Status("parent-moved", lock, summary, changes)
    return Status("current", lock, f"the lock of {spec.name} is current")


def stale_project(stale: StaleLock) -> Refused:
    return Refused(
        f"{stale.origin}: this lock is stale: {stale.reason}",
        f"Run `{stale.command}` in {stale.origin.file.parent}.",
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


def shipped_ancestor(spec: Spec) -> Spec | None:
    """Return the nearest ancestor that an upgrade of imgbuild could change under a user's fork."""
    ancestor: Spec | None = spec
    while ancestor and not ancestor.path.is_relative_to(shipped("images")):
        ancestor = ancestor.parent
    return None if ancestor is spec else ancestor


def parent_changes(lock: Lock, parent: Lock) -> list[Change]:
    """List where the fork differs from its parent now, and did not when it was locked."""
    known = lock.parent.differs if lock.parent else ()
    return [change for change in differences(lock, parent) if change.name not in known]


def differences(lock: Lock, parent: Lock) -> list[Change]:
    changes = []
    # A parent that was locked with no registry in reach pins no digest, and so asks for none.
    if parent.base.digest or parent.base.reference != lock.base.reference:
        changes.append(base_change(lock.base, parent.base))
    for platform in sorted(lock.platforms.keys() & parent.platforms.keys()):
        own = files_by_name(lock.platforms[platform])
        theirs = files_by_name(parent.platforms[platform])
        changes += [file_change(name, own.get(name), theirs[name]) for name in sorted(theirs)]
    return list(dict.fromkeys(filter(None, changes)))
