"""What a base image's name tells of its CUDA, its Python and its packages."""

import re

from packaging.version import Version

from imgbuild.host.platforms import DISTRIBUTIONS
from imgbuild.project.findings import Findings
from imgbuild.project.python import imported_modules

# Each table gives the value from that release on. Those of nvcr.io follow NVIDIA's release notes. Its torch
# is a preview of the version given, often on a CUDA that no wheel is built for, so only the family counts.
_NGC = {
    "torch": """20.06=1.6 20.08=1.7 20.11=1.8 21.03=1.9 21.07=1.10 21.11=1.11 22.03=1.12 22.06=1.13
        23.03=2.0 23.06=2.1 23.11=2.2 24.02=2.3 24.05=2.4 24.08=2.5 24.11=2.6 25.02=2.7 25.05=2.8
        25.09=2.9 25.11=2.10""",
    "tensorflow": """21.02=2.4 21.06=2.5 21.09=2.6 22.01=2.7 22.03=2.8 22.06=2.9 22.10=2.10 23.01=2.11
        23.04=2.12 23.08=2.13 23.11=2.14 24.02=2.15 24.06=2.16 24.10=2.17""",
    "python": "20.11=3.8 23.05=3.10 24.11=3.12",
    "cuda": "20.06=11 23.01=12 25.08=13",
}
# PYTHON_VERSION in pytorch/pytorch's Dockerfile, and the Python in tensorflow/tensorflow's.
_PYTHONS = {"torch": "1.0=3.8 1.13=3.10 2.4=3.11 2.10=3.12", "tensorflow": "2.0=3.8 2.14=3.11"}
# What such a base holds besides its framework, by module. A package is added if the project imports it.
_WITH_TORCH = {"PIL": "pillow", "yaml": "pyyaml"} | {
    it: it for it in ("torchvision", "torchaudio", "requests", "tqdm", "psutil")
}
_WITH_NGC = {"cv2": "opencv-python-headless", "sklearn": "scikit-learn"} | {
    it: it for it in ("scipy", "pandas", "matplotlib", "click", "tensorboard", "numba", "einops", "regex")
}
_PLAIN = re.compile(
    r"(library/)?(python|ubuntu|debian|buildpack-deps)|scratch|nvidia/cuda(gl)?|astral(-sh)?/uv"
    r"|(continuumio|condaforge|mambaorg)/.*"
)
_OTHER_HARDWARE = re.compile(r"rocm|ascend|cann\b|habana|gaudi|intel|xpu|l4t|jetson|neuron|musa")
_OTHER_LANGUAGE = re.compile(
    r"(library/)?(node|golang|rust|nginx|alpine|busybox|redis|postgres|ruby|openjdk)"
)


def _split(image: str) -> tuple[str, str]:
    """Return the repository without its registry, and the tag."""
    first, _, rest = image.partition("@")[0].lower().partition("/")
    is_host = rest and re.search(r"[.:]|^localhost$", first)
    name, _, tag = (rest if is_host else f"{first}/{rest}".rstrip("/")).partition(":")
    return "/".join(name.split("/")[-2:]), tag


def is_for_cuda(image: str) -> bool:
    return bool(re.search(r"nvidia|cuda|cu1\d\d|gpu|pytorch", image.lower()))


def is_of_no_use(image: str) -> bool:
    """Tell whether an image is for other hardware or another language."""
    return bool(_OTHER_HARDWARE.search(image.lower()) or _OTHER_LANGUAGE.fullmatch(_split(image)[0]))


def is_plain(image: str) -> bool:
    """Tell whether a base is known to hold nothing but a system, Python and CUDA."""
    return bool(_PLAIN.fullmatch(_split(image)[0]))


def base_workdir(image: str) -> str:
    has_own = _split(image)[0] in ("pytorch/pytorch", "nvidia/pytorch", "nvidia/tensorflow")
    return "/workspace" if has_own else "/"


def base_python(image: str) -> str:
    name, tag = _split(image)
    if own := re.search(
        r"(?:^python:|py(?:thon)?[-_]?)3\.?(\d{1,2})\b", f"{name.removeprefix('library/')}:{tag}"
    ):
        return f"3.{own[1]}"
    if release := re.match(r"\d+\.\d+", tag):
        if name in ("nvidia/pytorch", "nvidia/tensorflow", "nvidia/jax", "nvidia/tritonserver"):
            return _at(_NGC["python"], release[0])
        if name in ("pytorch/pytorch", "tensorflow/tensorflow"):
            return _at(_PYTHONS["torch" if "torch" in name else "tensorflow"], release[0])
    for it in DISTRIBUTIONS.values():
        names = rf"{it.distro}:?({re.escape(it.version)}|{it.suite})"
        if re.search(names, f"{name}:{tag}"):
            return it.python or "3.8"
    return "3.8" if "ubuntu18" in tag else ""


def read_base(found: Findings, image: str, where: str) -> None:
    name, tag = _split(image)
    release = version[0] if (version := re.match(r"\d+\.\d+(\.\d+)?", tag)) else ""
    cuda = re.search(r"(?:cuda[-_:]?|cu|cudagl:)(1\d)\.?(\d)", f"{name}:{tag}")
    cudnn = re.search(r"cudnn(\d?)", tag)
    hints = {
        "python": base_python(image),
        "cuda": f"{cuda[1]}.{cuda[2]}" if cuda else "",
        "cudnn": cudnn[1] or "9" if cudnn else "",
        "flavor": "devel" if "devel" in tag else "",
    }
    if name == "pytorch/pytorch":
        _add_framework(found, "torch", release, _WITH_TORCH)
    elif name == "tensorflow/tensorflow":
        _add_framework(found, "tensorflow", release, {})
    elif name in ("nvidia/pytorch", "nvidia/tensorflow"):
        framework = "torch" if "torch" in name else "tensorflow"
        series = _at(_NGC[framework], release) if release and "tf1" not in tag else ""
        _add_framework(found, framework, series and f"{series}.0", _WITH_TORCH | _WITH_NGC)
        hints["flavor"] = "devel"
        found.left.append(
            f"{where}: NVIDIA's own build of {framework}, and the packages that the code does not import"
        )
    elif name == "nvidia/jax":
        found.add("packages", f"jax[cuda{max(_at(_NGC['cuda'], release) if release else '', '12')}]")
        found.add("packages", *_imported(found, {it: it for it in ("flax", "optax")}))
    elif not is_plain(image):
        if torch := re.search(r"(?:torch|\bth)[-_:]?([12]\.\d+(\.\d+)?)", f"{name}:{tag}"):
            _add_framework(found, "torch", torch[1], _WITH_TORCH)
        found.left.append(f"{where}: whatever else the base {image or 'of an empty ARG'} holds")
    found.installs_unseen |= not (is_plain(image) or name in ("pytorch/pytorch", "tensorflow/tensorflow"))
    found.hints |= {key: value for key, value in hints.items() if value}


def _at(table: str, release: str) -> str:
    rows = [row.split("=") for row in table.split()]
    return next((value for first, value in reversed(rows) if Version(first) <= Version(release)), "")


def _add_framework(found: Findings, name: str, version: str, companions: dict[str, str]) -> None:
    found.add("packages", name, "numpy", *_imported(found, companions))
    if version:
        found.preferred[name] = version


def _imported(found: Findings, packages: dict[str, str]) -> list[str]:
    modules = imported_modules(found)
    return [package for module, package in packages.items() if modules[module]]
