"""What a part of an image is, and what it may ask of a build."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from imgbuild.check.nvidia import StackRecord
from imgbuild.fetch.download import address_of, fetch_file, placeholder_wheel
from imgbuild.fetch.indexes import index_for, index_options, local_copy
from imgbuild.fetch.rules import substitutes_among
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.files import Json
from imgbuild.image.builders import SourceBuild, build_tools, fetch_tools
from imgbuild.image.config import DRIVER_PATH, user_steps
from imgbuild.image.copies import (
    Member,
    chown_command,
    copied_files,
    copy_pattern,
    is_users,
    mode_commands,
    placed_copies,
)
from imgbuild.image.folders import FileEntry, Files, files_digest, json_file, tool_files
from imgbuild.image.wheel_plan import LayerPlan
from imgbuild.lock import Base, CondaPackage, Lock, Stack, Wheel
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.reference import Reference
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.model import DEFAULT_BASE, Spec


class Step(NamedTuple):
    history: str
    layer: Layer


@dataclass
class Draft:
    """An image while its parts are being added."""

    start: Image | None = None
    """The base, and then the os stage."""
    steps: list[Step] = field(default_factory=list)
    config: Json | None = None
    """The engine's, where a fork's template may have changed it."""

    def add(self, history: str, layers: Iterable[Layer]) -> None:
        self.steps += [Step(history, layer) for layer in layers]


class Job(Protocol):
    """A build, as its parts see it. Each method takes its result from the cache, or else makes it."""

    def fetch_wheels(self, wheels: Sequence[Wheel]) -> None:
        """Turn the wheels into layers, and check what their binaries need."""

    def fetch_archives(self, builds: Sequence[SourceBuild]) -> None:
        """Fetch the sources whose wheels are not in the cache."""

    def equip_builders(self, builds: Sequence[SourceBuild]) -> None:
        """Get all else that building those needs from the network."""

    def built_wheels(self, builds: Sequence[SourceBuild]) -> list[Wheel]:
        """Build wheels, turn them into layers, and check what their binaries need."""

    def base(self) -> Image: ...

    def conda(self, role: str, packages: Sequence[CondaPackage]) -> Layer: ...

    def stage(self, name: str, title: str, below: Draft) -> Image:
        """Have the engine run the Dockerfile lines of the part with that name."""

    def compile_bytecode(self, wheels: Sequence[Wheel], below: Draft) -> None: ...

    def wheel_layers(self, wheel: Wheel) -> Iterator[Layer]:
        """Yield the wheel's layer, then that of its bytecode if it has any."""

    def merged(self, members: Sequence[Layer]) -> Layer: ...

    def script(self, title: str, files: Files, arguments: Sequence[str], below: Draft) -> Layer:
        """Run a Python script that writes a layer, to the file that is named after its arguments."""

    def preparation(self, files: Files, arguments: Sequence[str], below: Draft) -> tuple[list[Layer], Json]:
        """Run such a script, and return its layer unless that is empty, and the JSON that it prints."""

    def copy(self, members: Sequence[Member], below: Draft) -> Layer: ...

    def steps(self, name: str, below: Draft) -> tuple[list[Layer], Json]:
        """Run that part's Dockerfile lines on the whole image, and return their layers and the config."""

    def dockerfile(self, name: str) -> str:
        """Return that part's rendered lines."""


class Part:
    """A piece of an image. Its Dockerfile lines are the block `part_NAME` of the stock template."""

    name: str
    downloads = False
    """Whether `add_to` may need the network, so that `imgbuild fetch` must call it."""

    def variables(self) -> dict[str, object]:
        """Return what its block needs."""
        return {}

    def context_files(self) -> Files:
        """Return the files that its Dockerfile lines read."""
        return {}

    def carried_files(self) -> Files:
        """Return more of them, which take work to get and which `imgbuild build` does without."""
        return {}

    def fetch(self, job: Job) -> None:
        """Fetch and check what must be right before the engine builds anything."""

    def add_to(self, draft: Draft, job: Job) -> None:
        """Add its layers, as `imgbuild build` makes them."""


# The operating system's parts: the base, packages from conda-forge, the os stage, and more OS packages.


