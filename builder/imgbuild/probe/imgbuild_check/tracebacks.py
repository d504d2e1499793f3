"""Reads a worker's account of an exception: whether it only wants a driver, and whose code it involves."""

from __future__ import annotations

import os
import re
from typing import Any, Mapping

from imgbuild.nvidia.libraries import DRIVER_LIBRARY

from .diagnosis import NUMPY_BREAK
from .host_faults import NEEDS_A_DRIVER
from .inventory import Inventory
from .loader import resolve
from .modules import modules_of
from .packages import InstalledPackage
from .process import Answer


def failure_of(answer: Answer) -> dict[str, Any]:
    """Describe what went wrong in the worker's terms, whether it raised or crashed. Empty if nothing did."""
    if answer.value:
        return dict(answer.value["failure"] or {})
    thrown = re.findall(r"what\(\): +(.*)", answer.output)
    error = ": ".join([f"it {answer.error}", *thrown[-1:]])
    return {"step": "the import", "error": error, "messages": thrown, "frames": answer.crashed_in}


def wants_a_driver(answer: Answer) -> bool:
    """Judge by the exception alone: a package that fails for another reason may also warn of the driver."""
    failure = failure_of(answer)
    # An error of the import system is about what it names, whatever was being handled when it arose.
    exact = re.match("ModuleNotFoundError|ImportError: cannot import name", failure.get("error", ""))
    texts = [] if exact else list(failure.get("messages", ()))
    texts += [failure["line"]] if failure.get("error", "").startswith("AssertionError") else []
    # Advice on other faults often mentions the driver too.
    lacking = re.findall(r"(lib[\w.+-]+): cannot open shared|(undefined symbol)", "\n".join(texts))
    if any(symbol or not DRIVER_LIBRARY.match(library) for library, symbol in lacking):
        return False
    has_gpus = resolve("libcuda.so.1") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    return any(map(NEEDS_A_DRIVER.search, texts)) and not has_gpus


def raisers_of(inventory: Inventory, failure: Mapping[str, Any]) -> list[InstalledPackage]:
    """List the package of each frame, outermost first."""
    owners = (inventory.owner_of(os.path.realpath(path)) for path in failure["frames"])
    return [owner for owner in owners if owner]


def involved_in(inventory: Inventory, failure: Mapping[str, Any]) -> list[InstalledPackage]:
    about = f"{failure.get('about') or ''}."
    if re.search(NUMPY_BREAK, "\n".join(failure["messages"])):
        about = "numpy."
    elif about.startswith("pkg_resources."):
        about = "setuptools."
    named = [
        package
        for package in inventory.packages.values()
        if any(about.startswith(f"{module}.") for module in modules_of(package).essential)
    ]
    # Each keeps its deepest place.
    return list(dict.fromkeys([*named[:1], *raisers_of(inventory, failure)[::-1]]))[::-1]
