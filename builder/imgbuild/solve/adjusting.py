"""Resolves on one pairing, again and again, until every rule holds and nothing needed is missing."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.check.nvidia import named_major
from imgbuild.fetch.download import placeholder_wheel
from imgbuild.fetch.evidence import Contents, declared
from imgbuild.fetch.listing import Forbidden
from imgbuild.fetch.rules import GPU_PARTS, PROJECTS, Rule, admits, substitutes_among
from imgbuild.host.cache import Folder
from imgbuild.host.files import write_atomic
from imgbuild.lock import published_lock
from imgbuild.solve.bundled import bundle_faults
from imgbuild.solve.needs import unmet_needs, wanted_wheels
from imgbuild.solve.pairings import pairing_constraints
from imgbuild.solve.problem import Adjustment, Pairing, Problem
from imgbuild.solve.serving import unserved_gpus
from imgbuild.solve.target import version_range
from imgbuild.solve.toolkit import ToolkitRelease
from imgbuild.solve.uv import Failure, Request, Resolution, Unsolvable

_ONLY_FOR_BUILDS = ("setuptools",)
"""A rule on these matters only to code that compiles extensions, so it gives way to any requirement."""


def first_request(problem: Problem, pairing: Pairing) -> Request:
    request = problem.request()
    parts: list[str] = []
    for name, requirement in problem.requirements.items():
        if name in GPU_PARTS and name in problem.direct and not problem.is_other_build(name):
            # An extra such as [cuda12] names its family, and the pairing's bans do the rest.
            named = {named_major(f"-{extra}") for extra in requirement.extras} & set(GPU_PARTS[name])
            for part in map(Requirement, GPU_PARTS[name][next(filter(None, named), pairing.major)]):
                # Or uv would reason about every release's extra, and its account would be of those.
                part.specifier &= requirement.specifier if part.name == name else ""
                parts.append(str(part))
    constraints = [name + specifier for name, specifier in pairing_constraints(problem, pairing).items()]
    for name in sorted(problem.requirements.keys() & PROJECTS.keys() - problem.local.keys()):
        # Where no release is left, the rule itself is the better reason.
        if PROJECTS[name].follows and set(left := _with_a_leader(problem, pairing, name)) & set(
            problem.wanted_versions(name)
        ):
            constraints.append(name + version_range(left, problem.versions(name)))
    return request.requiring(*parts).constrained(*constraints)


def adjust(
    problem: Problem, pairing: Pairing, found: Resolution, release: ToolkitRelease | None = None
) -> Resolution:
    """Resolve again until every rule holds.

    Given a toolkit release, this also adds its libraries, cuDNN and the placeholders.
    """
    request = replace(found.request, preferred={**found.request.preferred, **found.pins})
    adjustment = next(_adjustments(problem, pairing, request, found, release), None)
    if adjustment is None:
        return found
    unresolved, later = [], []
    for option in adjustment.options:
        try:
            is_same = replace(option, tolerated=request.tolerated) == request
            changed = replace(found, request=option) if is_same else problem.resolve(option)
        except Unsolvable as error:
            unresolved.append(error.failure)
            continue
        try:
            return adjust(problem, pairing, changed, release)
        except Unsolvable as error:
            later.append(error.failure)
    # If an option met this need, the cause is what went wrong after it.
    failure = problem.most_telling([*later[::-1], *unresolved])
    is_another_matter = failure in later and adjustment.reason.names.isdisjoint(failure.names)
    raise Unsolvable(failure if is_another_matter else failure.after(adjustment.reason))


def _adjustments(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution, release: ToolkitRelease | None
) -> Iterator[Adjustment]:
    yield from bundle_faults(problem, pairing, request, found)
    real = problem.real_versions(found)
    for name in filter(PROJECTS.__contains__, real):
        yield from _broken_rules(problem, pairing, request, found, name)
    yield from _needs_of_sources(problem, pairing, request, found)
    contents = problem.contents(found)
    yield from _pre_releases(problem, request, found, contents)
    yield from unmet_needs(problem, pairing, request, found, contents)
    yield from unserved_gpus(problem, request, found)
    yield from _preferences(problem, request, found)
    if release is None:
        return

    if missing := sorted(wanted_wheels(problem, pairing, release, real, contents) - set(found.versions)):
        yield Adjustment([request.requiring(*missing)])
    yield from _cudnn_followers(problem, pairing, request, found)
    yield from _substitutions(problem, request, found, contents)
    yield from _prebuilt(problem, release, request, found)


def _needs_of_sources(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution
) -> Iterator[Adjustment]:
    """Rule out a CUDA that a source cannot be compiled for, and add what it requires on this one."""
    for candidate in problem.resolver.sources_in(found):
        name = candidate.source.name
        if candidate.needs_nvcc and not pairing.has_nvcc:
            heading = f"{name} has kernels to compile, and there is no nvcc for CUDA {pairing.major}"
            text = "NVIDIA's wheels and conda-forge have nvcc only from CUDA 12 on."
            if pairing.major >= 12:
                heading, text = f"{heading} inside torch", "nvcc needs the headers in NVIDIA's wheels."
            yield Adjustment([], Failure(text, frozenset([name]), heading, is_about_stack=True))
        own = candidate.requirements_on(pairing.major)
        if missing := [line for line in own if line not in request.requirements]:
            yield Adjustment([request.requiring(*missing)])


def _pre_releases(
    problem: Problem, request: Request, found: Resolution, contents: Mapping[str, Contents]
) -> Iterator[Adjustment]:
    """Rule out a pre-release that nobody asked for. uv takes one when no final release has a wheel."""
    for name, version in found.versions.items():
        if not version.is_prerelease or name in request.local:
            continue
        asked = [Requirement(text) for text in (*request.requirements, *request.overrides)]
        asked += [Requirement(package.requirement) for package in problem.spec.constraints]
        for user in contents.keys() & found.needed_by[name]:
            asked += [requirement for _, requirement in declared(contents[user], problem.target.markers)]
        ranges = [requirement.specifier for requirement in asked if requirement.name == name]
        releases = [it for it in problem.index.releases(name) if problem.existed(name, it)]
        finals = [it for it in releases if not it.is_prerelease and all(it in each for each in ranges)]
        if finals and not any(each.prereleases for each in ranges):
            early = {version, *(it for it in releases if it.is_prerelease)}
            yield Adjustment([request.constrained(name + ",".join(f"!={it}" for it in sorted(early)))])


def _broken_rules(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution, name: str
) -> Iterator[Adjustment]:
    """Propose adjustments for a package's broken rules.

    Either the other package gives way, or this one leaves the releases that have the rule.
    """
    version = found.versions[name]
    for rule in PROJECTS[name].matching(version):
        cudnn = [pairing.cudnn_wheel + rule.cudnn] if rule.cudnn and problem.rules(name, version) else []
        for need in map(Requirement, (*rule.requires, *cudnn)):
            if need.name in found.versions and not admits(str(need.specifier), found.versions[need.name]):
                options = [
                    request.constrained(str(need), name + rule.versions),
                    request.constrained(name + _outside(problem, pairing, name, rule)),
                ]
                if need.name in _ONLY_FOR_BUILDS:
                    if str(need) in request.tolerated:
                        continue
                    options[1] = request.tolerating(str(need))
                text = f"{name} {version} needs {need}, though its metadata may not say so ({rule.source})."
                yield Adjustment(options, Failure(text, frozenset([name, need.name])))


def _preferences(problem: Problem, request: Request, found: Resolution) -> Iterator[Adjustment]:
    """Hold back what an old framework works better without, if the spec leaves room for it."""
    known = (name for name in problem.real_versions(found) if name in PROJECTS)
    rules = (rule for name in known for rule in PROJECTS[name].matching(found.versions[name]))
    for need in (Requirement(text) for rule in rules for text in rule.prefers):
        version = found.versions.get(need.name)
        if version is None or version in need.specifier or str(need) in request.tolerated:
            continue
        if not problem.is_settled(need.name, version):
            without = [] if problem.raising == need.name else [request.tolerating(str(need))]
            yield Adjustment([request.constrained(str(need)), *without])


def _cudnn_followers(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution
) -> Iterator[Adjustment]:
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
            moved = name + version_range(in_step, versions)
            yield Adjustment([request.constrained(moved), request.constrained(accepted)])


def _prebuilt(
    problem: Problem, release: ToolkitRelease, request: Request, found: Resolution
) -> Iterator[Adjustment]:
    """Add a package's prebuilt kernels, if an index has them. A published parent has made its own choice."""
    parent = problem.spec.published
    stacks = published_lock(parent).platforms.values() if parent else ()
    inherited = {wheel.name for stack in stacks for wheel in stack.wheels}
    settled = {*found.versions, *(it.name for it in problem.spec.overrides)}
    for name, version in problem.real_versions(found).items():
        for entry in PROJECTS[name].prebuilt if name in PROJECTS and name not in inherited else ():
            kernels, _, label = entry.partition("+")
            if kernels in settled or (label and not problem.index.is_routed(kernels)):
                continue
            # The newest build for this CUDA family that is not newer than the image's.
            minors = range(release.version.minor, -1, -1)
            labels = [f"+{label}{release.version.major}{it}" for it in minors] if label else [""]
            build = _first_offered(problem, kernels, [Version(version.public + it) for it in labels])
            if build and (pin := f"{kernels}=={build}") not in request.tolerated:
                with_them = request.requiring(pin).constrained(f"{name}=={version}")
                yield Adjustment([with_them, request.tolerating(pin)])


