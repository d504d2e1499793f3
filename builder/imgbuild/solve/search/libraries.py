"""Which of NVIDIA's wheels a stack holds: those the spec names, and those its packages load."""

import difflib
import re
from collections.abc import Mapping

from packaging.version import Version

from imgbuild.errors import BadInput
from imgbuild.frameworks import all_compilers
from imgbuild.frameworks.tables import PROJECTS
from imgbuild.lock.digest import named_libraries
from imgbuild.nvidia.libraries import (
    BY_NAME,
    COMPILER_LIBRARIES,
    CUDNN_LIBRARIES,
    LIBRARIES,
)
from imgbuild.solve.evidence.reading import Contents
from imgbuild.solve.index.toolkit import Release
from imgbuild.solve.search.problem import Pairing, Problem
from imgbuild.solve.search.wheel_needs import build_without_rules
from imgbuild.sources.recipes import recipe_for
from imgbuild.spec.model import Spec


def wanted_wheels(
    problem: Problem,
    pairing: Pairing,
    release: Release,
    found: Mapping[str, Version],
    contents: Mapping[str, Contents],
) -> set[str]:
    spec = problem.spec
    libraries = {"cudart", *_checked(spec, release)}
    wheels: set[str] = set()
    for name in found.keys() & PROJECTS.keys():
        project, version = PROJECTS[name], found[name]
        libraries.update(project.libraries)
        wheels.update(project.adds, project.devel_adds if spec.flavor == "devel" else ())
        # Another build is taken to need cuDNN if the default one does.
        if any(rule.cudnn for rule in project.matching(version)) and pairing.cudnns:
            libraries.add("cudnn")
    for name in contents:
        libraries.update(recipe_for(name, spec).libraries)
        libraries.update(build_without_rules(problem, name, found[name], contents[name]).libraries)
    if spec.cudnn not in (None, "none") or pairing.cudnn_wheel in found or "cudnn" in libraries:
        libraries.update(["cudnn", *CUDNN_LIBRARIES])
    if nvcc_users(contents):
        wheels.add("ninja")
    if spec.flavor == "devel" or nvcc_users(contents):
        libraries.update(["profiler", *(COMPILER_LIBRARIES if pairing.major >= 13 else ())])

    for library in libraries:
        wheels.update(release.libraries.get(library, ()))
        if library in BY_NAME and BY_NAME[library].separate:
            wheels.add(BY_NAME[library].wheel_for(pairing.major))
    return wheels


def nvcc_users(contents: Mapping[str, Contents]) -> list[str]:
    """List the packages that run nvcc when used: by the tables, or as they have sources and need ninja."""
    return [
        name
        for name, wheel in contents.items()
        if any(it.runs_nvcc and re.fullmatch(it.packages, name) for it in all_compilers())
        or (wheel.has_cuda_sources and any(re.match(r"ninja\b(?!.*extra)", line) for line in wheel.requires))
    ]


def _checked(spec: Spec, release: Release) -> list[str]:
    """List the spec's libraries, and refuse an unknown name.

    A default library may be absent from an old release, as nvJitLink is from CUDA 11.
    """
    known = sorted({*release.libraries, *(it.name for it in LIBRARIES if it.separate or it.default)})
    names = named_libraries(spec)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            raise BadInput(
                f"{spec.origin('libraries')}: CUDA {release.version} has no library named {name}",
                (f"Did you mean {close[0]}? " if close else "") + f"It has {', '.join(known)}.",
            )
    return names
