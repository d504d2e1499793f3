"""What is installed, which modules each package has, and what the image's own record says should be."""

from __future__ import annotations

import os
import re
import sys
from typing import Iterable, Iterator, NamedTuple

from imgbuild.check.frameworks import COMPILERS, FRAMEWORKS, Framework, framework_of
from imgbuild.check.loader import (
    cached_libraries,
    default_folders,
    files_in,
    is_mounted,
    is_shared_object,
    path_entries,
)
from imgbuild.check.nvidia import DRIVER_LIBRARY, LibraryFile, StackRecord, identify, library_of_wheel
from imgbuild.check.packages import CONDA_PREFIX, InstalledPackage, installed_packages

_NEVER_WALKED = {"/proc", "/sys", "/dev", "/run", "/usr/share", "/usr/include", "/.imgbuild-probe"}
_NOT_THE_USERS = re.compile(rf"(/usr)?/(s?bin|lib\w*)/|{CONDA_PREFIX}/|/usr/local/nvidia/|/\.singularity\.d/")
"""The OS's folders, that of the spec's `conda`, and those in which a host mounts its driver."""
_DRIVERS_FILE = re.compile(r"/[^/]*(nvidia|libcuda|libnv)[^/]*$")
_STRAYS = re.compile(
    r"(unit_?|integration_?|e2e_?)?test(s|ing|suite)?(_\w+)?|\w+_tests?|conftest|docs?|documentation|examples?"
    r"|samples?|demos?|tutorials?|notebooks?|scripts?|tools|bin|bench(marks?|es)?|experiments|recipes|ci|dev"
    r"|setup|build(_\w+)?|dist|src|csrc|third_?party|noxfile|tasks|versioneer|(site|user)customize|__\w*",
    re.IGNORECASE,
)
_MODULE_FILE = re.compile(r"(\w+)(\.py|\.(cpython-[\w-]+|abi3)\.so)|(?!lib)(\w+)\.so")
_DEEPEST_NAMESPACE = 3


class InstalledLibrary(NamedTuple):
    path: str
    name: LibraryFile
    owner: InstalledPackage | None

    @property
    def is_wheel(self) -> bool:
        """Whether it comes from NVIDIA's wheel of it."""
        return self.owner is not None and library_of_wheel(self.owner.name) == self.name.library

    @property
    def is_bundled(self) -> bool:
        """Whether it is some other wheel's private copy."""
        return self.owner is not None and not self.owner.conda and not self.is_wheel


def is_gpu_package(name: str) -> bool:
    return library_of_wheel(name) is not None or framework_of(name) is not None


def walk_image() -> list[str]:
    """List every shared object and program outside the OS's own data, without following links."""
    found = []
    for folder, subfolders, names in os.walk("/"):
        subfolders[:] = sorted(name for name in subfolders if os.path.join(folder, name) not in _NEVER_WALKED)
        paths = (
            os.path.join(folder, name) for name in sorted(names) if not name.endswith((".py", ".pyc", ".h"))
        )
        found += [path for path in paths if is_shared_object(path) or os.access(path, os.X_OK)]
    return found


