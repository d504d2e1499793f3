"""Decides where each of a project's conda packages comes from: the Python index, conda, apt or the image."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.check.nvidia import USUAL_FAMILY
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.listing import IndexFile
from imgbuild.fetch.user_config import CONDA_FORGE, channel_name, conda_channels, index_settings
from imgbuild.host import progress
from imgbuild.host.files import Json
from imgbuild.host.platforms import AMD64, DISTRIBUTIONS
from imgbuild.project.findings import Findings
from imgbuild.project.python import pythons_near
from imgbuild.solve.conda_names import (
    CUDA_RELEASE,
    NVCC_PACKAGES,
    PYTHON_ITSELF,
    CondaProject,
    accepts,
    as_specifier,
    dependencies,
    find_projects,
    is_in_the_toolkit,
    links_torch,
    suits,
)
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.target import Target
from imgbuild.spec.conda import CHANNEL_NAME, match_spec
from imgbuild.spec.credentials import masked
from imgbuild.spec.model import Spec
from imgbuild.spec.projects.hosts import USUAL_PYTHON
from imgbuild.spec.text import Invalid

# The pytorch and pyg channels' packages, by the names that their own install pages give for pip, and
# Anaconda's GPU variants. No channel that imgbuild reads has evidence for them.
_ON_THE_INDEX = {
    **{name: name for name in ("torchvision", "torchaudio", "torchtext", "torchdata", "xformers")},
    **{f"pytorch-{name}": f"torch-{name}" for name in ("cluster", "scatter", "sparse", "spline-conv")},
    "pytorch": "torch",
    "pytorch-gpu": "torch",
    "torchtriton": "triton",
    "ignite": "pytorch-ignite",
    "pyg": "torch-geometric",
    "tensorflow-gpu": "tensorflow",
}
# Any release of these will do, and a build from source uses apt's compilers.
_ON_APT = {
    **{it: it for it in ("curl", "ffmpeg", "gfortran", "git", "git-lfs", "make", "sox", "unzip", "wget")},
    **dict.fromkeys(("gcc", "gcc_linux-64", "c-compiler"), "gcc"),
    **dict.fromkeys(("gxx", "gxx_linux-64", "cxx-compiler", "compilers"), "g++"),
}
_NAMES_CUDA = ("pytorch-cuda", *CUDA_RELEASE, "cuda", "cuda-toolkit", "cuda-runtime", "cudatoolkit-dev")
# Switches between conda's builds, the libraries of compilers and of linear algebra, and CUDA's parts.
_INTERNAL = re.compile(
    r"_.*|.*-mutex|cpuonly|nomkl|(mkl|blas|openblas)([-_].*)?|lib(c|open)?blas|liblapacke?|numpy-base"
    r"|.*openmp|lib(gcc|gomp|stdcxx|gfortran\d*)(-ng)?|.*_linux-64|ca-certificates|openssl|conda|mamba"
    r"|cuda-(?!python|bindings|core|pathfinder).*|gds-tools|nsight-.*"
)
_SUPPLIED = "which the image or the wheels supply"


@dataclass(frozen=True)
class _Entry:
    name: str
    versions: str | None
    build: str | None
    channel: str | None

    @property
    def release(self) -> str:
        """The release or series that it asks for, if it asks for one."""
        match = re.fullmatch(r"(?:==)?(\d+(?:\.\d+)*)(?:\.?\*)?", self.versions or "")
        return match[1] if match else ""

    def __str__(self) -> str:
        versions = self.versions if self.versions not in (None, "*") else ""
        return self.name + re.sub(r"^(\d[^,|]*)\.\*$", r"=\1", versions or "")


def add_conda_specs(
    found: Findings,
    specs: Sequence[str],
    where: str,
    channels: Sequence[str] = (),
    *,
    is_export: bool = False,
) -> None:
    """Add conda's match specs. `channels` are those that the project names, which are never asked.

    An export lists every dependency too, so its libraries are not wanted for themselves.
    """
    entries = [entry for text in specs if (entry := _parsed(found, text, where))]
    hints = _hints(entries)
    if hints.get("cuda") not in (None, found.hints.get("cuda")):
        found.hints.pop("cudnn", None)  # It was that of a base with another CUDA.
    found.hints |= hints
    _Placing(found, where, entries, channels, is_export).add_all()


def _parsed(found: Findings, text: str, where: str) -> _Entry | None:
    try:
        spec = match_spec(text.strip())
    except Invalid:
        found.left.append(f"{where}: {masked(text)}, which is no conda package")
        return None
    if "://" in text and "::" not in text:
        found.left.append(f"{where}: {masked(text)}; name the package under `conda`, and not its file")
        return None
    channel = spec.channel and channel_name(str(spec.channel.name))
    return _Entry(str(spec.name.normalized), spec.version, spec.build, channel or None)


def _hints(entries: Sequence[_Entry]) -> dict[str, str]:
    hints: dict[str, str] = {}
    # torch's own choice of CUDA outranks that of a compiler beside it.
    for entry in sorted(entries, key=lambda it: it.name.startswith("pytorch")):
        numbers = entry.release.split(".")
        if entry.name in _NAMES_CUDA and entry.release:
            hints["cuda"] = ".".join(numbers[:2])
        elif entry.name == "pytorch" and (cuda := re.search(r"cuda(\d\d)\.?(\d)", entry.build or "")):
            hints["cuda"] = f"{cuda[1]}.{cuda[2]}"
        elif entry.name == "cudnn" and entry.release:
            hints["cudnn"] = numbers[0]
        elif entry.name == "python" and len(numbers) > 1:
            hints["python"] = ".".join(numbers[:2])
        if NVCC_PACKAGES.fullmatch(entry.name):
            hints["flavor"] = "devel"
    return hints


class _Placing:
    def __init__(
        self, found: Findings, where: str, entries: list[_Entry], channels: Sequence[str], is_export: bool
    ) -> None:
        self._found, self._where, self._is_export = found, where, is_export
        self._entries, self._configured = entries, conda_channels()
        self._named_channels = [channel_name(it) for it in channels]
        self._index = PackageIndex(Spec("", Path()), index_settings())
        self._projects: dict[str, CondaProject] = {}
        self._left: dict[str, list[str]] = {}
        """The entries that are left out, by the reason."""

    def add_all(self) -> None:
        rest = [entry for entry in self._entries if not self._add_by_name(entry)]
        listed = self._entries if self._is_export else [it for it in rest if it.name not in _ON_THE_INDEX]
        self._look_up({entry.name for entry in listed})
        wheels = {entry: name for entry in rest if (name := self._wheel_name(entry))}
        self._index.prefetch(wheels.values())
        target = self._target(wheels)
        in_conda = {it.name for it in rest if it not in wheels and it.name in self._projects}
        modules = {name for name in in_conda if self._projects[name].distribution}
        needed = {name for it in listed for build in self._builds(it) for name in dependencies(build)}
        for entry in rest:
            builds = self._builds(entry, target.python)
            # What is made for one of conda's modules, as PDBFixer is for OpenMM, goes with it.
            follows = builds and modules & dependencies(builds[0]).keys() and not self._is_export
            is_library = entry.name.startswith(("lib", "xorg-"))
            if entry in wheels and not follows:
                self._add_wheel(entry, wheels[entry], target)
            elif self._is_export and entry.name not in modules and (entry.name in needed or is_library):
                self._leave(entry.name, _SUPPLIED)
            else:
                self._add_to_conda(entry, target.python)
        for reason, names in self._left.items():
            self._found.left.append(f"{self._where}: {', '.join(dict.fromkeys(names))}, {reason}")

    def _leave(self, what: object, reason: str) -> None:
        self._left.setdefault(reason, []).append(str(what))

    def _add_by_name(self, entry: _Entry) -> bool:
        name = entry.name
        if name in _ON_APT:
            self._found.add("apt", _ON_APT[name])
            if entry.versions not in (None, "*"):
                self._leave(f"the version of {entry}", "since apt has its own")
        elif name == "python" or NVCC_PACKAGES.fullmatch(name):
            pass  # It has become a hint.
        elif name in ("cudnn", *_NAMES_CUDA):
            if not entry.release:
                self._leave(entry, _SUPPLIED)
        elif name == "pip" and not entry.versions:
            pass  # Every image has it.
        elif name in PYTHON_ITSELF or is_in_the_toolkit(name) or _INTERNAL.fullmatch(name):
            self._leave(name, _SUPPLIED)
        else:
            return False
        return True

    def _look_up(self, names: set[str]) -> None:
        if not names:
            return
        try:
            with progress.step(f"Looking up the conda packages of {self._where}"):
                self._projects = find_projects(names, self._configured, AMD64.conda_subdir, self._index)
        except SurroundingsError as error:
            # Without the channel, a name that means another project on the index could not be told.
            raise SurroundingsError(error.cause, error.remedy, origin=self._where) from None

    def _wheel_name(self, entry: _Entry) -> str | None:
        if entry.name == "cupy":
            return f"cupy-cuda{self._found.hints.get('cuda', str(USUAL_FAMILY)).partition('.')[0]}x"
        if entry.name in _ON_THE_INDEX:
            return _ON_THE_INDEX[entry.name]
        if project := self._projects.get(entry.name):
            asks_for_a_gpu = re.search("cuda|gpu", f"{entry.name} {entry.build}") and not self._is_export
            has_gpu_wheels = entry.name.startswith(("cuda-", "jax", "tensorflow"))
            will_do = has_gpu_wheels or links_torch(project.builds[0]) or not asks_for_a_gpu
            return project.distribution if project.is_better_as_a_wheel and will_do else None
        # With no channel to ask, the evidence is a whole version that the index has under the same name.
        name = canonicalize_name(entry.name)
        is_whole = entry.release.count(".") > 1 or (entry.release and "py" in (entry.build or ""))
        may_be_python = not entry.build or "py" in entry.build
        if is_whole and may_be_python and Version(entry.release) in self._index.releases(name):
            return name
        return None

    def _target(self, wheels: dict[_Entry, str]) -> Target:
        """Choose, of the Pythons that are allowed, the one for which most of the pins have wheels."""
        hints, glibc = self._found.hints, Version(DISTRIBUTIONS["bookworm"].glibc)
        ranges = [it.versions for it in self._entries if it.name == "python"]
        if stated := hints.get("python"):
            return Target(AMD64.name, glibc, pythons_near(stated)[0])
        by_nearness = pythons_near(USUAL_PYTHON)
        allowed = [it for it in by_nearness if all(accepts(limit, f"{it}.20") for limit in ranges)]
        pins = [(name, self._wanted(entry, name)) for entry, name in wheels.items() if entry.release]
        best = max(
            (Target(AMD64.name, glibc, python) for python in allowed or by_nearness),
            key=lambda target: sum(self._has_wheel(*pin, target) for pin in pins),
        )
        if best.python != USUAL_PYTHON or any(ranges):
            hints["python"] = best.python
        return best

    def _has_wheel(self, name: str, versions: Iterable[Version], target: Target) -> bool:
        return any(self._fits(self._index.best_file(name, it, target), target) for it in versions)

    @staticmethod
    def _fits(file: IndexFile | None, target: Target) -> bool:
        """Mind a ceiling too: conda's backports, such as dataclasses, are empty for a newer Python."""
        ceiling = re.search(r"< *(3\.\d+)\b(?!\.[1-9])", file.requires_python or "") if file else None
        return file is not None and (not ceiling or Version(target.python) < Version(ceiling[1]))

    def _wanted(self, entry: _Entry, name: str) -> list[Version]:
        """List the index's releases that an entry allows, the newest first."""
        return [it for it in reversed(self._index.releases(name)) if accepts(entry.versions, it)]

    def _builds(self, entry: _Entry, python: str | None = None) -> list[Json]:
        """List conda's builds of an entry: all of them, or those of its versions that suit `python`."""
        builds = list(self._projects[entry.name].builds) if entry.name in self._projects else []
        if python is None:
            return builds
        return [it for it in builds if accepts(entry.versions, it["version"]) and _suits(it, python)]

    def _add_wheel(self, entry: _Entry, name: str, target: Target) -> None:
        """Take it from the index. In place of a release that must be compiled, take conda's, or the next."""
        releases, wanted = list(self._index.releases(name)), self._wanted(entry, name)
        is_one = entry.release and wanted == [Version(entry.release)]
        requirement = name + (f"=={wanted[0]}" if is_one else as_specifier(entry.versions, releases))
        newest = self._builds(entry)[:1]
        is_torchs = entry.name in _ON_THE_INDEX or any(map(links_torch, newest))
        is_compiled = any(it["subdir"] != "noarch" for it in newest)
        archives = self._index.archives_of(name, target)
        has_source = any(self._fits(archives.get(it), target) for it in wanted)
        lacks = f"which the index lacks for Linux and Python {target.python}"
        if self._has_wheel(name, wanted, target) or (has_source and (is_torchs or not is_compiled)):
            self._found.add("packages", requirement)
        elif not (self._is_export or is_torchs) and self._builds(entry, target.python):
            self._add_to_conda(entry, target.python)
        elif self._is_export and wanted and not has_source and not (is_compiled or is_torchs):
            self._leave(entry, lacks)
        elif near := next(
            (it for it in _by_nearness(entry, releases) if self._has_wheel(name, [it], target)), None
        ):
            self._found.add("packages", f"{name}=={near}")
            if not str(near).startswith(f"{entry.release}."):
                self._leave(f"{entry} (now {near})", lacks)
        elif has_source:
            self._found.add("packages", requirement)
        else:
            self._leave(entry, lacks)

    def _add_to_conda(self, entry: _Entry, python: str) -> None:
        builds = [it for it in self._builds(entry) if _suits(it, python)]
        if entry.name not in self._projects:
            self._leave(entry.name, self._how_to_get(entry))
        elif not builds:
            self._leave(entry, f"which conda has no build of for Python {python}")
        elif links_torch(builds[0]):
            self._leave(entry, "which is built for conda's torch; add its source to `packages`")
        else:
            channel = "" if builds[0]["channel"] == CONDA_FORGE else f"{builds[0]['channel']}::"
            if not self._builds(entry, python):
                self._found.add("conda", channel + entry.name)
                self._leave(f"the version of {entry}", f"which {builds[0]['channel']} lacks")
            elif "*" in (entry.build or "").strip() and entry.build != "*":
                self._found.add("conda", f"{channel}{entry.name} {entry.versions} {entry.build}")
            else:
                # A whole build string is that of one platform, and often of another channel.
                self._found.add("conda", f"{channel}{entry}")

    def _how_to_get(self, entry: _Entry) -> str:
        if self._is_export:
            return "which no channel in your conda settings has for Linux"
        named = [entry.channel] if entry.channel else self._named_channels
        others = [it for it in named if re.fullmatch(CHANNEL_NAME, it) and it not in self._configured]
        others = [it for it in others if it not in ("defaults", "nodefaults")]
        channel = others[0] if len(others) == 1 else "CHANNEL"
        return (
            f"which no channel in your conda settings has; add `{channel}::NAME` to `conda`, "
            "or to `packages` the name that pip has for it"
        )


def _suits(build: Json, python: str) -> bool:
    return suits(build, {"python": f"{python}.99", "python_abi": python})


def _by_nearness(entry: _Entry, releases: Sequence[Version]) -> list[Version]:
    """List the final releases from the one that is asked for upwards, and then downwards."""
    first = re.search(r"\d+(\.\d+)*", entry.versions or "")
    final = [it for it in releases if not it.is_prerelease]
    later = [it for it in final if first and it >= Version(first[0])]
    return [*later, *reversed(final[: len(final) - len(later)])]