def _first_offered(problem: Problem, name: str, versions: list[Version]) -> Version | None:
    """A company's mirror may refuse a package that nobody has asked it to carry."""
    try:
        offered = (it for it in versions if problem.index.best_file(name, it, problem.target))
        return next((it for it in offered if problem.existed(name, it)), None)
    except Forbidden:
        if problem.index.is_routed(name):
            raise
        return None


def _substitutions(
    problem: Problem, request: Request, found: Resolution, contents: Mapping[str, Contents]
) -> Iterator[Adjustment]:
    for loser, winner, local, always, if_files_clash in substitutes_among(contents):
        if loser in request.local or not (always or loser in found.versions):
            continue
        if if_files_clash and set(contents[winner].modules).isdisjoint(contents[loser].modules):
            continue
        version = found.versions[winner]
        placeholder = _placeholder(loser, f"{version.public}+{local}")
        options = [
            replace(request.constrained(f"{winner}=={version}"), local={**request.local, loser: placeholder})
        ]
        # A ceiling on the loser has to hold for the package that stands in for it.
        if found.versions.get(loser, version).release < version.release:
            options.append(request.constrained(f"{winner}<={found.versions[loser]}"))
        if loser in found.versions and (winner in problem.pins or not problem.raising):
            # Both may be pinned, as in a project's lock. pip would write one over the other.
            own = _placeholder(loser, f"{found.versions[loser].public}+{local}")
            options.append(replace(options[0], local={**request.local, loser: own}))
        text = f"{winner} {version} takes the place of {loser}, which has the same files."
        yield Adjustment(options, Failure(text, frozenset([winner, loser])))


def _placeholder(name: str, version: str) -> Path:
    filename, content = placeholder_wheel(name, version)
    path = Folder.PLACEHOLDERS.path() / filename
    write_atomic(path, content)
    return path


def _outside(problem: Problem, pairing: Pairing, name: str, rule: Rule) -> str:
    others = [it for it in _with_a_leader(problem, pairing, name) if not admits(rule.versions, it)]
    return version_range(others, problem.versions(name)) or "<0"


def _with_a_leader(problem: Problem, pairing: Pairing, name: str) -> list[Version]:
    """List a package's releases, less those that need a release of its framework which cannot be had."""
    project, leader = PROJECTS[name], PROJECTS[name].follows or ""
    wanted = problem.wanted_versions(leader) if problem.has_rules(leader) else []
    left = [version for version in wanted if problem.fits(leader, version, pairing)]

    def has_leader(version: Version) -> bool:
        needs = (Requirement(text) for rule in project.matching(version) for text in rule.requires)
        ranges = [str(need.specifier) for need in needs if need.name == leader]
        return not left or any(all(admits(each, it) for each in ranges) for it in left)

    return list(filter(has_leader, problem.versions(name)))
