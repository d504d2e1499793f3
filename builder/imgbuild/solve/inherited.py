"""Solving on a published parent, whose GPU stack stays and whose files need not be at hand."""

import hashlib
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.check.nvidia import is_from_the_toolkit, library_of_wheel
from imgbuild.errors import Refused
from imgbuild.fetch.download import metadata_wheel
from imgbuild.fetch.indexes import index_for
from imgbuild.lock import Lock, Source, Stack, Wheel, published_lock, replaced_parts, with_nested
from imgbuild.solve.index import PackageIndex
from imgbuild.spec.model import Package, Published, Spec


class ReplacesTheStack(Refused):
    pass


def with_stand_ins(spec: Spec, platform: str, index: PackageIndex, folder: Path) -> Spec:
    """Give uv a wheel of metadata alone for each of the parent's packages that the indexes here lack."""
    if not spec.published:
        return spec
    parent, theirs = spec.published, published_lock(spec.published).platforms[platform]
    ranges = (*spec.packages, *spec.constraints, *spec.overrides)
    kept: list[Wheel | Source] = [
        *(it for it in theirs.wheels if it.source != "placeholder"),
        *theirs.sources,
    ]
    kept = [
        file
        for file in kept
        if not is_from_the_toolkit(file.name)
        and all(_admits(it, file) for it in ranges if it.name == file.name)
    ]
    sought = {
        it.name: it
        for it in kept
        if isinstance(it, Wheel) and it.source == "index" and not _is_private(spec, it.name)
    }
    index.prefetch(sought)
    listed = {
        name
        for name, wheel in sought.items()
        if any(
            it.filename == wheel.filename and it.sha256 in (None, wheel.sha256) for it in index.files(name)
        )
    }
    stand_ins = []
    for file in (it for it in kept if it.name not in listed):
        filename, content = _stand_in(parent, platform, file)
        (folder / filename).write_bytes(content)
        stand_ins.append(Package(file.name, file.name, parent.origin, folder / filename, is_direct=False))
    return replace(spec, packages=(*stand_ins, *spec.packages))


def _admits(entry: Package, file: Wheel | Source) -> bool:
    specifier = Requirement(entry.requirement).specifier
    return not (entry.wheel or entry.address) and specifier.contains(file.version, prereleases=True)


def _is_private(spec: Spec, name: str) -> bool:
    """Tell whether only the parent knows the index that a package must come from."""
    patterns = spec.published.private if spec.published else ()
    return any(fnmatchcase(name, it) for it in patterns) and not index_for(name, spec.indexes)


def _stand_in(parent: Published, platform: str, file: Wheel | Source) -> tuple[str, bytes]:
    installed = (
        it for it in parent.inventories[platform]["wheels"] if canonicalize_name(it["name"]) == file.name
    )
    requires = [" ".join(line.split()) for it in installed for line in it.get("requires", ())]
    extras = sorted(set(re.findall(r"""extra *== *["']([^"']+)""", " ".join(requires))))
    fields = [*(f"Requires-Dist: {it}" for it in requires), *(f"Provides-Extra: {it}" for it in extras)]
    return metadata_wheel(file.name, file.version, fields)


def unpinned(spec: Spec) -> Spec:
    """Free the parent's GPU stack, to find out what a spec would do to it."""
    assert spec.published
    origin, stacks = spec.published.origin, published_lock(spec.published).platforms.values()
    held = {wheel.name for stack in stacks for wheel in stack.wheels if wheel.role != "other"}
    return replace(
        spec,
        cuda=None if spec.origin("cuda") == origin else spec.cuda,
        cudnn=None if spec.origin("cudnn") == origin else spec.cudnn,
        constraints=tuple(it for it in spec.constraints if it.origin != origin or it.name not in held),
    )


def on_published(spec: Spec, lock: Lock) -> Lock:
    """Put the parent's own entries into a lock, or refuse one that cannot be built on it."""
    assert spec.published
    parent = published_lock(spec.published)
    stacks = {name: _on_stack(spec, name, it, parent.platforms[name]) for name, it in lock.platforms.items()}
    models = [it for it in parent.models if it.name not in spec.models]
    models += [it for it in lock.models if it.name in spec.models]
    return lock.model_copy(update={"platforms": stacks, "models": tuple(models)})


def _on_stack(spec: Spec, platform: str, stack: Stack, theirs: Stack) -> Stack:
    parent = spec.published
    assert parent
    solved: list[Wheel | Source] = [*stack.wheels, *stack.sources]
    files = {it.name: it for it in solved}

    def stands_in(file: Wheel | Source) -> bool:
        return files[file.name].sha256 == hashlib.sha256(_stand_in(parent, platform, file)[1]).hexdigest()

    def is_kept(file: Wheel | Source) -> bool:
        return file.name in files and (files[file.name].sha256 == file.sha256 or stands_in(file))

    wheels, sources = list(filter(is_kept, theirs.wheels)), list(filter(is_kept, theirs.sources))
    kept = {it.name: it for it in wheels} | {it.name: it for it in sources}
    roles = {it.role for it in theirs.conda} - {"env"}
    new = stack.model_copy(
        update={
            "wheels": (*wheels, *(it for it in stack.wheels if it.name not in kept)),
            "sources": (*sources, *(it for it in stack.sources if it.name not in kept)),
            "conda": (
                *(it for it in theirs.conda if it.role in roles),
                *(it for it in stack.conda if it.role not in roles),
            ),
            "system": tuple(sorted({*stack.system, *theirs.system})),
            "interfaces": tuple(sorted({*stack.interfaces, *theirs.interfaces})),
            "gpus": tuple(it for it in stack.gpus if it in theirs.gpus),
            "driver": max(stack.driver, theirs.driver, key=Version),
        }
    )
    if changes := replaced_parts(theirs, new):
        changes = [it for it in changes if not library_of_wheel(it.name)] or changes
        raise ReplacesTheStack(
            "\n  ".join(
                [f"{spec.name} would replace a part of {parent.pin.reference} that a child must keep:"]
                + [str(it).strip() for it in changes]
            ),
            "The parent's layers would still hold the old copy, and nobody has approved the new stack.\n"
            "Choose releases that fit the parent's, or extend an image that has these.",
            origin=parent.origin,
        )
    for file in (it for it in solved if it.name not in kept):
        if _is_private(spec, file.name) and "index" in (
            getattr(file, "source", ""),
            getattr(file, "kind", ""),
        ):
            raise Refused(
                f"{parent.pin.reference} takes {file.name} from an index of its own, whose address it keeps",
                f"Ask its publisher for that, and add `indexes: {{{file.name}: ADDRESS}}`.",
                origin=parent.origin,
            )
        shared = (
            [name for it in with_nested([file]) for name in it.shares] if isinstance(file, Source) else []
        )
        if lacking := [name for name in shared if name in kept and stands_in(kept[name])]:
            raise Refused(
                f"{file.name} is built against {lacking[0]}, which only the parent's image has",
                f"Name the wheel of {lacking[0]} in `packages`, or its index in `indexes`.",
                origin=parent.origin,
            )
    return new
