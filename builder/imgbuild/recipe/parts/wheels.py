"""The locked wheels. A Dockerfile installs them all at once; a build gives them layers by size."""

from dataclasses import dataclass
from functools import cached_property

from imgbuild.fetch import index_for, placeholder_wheel
from imgbuild.fetch.listing import local_path
from imgbuild.fetch.more_indexes import searched_indexes
from imgbuild.fetch.places import address_of
from imgbuild.lock.model import Wheel
from imgbuild.recipe.folders import Files
from imgbuild.recipe.part import Draft, Job, Part
from imgbuild.recipe.sources import fetch_tools
from imgbuild.recipe.wheel_plan import LayerPlan
from imgbuild.spec.model import Spec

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
            folders = (
                local_path(it.url) for it in searched_indexes(self._spec) if it.url.startswith("file:")
            )
            if path := next((it / wheel.filename for it in folders if (it / wheel.filename).is_file()), None):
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


def index_options(name: str, spec: Spec) -> list[tuple[str, str]]:
    """Return the options with which pip finds a package. The hash then decides between the indexes."""
    if index := index_for(name, spec.indexes):
        return [("--index-url", index)]
    remote = (it for it in searched_indexes(spec) if not it.url.startswith("file:"))
    return [("--find-links" if it.role == "links" else "--extra-index-url", it.url) for it in remote]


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
