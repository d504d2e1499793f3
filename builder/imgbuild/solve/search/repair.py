"""Resolves on one pairing, again and again, until every rule holds and nothing needed is missing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild import fetch
from imgbuild.cache.folders import Folder
from imgbuild.files import write_atomic
from imgbuild.frameworks.model import Rule, admits
from imgbuild.frameworks.tables import GPU_PARTS, PROJECTS, SUBSTITUTES
from imgbuild.nvidia.libraries import named_major
from imgbuild.solve.index.toolkit import Release
from imgbuild.solve.index.uv import Request, Resolution, Unsolvable, resolve
from imgbuild.solve.search.libraries import wanted_wheels
from imgbuild.solve.search.pairings import pairing_constraints, version_range
from imgbuild.solve.search.problem import Pairing, Problem


@dataclass(frozen=True)
class Resolved:
    request: Request
    resolution: Resolution


@dataclass(frozen=True)
class _Repair:
    options: list[Request]
    """Tried in order."""
    reason: str = ""


def first_request(problem: Problem, pairing: Pairing) -> Request:
    request = problem.request()
    parts: list[str] = []
    for name, requirement in problem.requirements.items():
        if name in GPU_PARTS and not problem.is_other_build(name):
            # An extra such as [cuda12] names its family, and the pairing's bans do the rest.
            named = {named_major(f"-{extra}") for extra in requirement.extras} & set(GPU_PARTS[name])
            parts += GPU_PARTS[name][next(filter(None, named), pairing.major)]
    constraints = (name + specifier for name, specifier in pairing_constraints(problem, pairing).items())
    return replace(request, requirements=(*request.requirements, *parts), constraints=tuple(constraints))


def resolve_with_repairs(
    problem: Problem, pairing: Pairing, request: Request, release: Release | None = None
) -> Resolved:
    """Resolve until every rule holds.

    Given a toolkit release, this also adds its libraries, cuDNN and the placeholders.
    """
    return apply_repairs(
        problem, pairing, Resolved(request, resolve(request, problem.target, problem.index)), release
    )


def apply_repairs(problem: Problem, pairing: Pairing, found: Resolved, release: Release | None) -> Resolved:
    resolution = found.resolution
    request = replace(found.request, preferred={**found.request.preferred, **resolution.pins})
    repair = next(_repairs(problem, pairing, request, resolution, release), None)
    if repair is None:
        return found
    failures = []
    for option in repair.options:
        try:
            return resolve_with_repairs(problem, pairing, option, release)
        except Unsolvable as failure:
            failures.append(failure)
    raise Unsolvable(f"{repair.reason}\n{failures[0]}".strip())


def _repairs(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution, release: Release | None
) -> Iterator[_Repair]:
    for name, version in found.versions.items():
        is_placeholder = name in request.local and name not in problem.local
        if name in PROJECTS and not is_placeholder:
            yield from _broken_rules(problem, pairing, request, found, name, version)
    if release is None:
        return

    if missing := sorted(wanted_wheels(problem, pairing, release, found.versions) - set(found.versions)):
        yield _Repair([replace(request, requirements=(*request.requirements, *missing))])
    yield from _cudnn_followers(problem, pairing, request, found)
    yield from _substitutions(request, found)


def _broken_rules(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution, name: str, version: Version
) -> Iterator[_Repair]:
    """Propose repairs for a package's broken rules.

    Either the other package gives way, or this one leaves the releases that have the rule.
    """
    for rule in PROJECTS[name].matching(version):
        cudnn = [pairing.cudnn_wheel + rule.cudnn] if rule.cudnn and problem.rules(name, version) else []
        for need in map(Requirement, (*rule.requires, *cudnn)):
            if need.name in found.versions and not admits(str(need.specifier), found.versions[need.name]):
                yield _Repair(
                    [
                        _constrained(request, str(need), name + rule.versions),
                        _constrained(request, name + _outside(problem, name, rule)),
                    ],
                    f"{name} {version} needs {need}, though its metadata may not say so ({rule.source}).",
                )


def _cudnn_followers(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution
) -> Iterator[_Repair]:
    """Move cudnn-frontend to the release made for the locked cuDNN, if the spec leaves room for it."""
    cudnn = found.versions.get(pairing.cudnn_wheel)
    for name, project in PROJECTS.items():
        if cudnn is None or project.follows != "cudnn" or name not in found.versions:
            continue
        versions = problem.versions(name)
        in_step = [
            each for each in versions if all(admits(r.best_with_cudnn, cudnn) for r in project.matching(each))
        ]
        accepted = f"{name}=={found.versions[name]}"
        if found.versions[name] not in in_step and accepted not in request.constraints:
            yield _Repair(
                [
                    _constrained(request, name + version_range(in_step, versions)),
                    _constrained(request, accepted),
                ]
            )


def _substitutions(request: Request, found: Resolution) -> Iterator[_Repair]:
    for loser, winner, local, always in SUBSTITUTES:
        if winner not in found.versions or loser in request.local or not (always or loser in found.versions):
            continue
        version = found.versions[winner]
        placeholder = _placeholder(loser, f"{version.public}+{local}")
        options = [
            replace(
                _constrained(request, f"{winner}=={version}"), local={**request.local, loser: placeholder}
            )
        ]
        # A ceiling on the loser has to hold for the package that stands in for it.
        if found.versions.get(loser, version).release < version.release:
            options.append(_constrained(request, f"{winner}<={found.versions[loser]}"))
        yield _Repair(options, f"{winner} {version} takes the place of {loser}, which has the same files.")


def _placeholder(name: str, version: str) -> Path:
    filename, content = fetch.placeholder_wheel(name, version)
    path = Folder.PLACEHOLDERS.path() / filename
    write_atomic(path, content)
    return path


def _outside(problem: Problem, name: str, rule: Rule) -> str:
    versions = problem.versions(name)
    return (
        version_range([version for version in versions if not admits(rule.versions, version)], versions)
        or "<0"
    )


def _constrained(request: Request, *constraints: str) -> Request:
    return replace(request, constraints=(*request.constraints, *constraints))
