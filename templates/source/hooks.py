"""Calls the build back end of the project in the current folder, as PEP 517 says.

Usage: hooks.py wheel|describe FOLDER BACK-END [BACK-END'S FOLDER]...

It imports only the standard library. An import of pip would turn off setuptools' own copy of distutils.
"""

from __future__ import annotations

import importlib
import json
import sys
import traceback
import zipfile
from functools import reduce
from pathlib import Path
from typing import Any


def back_end(name: str, folders: list[str]) -> Any:
    sys.path[:1] = [str(Path(folder).resolve()) for folder in folders]
    module, _, inside = name.partition(":")
    return reduce(getattr, filter(None, inside.split(".")), importlib.import_module(module))


def metadata(hooks: Any, folder: Path) -> str:
    if hasattr(hooks, "prepare_metadata_for_build_wheel"):
        info = folder / str(hooks.prepare_metadata_for_build_wheel(str(folder)))
        return (info / "METADATA").read_text("utf-8")
    with zipfile.ZipFile(folder / hooks.build_wheel(str(folder))) as wheel:
        return wheel.read(min((it for it in wheel.namelist() if it.endswith("/METADATA")), key=len)).decode()


def describe(hooks: Any, folder: Path) -> None:
    """Write what the build requires, and the metadata unless that needs those requirements first."""
    requires = list(getattr(hooks, "get_requires_for_build_wheel", list)())
    try:
        text = metadata(hooks, folder)
    except (Exception, SystemExit):
        traceback.print_exc()
        text = ""
    (folder / "description.json").write_text(json.dumps({"requires": requires, "metadata": text}))


if __name__ == "__main__":
    hook, result, name, *folders = sys.argv[1:]
    if hook == "describe":
        describe(back_end(name, folders), Path(result))
    else:
        back_end(name, folders).build_wheel(result)
