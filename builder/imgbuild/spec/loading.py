"""Loads one spec or a folder of them, and starts a fork."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from imgbuild.errors import BadInput
from imgbuild.host.files import shipped
from imgbuild.spec.finding import (
    SUFFIXES,
    find_spec,
    image_name,
    name_key,
    project_folder,
    spec_files,
    visible_files,
)
from imgbuild.spec.model import Spec
from imgbuild.spec.text import Invalid, SpecError, report

if TYPE_CHECKING:
    from imgbuild.spec.published import Heritage, Wanted

FindParent = Optional[Callable[["Wanted"], "Heritage"]]  # noqa: UP045

_OVERLAY = """\
# Uncomment what you need, then run: imgbuild build {name}
extends: {extends}
description: {name}, built on {parent}

# packages: [soundfile]               # added to the parent's, whose pins are kept
# apt: [ffmpeg]
# env: {{HF_HOME: /srv/models}}
# run: [mkdir -p /srv/models]         # shell steps, as root
# user: app                           # created if the image lacks it
# probes: {{ffmpeg: ffmpeg -version}}   # must succeed in the image after every build
# tested_on: [A10G]                   # publish only with a receipt from such a GPU
"""


def load_spec(name_or_path: str | Path, find_parent: FindParent = None) -> Spec:
    """Load a spec with its parents merged in, or raise BadInput with every fault found.

    Without `find_parent`, a published parent must be pinned in the lock, and in the cache.
    """
    return _load([str(name_or_path)], find_parent)[0]


def spec_or_name(name: str, find_parent: FindParent = None) -> Spec:
    """Load the spec of that name, or make an empty one: a child image is published without a spec."""
    try:
        find_spec(name)
    except Invalid:
        return Spec(image_name(name), Path(name).absolute())
    return load_spec(name, find_parent)


def project_specs(find_parent: FindParent = None) -> list[Spec]:
    """Load the specs in ./images, or the shipped catalog if there are none; parents before children."""
    return _load([path.stem for path in project_files()], find_parent)


def project_files() -> list[Path]:
    return spec_files(project_folder()) or spec_files(shipped("images"))


def one_for_each_name(specs: Iterable[Spec]) -> list[Spec]:
    """Drop repeats, and refuse two files whose images would have one tag."""
    named: dict[str, Spec] = {}
    for spec in specs:
        if (first := named.setdefault(spec.name, spec)).path != spec.path:
            raise BadInput(
                f"{first.path} and {spec.path} both give an image called {spec.name}",
                "Rename one of the two files.",
            )
    return list(named.values())


def _load(references: Iterable[str], find_parent: FindParent) -> list[Spec]:
    # Imported here because the model is slow to build, and `list` and completion do without it.
    from imgbuild.spec.merging import read_spec
    from imgbuild.spec.published import cached_parent

    paths = [find_spec(reference) for reference in references]
    problems: list[SpecError] = []
    specs = [read_spec(path, problems, find_parent or cached_parent) for path in paths]
    if problems:
        raise report(problems)
    return sorted(specs, key=_lineage)


def _lineage(spec: Spec) -> tuple[str, ...]:
    return (*_lineage(spec.parent), spec.name) if spec.parent else (spec.name,)


def new_spec(name: str, parent: str, find_parent: FindParent = None) -> Path:
    """Write ./images/NAME.yaml, an overlay on `parent`, and return its path."""
    from imgbuild.spec.published import Wanted, is_reference

    name = _valid_name(name)
    if find_parent and is_reference(parent):
        path = free_path(name)
        find_parent(Wanted(parent, None, (path,)))
        extends, title = parent, parent.partition("@")[0].rpartition(":")[2]
    elif ":" in parent and not parent.endswith(SUFFIXES):
        raise BadInput(
            f"{parent} is a container image, and a fork extends a spec or an image that imgbuild published",
            f"Put `FROM {parent}` into a Dockerfile here, and `imgbuild init` finds the nearest one.",
        )
    else:
        original, path = load_spec(parent, find_parent), free_path(name)
        extends, title = reference_to(original.path, path), original.name
    write_new(path, _OVERLAY.format(name=name, extends=extends, parent=title))
    return path


def free_path(name: str) -> Path:
    """Return the path for a new spec, unless an image has its name."""
    name = _valid_name(name)
    for known, file in visible_files().items():
        if name_key(known) == name_key(name):
            raise _taken(file)
    return project_folder() / f"{name}.yaml"


def write_new(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    try:
        stream = path.open("x", encoding="utf-8")
    except FileExistsError:
        raise _taken(path) from None
    try:
        with stream:
            stream.write(text)
    except BaseException:
        path.unlink()
        raise


def _valid_name(name: str) -> str:
    return image_name(Path(name).stem if name.lower().endswith(SUFFIXES) and "/" not in name else name)


def reference_to(parent: Path, child: Path) -> str:
    """Refer to the parent by name where that finds it, which survives a move or a reinstallation."""
    if parent.stem.lower() in visible_files() and find_spec(parent.stem, child) == parent:
        reference = parent.stem.lower()
    else:
        reference = os.path.relpath(parent, child.parent)
    plain = re.fullmatch(r"[\w./-]+", reference) and reference != "null"
    return reference if plain else json.dumps(reference, ensure_ascii=False)


def _taken(file: Path) -> BadInput:
    return BadInput(f"{file} already exists", "Choose another name. Nothing was changed.")
