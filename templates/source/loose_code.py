"""Gives a wheel the code of a project that only ever worked with `pip install -e`.

Its folders have no __init__.py, or it declares no packages, so its wheel comes out empty. As under `-e`, the
code comes last on sys.path: a folder called `datasets` must not replace the package of that name.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import zipfile
from pathlib import Path


def loose_files(project: Path) -> list[Path]:
    """List the modules at the top, and all that is in the folders which hold any."""
    tops = sorted(it for it in project.iterdir() if it.stem.isidentifier() and not it.is_symlink())
    files = [it for it in tops if it.suffix == ".py" and it.is_file() and it.name != "setup.py"]
    for folder in (it for it in tops if it.is_dir() and not it.suffix and any(it.rglob("*.py"))):
        files += sorted(it for it in folder.rglob("*") if it.is_file())
    return files


def fill_if_empty(wheel: Path, project: Path, files: list[Path], target: Path) -> Path:
    """Return the wheel, or else `target` with those files too."""
    with zipfile.ZipFile(wheel) as old:
        names = old.namelist()
        if not files or not all(name.partition("/")[0].endswith(".dist-info") for name in names):
            return wheel
        contents = {name: old.read(name) for name in names if not name.endswith("/")}
    folder = f"{wheel.name.partition('-')[0]}.source"
    contents[f"{folder}.pth"] = f"{folder}\n".encode()
    contents.update({f"{folder}/{it.relative_to(project)}": it.read_bytes() for it in files if it.exists()})

    record = next(name for name in names if name.endswith(".dist-info/RECORD"))
    del contents[record]
    rows = io.StringIO()
    writer = csv.writer(rows, lineterminator="\n")
    for name, content in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        writer.writerow([name, f"sha256={digest}", len(content)])
    writer.writerow([record, "", ""])
    with zipfile.ZipFile(target, "w") as new:
        for name, content in {**contents, record: rows.getvalue().encode()}.items():
            new.writestr(name, content)
    return target
