"""Reads a published image as a parent: it is verified, and its attachments become what a child inherits."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from packageurl import PackageURL
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imgbuild.check.nvidia import is_from_the_toolkit, library_of_wheel
from imgbuild.context import Context
from imgbuild.errors import Refused
from imgbuild.fetch.rules import PROJECTS
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.host.progress import say, warn
from imgbuild.lock import dump_lock
from imgbuild.oci.model import Image, digest_of
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.publish.attachments import (
    INVENTORY,
    LOCK,
    RELEASE,
    SBOM,
    SUMMARY,
    Attachments,
    fetch_parcel,
    read_attachments,
)
from imgbuild.publish.history import records_of
from imgbuild.publish.references import find_images
from imgbuild.publish.signing import Trust
from imgbuild.publish.verifying import release_checks
from imgbuild.solve.target import minor_of
from imgbuild.spec.model import Pin
from imgbuild.spec.published import Heritage, Rules, Wanted, recall_parent


@dataclass
class Parents:
    """Finds the published parents of the specs that a command loads."""

    context: Context
    trust: Trust | None = None
    is_locking: bool = False
    """Then a fork takes the pin of the spec that has the `extends`, as it takes its parent's other pins."""
    following: Collection[Path] = ()
    """The specs that take what their tag names now."""
    _found: dict[object, Heritage] = field(default_factory=dict)

    def __call__(self, wanted: Wanted) -> Heritage:
        pins = [] if wanted.chain[-1] in self.following else wanted.pins
        pin = pins[-1 if self.is_locking else 0] if pins else None
        if pin and not self.trust and (cached := recall_parent(pin, wanted.key)):
            return cached
        if (key := (wanted.reference, pin, wanted.key)) not in self._found:
            self._found[key] = self._fetch(wanted, pin)
        return self._found[key]

    def _fetch(self, wanted: Wanted, pin: Pin | None) -> Heritage:
        """What is pinned has passed its checks once, and so needs only its signature."""
        reference = Reference.parse(wanted.reference)
        trust = Trust(str(wanted.key)) if wanted.key else self.trust
        with self.context.repository(reference) as repository:
            top, images = find_images(repository, reference.with_digest(pin.digest) if pin else reference)
            platforms = [read_published(repository, it, trust, top.digest) for it in images]
            if not trust and not any(it.kinds for it in platforms):
                raise Refused(
                    f"{reference} has none of imgbuild's attachments, so it cannot be extended",
                    "Another tool's image goes in `base`. "
                    "A plain copy of imgbuild's loses them: use `oras cp -r`.",
                )
            warnings = []
            for item in platforms:
                checks = release_checks(repository, item, top.digest, trust)
                for check in (it for it in checks if not pin or it.id == "signature"):
                    if check.status == "failed":
                        raise Refused(f"cannot extend {reference}: {check.summary}", check.remedy)
                    warnings += [check.summary] if check.status == "warning" else []
            parcel = fetch_parcel(repository, self.context.store, images[0])

        first, records = platforms[0], records_of(platforms[0])
        if INVENTORY in first.kinds and not records:
            raise Refused(f"{reference} is only a candidate", "Extend it once it has been released.")
        # An image of an earlier release may have been pinned before it got a record.
        stated = [*(it.rules for it in records if it.rules), None]
        found = [
            _heritage(wanted.reference, top.digest, platforms, it)
            for it in stated
            if first.stack and first.summary
        ]
        if not (heritage := next((it for it in found if pin in (None, it.pin)), None)):
            raise Refused(
                f"the attachments of {reference} are not those that the lock pins",
                f"Find out who changed them. `imgbuild lock {wanted.chain[-1].stem} -P base` takes today's.",
            )
        if heritage.pin not in wanted.pins:
            for warning in dict.fromkeys(warnings):
                warn(f"{reference}: {warning}")
            if not stated[0]:
                say(f"{reference} does not state its spec, so it passes on no vulnerability gate.")
        heritage.keep(parcel, wanted.key)
        return heritage


def is_imgbuilds(text: str, context: Context) -> bool:
    reference = Reference.parse(text)
    with context.repository(reference) as repository:
        return "imgbuild.cuda" in find_images(repository, reference)[1][0].labels


def read_published(repository: Repository, image: Image, trust: Trust | None, top: str) -> Attachments:
    """Read the attachments that say what an image holds. Earlier releases say it only in their SBOM."""
    item = read_attachments(repository, image, trust, also=(INVENTORY, RELEASE), top=[top])
    if SBOM in item.kinds and INVENTORY not in item.documents:
        return read_attachments(repository, image, trust, also=(SBOM, RELEASE), top=[top])
    return item


