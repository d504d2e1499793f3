"""The files tier's checks of what lies on the loader's path."""

from __future__ import annotations

import os
import re
from glob import escape, glob
from pathlib import Path

from imgbuild.nvidia.libraries import identify

from .. import fixes
from ..inventory import Inventory
from ..loader import candidates, entries_offering, files_in, is_mounted, is_shared_object, path_entries
from ..results import FAILED, WARNING, Check, Finding, conclude

_MOUNTED_LATER = re.compile(
    r"/usr/local/nvidia/|/\.singularity\.d/|/usr/lib/wsl/|/usr/local/cuda[\d.-]*/compat"
)
"""Where GKE, Apptainer, WSL and NVIDIA's images put the driver. These are empty or absent elsewhere."""
_DRIVER_NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")
_SMALLEST_DRIVER = 1 << 20
GPU_DEVICES = ["/dev/nvidiactl", "/dev/dxg"]


def check_search_path(inventory: Inventory) -> Check:
    findings = [_judge_entry(inventory, entry) for entry in path_entries() if not _MOUNTED_LATER.match(entry)]
    return conclude("files.search-path", filter(None, findings), "LD_LIBRARY_PATH has no wrong entry")


def _judge_entry(inventory: Inventory, entry: str) -> Finding | None:
    def wrong(what: str, meant: str | None, status: str = FAILED) -> Finding:
        return Finding(
            f"LD_LIBRARY_PATH names {entry}, which {what}",
            f"Name the folder {meant} instead." if meant else "Correct that entry, or remove it.",
            (fixes.unlist(entry), *([fixes.register(meant)] if meant else [])),
            status,
        )

    if os.path.isfile(entry):
        return wrong("is a file", os.path.dirname(entry))
    if any(map(is_shared_object, files_in(entry))):
        return None
    if not os.path.isdir(entry):
        # Such as a path with another Python's version in it.
        tail = entry.rstrip("/").partition("-packages/")[2]
        folders = (os.path.dirname(library.path) for library in inventory.libraries)
        meant = next((folder for folder in folders if tail and folder.endswith(f"/{tail}")), None)
        return wrong(
            "does not exist", meant, FAILED if meant or "cudnn" in entry or "nvidia" in tail else WARNING
        )
    below = [path for depth in ("*", "*/*") for path in sorted(glob(f"{escape(entry)}/{depth}/lib*.so.*"))]
    meant = next((os.path.dirname(path) for path in below if identify(path)), None)
    if meant and not re.fullmatch(r"(/usr(/local)?)?/lib(64)?/?", entry):
        return wrong("holds no library", meant)
    return (
        wrong("holds no library", None, WARNING) if re.search("cud|nvidia", os.path.basename(entry)) else None
    )


def _is_device(path: str) -> bool:
    return Path(path).is_char_device()


def check_driver_files(inventory: Inventory) -> Check:
    preloaded = [path for path in re.split("[: ]", os.environ.get("LD_PRELOAD", "")) if "/libcuda.so" in path]
    reachable = [*preloaded, *(path for name in _DRIVER_NAMES for path in candidates(name))]
    files: dict[str, list[str]] = {}
    for path in dict.fromkeys(filter(os.path.isfile, reachable)):
        files.setdefault(os.path.realpath(path), []).append(path)
    has_host_driver = inventory.in_image and any(map(is_mounted, files))
    findings = []
    for real, names in files.items():
        is_stub = "/stubs/" in real or (os.path.getsize(real) < _SMALLEST_DRIVER and "/wsl/" not in real)
        if inventory.in_image:
            # NVIDIA's toolkit itself activates an image's cuda-compat where that suits the host's driver.
            if is_mounted(real) or (has_host_driver and "/compat/" in real and not entries_offering(real)):
                continue
            if not (has_host_driver or is_stub or "/compat/" in real) and any(map(_is_device, GPU_DEVICES)):
                # gVisor shows no mount. A run without a GPU would find a baked-in one.
                summary = f"{names[0]} is not mounted, and is taken to be the host's driver"
                findings.append(Finding(summary, "Probe with `--gpus none` to be sure.", status=WARNING))
                continue
        elif not is_stub:
            continue
        entries = [entry for entry in entries_offering(real) if re.search("/(stubs|compat)", entry)]
        findings.append(
            Finding(
                f"{names[0]} is {'a stub of the' if is_stub else 'a baked-in'} driver on the loader's path, "
                "where it can hide the host's",
                f"Take {entries[0]} out of LD_LIBRARY_PATH. For linking, use LIBRARY_PATH or -L."
                if entries
                else "Delete it and run ldconfig. The host supplies the driver.",
                tuple(map(fixes.unlist, entries) if entries else map(fixes.delete, [*names, real])),
            )
        )
    return conclude("files.driver", findings, "no stub or baked-in driver is in the loader's reach")
