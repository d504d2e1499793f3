"""One refusal for all the packages that cannot be had, so that nobody meets them one run at a time."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from imgbuild.errors import ImgbuildError, Refused
from imgbuild.nvidia.libraries import named_major
from imgbuild.solve.explain.refusal import refusal
from imgbuild.solve.index import uv_messages
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.sources.archives import Stub, Unavailable

_MOST_WITH_OFFERS = 3
"""Finding offers takes seconds for each."""


def every_refusal(problem: Problem, failure: Unsolvable) -> list[ImgbuildError]:
    """Explain a failure. If packages are missing, go on without them to find the rest."""
    groups: list[tuple[set[str], Unsolvable]] = []
    rest, latest = problem, failure
    if not _is_missing(failure):
        return [refusal(problem, failure)]
    while _is_missing(latest) and (roots := _roots(rest, latest)):
        groups.append((roots, latest))
        rest = _without(rest, roots)
        request, found = problem.index.archives.widened(rest.request(), problem.target)
        rest = replace(rest, archives=request.archives)
        if not isinstance(found, Unsolvable):
            break
        latest = found
    problem = replace(problem, archives=rest.archives)

    errors: list[ImgbuildError] = []
    for roots, each in groups or [(set(), failure)]:
        if isinstance(each, Unavailable):
            errors += _faults(problem, each)
        else:
            others = {name for names, _ in groups for name in names} - roots
            errors.append(refusal(_without(problem, others), each, offers=len(groups) <= _MOST_WITH_OFFERS))
    return errors


def together(errors: Sequence[ImgbuildError]) -> ImgbuildError:
    if len(errors) == 1:
        return errors[0]
    texts = [f"{len(errors)} packages cannot be had", *map(str, errors)]
    worst = max(errors, key=lambda error: isinstance(error, Refused))
    kind = next(it for it in type(worst).__mro__ if it.__base__ is ImgbuildError)
    error: ImgbuildError = kind("\n\n".join(texts))
    return error


def _is_missing(failure: Unsolvable) -> bool:
    readers = (uv_messages.unknown_package, uv_messages.unknown_release, uv_messages.package_without_wheels)
    return isinstance(failure, Unavailable) or any(read(str(failure)) for read in readers)


def _roots(problem: Problem, failure: Unsolvable) -> set[str]:
    if isinstance(failure, Unavailable):
        names = {root for name in failure.faults for root in failure.found.roots(name)}
    else:
        names = set(re.findall(r"[a-z0-9][a-z0-9-]*", str(failure)))
    return names & problem.requirements.keys()


def _without(problem: Problem, names: Collection[str]) -> Problem:
    packages = tuple(package for package in problem.spec.packages if package.name not in names)
    return replace(problem, spec=replace(problem.spec, packages=packages))


def _faults(problem: Problem, failure: Unavailable) -> Iterator[Refused]:
    def where(name: str) -> tuple[str, str]:
        users = [it for it in problem.packages if it.name in failure.found.roots(name)]
        own = next((it for it in users if it.name == name), users[0] if users else None)
        origin = own.origin if own else problem.spec.origin("packages")
        return f"{origin}: ", f" (for {own.name})" if own and own.name != name else ""

    stubs = [fault for fault in failure.faults.values() if isinstance(fault, Stub)]
    if stubs:
        origin, user = where(stubs[0].name)
        names = " and ".join(stub.name for stub in stubs)
        message = (
            f"{origin}the index has only a placeholder for {names}{user}, whose wheels are on NVIDIA's index"
        )
        yield Refused(message, _stub_remedy(problem, stubs))
    for name, fault in failure.faults.items():
        if not isinstance(fault, Stub):
            origin, user = where(name)
            first, *more = re.sub(r"^\S+:\d+: ", "", fault.message).splitlines()
            yield Refused("\n".join([origin + first + user, *more]), fault.remedy)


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
    return "\n".join(["Add to the spec:", *lines, f"  indexes: {{{pairs}}}"])