@dataclass
class BaseImage(Part):
    base: Base
    name = "head"
    downloads = True

    def variables(self) -> dict[str, object]:
        # py-rattler needs Python 3.10.
        runs_rattler = self.base.python not in (None, "3.9")
        return {
            "base_image": _pinned(self.base.reference, self.base.digest),
            "conda_image": "${BASE_IMAGE}" if runs_rattler else _pinned(DEFAULT_BASE, None),
        }

    def add_to(self, draft: Draft, job: Job) -> None:
        draft.start = job.base()


@dataclass
class Conda(Part):
    """A prefix at /opt/NAME: another Python, or nvcc."""

    name: str
    title: str
    packages: list[CondaPackage]
    downloads = True

    def context_files(self) -> Files:
        return {f"conda/{self.name}.json": json_file([package.model_dump() for package in self.packages])}

    def add_to(self, draft: Draft, job: Job) -> None:
        draft.add(f"{self.title} from conda-forge", [job.conda(self.name, self.packages)])


@dataclass
class OsStage(Part):
    """Upgraded packages, Python, and a venv that holds only pip."""

    packages: list[str]
    name = "os"
    downloads = True

    def variables(self) -> dict[str, object]:
        return {"os_packages": self.packages}

    def add_to(self, draft: Draft, job: Job) -> None:
        draft.start, draft.steps = job.stage(self.name, "Building the os stage", draft), []


class ImageStage(Part):
    """Where a Dockerfile's last stage begins."""

    name = "image"


@dataclass
class OsPackages(Part):
    """They touch none of the stack's files, so they go on the os stage alone, and fit any stack."""

    packages: list[str]
    name = "packages"
    downloads = True

    def variables(self) -> dict[str, object]:
        return {"packages": self.packages}

    def add_to(self, draft: Draft, job: Job) -> None:
        if self.packages:
            assert draft.start
            image = job.stage(self.name, f"Installing {', '.join(self.packages)}", Draft(draft.start))
            draft.add(f"apt-get install {' '.join(self.packages)}", image.layers[len(draft.start.layers) :])


def _pinned(reference: str, digest: str | None) -> str:
    full = str(Reference.parse(reference.partition("@")[0]))
    return f"{full}@{digest}" if digest else full


# The spec's own user, folder, files and commands, among the image's settings.


_COMMAND = ("tools/image/prepare.py", "plan.json")
_SCRIPTS = ("/prepare.py", "/add_user.py", "/changes.py")


@dataclass
class Steps(Part):
    spec: Spec
    copied: Mapping[str, FileEntry]
    snapshot: Path | None
    name = "steps"

    def variables(self) -> dict[str, object]:
        spec, user, copies = self.spec, user_steps(self.spec), list(enumerate(self.spec.copy))
        given = [number for number, _ in copies if is_users(spec, number, self.copied)]
        return {
            "user_arguments": user.before,
            "late_user_arguments": user.after,
            "copies": [(copy_pattern(number, copy), copy.target) for number, copy in copies],
            "mode_commands": [mode_commands(number, copy, self.copied) for number, copy in copies],
            "copy_options": [f"--chown={spec.user} " * bool(user.before and it in given) for it, _ in copies],
            "chown_commands": [chown_command(spec, it, self.copied) for it in given if not user.before],
        }

    def context_files(self) -> Files:
        return copied_files(self.spec, self.snapshot)

    def add_to(self, draft: Draft, job: Job) -> None:
        """Run the steps, if there are any.

        Settings alone need no engine. Only a fork's template can set what the recipe's config does not.
        """
        spec = self.spec
        if not (spec.runs_steps or spec.copy or spec.user or spec.workdir):
            return
        if spec.runs_steps or not self._add_directly(draft, job):
            layers, config = job.steps(self.name, draft)
            draft.add("a step of the spec", layers)
            draft.config = config if spec.template else None

    def _add_directly(self, draft: Draft, job: Job) -> bool:
        """Try to make the copies into layers on the host, so that an edit starts no container."""
        spec = self.spec
        plan = {"user": spec.user, "workdir": spec.workdir, "targets": [copy.target for copy in spec.copy]}
        files = {name: it for name, it in tool_files("image").items() if name.endswith(_SCRIPTS)}
        layers, facts = job.preparation(files | {"plan.json": json_file(plan)}, _COMMAND, draft)
        copies = placed_copies(spec, self.copied, self.snapshot, facts)
        if copies is not None:
            draft.add("the user and the working folder", layers)
            for copy, members in zip(spec.copy, copies, strict=True):
                draft.add(f"files in {copy.target}", [job.copy(members, draft)] if members else [])
        return copies is not None


