"""Unpacks layers and stacks them, as an overlay file system would show them.

Usage: python -m imgbuild.image.applying ROOT < LAYERS

It runs as a container's root would, so that files get their owners. Each layer is unpacked into an empty
folder, through no link, and stacking only renames. So no layer can reach a file outside ROOT.
"""

import json
import os
import posixpath
import shutil
import stat
import sys
import tarfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from errno import EINVAL
from pathlib import Path

from imgbuild.host.files import Json, read_chunks
from imgbuild.oci.reading import hidden_by, member_content, member_path
from imgbuild.oci.tars import BAD_LAYER, inflated

_XATTR = "SCHILY.xattr."


class Unusual(Exception):
    """Engines differ in what they make of this, so only an engine can tell."""


_FAILURES: tuple[type[Exception], ...] = (Unusual, OSError, tarfile.TarError, *BAD_LAYER)


def unpack(blob: str, folder: str) -> list[tuple[str, bool]]:
    """Unpack a layer, and return the paths that it hides, each with whether only its content is hidden."""
    folders: dict[str, tarfile.TarInfo | None] = {"/": None}
    files, hidden = set(), []

    def make_folder(path: str) -> None:
        if path not in folders:
            make_folder(posixpath.dirname(path))
            os.mkdir(folder + path)
            os.chmod(folder + path, 0o755)
            folders[path] = None

    os.mkdir(folder)
    with open(blob, "rb") as stream, inflated(stream) as tar:
        archive = tarfile.TarFile(fileobj=tar, encoding=sys.getfilesystemencoding())
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            path = member_path(member.name)
            make_folder(path if member.isdir() else posixpath.dirname(path))
            if gone := hidden_by(path):
                hidden.append((member_path(gone), gone == posixpath.dirname(path)))
            elif member.isdir():
                folders[path] = member
            elif member.islnk() and member_path(member.linkname) in files:
                os.link(folder + member_path(member.linkname), folder + path)
                files.add(path)
            elif member.isreg():
                with open(folder + path, "xb") as target:
                    target.writelines(read_chunks(member_content(archive, member)))
                _set_attributes(folder + path, member)
                files.add(path)
            elif member.issym() or member.isfifo():
                os.symlink(member.linkname, folder + path) if member.issym() else os.mkfifo(folder + path)
                _set_attributes(folder + path, member)
            elif not path.startswith("/dev/"):
                raise Unusual(f"{path!r} is a device, or a hard link to another layer")
        # gzip's checksum is at the end.
        for _ in read_chunks(tar):
            pass
    for path, entry in folders.items():
        if entry:
            _set_attributes(folder + path, entry)
    return hidden


def _set_attributes(path: str, member: tarfile.TarInfo) -> None:
    try:
        os.lchown(path, member.uid, member.gid)
    except OSError as error:
        # With a single ID, Podman also leaves every file to root.
        if error.errno != EINVAL:
            raise
    if not member.issym():
        os.chmod(path, member.mode)
    for name, value in member.pax_headers.items():
        if name.startswith(_XATTR):
            os.setxattr(path, name.removeprefix(_XATTR), os.fsencode(value), follow_symlinks=False)
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def hide(root: str, path: str, only_content: bool) -> None:
    target = root + path.rstrip("/")
    parent = target if only_content else os.path.dirname(target)
    if path == "/" and not only_content:
        raise Unusual("a whiteout names the root")
    if os.path.realpath(parent) == parent and os.path.isdir(parent):
        for name in os.listdir(parent) if only_content else [os.path.basename(target)]:
            _remove(f"{parent}/{name}")


def stack(upper: str, lower: str) -> None:
    """Move all that `upper` holds into `lower`."""
    for entry in list(os.scandir(upper)):
        target = f"{lower}/{entry.name}"
        if entry.is_dir(follow_symlinks=False) and _is_folder(target):
            status = entry.stat()
            stack(entry.path, target)
            os.chown(target, status.st_uid, status.st_gid)
            shutil.copystat(entry.path, target)
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            _remove(target)
            os.rename(entry.path, target)


def _is_folder(path: str) -> bool:
    return os.path.lexists(path) and stat.S_ISDIR(os.lstat(path).st_mode)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if _is_folder(path) else os.unlink(path)


def apply(root: str, layers: list[Json]) -> None:
    """Stack the layers. One without a `blob` is already unpacked in its `folder`."""
    packed = sorted((it for it in layers if "blob" in it), key=lambda it: -os.path.getsize(it["blob"]))
    with ProcessPoolExecutor(min(len(packed), len(os.sched_getaffinity(0))) or 1) as pool:
        hidden = {it["folder"]: pool.submit(unpack, it["blob"], it["folder"]) for it in packed}
        for layer in layers:
            for path, only_content in hidden[layer["folder"]].result() if "blob" in layer else ():
                hide(root, path, only_content)
            stack(layer["folder"], root)


if __name__ == "__main__":
    try:
        apply(str(Path(sys.argv[1]).resolve()), json.load(sys.stdin))
    except _FAILURES as failure:
        sys.exit(str(failure))
