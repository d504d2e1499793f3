"""Why a spec has no solution: who needs what, and where each was typed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.check.nvidia import is_from_the_toolkit, named_major
from imgbuild.fetch.rules import GPU_PARTS, PROJECTS, Rule, is_framework, loads_libraries
from imgbuild.solve.bundled import Bundle, bundle_at_issue, bundle_mismatches
from imgbuild.solve.pairings import (
    allowed_cudnns,
    allowed_minors,
    cudnn_mismatches,
    minor_mismatches,
    usable_cudnns,
    usable_minors,
)
from imgbuild.solve.problem import Mismatch, Pairing, Problem
from imgbuild.solve.uv import Failure, Request, Resolution, Unsolvable
from imgbuild.spec.model import Origin


class Cause(NamedTuple):
    heading: str
    rows: list[tuple[Origin, str, str]]
    failure: Failure = Failure()
    """uv's own reasoning, where nothing in the tables explains the conflict."""
    roots: tuple[str, ...] = ()
    is_about_python: bool = False
    bundle: Bundle | None = None
    """The torch whose own CUDA is in the way."""

    def lines(self) -> list[str]:
        widths = [max((len(str(row[column])) for row in self.rows), default=0) for column in (0, 1)]
        rows = [f"  {at!s:{widths[0]}}  {who:{widths[1]}}  {what}".rstrip() for at, who, what in self.rows]
        said = [line if len(line) < 400 else f"{line[:400]} ..." for line in self.failure.text.splitlines()]
        said = said if len(said) <= 12 else [*said[:5], "...", *said[-5:]]
        return [*rows, *(f"  {line}" for line in said)]


@dataclass(frozen=True)
class _Known:
    """A package that the tables know, which the spec names or which one of its packages brings."""

    name: str
    versions: list[Version]
    root: str
    origin: Origin

    def title(self, first: Version, last: Version) -> str:
        through = f" (for {self.root})" if self.root != self.name else ""
        return f"{self.name} {first}" + (f" to {last}" if last != first else "") + through


def find_cause(problem: Problem, failure: Failure) -> Cause:
    """Explain a failure, beside what uv chooses with none of imgbuild's constraints."""
    is_about_python = failure.is_about_python
    try:
        free = problem.resolve(problem.request())
    except Unsolvable as unaided:
        free, failure = Resolution(problem.request(), {}, {}), unaided.failure
    known = list(_known_packages(problem, free))
    cause = (
        _old_cuda(problem, known, failure, free)
        or _conflicting_keys(problem)
        or _before_its_gpu_part(problem)
        or _unusable_package(problem, known)
        or _no_common_pairing(problem, known)
        or _conflict(problem, failure, free)
    )
    return cause._replace(is_about_python=is_about_python or failure.is_about_python)


def _known_packages(problem: Problem, free: Resolution) -> Iterator[_Known]:
    origins = {package.name: package.origin for package in problem.packages}
    for name in dict.fromkeys([*origins, *free.versions]):
        if name in origins:
            if problem.has_rules(name) or named_major(name):
                versions = problem.wanted_versions(name)
                if versions := [each for each in versions if not _too_old(name, each)] or versions:
                    yield _Known(name, versions, name, origins[name])
        elif problem.has_rules(name) and PROJECTS[name].framework:
            root = next(each for each in origins if each in free.roots(name))
            # Any release may do unless the package that brings it pins it, and then this is the one.
            yield _Known(name, _versions_left_by(problem, root, name, free), root, origins[root])


def _versions_left_by(problem: Problem, root: str, name: str, free: Resolution) -> list[Version]:
    narrowed = Request(
        (str(problem.requirements[root]), f"{root}=={free.versions[root]}"),
        (f"{name}!={free.versions[name]}",),
        {root: problem.local[root]} if root in problem.local else {},
        archives=problem.archives,
    )
    if not problem.resolves(narrowed):
        return [free.versions[name]]
    return [
        each for each in problem.versions(name) if not _too_old(name, each) and each <= free.versions[name]
    ]


def _too_old(name: str, version: Version) -> bool:
    return name in PROJECTS and version < Version(PROJECTS[name].oldest)