# Registers NVIDIA's folders with the loader, and leaves the image's description in /opt/imgbuild.


_WIRING_COMMAND = ("tools/image/wire.py", "image")
"""The script and its argument, as paths in the context."""


def host_compiler(stack: Stack) -> str | None:
    """Return the version of the g++ that the lock chose for nvcc."""
    return next((m[1] for name in stack.system if (m := re.fullmatch(r"g\+\+-(\d+)", name))), None)


@dataclass
class Wiring(Part):
    spec: Spec
    lock: Lock
    stack: Stack
    name = "wiring"

    def variables(self) -> dict[str, object]:
        return {"wiring_command": _WIRING_COMMAND}

    def add_to(self, draft: Draft, job: Job) -> None:
        files = tool_files("image") | self.context_files()
        draft.add("loader wiring", [job.script("Wiring the loader", files, _WIRING_COMMAND, draft)])

    def context_files(self) -> Files:
        spec, stack = self.spec, self.stack
        record = StackRecord(
            name=spec.name,
            flavor=spec.flavor,
            cuda=stack.cuda,
            cudnn=stack.cudnn,
            python=stack.python,
            driver=stack.driver,
            packages=stack.packages,
            gpus=tuple(map(gpu_architecture, spec.gpus)),
            tested_on=tuple(map(gpu_architecture, spec.tested_on)),
            probes=spec.probes,
            named=self._named(),
            imports=spec.imports,
            overridden=tuple(sorted({package.name for package in spec.overrides})),
            accept=spec.accept,
            has_nvcc=self.compiler is not None,
        )
        wiring = {
            "cuda": stack.cuda,
            "wheels": [wheel.name for wheel in stack.wheels if wheel.role in ("cuda", "cudnn")],
            "compiler": self.compiler,
            "library_paths": [*DRIVER_PATH.split(":"), *spec.library_paths],
        }
        return {
            "image/constraints.txt": "".join(f"{line}\n" for line in stack.constraints).encode(),
            "image/lock.json": self.lock.model_dump_json().encode() + b"\n",
            "image/stack.json": record.dump(),
            "image/wiring.json": json_file(wiring),
        }

    @property
    def compiler(self) -> str | None:
        return host_compiler(self.stack)

    def _named(self) -> tuple[str, ...]:
        """List the locked packages that the spec names, and those whose files stand in for one of them."""
        named = {package.name for package in self.spec.packages if package.is_direct}
        named |= {source.name for source in self.stack.sources if source.address}
        replaced = {it.name for it in self.stack.wheels if it.source == "placeholder" and it.name in named}
        named |= {it.winner for it in substitutes_among(self.stack.packages) if it.loser in replaced}
        return tuple(sorted(named & self.stack.packages.keys()))


# The locked wheels. A Dockerfile installs them all at once; a build gives them layers by size.


_FOLDERS = {"local": "/run/stack/wheels", "placeholder": "/run/stack/wheels", "url": "/tmp/imgbuild-wheels"}


@dataclass
class Wheels(Part):
    """Fetches and compiles every wheel, and adds the layers of those that get their own."""

    spec: Spec
    wheels: tuple[Wheel, ...]
    plan: LayerPlan
    name = "stack"

    def variables(self) -> dict[str, object]:
        return {"installation": self._installation.variables()}

    def context_files(self) -> Files:
        return {f"stack/{name}": content for name, content in self._installation.files.items()}

    def fetch(self, job: Job) -> None:
        job.fetch_wheels(self.wheels)

    def add_to(self, draft: Draft, job: Job) -> None:
        job.compile_bytecode(self.wheels, draft)
        for wheel in self.plan.own:
            titles = (f"{wheel.name} {wheel.version}", f"bytecode for {wheel.name}")
            for title, layer in zip(titles, job.wheel_layers(wheel), strict=False):
                draft.add(title, [layer])

    @cached_property
    def _installation(self) -> "Installation":
        return Installation(self.spec, self.wheels)


