"""Says why a spec has no solution: who needs what, and where each was typed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from packaging.version import Version

from imgbuild.errors import Refused
from imgbuild.solve import cuda
from imgbuild.solve.frameworks import GPU_PARTS, PROJECTS
from imgbuild.solve.hints import hints
from imgbuild.solve.lines import cudnn_faults, minor_faults, open_cudnns, open_minors
from imgbuild.solve.problem import Fault, Line, Problem
from imgbuild.solve.suggest import Offer, offers
from imgbuild.solve.uv import Request, Resolution, Unsolvable, resolve
from imgbuild.solve.wording import needs
from imgbuild.spec.model import Origin

_MOST_SUSPECTS = 6


@dataclass(frozen=True)
class _Demand:
    """A package that the tables know, which the spec names or which one of its packages brings."""

    name: str
    versions: list[Version]
    root: str
    origin: Origin

    def title(self, first: Version, last: Version) -> str:
        through = f" (for {self.root})" if self.root != self.name else ""
        return f"{self.name} {first}" + (f" to {last}" if last != first else "") + through


@dataclass(frozen=True)
class _Finding:
    heading: str
    rows: list[tuple[Origin, str, str]]
    detail: str = ""
    roots: tuple[str, ...] = ()


def refusal(problem: Problem, failure: Unsolvable) -> Refused:
    try:
        free = resolve(problem.request(), problem.target, problem.index)
        plain = ""
    except Unsolvable as unaided:
        free, plain = Resolution({}, {}), str(unaided)
    demands = list(_demands(problem, free))
    finding = (
        _key_faults(problem)
        or _release_faults(problem, demands)
        or _no_common_line(problem, demands)
        or _conflict(problem, plain or str(failure), free)
    )
    movable = [name for name in finding.roots if name not in problem.local][:_MOST_SUSPECTS]
    found = offers(problem, movable, python_matters=bool(re.search(r"Python|\bcp3", f"{plain} {failure}")))

    where = finding.rows[0][0] if finding.rows else problem.spec.origin("packages")
    own = [origin for origin, _, _ in finding.rows if origin.file == problem.spec.path]
    widths = [max((len(str(row[column])) for row in finding.rows), default=0) for column in (0, 1)]
    lines = [f"{max(own, key=lambda origin: origin.line, default=where)}: {finding.heading}"]
    lines += [f"  {at!s:{widths[0]}}  {who:{widths[1]}}  {what}".rstrip() for at, who, what in finding.rows]
    lines += [f"  {line}" for line in _shortened(finding.detail)]
    remedy = [*hints(problem, finding.roots, finding.detail), *_listed(found)]
    return Refused("\n".join(lines), "\n".join(remedy) or "Remove or change one of these lines.")


def _listed(found: list[Offer]) -> list[str]:
    opening = {1: "This resolves:", 2: "Either of these resolves:"}.get(len(found), "Any of these resolves:")
    return [opening, *(f"  {offer}" for offer in found)] if found else []


def _shortened(detail: str) -> list[str]:
    lines = [line if len(line) < 400 else f"{line[:400]} ..." for line in detail.splitlines()]
    return lines if len(lines) <= 12 else [*lines[:5], "...", *lines[-5:]]


def _demands(problem: Problem, free: Resolution) -> Iterator[_Demand]:
    origins = {package.name: package.origin for package in problem.packages}
    for name in dict.fromkeys([*origins, *free.versions]):
        if name in origins:
            if problem.is_ruled(name) or cuda.named_major(name):
                versions = problem.wanted_versions(name)
                if versions := [each for each in versions if not _too_old(name, each)] or versions:
                    yield _Demand(name, versions, name, origins[name])
        elif problem.is_ruled(name) and PROJECTS[name].framework:
            root = next(each for each in origins if each in free.roots(name))
            # Any release may do unless the package that brings it pins it, and then this is the one.
            yield _Demand(name, _versions_left_by(problem, root, name, free), root, origins[root])


def _versions_left_by(problem: Problem, root: str, name: str, free: Resolution) -> list[Version]:
    narrowed = Request(
        (str(problem.requirements[root]), f"{root}=={free.versions[root]}"),
        (f"{name}!={free.versions[name]}",),
        {root: problem.local[root]} if root in problem.local else {},
    )
    try:
        resolve(narrowed, problem.target, problem.index)
    except Unsolvable:
        return [free.versions[name]]
    return [
        each for each in problem.versions(name) if not _too_old(name, each) and each <= free.versions[name]
    ]


def _too_old(name: str, version: Version) -> bool:
    return name in PROJECTS and version < Version(PROJECTS[name].oldest)


def _key_row(problem: Problem, key: str) -> tuple[Origin, str, str]:
    value = getattr(problem.spec, key)
    return problem.spec.origin(key), f"{key}: {value if isinstance(value, str) else ', '.join(value)}", ""


def _fault_finding(
    problem: Problem, origin: Origin, who: str, fault: Fault, roots: tuple[str, ...]
) -> _Finding:
    rows = [(origin, who, fault.text), *([_key_row(problem, fault.key)] if fault.key != "packages" else [])]
    return _Finding(f"{who} {fault.text}", rows, roots=roots)


def _key_faults(problem: Problem) -> _Finding | None:
    """The keys are at odds with each other, whatever the packages."""
    spec, minors = problem.spec, open_minors(problem)
    faults = {minor: list(minor_faults(problem, minor)) for minor in minors}
    if all(faults.values()):
        if spec.cuda:
            return _fault_finding(
                problem, spec.origin("cuda"), f"CUDA {spec.cuda}", faults[minors[-1]][0], ()
            )
        keys = dict.fromkeys(fault.key for found in faults.values() for fault in found)
        return _Finding("no CUDA release meets all of these", [_key_row(problem, key) for key in keys])
    if spec.cudnn in (None, "none"):
        return None
    majors = sorted({minor.major for minor in minors if not faults[minor]})
    cudnns = [version for major in majors for version in open_cudnns(problem, major)]
    if not cudnns:
        keys = {key: None for key in ("cuda", "cudnn", "gpus", "driver") if getattr(spec, key)}
        families = " or ".join(map(str, majors))
        heading = f"NVIDIA has no cuDNN {spec.cudnn} wheel for CUDA {families} on {problem.target.platform}"
        return _Finding(heading, [_key_row(problem, key) for key in keys])
    if all(any(cudnn_faults(problem, version)) for version in cudnns):
        fault = next(cudnn_faults(problem, cudnns[-1]))
        return _fault_finding(problem, spec.origin("cudnn"), f"cuDNN {spec.cudnn}", fault, ())
    return None


def _release_faults(problem: Problem, demands: list[_Demand]) -> _Finding | None:
    """One package cannot be used, whatever the others."""
    for demand in demands:
        faults = [list(problem.faults(demand.name, version)) for version in demand.versions]
        if all(faults):
            title = demand.title(demand.versions[0], demand.versions[-1])
            return _fault_finding(problem, demand.origin, title, faults[-1][0], (demand.root,))
    return None


def _no_common_line(problem: Problem, demands: list[_Demand]) -> _Finding | None:
    spec = problem.spec
    minors = [minor for minor in open_minors(problem) if not any(minor_faults(problem, minor))]
    pairs = [
        Line((minor,), cudnn)
        for minor in minors
        for cudnn in [
            *((each,) for each in open_cudnns(problem, minor.major) if not any(cudnn_faults(problem, each))),
            *([()] if spec.cudnn in (None, "none") else []),
        ]
    ]
    suited = {demand.name: _suited(problem, demand, pairs) for demand in demands}
    if not demands or set.intersection(*suited.values()):
        return _no_gpu_part(problem, minors)
    # Leave out the packages without which there is still nothing in common.
    needed = list(demands)
    for demand in sorted(demands, key=lambda each: each.root == each.name):
        rest = [suited[each.name] for each in needed if each is not demand]
        if rest and not set.intersection(*rest):
            needed.remove(demand)

    rows = [row for demand in needed for row in _needs_rows(problem, demand)]
    keys = [key for key in ("cuda", "cudnn", "gpus", "driver") if getattr(spec, key)]
    keys += ["platforms"] if problem.target.is_arm else []
    keys += ["flavor"] if spec.flavor == "devel" and not spec.cuda else []
    rows += [_key_row(problem, key) for key in keys]
    if len(needed) == 1:
        wanted = [f"CUDA {spec.cuda}"] if spec.cuda else []
        wanted += ["no cuDNN" if spec.cudnn == "none" else f"cuDNN {spec.cudnn}"] if spec.cudnn else []
        which = (
            f" for {' with '.join(wanted)}"
            if wanted and len(keys) == len(wanted)
            else " that meets all of these"
        )
        asked = problem.requirements.get(needed[0].name, needed[0].name)
        heading = f"the default index (PyPI) has no build of {asked}{which}"
    else:
        shared_cuda = set.intersection(*({line.minors for line in suited[each.name]} for each in needed))
        heading = f"these packages cannot share one {'cuDNN' if shared_cuda else 'CUDA'}"
    return _Finding(heading, rows, roots=tuple(dict.fromkeys(demand.root for demand in needed)))


def _suited(problem: Problem, demand: _Demand, pairs: list[Line]) -> set[Line]:
    usable = (each for each in demand.versions if not any(problem.faults(demand.name, each)))
    builds = {tuple(problem.rules(demand.name, version)) for version in usable}
    return {
        line
        for line in pairs
        if cuda.named_major(demand.name) in (None, line.major)
        and any(all(map(line.suits, each)) for each in builds)
    }


def _needs_rows(problem: Problem, demand: _Demand) -> Iterator[tuple[Origin, str, str]]:
    def text(version: Version) -> str:
        fault = next(problem.faults(demand.name, version), None)
        named = f"needs CUDA {major}" if (major := cuda.named_major(demand.name)) else "has no such needs"
        return fault.text if fault else needs(problem.rules(demand.name, version)) or named

    for what, group in groupby(demand.versions, text):
        versions = list(group)
        yield demand.origin, demand.title(versions[0], versions[-1]), what


def _no_gpu_part(problem: Problem, minors: list[Version]) -> _Finding | None:
    for package in problem.packages:
        families = GPU_PARTS.get(package.name)
        if families and not any(minor.major in families for minor in minors):
            what = f"needs CUDA {' or '.join(map(str, families))}"
            rows = [(package.origin, package.requirement, what)]
            rows += [
                _key_row(problem, key) for key in ("cuda", "gpus", "driver") if getattr(problem.spec, key)
            ]
            return _Finding(f"{package.name} {what}", rows)
    return None


def _conflict(problem: Problem, detail: str, free: Resolution) -> _Finding:
    """Nothing in the tables explains it, so the reasoning is uv's."""
    words = set(re.findall(r"[a-z0-9][a-z0-9-]*", detail))
    named = words | {root for word in words & set(free.versions) for root in free.roots(word)}
    packages = [each for each in problem.packages if each.name in named] or problem.packages
    rows = [(package.origin, package.requirement, "") for package in packages]
    if free.versions or not packages:
        rows += [_key_row(problem, key) for key in ("cuda", "cudnn", "gpus") if getattr(problem.spec, key)]
        rows += [_key_row(problem, "platforms")] if problem.target.is_arm else []

    heading = "these requirements conflict"
    if missing := re.search(r"(\S+) was not found in the package registry", detail):
        heading = f"no index has a package named {missing[1]}"
    elif missing := re.search(r"([a-z0-9-]+)\S* ha(?:s|ve) no (?:usable )?wheels", detail):
        heading = f"{missing[1]} has no wheel for Python {problem.target.python} on {problem.target.platform}"
    elif missing := re.search(r"there is no version of (\S+)", detail):
        heading = f"no index has {missing[1]}"
    return _Finding(heading, rows, detail, tuple(dict.fromkeys(package.name for package in packages)))
