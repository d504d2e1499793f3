"""What a spec or a published image holds, in one form, and why it is so large. No layer is downloaded."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused
from imgbuild.fetch.sizes import describe_wheels
from imgbuild.host.cache import cache_in_use
from imgbuild.host.files import Json
from imgbuild.image.copies import Copied, copied_sizes
from imgbuild.image.inputs import changed_inputs
from imgbuild.image.recipe import Recipe, choose_platform
from imgbuild.lock import Lock, Stack, published_lock
from imgbuild.oci.model import Image
from imgbuild.oci.reference import Reference
from imgbuild.publish.attachments import local_attachments
from imgbuild.publish.history import records_of, spec_rules
from imgbuild.publish.parents import inventory_of, read_published, recorded_rules
from imgbuild.publish.references import choose_image, find_images
from imgbuild.publish.signing import Trust
from imgbuild.solve.target import Target
from imgbuild.solve.update import ensure_lock
from imgbuild.spec.model import DEFAULT_PLATFORM, Published, Spec
from imgbuild.spec.published import Rules

THE_SPEC = "the spec"


@dataclass(frozen=True)
class Contents:
    name: str
    lock: Lock
    platform: str
    config: Json
    rules: Rules
    states_rules: bool = True
    """If not, `rules` has only what the image itself tells."""
    inventory: Json | None = None
    image: Image | None = None
    """These two are None for a spec that has not been built as it stands."""
    copied: list[Copied] = field(default_factory=list)
    reference: Reference | None = None
    spec: Spec | None = None
    described: list[Json] = field(default_factory=list)
    """What stands in for the inventory's wheels."""

    @property
    def stack(self) -> Stack:
        return self.lock.platforms[self.platform]

    def installed(self, kind: str) -> dict[str, Json]:
        """Return the inventory's `os` or `wheels` by name."""
        entries = self.inventory[kind] if self.inventory else self.described if kind == "wheels" else ()
        return {it["name"] if kind == "os" else canonicalize_name(it["name"]): it for it in entries}

    def sizes(self) -> Json:
        """Say what takes the room, the largest first. A size is None where it is not known."""
        wheels, needed_by = self.installed("wheels"), self._needed_by()
        files = {it.name: it for it in (*self.stack.wheels, *self.stack.sources)}
        versions = self.stack.packages | {name: it["version"] for name, it in wheels.items()}
        packages: list[Json] = [
            {
                "name": name,
                "version": version,
                "download": files[name].size if name in files else None,
                "unpacked": wheels.get(name, {}).get("size") or None,
                "needed_by": sorted(needed_by[name], key=lambda it: (it != THE_SPEC, it)),
            }
            for name, version in versions.items()
        ]
        system = [
            {"name": name, "version": it["version"], "unpacked": it["size"] or None}
            for name, it in self.installed("os").items()
        ]
        return {
            "image": sum(it.blob.size for it in self.image.layers) if self.image else None,
            "packages": sorted(packages, key=lambda it: -(it["unpacked"] or it["download"] or 0)),
            "os": sorted(system, key=lambda it: -(it["unpacked"] or 0)),
            "copied": [it.model_dump() for it in self.copied],
            "steps": sum(self._step_sizes()) if self.image else None,
        }

    def _step_sizes(self) -> Iterator[int]:
        assert self.image
        history = (it for it in self.image.settings.get("history") or () if not it.get("empty_layer"))
        for entry, layer in zip(history, self.image.layers, strict=False):
            if entry.get("created_by") == "imgbuild: a step of the spec":
                yield layer.blob.size

    def _needed_by(self) -> dict[str, list[str]]:
        """Follow the requirements that apply, with the extras that are asked for."""
        wheels, found = self.installed("wheels"), defaultdict[str, list[str]](list)
        markers = Target(self.platform, Version(self.lock.base.glibc), self.stack.python).markers
        waiting, seen = [(name, "") for name in wheels], set()

        def note(line: str, by: str, extra: str = "") -> None:
            with suppress(ValueError):
                needed = Requirement(line)
                name = canonicalize_name(needed.name)
                if not needed.marker or needed.marker.evaluate(markers | {"extra": extra}):
                    waiting.extend((name, it) for it in needed.extras)
                    is_listed_only = by == THE_SPEC and name in self.rules.indirect
                    found[name] += [by] if by not in (name, *found[name]) and not is_listed_only else []

        for line in self.rules.packages:
            note(line, THE_SPEC)
        while waiting:
            name, extra = item = waiting.pop(0)
            if item not in seen and name not in self.rules.no_deps:
                seen.add(item)
                for line in wheels.get(name, {}).get("requires", ()):
                    note(line, name, extra)
        for wheel in self.stack.wheels:
            if wheel.role in ("cuda", "cudnn") and not found[wheel.name]:
                found[wheel.name].append(f"{THE_SPEC}'s {wheel.role}")
        return found