class Installation:
    """Wheels as pip installs them, from a folder of the context that is mounted at /run/stack."""

    def __init__(self, spec: Spec, wheels: tuple[Wheel, ...]) -> None:
        self.files: Files = {}
        self._spec = spec
        self._downloads: list[tuple[str, str, str]] = []
        # A requirements file for each source, lest pip ask every index for every package.
        by_source: dict[str, list[Wheel]] = {}
        for wheel in wheels:
            by_source.setdefault(self._options(wheel), []).append(wheel)
        for number, (options, group) in enumerate(by_source.items(), 1):
            pins = "".join(f"{_requirement(wheel)} --hash=sha256:{wheel.sha256}\n" for wheel in group)
            self.files[f"requirements{f'-{number}' if number > 1 else ''}.txt"] = (options + pins).encode()

    def variables(self) -> dict[str, object]:
        lists = [name for name in self.files if name.endswith(".txt")]
        return {"requirement_files": lists, "downloads": self._downloads}

    def _options(self, wheel: Wheel) -> str:
        """Return pip's options for finding a wheel, and add the files that this takes."""
        index = index_for(wheel.name, self._spec.indexes)
        if wheel.source == "index":
            if path := local_copy(wheel.filename, self._spec):
                self.files[f"wheels/{wheel.filename}"] = path
                return f"--no-index\n--find-links {_FOLDERS['local']}\n"
            return "".join(f"{option} {url}\n" for option, url in index_options(wheel.name, self._spec))
        if wheel.source == "url":
            # Given the address, pip would record it in the image.
            self.files["download.py"] = fetch_tools()["download.py"]
            address = address_of(wheel, self._spec)
            self._downloads.append((wheel.sha256, f"{_FOLDERS['url']}/{wheel.filename}", address.location))
        elif wheel.source == "local":
            paths = {package.name: package.wheel for package in self._spec.packages if package.wheel}
            self.files[f"wheels/{wheel.filename}"] = paths[wheel.name]
        elif wheel.source == "placeholder":
            self.files[f"wheels/{wheel.filename}"] = placeholder_wheel(wheel.name, wheel.version)[1]
        return f"--no-index\n--find-links {_FOLDERS.get(wheel.source, index)}\n"


def _requirement(wheel: Wheel) -> str:
    """pip finds a wheel by its version only if the metadata has the same local part as the file's name."""
    by_path = wheel.source in ("local", "url") and "+" in wheel.version
    return f"{_FOLDERS[wheel.source]}/{wheel.filename}" if by_path else f"{wheel.name}=={wheel.version}"


@dataclass
class SmallWheels(Part):
    """The wheels that share layers. They change most often, and so come after the OS packages."""

    plan: LayerPlan
    name = "small_wheels"

    def add_to(self, draft: Draft, job: Job) -> None:
        for group in self.plan.groups:
            merged = job.merged([layer for wheel in group for layer in job.wheel_layers(wheel)])
            draft.add(", ".join(f"{wheel.name} {wheel.version}" for wheel in group), [merged])


# Packages that are built from source: a stage for each, and then their wheels.


_OWN_LAYERS = 8


def stage_name(build: SourceBuild) -> str:
    return f"build-{build.source.name}-{build.digest[:8]}"


@dataclass
class SourceStages(Part):
    builds: tuple[SourceBuild, ...]
    name = "sources"
    downloads = True

    def variables(self) -> dict[str, object]:
        return {"source_stages": [stage.variables() for stage in self._stages]}

    def context_files(self) -> Files:
        if not self.builds:
            return {}
        files = _under("sources/tools", build_tools()) | _under("sources/fetch", fetch_tools())
        if nvcc := list(self.builds[0].stack.build_conda):
            files |= Conda("nvcc", "nvcc", nvcc).context_files()
        return files | {name: content for stage in self._stages for name, content in stage.files.items()}

    def carried_files(self) -> Files:
        carried = (stage for stage in self._stages if not stage.fetch)
        return {
            f"sources/{it.name}/archive/{it.build.source.filename}": fetch_file(
                it.build.source, it.build.owner, index_settings()
            )
            for it in carried
        }

    def fetch(self, job: Job) -> None:
        job.fetch_archives(self.builds)

    def add_to(self, draft: Draft, job: Job) -> None:
        job.equip_builders(self.builds)

    @cached_property
    def _stages(self) -> list["_Stage"]:
        def in_order(builds: tuple[SourceBuild, ...]) -> Iterator[SourceBuild]:
            for build in builds:
                yield from (*in_order(build.needs), build)

        return list({build.digest: _Stage(build) for build in in_order(self.builds)}.values())


