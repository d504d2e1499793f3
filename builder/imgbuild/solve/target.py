"""The machine, C library and Python that wheels are chosen for, and versions as specs spell them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import InvalidVersion, Version

from imgbuild.host.platforms import PLATFORMS
from imgbuild.spec.model import Package, Spec
from imgbuild.spec.projects.hosts import Host

_UV_GLIBCS = (17, 28, *range(31, 41))
_OLD_TAG_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
ENDED_PYTHONS = {"3.8": "3.8.20", "3.9": "3.9.23"}
"""Always from conda-forge, with its last release of each. Many packages rule out the first few."""


@dataclass(frozen=True)
class Target:
    platform: str
    glibc: Version
    python: str

    @property
    def machine(self) -> str:
        return PLATFORMS[self.platform].machine

    @property
    def is_arm(self) -> bool:
        return self.machine == "aarch64"

    @property
    def full_python(self) -> str:
        """The oldest release that the image may have."""
        return ENDED_PYTHONS.get(self.python, f"{self.python}.0")

    @property
    def uv_platform(self) -> str:
        minor = max((known for known in _UV_GLIBCS if known <= self.glibc.minor), default=_UV_GLIBCS[0])
        return f"{self.machine}-manylinux_2_{minor}"

    @property
    def markers(self) -> dict[str, str]:
        return Host(self.platform, self.python).markers(Version(self.full_python).micro)

    def applicable(self, packages: Iterable[Package]) -> list[Package]:
        """Keep the entries whose markers apply to this target.

        The image's patch release may be a later one, so a package that only those need is kept too.
        """
        marked = [(package, Requirement(package.requirement).marker) for package in packages]
        now = [not marker or marker.evaluate(self.markers) for _, marker in marked]
        named = {package.name for (package, _), applies in zip(marked, now, strict=True) if applies}
        later = Host(self.platform, self.python).markers()
        return [
            package
            for (package, marker), applies in zip(marked, now, strict=True)
            if applies or (marker and package.name not in named and marker.evaluate(later))
        ]

    def removed(self, spec: Spec) -> dict[str, Package]:
        """Find the packages that have overrides, of which none applies here. As in uv, nothing needs them."""
        replaced = {package.name for package in self.applicable(spec.overrides)}
        return {package.name: package for package in spec.overrides if package.name not in replaced}

    def best_wheel(self, filenames: Iterable[str]) -> str | None:
        """Choose among one release's wheels as pip would. None if none installs."""
        ranked = {}
        for filename in filenames:
            _, _, build, own = parse_wheel_filename(filename)
            if ranks := [self._ranks[tag] for tag in own if tag in self._ranks]:
                ranked[filename] = (-min(ranks), build)
        return max(ranked, key=ranked.__getitem__, default=None)

    def meets(self, requires_python: str | None) -> bool:
        """Tell whether this Python is new enough. As for uv, a ceiling or a faulty range says nothing."""
        floors = re.findall(r">=? *(\d+\.\d+)", requires_python or "")
        return all(Version(floor) <= Version(self.python) for floor in floors)

    @cached_property
    def _ranks(self) -> dict[tags.Tag, int]:
        names = []
        for minor in range(self.glibc.minor, 4, -1):
            names += [f"manylinux_2_{minor}", *filter(None, [_OLD_TAG_NAMES.get(minor)])]
        platforms = [f"{name}_{self.machine}" for name in (*names, "linux")]
        version = Version(self.python).release
        interpreter = f"cp{version[0]}{version[1]}"
        ordered = (
            *tags.cpython_tags(version, [interpreter], platforms),
            *tags.compatible_tags(version, interpreter, platforms),
        )
        return {tag: rank for rank, tag in enumerate(ordered)}


def minor_of(version: Version | str) -> Version:
    return Version(".".join(str(version).split(".")[:2]))


def starts_with(version: Version, typed: str) -> bool:
    """Tell whether `12.1.1` is one of the releases meant by `12`, `12.1` or `12.1.1`."""
    wanted = Version(typed).release
    return version.release[: len(wanted)] == wanted


def pinned_version(requirement: Requirement) -> Version | None:
    """Return the one release that a requirement admits, if it is written so."""
    exact = [
        it.version for it in requirement.specifier if it.operator in ("==", "===") and "*" not in it.version
    ]
    try:
        return Version(exact[0]) if exact else None
    except InvalidVersion:
        return None


def version_range(allowed: Collection[Version], known: Sequence[Version]) -> str:
    """Return a short specifier that admits `allowed` and no other of `known`, which is sorted."""
    if not allowed:
        return "<0" if known else ""
    first, last = min(allowed), max(allowed)
    parts = [f">={first.public}"] if known[0] < first else []
    parts += [f"!={version}" for version in known if first < version < last and version not in allowed]
    parts += [f"<{version.public}" for version in known if version > last][:1]
    return ",".join(parts)
