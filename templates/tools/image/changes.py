"""Writes files into the image and remembers them, so that they can be packed as a layer."""

from __future__ import annotations

import os
import tarfile
from pathlib import Path


class Changes:
    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self.removed: set[Path] = set()

    def note(self, path: Path) -> Path:
        """Record `path` where it really is: a layer that wrote through a linked folder would replace it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        real = path.parent.resolve() / path.name
        self.paths.update([real, *list(real.parents)[:-1]])
        return real

    def write(self, path: Path, data: bytes | str, mode: int = 0o644) -> None:
        path = self.note(path)
        path.unlink(missing_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        path.chmod(mode)

    def link(self, path: Path, target: Path | str) -> None:
        """The first link to claim a name keeps it."""
        if not os.path.lexists(path):
            self.note(path).symlink_to(target)

    def remove(self, path: Path, within: Path) -> None:
        """Remove a file, and the folders in `within` that it leaves empty."""
        if path.is_symlink() or path.is_file():
            path = path.parent.resolve() / path.name
            path.unlink()
            while within in path.parent.parents and not any(path.parent.iterdir()):
                path = path.parent
                path.rmdir()
            self.removed.add(path)

    def pack(self, target: Path, owners: dict[Path, tuple[int, int]] | None = None) -> None:
        def owned(member: tarfile.TarInfo) -> tarfile.TarInfo:
            if owners and (owner := owners.get(Path("/", member.name))):
                (member.uid, member.gid), member.uname, member.gname = owner, "", ""
            return member

        # What lay in a removed folder needs no whiteout of its own.
        removed = {self.note(it) for it in self.removed if it.parent.exists()}
        with tarfile.open(target, "w") as archive:
            for path in sorted(self.paths):
                if path in removed:
                    archive.addfile(tarfile.TarInfo(str(path.with_name(f".wh.{path.name}"))[1:]))
                else:
                    archive.add(path, recursive=False, filter=owned)
