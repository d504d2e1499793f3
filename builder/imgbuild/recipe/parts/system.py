"""The operating system's parts: the base, packages from conda-forge, the os stage, and more OS packages."""

from dataclasses import dataclass

from imgbuild.lock import model
from imgbuild.oci.reference import Reference
from imgbuild.recipe.folders import Files
from imgbuild.recipe.part import Draft, Job, Part
from imgbuild.recipe.tools import json_file
from imgbuild.spec.model import DEFAULT_BASE


@dataclass
class BaseImage(Part):
    base: model.Base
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
    packages: list[model.CondaPackage]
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
