"""Reads conda's environment.yml."""

import re

from imgbuild.project.cog import read_cog as read_cog
from imgbuild.project.dockerfiles import add_pip_install
from imgbuild.project.findings import Findings
from imgbuild.spec.credentials import masked

# conda-forge's and the pytorch channel's names, where PyPI's differ.
_ON_PYPI = {
    "pytorch": "torch",
    "pytorch-gpu": "torch",
    "torchtriton": "triton",
    "pyg": "torch-geometric",
    "pytorch_geometric": "torch-geometric",
    "pytorch-scatter": "torch-scatter",
    "opencv": "opencv-python-headless",
    "py-opencv": "opencv-python-headless",
    "matplotlib-base": "matplotlib",
    "pytables": "tables",
    "pysoundfile": "soundfile",
    "python-graphviz": "graphviz",
    "msgpack-python": "msgpack",
    "tensorflow-gpu": "tensorflow",
}
_ON_APT = {"ffmpeg", "git", "git-lfs", "curl", "wget", "sox", "make", "graphviz"}
_CUDA = ("pytorch-cuda", "cudatoolkit", "cuda-version", "cuda", "cuda-toolkit")
# The image has its own of these, or each wheel does.
_NOT_NEEDED = re.compile(
    r"_.*|lib(?!rosa).*|(cuda|mkl|xorg)[-_].*|.*(_linux-64|-mutex|openmp)|pip|mkl|blas|nccl|numpy-base|python_abi"
    r"|ca-certificates|openssl|zlib|bzip2|xz|zstd|ncurses|readline|sqlite|tk"
)


def read_conda(found: Findings, name: str) -> None:
    document = found.yaml_of(name)
    for entry in document.get("dependencies") or ():
        if isinstance(entry, dict):
            _add_pip_lines(found, entry.get("pip") or [], name)
        elif match := re.fullmatch(
            r"(?:\S+::)?([\w.-]+)\s*([<>=!~]*\s*[^\s=]*(?:,\S+)*)[\s=]*(\S*)", entry.strip()
        ):
            _add_conda_package(found, name, *match.groups())
        else:
            found.left.append(f"{name}: {masked(entry)}")
    for variable, value in (document.get("variables") or {}).items():
        found.set_variable("env", variable, value, name)


def _add_conda_package(found: Findings, where: str, name: str, limit: str, build: str) -> None:
    version = limit.lstrip("<>=!~ ")
    is_exact = bool(version) and not re.match(r"[<>!~]", limit)
    if name == "python" or name in _CUDA or name == "cudnn":
        key = "cuda" if name in _CUDA else name
        found.keys |= (
            {key: version.partition(".")[0] if key == "cudnn" else _minor(version)} if is_exact else {}
        )
    elif name in _ON_APT:
        found.add_apt(name)
    elif _NOT_NEEDED.fullmatch(name):
        return
    elif build and not re.search(r"py|cuda|\*", build):
        found.left.append(f"{where}: {name}, which is no Python package")
    else:
        # To conda, =1.2 means 1.2.*.
        star = "" if limit.startswith("==") or version.endswith("*") or build else ".*"
        found.add(
            "packages",
            _ON_PYPI.get(name, name) + (f"=={version}{star}" if is_exact else limit.replace(" ", "")),
        )


def _add_pip_lines(found: Findings, lines: list[str], where: str) -> None:
    options = [word for line in lines if line.startswith("-") for word in line.split()]
    plain = [re.sub(r"^file:(?!/)", "", line) for line in lines if not line.startswith("-")]
    if any(option.endswith(("index-url", "-i")) for option in options):
        # Such a line is for all packages, and most of them are on the default index too.
        special = [line for line in plain if "+" in line and "://" not in line]
        add_pip_install(found, [*options, *special], where)
        options = []
    add_pip_install(found, [*(word.removeprefix("file:") for word in options), *plain], where)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2]).removesuffix(".*")
