"""Where a locked file may be found. A lock holds no address, so this is decided at fetch time."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.channel import ToolPackage, channel_index
from imgbuild.fetch.listing import index_for, local_path
from imgbuild.fetch.more_indexes import Listings, page_of, read_index, searched_indexes
from imgbuild.fetch.placeholders import placeholder_wheel
from imgbuild.fetch.places import address_of, take
from imgbuild.fetch.transfer import Transfer, WrongHash
from imgbuild.files import write_atomic
from imgbuild.lock.model import CondaPackage, LockedFile, Source, Wheel
from imgbuild.net.credentials import redact
from imgbuild.spec.model import MoreIndex, Spec


def obtain(transfer: Transfer, spec: Spec | None, offline: bool) -> None:
    file = transfer.file
    if isinstance(file, CondaPackage | ToolPackage):
        channel = channel_index().url
        if offline and not channel.startswith("file:"):
            raise _not_offline(file, spec)
        transfer.run(f"{channel.rstrip('/')}/{file.subdir}/{file.filename}")
    elif isinstance(file, Wheel) and file.source == "placeholder":
        _write_placeholder(file, transfer.path)
    elif isinstance(file, Wheel) and file.source == "local":
        transfer.run(_local_wheel(file, spec).as_uri())
    elif (isinstance(file, Source) and file.address) or (isinstance(file, Wheel) and file.source == "url"):
        address = address_of(file, spec)
        if offline and not (address.start or address.location.startswith("file:")):
            raise _not_offline(file, spec)
        take(transfer, address)
    else:
        _search_indexes(transfer, spec, offline)


def _write_placeholder(file: Wheel, path: Path) -> None:
    _, content = placeholder_wheel(file.name, file.version)
    if (found := hashlib.sha256(content).hexdigest()) != file.sha256:
        raise WrongHash(file, "imgbuild's own placeholder", found)
    write_atomic(path, content)


def _local_wheel(file: Wheel, spec: Spec | None) -> Path:
    for package in spec.packages if spec else ():
        if package.wheel and package.wheel.name == file.filename:
            return package.wheel
    raise Refused(
        f"the lock has the local wheel {file.filename}, which the spec does not name",
        "Run `imgbuild lock` to bring the lock up to date.",
    )


def _search_indexes(transfer: Transfer, spec: Spec | None, offline: bool) -> None:
    """Fetch the file from the first source that has it. A server's fault ends the search.

    The hash says which build is meant, so any source that has that one will do.
    """
    file, searched = transfer.file, []
    other_builds: dict[str, WrongHash] = {}
    for index in _indexes(transfer, spec, offline):
        searched.append(page := page_of(index, file.name))
        try:
            if _take_from(index, transfer, offline):
                return
        except WrongHash as error:
            other_builds[page] = error
        except SurroundingsError as error:
            if file.filename in error.message:
                raise
            raise SurroundingsError(f"{file.filename}: {error.message}", error.remedy) from None

    if offline:
        raise _not_offline(file, spec)
    if other_builds:
        # A folder's own build under the same name explains less than a server's.
        raise other_builds[min(other_builds, key=lambda page: page.startswith("file:"))]
    raise SurroundingsError(
        "\n  ".join([f"no index has {file.filename}; these were searched:", *map(redact, searched)]),
        "Name the index that has it under `indexes` or in your pip configuration, "
        f"or run `imgbuild lock --upgrade-package {file.name}`.",
    )


def _take_from(index: MoreIndex, transfer: Transfer, offline: bool) -> bool:
    file = transfer.file
    listed_files = [
        listed
        for listed in read_index(index, file.name, transfer.client, transfer.settings)
        if listed.sha256 == file.sha256 or listed.filename == file.filename
        if (local_path(listed.url).is_file() if listed.url.startswith("file:") else not offline)
    ]
    if not listed_files:
        return False
    listed = min(listed_files, key=lambda listed: (listed.sha256 != file.sha256, listed.sha256 is not None))
    if listed.sha256 and listed.sha256 != file.sha256:
        raise WrongHash(file, listed.url, listed.sha256)
    transfer.run(listed.url)
    return True


def _indexes(transfer: Transfer, spec: Spec | None, offline: bool) -> Iterator[MoreIndex]:
    """Yield the places to look. Folders cost no traffic, so they go first, and the default index last."""
    settings, file = transfer.settings, transfer.file
    chosen = index_for(file.name, spec.indexes) if spec else None
    kind = file.kind if isinstance(file, Source) else file.source if isinstance(file, Wheel) else ""
    own = [MoreIndex(chosen, "links" if kind == "page" else "first")] if chosen else searched_indexes(spec)
    users = [MoreIndex(it.url, "links") for it in settings.find_links]
    users += (
        []
        if settings.no_index
        else [MoreIndex(it.url, "first") for it in (*settings.extras, settings.default)]
    )
    yield from (it for it in (*own, *users) if it.url.startswith("file:"))
    if offline:
        return
    yield from (it for it in own if not it.url.startswith("file:"))
    # Such a package may be private, so no other index hears its name.
    is_private = chosen or (spec and Listings(spec, settings).is_confined(file.name))
    yield from (
        it for it in users if not it.url.startswith("file:") and (it.role == "links" or not is_private)
    )


def _not_offline(file: LockedFile, spec: Spec | None) -> SurroundingsError:
    return SurroundingsError(
        f"{file.filename} is not in the cache, and --offline forbids fetching it",
        f"Run `imgbuild fetch {spec.name if spec else 'SPEC'}` where there is a network.",
    )
