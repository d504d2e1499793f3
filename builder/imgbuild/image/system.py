"""What an image takes from the OS: its packages, and what the driver's other interfaces need."""

import json
import re

from imgbuild.check.debian import owners, suite_for
from imgbuild.check.nvidia import library_of_wheel
from imgbuild.check.verbs import VERBS
from imgbuild.lock import Base, Stack
from imgbuild.spec.model import Spec

_COMPILERS = re.compile(r"(gcc|g\+\+)(-\d+)?|(libc6|python3)-dev|make")
_NVIDIAS_EGL = "libEGL_nvidia.so.0"
# The container toolkit mounts its own files over these where it has them. Kubernetes' plug-ins often do not.
_VENDOR_FILES = {
    "opencl": ("/etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl.so.1"),
    "egl": (
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        json.dumps({"file_format_version": "1.0.0", "ICD": {"library_path": _NVIDIAS_EGL}}),
    ),
    # Unlike libGLX_nvidia, this driver needs no X11.
    "vulkan": (
        "/etc/vulkan/icd.d/nvidia_icd.json",
        json.dumps(
            {"file_format_version": "1.0.0", "ICD": {"library_path": _NVIDIAS_EGL, "api_version": "1.3.0"}}
        ),
    ),
}
_LOADERS = {
    "opencl": ("ocl-icd-libopencl1", "ocl-icd-opencl-dev", "clinfo"),
    "egl": ("libegl1", "libegl-dev", "libegl1-mesa", "libegl1-mesa-dev", "libglvnd-dev"),
    "vulkan": ("libvulkan1", "libvulkan-dev", "vulkan-tools"),
    "video": ("ffmpeg",),
}
"""The packages that bring each interface. The first is the least."""
_NEEDS_AN_ACCOUNT = re.compile(r"-j(re|dk)\b|^openssh-client")
_CAPABILITIES = {"egl": "graphics", "vulkan": "graphics", "video": "video"}


def os_packages(spec: Spec, base: Base, stack: Stack) -> list[str]:
    return sorted({*spec.apt, *(_for_the_stack(spec, base, stack) - omitted(spec, base, stack))})


def omitted(spec: Spec, base: Base, stack: Stack) -> set[str]:
    names = set(spec.omit) | ({*VERBS} if "verbs" in spec.omit else set())
    if "compilers" in names:
        names |= {"gcc", "g++", *filter(_COMPILERS.fullmatch, _for_the_stack(spec, base, stack))}
    return (names if base.apt else names | {"g++", *VERBS}) - set(spec.apt)


def _for_the_stack(spec: Spec, base: Base, stack: Stack) -> set[str]:
    """Add to the lock's packages those that follow from it, so that an older lock gets them too."""
    packages, torch = set(stack.system), stack.packages.get("torch", "")
    if not base.apt:
        return packages
    packages |= set(
        re.findall(
            r"(?<![\w.-])(?:curl|wget)\b", " ".join(spec.healthcheck.command if spec.healthcheck else ())
        )
    )
    known = (
        {name.lower(): owner.package for name, owner in owners(suite_for(base.glibc)).items()}
        if _drawing(spec)
        else {}
    )
    packages |= {known[it] for it in _drawing(spec) if it in known}
    if torch and not torch.startswith("1."):
        # torch.compile builds its CPU kernels as C++.
        packages |= {"g++", "libc6-dev", *(["python3-dev"] if base.python == stack.python else [])}
    # Older releases of torch have NCCL linked in.
    if torch or any(it and it.name == "nccl" for it in map(library_of_wheel, stack.packages)):
        packages |= {*VERBS}
    if any(map(_NEEDS_AN_ACCOUNT.search, (*spec.apt, *stack.system))):
        packages |= {"libnss-wrapper"}
    interfaces = _interfaces(spec, stack)
    # NVIDIA's Vulkan driver opens the EGL loader.
    interfaces |= {"egl"} if "vulkan" in interfaces else set()
    return packages | {_LOADERS[it][0] for it in interfaces - {"video"}}


def _drawing(spec: Spec) -> set[str]:
    """Name the libraries that variables such as MUJOCO_GL and PYOPENGL_PLATFORM choose to draw with."""
    return {f"lib{value.lower()}.so" for name, value in spec.env.items() if re.search("GL(_|$)", name)}


def _interfaces(spec: Spec, stack: Stack) -> set[str]:
    installed = {re.split("[:=/]", it)[0] for it in (*spec.apt, *stack.system)}
    installed |= {"libegl1"} if "libegl.so" in _drawing(spec) else set()
    return {*stack.interfaces, *(name for name, loaders in _LOADERS.items() if installed & {*loaders})}


def driver_capabilities(spec: Spec, stack: Stack) -> str:
    """Name the parts of the driver that the container toolkit is to mount."""
    more = {_CAPABILITIES[it] for it in _interfaces(spec, stack) if it in _CAPABILITIES}
    return ",".join(["compute", "utility", *sorted(more)])


def vendor_files(spec: Spec, stack: Stack) -> dict[str, str]:
    """Return the text of the files that lead each loader to NVIDIA's driver, by their paths."""
    files = (_VENDOR_FILES[it] for it in sorted(_interfaces(spec, stack)) if it in _VENDOR_FILES)
    return {path: f"{text}\n" for path, text in files}