def versions_in_words(specifier: str) -> str:
    """Put a version range into words. `==12.*` is "12", and `>=9.3,<10` is "9.3 or a later 9"."""
    bounds = {each.operator: each.version for each in SpecifierSet(specifier)}
    if "==" in bounds:
        return bounds["=="].removesuffix(".*")
    if ">=" not in bounds:
        return f"older than {bounds['<']}"
    return f"{bounds['>=']} or " + (f"a later {Version(bounds['>=']).major}" if "<" in bounds else "newer")


def needs(rules: Sequence[Rule]) -> str:
    """Say what the rules need of CUDA and cuDNN, if anything."""
    parts = [f"CUDA {versions_in_words(rule.cuda)}" for rule in rules if rule.cuda]
    for rule in rules:
        if rule.cudnn:
            parts.append(
                f"cuDNN {versions_in_words(rule.cudnn)}" + (f" ({rule.why_cudnn})" if rule.why_cudnn else "")
            )
    return f"needs {' and '.join(parts)}" if parts else ""


def _key_row(problem: Problem, key: str) -> tuple[Origin, str, str]:
    minors = problem.toolkit.minors
    left = [
        each for each in minors if all(mismatch.key != key for mismatch in minor_mismatches(problem, each))
    ]
    limit = f"allows CUDA {left[0]} to {left[-1]}" if left and left != minors else ""
    return problem.spec.origin(key), problem.spec.setting(key), limit


def _key_rows(problem: Problem, *keys: str) -> list[tuple[Origin, str, str]]:
    """Give a row to each of these keys that the spec sets."""
    return [_key_row(problem, key) for key in keys if getattr(problem.spec, key)]


def _mismatch_cause(
    problem: Problem, origin: Origin, who: str, mismatch: Mismatch, roots: tuple[str, ...]
) -> Cause:
    rows = [(origin, who, ""), *([_key_row(problem, mismatch.key)] if mismatch.key != "packages" else [])]
    return Cause(f"{who} {mismatch.text}", rows, roots=roots)


def _old_cuda(problem: Problem, known: list[_Known], failure: Failure, free: Resolution) -> Cause | None:
    """Explain a spec whose torch has CUDA inside it, or whose `cuda` came only so."""
    spec, bundle = problem.spec, bundle_at_issue(problem)
    if bundle is None:
        if allowed_minors(problem):
            return None
        if not free.versions:
            return _conflict(problem, failure, free)
        heading = f"there is no CUDA {spec.cuda} among NVIDIA's wheels, nor inside a torch that the spec has"
        return Cause(heading, _key_rows(problem, "cuda"))

    users = free.roots("torch")
    own = [it for it in problem.packages if it.name == "torch"] or [
        it for it in problem.packages if it.name in users
    ]
    rows, roots = [(it.origin, it.requirement, "") for it in own], tuple(it.name for it in own)
    mismatches = list(bundle_mismatches(problem, bundle))
    if "torch" not in problem.local and not problem.index.best_file("torch", bundle.torch, problem.target):
        mismatches.append(Mismatch("python", f"has no wheel for Python {problem.target.python}"))
    if mismatches:
        keys = dict.fromkeys(it.key for it in mismatches if getattr(spec, it.key))
        rows += [(spec.origin(key), spec.setting(key), "") for key in keys]
        heading = f"{bundle}, and {' and '.join(it.text for it in mismatches)}"
        return Cause(heading, rows, roots=roots, bundle=bundle)
    if other := next((it for it in known if loads_libraries(it.name)), None):
        rows.append(
            (other.origin, other.title(other.versions[0], other.versions[-1]), "needs NVIDIA's wheels")
        )
        return Cause(
            f"{bundle}, which {other.name} cannot use", rows, roots=(*roots, other.root), bundle=bundle
        )
    if cause := _unusable_package(problem, known):
        return cause
    # Beside uv's own answer, a failure that names NVIDIA's wheels comes of their ban.
    is_about_cuda = failure.is_about_stack or (free.versions and any(map(is_from_the_toolkit, failure.names)))
    cause = _conflict(problem, failure, free)
    heading = f"{bundle}, which another package cannot use"
    return cause._replace(heading=heading, bundle=bundle) if is_about_cuda else cause


