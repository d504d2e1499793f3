"""One platform's image, as both the Dockerfile and `imgbuild build` make it: its parts, and its layers."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import pairwise, takewhile
from pathlib import Path

from imgbuild.check.nvidia import CUDART, FAMILIES, library_of_wheel
from imgbuild.check.packages import CONDA_PREFIX
from imgbuild.errors import BadInput
from imgbuild.host.files import Json
from imgbuild.image.builders import SourceBuild
from imgbuild.image.config import Config, make_config, search_paths, standard_labels, variables
from imgbuild.image.copies import copied_files
from imgbuild.image.folders import FileEntry, read_entries
from imgbuild.image.inputs import INPUTS_LABEL, inputs_record
from imgbuild.image.models import ModelLayer, plan_model_layers
from imgbuild.image.parcel import PARCEL_LABEL, make_parcel, parcel_label
from imgbuild.image.parents import Below, lock_to_build_on
from imgbuild.image.system import driver_capabilities, os_packages
from imgbuild.lock import ROLES, CondaPackage, Lock, Stack, Wheel
from imgbuild.oci.reference import image_tag
from imgbuild.spec.model import DEFAULT_PLATFORM, Section, Spec

USERS_PREFIX = "/opt/user-packages"
"""Where pip installs for the spec's `user`, as templates/tools/image/any_user.py has it."""
SECRET_IDS = ("ca", "pip", "netrc", "apt", "apt-sources")
_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"
# For uv, Node and the Python packages that are installed later, which bring bundles of their own.
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"

# With the groups that makes 84 at most. Docker allows 125, and the base and a child image need room too.
_OWN_LAYERS = 68
_TIERS = ((2_000_000, 4), (500_000, 8), (0, 4))
"""From which size, and in how many groups. A small package then shares its layer only with its like."""

# An engine pulls every layer after a changed one again, so the groups together must stay small. Where they
# would not, the size from which a wheel counts as large steps down. Steps keep that from happening often.
_GROUPED_BYTES = 36_000_000
_LARGE_FROM = (8_000_000, 4_000_000, 2_000_000, 1_000_000)

_PACKAGE_LAYERS = 100
"""For wheels, conda's packages and models together."""
_LARGE_CONDA = 4_000_000
_OWN_CONDA_LAYERS = 6
_CONDA_GROUPS = 4


class Part(StrEnum):
    """A piece of an image. Its Dockerfile lines are the block `part_NAME` of the stock template.

    They go from stable to volatile, since engines share disk only for an equal prefix of layers.
    """

    BASE = "head"
    PYTHON = "python"
    """Another Python, from conda-forge."""
    OS = "os"
    """Upgraded packages, Python, and a venv that holds only pip."""
    SOURCES = "sources"
    """A stage for each package that is built from source, and for each layer of models."""
    REPLACED = "replaced"
    """Removes what this image does not keep of the one below."""
    WHEELS = "stack"
    """A Dockerfile installs all the wheels here. A build adds those that get a layer of their own."""
    NVCC = "nvcc"
    CONDA = "conda"
    """The spec's `conda`."""
    MODELS = "models"
    """Below all that changes more often, since an engine unpacks every layer above a change again."""
    IMAGE = "image"
    """Where a Dockerfile's last stage begins."""
    PACKAGES = "packages"
    """More OS packages."""
    BUILT_WHEELS = "built_wheels"
    SMALL_WHEELS = "small_wheels"
    """The wheels that share layers. They change most often, and so come after the OS packages."""
    WIRING = "wiring"
    """Registers NVIDIA's folders with the loader, and leaves the image's description in /opt/imgbuild."""
    STEPS = "steps"
    """The spec's own user, folder, files and commands, among the image's settings."""


@dataclass(frozen=True)
class LayerPlan:
    own: tuple[Wheel, ...]
    """In lock order, but for CUDA's libraries. Each may be followed by a layer of its bytecode."""
    groups: tuple[tuple[Wheel, ...], ...]


