"""Works out from a wheel's contents and version what it needs of a stack."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.binaries.check import Soname
from imgbuild.binaries.scan import Binary
from imgbuild.frameworks.bitsandbytes import needs_exact_build
from imgbuild.frameworks.plugins import cuda_in_name, is_developers_extra, variant_of
from imgbuild.nvidia.libraries import DRIVER_LIBRARY, families_with, identify
from imgbuild.nvidia.releases import FAMILIES
from imgbuild.solve.evidence.reading import Contents


@dataclass(frozen=True)
class Build:
    """The CUDA that a wheel was built for. An empty field means that nothing is known."""

    families: frozenset[int] = frozenset()
    why: str = ""
    minors: frozenset[Version] = frozenset()
    """Set only where no other minor release will do."""
    cudnn: int | None = None
    libraries: frozenset[str] = frozenset()
    """Those of NVIDIA's that it links to, as a spec's `libraries` names them."""


def build_of(name: str, version: Version, contents: Contents) -> Build:
    if minors := sorted({Version(it) for it in map(cuda_in_name, contents.libraries) if it}):
        exact = frozenset(minors if needs_exact_build(name, str(version)) else ())
        why = f"has libraries only for CUDA {', '.join(map(str, minors))}"
        return Build(frozenset(minor.major for minor in minors), why, exact)
    linked = _from_links(contents)
    if linked.families or linked.cudnn:
        return linked
    if label := re.search(r"cu(?:da)?\.?(1\d)", version.local or ""):
        return Build(frozenset([int(label[1])]), f"is labelled for CUDA {label[1]}")
    if contents.noted_cuda:
        return Build(
            frozenset([contents.noted_cuda]), f"says that it was built with CUDA {contents.noted_cuda}"
        )
    return linked


def _from_links(contents: Contents) -> Build:
    own = {path.rpartition("/")[2] for path in contents.libraries}
    groups: dict[str, list[list[str]]] = {}
    for binary in contents.binaries:
        if not _is_plug_in(binary, own):
            links = [name for name in binary.links if name not in own and identify(name)]
            groups.setdefault(variant_of(binary.path), []).append(links)

    def suited(links: list[str]) -> set[int]:
        return set(FAMILIES).intersection(*map(families_with, links))

    # Of several builds of one file, any will do.
    families = set(FAMILIES).intersection(*(set().union(*map(suited, group)) for group in groups.values()))
    certain = sorted({name for group in groups.values() if len(group) == 1 for name in group[0]})
    files = [file for file in map(identify, certain) if file]
    every = sorted({name for group in groups.values() for links in group for name in links})
    telling = [name for name in every if "cudnn" in name or families_with(name) != set(FAMILIES)]
    return Build(
        frozenset(families if families != set(FAMILIES) else ()),
        f"links to {', '.join(telling[:3])}",
        cudnn=next((file.major for file in files if file.library.name == "cudnn"), None),
        libraries=frozenset(file.library.name for file in files),
    )


def _is_plug_in(binary: Binary, own: set[str]) -> bool:
    """Tell whether it links to one of NVIDIA's libraries that no stack supplies, such as TensorRT."""
    foreign = (name for name in binary.links if name not in own and not Soname.of(name).library)
    return any(not DRIVER_LIBRARY.match(name) for name in foreign)


def labelled_torch(version: Version) -> str | None:
    """Read the torch from a local version such as +cu123torch2.3cxx11abifalse or +pt23cu121."""
    label = version.local or ""
    match = re.search(r"torch\.?(\d)\.(\d+)|(?:pt|torch)(\d)(\d{1,2})(?!\d)", label)
    return match and ".".join(filter(None, match.groups()))


def labelled_abi(version: Version) -> str | None:
    """Give the range of PyPI's torch that has the labelled C++ ABI. It changed in 2.7."""
    match = re.search(r"cxx11abi(true|false)", version.local or "")
    return match and (">=2.7" if match[1] == "true" else "<2.7")


def declared(contents: Contents, markers: Mapping[str, str]) -> Iterator[tuple[str, Requirement]]:
    """Yield each requirement that applies on this platform, with its extra, or "" if it always holds."""
    for line in contents.requires:
        with suppress(InvalidRequirement, ValueError):
            requirement = Requirement(line)
            requirement.name = canonicalize_name(requirement.name)
            for extra in re.findall(r"extra *== *['\"]([^'\"]+)", line) or [""]:
                if not requirement.marker or requirement.marker.evaluate({**markers, "extra": extra}):
                    yield extra, requirement


def ranges_under_extras(contents: Contents, framework: str, markers: Mapping[str, str]) -> dict[str, str]:
    """Return the range of a framework under each extra that users install. One that has its name decides."""
    ranges: dict[str, list[str]] = {}
    for extra, requirement in declared(contents, markers):
        if requirement.name == framework:
            if not extra:
                return {}
            if not is_developers_extra(extra):
                ranges.setdefault(extra, []).append(str(requirement.specifier))
    return {extra: ",".join(filter(None, ranges[extra])) for extra in {framework} & set(ranges) or ranges}
