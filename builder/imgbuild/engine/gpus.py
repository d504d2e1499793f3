"""Whether an engine can hand a container an NVIDIA GPU."""

import functools
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from imgbuild import progress
from imgbuild.oci.model import Json

CDI_KIND = "nvidia.com/gpu"
_ROOT = Path("/")


def docker_has_gpu(info: Json, *, local: bool) -> bool:
    toolkit = "nvidia" in (info.get("Runtimes") or {}) or lists_gpu(info.get("DiscoveredDevices"))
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
