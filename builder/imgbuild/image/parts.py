"""What each part of a recipe gives the Dockerfile: its block's variables, and the files that it reads."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from imgbuild.check.nvidia import StackRecord
from imgbuild.fetch.download import address_of, fetch_file, placeholder_wheel
from imgbuild.fetch.indexes import index_for, index_options, local_copy
from imgbuild.fetch.rules import substitutes_among
from imgbuild.fetch.settings import IndexSettings
from imgbuild.host.files import Json, sha256_of, shipped
from imgbuild.host.platforms import PLATFORMS
from imgbuild.image.builders import SourceBuild, build_tools, fetch_tools
from imgbuild.image.config import DRIVER_PATH, user_steps
from imgbuild.image.copies import (
    chown_command,
    copied_files,
    copy_pattern,
    is_users,
    mode_commands,
)
from imgbuild.image.folders import Files, files_digest, json_file
from imgbuild.image.models import describe_models
from imgbuild.image.parcel import inherited_files
from imgbuild.image.recipe import Part, Recipe
from imgbuild.image.system import omitted, vendor_files
from imgbuild.lock import CondaPackage, Lock, Stack, Wheel
from imgbuild.oci.model import digest_of
from imgbuild.oci.reference import Reference
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.model import DEFAULT_BASE, Spec

WIRING_COMMAND = ("tools/image/wire.py", "image")
REPLACING_COMMAND = ("tools/image/uninstall.py", "stack/replaced.json")
"""Each is a script and its argument, as paths in the context."""

_FOLDERS = {"local": "/run/stack/wheels", "placeholder": "/run/stack/wheels", "url": "/tmp/imgbuild-wheels"}


def part_inputs(recipe: Recipe, part: Part) -> tuple[dict[str, object], Files]:
    spec, base, builds = recipe.spec, recipe.lock.base, recipe.source_builds
    match part:
        case Part.BASE:
            # py-rattler needs Python 3.10.
            conda_image = _pinned(DEFAULT_BASE, None) if base.python in (None, "3.9") else "${BASE_IMAGE}"
            pin = spec.published.pin if spec.published else None
            images = {"base_image": _pinned(base.reference, base.digest), "conda_image": conda_image}
            return {**images, "parent_image": pin and _pinned(pin.reference, pin.digest)}, {}
        case Part.REPLACED:
            return {}, {REPLACING_COMMAND[1]: json_file(recipe.replaced)}
        case Part.PYTHON | Part.NVCC:
            return {}, _conda_files(part, recipe.conda[part])
        case Part.CONDA:
            layers = [[package.model_dump() for package in layer] for layer in recipe.conda_layers]
            return {}, {"conda/layers.json": json_file(conda_plan(recipe, layers))}
        case Part.OS:
            return {"os_packages": recipe.os_packages}, {}
        case Part.SOURCES:
            stages = _stages(builds)
            return {"source_stages": [it.variables() for it in stages]}, _source_files(stages)
        case Part.MODELS:
            plans = {f"model-{it.key[-12:]}": it for it in recipe.model_layers}
            files: Files = {f"models/{name}/plan.json": json_file(it.plan()) for name, it in plans.items()}
            files |= (
                {"models/tools/fetch.py": (shipped("templates") / "models/fetch.py").read_bytes()}
                if files
                else {}
            )
            return {"model_stages": list(plans)}, files
        case Part.WHEELS:
            installation = _Installation(spec, recipe.added.wheels)
            return {"installation": installation.variables()}, _under("stack", installation.files)
        case Part.PACKAGES:
            return {"packages": recipe.packages}, {}
        case Part.BUILT_WHEELS:
            return {"built": [(_stage_name(build), build.source.name) for build in builds]}, {}
        case Part.WIRING:
            return {"wiring_command": WIRING_COMMAND}, _under(
                "image", _wiring_files(spec, recipe.lock, recipe.stack)
            )
        case Part.STEPS:
            named = {_setup_file(path): path for files in spec.setup_files for path in files.values()}
            return _step_variables(recipe), copied_files(spec, recipe.snapshot) | named
        case Part.IMAGE | Part.SMALL_WHEELS:
            return {}, {}


def carried_archives(recipe: Recipe, indexes: Callable[[], IndexSettings]) -> Files:
    """Fetch the archives that a Dockerfile cannot, and that its context must therefore hold."""
    carried = (stage for stage in _stages(recipe.source_builds) if not stage.fetch)
    inherited = _under("parent", carried_archives(recipe.parent, indexes)) if recipe.parent else {}
    return inherited | {
        f"sources/{it.name}/archive/{it.build.source.filename}": fetch_file(
            it.build.source, recipe.spec, indexes()
        )
        for it in carried
    }


def _pinned(reference: str, digest: str | None) -> str:
    full = str(Reference.parse(reference.partition("@")[0]))
    return f"{full}@{digest}" if digest else full


def _conda_files(role: str, packages: Sequence[CondaPackage]) -> Files:
    return {f"conda/{role}.json": json_file([package.model_dump() for package in packages])}


def conda_plan(recipe: Recipe, layers: list[list[Json]]) -> Json:
    """Describe layers of the spec's conda packages to the script that unpacks them."""
    subdir = PLATFORMS[recipe.platform].conda_subdir
    return {"python": recipe.stack.python, "subdir": subdir, "layers": layers}


