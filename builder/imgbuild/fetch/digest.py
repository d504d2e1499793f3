"""The digest of what a lock was solved for."""

import hashlib
import json
import re
from collections.abc import Iterator

from packaging.requirements import Requirement

from imgbuild.check.nvidia import BY_NAME, DEFAULT_LIBRARIES
from imgbuild.errors import BadInput
from imgbuild.fetch.folders import local_sha256
from imgbuild.fetch.recipes import PACING
from imgbuild.host.files import sha256_of
from imgbuild.spec.conda import match_spec
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.model import MoreIndex, SourceSettings, Spec


def spec_digest(spec: Spec) -> str:
    architectures(spec, "tested_on")
    # Unset keys are left out, so that a key added by a later imgbuild makes no lock stale.
    keys = {key: value for key, value in solving_keys(spec).items() if value or key == "libraries"}
    return "sha256:" + hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()


def solving_keys(spec: Spec) -> dict[str, object]:
    """Return the keys that affect solving, by meaning: order, spelling and paths do not count."""
    return {
        "base": spec.base,
        "python": spec.python,
        "cuda": spec.cuda,
        "cudnn": spec.cudnn,
        "flavor": spec.flavor,
        "libraries": None if spec.libraries is None else named_libraries(spec),
        "packages": sorted({_requirement(package.requirement) for package in spec.packages}),
        "constraints": sorted({_requirement(package.requirement) for package in spec.constraints}),
        "overrides": sorted({_requirement(package.requirement) for package in spec.overrides}),
        "as_of": spec.as_of,
        "wheels": sorted(_places(spec)),
        "source": {name: _source_key(entry) for name, entry in spec.source.items()},
        "indexes": {pattern: url.rstrip("/") for pattern, url in spec.indexes.items()},
        "more_indexes": [_index_key(index) for index in spec.more_indexes],
        "conda": sorted({match_spec(entry).to_canonical_string() for entry in spec.conda}),
        "no_deps": sorted({package.name for package in spec.packages if package.no_deps}),
        "cutoffs": spec.cutoffs,
        # A lock's routes follow from its hashes, and `indexes` has those of the default platform.
        "routes": sorted(
            f"{it.name} {it.platform} {it.url.rstrip('/')}"
            for it in spec.routes
            if not it.hashes and it.platform in spec.all_platforms and it.url != spec.indexes.get(it.name, "")
        ),
        "gpus": architectures(spec, "gpus"),
        "driver": spec.driver,
        "platforms": sorted(spec.platforms),
    }


def _places(spec: Spec) -> Iterator[str]:
    """Name each package that is on no index: by its address, and by its bytes if those are local."""
    for package in spec.packages:
        if package.wheel:
            yield sha256_of(package.wheel)
        elif address := package.address:
            yield address.digest + (local_sha256(address) if address.start else "")


def _index_key(index: MoreIndex) -> str:
    """A folder counts by its name alone, since its path differs between checkouts."""
    url = index.url.rstrip("/")
    return f"{index.role} {url.rpartition('/')[2] if url.startswith('file:') else url}"


def _source_key(entry: SourceSettings) -> list[object]:
    env = {name: value for name, value in entry.env.items() if name not in PACING}
    return [env, sorted(entry.apt), sorted(map(_requirement, entry.requires)), entry.cuda]


def named_libraries(spec: Spec) -> list[str]:
    """List the spec's `libraries` under their usual names."""
    if spec.libraries is None:
        return list(DEFAULT_LIBRARIES)
    bare = (re.sub(r"^(lib|nvidia[-_])?(cuda[-_])?|[-_]cu\d+$", "", name.lower()) for name in spec.libraries)
    return sorted({BY_NAME[name].name if name in BY_NAME else name for name in bare})


def architectures(spec: Spec, key: str) -> list[str]:
    try:
        return sorted({gpu_architecture(name) for name in getattr(spec, key)})
    except BadInput as error:
        raise BadInput(error.cause, error.remedy, origin=spec.origin(key)) from None


def _requirement(text: str) -> str:
    """Spell a requirement for the digest.

    Spelt out here, because how packaging prints a requirement has changed between its releases.
    """
    requirement = Requirement(text)
    parts = [requirement.name, *sorted(requirement.extras), *sorted(map(str, requirement.specifier))]
    return " ".join([*parts, "".join(text.partition(";")[2].split()).replace("'", '"')]).strip()
