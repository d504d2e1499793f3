"""Locks written by hand, for tests that need no solver."""

from imgbuild.lock import Base, Lock, Stack, Wheel

BOOKWORM = Base(
    reference="debian:bookworm-slim", distro="debian", suite="bookworm", glibc="2.36", apt=True, python="3.11"
)


def wheel(name, version="1.0", size=1, **fields):
    filename = f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    return Wheel(name=name, version=version, filename=filename, size=size, sha256="ab" * 32, **fields)


def make_lock(*wheels, base=BOOKWORM, **fields):
    cudart = wheel("nvidia-cuda-runtime-cu12", "12.1.105", role="cuda")
    stack = Stack(
        cuda="12.1.1", cudnn="8.9.2.26", python="3.11", driver="525.60.13", wheels=(cudart, *wheels), **fields
    )
    return Lock(spec_digest="sha256:" + "0" * 64, base=base, platforms={"linux/amd64": stack})
