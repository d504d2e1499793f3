"""Which of NVIDIA's wheels a stack holds: those the spec names, and those its packages load."""

import difflib
import re
from collections.abc import Mapping

from packaging.version import Version

from imgbuild.errors import BadInput
from imgbuild.solve import cuda
from imgbuild.solve.frameworks import PROJECTS
from imgbuild.solve.problem import Line, Problem
from imgbuild.solve.toolkit import Release
from imgbuild.spec.model import Spec

_ALIASES = {"runtime": "cudart", "cublaslt": "cublas", "nvtoolsext": "nvtx"}
_SEPARATE = ("nccl", "cudnn", "cusparselt", "nvshmem")


def named_libraries(spec: Spec) -> list[str]:
    if spec.libraries is None:
        return list(cuda.DEFAULT_LIBRARIES)
    bare = (re.sub(r"^(lib|nvidia[-_])?(cuda[-_])?|[-_]cu\d+$", "", name.lower()) for name in spec.libraries)
    return sorted({_ALIASES.get(name, name) for name in bare})


def wanted_wheels(problem: Problem, line: Line, release: Release, found: Mapping[str, Version]) -> set[str]:
    spec = problem.spec
    libraries = {"cudart", *_checked(spec, release)}
    wheels: set[str] = set()
    for name in found.keys() & PROJECTS.keys():
        project, version = PROJECTS[name], found[name]
        libraries.update(project.libraries)
        wheels.update(project.adds)
        # Another build is taken to need cuDNN if the default one does.
        if any(rule.cudnn for rule in project.matching(version)) and line.cudnns:
            libraries.add("cudnn")
    if spec.cudnn not in (None, "none") or line.cudnn_wheel in found or "cudnn" in libraries:
        libraries.update(["cudnn", *cuda.CUDNN_LIBRARIES])
    if spec.flavor == "devel":
        libraries.update(["profiler", *(cuda.COMPILER_LIBRARIES if line.major >= 13 else ())])
        if "torch" in found:
            wheels.add("ninja")  # torch.utils.cpp_extension builds with it.

    for library in libraries:
        wheels.update(release.libraries.get(library, ()))
        if library in _SEPARATE:
            wheels.add(cuda.wheel_name(library, line.major))
    return wheels


def _checked(spec: Spec, release: Release) -> list[str]:
    """A default library may be absent from an old release, as nvJitLink is from CUDA 11."""
    known = sorted({*release.libraries, *_SEPARATE, *cuda.DEFAULT_LIBRARIES})
    names = named_libraries(spec)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            raise BadInput(
                f"{spec.origin('libraries')}: CUDA {release.version} has no library named {name}",
                (f"Did you mean {close[0]}? " if close else "") + f"It has {', '.join(known)}.",
            )
    return names