def choose_platform(spec: Spec, platform: str | None) -> str:
    """Choose the platform to build.

    The default is amd64 on every host, Apple silicon included, unless the spec leaves it out.
    """
    if platform is None:
        return DEFAULT_PLATFORM if DEFAULT_PLATFORM in spec.platforms else spec.platforms[0]
    if platform not in spec.all_platforms:
        raise BadInput(
            f"{spec.name} is for {', '.join(spec.all_platforms)}, not {platform}",
            "Add the platform to `platforms` in the spec, or in a fork of it.",
            origin=spec.origin("platforms"),
        )
    return platform


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    lock: Lock
    platform: str
    snapshot: Path | None = None
    """A folder that holds the copied files, to read in place of the user's own."""
    builds: SourceBuild | None = None
    """Set if this is no image of the user's, but the builder for that source."""

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        has = {
            Part.PYTHON: "python" in self.conda,
            Part.REPLACED: any(self.replaced.values()),
            Part.NVCC: any(it.role == "nvcc" for it in self.added.conda),
            Part.CONDA: bool(self.conda_layers),
        }
        return tuple(it for it in Part if has.get(it, True))

    @cached_property
    def parent(self) -> "Recipe | None":
        """The recipe of the local parent, if this image is built on that one."""
        lock = lock_to_build_on(self.spec, self.lock, self.platform)
        return replace(self, spec=self.spec.parent, lock=lock) if lock and self.spec.parent else None

    @cached_property
    def below(self) -> Below | None:
        """The image that this one is built on, if that is more than an os stage."""
        if parent := self.parent:
            under = parent.below
            packages = frozenset([*parent.packages, *(under.os_packages if under else ())])
            return Below(
                parent.stack, parent.lock.models, parent.config.apply(under.config if under else {}), packages
            )
        return Below.of(self.spec.published, self.platform) if self.spec.published else None

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @cached_property
    def added(self) -> Stack:
        """The stack, less the files of the image below."""
        return self.below.added(self.stack) if self.below else self.stack

    @cached_property
    def replaced(self) -> Json:
        return self.below.replaced(self.stack, self.lock.models) if self.below else {}

    @cached_property
    def sections(self) -> list[Section]:
        return self.spec.sections(self.parent.spec if self.parent else None)

    @cached_property
    def conda_layers(self) -> list[list[CondaPackage]]:
        """The spec's conda packages: the large ones alone, and the rest in groups, as wheels are."""
        packages = self.added.conda_env
        large = sorted((it for it in packages if it.size >= _LARGE_CONDA), key=lambda it: (-it.size, it.name))
        own = large[:_OWN_CONDA_LAYERS]
        groups: dict[int, list[CondaPackage]] = {}
        for package in packages:
            if package not in own:
                groups.setdefault(_group_of(package.name, _CONDA_GROUPS), []).append(package)
        return [*([it] for it in own), *(groups[place] for place in sorted(groups))]

    @cached_property
    def model_layers(self) -> list[ModelLayer]:
        wheels = sum(map(_layer_count, self.plan.own)) + len(self.plan.groups)
        models = [it for it in self.lock.models if not (self.below and it in self.below.models)]
        return plan_model_layers(
            self.spec, models, max(4, _PACKAGE_LAYERS - wheels - len(self.conda_layers) - self._layers_below)
        )

    @cached_property
    def _layers_below(self) -> int:
        """Estimate how many layers the packages and models of the image below take."""
        if not self.below:
            return 0
        plan = plan_layers(self.below.stack.wheels, generations(self.below.stack.wheels))
        return sum(map(_layer_count, plan.own)) + len(plan.groups) + len(self.below.models)

    @cached_property
    def parcel(self) -> bytes | None:
        return make_parcel(self.spec)

    @cached_property
    def plan(self) -> LayerPlan:
        wheels = self.added.wheels
        plan = plan_layers(wheels, generations(wheels), _OWN_LAYERS - self._layers_below)
        if sum(map(_layer_count, plan.own)) + len(plan.groups) + self._layers_below > _PACKAGE_LAYERS - 10:
            return LayerPlan(
                plan.own, (tuple(it for group in plan.groups for it in group),) if plan.groups else ()
            )
        return plan

    @cached_property
    def source_builds(self) -> tuple[SourceBuild, ...]:
        if self.builds:
            return self.builds.needs
        return tuple(
            SourceBuild(source, self.spec, self.lock.base, self.platform, self.stack)
            for source in self.added.sources
        )

    @cached_property
    def config(self) -> Config:
        # Last, so that no program which only came along hides one of the system's.
        last = [f"{CONDA_PREFIX}/bin"] if self.stack.conda_env else []
        last += [f"{USERS_PREFIX}/bin"] if self.spec.user else []
        first = self.search_path
        if self.below:
            known = variables(self.below.config).get("PATH", "").split(":")
            first = [] if set(self.spec.search_path) <= set(known) else list(self.spec.search_path)
            last = [it for it in last if it not in known]
        paths = search_paths(first, last, with_driver=not self.below)
        return make_config(self.spec, self.lock.base.user, paths, self.env, self.labels)

    @cached_property
    def copied(self) -> dict[str, FileEntry]:
        return read_entries(copied_files(self.spec, self.snapshot))

    @cached_property
    def own_labels(self) -> dict[str, str]:
        """The spec's labels and the record of the inputs, which win over any other."""
        inputs = inputs_record(self.spec, self.lock, self.copied)
        # A Dockerfile cannot remove an inherited label.
        had_parcel = self.below and PARCEL_LABEL in (self.below.config.get("Labels") or {})
        parcel = parcel_label(self.parcel) or ({PARCEL_LABEL: ""} if had_parcel else {})
        return self.spec.labels | parcel | {INPUTS_LABEL: inputs}

    @property
    def stack(self) -> Stack:
        return self.lock.platforms[self.platform]

    @property
    def tag(self) -> str:
        return image_tag(self.spec.name, self.platform)

    @property
    def conda(self) -> dict[str, list[CondaPackage]]:
        """Python and nvcc by role, which is also the prefix's name under /opt."""
        roles = sorted({package.role for package in self.stack.conda} - {"env"})
        return {role: [package for package in self.stack.conda if package.role == role] for role in roles}

    @property
    def os_packages(self) -> list[str]:
        """The same for every stack on a base and Python, so that images share their first layers."""
        packages = ["ca-certificates", "libgomp1", "libstdc++6", "zlib1g"]
        if "python" not in self.conda:
            packages += ["python3", "python3-distutils"] if self.stack.python == "3.10" else ["python3"]
        return packages

    @property
    def packages(self) -> list[str]:
        if self.builds:
            return sorted({*self.stack.system, *self.spec.apt})
        wanted = os_packages(self.spec, self.lock.base, self.stack)
        return [it for it in wanted if not (self.below and it in self.below.os_packages)]

    @property
    def search_path(self) -> list[str]:
        return [*self.spec.search_path, "/opt/venv/bin", "/usr/local/nvidia/bin", "/usr/local/cuda/bin"]

    @property
    def env(self) -> dict[str, str]:
        """All but PATH and LD_LIBRARY_PATH, which extend the base's."""
        stack = self.stack
        cudart = next((it.version for it in stack.wheels if library_of_wheel(it.name) == CUDART), None)
        major = int(stack.cuda.split(".")[0])
        oldest = stack.cuda if stack.bundled_by and major not in FAMILIES else f"{major}.0"
        env = {
            "CUDA_HOME": "/usr/local/cuda",
            "CUDA_VERSION": stack.cuda,
            "NV_CUDA_CUDART_VERSION": cudart,
            "NV_CUDNN_VERSION": stack.cudnn,
            _CAPABILITIES: driver_capabilities(self.spec, stack),
            # From CUDA 11 any driver of the family will do; without this, the hook demands the toolkit's own.
            # A clause about the driver's version can never hold on Jetson.
            "NVIDIA_REQUIRE_CUDA": f"cuda>={oldest}",
            "NVIDIA_VISIBLE_DEVICES": "all",
            "UV_CONSTRAINT": "/opt/imgbuild/constraints.txt",
            "VIRTUAL_ENV": "/opt/venv",
        }
        env |= dict.fromkeys(_CA_VARIABLES if self.spec.certificates else (), _CA_BUNDLE)
        # What the image below has set stays, and may be its spec's own value.
        below = variables(self.below.config) if self.below else {}
        has = below.get(_CAPABILITIES, "").split(",")
        needs = [it for it in str(env[_CAPABILITIES]).split(",") if it not in has and "all" not in has]
        more = {_CAPABILITIES: ",".join([*has, *needs])} if needs and _CAPABILITIES in below else {}
        return {name: it for name, it in env.items() if it and name not in below} | more | self.spec.env

    @property
    def labels(self) -> dict[str, str]:
        return standard_labels(self.spec, self.lock.base, self.stack) | self.own_labels


