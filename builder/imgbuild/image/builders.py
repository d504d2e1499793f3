"""Each build from source: what its container holds, what it is told, and what names its result."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources

from imgbuild.check.gpus import gpu_number
from imgbuild.fetch.digest import architectures
from imgbuild.fetch.download import address_of
from imgbuild.fetch.recipes import PACING, recipe_for
from imgbuild.host.files import Json, canonical_json, shipped
from imgbuild.image.folders import Files, files_digest
from imgbuild.lock import Base, Lock, Source, Stack
from imgbuild.spec.model import Address, SourceSettings, Spec

_JOB_GB = {"none": 1, "c": 1.5, "cuda": 3}
_TIMEOUTS = {"none": 600, "c": 2 * 3600, "cuda": 24 * 3600}
# A tar has no history, so the tools that take a version from git are told it.
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION",
    "PDM_BUILD_SCM_VERSION",
    "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "UV_DYNAMIC_VERSIONING_BYPASS",
    "PBR_VERSION",
)


@dataclass(frozen=True)
class SourceBuild:
    source: Source
    owner: Spec
    base: Base
    platform: str
    stack: Stack
    """The image's."""
    stand_ins: Mapping[str, str] | None = None
    """If it is only described, with no compiler and no stack: the torch and the CUDA that it is shown."""

    @cached_property
    def needs(self) -> tuple["SourceBuild", ...]:
        return tuple(replace(self, source=source, stand_ins=None) for source in self.source.built_requires)

    @cached_property
    def address(self) -> Address | None:
        return address_of(self.source, self.owner) if self.source.address else None

    @cached_property
    def spec(self) -> Spec:
        """The builder's. It has nothing of the image's that the wheel does not depend on."""
        owner = self.owner
        return Spec(
            "builder",
            owner.path,
            packages=owner.packages,
            indexes=owner.indexes,
            more_indexes=owner.more_indexes,
            apt=recipe_for(self.source.name, owner).apt,
            platforms=(self.platform,),
        )

    @cached_property
    def lock(self) -> Lock:
        """The builder's."""
        source, stack = self.source, self.stack
        shared = [wheel for wheel in stack.wheels if wheel.name in source.shares]
        conda = (
            it
            for it in (*stack.conda, *stack.build_conda)
            if it.role == "python" or (it.role == "nvcc" and source.compiler == "cuda")
        )
        own = Stack(
            cuda=stack.cuda if shared else "0",
            cudnn=stack.cudnn if any(wheel.role == "cudnn" for wheel in shared) else None,
            python=stack.python,
            wheels=(*shared, *source.requires),
            conda=tuple(conda),
            system=source.system,
            driver=stack.driver if shared else "0",
        )
        return Lock(spec_digest="", base=self.base, platforms={self.platform: own})

    @property
    def is_wired(self) -> bool:
        return any(wheel.role == "cuda" for wheel in self.lock.platforms[self.platform].wheels)

    @cached_property
    def job(self) -> Json:
        """The fields of the `Job` in templates/source/job.py."""
        source, recipe = self.source, recipe_for(self.source.name, self.owner, self.source.version)
        own = self.owner.source.get(source.name, SourceSettings())
        gpus = [gpu_number(gpu) for gpu in source.gpus]
        env = dict.fromkeys(_VERSION_VARIABLES if source.address else (), source.version)
        env |= {name: it.replace("{archs}", ";".join(map(str, gpus))) for name, it in recipe.env.items()}
        return {
            "name": source.name,
            "version": source.version,
            "subdirectory": self.address.subdirectory if self.address else "",
            "is_checkout": source.kind == "git",
            "is_project": source.kind in ("git", "folder"),
            "env": env,
            "gpus": gpus,
            "required_gpus": [gpu_number(gpu) for gpu in architectures(self.owner, "gpus")] if gpus else [],
            "stand_ins": dict(self.stand_ins or {}),
            "flags": dict(recipe.flags),
            "job_gb": recipe.job_gb or _JOB_GB["cuda" if "torch" in source.shares else source.compiler],
            "timeout": own.timeout or _TIMEOUTS[source.compiler],
        }

    @cached_property
    def digest(self) -> str:
        """Names all that goes into the wheel, but for the os stage's own lines."""
        job = {key: value for key, value in self.job.items() if key not in ("job_gb", "timeout")}
        job["env"] = {name: value for name, value in job["env"].items() if name not in PACING}
        inputs = [
            self.source.sha256,
            job,
            self.lock.model_dump(mode="json", exclude_defaults=True),
            sorted(self.spec.apt),
            [need.digest for need in self.needs],
            files_digest(build_tools()),
        ]
        return hashlib.sha256(canonical_json(inputs)).hexdigest()


def build_tools() -> Files:
    """Return the scripts that a build runs, by name."""
    scripts = sorted((shipped("templates") / "source").glob("*.py"))
    return {path.name: path.read_bytes() for path in scripts if path.name != "download.py"}


def fetch_tools() -> Files:
    """Return the scripts with which a Dockerfile gets what `imgbuild fetch` would."""
    return {
        "download.py": (shipped("templates") / "source/download.py").read_bytes(),
        "checkout.py": resources.files("imgbuild.fetch").joinpath("checkout.py").read_bytes(),
    }