class Inventory:
    def __init__(self, stack: StackRecord | None, *, in_image: bool, walked: Iterable[str] = ()) -> None:
        self.stack = stack
        """With one, every locked library must load by name, and nothing else may take its place."""
        self.in_image = in_image
        """False on a host, whose driver and other software are not the environment's business."""
        self.as_stranger = False
        """Whether a cluster runs the image as another user than its own, or on a read-only root."""
        self.walked = list(walked)
        self.packages = {package.name: package for package in installed_packages()}
        self.frameworks: dict[Framework, InstalledPackage] = {}
        for framework in FRAMEWORKS:
            # Of a CPU and a GPU build, such as onnxruntime and onnxruntime-gpu, the GPU one is meant.
            builds = [self.packages[name] for name in self.packages if framework_of(name) == framework]
            if builds:
                self.frameworks[framework] = max(builds, key=lambda package: len(package.name))
        self.compilers = {
            compiler: package
            for compiler in COMPILERS
            for name, package in self.packages.items()
            if re.fullmatch(compiler.packages, name)
        }
        self.binaries = {
            path: package
            for package in self.packages.values()
            for path in package.files
            if is_shared_object(path) or ("/bin/" in path and "." not in os.path.basename(path))
        }
        self.libraries = list(self._find_libraries())

    def _find_libraries(self) -> Iterator[InstalledLibrary]:
        folders = [*path_entries(), *default_folders(), "/usr/local/cuda/lib64"]
        cached = [path for paths in cached_libraries().values() for path in paths]
        nearby = [path for folder in folders for path in files_in(folder)]
        seen = set()
        for path in (*self.binaries, *nearby, *cached, *self.walked):
            name = identify(path)
            real = os.path.realpath(path) if name else ""
            if name and real not in seen and not re.search("/stubs/|/nsight", real) and os.path.isfile(real):
                seen.add(real)
                yield InstalledLibrary(real, name, self.binaries.get(path))

    def stack_libraries(self) -> list[InstalledLibrary]:
        """Return the libraries under test: the environment's own, or failing those the system's."""
        shared = [library for library in self.libraries if not library.is_bundled]
        own = [library for library in shared if library.owner]
        if self.stack:
            return own
        # conda's download cache holds libraries apart from the ones that they need.
        return [lib for lib in shared if "/pkgs/" not in lib.path] if self.walked else own or shared

    def main_libraries(self, component: str) -> list[InstalledLibrary]:
        return [
            lib for lib in self.stack_libraries() if lib.name.library.name == component and lib.name.is_main
        ]

    def copies_of(self, name: LibraryFile) -> list[InstalledLibrary]:
        return [library for library in self.libraries if library.name == name]

    def is_locked(self, package: InstalledPackage | None) -> bool:
        """Tell whether the lock has this package. What a child image added is not wired up."""
        return self.stack is not None and package is not None and package.name in self.stack.packages

    def is_only_a_dependency(self, package: InstalledPackage) -> bool:
        named = self.stack.named if self.stack and self.is_locked(package) else None
        return not package.requested if named is None else package.name not in named

    def owner_of(self, path: str) -> InstalledPackage | None:
        return next((package for package in self.packages.values() if path in package.files), None)

    def with_dependencies(self, packages: Iterable[InstalledPackage]) -> set[InstalledPackage]:
        found, waiting = set(), list(packages)
        while waiting:
            package = waiting.pop()
            if package not in found:
                found.add(package)
                waiting += [self.packages[name] for name in package.needs() if name in self.packages]
        return found

    def cuda_major(self) -> int | None:
        if self.stack:
            return int(self.stack.cuda.split(".")[0])
        named = (lib for part in ("cudart", "cublas", "nvrtc") for lib in self.main_libraries(part))
        return next((library.name.major for library in named), None)

    def loose_binaries(self) -> list[str]:
        """Return the unowned programs on an image's PATH, and the unowned libraries on its loader's path."""
        if not self.in_image:
            return []
        cached = {os.path.dirname(path) for paths in cached_libraries().values() for path in paths}
        folders = [*os.environ.get("PATH", "").split(":"), *path_entries(), *sorted(cached)]
        files = [path for folder in filter(None, folders) for path in files_in(folder)]
        return [path for path in self.unowned(files) if not DRIVER_LIBRARY.match(os.path.basename(path))]

    def unowned(self, paths: Iterable[str]) -> list[str]:
        """Return the real paths of those files that neither a Python package nor the OS put there."""
        real = dict.fromkeys(map(os.path.realpath, paths))
        others = (path for path in real if path not in self.binaries and not _NOT_THE_USERS.match(path))
        # CDI mounts the driver's files at the host's own paths, wherever those are.
        return [path for path in others if not (_DRIVERS_FILE.search(path) and is_mounted(path))]


class Modules(NamedTuple):
    essential: list[str]
    doubtful: list[str]
    """Loose files beside the package's own module, which may be scripts that were shipped by mistake."""


def modules_of(package: InstalledPackage) -> Modules:
    found = dict(_top_modules(list(_importable_paths(package))))
    found = found or {name: True for name in package.top_level if name.isidentifier()}
    own = _letters(package.name)

    def is_stray(module: str) -> bool:
        return _letters(module) != own and any(map(_STRAYS.fullmatch, module.split(".")))

    names = [module for module in found if not is_stray(module)]
    # A private module is imported by the public one, which may have to prepare the ground for it.
    names = [module for module in names if not re.search(r"(^|\.)_", module)] or names
    names.sort(key=lambda module: (_letters(module) != own, module))
    related = [module for module in names if _letters(module) in own or own in _letters(module)]
    essential = [module for module in names if not related or module in related or found[module]]
    return Modules(essential, [module for module in names if module not in essential])


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _importable_paths(package: InstalledPackage) -> Iterator[list[str]]:
    """Yield each module file's path from the entry of sys.path that holds it. A .pth file may add one."""
    folders = sorted({os.path.realpath(entry) + "/" for entry in sys.path if entry}, key=len, reverse=True)
    for path in package.files:
        if _MODULE_FILE.fullmatch(os.path.basename(path)):
            folder = next((folder for folder in folders if path.startswith(folder)), None)
            parts = path[len(folder) :].split("/") if folder else []
            if parts and all(part.isidentifier() for part in parts[:-1]):
                yield parts


def _top_modules(paths: Iterable[list[str]], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Yield the outermost modules, each with whether it is a folder. A namespace has no code of its own."""
    folders: dict[str, list[list[str]]] = {}
    for first, *rest in paths:
        if rest:
            folders.setdefault(first, []).append(rest)
        elif not prefix or first.endswith(".py"):
            yield ".".join([*prefix, first.partition(".")[0]]), False
    for folder, inside in folders.items():
        if any(len(path) == 1 and path[0].startswith("__init__.") for path in inside):
            yield ".".join([*prefix, folder]), True
        elif len(prefix) < _DEEPEST_NAMESPACE:
            yield from _top_modules(inside, (*prefix, folder))
