"""Holds a stack to the hashes that a project's own files give."""

from packaging.version import Version

from imgbuild.errors import Refused
from imgbuild.lock.model import LockedFile, Stack, Wheel
from imgbuild.solve.index.target import Target
from imgbuild.solve.locks.status import unlisted_files
from imgbuild.solve.search.problem import Problem


def with_listed_hashes(stack: Stack, problem: Problem) -> Stack:
    """Take, as pip would, another wheel of a release where only that one is listed. Refuse the rest."""
    wheels, lines = {wheel.name: wheel for wheel in stack.wheels}, []
    for package, file in unlisted_files(problem.index.spec, stack):
        if other := _listed_wheel(file, package.hashes, problem, problem.target):
            wheels[file.name] = other
        else:
            lines.append(
                f"{package.origin}: {file.filename} has sha256 {file.sha256}, which is not listed there"
            )
    if lines:
        remedy = "If you trust the file, write the hashes again with the tool that wrote them, for Linux too."
        raise Refused("\n".join(lines), remedy)
    return stack.model_copy(update={"wheels": tuple(wheels.values())})


def _listed_wheel(
    file: LockedFile, hashes: tuple[str, ...], problem: Problem, target: Target
) -> Wheel | None:
    if not isinstance(file, Wheel) or file.source not in ("index", "page"):
        return None
    listed = (
        it for it in problem.index.files(file.name) if it.sha256 in hashes and it.filename.endswith(".whl")
    )
    ranked = [
        (rank, it.filename)
        for it in listed
        if Version(it.filename.split("-")[1]) == Version(file.version)
        and (rank := target.preference(it.filename))
    ]
    return (
        problem.index.wheel(file.name, max(ranked)[1]).model_copy(update={"role": file.role})
        if ranked
        else None
    )
