"""What an image takes over from one that it is built on: a published parent, or a local one with steps."""

from contextlib import suppress
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from imgbuild.errors import BadInput
from imgbuild.fetch.digest import spec_digest
from imgbuild.host.files import Json
from imgbuild.lock import Lock, Model, Stack, existing_lock, published_lock, replaced_parts
from imgbuild.spec.model import Published, Spec


@dataclass(frozen=True)
class Below:
    stack: Stack
    models: tuple[Model, ...]
    config: Json
    os_packages: frozenset[str]
    installed: frozenset[str] | None = None
    """Its Python packages, if they are known. A step may have added some that no lock has."""

    @staticmethod
    def of(parent: Published, platform: str) -> "Below":
        lock, inventory = published_lock(parent), parent.inventories[platform]
        stack = lock.platforms[platform]
        return Below(
            stack,
            lock.models,
            parent.configs[platform],
            frozenset([*parent.apt, *stack.system, *(it["name"] for it in inventory["os"])]),
            frozenset([*stack.packages, *(canonicalize_name(it["name"]) for it in inventory["wheels"])]),
        )

    def added(self, stack: Stack) -> Stack:
        """Return a stack with only the files that this image lacks."""
        has = {file.sha256 for file in self.stack.files}
        keys = ("wheels", "sources", "conda")
        return stack.model_copy(
            update={key: tuple(it for it in getattr(stack, key) if it.sha256 not in has) for key in keys}
        )

    def replaced(self, stack: Stack, models: tuple[Model, ...]) -> Json:
        """List what must be removed from this image before the rest is added."""
        names = {*self.added(stack).packages, *(self.stack.packages.keys() - stack.packages.keys())}
        return {
            "packages": sorted(names if self.installed is None else names & self.installed),
            "models": sorted(it.name for it in self.models if it not in models),
        }


def lock_to_build_on(spec: Spec, lock: Lock, platform: str) -> Lock | None:
    """Return the lock of a local parent with steps, if this spec only adds to that one's image.

    Otherwise the steps run anew, in the image that this spec describes.
    """
    parent = spec.parent
    if not (parent and (parent.setup or parent.run)) or spec.template:
        return None
    theirs = None
    with suppress(BadInput):
        theirs = existing_lock(parent)
    if not (theirs and platform in theirs.platforms and theirs.spec_digest == spec_digest(parent)):
        return None
    stack, below = lock.platforms[platform], theirs.platforms[platform]
    pin = parent.published.pin if parent.published else None
    is_added_to = (
        theirs.base == lock.base
        and theirs.built_on == pin
        and not replaced_parts(below, stack)
        # A Dockerfile has one stage for conda's packages, which is the first image's.
        and {*stack.conda, *stack.build_conda} <= {*below.conda, *below.build_conda}
        and {*stack.conda} == {*below.conda}
        and spec.omit == parent.omit
        and spec.copy[: len(parent.copy)] == parent.copy
        and all(spec.models.get(name) == it for name, it in parent.models.items())
        and {it.name for it in theirs.models} >= parent.models.keys()
        and (spec.user == parent.user or not parent.copy)
    )
    return theirs if is_added_to else None
