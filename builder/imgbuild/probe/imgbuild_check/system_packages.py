"""The Debian and Ubuntu packages that hold the libraries which wheels expect of the system."""

from __future__ import annotations

import re

from imgbuild.frameworks.plugins import is_ffmpeg

# Debian's policy names a package after its library, as libnuma1. These are known to follow it.
_BY_POLICY = """
    libgomp.so.1 libstdc++.so.6 libatomic.so.1 libnuma.so.1 libexpat.so.1 libgfortran.so.5
    libquadmath.so.0 libaio.so.1 libGL.so.1 libEGL.so.1 libGLX.so.0 libOpenGL.so.0 libOSMesa.so.6 libgbm.so.1
    libdrm.so.2 libvulkan.so.1 libxcb.so.1 libX11.so.6 libX11-xcb.so.1 libXext.so.6 libXrender.so.1 libXi.so.6
    libXfixes.so.3 libXrandr.so.2 libXcursor.so.1 libXinerama.so.1 libXxf86vm.so.1 libXt.so.6 libSM.so.6
    libICE.so.6 libxkbcommon.so.0 libfontconfig.so.1 libfreetype.so.6 libcairo.so.2 libdbus-1.so.3
    libsndfile.so.1 libportaudio.so.2 libasound.so.2 libpulse.so.0 libheif.so.1 libmagic.so.1 libzbar.so.0
    libxml2.so.2 libudev.so.1 libusb-1.0.so.0 libcurl.so.4 libpq.so.5 libvips.so.42 libpng16.so.16
"""
_OTHERS = {
    "libz.so.1": "zlib1g",
    "libgcc_s.so.1": "libgcc-s1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libgthread-2.0.so.0": "libglib2.0-0",
    "libgobject-2.0.so.0": "libglib2.0-0",
    "libgio-2.0.so.0": "libglib2.0-0",
    "libGLU.so.1": "libglu1-mesa",
    "libGLESv2.so.2": "libgles2",
    "libOpenCL.so.1": "ocl-icd-libopencl1",
    "libibverbs.so.1": "libibverbs1",
    "libmpi.so.40": "openmpi-bin",
    "libopenblas.so.0": "libopenblas0",
    "libsox.so": "libsox-dev",
}


def by_policy(soname: str) -> str | None:
    """Name the package as Debian's policy does, which is right for most libraries."""
    match = re.fullmatch(r"(lib[\w.+-]+)\.so\.([\d.]+)", soname)
    return match and f"{match[1]}{'-' * match[1][-1].isdigit()}{match[2]}".lower().replace("_", "-")


_KNOWN = {**{soname: by_policy(soname) for soname in _BY_POLICY.split()}, **_OTHERS}


def system_package(soname: str) -> str | None:
    """Name the package that is known to hold a library."""
    return "ffmpeg" if is_ffmpeg(soname) else _KNOWN.get(soname)
