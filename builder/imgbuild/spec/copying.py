"""The `copy` key: sources that stay inside the spec's folder, and absolute targets."""

import os
import posixpath
from pathlib import Path

from imgbuild.spec.model import Copy
from imgbuild.spec.problems import Invalid, shown


def checked_copy(source: str, target: str, folder: Path, workdir: str | None) -> Copy:
    if not target.startswith("/"):
        if workdir is None or target.startswith(("~", "$")):
            raise Invalid(f"{shown(target)} is not an absolute path", "Start it with /, or set `workdir`.")
        into = "/" if target.endswith("/") or posixpath.basename(target) in (".", "..") else ""
        target = posixpath.normpath(posixpath.join(workdir, target)).rstrip("/") + into

    path = Path(os.path.normpath(folder / source))
    if not path.is_relative_to(folder):
        raise _outside(source)
    _check_tree(path, folder)
    return Copy(path, target)


def _check_tree(top: Path, folder: Path) -> None:
    """Follow every link as a copy might, so that no chain of them leads out."""
    pending = [top]
    visited: set[Path] = set()
    while pending:
        path = pending.pop()
        name = str(path.relative_to(folder))
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(folder):
            raise _outside(name)
        if os.path.isdir(real):
            if real not in visited:
                visited.add(real)
                pending += path.iterdir()
        elif not os.path.exists(real):
            remedy = f"Paths start from {folder}, and patterns are not expanded."
            raise Invalid(f"there is no file or folder {shown(name)}", remedy)
        elif not os.path.isfile(real):
            raise Invalid(f"{shown(name)} is a socket, pipe or device", "Move it out of what is copied.")


def _outside(name: str) -> Invalid:
    return Invalid(
        f"{shown(name)} leads outside the spec's folder",
        "Put the file itself, not a link to it, in the spec's folder or below.",
    )
