"""What differs between two locks."""

from dataclasses import dataclass

from imgbuild.lock.model import Base, CondaPackage, Lock, LockedFile, Source, Stack, Wheel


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
    changes = [change] if (change := base_change(old.base, new.base)) else []
    for platform in dict.fromkeys([*old.platforms, *new.platforms]):
        before, after = old.platforms.get(platform), new.platforms.get(platform)
        if before is None or after is None:
            changes.append(Change("platform", platform if before else None, platform if after else None))
            continue
        suffix = f" ({platform})" if len(new.platforms) > 1 else ""
        changes += [Change(each.name + suffix, each.old, each.new) for each in stack_changes(before, after)]
    return changes


def base_change(old: Base, new: Base) -> Change | None:
    before, after = (f"{base.reference} ({(base.digest or 'no digest')[:19]})" for base in (old, new))
    return Change("base", before, after) if before != after else None


def stack_changes(old: Stack, new: Stack) -> list[Change]:
    headline = (
        ("CUDA", old.cuda, new.cuda),
        ("cuDNN", old.cudnn, new.cudnn),
        ("Python", old.python, new.python),
    )
    changes = [Change(*row) for row in headline if row[1] != row[2]]
    before, after = files_by_name(old), files_by_name(new)
    for name in sorted(before | after):
        if change := file_change(name, before.get(name), after.get(name)):
            changes.append(change)
    return changes


def files_by_name(stack: Stack) -> dict[str, Wheel | Source | CondaPackage]:
    """Index a stack's files by name.

    conda's packages get a prefix, because a wheel may have the same name.
    """
    return {("conda." if isinstance(file, CondaPackage) else "") + file.name: file for file in stack.files}


def file_change(name: str, old: LockedFile | None, new: LockedFile | None) -> Change | None:
    if old is None or new is None or old.version != new.version:
        return Change(name, old.version if old else None, new.version if new else None)
    if old.sha256 != new.sha256:
        return Change(name, _with_hash(old), _with_hash(new))
    return None


def _with_hash(file: LockedFile) -> str:
    commit = file.commit if isinstance(file, Source) else ""
    return f"{file.version} ({(commit or file.sha256)[:8]})"