def spec_contents(spec: Spec, context: Context, platform: str | None = None) -> Contents:
    lock = ensure_lock(spec, context=context)
    recipe = Recipe(spec, lock, choose_platform(spec, platform))
    config = recipe.config.apply(recipe.below.config if recipe.below else {})
    rules, copied = spec_rules(spec, lock), copied_sizes(spec)
    contents = Contents(spec.name, lock, recipe.platform, config, rules, copied=copied, spec=spec)
    with cache_in_use():
        image = context.store.get(recipe.tag)
        if not image or changed_inputs(spec, image.labels) != []:
            return contents
        inventory = inventory_of(local_attachments(context.store, image))
    return replace(contents, config=image.settings["config"], inventory=inventory, image=image)


def with_sizes(contents: Contents, context: Context) -> Contents:
    """Read the wheels of a spec that has not been built. A published parent has told its own."""
    if contents.inventory or not (spec := contents.spec):
        return contents
    parent, stack = spec.published, contents.stack
    theirs = published_lock(parent).platforms[contents.platform].files if parent else ()
    kept = {it.name for it in stack.files if it in theirs}
    listed = parent.inventories[contents.platform]["wheels"] if parent else ()
    inherited = [it for it in listed if canonicalize_name(it["name"]) in kept]
    own = describe_wheels([it for it in stack.wheels if it not in theirs], spec, context.indexes)
    return replace(contents, described=[*inherited, *own])


def published_contents(
    reference: Reference, context: Context, platform: str | None = None, trust: Trust | None = None
) -> Contents:
    with context.repository(reference) as repository:
        top, images = find_images(repository, reference)
        image = choose_image(images, platform or DEFAULT_PLATFORM)
        if platform and not image.is_for(platform):
            offered = ", ".join(it.platform for it in images)
            raise BadInput(f"{reference} has no image for {platform}", f"It has {offered}.")
        item = read_published(repository, image, trust, top.digest)
    if not (item.summary and item.lock and item.stack):
        raise Refused(
            f"{reference} has no lock of imgbuild's attached"
            + (f" that is signed by {trust}" if trust else ""),
            "`imgbuild publish` attaches one, and a plain copy leaves it behind. "
            "`imgbuild audit` checks any image.",
        )
    record = next((it for it in records_of(item) if it.rules), None)
    return Contents(
        item.summary.name,
        item.lock,
        image.platform,
        image.settings.get("config") or {},
        record.rules if record and record.rules else recorded_rules(item),
        states_rules=record is not None,
        inventory=inventory_of(item),
        image=image,
        copied=record.copied if record else [],
        reference=replace(reference, digest=top.digest),
    )


def parent_contents(parent: Published, platform: str) -> Contents:
    """The rules are left out: the pin's digest of its documents stands for them."""
    config, inventory = parent.configs[platform], parent.inventories[platform]
    return Contents(str(parent.pin), published_lock(parent), platform, config, Rules(), False, inventory)
