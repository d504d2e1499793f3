"""Which CUDA and cuDNN lines a spec allows, and the constraints that keep a resolution on one."""

from collections.abc import Collection, Iterator, Sequence

from packaging.version import Version

from imgbuild.solve import cuda
from imgbuild.solve.frameworks import GPU_PARTS, PROJECTS
from imgbuild.solve.gpus import runs_on, toolkit_code
from imgbuild.solve.problem import Fault, Line, Problem


def open_minors(problem: Problem) -> list[Version]:
    typed = problem.spec.cuda
    named = {
        cuda.minor_of(each) for each in problem.toolkit.versions if not typed or cuda.starts_with(each, typed)
    }
    return sorted(named)


def open_cudnns(problem: Problem, major: int) -> list[Version]:
    typed = problem.spec.cudnn
    if typed == "none":
        return []
    versions = problem.wanted_versions(cuda.wheel_name("cudnn", major))
    return [version for version in versions if not typed or cuda.starts_with(version, typed)]


def minor_faults(problem: Problem, minor: Version) -> Iterator[Fault]:
    driver, floor = problem.spec.driver, cuda.FAMILIES[minor.major].driver
    if driver and not cuda.driver_suffices(driver, floor):
        yield Fault("driver", f"needs driver {floor} or newer")
    for gpu, typed in problem.gpus.items():
        if not runs_on(toolkit_code(minor), gpu):
            yield Fault("gpus", f"has no code for {gpu}" + (f" ({typed})" if typed != gpu else ""))
    runtimes = problem.versions(cuda.wheel_name("cuda-runtime", minor.major))
    if minor not in map(cuda.minor_of, runtimes):
        yield Fault("platforms", f"has no wheels from NVIDIA for {problem.target.platform}")
    if problem.spec.flavor == "devel" and minor.major < 12:
        yield Fault("flavor", "has no nvcc, as a wheel or on conda-forge")
    if problem.spec.flavor == "devel" and minor.major < 13 and problem.target.glibc >= Version("2.41"):
        # Both declare cospi and sinpi, in ways that nvcc cannot reconcile (NVIDIA/cuda-samples#378).
        yield Fault("base", f"has headers that do not compile with those of glibc {problem.target.glibc}")


def cudnn_faults(problem: Problem, version: Version) -> Iterator[Fault]:
    for gpu, typed in problem.gpus.items():
        if not runs_on(cuda.cudnn_code(version), gpu):
            yield Fault("gpus", f"has no code for {gpu}" + (f" ({typed})" if typed != gpu else ""))


def candidate_lines(problem: Problem) -> list[Line]:
    """Newest first, and without those that the tables already rule out."""
    usable = [minor for minor in open_minors(problem) if not any(minor_faults(problem, minor))]
    lines = []
    for major in sorted({minor.major for minor in usable}, reverse=True):
        minors = tuple(minor for minor in usable if minor.major == major)
        cudnns = [each for each in open_cudnns(problem, major) if not any(cudnn_faults(problem, each))]
        for series in sorted({version.major for version in cudnns}, reverse=True):
            lines.append(Line(minors, tuple(version for version in cudnns if version.major == series)))
        if not cudnns and problem.spec.cudnn in (None, "none"):
            lines.append(Line(minors, ()))
    return [line for line in lines if may_hold(problem, line)]


def may_hold(problem: Problem, line: Line) -> bool:
    return all(has_release(problem, name, line) for name in problem.requirements)


def has_release(problem: Problem, name: str, line: Line) -> bool:
    if cuda.named_major(name) not in (None, line.major) or line.major not in GPU_PARTS.get(
        name, [line.major]
    ):
        return False
    wanted = problem.wanted_versions(name) if problem.is_ruled(name) else []
    # For a release that the index lacks, uv has the better words.
    return not wanted or any(problem.fits(name, version, line) for version in wanted)


def line_constraints(problem: Problem, line: Line) -> dict[str, str]:
    """A version range by package."""
    ranges = dict.fromkeys(sorted(cuda.foreign_wheels(line.major)), "<0")
    ranges[line.cudnn_wheel] = span(line.cudnns, problem.versions(line.cudnn_wheel))
    for name in filter(problem.is_ruled, PROJECTS):
        versions = problem.versions(name)
        ranges[name] = span([version for version in versions if problem.fits(name, version, line)], versions)

    if len(line.minors) == 1:
        # Newer nvJitLink and ptxas work with older libraries, and JAX asks for them.
        may_float = {cuda.wheel_name("nvjitlink", line.major), "nvidia-cuda-nvcc-cu12"}
        for name, bounds in problem.toolkit.bounds(line.minors[0]).items():
            if name not in problem.requirements:
                ranges[name] = bounds.partition(",")[0] if name in may_float else bounds
    first, last = line.minors[0], line.minors[-1]
    ranges[cuda.wheel_name("cuda-runtime", line.major)] = f">={first},<{last.major}.{last.minor + 1}"
    return {name: specifier for name, specifier in ranges.items() if specifier}


def span(allowed: Collection[Version], known: Sequence[Version]) -> str:
    """A short specifier that admits `allowed` and no other of `known`, which is sorted."""
    if not allowed:
        return "<0" if known else ""
    first, last = min(allowed), max(allowed)
    parts = [f">={first.public}"] if known[0] < first else []
    parts += [f"!={version}" for version in known if first < version < last and version not in allowed]
    parts += [f"<{version.public}" for version in known if version > last][:1]
    return ",".join(parts)
