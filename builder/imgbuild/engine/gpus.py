"""Which GPUs the user wants, whether an engine can hand them to a container, and how it is asked."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.files import Json
from imgbuild.host.settings import Settings

_CDI_KIND = "nvidia.com/gpu"
ALL = ("all",)
HIDDEN = {"NVIDIA_VISIBLE_DEVICES": "void"}
"""Where NVIDIA's runtime is the default, a container that asks for no GPU would get them all."""
_ROOT = Path("/")
_DEVICE = re.compile(r"[0-9]+(:[0-9]+)?|(GPU|MIG)-[\w/-]+", re.ASCII)
_VISIBLE, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
_WSL_DRIVER = "usr/lib/wsl/lib/libcuda.so.1"
_PATIENCE = 120
# In a process of its own, since the driver reads its variables once, and then holds on to the GPUs.
_ASK_THE_DRIVER = """
import ctypes, sys, uuid
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError:
    sys.exit()
def call(function, *arguments):
    if status := getattr(cuda, function)(*arguments):
        sys.exit(f"{function} gave error {status}")
count, device, own, card = ctypes.c_int(), ctypes.c_int(), *map(ctypes.create_string_buffer, (16, 16))
name = ctypes.create_string_buffer(256)
call("cuInit", 0)
call("cuDeviceGetCount", ctypes.byref(count))
for ordinal in range(count.value):
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetUuid", card, device)
    call("cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid", own, device)
    kind = "MIG" if own.raw != card.raw or b" MIG " in name.value else "GPU"
    print(f"{kind}-{uuid.UUID(bytes=own.raw)}")
sys.exit(None if count.value else "the driver lists none")
"""

Devices = tuple[str, ...]
"""Indices or UUIDs, or ALL. Empty for none."""


class Visible(Devices):
    """The entries of CUDA_VISIBLE_DEVICES.

    Engines count as nvidia-smi does. CUDA counts the fastest first, skips what a job's cgroup hides, and
    takes the start of a UUID, so only the driver can say which cards these are.
    """


def _parse_gpus(text: str, origin: str = "--gpus") -> Devices:
    words = tuple(dict.fromkeys(re.findall(r"[^\s,]+", text.strip("\"' ").removeprefix("device="))))
    if text.strip().lower() in ("none", "all"):
        return ALL if text.strip().lower() == "all" else ()
    if not words or not all(map(_DEVICE.fullmatch, words)):
        raise BadInput(
            f"{origin} is {text!r}", "Write none, all, or the indices or UUIDs of `nvidia-smi -L`, as in 0,2."
        )
    return words


def chosen_gpus(flag: str | None, settings: Settings) -> Devices | None:
    """Take --gpus, IMGBUILD_GPUS or else CUDA_VISIBLE_DEVICES. None means whatever the engine has."""
    if flag is not None:
        return _parse_gpus(flag)
    if settings.gpus:
        return _parse_gpus(settings.gpus, "IMGBUILD_GPUS")
    if (visible := os.environ.get(_VISIBLE)) is None or visible == "all":
        return None
    # As for CUDA, the list ends at the first entry that names no GPU, such as -1.
    return Visible(takewhile(_DEVICE.fullmatch, visible.replace(" ", "").split(",")))


def _hand_over(devices: Devices, *, local: bool, cdi: bool) -> tuple[Devices, dict[str, str]]:
    """Return what to ask the engine for, and the variables with which CUDA then sees just those, in order."""
    # WSL 2 has one device for all GPUs, so there the choice is left to CUDA in the container.
    only_all = local and (_ROOT / _WSL_DRIVER).exists()
    if not isinstance(devices, Visible):
        if only_all and devices != ALL:
            return ALL, {_VISIBLE: ",".join(devices), _ORDER: "PCI_BUS_ID"}
        return _as_listed(devices) if local and cdi else devices, {}
    order = {_ORDER: os.environ[_ORDER]} if _ORDER in os.environ else {}
    if only_all or not local or not (cards := _visible_cards(devices)):
        return ALL, {_VISIBLE: ",".join(devices), **order}
    names = cards
    if all(map(str.isdigit, chosen := devices[: len(cards)])):
        # Many programs take the variable for numbers. The cards keep their order among themselves.
        names = tuple(str(sorted(chosen, key=int).index(number)) for number in chosen)
    return _as_listed(cards) if cdi else cards, {_VISIBLE: ",".join(names), **order} if cards[1:] else {}