def _conflicting_keys(problem: Problem) -> Cause | None:
    """Find keys that are at odds with each other, whatever the packages."""
    spec, minors = problem.spec, allowed_minors(problem)
    mismatches = {minor: list(minor_mismatches(problem, minor)) for minor in minors}
    if all(mismatches.values()):
        if spec.cuda:
            return _mismatch_cause(
                problem, spec.origin("cuda"), f"CUDA {spec.cuda}", mismatches[minors[-1]][0], ()
            )
        keys = dict.fromkeys(mismatch.key for found in mismatches.values() for mismatch in found)
        return Cause("no CUDA release meets all of these", [_key_row(problem, key) for key in keys])
    if spec.cudnn in (None, "none"):
        return None
    majors = sorted({minor.major for minor in minors if not mismatches[minor]})
    cudnns = [version for major in majors for version in allowed_cudnns(problem, major)]
    if not cudnns:
        families = " or ".join(map(str, majors))
        heading = f"NVIDIA has no cuDNN {spec.cudnn} wheel for CUDA {families} on {problem.target.platform}"
        return Cause(heading, _key_rows(problem, "cuda", "cudnn", "gpus", "driver"))
    if all(any(cudnn_mismatches(problem, version)) for version in cudnns):
        mismatch = next(cudnn_mismatches(problem, cudnns[-1]))
        return _mismatch_cause(problem, spec.origin("cudnn"), f"cuDNN {spec.cudnn}", mismatch, ())
    return None


def _unusable_package(problem: Problem, known: list[_Known]) -> Cause | None:
    """Find a package that cannot be used, whatever the others."""
    for subject in known:
        mismatches = [list(problem.mismatches(subject.name, version)) for version in subject.versions]
        if all(mismatches):
            title = subject.title(subject.versions[0], subject.versions[-1])
            return _mismatch_cause(problem, subject.origin, title, mismatches[-1][0], (subject.root,))
    return None


def _no_common_pairing(problem: Problem, known: list[_Known]) -> Cause | None:
    spec = problem.spec
    minors = usable_minors(problem)
    pairs = [Pairing((minor,), (it,)) for minor in minors for it in usable_cudnns(problem, minor.major)]
    pairs += [Pairing((minor,), ()) for minor in minors if spec.cudnn in (None, "none")]
    suited = {subject.name: _suited(problem, subject, pairs) for subject in known}
    if not known or set.intersection(*suited.values()):
        return _no_gpu_part(problem, minors)
    # Leave out the packages without which there is still nothing in common.
    needed = list(known)
    for subject in sorted(known, key=lambda each: each.root == each.name):
        rest = [suited[each.name] for each in needed if each is not subject]
        if rest and not set.intersection(*rest):
            needed.remove(subject)

    rows = [row for subject in needed for row in _needs_rows(problem, subject)]
    keys = [key for key in ("cuda", "cudnn", "gpus", "driver") if getattr(spec, key)]
    keys += ["platforms"] if problem.target.is_arm else []
    keys += ["flavor"] if spec.flavor == "devel" and not spec.cuda else []
    rows += [_key_row(problem, key) for key in keys]
    if len(needed) == 1:
        wanted = [f"CUDA {spec.cuda}"] if spec.cuda else []
        wanted += [f"cuDNN {spec.cudnn}"] if spec.cudnn not in (None, "none") else []
        which = (
            f" for {' with '.join(wanted)}"
            if wanted and len(keys) == len(wanted)
            else " that meets all of these"
        )
        asked = problem.requirements.get(needed[0].name, needed[0].name)
        heading = f"the default index (PyPI) has no build of {asked}{which}"
    else:
        shared_cuda = set.intersection(
            *({pairing.minors for pairing in suited[each.name]} for each in needed)
        )
        heading = f"these packages cannot share one {'cuDNN' if shared_cuda else 'CUDA'}"
    return Cause(heading, rows, roots=tuple(dict.fromkeys(subject.root for subject in needed)))


def _suited(problem: Problem, subject: _Known, pairs: list[Pairing]) -> set[Pairing]:
    usable = (each for each in subject.versions if not any(problem.mismatches(subject.name, each)))
    builds = {tuple(problem.rules(subject.name, version)) for version in usable}
    return {
        pairing
        for pairing in pairs
        if named_major(subject.name) in (None, pairing.major)
        and any(all(map(pairing.suits, each)) for each in builds)
        and problem.can_compile(subject.name, pairing.minors)
    }


