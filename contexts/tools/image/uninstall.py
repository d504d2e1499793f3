"""Removes the parent's packages and models that a child replaces or no longer has.

Usage: uninstall.py REPLACED.json [LAYER]
"""

from __future__ import annotations

import csv
import json
import os
import re
import sys
from importlib import metadata
from pathlib import Path

from changes import Changes

SITE = Path("/opt/venv/lib/python/site-packages")
MODELS = Path("/opt/imgbuild/models.json")


def files_of(package: metadata.Distribution) -> set[Path]:
    rows = csv.reader((package.read_text("RECORD") or "").splitlines())
    return {Path(os.path.normpath(SITE / row[0])) for row in rows if row}


def remove_packages(changes: Changes, names: list[str]) -> None:
    going: set[Path] = set()
    staying: set[Path] = set()
    for package in metadata.distributions(path=[str(SITE)]):
        is_going = re.sub(r"[-_.]+", "-", package.metadata["Name"]).lower() in names
        (going if is_going else staying).update(files_of(package))
    for path in sorted(going - staying):
        compiled = path.parent.glob("__pycache__/*.pyc") if path.suffix == ".py" else ()
        for file in [path, *(it for it in compiled if it.name.startswith(f"{path.stem}.cpython-"))]:
            changes.remove(file, SITE.parents[1])


def remove_models(changes: Changes, names: list[str]) -> None:
    models = json.loads(MODELS.read_bytes())
    for model in (it for it in models if it["name"] in names):
        paths = [Path(model["folder"], name) for name in model["files"]]
        for path in [*(it.resolve() for it in paths), *paths]:
            changes.remove(path, Path(model["folder"]).parent)
    changes.write(MODELS, json.dumps([it for it in models if it["name"] not in names]))


if __name__ == "__main__":
    os.umask(0o022)
    replaced, made = json.loads(Path(sys.argv[1]).read_bytes()), Changes()
    # A Dockerfile goes on to install with pip, which replaces itself.
    remove_packages(made, [it for it in replaced["packages"] if it != "pip" or sys.argv[2:]])
    if replaced["models"]:
        remove_models(made, replaced["models"])
    if sys.argv[2:]:
        made.pack(Path(sys.argv[2]))
