"""NVIDIA's releases and libraries, and an image's record of the stack that it should hold.

To add a library, add a row to LIBRARIES.
"""

from __future__ import annotations

import json
import os
import re
from types import MappingProxyType
from typing import Mapping, NamedTuple


class Family(NamedTuple):
    driver: str
    """The floor for every minor release (docs.nvidia.com/deploy/cuda-compatibility)."""
    usual: str
    """The minor release taken when no package has an opinion: the catalog's, so that layers are shared."""


FAMILIES = {
    11: Family("450.80.02", "11.8"),
    12: Family("525.60.13", "12.8"),
    13: Family("580", "13.0"),
}
USUAL_FAMILY = 12
"""When no package has an opinion: it runs on more drivers and more GPUs than 13."""


class Minor(NamedTuple):
    driver: str | None
    """The toolkit's own driver, the first that compiles its PTX (CUDA toolkit release notes)."""
    gcc: int | None
    """The newest GCC that its nvcc accepts (crt/host_config.h in NVIDIA's wheels)."""


MINORS = {
    # Before 11.7 NVIDIA has no wheels. These are the releases that came inside torch's.
    "9.2": Minor("396.26", None),
    "10.0": Minor("410.48", None),
    "10.1": Minor("418.39", None),
    "10.2": Minor("440.33", None),
    "11.0": Minor("450.51.05", None),
    "11.1": Minor("455.23", None),
    "11.3": Minor("465.19.01", None),
    "11.5": Minor("495.29.05", None),
    "11.6": Minor("510.39.01", None),
    "11.7": Minor("515.43.04", None),
    "11.8": Minor("520.61.05", None),
    "12.0": Minor("525.60.13", 12),
    "12.1": Minor("530.30.02", 12),
    "12.2": Minor("535.54.03", 12),
    "12.3": Minor("545.23.06", 12),
    "12.4": Minor("550.54.14", 13),
    "12.5": Minor("555.42.02", 13),
    "12.6": Minor("560.28.03", 13),
    "12.8": Minor("570.26", 14),
    "12.9": Minor("575.51.03", 14),
    "13.0": Minor("580", 15),
    "13.1": Minor("590.44.01", 15),
    "13.2": Minor("595.45.04", 15),
    "13.3": Minor("610.43.02", 15),
    "13.4": Minor(None, 16),
    "13.5": Minor(None, 16),
}


class Library(NamedTuple):
    name: str
    """As in a spec's `libraries`. For the toolkit's, this is the extra of NVIDIA's cuda-toolkit package."""
    wheel: str
    """Without -cu11, -cu12 or -cu13."""
    main: str
    """A pattern for the name of its main file, up to `.so`."""
    parts: str = ""
    """A pattern for the other files that programs load."""
    version_call: str = ""
    """A function that needs no driver. The probe's `workers.libraries` knows each signature."""
    extras: str = ""
    """A pattern for further files in its wheel, which the probe does not load."""
    aliases: tuple[str, ...] = ()
    default: bool = False
    """Whether a spec without `libraries` gets it."""
    separate: bool = False
    """Whether it is released apart from the toolkit."""
    has_kernels: bool = False
    """Whether a stack serves only the GPUs that its fat binary has code for."""
    vital: bool = False
    """Whether a package that merely names it, as for dlopen, does not work without it."""

    def wheel_for(self, major: int) -> str:
        """Return the wheel's name in a CUDA family."""
        return f"{self.wheel}-cu{major}" if self.separate else toolkit_wheel(self.wheel, major)


# fmt: off
LIBRARIES = (
    Library("cudart", "nvidia-cuda-runtime", "libcudart", "", "cudaRuntimeGetVersion",
            aliases=("runtime",), default=True),
    Library("cublas", "nvidia-cublas", "libcublas", "libcublasLt", "cublasGetProperty", extras="libnvblas",
            aliases=("cublaslt",), default=True, has_kernels=True, vital=True),
    Library("cudnn", "nvidia-cudnn", "libcudnn", r"libcudnn_\w+", "cudnnGetProperty",
            separate=True, has_kernels=True, vital=True),
    # cuFFT keeps its kernels outside a fat binary.
    Library("cufft", "nvidia-cufft", "libcufft", "libcufftw", "cufftGetProperty", default=True),
    Library("curand", "nvidia-curand", "libcurand", "", "curandGetProperty", default=True, has_kernels=True),
    Library("cusolver", "nvidia-cusolver", "libcusolver", "libcusolverMg", "cusolverGetProperty",
            default=True, has_kernels=True),
    Library("cusparse", "nvidia-cusparse", "libcusparse", "", "cusparseGetProperty",
            default=True, has_kernels=True),
    Library("nvrtc", "nvidia-cuda-nvrtc", "libnvrtc", "libnvrtc-builtins", "nvrtcVersion", default=True),
    Library("nvjitlink", "nvidia-nvjitlink", "libnvJitLink", "", "nvJitLinkVersion", default=True),
    Library("nccl", "nvidia-nccl", "libnccl", "", "ncclGetVersion", default=True, separate=True),
    Library("nvtx", "nvidia-nvtx", "libnvToolsExt|libnvtx3interop", aliases=("nvtoolsext",), default=True),
    Library("cupti", "nvidia-cuda-cupti", "libcupti", default=True),
    Library("cusparselt", "nvidia-cusparselt", "libcusparseLt", separate=True),
    Library("cufile", "nvidia-cufile", "libcufile", extras="libcufile_rdma"),
    Library("nvshmem", "nvidia-nvshmem", "libnvshmem_host", extras=r"libnvshmem\w*", separate=True),
    Library("npp", "nvidia-npp", "libnppc", r"libnpp[is]\w*"),
    Library("nvjpeg", "nvidia-nvjpeg", "libnvjpeg"),
)
# fmt: on

