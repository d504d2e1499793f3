"""The Dockerfile lines that carry out the checks' fixes."""

from __future__ import annotations

import re
import shlex
import sys
from typing import Iterable

from .loader import path_entries
from .results import Fix


def register(folder: str) -> Fix:
    """Put a folder in the loader's cache."""
    return Fix("register", folder)


def unlist(entry: str) -> Fix:
    """Take an entry out of LD_LIBRARY_PATH."""
    return Fix("unlist", entry)


def apt(package: str) -> Fix:
    return Fix("apt", package)


def pip(*arguments: str) -> Fix:
    return Fix("run", shlex.join([sys.executable, "-m", "pip", *arguments]))


def reinstall(name: str, version: str) -> Fix:
    return pip("install", "--no-cache-dir", "--force-reinstall", "--no-deps", f"{name}=={version}")


def delete(path: str) -> Fix:
    return Fix("delete", path)


def dockerfile_lines(fixes: Iterable[Fix]) -> list[str]:
    # These values are the image's. One with a line break would add an instruction of its own.
    usable = [fix for fix in dict.fromkeys(fixes) if fix.value.isprintable()]

    def values(kind: str) -> list[str]:
        return [fix.value for fix in usable if fix.kind == kind]

    lines = []
    kept = ":".join(entry for entry in path_entries() if entry not in values("unlist"))
    if values("unlist") and kept.isprintable():
        lines.append('ENV LD_LIBRARY_PATH="{}"'.format(re.sub(r'([\\"$])', r"\\\1", kept)))
    if values("apt"):
        lines.append(
            f"RUN apt-get update && apt-get install -y --no-install-recommends {shlex.join(values('apt'))}"
            " && rm -rf /var/lib/apt/lists/*"
        )
    lines += [f"RUN {command}" for command in values("run")]
    if values("delete"):
        lines.append(f"RUN rm -f {shlex.join(values('delete'))} && ldconfig")
    if values("register"):
        # ldconfig reads these files in order of name, and the first folder that has a library wins.
        folders = shlex.join(values("register"))
        lines.append(f"RUN printf '%s\\n' {folders} >> /etc/ld.so.conf.d/00-cuda-stack.conf && ldconfig")
    return lines
