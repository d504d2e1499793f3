"""Where a locked file may be found. A lock holds no address, so this is decided at fetch time."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.channel import ToolPackage, channel_index
from imgbuild.fetch.listing import index_for, local_path, project_page, read_page
from imgbuild.fetch.more_indexes import page_of, searched_indexes
from imgbuild.fetch.placeholders import placeholder_wheel
from imgbuild.fetch.places import address_of, take
from imgbuild.fetch.transfer import DiskFull, Transfer, WrongHash
from imgbuild.files import write_atomic
from imgbuild.lock.model import CondaPackage, LockedFile, Source, Wheel
from imgbuild.net.credentials import redact
from imgbuild.spec.model import Spec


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
    """Fetch the file from the first source that has it.

    The hash says which build is meant, so any source that has that one will do.
    """
    file = transfer.file
    pages = [page for page in _pages(transfer, spec) if page.startswith("file:") or not offline]
    own = (*(spec.indexes.values() if spec else ()), *(index.url for index in searched_indexes(spec)))
    failures: list[tuple[str, SurroundingsError]] = []
    # Folders cost no traffic, so they go first.
    for page in sorted(pages, key=lambda page: not page.startswith("file:")):
        try:
            if _take_from(page, transfer, offline, any(page.startswith(url.rstrip("/")) for url in own)):
                return
        except DiskFull:
            raise
        except SurroundingsError as error:
            failures.append((page, error))

    if offline:
        raise _not_offline(file, spec)
    if failures:
        # A folder's own build under the same name explains less than what happened on the network.
        _, failure = min(failures, key=lambda f: (f[0].startswith("file:"), not isinstance(f[1], WrongHash)))
        named = failure.message if file.filename in failure.message else f"{file.filename}: {failure.message}"
        raise SurroundingsError(named, failure.remedy)
    raise SurroundingsError(
        "\n  ".join([f"no index has {file.filename}; these were searched:", *map(redact, pages)]),
        "Name the index that has it under `indexes` or in your pip configuration, "
        f"or run `imgbuild lock --upgrade-package {file.name}`.",
    )


def _take_from(page: str, transfer: Transfer, offline: bool, named: bool) -> bool:
    file = transfer.file
    listed_files = [
        listed
        for listed in read_page(page, transfer.client, transfer.settings, named=named)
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


def _pages(transfer: Transfer, spec: Spec | None) -> Iterator[str]:
    settings, name = transfer.settings, transfer.file.name
    chosen = index_for(name, spec.indexes) if spec else None
    if chosen:
        file = transfer.file
        kind = file.kind if isinstance(file, Source) else file.source if isinstance(file, Wheel) else ""
        yield chosen if kind == "page" else project_page(chosen, name)
    else:
        yield from (page_of(index, name) for index in searched_indexes(spec))
    # A package with an index of its own may be private, so no other server hears its name.
    for index in () if settings.no_index else (*settings.extras, settings.default):
        if index.is_local or not chosen:
            yield project_page(index.url, name)
    yield from (links.url for links in settings.find_links)


def _not_offline(file: LockedFile, spec: Spec | None) -> SurroundingsError:
    return SurroundingsError(
        f"{file.filename} is not in the cache, and --offline forbids fetching it",
        f"Run `imgbuild fetch {spec.name if spec else 'SPEC'}` where there is a network.",
    )
