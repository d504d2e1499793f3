"""Words a refusal: the cause, the remedies that no resolution can prove, and the changes that resolve."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from packaging.version import Version

from imgbuild.check.nvidia import named_major
from imgbuild.errors import ImgbuildError, Refused
from imgbuild.fetch.indexes import index_for
from imgbuild.fetch.recipes import NVIDIA_INDEX, recipe_for
from imgbuild.fetch.rules import PROJECTS, RENAMED, is_framework
from imgbuild.host import progress
from imgbuild.lock import Lock
from imgbuild.solve.archives import Stub, Unavailable
from imgbuild.solve.bundled import bundle_mismatches, other_build
from imgbuild.solve.causes import find_cause
from imgbuild.solve.edits import Edits
from imgbuild.solve.pairings import allowed_minors
from imgbuild.solve.problem import Problem
from imgbuild.solve.suggestions import suggest
from imgbuild.solve.uv import Failure, Unsolvable
from imgbuild.spec.model import Origin

_MOST_SUSPECTS = 6
_MOST_WITH_OFFERS = 3
"""Finding offers takes seconds for each."""


def refusal(problem: Problem, failure: Failure, *, offers: bool = True) -> Refused:
    progress.doing("looking for the cause of a conflict")
    cause = find_cause(problem, failure)
    movable = [name for name in cause.roots if name not in problem.local][:_MOST_SUSPECTS]
    wanted = offers and not problem.trial
    found = suggest(problem, movable, cause.is_about_python, cause.bundle) if wanted else []

    where = cause.rows[0][0] if cause.rows else problem.spec.origin("packages")
    own = [origin for origin, _, _ in cause.rows if origin.file == problem.spec.path]
    if cause.bundle and any(bundle_mismatches(problem, cause.bundle)):
        hints = other_build(problem, cause.bundle)
    else:
        hints = list(_hints(problem, cause.roots, cause.failure))
    remedy = [*hints, *listed(found)]
    if any(origin.file.suffix == ".lock" or origin.file.match("pylock*") for origin, _, _ in cause.rows):
        remedy.append("Make the change in pyproject.toml, then lock again with uv or Poetry.")
    return Refused(
        "\n".join([cause.heading, *cause.lines()]),
        "\n".join(remedy) or "Remove or change one of these lines.",
        origin=max(own, key=lambda origin: origin.line, default=where),
    )


def listed(found: list[str]) -> list[str]:
    opening = {1: "This resolves:", 2: "Either of these resolves:"}.get(len(found), "Any of these resolves:")
    return [opening, *(f"  {suggestion}" for suggestion in found)] if found else []


def every_refusal(problem: Problem, error: Unsolvable) -> list[ImgbuildError]:
    """Explain a failure. If packages are missing, go on without them, lest they be met one run at a time."""
    groups: list[tuple[set[str], Unsolvable]] = []
    rest, latest = problem, error
    while roots := _missing(rest, latest):
        groups.append((roots, latest))
        rest = _without(rest, roots)
        request, found = problem.resolver.widened(rest.request(), problem.target)
        rest = replace(rest, archives=request.archives)
        if not isinstance(found, Unsolvable):
            break
        latest = found
    problem = replace(problem, archives=rest.archives)

    errors: list[ImgbuildError] = []
    for roots, each in groups or [(set(), error)]:
        if isinstance(each, Unavailable):
            errors += _faults(problem, each)
        else:
            others = {name for names, _ in groups for name in names} - roots
            errors.append(
                refusal(_without(problem, others), each.failure, offers=len(groups) <= _MOST_WITH_OFFERS)
            )
    return errors


def together(errors: Sequence[ImgbuildError]) -> ImgbuildError:
    if len(errors) == 1:
        return errors[0]
    texts = [f"{len(errors)} packages cannot be had", *map(str, errors)]
    worst = max(errors, key=lambda error: isinstance(error, Refused))
    kind = next(it for it in type(worst).__mro__ if it.__base__ is ImgbuildError)
    error: ImgbuildError = kind("\n\n".join(texts))
    error.packages = tuple(entry for it in errors for entry in it.packages)
    return error


def _missing(problem: Problem, error: Unsolvable) -> set[str]:
    """List the named packages that cannot be had, or that need one which cannot."""
    if isinstance(error, Unavailable):
        return {root for name in error.faults for root in error.found.roots(name)} & set(problem.requirements)
    return set(problem.requirements) & error.failure.names if error.failure.is_missing else set()


def _without(problem: Problem, names: Collection[str]) -> Problem:
    packages = tuple(package for package in problem.spec.packages if package.name not in names)

    def try_change(edits: Edits) -> Lock | Failure:
        return problem.try_change(replace(edits, without=(*edits.without, *names)))

    return replace(problem, spec=replace(problem.spec, packages=packages), try_change=try_change)


def _faults(problem: Problem, failure: Unavailable) -> Iterator[Refused]:
    def where(name: str) -> tuple[Origin, str]:
        users = [it for it in problem.packages if it.name in failure.found.roots(name)]
        own = next((it for it in users if it.name == name), users[0] if users else None)
        origin = own.origin if own else problem.spec.origin("packages")
        return origin, f" (for {own.name})" if own and own.name != name else ""

    stubs = [fault for fault in failure.faults.values() if isinstance(fault, Stub)]
    if stubs:
        origin, user = where(stubs[0].name)
        names = " and ".join(stub.name for stub in stubs)
        message = f"the index has only a placeholder for {names}{user}, whose wheels are on NVIDIA's index"
        yield Refused(message, _stub_remedy(problem, stubs), origin=origin)
    for name, fault in failure.faults.items():
        if not isinstance(fault, Stub):
            origin, user = where(name)
            first, *more = fault.cause.splitlines()
            yield Refused("\n".join([first + user, *more]), fault.remedy, origin=origin)


def _stub_remedy(problem: Problem, stubs: Sequence[Stub]) -> str:
    """Give the line to add. Plain `tensorrt` means the newest CUDA, which the spec may not have."""
    wanted, lines = (problem.spec.cuda or "").partition(".")[0], []
    indexes = {stub.name: stub.index for stub in stubs}
    if (
        wanted
        and "tensorrt" in problem.requirements
        and str(named_major(stubs[0].name)) not in (wanted, "None")
    ):
        lines.append(f"  packages: [tensorrt-cu{wanted}]   # in place of tensorrt")
        indexes = {re.sub(r"-cu\d+", f"-cu{wanted}", name): index for name, index in indexes.items()}
    pairs = ", ".join(f"{name}: {index}" for name, index in indexes.items())
    return "\n".join(["Add to the spec (that index is not checked here):", *lines, f"  indexes: {{{pairs}}}"])


def _hints(problem: Problem, names: Sequence[str], failure: Failure) -> Iterator[str]:
    for name in names:
        if name in RENAMED:
            yield f"{name} is the name of no wheel that runs."
        elif not index_for(name, problem.spec.indexes):
            yield from _other_index(problem, name)
    if any(name in RENAMED for name in names):
        return
    if lacking := sorted({*names, *failure.names} & problem.index.lacking.keys()):
        yield (
            f"`indexes` sends {lacking[0]} to {problem.index.lacking[lacking[0]]}, which does not list it. "
            "If it belongs elsewhere, name the packages there one by one, and not by a pattern. "
            "If that index is private, put its login in ~/.netrc."
        )
    elif failure.no_wheel:
        yield from _no_wheel(problem, failure.no_wheel)
    elif failure.unknown_package:
        yield "Check the spelling. For a private package, name its index under `indexes`."


def _no_wheel(problem: Problem, name: str) -> Iterator[str]:
    if repository := recipe_for(name, problem.spec).repository:
        yield f"Its source is in a repository. Choose a tag there, and use:\n  {name} @ git+{repository}@TAG"
    elif named_major(name) and not index_for(name, problem.spec.indexes):
        yield "If it is NVIDIA's, as RAPIDS is, its wheels are on NVIDIA's index (not checked here):"
        yield f"  indexes: {{{name}: {NVIDIA_INDEX}}}"
    elif not is_framework(name) and not problem.resolver.releases(name, problem.target):
        yield (
            "There is no source archive to build it from either. Name its repository, "
            f"as `{name} @ git+URL@REF`, or an index that has it under `indexes`."
        )


def _other_index(problem: Problem, name: str) -> Iterator[str]:
    project = PROJECTS.get(name)
    if project is None or not project.index:
        return
    if tag := re.search(r"==([^,]+)\+cu(\d\d)(\d)", str(problem.requirements[name])):
        address = project.index.format(cuda=tag[2] + tag[3], major=tag[2])
        yield f"A +cu{tag[2]}{tag[3]} build is only on the project's own index (not checked here). Add:"
        yield f"  indexes: {{{name}: {address}}}"
        return
    minors = allowed_minors(problem)
    if not problem.spec.cuda or len(minors) != 1:
        return
    digits, minor = f"{minors[0].major}{minors[0].minor}", minors[0]
    for version in reversed(problem.wanted_versions(name)):
        rules = project.matching(version)
        if any(rule.has_build(minor) for rule in rules) and _same_cudnn_major(problem, version, name):
            yield f"The project's own index has had a CUDA {minor} build (not checked here). To try it:"
            yield f"  packages: [{name}=={version}]"
            yield f"  indexes: {{{name}: {project.index.format(cuda=digits, major=minor.major)}}}"
            return


def _same_cudnn_major(problem: Problem, version: Version, name: str) -> bool:
    typed = problem.spec.cudnn
    own = (rule.cudnn.lstrip("<>=") for rule in PROJECTS[name].matching(version) if rule.cudnn)
    return typed is None or all(each.partition(".")[0] == typed.partition(".")[0] for each in own)
