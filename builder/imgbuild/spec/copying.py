"""The `copy` key: sources that stay inside the project, and absolute targets."""

import os
import posixpath
from pathlib import Path

from imgbuild.spec.finding import project_of
from imgbuild.spec.ignoring import IGNORE_FILE, Tree, ignored_by, tree_at, walk
from imgbuild.spec.model import Copy
from imgbuild.spec.problems import Invalid, shown


def checked_copy(source: str, target: str, folder: Path, workdir: str | None) -> Copy:
    if not target.startswith("/"):
        if workdir is None or target.startswith(("~", "$")):
            raise Invalid(f"{shown(target)} is not an absolute path", "Start it with /, or set `workdir`.")
        into = "/" if target.endswith("/") or posixpath.basename(target) in (".", "..") else ""
        target = posixpath.normpath(posixpath.join(workdir, target)).rstrip("/") + into

    path, project = Path(os.path.normpath(folder / source)), project_of(folder)
    if not path.is_relative_to(project):
        raise _outside(source)
    _check_place(path, folder, project)
    tree = tree_at(path, folder)
    for place in (path, path.resolve()):
        if (rules := ignored_by(tree, place)) and (place.is_symlink() or not _keeps_within(tree)):
            raise Invalid(
                f"{shown(source)} is left out by {rules.path}",
                f"Add !{place.relative_to(rules.path.parent)} as the last line there, or do not copy it.",
            )
    if tree.is_dir():
        _check_tree(tree, folder, project, set())
    return Copy(tree, target)


def _keeps_within(tree: Tree) -> bool:
    return tree.is_dir() and bool(walk(tree, judge=False))


def _check_tree(top: Path, folder: Path, project: Path, visited: set[str]) -> None:
    """Follow every link as a copy might, so that no chain of them leads out."""
    visited.add(os.path.realpath(top))
    for name, entry in walk(top, judge=False):
        if entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False):
            continue
        path = Path(top, name)
        # A virtual environment links to its Python. Links are copied as links.
        if not (path.parent.name == "bin" and (path.parents[1] / "pyvenv.cfg").exists()):
            _check_place(path, folder, project)
            real = os.path.realpath(path)
            if path.is_dir() and not any(Path(real).is_relative_to(it) for it in visited):
                _check_tree(path, folder, project, visited)


def _check_place(path: Path, folder: Path, project: Path) -> None:
    name, real = os.path.relpath(path, folder), Path(os.path.realpath(path))
    if not real.is_relative_to(project):
        raise _outside(name)
    if not os.path.exists(real):
        remedy = f"Paths start from {folder}, and patterns are not expanded."
        raise Invalid(f"there is no file or folder {shown(name)}", remedy)
    if not (os.path.isfile(real) or os.path.isdir(real)):
        raise Invalid(f"{shown(name)} is a socket, pipe or device", f"List it in {IGNORE_FILE}, or move it.")


def _outside(name: str) -> Invalid:
    return Invalid(
        f"{shown(name)} leads outside the project",
        f"Put the file itself, not a link to it, in the project. {IGNORE_FILE} can leave a link out.",
    )