def _step_variables(recipe: Recipe) -> dict[str, object]:
    spec, copied, first = recipe.spec, recipe.copied, recipe.sections[0].copies.start
    user, copies = user_steps(spec), list(enumerate(spec.copy))
    given = [number for number, _ in copies[first:] if is_users(spec, number, copied)]
    return {
        "user_arguments": user.before,
        "late_user_arguments": user.after,
        "sections": recipe.sections,
        "setup_mounts": [{word: _setup_file(it) for word, it in files.items()} for files in spec.setup_files],
        "copies": [(copy_pattern(number, copy), copy.target) for number, copy in copies],
        "mode_commands": [mode_commands(number, copy, copied) for number, copy in copies],
        "copy_options": [f"--chown={spec.user} " * bool(user.before and it in given) for it, _ in copies],
        "chown_commands": [chown_command(spec, it, copied) for it in given if not user.before],
    }


def _setup_file(path: Path) -> str:
    """Name a file in the context by its content, so that its step's text changes with it."""
    return f"setup/{sha256_of(path)[:16]}{'-x' * os.access(path, os.X_OK)}"


def _wiring_files(spec: Spec, lock: Lock, stack: Stack) -> Files:
    # The version of the g++ that the lock chose for nvcc.
    compiler = next((m[1] for name in stack.system if (m := re.fullmatch(r"g\+\+-(\d+)", name))), None)
    record = StackRecord(
        name=spec.name,
        flavor=spec.flavor,
        cuda=stack.cuda,
        cudnn=stack.cudnn,
        python=stack.python,
        driver=stack.driver,
        packages=stack.packages | {name: it for package in stack.conda for name, it in package.provides},
        gpus=tuple(map(gpu_architecture, spec.gpus)),
        tested_on=tuple(map(gpu_architecture, spec.tested_on)),
        probes=spec.probes,
        named=_named(spec, stack),
        imports=spec.imports,
        overridden=tuple(sorted({package.name for package in spec.overrides})),
        no_deps=_without_dependencies(spec, stack),
        accept=spec.accept,
        has_nvcc=compiler is not None,
        for_any_user=True,
        has_probe_files=bool(spec.probe_files or inherited_files(spec)),
        omitted=tuple(sorted(omitted(spec, lock.base, stack))),
        compiled=tuple(source.name for source in stack.sources if source.gpus),
        bundled_by=stack.bundled_by,
    )
    wiring: Json = {
        "cuda": stack.cuda,
        "wheels": [wheel.name for wheel in stack.wheels if wheel.role in ("cuda", "cudnn")],
        "compiler": compiler,
        "library_paths": [*DRIVER_PATH.split(":"), *spec.library_paths],
    }
    if files := vendor_files(spec, stack):
        wiring["files"] = files
    if stack.conda_env:
        wiring["conda"] = [package.name for package in stack.conda_env if package.named]
    models = describe_models(spec, lock)
    return {
        **({"models.json": json_file(models)} if models else {}),
        **{f"imgbuild-{digest_of(it)[7:19]}.crt": it for it in map(str.encode, spec.certificates)},
        "constraints.txt": "".join(f"{line}\n" for line in stack.constraints).encode(),
        "lock.json": lock.model_dump_json().encode() + b"\n",
        "stack.json": record.dump(),
        "wiring.json": json_file(wiring),
    }


def _without_dependencies(spec: Spec, stack: Stack) -> tuple[str, ...]:
    """An entry that is only an address has its name in the lock."""
    names = {source.address: source.name for source in stack.sources}
    entries = (it for it in spec.packages if it.no_deps)
    return tuple(sorted({names.get(it.address.digest, it.name) if it.address else it.name for it in entries}))


def _named(spec: Spec, stack: Stack) -> tuple[str, ...]:
    """List the locked packages that the spec names, and those whose files stand in for one of them."""
    named = {package.name for package in spec.packages if package.is_direct}
    named |= {source.name for source in stack.sources if source.address}
    replaced = {it.name for it in stack.wheels if it.source == "placeholder" and it.name in named}
    named |= {it.winner for it in substitutes_among(stack.packages) if it.loser in replaced}
    provided = {name for it in stack.conda for name, _ in it.provides if it.named or name in named}
    return tuple(sorted((named & stack.packages.keys()) | provided))


class _Installation:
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


def _stage_name(build: SourceBuild) -> str:
    return f"build-{build.source.name}-{build.digest[:8]}"


def _stages(builds: Sequence[SourceBuild]) -> list["_Stage"]:
    """List a stage for each build, after those that it needs."""
    stages = (stage for build in builds for stage in (*_stages(build.needs), _Stage(build)))
    return list({stage.name: stage for stage in stages}.values())


def _source_files(stages: Sequence["_Stage"]) -> Files:
    if not stages:
        return {}
    files = _under("sources/tools", build_tools()) | _under("sources/fetch", fetch_tools())
    if nvcc := stages[0].build.stack.build_conda:
        files |= _conda_files("nvcc", nvcc)
    return files | {name: content for stage in stages for name, content in stage.files.items()}


class _Stage:
    """One build's lines and files.

    Folders are named by their content, so that BuildKit installs torch once for all stages, and builds a
    wheel again only when something of its own has changed.
    """

    def __init__(self, build: SourceBuild) -> None:
        self.build, self.name = build, _stage_name(build)
        self.files: Files = {f"sources/{self.name}/job/job.json": json_file(build.job)}
        self._stack = stack = build.lock.platforms[build.platform]
        shared = tuple(wheel for wheel in stack.wheels if wheel.name in build.source.shares)
        installations = [_Installation(build.owner, it) for it in (shared, build.source.requires) if it]
        self._installs = [(self._folder("wheels", it.files), it.variables()) for it in installations]
        wiring = _wiring_files(build.spec, build.lock, stack)
        self._wiring = self._folder("wiring", wiring) if build.is_wired else None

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
            "built": [(_stage_name(need), need.source.name) for need in self.build.needs],
            "wiring": self._wiring,
        }


def _under(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}