@dataclass
class BuiltWheels(Part):
    """Compiled ones get a layer each. The others share one, after which come the folders that people edit."""

    builds: tuple[SourceBuild, ...]
    name = "built_wheels"

    def variables(self) -> dict[str, object]:
        return {"built": [(stage_name(build), build.source.name) for build in self.builds]}

    def add_to(self, draft: Draft, job: Job) -> None:
        wheels = job.built_wheels(self.builds)
        job.compile_bytecode(wheels, Draft(draft.start))
        groups: dict[tuple[int, str], list[Wheel]] = {}
        for build, wheel in zip(self.builds, wheels, strict=True):
            is_alone = build.source.compiler != "none" and len(groups) < _OWN_LAYERS
            place = (2, "") if build.source.kind == "folder" else (0, wheel.name) if is_alone else (1, "")
            groups.setdefault(place, []).append(wheel)
        for _, group in sorted(groups.items(), key=lambda entry: entry[0]):
            merged = job.merged([layer for wheel in group for layer in job.wheel_layers(wheel)])
            draft.add(", ".join(f"{it.name} {it.version}" for it in group) + " from source", [merged])


class _Stage:
    """One build's lines and files.

    Folders are named by their content, so that BuildKit installs torch once for all stages, and builds a
    wheel again only when something of its own has changed.
    """

    def __init__(self, build: SourceBuild) -> None:
        self.build, self.name = build, stage_name(build)
        self.files: Files = {f"sources/{self.name}/job/job.json": json_file(build.job)}
        self._stack = stack = build.lock.platforms[build.platform]
        shared = tuple(wheel for wheel in stack.wheels if wheel.name in build.source.shares)
        installations = [Installation(build.owner, it) for it in (shared, build.source.requires) if it]
        self._installs = [(self._folder("wheels", it.files), it.variables()) for it in installations]
        wiring = Wiring(build.spec, build.lock, stack).context_files()
        plain = {name.removeprefix("image/"): content for name, content in wiring.items()}
        self._wiring = self._folder("wiring", plain) if build.is_wired else None

    def _folder(self, kind: str, files: Files) -> str:
        folder = f"sources/{kind}-{files_digest(files)[:12]}"
        self.files |= _under(folder, files)
        return folder

    @cached_property
    def fetch(self) -> list[str]:
        """The script and arguments that get the archive. None can reach a path or use an SSH key."""
        source, address = self.build.source, self.build.address
        target = f"/archive/{source.filename}"
        place = address.location if address else index_for(source.name, self.build.owner.indexes) or ""
        if (address and address.start) or place.startswith(("file:", "ssh:")):
            return []
        if not place and local_copy(source.filename, self.build.owner):
            return []
        if address and address.kind == "git":
            return ["checkout.py", place, address.ref, source.commit, target]
        listed = [word for pair in index_options(source.name, self.build.owner) for word in pair]
        options = ["--no-index", "--find-links", place] if source.kind == "page" else listed
        return ["download.py", source.sha256, target, *([place] if address else [source.name, *options])]

    def variables(self) -> dict[str, object]:
        source = self.build.source
        return {
            "name": self.name,
            "source": source,
            "fetch": self.fetch,
            "installs": self._installs,
            "has_nvcc": any(package.role == "nvcc" for package in self._stack.conda),
            "packages": sorted({*source.system, *self.build.spec.apt}),
            "built": [(stage_name(need), need.source.name) for need in self.build.needs],
            "wiring": self._wiring,
        }


def _under(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}