def plan_layers(wheels: Sequence[Wheel], inherited: Sequence[int] = (), room: int = _OWN_LAYERS) -> LayerPlan:
    """Decide which wheels get a layer of their own.

    For each `n` in `inherited`, `wheels[:n]` is the whole stack of one ancestor. Each generation is planned
    with no regard for later ones, so a parent's own layers start its child's.
    """
    own: list[Wheel] = []
    small: list[Wheel] = []
    shared: list[Wheel] = []
    for start, end in pairwise(sorted({0, *inherited, len(wheels)})):
        generation = wheels[start:end]
        large = _large(generation, _GROUPED_BYTES - sum(wheel.size for wheel in small))
        chosen = _largest_within(large, room - sum(map(_layer_count, own)))
        own += _smallest_first([wheel for wheel in generation if wheel in chosen])
        shared += [wheel for wheel in generation if wheel not in chosen]
        small += [wheel for wheel in generation if wheel not in large]
    return LayerPlan(tuple(own), _grouped(shared))


def _smallest_first(wheels: Sequence[Wheel]) -> list[Wheel]:
    """Start with CUDA's smallest library, which an engine can unpack while the others download."""
    leading = list(takewhile(lambda wheel: wheel.role == "cuda", wheels))
    return [*sorted(leading, key=lambda wheel: wheel.size), *wheels[len(leading) :]]