BY_NAME = {name: library for library in LIBRARIES for name in (library.name, *library.aliases)}
CUDART, CUDNN = BY_NAME["cudart"], BY_NAME["cudnn"]
DEFAULT_LIBRARIES = tuple(library.name for library in LIBRARIES if library.default)
CUDNN_LIBRARIES = ("cublas", "nvrtc")
"""cuDNN opens both, and most of its wheels declare only the first."""
COMPILER_LIBRARIES = ("nvcc", "nvvm", "crt", "cccl")
"""From CUDA 13 on, the wheels of these extras make up nvcc."""
NVCC_WHEEL = "nvidia-cuda-nvcc"

DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so")
"""These belong to the host, which mounts them when it starts a container."""

SONAMES = {
    # What the frameworks that use dlopen ask for, for each CUDA major.
    11: ("libcudart.so.11.0", "libcublas.so.11", "libcufft.so.10", "libcusparse.so.11", "libcusolver.so.11"),
    12: ("libcudart.so.12", "libcublas.so.12", "libcufft.so.11", "libcusparse.so.12", "libcusolver.so.11"),
    13: ("libcudart.so.13", "libcublas.so.13", "libcufft.so.12", "libcusparse.so.12", "libcusolver.so.12"),
}

_STEM = re.compile("|".join(f"(?P<{it.name}>{it.main}|{it.parts}|{it.extras})" for it in LIBRARIES))
_FILE = re.compile(r"(lib[\w-]+)\.so\.(\d+)(\.\d+)*")

STACK_FILE = "/opt/imgbuild/stack.json"
_FORMAT = 1
# A file for `imgbuild-check --stack` may be written by hand.
_OPTIONAL: dict[str, object] = {
    "format": _FORMAT,
    "name": "",
    "cudnn": None,
    "python": "",
    "gpus": (),
    "probes": {},
    "named": None,
    "imports": (),
    "overridden": (),
    "no_deps": (),
    "accept": {},
    "has_nvcc": False,
    "has_probe_files": False,
    "compiled": (),
    "bundled_by": "",
    "omitted": (),
    "for_any_user": False,
}
_ABOUT_CUDA = {
    *(f"files.{name}" for name in ("stack", "intact", "copies", "driver", "search-path", "architectures")),
    *(
        f"load.{name}"
        for name in ("nvcc", "ptxas", "targets", "replaced-path", *(it.name for it in LIBRARIES))
    ),
}


class LibraryFile(NamedTuple):
    library: Library
    stem: str
    major: int

    @property
    def is_main(self) -> bool:
        return re.fullmatch(self.library.main, self.stem) is not None


def numbers(version: str) -> tuple[int, ...]:
    """Split a plain version, such as 525.60.13, for comparison."""
    return tuple(map(int, version.split(".")))


def minor_release(version: str) -> str:
    """Return 12.1 for 12.1.105."""
    return ".".join(version.split(".")[:2])


def driver_floor(cuda: str) -> str:
    """Return the oldest driver for a CUDA release. Before CUDA 11, each minor release needs its own."""
    family = FAMILIES.get(numbers(cuda)[0])
    return family.driver if family else str(MINORS[minor_release(cuda)].driver)


def driver_suffices(driver: str, needed: str) -> bool:
    """Compare two drivers as far as the first is spelt out: `525` stands for that whole branch."""
    # Earlier locks name the first driver for x86-64 as the floor of CUDA 13. Jetson's is 580.00.
    have, needed = numbers(driver), FAMILIES[13].driver if needed == "580.65.06" else needed
    return have >= numbers(needed)[: len(have)]


def identify(path: str) -> LibraryFile | None:
    """Tell from its name which library a file is. A renamed copy that a wheel bundles is none."""
    match = _FILE.fullmatch(os.path.basename(path))
    library = library_of_stem(match[1]) if match else None
    if match and library and re.fullmatch(f"{library.main}|{library.parts}", match[1]):
        return LibraryFile(library, match[1], int(match[2]))
    return None


def families_with(soname: str) -> set[int]:
    """List the CUDA families that can have a library of this name, as far as its number tells."""
    file = identify(soname)
    listed = {major: [it for it in map(identify, SONAMES[major]) if it] for major in SONAMES}
    if file and any(it.library == file.library for it in listed[12]):
        return {
            major
            for major, files in listed.items()
            if any((it.library, it.major) == (file.library, file.major) for it in files)
        }
    numbered_as_cuda = file and file.library.name in ("nvrtc", "nvjitlink", "cupti", "npp", "nvjpeg")
    return {file.major} if file and numbered_as_cuda else set(FAMILIES)


