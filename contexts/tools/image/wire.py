"""Makes every program in the image find the one copy of each CUDA library.

Usage: wire.py FOLDER [LAYER]

FOLDER holds the image's rendered files. With LAYER, all that changed is also written there as a tar.
"""

from __future__ import annotations

import json
import os
import py_compile
import sys
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

from certificates import trust
from changes import Changes
from conda_env import join_conda
from cuda_tree import SHARED_LIBRARY, link_tree
from refresh import CHECK, HOME, ldconfig, refresh

SITE = Path("/opt/venv/lib/python/site-packages")
LOADER_CONFIG = Path("/etc/ld.so.conf")
SYSTEM_LIBRARIES = ("libgcc_s.so.1", "libgomp.so.1", "libstdc++.so.6", "libz.so.1")


def wire(folder: Path) -> Changes:
    changes = Changes()
    plan = json.loads((folder / "wiring.json").read_text())
    for name in ("constraints.txt", "lock.json", "stack.json"):
        changes.write(HOME / name, (folder / name).read_bytes())
    changes.write(Path("/opt/venv/pip.conf"), f"[global]\nconstraint = {HOME}/constraints.txt\n")
    changes.write(CHECK, Path(__file__).with_name(CHECK.name).read_bytes(), 0o755)
    for path, text in plan.get("files", {}).items():
        changes.write(Path(path), text)
    start_with(changes, "any_user")
    if (folder / "models.json").exists():
        # A parent's come first.
        lists = [
            json.loads(it.read_bytes())
            for it in (HOME / "models.json", folder / "models.json")
            if it.exists()
        ]
        changes.write(
            HOME / "models.json", json.dumps([*{it["name"]: it for each in lists for it in each}.values()])
        )
        start_with(changes, "baked_models")
    trust(changes, sorted(folder.glob("*.crt")), SITE)

    files = [SITE / str(file) for name in plan["wheels"] for file in sorted(metadata.files(name) or [])]
    files = [file for file in files if ".." not in file.parts]
    folders = []
    for file in files:
        if match := SHARED_LIBRARY.fullmatch(file.name):
            # Beside the real file, where its RUNPATH finds its neighbours.
            changes.link(file.with_name(match[1]), file.name)
            folders.append(str(file.parent))
    link_tree(changes, files, plan["cuda"], plan["compiler"])
    register(changes, [*folders, *borrow_system_libraries(changes), *plan["library_paths"]])
    if "conda" in plan:
        join_conda(changes, plan["conda"])
    # -X makes no links, which the layer would miss.
    refresh(changes, "-X")
    return changes


def start_with(changes: Changes, name: str) -> None:
    """Have each Python start with a module of this folder. Its bytecode holds no time."""
    module = SITE / f"_imgbuild_{name}.py"
    changes.write(module, Path(__file__).with_name(f"{name}.py").read_bytes())
    changes.write(module.with_suffix(".pth"), f"import {module.stem}; {module.stem}.start()\n")
    bytecode = changes.note(Path(cache_from_source(str(module))))
    py_compile.compile(
        str(module), str(bytecode), invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH
    )


def register(changes: Changes, folders: list[str]) -> None:
    own = Path("/etc/ld.so.conf.d/imgbuild.conf")
    inherited = own.read_text().splitlines() if own.exists() else []
    changes.write(own, "".join(f"{folder}\n" for folder in dict.fromkeys([*folders, *inherited])))
    config = LOADER_CONFIG.read_text() if LOADER_CONFIG.exists() else ""
    if "ld.so.conf.d" not in config:
        changes.write(LOADER_CONFIG, f"include /etc/ld.so.conf.d/*.conf\n{config}")


def borrow_system_libraries(changes: Changes) -> list[str]:
    """On a base without apt, take what the stack needs and the base lacks from the locked Python."""
    ldconfig("-X")
    known = ldconfig("-p")
    offered = [Path("/opt/python/lib", name) for name in SYSTEM_LIBRARIES if f"\t{name} " not in known]
    borrowed = [library for library in offered if library.exists()]
    for library in borrowed:
        changes.link(HOME / "lib" / library.name, library)
    return [str(HOME / "lib")] if borrowed else []


if __name__ == "__main__":
    os.umask(0o022)
    made = wire(Path(sys.argv[1]))
    if len(sys.argv) > 2:
        made.pack(Path(sys.argv[2]))
