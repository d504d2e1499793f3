"""Calls the build back end of the project in the current folder, as PEP 517 says.

Usage: hooks.py wheel|describe FOLDER
"""

import importlib
import json
import sys
import traceback
import zipfile
from functools import reduce
from pathlib import Path
from typing import Any


def back_end() -> Any:
    # The image's Python may be 3.10, and pip is always there.
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    project = Path("pyproject.toml")
    system = toml.loads(project.read_text("utf-8-sig") if project.exists() else "").get("build-system", {})
    sys.path[:1] = [str(Path(folder).resolve()) for folder in system.get("backend-path", [])]
    module, _, inside = system.get("build-backend", "setuptools.build_meta:__legacy__").partition(":")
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
    hook, result = sys.argv[1:]
    if hook == "describe":
        describe(back_end(), Path(result))
    else:
        back_end().build_wheel(result)