def library_of_stem(stem: str) -> Library | None:
    """Find the library whose wheel has a file of this name, up to `.so`."""
    match = _STEM.fullmatch(stem)
    return BY_NAME[str(match.lastgroup)] if match else None


def library_of_wheel(package: str) -> Library | None:
    base = re.sub(r"-cu\d+$", "", package)
    return next((library for library in LIBRARIES if library.wheel == base), None)


def is_from_the_toolkit(package: str) -> bool:
    """Tell whether a package is one of NVIDIA's libraries, or a part of its compiler."""
    return library_of_wheel(package) is not None or package.startswith(
        ("nvidia-cuda-", "nvidia-nvvm", "cuda-toolkit")
    )


def toolkit_wheel(wheel: str, major: int) -> str:
    """Name a wheel of the toolkit in a CUDA family. From CUDA 13 on, these have no suffix."""
    return wheel if major >= 13 else f"{wheel}-cu{major}"


def family_wheels(major: int) -> set[str]:
    names = {toolkit_wheel(NVCC_WHEEL, major), *(library.wheel_for(major) for library in LIBRARIES)}
    return names if major >= min(FAMILIES) else set()


def foreign_wheels(major: int) -> set[str]:
    """List the wheels of the other CUDA families, which install to the same paths as this one's."""
    return {name for other in FAMILIES for name in family_wheels(other)} - family_wheels(major)


def named_major(package: str) -> int | None:
    """Read the CUDA family from a name such as cupy-cuda12x, jax-cuda13-plugin or tensorrt-cu12."""
    match = re.search(r"-cu(?:da)?(1\d)x?(?:-|$)", package)
    if match:
        return int(match[1])
    return 13 if package in family_wheels(13) else None


def can_be_accepted(check_id: str) -> bool:
    """Tell whether a spec's `accept` may name this check."""
    return not check_id.startswith(("gpu.", "probe.")) and check_id not in _ABOUT_CUDA


class StackRecord(NamedTuple):
    """What STACK_FILE holds."""

    name: str
    flavor: str
    cuda: str
    cudnn: str | None
    python: str
    driver: str
    packages: dict[str, str]
    gpus: tuple[str, ...]
    """The architectures in the spec's `gpus`."""
    tested_on: tuple[str, ...]
    probes: dict[str, str]
    named: tuple[str, ...] | None = None
    """The packages that the spec asks for, which must import. Older images do not say."""
    imports: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    """The packages for which the spec replaces what others declare."""
    no_deps: tuple[str, ...] = ()
    """The packages whose own requirements the spec leaves out."""
    accept: Mapping[str, str] = MappingProxyType({})
    has_nvcc: bool = False
    compiled: tuple[str, ...] = ()
    """The packages whose kernels were compiled for this image."""
    bundled_by: str = ""
    """The package that has CUDA and cuDNN inside it, in an image without NVIDIA's wheels."""
    omitted: tuple[str, ...] = ()
    """The OS packages that the spec leaves out, or that its base has no apt for."""
    for_any_user: bool = False
    """Whether it promises to work under any ID, with all that its packages need. Older images do not."""
    has_probe_files: bool = False

    @property
    def required_gpus(self) -> list[str]:
        return list(dict.fromkeys([*self.gpus, *self.tested_on]))

    def dump(self) -> bytes:
        fields = {"format": _FORMAT, **self._asdict(), "accept": dict(self.accept)}
        return json.dumps(fields, indent=1, ensure_ascii=False).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes) -> StackRecord:
        """Read a record, or raise ValueError with the reason."""
        try:
            found = {**_OPTIONAL, **json.loads(data)}
            if found["format"] != _FORMAT:
                raise ValueError(f"its format is {found['format']}, and this probe reads {_FORMAT}")
            for key in ("name", "flavor", "cuda", "python", "driver"):
                if not isinstance(found[key], str):
                    raise KeyError(key)
            return cls(
                name=found["name"],
                flavor=found["flavor"],
                cuda=found["cuda"],
                cudnn=found["cudnn"],
                python=found["python"],
                driver=found["driver"],
                packages=dict(found["packages"]),
                gpus=tuple(found["gpus"]),
                tested_on=tuple(found["tested_on"]),
                probes=dict(found["probes"]),
                named=None if found["named"] is None else tuple(found["named"]),
                imports=tuple(found["imports"]),
                overridden=tuple(found["overridden"]),
                no_deps=tuple(found["no_deps"]),
                accept=dict(found["accept"]),
                has_nvcc=bool(found["has_nvcc"]) or found["flavor"] == "devel",
                compiled=tuple(found["compiled"]),
                bundled_by=str(found["bundled_by"]),
                omitted=tuple(found["omitted"]),
                for_any_user=bool(found["for_any_user"]),
                has_probe_files=bool(found["has_probe_files"]),
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{error} is missing or wrong") from None
