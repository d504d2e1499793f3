"""Creates the user and the working folder, and prints what is at the places that files will be copied to.

Usage: prepare.py PLAN.json LAYER

`imgbuild build` runs this once, and can then make the copied files into a layer without a container.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from add_user import CHANGED, OWNERS, add_user, make_folder
from changes import Changes


def surroundings(target: Path) -> dict[str, list[int]]:
    """Return the mode and owner of a path, of each folder above it, and of what it holds."""
    paths = [*target.parents, target, *(target.iterdir() if target.is_dir() else ())]
    found = {path: path.lstat() for path in paths if os.path.lexists(path)}
    return {str(path): [it.st_mode, *OWNERS.get(path, (it.st_uid, it.st_gid))] for path, it in found.items()}


if __name__ == "__main__":
    os.umask(0o022)
    plan = json.loads(Path(sys.argv[1]).read_text("utf-8"))
    workdirs = [plan["workdir"]] if plan["workdir"] else []
    owner = add_user(plan["user"], workdirs) if plan["user"] else (0, 0)
    for workdir in workdirs:
        make_folder(Path(workdir), *owner)
    changes = Changes()
    for changed in CHANGED:
        changes.note(changed)
    changes.pack(Path(sys.argv[2]), OWNERS)
    places = {path: it for target in plan["targets"] for path, it in surroundings(Path(target)).items()}
    print(json.dumps({"owner": owner, "places": places}))
