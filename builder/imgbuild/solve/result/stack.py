"""Turns a solution into a platform's part of the lock."""

import re
from collections.abc import Sequence
from typing import Literal

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from imgbuild import progress
from imgbuild.errors import Refused
from imgbuild.frameworks.tables import PROJECTS, is_framework
from imgbuild.lock.model import ROLES, Base, CondaPackage, Stack, Wheel
from imgbuild.nvidia.gpus import ARCHITECTURES, cudnn_code, runs_on, toolkit_code
from imgbuild.nvidia.libraries import family_wheels
from imgbuild.nvidia.releases import FAMILIES, MINORS
from imgbuild.solve.index.packages import measure
from imgbuild.solve.index.uv import choose_wheels
from imgbuild.solve.result import conda
from imgbuild.solve.result.constraints import child_constraints
from imgbuild.solve.result.system import system_packages
from imgbuild.solve.search.choice import Solution
from imgbuild.solve.search.libraries import nvcc_users
from imgbuild.solve.search.problem import Problem


def make_stack(
    problem: Problem, solution: Solution, base: Base, order: Sequence[Wheel], kept: Sequence[CondaPackage]
) -> Stack:
    """Make a platform's part of the lock.

    `order` is the wheels to put first where the stack has them, and `kept` conda's pins to keep.
    """
    spec, minor = problem.spec, solution.pairing.minors[0]
    place = {wheel.sha256: position for position, wheel in enumerate(order)}
    wheels = sorted(
        _wheels(problem, solution),
        key=lambda wheel: (
            place.get(wheel.sha256, len(order)),
            ROLES.index(wheel.role),
            -wheel.size,
            wheel.name,
        ),
    )
    _say_what_is_unchecked(problem, wheels)

    versions = solution.resolution.versions
    rules = [rule for name, version in versions.items() for rule in problem.rules(name, version)]
    code = [toolkit_code(str(minor)), *(rule.code for rule in rules if rule.code)]
    code += [cudnn_code(solution.cudnn.release)] if solution.cudnn else []
    newest_ptx = max([minor, *(Version(rule.built) for rule in rules if rule.built)])
    own_python = base.python == problem.target.python
    nvcc_for = _nvcc_users(problem, solution)
    return Stack(
        cuda=str(solution.release.version),
        cudnn=str(solution.cudnn) if solution.cudnn else None,
        python=problem.target.python,
        wheels=tuple(wheels),
        system=system_packages(spec, base, minor, versions, nvcc_for, own_python=own_python),
        conda=_conda(problem, solution, own_python, bool(nvcc_for), kept),
        constraints=child_constraints(problem, solution, wheels),
        driver=FAMILIES[minor.major].driver,
        ptx_driver=MINORS[str(newest_ptx)].driver if str(newest_ptx) in MINORS else None,
        gpus=tuple(row.name for row in ARCHITECTURES if all(runs_on(each, row.name) for each in code)),
    )


def _nvcc_users(problem: Problem, solution: Solution) -> list[str]:
    users = nvcc_users(solution.contents(problem))
    if users and solution.pairing.major < 12:
        progress.warn(
            f"{users[0]} compiles with nvcc, which neither NVIDIA's wheels nor conda-forge have for CUDA 11"
        )
        return []
    return users


def _wheels(problem: Problem, solution: Solution) -> list[Wheel]:
    local = solution.request.local
    versions = dict(solution.resolution.versions)
    if "pip" not in problem.requirements:
        versions.pop("pip", None)  # The image's venv has it.
    wheels = choose_wheels(
        {name: version for name, version in versions.items() if name not in local},
        problem.target,
        problem.index,
    )
    for name, path in local.items():
        size, sha256 = measure(path)
        source: Literal["local", "placeholder"] = "local" if name in problem.local else "placeholder"
        version = str(parse_wheel_filename(path.name)[1])
        wheels.append(
            Wheel(name=name, version=version, filename=path.name, size=size, sha256=sha256, source=source)
        )
    return [wheel.model_copy(update={"role": _role(wheel.name, solution)}) for wheel in wheels]


def _role(name: str, solution: Solution) -> str:
    if name == solution.pairing.cudnn_wheel:
        return "cudnn"
    if name in solution.release.pins or name in family_wheels(solution.pairing.major):
        return "cuda"
    return "framework" if is_framework(name) else "other"


def _conda(
    problem: Problem, solution: Solution, own_python: bool, runs_nvcc: bool, kept: Sequence[CondaPackage]
) -> tuple[CondaPackage, ...]:
    def still_right(role: str, name: str, version: str) -> tuple[CondaPackage, ...]:
        packages = tuple(package for package in kept if package.role == role)
        main = (package.version for package in packages if package.name == name)
        return packages if re.match(rf"{re.escape(version)}\.", next(main, "")) else ()

    target, key = problem.target, "python"
    packages: tuple[CondaPackage, ...] = ()
    try:
        if not own_python:
            packages += still_right("python", "python", target.python) or conda.python_packages(target)
        if runs_nvcc and solution.pairing.major >= 13:
            key, minor = "packages", solution.pairing.minors[0]
            stub = still_right("nvcc", conda.stub_name(target), str(minor))
            packages += stub or conda.stub_packages(target, minor)
        elif (runs_nvcc or problem.spec.flavor == "devel") and solution.pairing.major < 13:
            key = "flavor"
            same = problem.preferred_cuda == solution.release.version
            nvcc = still_right("nvcc", "cuda-nvcc-tools", str(solution.pairing.minors[0])) if same else ()
            packages += nvcc or conda.nvcc_packages(target, solution.release)
    except Refused as error:
        raise Refused(f"{problem.spec.origin(key)}: {error.message}", error.remedy) from None
    return packages


def _say_what_is_unchecked(problem: Problem, wheels: Sequence[Wheel]) -> None:
    relying = "what it needs is checked in its binaries when the image is built"
    for wheel in wheels:
        project, version = PROJECTS.get(wheel.name), Version(wheel.version)
        if project is None or not project.framework:
            continue
        if not project.knows(version):
            known = f"newer than imgbuild's tables know (up to {project.newest})"
            progress.warn(f"{wheel.name} {version} is {known}; {relying}")
        elif problem.is_other_build(wheel.name) or version.local:
            progress.say(
                f"{wheel.name} {version} may not be the build that imgbuild's tables describe; {relying}."
            )