def is_nvidia(wheel: Wheel) -> bool:
    return wheel.role in ("cuda", "cudnn") and wheel.source != "placeholder"


def _layer_count(wheel: Wheel) -> int:
    """Count the layers that a wheel takes.

    NVIDIA's libraries come without Python code, and so without a layer of bytecode.
    """
    return 1 if is_nvidia(wheel) else 2


def _large(wheels: Sequence[Wheel], room: int) -> set[Wheel]:
    for threshold in _LARGE_FROM:
        large = {wheel for wheel in wheels if is_nvidia(wheel) or wheel.size >= threshold}
        if sum(wheel.size for wheel in wheels if wheel not in large) <= room:
            break
    return large


def _largest_within(wheels: Iterable[Wheel], layers: int) -> set[Wheel]:
    chosen = set()
    for wheel in sorted(wheels, key=lambda wheel: (not is_nvidia(wheel), -wheel.size, wheel.name)):
        layers -= _layer_count(wheel)
        if layers >= 0:
            chosen.add(wheel)
    return chosen


def _grouped(wheels: Iterable[Wheel]) -> tuple[tuple[Wheel, ...], ...]:
    """Sort wheels into groups, the larger ones first.

    A wheel's group follows from its name and its size alone, so adding or upgrading one moves no other.
    """
    groups: dict[tuple[int, int], list[Wheel]] = {}
    for wheel in wheels:
        least, count = next(tier for tier in _TIERS if wheel.size >= tier[0])
        groups.setdefault((-least, _group_of(wheel.name, count)), []).append(wheel)
    return tuple(tuple(groups[place]) for place in sorted(groups))


def _group_of(name: str, count: int) -> int:
    return hashlib.sha256(name.encode()).digest()[0] % count


def generations(wheels: Sequence[Wheel]) -> list[int]:
    """Find where each ancestor's wheels end: there the lock's order starts over.

    Reading this from the lock, and not from the ancestors' own, keeps the image a function of its lock.
    """

    def rank(wheel: Wheel) -> tuple[int, int]:
        return ROLES.index(wheel.role), -wheel.size if wheel.role == "other" else 0

    return [n for n, (before, after) in enumerate(pairwise(wheels), 1) if rank(after) < rank(before)]
