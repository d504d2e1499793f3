"""Stacks whose one CUDA is the copy inside torch 1, and which so have none of NVIDIA's wheels.

Such a stack serves few GPUs and few other packages. It is taken only where the packages ask for that torch by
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
from imgbuild.fetch.rules import BUNDLED_CODE, PROJECTS, bundled_cuda, bundled_cudnn
from imgbuild.solve.problem import Adjustment, Mismatch, Pairing, Problem
from imgbuild.solve.target import minor_of, starts_with
from imgbuild.solve.uv import Failure, Request, Resolution, Unsolvable


class Bundle(NamedTuple):
    torch: Version
    cuda: Version

    @classmethod
    def of(cls, torch: Version | None) -> "Bundle | None":
        return cls(torch, cuda) if torch and (cuda := bundled_cuda(torch)) else None

    @property
    def pairing(self) -> Pairing:
        return Pairing((self.cuda,), (), is_bundled=True)

    def __str__(self) -> str:
        return f"torch {self.torch} has its own CUDA {self.cuda} inside it"


def admitted_bundles(problem: Problem) -> list[Bundle]:
    """List those that the spec's range of torch admits, oldest first."""
    local = problem.local.get("torch")
    versions = [Version(local.name.split("-")[1])] if local else problem.wanted_versions("torch")
    return list(filter(None, map(Bundle.of, versions)))


def find_bundle(problem: Problem) -> Bundle | None:
    """Return the one in what uv would choose by itself. Raises Unsolvable if that is nothing."""
    index, request, typed = problem.index, problem.request(), problem.spec.cuda
    usable = [
        it
        for it in admitted_bundles(problem)
        if "torch" in problem.local or index.best_file("torch", it.torch, problem.target)
    ]
    if not usable:
        return None
    named = [it for it in usable if typed and starts_with(it.cuda, str(minor_of(typed)))]
    if named and lacks_wheels(typed):
        request = request.constrained(f"torch<={named[-1].torch.public}")
    return Bundle.of(problem.resolve(request).versions.get("torch"))


def bundle_at_issue(problem: Problem) -> Bundle | None:
    """Return the one that a refused spec is about, even if this Python has no wheel of it."""
    with suppress(Unsolvable):
        if found := find_bundle(problem):
            return found
    admitted = admitted_bundles(problem)
    is_all = "torch" in problem.local or len(admitted) == len(problem.wanted_versions("torch"))
    return admitted[-1] if admitted and is_all else None


def lacks_wheels(cuda: str | None) -> bool:
    """Tell whether a spec's `cuda` is from before NVIDIA's wheels."""
    return cuda is not None and cuda != "11" and Version(cuda) < Version("11.7")


def bundle_mismatches(problem: Problem, bundle: Bundle) -> Iterator[Mismatch]:
    """Say which of the spec's keys it cannot meet. Each text follows the bundle's own."""
    spec, cuda, cudnn = problem.spec, bundle.cuda, bundled_cudnn(bundle.cuda)
    if spec.cuda and not starts_with(cuda, str(minor_of(spec.cuda))):
        yield Mismatch("cuda", f"cannot use CUDA {spec.cuda}")
    code = next((it.code for it in problem.rules("torch", bundle.torch) if it.code), BUNDLED_CODE)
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
        yield Mismatch("flavor", "has no nvcc for it, nor have NVIDIA's wheels or conda-forge")
    if spec.libraries:
        yield Mismatch("libraries", "shares none of its libraries with other programs")


def bundle_faults(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution
) -> Iterator[Adjustment]:
    """Refuse a torch whose own CUDA is not the stack's, which the rules tell only of the default builds."""
    torch = found.versions.get("torch")
    bundle = Bundle.of(torch)
    if bundle and bundle.pairing != pairing:
        text = f"{bundle}, and the stack has CUDA {pairing.minors[0]}."
        yield Adjustment([], Failure(text, frozenset(["torch"]), is_about_stack=True))
    elif pairing.is_bundled and not bundle:
        text = f"CUDA {pairing.minors[0]} comes only inside a release of torch 1."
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
        other = Bundle(Version(f"{bundle.torch}+cu{digits}"), cuda)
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
    bundle = Bundle.of(found.versions.get("torch"))
    if bundle and bundle.cuda.major < 11 and not problem.spec.gpus:
        text = (
            f"{bundle}, so the image does not run on an A100, an RTX 3090 or any later GPU. "
            "Name yours under `gpus` to be offered the nearest torch that does."
        )
        yield "\n".join([text, *([] if problem.spec.cuda else other_build(problem, bundle))])
