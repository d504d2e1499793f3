"""Calls the build back end of the project in the current folder, as PEP 517 says.

Usage: hooks.py wheel|describe FOLDER BACK-END [BACK-END'S FOLDER]...

It does not import pip, which would turn off setuptools' own copy of distutils.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import sys
import traceback
import zipfile
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def back_end(name: str, folders: list[str]) -> Any:
    sys.path[:1] = [str(Path(folder).resolve()) for folder in folders]
    module, _, inside = name.partition(":")
    return reduce(getattr, filter(None, inside.split(".")), importlib.import_module(module))


def allow_no_packages() -> None:
    """Let a project that declares none go on, as it did before setuptools 61 began to look for them."""
    with suppress(ImportError):
        discovery = importlib.import_module("setuptools.discovery").ConfigDiscovery
        discover, fault = (
            discovery.__call__,
            importlib.import_module("setuptools.errors").PackageDiscoveryError,
        )

        def call(self: Any, *arguments: Any, **options: Any) -> None:
            try:
                discover(self, *arguments, **options)
            except fault:
                self.dist.packages, self.dist.py_modules = [], []

        discovery.__call__ = call


def wants_a_gpu(script: str) -> bool:
    """Tell whether a setup.py looks for one. If it can be told the architectures instead, that is better."""
    can_be_told = re.search(r"get_device_(capability|properties)", script) and "_ARCH" in script
    return "cuda.is_available" in script and not can_be_told


def show_gpus(torch: Any, gpus: list[int]) -> None:
    """Have torch tell all but its own code of a card for each architecture."""

    def capability(device: object = 0) -> tuple[int, int]:
        return divmod(gpus[device if isinstance(device, int) else 0], 10)

    def properties(device: object = 0) -> SimpleNamespace:
        return SimpleNamespace(name="GPU", major=capability(device)[0], minor=capability(device)[1])

    def replace(name: str, answer: Any) -> None:
        real = getattr(torch.cuda, name, None) or answer

        def call(*arguments: object, **options: object) -> Any:
            is_torch = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch"
            return (real if is_torch else answer)(*arguments, **options)

        setattr(torch.cuda, name, call)

    replace("is_available", lambda: True)
    replace("device_count", lambda: len(gpus))
    replace("current_device", lambda: 0)
    replace("get_device_name", lambda device=0: "GPU")
    replace("get_device_capability", capability)
    replace("get_device_properties", properties)
    replace("is_bf16_supported", lambda *_, **__: min(gpus) >= 80)


def prepare_setuptools() -> None:
    allow_no_packages()
    script, gpus = Path("setup.py"), list(map(int, os.environ["IMGBUILD_GPUS"].split()))
    text = script.read_text(errors="replace") if script.exists() else ""
    if gpus and wants_a_gpu(text) and importlib.util.find_spec("torch"):
        show_gpus(importlib.import_module("torch"), gpus)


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
    hooks = back_end(name, folders)
    if name.startswith("setuptools."):
        prepare_setuptools()
    if hook == "describe":
        describe(hooks, Path(result))
    else:
        hooks.build_wheel(result)
