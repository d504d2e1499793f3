"""One platform's image, as both the Dockerfile and `imgbuild build` make it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from imgbuild.check.nvidia import CUDART, library_of_wheel
from imgbuild.errors import BadInput
from imgbuild.image.builders import SourceBuild
from imgbuild.image.config import Config, make_config, standard_labels
from imgbuild.image.copies import copied_files
from imgbuild.image.folders import FileEntry, read_entries
from imgbuild.image.inputs import INPUTS_LABEL, inputs_record
from imgbuild.image.parts import (
    BaseImage,
    BuiltWheels,
    Conda,
    ImageStage,
    OsPackages,
    OsStage,
    Part,
    SmallWheels,
    SourceStages,
    Steps,
    Wheels,
    Wiring,
    host_compiler,
)
from imgbuild.image.wheel_plan import LayerPlan, generations, plan_layers
from imgbuild.lock import CondaPackage, Lock, Stack
from imgbuild.oci.reference import image_tag
from imgbuild.spec.model import DEFAULT_PLATFORM, Spec

SECRET_IDS = ("ca", "pip", "netrc", "apt", "apt-sources")


def choose_platform(spec: Spec, platform: str | None) -> str:
    """Choose the platform to build.

    The default is amd64 on every host, Apple silicon included, unless the spec leaves it out.
    """
    if platform is None:
        return DEFAULT_PLATFORM if DEFAULT_PLATFORM in spec.platforms else spec.platforms[0]
    if platform not in spec.all_platforms:
        raise BadInput(
            f"{spec.origin('platforms')}: {spec.name} is for {', '.join(spec.all_platforms)}, not {platform}",
            "Add the platform to `platforms` in the spec, or in a fork of it.",
        )
    return platform


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    lock: Lock
    platform: str
    snapshot: Path | None = None
    """A folder that holds the copied files, to read in place of the user's own."""
    builds: SourceBuild | None = None
    """Set if this is no image of the user's, but the builder for that source."""

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """From stable to volatile, since engines share disk only for an equal prefix of layers."""
        spec, stack, plan = self.spec, self.stack, self.plan

        def conda(role: str, title: str) -> list[Part]:
            return [Conda(role, title, self.conda[role])] if role in self.conda else []

        return (
            BaseImage(self.lock.base),
            *conda("python", f"Python {stack.python}"),
            OsStage(self.os_packages),
            SourceStages(self.source_builds),
            Wheels(spec, stack.wheels, plan),
            *conda("nvcc", "nvcc"),
            ImageStage(),
            OsPackages(self.packages),
            BuiltWheels(self.source_builds),
            SmallWheels(plan),
            Wiring(spec, self.lock, stack),
            Steps(spec, self.copied, self.snapshot),
        )

    @cached_property
    def plan(self) -> LayerPlan:
        return plan_layers(self.stack.wheels, generations(self.stack.wheels))

    @cached_property
    def source_builds(self) -> tuple[SourceBuild, ...]:
        if self.builds:
            return self.builds.needs
        return tuple(
            SourceBuild(source, self.spec, self.lock.base, self.platform, self.stack)
            for source in self.stack.sources
        )

    @cached_property
    def config(self) -> Config:
        return make_config(self.spec, self.lock.base.user, self.search_path, self.env, self.labels)

    @cached_property
    def copied(self) -> dict[str, FileEntry]:
        return read_entries(copied_files(self.spec, self.snapshot))

    @cached_property
    def own_labels(self) -> dict[str, str]:
        """The spec's labels and the record of the inputs, which win over any other."""
        return self.spec.labels | {INPUTS_LABEL: inputs_record(self.spec, self.lock, self.copied)}

    @property
    def stack(self) -> Stack:
        return self.lock.platforms[self.platform]

    @property
    def tag(self) -> str:
        return image_tag(self.spec.name, self.platform)

    @property
    def conda(self) -> dict[str, list[CondaPackage]]:
        """By role, which is also the prefix's name under /opt."""
        roles = sorted({package.role for package in self.stack.conda})
        return {role: [package for package in self.stack.conda if package.role == role] for role in roles}

    @property
    def os_packages(self) -> list[str]:
        """The same for every stack on a base and Python, so that images share their first layers."""
        packages = ["ca-certificates", "libgomp1", "libstdc++6", "zlib1g"]
        if "python" not in self.conda:
            packages += ["python3", "python3-distutils"] if self.stack.python == "3.10" else ["python3"]
        return packages

    @property
    def packages(self) -> list[str]:
        return sorted({*self.stack.system, *self.spec.apt})

    @property
    def compiler(self) -> str | None:
        """The version of the g++ that the lock chose for nvcc, if it is not the base's default."""
        return host_compiler(self.stack)

    @property
    def search_path(self) -> list[str]:
        return [*self.spec.search_path, "/opt/venv/bin", "/usr/local/nvidia/bin", "/usr/local/cuda/bin"]

    @property
    def env(self) -> dict[str, str]:
        """All but PATH and LD_LIBRARY_PATH, which extend the base's."""
        stack = self.stack
        cudart = next((it.version for it in stack.wheels if library_of_wheel(it.name) == CUDART), None)
        env = {
            "CUDA_HOME": "/usr/local/cuda",
            "CUDA_VERSION": stack.cuda,
            "NV_CUDA_CUDART_VERSION": cudart,
            "NV_CUDNN_VERSION": stack.cudnn,
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
            # Any driver of the CUDA family will do; without this, the hook demands the toolkit's own.
            # A clause about the driver's version can never hold on Jetson.
            "NVIDIA_REQUIRE_CUDA": f"cuda>={stack.cuda.split('.')[0]}.0",
            "NVIDIA_VISIBLE_DEVICES": "all",
            "UV_CONSTRAINT": "/opt/imgbuild/constraints.txt",
            "VIRTUAL_ENV": "/opt/venv",
        }
        return {name: value for name, value in env.items() if value} | self.spec.env

    @property
    def labels(self) -> dict[str, str]:
        return standard_labels(self.spec, self.lock.base, self.stack) | self.own_labels