def inventory_of(item: Attachments) -> Json:
    """Return what is installed, as /opt/imgbuild/inventory.json has it, or as much as the SBOM tells."""
    try:
        if INVENTORY in item.documents:
            found = json.loads(item.documents[INVENTORY].data)
        else:
            listed = json.loads(item.documents[SBOM].data)["components"] if SBOM in item.documents else []
            purls = [PackageURL.from_string(it["purl"]) for it in listed if "purl" in it]
            found = {
                key: [{"name": it.name, "version": it.version} for it in purls if it.type == kind]
                for key, kind in (("os", "deb"), ("wheels", "pypi"))
            }
        return {
            key: [
                {"name": str(it["name"]), "version": str(it["version"]), "size": int(it.get("size") or 0)}
                | ({"requires": list(map(str, it["requires"]))} if "requires" in it else {})
                for it in found[key]
            ]
            for key in ("os", "wheels")
        }
    except MALFORMED:
        raise Refused(
            f"the list of what {item.image.id[:19]} holds is malformed", "Publish it again."
        ) from None


def recorded_rules(item: Attachments) -> Rules:
    """Make the rules of an image that states none, from its stack.json, its lock and its config."""
    summary, stack, config = item.summary, item.stack, item.image.settings.get("config") or {}
    assert summary and stack and item.lock
    names = [name for name in stack.packages if not is_from_the_toolkit(name)]
    named = stack.frameworks if summary.named is None else summary.named
    libraries = (library_of_wheel(it.name) for it in stack.wheels if it.role == "cuda")
    ranges = (it for it in stack.constraints if not _is_imgbuilds_own(Requirement(it).name))
    replaced = [it.name for it in stack.wheels if it.source == "placeholder"]
    return Rules(
        packages=tuple(name for name in names if name in named or name not in replaced),
        constraints=tuple(ranges),
        overrides=summary.overridden,
        indirect=tuple(name for name in names if name not in named),
        no_deps=summary.no_deps,
        description=item.image.labels.get("org.opencontainers.image.description", ""),
        cudnn=None if stack.cudnn else "none",
        flavor="devel" if summary.flavor == "devel" else "runtime",
        libraries=None if stack.bundled_by else tuple(dict.fromkeys(it.name for it in libraries if it)),
        omit=summary.omitted,
        gpus=summary.gpus,
        tested_on=summary.tested_on,
        user=None if config.get("User") in ("", "root", item.lock.base.user) else config.get("User"),
        workdir=None if config.get("WorkingDir") in ("", "/") else config.get("WorkingDir"),
        probes=summary.probes,
        imports=summary.imports,
        accept=dict(summary.accept),
    )


def _is_imgbuilds_own(name: str) -> bool:
    return name in PROJECTS or is_from_the_toolkit(name) or name.startswith("nvidia-")


def _heritage(reference: str, digest: str, platforms: list[Attachments], stated: Rules | None) -> Heritage:
    first = platforms[0]
    assert first.lock
    inventories = {it.image.platform: inventory_of(it) for it in platforms}
    used = [
        it.blob.digest
        for item in platforms
        for kind, it in sorted(item.documents.items())
        if kind in (LOCK, SUMMARY)
    ]
    stated_rules = stated.model_dump(mode="json", exclude_defaults=True) if stated else None
    pin = Pin(reference, digest, digest_of(canonical_json([used, stated_rules]))[7:23])
    return Heritage(
        pin=pin,
        rules=_holding_the_stack(stated or recorded_rules(first), platforms),
        lock=dump_lock(first.lock),
        configs={it.image.platform: it.image.settings.get("config") or {} for it in platforms},
        inventories=inventories,
    )


def _holding_the_stack(rules: Rules, platforms: list[Attachments]) -> Rules:
    """Pin the GPU stack by constraints alone, so that a solve without those shows what a child changes."""
    lock, stack = platforms[0].lock, platforms[0].stack
    assert lock and stack
    pins: dict[str, set[str]] = {}
    for item in platforms:
        for wheel in item.stack.wheels if item.stack else ():
            if wheel.role != "other":
                pins.setdefault(wheel.name, set()).add(wheel.version)

    def freed(text: str) -> str:
        requirement = Requirement(text)
        if canonicalize_name(requirement.name) in pins:
            requirement.specifier = SpecifierSet()
        return str(requirement)

    released = [it.image.platform for it in platforms]
    changes: dict[str, object] = {
        "packages": tuple(map(freed, rules.packages)),
        "constraints": (
            *(it for it in rules.constraints if canonicalize_name(Requirement(it).name) not in pins),
            *(f"{name}=={min(versions)}" for name, versions in pins.items() if len(versions) == 1),
        ),
        "base": lock.base.reference,
        "python": stack.python,
        "platforms": tuple(it for it in rules.platforms if it in released) or tuple(released),
    }
    if not stack.bundled_by:
        changes |= {
            "cuda": str(minor_of(stack.cuda)),
            "cudnn": stack.cudnn.partition(".")[0] if stack.cudnn else rules.cudnn,
        }
    return rules.model_copy(update=changes)
