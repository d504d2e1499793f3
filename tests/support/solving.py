"""Specs on disk, and an index with tiny stand-ins for NVIDIA's wheels."""

from imgbuild.spec.loading import load_spec
from support.wheels import make_wheel

LINUX = "py3-none-manylinux_2_17_x86_64"


def write_spec(folder, text, name="app"):
    """` | ` in the text stands for a line break."""
    path = folder / f"{name}.yaml"
    path.write_text(text.replace(" | ", "\n") + "\n")
    return load_spec(str(path))


def stack_of(lock):
    return lock.platforms["linux/amd64"]


def stock_with_cuda(folder):
    """CUDA 12.1.1 with three libraries, and cuDNN 8.9.2.26 and 9.1.0.70."""
    libraries = {"cudart": "cuda-runtime", "cublas": "cublas", "nvrtc": "cuda-nvrtc"}
    requires = [f"nvidia-{stem}-cu12==12.1.105.*; extra == '{extra}'" for extra, stem in libraries.items()]
    make_wheel(folder, "cuda-toolkit", "12.1.1", requires=requires)
    for stem in libraries.values():
        make_wheel(folder, f"nvidia-{stem}-cu12", "12.1.105", tag=LINUX)
    make_wheel(folder, "nvidia-nccl-cu12", "2.20.5", tag=LINUX)
    for version in ("8.9.2.26", "9.1.0.70"):
        make_wheel(folder, "nvidia-cudnn-cu12", version, tag=LINUX)


def offers(message):
    return [line.strip() for line in message.partition("resolves:\n")[2].splitlines()]
