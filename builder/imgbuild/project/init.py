"""Writes the spec, and settles by solving it which keys it can keep and which catalog image it extends."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.check.nvidia import FAMILIES, USUAL_FAMILY
from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.files import MALFORMED, shipped, write_atomic
from imgbuild.lock import Lock, existing_lock, write_lock
from imgbuild.project.dockerfiles import read_dockerfile
from imgbuild.project.environments import read_cog, read_conda
from imgbuild.project.findings import (
    Findings,
    add_code,
    add_requirements,
    choose_python,
    project_name,
    read_pyproject,
)
from imgbuild.solve.pins import Start
from imgbuild.solve.search import Edits
from imgbuild.solve.target import minor_of
from imgbuild.solve.update import solve_spec, try_lock
from imgbuild.spec.finding import spec_files, visible_files
from imgbuild.spec.loading import free_path, load_spec, write_new
from imgbuild.spec.model import Spec
from imgbuild.spec.text import Invalid
from imgbuild.spec.walking import IGNORE_FILE, walk

Keys = dict[str, Any]

_IGNORED = """\
# What stays out of the image.
.git
**/.env
**/.env.local
**/.env.*.local
**/.venv
**/venv
**/__pycache__
**/.*_cache
images/*.yaml
images/*.lock
"""
_COMMENTS = {
    "extends": "The nearest catalog image. Hosts that have it pull only the rest.",
    "requirements": "Read where they are, at each build.",
    "copy": f"Paths start from images/. {IGNORE_FILE} says what is left out.",
    "imports": "Each build checks that these import.",
}
_ORDER = (
    "extends",
    "python",
    "cuda",
    "cudnn",
    "flavor",
    "requirements",
    "packages",
    "indexes",
    "apt",
    "user",
    "workdir",
)


@dataclass(frozen=True)
class Initialised:
    path: Path
    extends: str | None
    read: tuple[str, ...]
    left: tuple[str, ...]
    """What could not be carried over."""
    written: tuple[Path, ...]


def init_spec(name: str | None = None) -> Initialised:
    """Write ./images/NAME.yaml for the project in this folder, with its lock. No file is overwritten."""
    found, stated = _read_project(Path.cwd())
    path = free_path(
        name or re.sub(r"[^a-z0-9]+", "-", (stated or found.folder.name).lower()).strip("-") or "app"
    )
    if path.with_suffix(".lock").exists():
        raise BadInput(
            f"{path.with_suffix('.lock')} already exists", "Choose another name. Nothing was changed."
        )
    ignored = "" if (found.folder / IGNORE_FILE).exists() else _ignored(found.folder)
    write_new(path, _text(path, found, found.keys))
    written = [path]
    if ignored:
        write_new(found.folder / IGNORE_FILE, ignored)
        written.append(found.folder / IGNORE_FILE)

    keys, context = found.keys, Context()
    try:
        with progress.step("Finding the stack, and the nearest catalog image"):
            keys, lock = _with_parent(path, found, *_solved(path, found, context), context)
        write_lock(path.with_suffix(".lock"), lock)
        written.append(path.with_suffix(".lock"))
    except SurroundingsError as error:
        progress.warn(f"the spec is not locked yet, and extends no catalog image: {error.message}")
    except (Refused, BadInput) as error:
        remedy = f"images/{path.name} is written. Fix it, then run `imgbuild build {path.stem}`."
        error.remedy = f"{error.remedy}\n{remedy}".strip()
        raise
    finally:
        write_atomic(path, _text(path, found, keys))
    return Initialised(
        path, keys.get("extends"), tuple(dict.fromkeys(found.read)), tuple(found.left), tuple(written)
    )


def _ignored(folder: Path) -> str:
    """Return a .dockerignore, with a line for each virtual environment that the usual patterns miss."""
    lines = []

    def skips(name: str, entry: os.DirEntry[str]) -> bool:
        if entry.name in (".venv", "venv", "node_modules"):
            return True
        if is_venv := entry.is_dir() and os.path.isfile(os.path.join(entry, "pyvenv.cfg")):
            lines.append(re.sub(r"[][*?\\!#]", r"\\\g<0>", name) + "\n")
        return is_venv

    try:
        walk(folder, judge=False, skips=skips)
    except Invalid as fault:
        raise BadInput(fault.message, fault.remedy) from None
    return _IGNORED + "".join(lines)


def _read_project(folder: Path) -> tuple[Findings, str]:
    found = Findings(folder)

    def first(*names: str) -> str | None:
        return next((name for name in names if (folder / name).is_file()), None)

    try:
        pyproject = read_pyproject(found)
        if name := first("cog.yaml"):
            read_cog(found, name)
        else:
            if dockerfile := first("Dockerfile", "Containerfile", "docker/Dockerfile"):
                read_dockerfile(found, dockerfile)
            if name := first("environment.yml", "environment.yaml"):
                read_conda(found, name)
        # A Dockerfile may install with uv or Poetry, which read the project's own files.
        has_own_list = "requirements" in found.keys or bool(name and "packages" in found.keys)
        if not has_own_list:
            add_requirements(found, pyproject)
        if not found.keys.keys() & {"requirements", "packages", "cuda"}:
            raise BadInput(
                f"{folder} has no file that says what the project needs",
                "init reads pyproject.toml, uv.lock, pylock.toml, poetry.lock, requirements.txt, "
                "environment.yml, cog.yaml, and a Dockerfile on nvidia/cuda or pytorch/pytorch.",
            )
        choose_python(found, pyproject)
        add_code(found, pyproject)
    except MALFORMED:
        # The error's own text may quote a password.
        message = f"{found.read[-1]} has an entry that init cannot read"
        raise BadInput(message, "Check the file with the tool that it belongs to.") from None
    return found, project_name(pyproject)


def _solved(path: Path, found: Findings, context: Context) -> tuple[Keys, Lock]:
    """Solve with the project's own keys, or else with fewer. Its base's CUDA is often not its packages'."""
    for keys, note in _variants(found):
        if lock := _attempt(path, found, keys, context):
            found.left += [note] if note else []
            return keys, lock
    write_atomic(path, _text(path, found, found.keys))
    return found.keys, solve_spec(load_spec(path), context, Start()).lock


def _variants(found: Findings) -> Iterator[tuple[Keys, str]]:
    keys = found.keys
    if cuda := re.search(r"cu(\d\d)(\d)$", found.torch_index):
        plain = [
            re.sub(r"\+cu\d+$", "", it) if it.startswith("torch") else it for it in keys.get("packages", [])
        ]
        keys = keys | {"cuda": f"{cuda[1]}.{cuda[2]}"}
        routed = keys.get("indexes", {}) | dict.fromkeys(
            ("torch", "torchvision", "torchaudio"), found.torch_index
        )
        choices = [keys | {"packages": plain}, keys | {"indexes": routed}]
    else:
        choices = [keys]
    for own in choices:
        for dropped in ((), ("cudnn",), ("flavor",), ("cuda", "cudnn")):
            gone = [f"{key}: {own[key]}" for key in dropped if key in own]
            is_last_resort = "cuda" in dropped and own is not choices[-1]
            if (not dropped or dropped[0] in own) and not is_last_resort:
                note = f"{' and '.join(gone)}, with which the packages do not resolve" if gone else ""
                yield {key: value for key, value in own.items() if key not in dropped}, note


def _attempt(path: Path, found: Findings, keys: Keys, context: Context) -> Lock | None:
    write_atomic(path, _text(path, found, keys))
    spec = load_spec(path)
    with suppress(BadInput):
        if isinstance(lock := try_lock(spec, Edits(), None, context), Lock):
            return lock
    return None


def _with_parent(path: Path, found: Findings, keys: Keys, lock: Lock, context: Context) -> tuple[Keys, Lock]:
    [stack] = lock.platforms.values()
    own = {key: value for key, value in keys.items() if key not in ("cuda", "cudnn", "flavor")}
    # A project's torch may pin another cuDNN than the catalog's.
    choices = [own, *([own | {"cudnn": stack.cudnn.partition(".")[0]}] if stack.cudnn else [])]
    for parent in _fitting(lock, keys.get("flavor", "runtime"))[:2]:
        for choice in ({"extends": parent.name} | it for it in choices):
            forked = _attempt(path, found, choice, context)
            if forked and next(iter(forked.platforms.values())).frameworks == stack.frameworks:
                return choice, forked
    return keys, lock


def _fitting(lock: Lock, flavor: str) -> list[Spec]:
    """List the catalog images that have this CUDA and nothing that the project lacks, the largest first."""
    [(platform, stack)] = lock.platforms.items()
    paths = (path for path in spec_files(shipped("images")) if path in visible_files().values())
    sizes = []
    for spec in map(load_spec, paths):
        theirs = parent.platforms.get(platform) if (parent := existing_lock(spec)) else None
        if not theirs or spec.flavor != flavor or minor_of(theirs.cuda) != minor_of(stack.cuda):
            continue
        same_cudnn = not stack.cudnn or Version(theirs.cudnn or "0").major == Version(stack.cudnn).major
        named = (Requirement(it.requirement) for it in spec.packages if not it.name.startswith("nvidia-"))
        if same_cudnn and all(
            it.name in stack.packages and stack.packages[it.name] in it.specifier for it in named
        ):
            sizes.append((theirs.download_size, spec))
    return [spec for _, spec in sorted(sizes, key=lambda pair: -pair[0])]


def _text(path: Path, found: Findings, keys: Keys) -> str:
    lines = [f"# From {', '.join(dict.fromkeys(found.read))}. Build it with: imgbuild build {path.stem}"]
    if not keys.keys() & {"extends", "requirements", "packages", "cuda"}:
        keys = keys | {"cuda": FAMILIES[USUAL_FAMILY].usual}
    for key in dict.fromkeys([*_ORDER, *keys]):
        if keys.get(key):
            is_short = len(str(keys[key])) < 90 and not isinstance(keys[key], str)
            dumped = yaml.safe_dump(
                {key: keys[key]},
                default_flow_style=None if is_short else False,
                allow_unicode=True,
                width=1 << 20,
                sort_keys=False,
            )
            lines += [*([f"# {_COMMENTS[key]}"] if key in _COMMENTS else []), dumped.rstrip()]
    if ".." in keys.get("packages", ()):
        lines.append(
            "# `..` in packages installs the project. If copying it is enough, edits build faster without."
        )
    lines += (
        ["", "# Not carried over:", *(f"#   {' '.join(it.split())}" for it in found.left)]
        if found.left
        else []
    )
    return "\n".join(lines) + "\n"
