"""Starting a fork."""

import json
import os
import re
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.spec.finding import SUFFIXES, find_spec, image_name, name_key, project_folder, visible_files
from imgbuild.spec.loading import load_spec
from imgbuild.spec.problems import Invalid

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


def new_spec(name: str, parent: str) -> Path:
    """Write ./images/NAME.yaml, an overlay on `parent`, and return its path."""
    name = _valid_name(name)
    if ":" in parent and not parent.endswith(SUFFIXES):
        raise BadInput(
            f"{parent} is a container image, and a fork extends a spec",
            f"Put `FROM {parent}` into a Dockerfile here, and `imgbuild init` finds the nearest one.",
        )
    original = load_spec(parent)
    path = free_path(name)
    write_new(path, _OVERLAY.format(name=name, extends=_reference(original.path, path), parent=original.name))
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
    try:
        return image_name(Path(name).stem if name.lower().endswith(SUFFIXES) and "/" not in name else name)
    except Invalid as fault:
        raise BadInput(fault.message, fault.remedy) from None


def _reference(parent: Path, child: Path) -> str:
    """Refer to the parent by name where that finds it, which survives a move or a reinstallation."""
    if parent.stem.lower() in visible_files() and find_spec(parent.stem, child) == parent:
        reference = parent.stem.lower()
    else:
        reference = os.path.relpath(parent, child.parent)
    plain = re.fullmatch(r"[\w./-]+", reference) and reference != "null"
    return reference if plain else json.dumps(reference, ensure_ascii=False)


def _taken(file: Path) -> BadInput:
    return BadInput(f"{file} already exists", "Choose another name. Nothing was changed.")
