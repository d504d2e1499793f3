"""Which pairings of CUDA and cuDNN a spec allows, and the constraints that keep a resolution on one."""

from collections.abc import Iterator

from packaging.version import Version

from imgbuild.check.frameworks import compiles_at_run_time
from imgbuild.check.gpus import can_target, cudnn_code, gpu_number, runs_on, toolkit_code
from imgbuild.check.nvidia import (
    BY_NAME,
    CUDART,
    CUDNN,
    FAMILIES,
    NVCC_WHEEL,
    driver_suffices,
    family_wheels,
    foreign_wheels,
    named_major,
    toolkit_wheel,
)
from imgbuild.fetch.rules import GPU_PARTS, PROJECTS
from imgbuild.solve.bundled import bundle_mismatches, find_bundle
from imgbuild.solve.problem import Mismatch, Pairing, Problem
from imgbuild.solve.target import minor_of, starts_with, version_range


def allowed_minors(problem: Problem) -> list[Version]:
    typed = problem.spec.cuda
    named = {minor_of(each) for each in problem.toolkit.versions if not typed or starts_with(each, typed)}
    return sorted(named)


def usable_minors(problem: Problem) -> list[Version]:
    return [minor for minor in allowed_minors(problem) if not any(minor_mismatches(problem, minor))]


def usable_cudnns(problem: Problem, major: int) -> list[Version]:
    return [each for each in allowed_cudnns(problem, major) if not any(cudnn_mismatches(problem, each))]


def allowed_cudnns(problem: Problem, major: int) -> list[Version]:
    typed = problem.spec.cudnn
    if typed == "none":
        return []
    versions = problem.wanted_versions(CUDNN.wheel_for(major))
    return [version for version in versions if not typed or starts_with(version, typed)]


def minor_mismatches(problem: Problem, minor: Version) -> Iterator[Mismatch]:
    driver, floor = problem.spec.driver, FAMILIES[minor.major].driver
    if driver and not driver_suffices(driver, floor):
        yield Mismatch("driver", f"needs driver {floor} or newer")
    for gpu, title in problem.gpus.items():
        if not runs_on(toolkit_code(str(minor)), gpu):
            yield Mismatch("gpus", f"has no code for {title}")
        elif compiles_at_run_time(problem.requirements) and not can_target(str(minor), gpu_number(gpu)):
            yield Mismatch("gpus", f"cannot compile kernels for {title}")
    runtimes = problem.versions(CUDART.wheel_for(minor.major))
    if minor not in map(minor_of, runtimes):
        yield Mismatch("platforms", f"has no wheels from NVIDIA for {problem.target.platform}")
    if problem.spec.flavor == "devel" and minor.major < 12:
        yield Mismatch("flavor", "has no nvcc, as a wheel or on conda-forge")
    if problem.spec.flavor == "devel" and minor.major < 13 and problem.target.glibc >= Version("2.41"):
        # Both declare cospi and sinpi, in ways that nvcc cannot reconcile (NVIDIA/cuda-samples#378).
        yield Mismatch("base", f"has headers that do not compile with those of glibc {problem.target.glibc}")


def cudnn_mismatches(problem: Problem, version: Version) -> Iterator[Mismatch]:
    for gpu, title in problem.gpus.items():
        if not runs_on(cudnn_code(version.release), gpu):
            yield Mismatch("gpus", f"has no code for {title}")


def candidate_pairings(problem: Problem) -> list[Pairing]:
    """List the pairings to try, newest first, without those that the tables already rule out."""
    usable = usable_minors(problem)
    pairings = []
    if bundle := find_bundle(problem):
        pairings += [] if any(bundle_mismatches(problem, bundle)) else [bundle.pairing]
        usable = [] if bundle.torch.local else usable
    for major in sorted({minor.major for minor in usable}, reverse=True):
        minors = tuple(minor for minor in usable if minor.major == major)
        cudnns = usable_cudnns(problem, major)
        for series in sorted({version.major for version in cudnns}, reverse=True):
            pairings.append(Pairing(minors, tuple(version for version in cudnns if version.major == series)))
        if not cudnns and problem.spec.cudnn in (None, "none"):
            pairings.append(Pairing(minors, ()))
    return [pairing for pairing in pairings if is_possible(problem, pairing)]


def is_possible(problem: Problem, pairing: Pairing) -> bool:
    return all(has_release(problem, name, pairing) for name in problem.requirements)


def has_release(problem: Problem, name: str, pairing: Pairing) -> bool:
    major = pairing.major
    if named_major(name) not in (None, major) or major not in GPU_PARTS.get(name, [major]):
        return False
    wanted = problem.wanted_versions(name) if problem.has_rules(name) else []
    # For a release that the index lacks, uv has the better words.
    return not wanted or any(problem.fits(name, version, pairing) for version in wanted)


def pairing_constraints(problem: Problem, pairing: Pairing) -> dict[str, str]:
    """Return each package's version range on that pairing."""
    ranges = dict.fromkeys(sorted(foreign_wheels(pairing.major)), "<0")
    for name in filter(problem.has_rules, PROJECTS):
        versions = problem.versions(name)
        # A range cannot admit 1.12.1+cu113 without 1.12.1.
        fitting = {version.public for version in versions if problem.fits(name, version, pairing)}
        ranges[name] = version_range([it for it in versions if it.public in fitting], versions)
    if pairing.is_bundled:
        ranges |= dict.fromkeys(sorted(family_wheels(pairing.major)), "<0")
        return {name: specifier for name, specifier in ranges.items() if specifier}

    ranges[pairing.cudnn_wheel] = version_range(pairing.cudnns, problem.versions(pairing.cudnn_wheel))
    if len(pairing.minors) == 1:
        # Newer nvJitLink and ptxas work with older libraries, and JAX asks for them.
        may_float = {BY_NAME["nvjitlink"].wheel_for(pairing.major), toolkit_wheel(NVCC_WHEEL, 12)}
        for name, bounds in problem.toolkit.bounds(pairing.minors[0]).items():
            if name not in problem.requirements:
                ranges[name] = bounds.partition(",")[0] if name in may_float else bounds
    first, last = pairing.minors[0], pairing.minors[-1]
    ranges[CUDART.wheel_for(pairing.major)] = f">={first},<{last.major}.{last.minor + 1}"
    return {name: specifier for name, specifier in ranges.items() if specifier}
