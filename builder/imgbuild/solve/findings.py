"""Why a spec has no solution: who needs what, and where each was typed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from packaging.version import Version

from imgbuild.solve import cuda
from imgbuild.solve.demands import Demand, find_demands
from imgbuild.solve.frameworks import GPU_PARTS
from imgbuild.solve.lines import cudnn_faults, minor_faults, open_cudnns, open_minors
from imgbuild.solve.problem import Fault, Line, Problem
from imgbuild.solve.uv import Resolution
from imgbuild.solve.wording import needs
from imgbuild.spec.model import Origin


@dataclass(frozen=True)
class Finding:
    heading: str
    rows: list[tuple[Origin, str, str]]
    detail: str = ""
    roots: tuple[str, ...] = ()


def diagnose(problem: Problem, free: Resolution, detail: str) -> Finding:
    """`free` is what uv chooses with none of imgbuild's constraints, and `detail` its reason to refuse."""
    demands = list(find_demands(problem, free))
    return (
        _key_faults(problem)
        or _release_faults(problem, demands)
        or _no_common_line(problem, demands)
        or _conflict(problem, detail, free)
    )


def _key_row(problem: Problem, key: str) -> tuple[Origin, str, str]:
    value = getattr(problem.spec, key)
    minors = problem.toolkit.minors
    left = [each for each in minors if all(fault.key != key for fault in minor_faults(problem, each))]
    limit = f"allows CUDA {left[0]} to {left[-1]}" if left and left != minors else ""
    return problem.spec.origin(key), f"{key}: {value if isinstance(value, str) else ', '.join(value)}", limit


def _fault_finding(
    problem: Problem, origin: Origin, who: str, fault: Fault, roots: tuple[str, ...]
) -> Finding:
    rows = [(origin, who, ""), *([_key_row(problem, fault.key)] if fault.key != "packages" else [])]
    return Finding(f"{who} {fault.text}", rows, roots=roots)


def _key_faults(problem: Problem) -> Finding | None:
    """The keys are at odds with each other, whatever the packages."""
    spec, minors = problem.spec, open_minors(problem)
    faults = {minor: list(minor_faults(problem, minor)) for minor in minors}
    if all(faults.values()):
        if spec.cuda:
            return _fault_finding(
                problem, spec.origin("cuda"), f"CUDA {spec.cuda}", faults[minors[-1]][0], ()
            )
        keys = dict.fromkeys(fault.key for found in faults.values() for fault in found)
        return Finding("no CUDA release meets all of these", [_key_row(problem, key) for key in keys])
    if spec.cudnn in (None, "none"):
        return None
    majors = sorted({minor.major for minor in minors if not faults[minor]})
    cudnns = [version for major in majors for version in open_cudnns(problem, major)]
    if not cudnns:
        keys = {key: None for key in ("cuda", "cudnn", "gpus", "driver") if getattr(spec, key)}
        families = " or ".join(map(str, majors))
        heading = f"NVIDIA has no cuDNN {spec.cudnn} wheel for CUDA {families} on {problem.target.platform}"
        return Finding(heading, [_key_row(problem, key) for key in keys])
    if all(any(cudnn_faults(problem, version)) for version in cudnns):
        fault = next(cudnn_faults(problem, cudnns[-1]))
        return _fault_finding(problem, spec.origin("cudnn"), f"cuDNN {spec.cudnn}", fault, ())
    return None


def _release_faults(problem: Problem, demands: list[Demand]) -> Finding | None:
    """One package cannot be used, whatever the others."""
    for demand in demands:
        faults = [list(problem.faults(demand.name, version)) for version in demand.versions]
        if all(faults):
            title = demand.title(demand.versions[0], demand.versions[-1])
            return _fault_finding(problem, demand.origin, title, faults[-1][0], (demand.root,))
    return None


def _no_common_line(problem: Problem, demands: list[Demand]) -> Finding | None:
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
        wanted += [f"cuDNN {spec.cudnn}"] if spec.cudnn not in (None, "none") else []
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
    return Finding(heading, rows, roots=tuple(dict.fromkeys(demand.root for demand in needed)))


def _suited(problem: Problem, demand: Demand, pairs: list[Line]) -> set[Line]:
    usable = (each for each in demand.versions if not any(problem.faults(demand.name, each)))
    builds = {tuple(problem.rules(demand.name, version)) for version in usable}
    return {
        line
        for line in pairs
        if cuda.named_major(demand.name) in (None, line.major)
        and any(all(map(line.suits, each)) for each in builds)
    }


def _needs_rows(problem: Problem, demand: Demand) -> Iterator[tuple[Origin, str, str]]:
    def text(version: Version) -> str:
        fault = next(problem.faults(demand.name, version), None)
        named = f"needs CUDA {major}" if (major := cuda.named_major(demand.name)) else "has no such needs"
        return fault.text if fault else needs(problem.rules(demand.name, version)) or named

    for what, group in groupby(demand.versions, text):
        versions = list(group)
        yield demand.origin, demand.title(versions[0], versions[-1]), what


def _no_gpu_part(problem: Problem, minors: list[Version]) -> Finding | None:
    for package in problem.packages:
        families = GPU_PARTS.get(package.name)
        if families and not any(minor.major in families for minor in minors):
            what = f"needs CUDA {' or '.join(map(str, families))}"
            rows = [(package.origin, package.requirement, what)]
            rows += [
                _key_row(problem, key) for key in ("cuda", "gpus", "driver") if getattr(problem.spec, key)
            ]
            return Finding(f"{package.name} {what}", rows)
    return None


def _conflict(problem: Problem, detail: str, free: Resolution) -> Finding:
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
    elif newer := re.search(r"(\S+) depends on Python(>=[\d.]+)", detail):
        heading = f"{newer[1]} needs Python {newer[2]}, and the image has {problem.target.python}"
    elif missing := re.search(r"there is no version of (\S+)", detail):
        heading = f"no index has {missing[1]}"
    return Finding(heading, rows, detail, tuple(dict.fromkeys(package.name for package in packages)))
