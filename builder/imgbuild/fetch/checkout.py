"""Packs a git commit, with its submodules, as a tar that has the same bytes on every machine.

Usage: checkout.py URL REF COMMIT TAR

The rendered Dockerfile runs this file too, so it uses only the standard library.
"""

import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

# The user's own settings must not change the files.
_SETTINGS = ("core.autocrlf=false", "core.eol=lf", "core.symlinks=true", "core.hooksPath=/dev/null")
_PATIENCE = ("http.lowSpeedLimit=1", "http.lowSpeedTime=60")


class GitFailed(Exception):
    pass


class TagMoved(GitFailed):
    pass


class Commit(NamedTuple):
    id: str
    day: str
    described: str
    """As `git describe --long` has it, or empty if no tag precedes it."""


def pack(files: Iterable[tuple[str, Path | bytes]], stream: IO[bytes]) -> None:
    """Write files and links under their names, with no trace of when, where or by whom."""
    with tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        for name, path in sorted(files):
            member = tarfile.TarInfo(f"source/{name}")
            if isinstance(path, bytes):
                member.size = len(path)
                archive.addfile(member, io.BytesIO(path))
                continue
            if path.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                archive.addfile(member)
                continue
            with path.open("rb") as content:
                status = os.fstat(content.fileno())
                member.size, member.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
                archive.addfile(member, content)


def check_out(url: str, ref: str, locked: str, folder: Path, tar: Path) -> Commit:
    """Pack the `locked` commit, or else the one that `ref` names now. `folder` is empty."""

    def git(*arguments: str, check: bool = True) -> str:
        # As git itself has it, only a repository on this machine may have submodules on it.
        local = ["protocol.file.allow=always"] if url.startswith("file:") else []
        options = [word for setting in (*_SETTINGS, *_PATIENCE, *local) for word in ("-c", setting)]
        inherited = {name: it for name, it in os.environ.items() if not _names_a_repository(name)}
        result = subprocess.run(
            ["git", *options, *arguments],
            cwd=folder,
            env={"GIT_TERMINAL_PROMPT": "0", **inherited, "GIT_LFS_SKIP_SMUDGE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if result.returncode and check:
            raise GitFailed(result.stderr.strip())
        return "" if result.returncode else result.stdout.strip()

    def commit_of(name: str) -> str:
        return git("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}", check=False)

    git("clone", "--quiet", "--no-checkout", "--filter=blob:none", "--origin=origin", "--", url, ".")
    tagged = commit_of(f"refs/tags/{ref.removeprefix('refs/tags/')}") if ref else ""
    if locked and tagged and tagged != locked:
        raise TagMoved(f"the tag {ref} has moved from {locked[:12]}, which is locked, to {tagged[:12]}")
    wanted = locked or ref or "HEAD"
    commit = commit_of(locked) if locked else tagged or commit_of(f"origin/{wanted}") or commit_of(wanted)
    if not commit:
        # A pull request's head, or a commit that no branch has.
        git("fetch", "--quiet", "origin", wanted, check=False)
        commit = commit_of("FETCH_HEAD")
    if not commit:
        raise GitFailed(f"it has no branch, tag or commit {wanted}")
    git("checkout", "--quiet", "--force", "--detach", commit)
    if (folder / ".gitmodules").exists():
        git("submodule", "--quiet", "update", "--init", "--recursive")
    with tar.open("wb") as stream:
        pack(_work_tree(folder), stream)
    described = git("describe", "--tags", "--long", "--match=*[0-9]*", check=False)
    return Commit(commit, git("log", "-1", "--format=%cd", "--date=short"), described)


def _names_a_repository(variable: str) -> bool:
    """Tell whether a git hook, from which imgbuild may be run, has this set for its own repository."""
    return re.fullmatch(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)", variable) is not None


def _work_tree(top: Path) -> Iterator[tuple[str, Path]]:
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name != ".git"]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in (*names, *links) if name != ".git"):
            yield path.relative_to(top).as_posix(), path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            check_out(sys.argv[1], sys.argv[2], sys.argv[3], Path(scratch), Path(sys.argv[4]))
        except GitFailed as failure:
            sys.exit(f"error: {failure}")
