"""The locked wheels. A Dockerfile installs them all at once; a build gives them layers by size."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from imgbuild.fetch import index_for, placeholder_wheel
from imgbuild.lock.model import Wheel
from imgbuild.recipe.folders import Files
from imgbuild.recipe.part import Draft, Job, Part
from imgbuild.recipe.wheel_plan import LayerPlan
from imgbuild.spec.model import Spec


@dataclass
class Wheels(Part):
    """Fetches and compiles every wheel, and adds the layers of those that get their own."""

    spec: Spec
    wheels: tuple[Wheel, ...]
    plan: LayerPlan
    name = "stack"

    def variables(self) -> dict[str, object]:
        return {"requirement_files": [Path(name).name for name in self._files if name.endswith(".txt")]}

    def context_files(self) -> Files:
        return self._files

    def fetch(self, job: Job) -> None:
        job.fetch_wheels(self.wheels)

    def add_to(self, draft: Draft, job: Job) -> None:
        job.compile_bytecode(self.wheels, draft)
        for wheel in self.plan.own:
            titles = (f"{wheel.name} {wheel.version}", f"bytecode for {wheel.name}")
            for title, layer in zip(titles, job.wheel_layers(wheel), strict=False):
                draft.add(title, [layer])

    @cached_property
    def _files(self) -> Files:
        """A requirements file for each source, lest pip ask every index for every package."""
        files: Files = {}
        by_source: dict[str, list[Wheel]] = {}
        local = {package.name: package.wheel for package in self.spec.packages if package.wheel}
        for wheel in self.wheels:
            if wheel.source == "index":
                index = index_for(wheel.name, self.spec.indexes)
                options = f"--index-url {index}\n" if index else ""
            else:
                options = "--no-index\n--find-links /run/stack/wheels\n"
                content = (
                    local[wheel.name]
                    if wheel.source == "local"
                    else placeholder_wheel(wheel.name, wheel.version)[1]
                )
                files[f"stack/wheels/{wheel.filename}"] = content
            by_source.setdefault(options, []).append(wheel)
        for number, (options, wheels) in enumerate(by_source.items(), 1):
            pins = "".join(f"{_requirement(wheel)} --hash=sha256:{wheel.sha256}\n" for wheel in wheels)
            files[f"stack/requirements{f'-{number}' if number > 1 else ''}.txt"] = (options + pins).encode()
        return files


def _requirement(wheel: Wheel) -> str:
    """pip finds a wheel by its version only if the metadata has the same local part as the file's name."""
    by_path = wheel.source == "local" and "+" in wheel.version
    return f"/run/stack/wheels/{wheel.filename}" if by_path else f"{wheel.name}=={wheel.version}"


@dataclass
class SmallWheels(Part):
    """The wheels that share layers. They change most often, and so come after the OS packages."""

    plan: LayerPlan
    name = "small_wheels"

    def add_to(self, draft: Draft, job: Job) -> None:
        for group in self.plan.groups:
            merged = job.merged([layer for wheel in group for layer in job.wheel_layers(wheel)])
            draft.add(", ".join(f"{wheel.name} {wheel.version}" for wheel in group), [merged])
