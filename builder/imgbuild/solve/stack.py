"""Turns a solution into a platform's part of the lock: its wheels, its sources and a child's constraints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import Specifier
from packaging.version import Version

from imgbuild.check.gpus import ARCHITECTURES, cudnn_code, runs_on, toolkit_code
from imgbuild.check.nvidia import MINORS, driver_floor, family_wheels
from imgbuild.errors import Refused
from imgbuild.fetch.claims import with_claimed_gpus
from imgbuild.fetch.rules import PROJECTS, is_framework
from imgbuild.lock import ROLES, CondaPackage, LockedFile, Source, Stack, Wheel, with_nested
from imgbuild.solve.archives import Buildable
from imgbuild.solve.bundled import Bundle
from imgbuild.solve.index import best_of, wheel_at
from imgbuild.solve.needs import nvcc_users
from imgbuild.solve.pairings import pairing_constraints
from imgbuild.solve.pins import unlisted_files
from imgbuild.solve.planning import Against, Planner
from imgbuild.solve.problem import Problem
from imgbuild.solve.refusals import together
from imgbuild.solve.search import Solution, is_kept
from imgbuild.solve.serving import wheels_code
from imgbuild.solve.system import compiler_packages, python_packages, system_packages
from imgbuild.solve.target import version_range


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

    versions = solution.versions
    rules = [rule for name, version in versions.items() for rule in problem.rules(name, version)]
    code = [toolkit_code(str(minor)), *(rule.code for rule in rules if rule.code)]
    code += [cudnn_code(solution.cudnn.release)] if solution.cudnn else []
    bundle = Bundle.of(problem, versions["torch"]) if solution.pairing.is_bundled else None
    code += [bundle.code] if bundle else []
    cudnn = bundle.cudnn if bundle else solution.cudnn
    gpus = tuple(row.name for row in ARCHITECTURES if all(runs_on(each, row.name) for each in code))
    newest_ptx = max([minor, *(Version(rule.built) for rule in rules if rule.built)])
    own_python = base.python == problem.target.python
    nvcc_for = nvcc_users(problem.contents(solution.resolution)) if solution.pairing.has_nvcc else []
    stack = Stack(
        cuda=str(solution.release.version),
        cudnn=str(cudnn) if cudnn else None,
        bundled_by="torch" if bundle else "",
        python=problem.target.python,
        wheels=_with_code(wheels, wheels_code(problem, solution.resolution), gpus),
        system=system_packages(spec, base, minor, versions, nvcc_for, own_python=own_python),
        conda=_conda(problem, solution, own_python, bool(nvcc_for), kept),
        constraints=_child_constraints(problem, solution, wheels),
        driver=driver_floor(str(minor)),
        ptx_driver=MINORS[str(newest_ptx)].driver if str(newest_ptx) in MINORS else None,
        gpus=gpus,
    )
    return with_claimed_gpus(stack)


def _with_code(
    wheels: Sequence[Wheel], code: Mapping[str, tuple[str, ...]], gpus: Sequence[str]
) -> tuple[Wheel, ...]:
    """Note the code of each wheel that lacks machine code for one of these GPUs."""

    def noted(wheel: Wheel) -> Wheel:
        own = code.get(wheel.name, ())
        is_native = all(runs_on((it for it in own if it.startswith("sm_")), gpu) for gpu in gpus)
        return wheel.model_copy(update={"code": () if is_native else own})

    return tuple(map(noted, wheels))


def _wheels(problem: Problem, solution: Solution, planner: Planner) -> list[Wheel]:
    found = solution.resolution
    placeholders, versions = problem.placeholders(found), problem.real_versions(found)
    if "pip" not in problem.requirements and "pip" not in problem.pins:
        versions.pop("pip", None)  # The image's venv has it.
    wheels = planner.files(versions, found, problem.target)[0]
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
            packages += python_packages(target, kept)
        has_wheel = solution.pairing.major >= 13
        if runs_nvcc or (problem.spec.flavor == "devel" and not has_wheel):
            key = "packages" if has_wheel else "flavor"
            is_same = has_wheel or problem.preferred_cuda == release.version
            packages += compiler_packages(target, release, kept if is_same else ())
    except Refused as error:
        raise Refused(error.cause, error.remedy, origin=problem.spec.origin(key)) from None
    return packages


def _child_constraints(problem: Problem, solution: Solution, wheels: Sequence[Wheel]) -> tuple[str, ...]:
    """List what keeps a child image's `pip install` from breaking the stack.

    That is the GPU stack's pins, the ranges of frameworks that would fit, and bans on other families.
    """
    pairing = replace(solution.pairing, cudnns=(solution.cudnn,)) if solution.cudnn else solution.pairing
    ranges = pairing_constraints(problem, pairing)
    if not solution.cudnn and not pairing.is_bundled:
        # The child may bring a cuDNN, but only through a package that declares it.
        without = pairing_constraints(problem, replace(pairing, cudnns=()))
        ranges |= {name: without[name] for name in without if name in PROJECTS and PROJECTS[name].libraries}
        ranges.pop(pairing.cudnn_wheel, None)

    for name, project in PROJECTS.items():
        if ranges.get(name) == "<0" and not project.libraries:
            # A build from the project's own index may fit, and the default one declares why it does not.
            versions = problem.versions(name)
            built = [
                each
                for each in versions
                if any(r.has_build(pairing.minors[0]) for r in project.matching(each))
            ]
            ranges[name] = version_range(built, versions)

    for wheel in wheels:
        rules = PROJECTS[wheel.name].matching(Version(wheel.version)) if wheel.name in PROJECTS else []
        for need in (Requirement(text) for rule in rules for text in rule.requires):
            # Where a pin has overruled the rule, a child must be able to keep it.
            if need.name not in solution.versions or solution.versions[need.name] in need.specifier:
                ranges[need.name] = str(need.specifier)
    for package in problem.constraints:
        own = sorted(map(_plain, Requirement(package.requirement).specifier))
        ranges[package.name] = ",".join(filter(None, [ranges.get(package.name), *own]))
    pinned = [wheel for wheel in wheels if wheel.role != "other" or wheel.source == "placeholder"]
    ranges |= {wheel.name: f"=={wheel.version}" for wheel in pinned}
    # Pins, then ranges, then bans.
    order = sorted(ranges, key=lambda name: (ranges[name] == "<0", not ranges[name].startswith("=="), name))
    return tuple(name + ranges[name] for name in order if ranges[name])


def _plain(specifier: Specifier) -> str:
    """Spell a limit as a lock can hold it: with a normalised version, and without ~=."""
    if specifier.operator == "===":
        return ""
    version, star = Version(specifier.version.removesuffix(".*")), ".*" * specifier.version.endswith(".*")
    if specifier.operator == "~=":
        return f">={version},=={'.'.join(map(str, version.release[:-1]))}.*"
    return f"{specifier.operator}{version}{star}"


def with_listed_hashes(stack: Stack, problem: Problem) -> Stack:
    """Keep a stack to the hashes that a project's own files give.

    As pip would, take another wheel of a release where only that one is listed. Refuse the rest.
    """
    wheels, lines = {wheel.name: wheel for wheel in stack.wheels}, []
    for package, file in unlisted_files(problem.index.spec, stack):
        if other := _listed_wheel(file, package.hashes, problem):
            wheels[file.name] = other
        else:
            lines.append(
                f"{package.origin}: {file.filename} has sha256 {file.sha256}, which is not listed there"
            )
    if lines:
        remedy = "If you trust the file, write the hashes again with the tool that wrote them, for Linux too."
        raise Refused("\n".join(lines), remedy)
    return stack.model_copy(update={"wheels": tuple(wheels.values())})


def _listed_wheel(file: LockedFile, hashes: tuple[str, ...], problem: Problem) -> Wheel | None:
    if not isinstance(file, Wheel) or file.source not in ("index", "page"):
        return None
    index = problem.index
    listed = (it for it in index.wheels(file.name, Version(file.version)) if it.sha256 in hashes)
    best = best_of(listed, problem.target)
    return index.wheel(file.name, best.filename).model_copy(update={"role": file.role}) if best else None


def with_sources(stack: Stack, problem: Problem, solution: Solution, planner: Planner) -> Stack:
    found, target = solution.resolution, problem.target
    built = {name: it for name, it in found.versions.items() if name not in (*stack.packages, "pip")}
    candidates = [*planner.files(built, found, target)[1], *_insisted_on(stack, problem)]
    if not candidates:
        return stack
    names = {candidate.source.name for candidate in candidates}
    stack = stack.model_copy(update={"wheels": tuple(it for it in stack.wheels if it.name not in names)})
    against, sources, faults = Against(stack, solution, target), [], []
    for candidate in sorted(candidates, key=lambda it: it.source.name):
        try:
            sources.append(planner.plan(candidate, target, against))
        except Refused as fault:
            users = (it for it in problem.packages if it.name in found.roots(candidate.source.name))
            origin = next((package.origin for package in users), problem.spec.origin("packages"))
            faults.append(Refused(fault.cause, fault.remedy, origin=origin))
    if faults:
        raise together(faults)

    needed = {name for it in candidates for name in it.recipe.runs_with if planner.base.apt}
    changes = {"sources": tuple(sources), "system": tuple(sorted({*stack.system, *needed}))}
    return with_claimed_gpus(planner.with_nvcc(against, sources).model_copy(update=changes))


def source_notices(problem: Problem, stack: Stack) -> Iterator[str]:
    """Report an entry of `source` that has no effect, and a compile that another release would spare."""
    spec, built = problem.spec, {source.name for source in with_nested(stack.sources)}
    own = {name for name, entry in spec.source.items() if not entry.takes_wheel}
    for name in sorted(own - built - (spec.parent.source.keys() if spec.parent else set())):
        why = "it is a wheel, with no source archive" if name in stack.packages else "nothing installs it"
        yield f"{spec.origin('source')}: `source` has no effect on {name}: {why}"
    for source in stack.sources:
        if source.compiler != "none" and not is_kept(problem, source.name, Version(source.version)):
            yield from _nearest_wheel(problem, source)


def _nearest_wheel(problem: Problem, source: Source) -> Iterator[str]:
    index, name, version = problem.index, source.name, Version(source.version)
    if source.kind == "index" and name not in problem.spec.source:
        newer = (it for it in index.versions(name, problem.target.machine) if it > version)
        if nearest := next((it for it in newer if index.best_file(name, it, problem.target)), None):
            lacks = f"{name} {version} has no wheel for Python {problem.target.python}"
            yield f"{lacks}, so it will be compiled. {name}=={nearest} has one."


def _insisted_on(stack: Stack, problem: Problem) -> Iterator[Buildable]:
    """Yield the releases that have a wheel, and that the spec says how to build all the same."""
    for wheel in stack.wheels:
        entry = problem.spec.source.get(wheel.name)
        if entry and not entry.takes_wheel and (wheel.source, wheel.role) == ("index", "other"):
            version = Version(wheel.version)
            if version in problem.index.archives_of(wheel.name, problem.target):
                yield problem.resolver.candidate(wheel.name, version, problem.target)
