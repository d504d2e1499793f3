"""Holds what the fetched binaries need against what the lock has. Tables lag; binaries have the last word."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import Version

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.lock.model import Stack, Wheel
from imgbuild.solve.frameworks import PROJECTS
from imgbuild.solve.scan import Binary, Scan, stored_scan
from imgbuild.solve.status import existing_lock
from imgbuild.solve.target import Target
from imgbuild.spec.model import Spec

# The libraries that a stack supplies, with the name that `libraries` has for each. A binary that links to
# any other of NVIDIA's, such as TensorRT, is a plug-in that its package loads only on request.
_SUPPLIED = {
    "libcudart": "cudart",
    "libcublas": "cublas",
    "libcublasLt": "cublas",
    "libcudnn": "cudnn",
    "libcufft": "cufft",
    "libcufftw": "cufft",
    "libcurand": "curand",
    "libcusolver": "cusolver",
    "libcusolverMg": "cusolver",
    "libcusparse": "cusparse",
    "libnvrtc": "nvrtc",
    "libnvJitLink": "nvjitlink",
    "libnvToolsExt": "nvtx",
    "libnvtx3interop": "nvtx",
    "libcupti": "cupti",
    "libnccl": "nccl",
    "libcufile": "cufile",
    "libcusparseLt": "cusparselt",
    "libnvshmem": "nvshmem",
    "libnvjpeg": "nvjpeg",
    "libnvblas": "cublas",
    "libcufile_rdma": "cufile",
    **{
        f"libnpp{part}": "npp"
        for part in ["c", "s", "ial", "icc", "idei", "if", "ig", "im", "ist", "isu", "itc"]
    },
}
# Only these come in parts. Any other name with a suffix, such as libnccl_ep, is a library of its own.
_IN_PARTS = ("libcudnn", "libnvshmem")
_DRIVER = ("libcuda", "libnvidia", "libnvcuvid")
# A name in a file's strings does not prove a call. Packages that name these do not work without them.
_ESSENTIAL = ("libcublas", "libcudnn")


class Soname(NamedTuple):
    stem: str
    major: str

    @classmethod
    def of(cls, path: str) -> "Soname":
        """libcudnn_ops.so.9.1 and a bundled libcudnn-74a4c495.so.9.1.0 are both libcudnn 9."""
        name, _, version = path.rpartition("/")[2].partition(".so")
        stem = re.split(r"[-.]", name)[0]
        whole = stem.partition("_")[0]
        return cls(whole if whole in _IN_PARTS else stem, version.lstrip(".").partition(".")[0])


def check_binaries(spec: Spec, stack: Stack) -> None:
    """Every wheel must have been through a `Scanner`."""
    scans = {wheel: stored_scan(wheel) or _not_scanned(wheel) for wheel in stack.wheels}
    supplied = {
        Soname.of(path)
        for wheel in scans
        if wheel.role in ("cuda", "cudnn")
        for path in scans[wheel].libraries
    }
    lock = existing_lock(spec)
    glibc = Version(lock.base.glibc if lock else "0")

    faults = list(_shared_files(scans))
    for wheel, scan in scans.items():
        found = list(_unmet(wheel, scan, supplied, stack))
        if Target("", glibc, "").forbids_executable_stack:
            found += [
                (
                    f"{each.path} asks for an executable stack, which glibc {glibc} does not load",
                    "an older `base`",
                )
                for each in scan.binaries
                if each.executable_stack
            ][:1]
        faults += [(wheel, text, remedy) for text, remedy in found]
    if not faults:
        return

    origins = {package.name: package.origin for package in spec.packages}
    where = next(
        (origins[wheel.name] for wheel, _, _ in faults if wheel.name in origins), spec.origin("packages")
    )
    lines = [f"  {wheel.name} {wheel.version}: {text}" for wheel, text, _ in faults]
    names = " or ".join(dict.fromkeys(wheel.name for wheel, _, _ in faults))
    remedies = "; ".join(dict.fromkeys(remedy for _, _, remedy in faults))
    raise Refused(
        "\n".join([f"{where}: the binaries need what the lock does not have", *lines]),
        f"Choose another release or build of {names}, or change the spec: {remedies}.",
    )


def _not_scanned(wheel: Wheel) -> Scan:
    raise SurroundingsError(
        f"{wheel.filename} has not been read yet", "Run `imgbuild fetch`, then build again."
    )


def _unmet(wheel: Wheel, scan: Scan, supplied: set[Soname], stack: Stack) -> Iterator[tuple[str, str]]:
    if wheel.role in ("cuda", "cudnn"):
        return
    files = {path.rpartition("/")[2] for path in scan.libraries}
    if stack.cudnn and (parts := sorted(name for name in files if name.startswith("libcudnn_"))):
        yield f"it bundles a second cuDNN ({parts[0]})", "`cudnn: none`"
    optional = PROJECTS[wheel.name].optional if wheel.name in PROJECTS else ()

    # Some wheels hold a build for each CUDA release, as libbitsandbytes_cuda121.so, and need only one.
    variants: dict[str, list[dict[Soname, str]]] = {}
    for binary in scan.binaries:
        needs = _needs(binary, files, supplied)
        unmet = {soname: text for soname, text in needs.items() if soname.stem not in optional}
        variants.setdefault(re.sub(r"\d+", "", binary.path), []).append(unmet)
    reported: dict[Soname, str] = {}
    for group in variants.values():
        reported = min(group, key=len) | reported

    for soname, text in sorted(reported.items()):
        have = sorted(f"{each.stem}.so.{each.major}" for each in supplied if each.stem == soname.stem)
        library = _SUPPLIED[soname.stem]
        if library == "cudnn":
            remedy = f"`cudnn: {soname.major}`"
        else:
            remedy = "a `cuda` that has those libraries" if have else f"{library} in `libraries`"
        yield f"{text}; the lock has {have[0] if have else f'no {soname.stem}'}", remedy


def _needs(binary: Binary, own_files: set[str], supplied: set[Soname]) -> dict[Soname, str]:
    name = binary.path.rpartition("/")[2]
    links = {Soname.of(each): each for each in binary.links if each not in own_files}
    if any(soname.stem not in (*_SUPPLIED, *_DRIVER) and soname not in supplied for soname in links):
        return {}
    unmet = {
        soname: f"{name} links to {text}"
        for soname, text in links.items()
        if soname.stem in _SUPPLIED and soname not in supplied
    }

    # A bundled libcudnn is only a dispatcher, which opens the real parts by their usual names.
    bundled = [each for each in binary.links if each in own_files and Soname.of(each).stem == "libcudnn"]
    whole = any(each.startswith("libcudnn_") for each in own_files)
    opens = {Soname.of(each): each for each in binary.opens if each not in own_files}
    opens |= {Soname.of(each): f"the parts of cuDNN {Soname.of(each).major}" for each in bundled if not whole}
    for soname, text in opens.items():
        # A binary that names several versions takes whichever is there.
        if soname.stem in _ESSENTIAL and not any(
            each.stem == soname.stem for each in supplied & opens.keys()
        ):
            unmet.setdefault(soname, f"{name} opens {text}")
    return unmet


def _shared_files(scans: dict[Wheel, Scan]) -> Iterator[tuple[Wheel, str, str]]:
    owners: dict[str, tuple[Wheel, int]] = {}
    for wheel, scan in scans.items():
        clashes = {}
        for path, crc in scan.libraries.items():
            owner, theirs = owners.setdefault(path, (wheel, crc))
            if theirs != crc:
                clashes[owner.name] = path
        for other, path in clashes.items():
            yield wheel, f"it would overwrite {path}, which belongs to {other}", f"only one of it and {other}"
