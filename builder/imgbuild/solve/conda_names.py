"""What a conda package is in the terms of wheels: one of NVIDIA's libraries, a Python project, or neither.

The same name proves nothing: conda's graphviz is a program, and its pytables is the index's `tables`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from imgbuild.check.nvidia import LIBRARIES
from imgbuild.fetch.conda import conda_search
from imgbuild.fetch.rules import PROJECTS, is_framework
from imgbuild.host.files import Json
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.target import version_range

CONDA_LIBRARIES = {
    f"{prefix}{name}": library
    for library in LIBRARIES
    for name in (library.name, f"{library.name}3")
    for prefix in ("", "lib", "cuda-")
}
"""NVIDIA's libraries by each name that conda may have for them, such as nccl, libcufft or cuda-nvrtc."""
CUDA_RELEASE = ("cuda-version", "cudatoolkit")
"""Their version is CUDA's. The second holds all the libraries of CUDA 11."""
PYTHON_ITSELF = ("python", "python_abi", "cpython", "python-gil", "_python_abi3_support", "pip")
NVCC_PACKAGES = re.compile(r"cuda|cuda-toolkit|cudatoolkit-dev|cuda-compiler|(cuda-)?nvcc([-_].*)?")


def is_in_the_toolkit(name: str) -> bool:
    """Tell whether a conda package holds one of NVIDIA's libraries, or nvcc, or is for building with them."""
    library = re.sub(r"(-dev|-static)?(_linux-\w+)?$", "", name)
    return library in (*CONDA_LIBRARIES, *CUDA_RELEASE) or NVCC_PACKAGES.fullmatch(name) is not None


def dependencies(build: Json) -> dict[str, list[str]]:
    """Return the rest of each of a build's match specs, by the name that it starts with."""
    found: dict[str, list[str]] = {}
    for entry in build["depends"]:
        name, rest = re.split(r"(?![\w.-])", entry, maxsplit=1)
        found.setdefault(name.lower(), []).append(rest.strip())
    return found


def is_for_the_gpu(build: Json) -> bool:
    return any(name == "__cuda" or is_in_the_toolkit(name) for name in dependencies(build))


def links_torch(build: Json) -> bool:
    return build["subdir"] != "noarch" and not dependencies(build).keys().isdisjoint(("pytorch", "libtorch"))


def accepts(versions: str | None, version: object) -> bool:
    """Tell whether a range in conda's spelling has a version. No range has all."""
    import rattler

    return not versions or rattler.VersionSpec(versions).matches(rattler.Version(str(version)))


def suits(build: Json, versions: Mapping[str, str]) -> bool:
    """Tell whether a build's dependencies allow these versions of packages."""
    needs = dependencies(build)
    limits = ((it.partition(" ")[0], versions[name]) for name in versions for it in needs.get(name, ()))
    return all("[" in limit or accepts(limit, version) for limit, version in limits)


def as_specifier(versions: str | None, releases: Sequence[Version]) -> str:
    """Spell one of conda's ranges for pip. One that pip has no words for is spelt by the `releases` in it."""
    if versions in (None, "*"):
        return ""
    # conda-forge ends a range just before the next release's first alpha.
    limits = (re.sub(r"^(<[\d.]+)a0$", r"\1", it) for it in str(versions).split(","))
    text = ",".join(f"=={it}" if it[:1].isdigit() else it for it in limits)
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        return version_range([it for it in releases if accepts(versions, it)], releases)
    return text


@dataclass(frozen=True)
class CondaProject:
    builds: Sequence[Json]
    """The newest first."""
    distribution: str = ""
    """Its name to pip, if it is a Python project."""
    is_on_the_index: bool = False
    """Whether the index's project of that name is the same one."""

    @property
    def is_better_as_a_wheel(self) -> bool:
        """Tell whether the index has it, and with as much.

        Where all of conda's builds use CUDA, as OpenMM's do, the wheel may be for the CPU alone. But the
        solver knows the frameworks' wheels, and only a wheel fits torch's.
        """
        name, version = self.distribution, self.builds[0]["version"]
        newest = [it for it in self.builds if it["version"] == version]
        is_known = name in PROJECTS or is_framework(name) or name.startswith(("cuda-", "nvidia-"))
        needs_cuda = all(it["subdir"] != "noarch" and is_for_the_gpu(it) for it in newest)
        return self.is_on_the_index and (is_known or not needs_cuda or any(map(links_torch, newest)))


def find_projects(
    names: Collection[str], channels: Sequence[str], subdir: str, index: PackageIndex
) -> dict[str, CondaProject]:
    """Look up those of `names` that a channel has."""
    found = conda_search(sorted(names), channels, subdir) if names else {}
    main = {name: _main_distribution(name, it["distributions"]) for name, it in found.items()}
    index.prefetch(distribution for distribution, _ in main.values() if distribution)
    projects = {}
    for name, (distribution, newest) in main.items():
        builds = found[name]["builds"]
        is_same = bool(distribution) and _is_one_project(newest, builds, list(index.releases(distribution)))
        projects[name] = CondaProject(builds, distribution, is_same)
    return projects


def _main_distribution(name: str, distributions: dict[str, str]) -> tuple[str, str]:
    """Choose among a package's distributions, and give its version. Of two alike, an image needs no GUI."""
    versions: dict[str, str] = {canonicalize_name(it): version for it, version in distributions.items()}
    own = canonicalize_name(name)
    main = min(versions, key=lambda it: (it != own, "headless" not in it, it), default="")
    return main, versions.get(main, "")


def _is_one_project(newest: str, builds: Sequence[Json], releases: Sequence[Version]) -> bool:
    """Tell by their histories: the index has conda's newest release, or several of the others."""
    listed = {_number(str(it)) for it in releases} - {None}
    return _number(newest) in listed or len({_number(it["version"]) for it in builds} & listed) > 1


def _number(version: str) -> Version | None:
    """Keep three parts, since a wheel may count its own builds in a fourth."""
    with suppress(InvalidVersion):
        return Version(".".join(map(str, Version(version).release[:3])))
    return None
