"""Turns a solution into a platform's part of the lock."""

from collections.abc import Sequence

from packaging.version import Version

from imgbuild import progress
from imgbuild.errors import Refused
from imgbuild.frameworks.tables import PROJECTS, is_framework
from imgbuild.lock.model import ROLES, CondaPackage, Stack, Wheel
from imgbuild.nvidia.gpus import ARCHITECTURES, cudnn_code, runs_on, toolkit_code
from imgbuild.nvidia.libraries import family_wheels
from imgbuild.nvidia.releases import FAMILIES, MINORS
from imgbuild.recipe.claims import claimed_gpus
from imgbuild.solve.result import conda
from imgbuild.solve.result.constraints import child_constraints
from imgbuild.solve.result.system import system_packages
from imgbuild.solve.search.choice import Solution
from imgbuild.solve.search.libraries import nvcc_users
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.sources.places import wheel_at
from imgbuild.solve.sources.planning import Planner


def make_stack(problem: Problem, solution: Solution, planner: Planner) -> Stack:
    """Make a platform's part of the lock, without its sources. The wheels that were kept come first."""
    base, order, kept = planner.base, planner.kept.order, planner.kept.conda
    spec, minor = problem.spec, solution.pairing.minors[0]
    place = {wheel.sha256: position for position, wheel in enumerate(order)}
    wheels = sorted(
        _wheels(problem, solution, planner),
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
    stack = Stack(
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
    return stack.model_copy(update={"gpus": claimed_gpus(stack)})


def _nvcc_users(problem: Problem, solution: Solution) -> list[str]:
    users = nvcc_users(solution.contents(problem))
    if users and solution.pairing.major < 12:
        progress.warn(
            f"{users[0]} compiles with nvcc, which neither NVIDIA's wheels nor conda-forge have for CUDA 11"
        )
        return []
    return users


def _wheels(problem: Problem, solution: Solution, planner: Planner) -> list[Wheel]:
    placeholders = {name: it for name, it in solution.request.local.items() if name not in problem.local}
    versions = {name: it for name, it in solution.resolution.versions.items() if name not in placeholders}
    if "pip" not in problem.requirements:
        versions.pop("pip", None)  # The image's venv has it.
    wheels = planner.files(versions, solution.resolution, problem.target)[0]
    wheels += [wheel_at(name, path, "placeholder") for name, path in placeholders.items()]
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
    target, release, key = problem.target, solution.release, "python"
    packages: tuple[CondaPackage, ...] = ()
    try:
        if not own_python:
            packages += conda.python_packages(target, kept)
        has_wheel = solution.pairing.major >= 13
        if runs_nvcc or (problem.spec.flavor == "devel" and not has_wheel):
            key = "packages" if has_wheel else "flavor"
            is_same = has_wheel or problem.preferred_cuda == release.version
            packages += conda.compiler_packages(target, release, kept if is_same else ())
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
