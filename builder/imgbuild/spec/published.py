"""A parent that is a published image: what it passes on, and where the cache keeps that.

Nothing here uses the network. `publish/parents.py` fills the cache.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import AfterValidator, BaseModel, ValidationError

from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.files import MALFORMED, Json, sha256_of, write_atomic
from imgbuild.spec import values
from imgbuild.spec.model import Exemption, Healthcheck, Origin, Package, Pin, Published, Spec

_RANGES = ("packages", "constraints", "overrides")


def _plain(text: str) -> str:
    if Requirement(text).url or not text.isprintable():
        raise ValueError("not a name and a range")
    return text


_Requirements = tuple[Annotated[str, AfterValidator(_plain)], ...]


class Rules(BaseModel):
    """The keys that a spec passes on. They hold no path and no address, which may hold a token."""

    packages: _Requirements = ()
    constraints: _Requirements = ()
    overrides: _Requirements = ()
    indirect: tuple[str, ...] = ()
    no_deps: tuple[str, ...] = ()
    """These two name entries of `packages`."""
    private: tuple[str, ...] = ()
    """The patterns under `indexes`."""

    description: str = ""
    base: str = ""
    python: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    flavor: Literal["runtime", "devel"] = "runtime"
    libraries: tuple[str, ...] | None = None
    as_of: Annotated[str, AfterValidator(values.day)] | None = None
    apt: tuple[str, ...] = ()
    omit: tuple[str, ...] = ()
    conda: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    tested_on: tuple[str, ...] = ()
    driver: str | None = None
    platforms: tuple[str, ...] = ()
    library_paths: tuple[str, ...] = ()
    user: str | None = None
    workdir: str | None = None
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    healthcheck: Healthcheck | None = None
    probes: dict[str, str] = {}
    service_probes: dict[str, str] = {}
    imports: tuple[str, ...] = ()
    accept: dict[str, str] = {}
    vulnerability_gate: Annotated[str, AfterValidator(values.severity)] = "none"
    vulnerability_exceptions: dict[str, Exemption] = {}


_AS_THEY_ARE = [key for key in Rules.model_fields if key in Spec.__annotations__ and key not in _RANGES]


def rules_of(spec: Spec, names: Mapping[str, str]) -> Rules:
    """`names` has the name of each package that is only an address, by that address's digest."""

    def named(package: Package) -> Package:
        if not package.address:
            return package
        requirement = Requirement(package.requirement)
        requirement.name = names.get(package.address.digest, package.name)
        return replace(package, name=requirement.name, requirement=str(requirement))

    packages = list(map(named, spec.packages))
    return Rules(
        packages=tuple(it.requirement for it in packages),
        constraints=tuple(it.requirement for it in spec.constraints),
        overrides=tuple(it.requirement for it in spec.overrides),
        indirect=tuple(it.name for it in packages if not it.is_direct),
        no_deps=tuple(it.name for it in packages if it.no_deps),
        private=(*(spec.published.private if spec.published else ()), *spec.indexes),
        **{key: getattr(spec, key) for key in _AS_THEY_ARE},
    )


class Heritage(BaseModel):
    """All that a child needs of a published image until it is built."""

    pin: Pin
    rules: Rules
    lock: str
    configs: dict[str, Json]
    inventories: dict[str, Json]
    """Both are by platform, and have those that were published."""

    def spec(self, child: Spec, origin: Origin) -> Spec:
        """Give an empty spec what it inherits. Each value counts as typed on the line of `extends`."""
        rules = self.rules

        def entry(text: str) -> Package:
            name = canonicalize_name(Requirement(text).name)
            return Package(name, text, origin, is_direct=name not in rules.indirect)

        keys: dict[str, Any] = {key: getattr(rules, key) for key in _AS_THEY_ARE}
        keys |= {key: tuple(map(entry, getattr(rules, key))) for key in _RANGES}
        keys["packages"] = tuple(replace(it, no_deps=it.name in rules.no_deps) for it in keys["packages"])
        parcel = _cached(self.pin).with_suffix(".zip")
        published = Published(
            self.pin,
            self.lock,
            self.configs,
            self.inventories,
            rules.private,
            origin,
            parcel if parcel.exists() else None,
            rules.apt,
        )
        return replace(child, published=published, origins=dict.fromkeys(keys, origin), **keys)

    def keep(self, parcel: bytes, key: Path | None) -> None:
        """`key` is the one that its signature was checked with."""
        if parcel:
            write_atomic(_cached(self.pin).with_suffix(".zip"), parcel)
        write_atomic(_cached(self.pin, key), sealed(self.model_dump(mode="json")))


class Wanted(NamedTuple):
    """An `extends` that names a published image."""

    reference: str
    key: Path | None
    chain: tuple[Path, ...]
    """From the spec that is being loaded to the one that has this line."""

    @property
    def pins(self) -> list[Pin]:
        """Return what the locks of those specs have pinned for it."""
        found = []
        for path in self.chain:
            with suppress(OSError, *MALFORMED):
                found.append(Pin(**json.loads(path.with_suffix(".lock").read_bytes())["parent"]["image"]))
        return [pin for pin in found if pin.reference == self.reference]


def is_reference(text: str) -> bool:
    """Tell a published image from a spec's name or path, and from what only `base` takes."""
    is_foreign = re.match(r"localhost/|(.*/)?(nvidia/cuda|pytorch/pytorch|library/[^/]+)[:@]", text)
    return bool(re.fullmatch(r".+/[^/]*[:@].*(?<!\.yaml)(?<!\.yml)", text.lower())) and not is_foreign


def recall_parent(pin: Pin, key: Path | None) -> Heritage | None:
    with suppress(ValidationError):
        return Heritage.model_validate(read_sealed(_cached(pin, key)))
    return None


def cached_parent(wanted: Wanted) -> Heritage:
    if wanted.pins and (found := recall_parent(wanted.pins[0], wanted.key)):
        return found
    raise SurroundingsError(
        f"the parent {wanted.reference} is not in the cache",
        f"Run `imgbuild fetch {wanted.chain[0].stem}` with the network first.",
    )


def _cached(pin: Pin, key: Path | None = None) -> Path:
    name = f"1 {pin} {pin.documents} {sha256_of(key) if key else ''}"
    return Folder.PARENTS.path() / f"{hashlib.sha256(name.encode()).hexdigest()}.json"
