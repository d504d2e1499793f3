"""Wheels that hold only a source's metadata. With them uv resolves sources, and never has to build one."""

from collections.abc import Collection, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgbuild.errors import Refused
from imgbuild.fetch.placeholders import metadata_wheel
from imgbuild.solve.sources.candidates import Candidate


def write_stand_in(folder: Path, name: str, version: str, fields: Collection[str] = ()) -> Path:
    filename, content = metadata_wheel(name, version, fields)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / filename).write_bytes(content)
    return folder / filename


def stand_in_fields(candidate: Candidate, placed: Collection[str]) -> list[str]:
    """List the fields of a source's stand-in. `placed` are the packages whose place the spec names."""
    assert candidate.metadata
    metadata, added = candidate.metadata, [*candidate.recipe.adds, *["torch"] * candidate.needs_torch]
    fields = [f"Requires-Python: {metadata.python}"] if metadata.python else []
    fields += [f"Provides-Extra: {extra}" for extra in metadata.extras]
    fields += [f"Requires-Dist: {line}" for line in (*_without_addresses(candidate, placed), *added)]
    return [" ".join(field.split()) for field in fields]


def _without_addresses(candidate: Candidate, placed: Collection[str]) -> Iterator[str]:
    """uv would fetch an address itself, and the lock could not say where the package came from."""
    assert candidate.metadata
    for line in candidate.metadata.requires:
        try:
            need = Requirement(line)
        except InvalidRequirement:
            # uv mends the usual slips in a version range.
            yield from [] if "@" in line else [line]
            continue
        if need.url and canonicalize_name(need.name) not in placed:
            if "extra" not in str(need.marker):
                raise Refused(
                    f"{candidate.source.name} requires {need.name} from an address, which the spec must name",
                    f"Add to `packages`: {need.name} @ {need.url}",
                )
            yield f"{need.name}<0 ; {need.marker}"
        else:
            need.url = None
            yield str(need)
