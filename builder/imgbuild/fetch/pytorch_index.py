"""PyTorch's own index, which a project's file may name though the default index has the same build."""

import re
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.fetch.rules import PROJECTS
from imgbuild.spec.model import Package, Spec
from imgbuild.spec.projects.hosts import hosts_of

# What the default index has of these is built for the CUDA of the torch that goes with it.
_BUILT_WITH_TORCH = ("torch", "torchvision", "torchaudio", "torchtext", "torchcodec", "xformers")
_CUDA = re.compile(r"(?<=[+/])cu(\d\d)(\d)\b")


def is_pytorchs(url: str) -> bool:
    """Tell whether this is one of its indexes for CUDA, or the page that lists them all."""
    root = PROJECTS["torch"].index.partition("cu{")[0]
    return bool(re.fullmatch(rf"{re.escape(root)}(cu\d+/?)?(torch_stable\.html)?", url))


def with_default_builds(spec: Spec) -> Spec:
    """Set PyTorch's index aside, for solving, if it would give nothing that the default one lacks.

    That is so if torch is pinned to a release whose default build is for the same CUDA, or if the index is
    only a further one and has no build of the release that pip would take. Hashes name the very files, and
    the spec's own `indexes` is meant as it stands.
    """
    urls = [it.url for it in spec.more_indexes] + [it.url for it in spec.routes]
    named = list(filter(is_pytorchs, urls))
    entries = [it for it in (*spec.packages, *spec.constraints) if it.name in _BUILT_WITH_TORCH]
    routed = {it.name for it in spec.routes if is_pytorchs(it.url)}
    if not named or any(it.hashes for it in entries) or "torch" in spec.indexes.keys() - routed:
        return spec

    torch = PROJECTS["torch"]
    ranges = SpecifierSet()
    for entry in (_plain(it) for it in entries if it.name == "torch" and _is_for_linux(it)):
        ranges &= Requirement(entry.requirement).specifier
    pin = next((it.version.removesuffix(".*") for it in ranges if it.operator == "=="), None)
    rules = torch.matching(Version(pin or str(torch.newest)))
    builds = {".".join(it) for entry in entries for it in _CUDA.findall(entry.requirement)}
    cudas = builds or {".".join(it) for url in named for it in _CUDA.findall(url)}

    is_same = pin and torch.knows(Version(pin)) and cudas and cudas <= {rule.built for rule in rules}
    is_further = not (builds or routed) and all(
        it.role in ("extra", "links") for it in spec.more_indexes if is_pytorchs(it.url)
    )
    is_lacking = (cudas or not pin) and not any(
        rule.built == cuda or rule.has_build(Version(cuda)) for rule in rules for cuda in cudas
    )
    if not (is_same or (is_further and is_lacking and (pin or str(torch.newest) in ranges))):
        return spec
    return replace(
        spec,
        packages=tuple(map(_plain, spec.packages)),
        constraints=tuple(map(_plain, spec.constraints)),
        more_indexes=tuple(it for it in spec.more_indexes if not is_pytorchs(it.url)),
        routes=tuple(replace(it, url="") if is_pytorchs(it.url) else it for it in spec.routes),
        indexes={
            name: url for name, url in spec.indexes.items() if not (name in routed and is_pytorchs(url))
        },
    )


def _plain(package: Package) -> Package:
    if package.name not in _BUILT_WITH_TORCH or package.address or package.wheel:
        return package
    return replace(package, requirement=re.sub(r"\+cu\d+\b", "", package.requirement))


def _is_for_linux(package: Package) -> bool:
    return bool(hosts_of(str(Requirement(package.requirement).marker or "")))
