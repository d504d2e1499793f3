"""Packages that are built from source: a stage for each, and then their wheels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from imgbuild.fetch import fetch_file, index_for
from imgbuild.fetch.listing import local_path
from imgbuild.fetch.more_indexes import searched_indexes
from imgbuild.lock.model import Wheel
from imgbuild.recipe.folders import Files, files_digest
from imgbuild.recipe.part import Draft, Job, Part
from imgbuild.recipe.parts.system import Conda
from imgbuild.recipe.parts.wheels import Installation, index_options
from imgbuild.recipe.parts.wiring import Wiring
from imgbuild.recipe.sources import SourceBuild, build_tools, fetch_tools
from imgbuild.recipe.tools import json_file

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
                it.build.source, it.build.owner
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
        folders = (it.url for it in searched_indexes(self.build.owner) if it.url.startswith("file:"))
        if not place and any((local_path(it) / source.filename).is_file() for it in folders):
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
