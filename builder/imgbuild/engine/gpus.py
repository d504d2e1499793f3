"""Which GPUs the user wants, whether an engine can hand them to a container, and how it is asked."""

import functools
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from imgbuild import progress
from imgbuild.errors import BadInput
from imgbuild.oci.model import Json
from imgbuild.settings import read_settings

CDI_KIND = "nvidia.com/gpu"
ALL = ("all",)
HIDDEN = {"NVIDIA_VISIBLE_DEVICES": "void"}
"""Where NVIDIA's runtime is the default, a container that asks for no GPU would get them all."""
_ROOT = Path("/")
_DEVICE = re.compile(r"[0-9]+(:[0-9]+)?|(GPU|MIG)-[\w/-]+", re.ASCII)

Devices = tuple[str, ...]
"""Indices or UUIDs, or ALL. Empty for none."""


def parse_gpus(text: str, origin: str = "--gpus") -> Devices:
    words = tuple(dict.fromkeys(re.findall(r"[^\s,]+", text.strip("\"' ").removeprefix("device="))))
    if text.strip().lower() in ("none", "all"):
        return ALL if text.strip().lower() == "all" else ()
    if not words or not all(map(_DEVICE.fullmatch, words)):
        raise BadInput(
            f"{origin} is {text!r}", "Write none, all, or the indices or UUIDs of `nvidia-smi -L`, as in 0,2."
        )
    return words


def chosen_gpus(flag: str | None) -> Devices | None:
    """Take --gpus, IMGBUILD_GPUS or else CUDA_VISIBLE_DEVICES. None means whatever the engine has."""
    if flag is not None:
        return parse_gpus(flag)
    if variable := read_settings().gpus:
        return parse_gpus(variable, "IMGBUILD_GPUS")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or visible == "all":
        return None
    # As for CUDA, the list ends at the first entry that names no GPU, such as -1.
    return tuple(takewhile(_DEVICE.fullmatch, visible.replace(" ", "").split(",")))


def cdi_names(devices: Sequence[str]) -> list[str]:
    return [f"{CDI_KIND}={device}" for device in devices]


def podman_arguments(devices: Sequence[str]) -> list[str]:
    # SELinux keeps a labelled container from the driver's devices.
    return [*(f"--device={name}" for name in cdi_names(devices)), "--security-opt=label=disable"]


def docker_arguments(info: Json, devices: Sequence[str]) -> list[str]:
    if uses_cdi(info):
        return [f"--device={name}" for name in cdi_names(devices)]
    return ["--gpus=all" if tuple(devices) == ALL else f'--gpus="device={",".join(devices)}"']


def uses_cdi(info: Json) -> bool:
    """Docker lists CDI devices from 28.2, but serves `--gpus` with them only from 29.2."""
    return lists_gpu(info.get("DiscoveredDevices"))


def docker_has_gpu(info: Json, *, local: bool) -> bool:
    toolkit = "nvidia" in (info.get("Runtimes") or {}) or uses_cdi(info)
    if not local:
        return toolkit
    # Docker serves a device request through this hook, whether or not the runtime is registered.
    toolkit = toolkit or shutil.which("nvidia-container-runtime-hook") is not None
    return _usable(toolkit, "Install the NVIDIA Container Toolkit, then restart Docker.")


def local_podman_has_gpu() -> bool:
    return _usable(
        find_cdi_spec() is not None,
        "Install the NVIDIA Container Toolkit, then run "
        "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`.",
    )


def lists_gpu(devices: Iterable[Json] | None) -> bool:
    return any(str(device.get("ID") or device.get("id")).startswith(CDI_KIND) for device in devices or ())


def find_cdi_spec() -> Path | None:
    """Find the file that offers NVIDIA's GPUs to containers."""
    for path in sorted([*_ROOT.glob("etc/cdi/*"), *_ROOT.glob("var/run/cdi/*")]):
        with suppress(OSError):
            if re.search(rf"""kind"?\s*:\s*["']?{re.escape(CDI_KIND)}""", path.read_text(errors="replace")):
                return path
    return None


def _usable(toolkit: bool, remedy: str) -> bool:
    """Tell whether the host has both a GPU and the toolkit.

    The toolkit is often there with no GPU, and a request for one then stops the container starting.
    """
    present = any(_ROOT.glob("dev/nvidia[0-9]*")) or any(_ROOT.glob("proc/driver/nvidia/gpus/*"))
    present = present or (_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
    if present and not toolkit:
        _warn_once(f"this host has an NVIDIA GPU, but the engine cannot give it to a container. {remedy}")
    return present and toolkit


@functools.cache
def _warn_once(message: str) -> None:
    progress.warn(message)