def _needs_rows(problem: Problem, subject: _Known) -> Iterator[tuple[Origin, str, str]]:
    def text(version: Version) -> str:
        mismatch = next(problem.mismatches(subject.name, version), None)
        named = f"needs CUDA {major}" if (major := named_major(subject.name)) else "has no such needs"
        return mismatch.text if mismatch else needs(problem.rules(subject.name, version)) or named

    for what, group in groupby(subject.versions, text):
        versions = list(group)
        yield subject.origin, subject.title(versions[0], versions[-1]), what
    first = next((it for it in problem.toolkit.minors if problem.can_compile(subject.name, [it])), None)
    usable = usable_minors(problem)
    if first and usable and usable[0] < first:
        yield subject.origin, subject.name, f"compiles kernels for those GPUs only from CUDA {first}"


def _no_gpu_part(problem: Problem, minors: list[Version]) -> Cause | None:
    for package in problem.packages:
        families = GPU_PARTS.get(package.name)
        if families and not any(minor.major in families for minor in minors):
            what = f"needs CUDA {' or '.join(map(str, families))}"
            rows = [
                (package.origin, package.requirement, what),
                *_key_rows(problem, "cuda", "gpus", "driver"),
            ]
            return Cause(f"{package.name} {what}", rows)
    return None


def _before_its_gpu_part(problem: Problem) -> Cause | None:
    """Find a JAX from before its CUDA plug-in."""
    for package in problem.packages:
        parts = [Requirement(it[0]) for it in GPU_PARTS.get(package.name, {}).values()]
        wanted = problem.wanted_versions(package.name) if parts else []
        pin = problem.pins.get(package.name)
        wanted = wanted or ([pin] if parts and pin else [])
        if wanted and not any(version in part.specifier for version in wanted for part in parts):
            heading = f"{package.name} {wanted[-1]} runs on the CPU alone with the default index's wheels"
            what = f"its CUDA build is there as {parts[0]}"
            return Cause(heading, [(package.origin, package.requirement, what)], roots=(package.name,))
    return None


def _named_gpu_part(problem: Problem, words: frozenset[str]) -> tuple[str, str] | None:
    """Find a package and its GPU part, if the spec names both and uv's reasoning is about them."""
    named = words & set(problem.requirements)
    parts = (
        (name, part) for name in named & set(GPU_PARTS) for each in GPU_PARTS[name].values() for part in each
    )
    return next(((name, part) for name, part in parts if part in named), None)


def _conflict(problem: Problem, failure: Failure, free: Resolution) -> Cause:
    """Report uv's own reasoning, for a conflict that nothing in the tables explains."""
    words = failure.names
    named = words | {root for word in words & set(free.versions) for root in free.roots(word)}
    # Where a wheel was built for another CUDA, the frameworks are what decided this one.
    named |= set(filter(is_framework, problem.requirements)) if failure.is_about_stack else set()
    packages = [each for each in problem.packages if each.name in named] or problem.packages
    rows = [(package.origin, package.requirement, "") for package in packages]
    limits = {"constraints": problem.constraints, "overrides": problem.overrides}
    limits = {key: [it for it in limits[key] if it.name in words] for key in limits}
    rows += [(it.origin, it.requirement, f"in `{key}`") for key in limits for it in limits[key]]
    rows += _key_rows(problem, "as_of")
    if free.versions or not packages:
        rows += _key_rows(problem, "cuda", "cudnn", "gpus")
        rows += [_key_row(problem, "platforms")] if problem.target.is_arm else []

    heading = "these requirements conflict"
    if failure.heading:
        heading = failure.heading
    elif free.versions and limits["overrides"]:
        heading = f"the override {limits['overrides'][0].requirement} breaks a rule of the GPU stack"
    elif free.versions and (plug_in := _named_gpu_part(problem, words)):
        heading = f"{plug_in[1]} is a plug-in, which must match the release of {plug_in[0]}"
    elif name := failure.unknown_package:
        heading = f"no index has a package named {name}"
    elif name := failure.no_wheel:
        heading = f"{name} has no wheel for Python {problem.target.python} on {problem.target.platform}"
    elif newer := failure.newer_python:
        heading = f"{newer[0]} needs Python {newer[1]}, and the image has {problem.target.python}"
    elif release := failure.unknown_release:
        heading = f"no index has {release}"
    return Cause(heading, rows, failure, tuple(dict.fromkeys(package.name for package in packages)))