def _visible_cards(devices: Devices) -> Devices:
    """Return their UUIDs, or nothing if this host has no driver to ask."""
    listed = ",".join(devices)
    result = _output([sys.executable, "-ISc", _ASK_THE_DRIVER], {_VISIBLE: listed})
    if result.status:
        raise SurroundingsError(
            f"{_VISIBLE}={listed} names no GPU that works: {result.stderr.strip().rpartition(chr(10))[2]}",
            "Check it against `nvidia-smi -L`, or choose with --gpus.",
        )
    return tuple(result.stdout.split())


def _as_listed(devices: Devices) -> Devices:
    """Give an index in place of a UUID that the CDI file lacks. Older toolkits write only indices."""
    spec = find_cdi_spec()
    text = spec.read_text(errors="replace") if spec else ""
    if not spec or all(it in text for it in devices):
        return devices
    indices, card = {}, ""
    for kind, number, uuid in re.findall(
        r"(GPU|Device) +(\d+):.*\(UUID: (\S+)\)", _output(["nvidia-smi", "-L"], {}).stdout
    ):
        card = number if kind == "GPU" else card
        indices[uuid] = card if kind == "GPU" else f"{card}:{number}"
    return tuple(it if it in text else indices.get(it, it) for it in devices)


def _output(command: list[str], variables: dict[str, str]) -> process.Outcome:
    with suppress(OSError):
        if not (done := process.run(command, env=os.environ | variables, timeout=_PATIENCE)).timed_out:
            return done
    return process.Outcome(1, "", "the driver does not answer")


def podman_arguments(devices: Devices, *, local: bool = False) -> list[str]:
    devices, variables = _hand_over(devices, local=local, cdi=True)
    # SELinux keeps a labelled container from the driver's devices.
    return [*_cdi_arguments(devices), *_env_arguments(variables), "--security-opt=label=disable"]


def docker_arguments(info: Json, devices: Devices, *, local: bool = False) -> list[str]:
    devices, variables = _hand_over(devices, local=local, cdi=_uses_cdi(info))
    request = "--gpus=all" if devices == ALL else f'--gpus="device={",".join(devices)}"'
    return [*(_cdi_arguments(devices) if _uses_cdi(info) else [request]), *_env_arguments(variables)]


def _cdi_arguments(devices: Devices) -> list[str]:
    return [f"--device={_CDI_KIND}={device}" for device in devices]


def _env_arguments(variables: dict[str, str]) -> list[str]:
    return [f"--env={name}={value}" for name, value in variables.items()]


def _uses_cdi(info: Json) -> bool:
    """Docker lists CDI devices from 28.2, but serves `--gpus` with them only from 29.2."""
    return lists_gpu(info.get("DiscoveredDevices"))


def docker_has_gpu(info: Json, *, local: bool) -> bool:
    toolkit = "nvidia" in (info.get("Runtimes") or {}) or _uses_cdi(info)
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
    return any(str(device.get("ID") or device.get("id")).startswith(_CDI_KIND) for device in devices or ())


def find_cdi_spec() -> Path | None:
    """Find the file that offers NVIDIA's GPUs to containers."""
    for path in sorted([*_ROOT.glob("etc/cdi/*"), *_ROOT.glob("var/run/cdi/*")]):
        with suppress(OSError):
            if re.search(rf"""kind"?\s*:\s*["']?{re.escape(_CDI_KIND)}""", path.read_text(errors="replace")):
                return path
    return None


def _usable(toolkit: bool, remedy: str) -> bool:
    """Tell whether the host has both a GPU and the toolkit.

    The toolkit is often there with no GPU, and a request for one then stops the container starting.
    """
    present = any(_ROOT.glob("dev/nvidia[0-9]*")) or any(_ROOT.glob("proc/driver/nvidia/gpus/*"))
    present = present or (_ROOT / _WSL_DRIVER).exists()
    if present and not toolkit:
        _warn_once(f"this host has an NVIDIA GPU, but the engine cannot give it to a container. {remedy}")
    return present and toolkit


@functools.cache
def _warn_once(message: str) -> None:
    progress.warn(message)
