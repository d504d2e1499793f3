"""Stacks whose one CUDA is the copy inside torch, and which so have none of NVIDIA's wheels.

Such a stack serves few other packages. It is taken only where the packages ask for that torch by
themselves, or `cuda` does, and never as the way out of a conflict about CUDA.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from packaging.version import Version

from imgbuild.check.conventions import cuda_in_name
from imgbuild.check.gpus import can_target, gpu_number, runs_on
from imgbuild.check.nvidia import driver_floor, driver_suffices
from imgbuild.fetch.evidence import Contents, build_of
from imgbuild.fetch.listing import IndexFile
from imgbuild.fetch.rules import BUNDLED_CODE, PROJECTS, bundled_cuda, bundled_cudnn
from imgbuild.solve.problem import Adjustment, Mismatch, Pairing, Problem
from imgbuild.solve.target import minor_of, starts_with
from imgbuild.solve.uv import Failure, Request, Resolution, Unsolvable

_NVIDIAS_WHEELS_FROM = Version("2.2")
"""For a wheel that cannot be read. From then on PyTorch's own index has builds that take NVIDIA's wheels."""


class Bundle(NamedTuple):
    torch: Version
    cuda: Version
    cudnn: Version

    @classmethod
    def of(cls, problem: Problem, torch: Version | None) -> "Bundle | None":
        """Tell by the tables for the default build, and by its files for a labelled one."""
        if not (torch and (cuda := bundled_cuda(torch))):
            return None
        files = _libraries_in(problem, torch) if torch.local else set()
        has_runtime = any(name.startswith("libcudart") for name in files)
        if not (has_runtime if files else torch < _NVIDIAS_WHEELS_FROM):
            return None
        cudnns = (it[1] for name in files if (it := re.fullmatch(r"libcudnn\.so\.(\d+)", name)))
        return cls(torch, cuda, max([bundled_cudnn(cuda), *map(Version, cudnns)]))

    @property
    def pairing(self) -> Pairing:
        return Pairing((self.cuda,), (), is_bundled=True)

    @property
    def code(self) -> tuple[str, ...]:
        return tuple(it for it in BUNDLED_CODE if can_target(str(self.cuda), gpu_number(it)))

    def __str__(self) -> str:
        return f"torch {self.torch} has its own CUDA {self.cuda} inside it"


def _libraries_in(problem: Problem, torch: Version) -> set[str]:
    """Name the libraries in the target's wheel, or else in that of another Python."""
    if path := problem.local.get("torch"):
        files = [IndexFile(path.name, path.as_uri())]
    elif best := problem.index.best_file("torch", torch, problem.target):
        files = [best]
    else:
        ending = f"{problem.target.machine}.whl"
        files = [it for it in problem.index.wheels("torch", torch) if it.filename.endswith(ending)]
    return problem.reader.read([("torch", files[-1])])[0].own_files if files else set()


def _admitted(problem: Problem) -> list[Version]:
    """List the releases that the spec's range of torch admits, oldest first."""
    local = problem.local.get("torch")
    return [Version(local.name.split("-")[1])] if local else problem.wanted_versions("torch")


def find_bundle(problem: Problem) -> Bundle | None:
    """Return the one in what uv would choose by itself. Raises Unsolvable if that is nothing."""
    index, request, typed = problem.index, problem.request(), problem.spec.cuda
    possible = {
        torch: cuda
        for torch in _admitted(problem)
        if (cuda := bundled_cuda(torch))
        if "torch" in problem.local or index.best_file("torch", torch, problem.target)
    }
    if not possible:
        return None
    named = [torch for torch, cuda in possible.items() if typed and starts_with(cuda, str(minor_of(typed)))]
    if named and lacks_wheels(typed):
        request = request.constrained(f"torch<={named[-1].public}")
    return Bundle.of(problem, problem.resolve(request).versions.get("torch"))


def bundle_at_issue(problem: Problem) -> Bundle | None:
    """Return the one that a refused spec is about, even if this Python has no wheel of it."""
    with suppress(Unsolvable):
        if found := find_bundle(problem):
            return found
    admitted = _admitted(problem)
    return Bundle.of(problem, admitted[-1]) if admitted and all(map(bundled_cuda, admitted)) else None


def lacks_wheels(cuda: str | None) -> bool:
    """Tell whether a spec's `cuda` is from before NVIDIA's wheels."""
    return cuda is not None and cuda != "11" and Version(cuda) < Version("11.7")


