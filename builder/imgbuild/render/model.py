"""One platform's image, as both the template and the spliced build see it."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.lock.model import CondaPackage, Lock, Stack
from imgbuild.platforms import PLATFORMS
from imgbuild.render.copies import copied_files
from imgbuild.render.folders import Entry, read_entries
from imgbuild.render.inputs import INPUTS_LABEL, inputs_record
from imgbuild.spec.model import DEFAULT_PLATFORM, Spec

SECRET_IDS = ("ca", "pip", "netrc", "apt", "apt-sources")
DRIVER_PATH = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"


def image_tag(name: str, platform: str | None = None) -> str:
    """Without `localhost/`, a child's FROM could pull a stranger's image of the same name."""
    suffix = f"-{platform.split('/')[1]}" if platform and platform != DEFAULT_PLATFORM else ""
    return f"localhost/imgbuild/{name}:latest{suffix}"


def image_tags(name: str) -> list[str]:
    """The image's tag for each platform."""
    return [image_tag(name, platform) for platform in PLATFORMS]


def is_image_tag(tag: str) -> bool:
    return tag in image_tags(tag.rpartition("/")[2].partition(":")[0])


def choose_platform(spec: Spec, platform: str | None) -> str:
    """The default is amd64 on every host, Apple silicon included, unless the spec leaves it out."""
    if platform is None:
        return DEFAULT_PLATFORM if DEFAULT_PLATFORM in spec.platforms else spec.platforms[0]
    if platform not in spec.platforms:
        raise BadInput(
            f"{spec.origin('platforms')}: {spec.name} is for {', '.join(spec.platforms)}, not {platform}",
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

    @cached_property
    def copied(self) -> dict[str, Entry]:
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
        return next((m[1] for name in self.stack.system if (m := re.fullmatch(r"g\+\+-(\d+)", name))), None)

    @property
    def search_path(self) -> list[str]:
        return [*self.spec.search_path, "/opt/venv/bin", "/usr/local/nvidia/bin", "/usr/local/cuda/bin"]

    @property
    def env(self) -> dict[str, str]:
        """All but PATH and LD_LIBRARY_PATH, which extend the base's."""
        stack = self.stack
        cudart = next((w.version for w in stack.wheels if w.name.startswith("nvidia-cuda-runtime")), None)
        env = {
            "CUDA_HOME": "/usr/local/cuda",
            "CUDA_VERSION": stack.cuda,
            "NV_CUDA_CUDART_VERSION": cudart,
            "NV_CUDNN_VERSION": stack.cudnn,
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
            # Any driver of the CUDA family will do; without this, the hook demands the toolkit's own.
            "NVIDIA_REQUIRE_CUDA": f"cuda>={stack.cuda.split('.')[0]}.0,driver>={stack.driver}",
            "NVIDIA_VISIBLE_DEVICES": "all",
            "UV_CONSTRAINT": "/opt/imgbuild/constraints.txt",
            "VIRTUAL_ENV": "/opt/venv",
        }
        return {name: value for name, value in env.items() if value} | self.spec.env

    @property
    def labels(self) -> dict[str, str]:
        stack, base = self.stack, self.lock.base
        frameworks = [f"{wheel.name}=={wheel.version}" for wheel in stack.wheels if wheel.role == "framework"]
        version = f"cuda{stack.cuda}" + (f"-cudnn{stack.cudnn}" if stack.cudnn else "")
        standard = {
            "org.opencontainers.image.title": self.spec.name,
            "org.opencontainers.image.description": self.spec.description,
            "org.opencontainers.image.version": version,
            "org.opencontainers.image.base.name": base.reference,
            "org.opencontainers.image.base.digest": base.digest,
            "com.nvidia.cudnn.version": stack.cudnn,
            "imgbuild.cuda": stack.cuda,
            "imgbuild.cudnn": stack.cudnn,
            "imgbuild.python": stack.python,
            "imgbuild.driver": stack.driver,
            "imgbuild.gpus": ",".join(stack.gpus),
            "imgbuild.frameworks": ",".join(frameworks),
        }
        return {name: value for name, value in standard.items() if value} | self.own_labels
