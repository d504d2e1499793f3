"""The files of a build context."""

import json
from dataclasses import dataclass
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.fetch import index_for, placeholder_wheel
from imgbuild.lock.model import Lock, Wheel
from imgbuild.nvidia.gpus import gpu_architecture
from imgbuild.nvidia.record import StackRecord
from imgbuild.paths import shipped
from imgbuild.probe import program
from imgbuild.registry import Reference
from imgbuild.render.copies import check_names, copied_files, copy_pattern, mode_commands
from imgbuild.render.folders import Files, files_digest
from imgbuild.render.model import DRIVER_PATH, SECRET_IDS, Recipe, choose_platform
from imgbuild.render.template import render_sections
from imgbuild.render.users import user_steps
from imgbuild.spec.model import DEFAULT_BASE, Spec


@dataclass(frozen=True)
class Context:
    files: Files
    sections: dict[str, str]
    """The Dockerfile's parts: head, os, stack, packages, wiring and steps."""

    def under(self, *folders: str) -> Files:
        return {path: content for path, content in self.files.items() if path.startswith(folders)}


def render_context(spec: Spec, lock: Lock, prefix: str = "", platform: str | None = None) -> Files:
    """A context for plain `docker build`. With a prefix, images can share one folder and its tools."""
    return render(Recipe(spec, lock, choose_platform(spec, platform)), prefix).files


def render(recipe: Recipe, prefix: str = "") -> Context:
    spec, base = recipe.spec, recipe.lock.base
    if spec.apt and not base.apt:
        raise BadInput(
            f"{spec.origin('apt')}: the base {base.reference} has no apt",
            "Install these packages in a `run` step, with the base's own package manager.",
        )
    check_names(spec, recipe.copied)
    user = user_steps(spec)
    stack_files = _stack_files(recipe)
    own = stack_files | _image_files(recipe)
    # py-rattler needs Python 3.10.
    base_runs_rattler = base.python is not None and base.python != "3.9"
    sections = render_sections(
        spec.template,
        {
            "spec": spec,
            "base": base,
            "stack": recipe.stack,
            "platform": recipe.platform,
            "prefix": prefix,
            "secrets": SECRET_IDS,
            "base_image": _pinned(base.reference, base.digest),
            "conda_image": "${BASE_IMAGE}" if base_runs_rattler else _pinned(DEFAULT_BASE, None),
            "conda_roles": list(recipe.conda),
            # Older Podman does not notice a change in a mounted file; an argument makes it.
            "inputs": files_digest(own)[:16],
            "os_packages": recipe.os_packages,
            "requirement_files": [Path(name).name for name in stack_files if name.endswith(".txt")],
            "packages": recipe.packages,
            "search_path": recipe.search_path,
            "driver_path": DRIVER_PATH,
            "env": recipe.env,
            "labels": recipe.labels,
            "user_arguments": user.before,
            "late_user_arguments": user.after,
            "copies": [(f"{prefix}{copy_pattern(n, copy)}", copy.target) for n, copy in enumerate(spec.copy)],
            "mode_commands": [mode_commands(n, copy, recipe.copied) for n, copy in enumerate(spec.copy)],
        },
    )
    own["Dockerfile"] = "".join(sections.values()).encode()
    own |= copied_files(spec, recipe.snapshot)
    return Context({prefix + path: content for path, content in own.items()} | _tools(), sections)


def _pinned(reference: str, digest: str | None) -> str:
    full = str(Reference.parse(reference.partition("@")[0]))
    return f"{full}@{digest}" if digest else full


def _stack_files(recipe: Recipe) -> Files:
    """One requirements file for each source, since pip would otherwise ask every index for every package."""
    files: Files = {}
    by_source: dict[str, list[Wheel]] = {}
    local = {package.name: package.wheel for package in recipe.spec.packages if package.wheel}
    for wheel in recipe.stack.wheels:
        if wheel.source == "index":
            index = index_for(wheel.name, recipe.spec.indexes)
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
        pins = "".join(f"{w.name}=={w.version} --hash=sha256:{w.sha256}\n" for w in wheels)
        files[f"stack/requirements{f'-{number}' if number > 1 else ''}.txt"] = (options + pins).encode()
    for role, packages in recipe.conda.items():
        files[f"conda/{role}.json"] = _json([package.model_dump() for package in packages])
    return files


def _image_files(recipe: Recipe) -> Files:
    spec, stack = recipe.spec, recipe.stack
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
    )
    wiring = {
        "cuda": stack.cuda,
        "wheels": [wheel.name for wheel in stack.wheels if wheel.role in ("cuda", "cudnn")],
        "compiler": recipe.compiler,
        "library_paths": [*DRIVER_PATH.split(":"), *spec.library_paths],
    }
    return {
        "image/constraints.txt": "".join(f"{line}\n" for line in stack.constraints).encode(),
        "image/lock.json": recipe.lock.model_dump_json().encode() + b"\n",
        "image/stack.json": record.dump(),
        "image/wiring.json": _json(wiring),
    }


def _tools() -> Files:
    root = shipped("templates")
    scripts = sorted(path for path in root.glob("tools/*/*") if path.is_file())
    files: Files = {path.relative_to(root).as_posix(): path.read_bytes() for path in scripts}
    return files | {"tools/image/imgbuild-check": program()}


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n"