def bundle_mismatches(problem: Problem, bundle: Bundle) -> Iterator[Mismatch]:
    """Say which of the spec's keys it cannot meet. Each text follows the bundle's own."""
    spec, cuda, cudnn = problem.spec, bundle.cuda, bundle.cudnn
    if spec.cuda and not starts_with(cuda, str(minor_of(spec.cuda))):
        yield Mismatch("cuda", f"cannot use CUDA {spec.cuda}")
    code = next((it.code for it in problem.rules("torch", bundle.torch) if it.code), bundle.code)
    for gpu, title in problem.gpus.items():
        if not runs_on(code, gpu):
            yield Mismatch("gpus", f"has no code for {title}")
        elif not can_target(str(cuda), gpu_number(gpu)):
            yield Mismatch("gpus", f"cannot compile kernels for {title}")
    typed = spec.cudnn if spec.cudnn != "none" else None
    if typed and not (starts_with(cudnn, typed) or starts_with(Version(typed), str(cudnn))):
        yield Mismatch("cudnn", f"has cuDNN {cudnn} there too, and cannot use {typed}")
    if spec.driver and not driver_suffices(spec.driver, driver_floor(str(cuda))):
        yield Mismatch("driver", f"needs driver {driver_floor(str(cuda))} or newer")
    if spec.flavor == "devel":
        yield Mismatch("flavor", "has no nvcc or headers to go with it")
    if spec.libraries:
        yield Mismatch("libraries", "shares none of its libraries with other programs")


def bundle_faults(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution
) -> Iterator[Adjustment]:
    """Refuse a torch whose own CUDA is not the stack's, which the rules tell only of the default builds."""
    torch = found.versions.get("torch")
    bundle = Bundle.of(problem, torch)
    if bundle and bundle.pairing != pairing:
        text = f"{bundle}, and the stack has CUDA {pairing.minors[0]}."
        yield Adjustment([], Failure(text, frozenset(["torch"]), is_about_stack=True))
    elif pairing.is_bundled and not bundle:
        text = f"CUDA {pairing.minors[0]} was to come from inside torch."
        options = [request.constrained(f"torch<{torch.public}")] if torch and torch.major >= 2 else []
        yield Adjustment(options, Failure(text, frozenset(["torch"]), is_about_stack=True))


def unshared_need(problem: Problem, found: Resolution, name: str, contents: Contents) -> str | None:
    """Say what a wheel needs of NVIDIA's libraries, and torch does not bring.

    torch's copies have a hash in their files' names but not in their sonames, so once it is imported they
    serve an extension that links to them.
    """
    if any(map(cuda_in_name, contents.libraries)):
        return "opens NVIDIA's libraries by their usual names"
    links = build_of(name, found.versions[name], contents).links
    own = problem.contents(found)["torch"].own_files if links and name != "torch" else ()
    offered = {re.sub(r"-[0-9a-f]{8}(?=\.so)", "", it) for it in own}
    lacking = [it for it in links if it not in offered]
    # From a server without ranges nothing is known of torch, and the build will tell.
    return f"links to {lacking[0]}" if lacking and offered else None


def other_build(problem: Problem, bundle: Bundle) -> list[str]:
    """Give the lines for this torch from PyTorch's own index, if it has had one that meets the spec."""
    project = PROJECTS["torch"]
    if problem.is_other_build("torch") or bundle.torch.local:
        return []
    names = [name for name, it in PROJECTS.items() if it.index == project.index]
    names = [name for name in names if name == "torch" or name in problem.requirements]
    minors = (Version(it) for rule in project.matching(bundle.torch) for it in rule.other_builds.split())
    for cuda in (it for it in minors if problem.spec.cuda or it.major >= 11):
        digits = f"{cuda.major}{cuda.minor}"
        other = Bundle(Version(f"{bundle.torch}+cu{digits}"), cuda, bundled_cudnn(cuda))
        if not any(bundle_mismatches(problem, other)):
            pairs = ", ".join(f"{name}: {project.index.format(cuda=digits)}" for name in names)
            return [
                f"PyTorch's own index has had torch {other.torch} (not checked here). To try it, add:",
                f"  indexes: {{{pairs}}}",
                *_python_line(problem, bundle),
            ]
    return []


def _python_line(problem: Problem, bundle: Bundle) -> list[str]:
    """Name the newest Python that the release has a wheel for, if the spec's is not one of them."""
    index, target = problem.index, problem.target
    if index.best_file("torch", bundle.torch, target):
        return [] if problem.spec.python in (None, target.python) else [f"  python: {target.python}"]
    tags = (re.search(r"-cp3(\d+)-", it.filename) for it in index.wheels("torch", bundle.torch))
    return [f"  python: 3.{minor}" for minor in sorted(int(tag[1]) for tag in tags if tag)[-1:]]


def bundle_notices(problem: Problem, found: Resolution) -> Iterator[str]:
    """Tell somebody who has not named a GPU that most of today's will not do."""
    bundle = Bundle.of(problem, found.versions.get("torch"))
    if bundle and bundle.cuda.major < 11 and not problem.spec.gpus:
        text = (
            f"{bundle}, so the image does not run on an A100, an RTX 3090 or any later GPU. "
            "Name yours under `gpus` to be offered the nearest torch that does."
        )
        yield "\n".join([text, *([] if problem.spec.cuda else other_build(problem, bundle))])
