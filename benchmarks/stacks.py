"""What is built: the flagship stack, and a tiny one for checking the benchmark itself."""

import hashlib
import random
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from isal import isal_zlib

from imgbuild.image.wheels import encode_hash

Keys = dict[str, Any]

ADDED = "humanize==4.9.0"
OTHER_BASE = "debian:trixie-slim"
LEAST: Keys = {"python": "3.11", "cuda": "12.1", "cudnn": "none", "libraries": ["cudart"]}
"""What a spec of synthetic wheels stands on."""
_PRODUCT = "import torch; assert (torch.ones(64, 64) @ torch.ones(64, 64)).sum() == 64**3"


@dataclass(frozen=True)
class Stack:
    title: str
    spec: Keys
    module: str
    """Every contender's image must be able to import this."""
    result: str
    """The code that gives a first result."""
    cold_factors: dict[str, float]
    """How many times as fast as each Dockerfile's image that should come."""
    parent: Keys
    child_packages: list[str]
    large_bytes: int
    files: int
    specs: int
    catalog: dict[str, Keys] | None
    """None is the shipped catalog."""
    edited: Keys
    copied_files: int


FLAGSHIP = Stack(
    title="torch 2.3.1 with ctranslate2 4.4.0",
    spec={"python": "3.11", "packages": ["torch==2.3.1", "ctranslate2==4.4.0"]},
    module="torch, ctranslate2",
    result=_PRODUCT,
    cold_factors={"Dockerfile, gzip": 2, "Dockerfile, zstd": 1},
    parent={
        "python": "3.11",
        "cuda": "12.1.1",
        "cudnn": "8.9.2.26",
        "packages": ["nvidia-nccl-cu12==2.20.5"],
    },
    child_packages=["torch==2.3.1"],
    large_bytes=10_000_000_000,
    files=3000,
    specs=20,
    catalog=None,
    edited={"extends": "cu121-cudnn8-whisper"},
    copied_files=50_000,
)

TINY = Stack(
    title="a tiny stack, whose times mean nothing",
    spec={**LEAST, "packages": ["jinja2==3.1.4"]},
    module="jinja2",
    result="import jinja2; assert jinja2.Template('{{ 1 + 1 }}').render() == '2'",
    cold_factors={},
    parent=LEAST,
    edited=LEAST,
    copied_files=500,
    child_packages=["jinja2==3.1.4"],
    large_bytes=40_000_000,
    files=20,
    specs=2,
    catalog={"runtime": LEAST, "templates": {"extends": "runtime", "packages": ["jinja2==3.1.4"]}},
)


def catalog_stack(name: str) -> Stack:
    """With no GPU, vLLM gets no further than the import of its engine."""
    result = (
        f"from vllm import LLM; {_PRODUCT}" if "vllm" in name else _PRODUCT if "torch" in name else "pass"
    )
    factors = {"Dockerfile, zstd": 1.0}
    return replace(
        FLAGSHIP, title=name, spec={"extends": name}, module="sys", result=result, cold_factors=factors
    )


def large_wheel(folder: Path, name: str, size: int) -> Path:
    """One file of `size` bytes, which compresses by half as NVIDIA's libraries do."""
    block = random.Random(name).randbytes(500_000) + bytes(500_000)
    # zlib would take minutes over this.
    with mock.patch.object(zipfile, "zlib", isal_zlib):
        return _write_wheel(folder, name, {f"{name}/data.bin": [block] * (size // len(block))})


def many_file_wheel(folder: Path, name: str, count: int) -> Path:
    def module(number: int) -> bytes:
        return "".join(f"def f{line}(x):\n    return x * {number} + {line}\n" for line in range(40)).encode()

    return _write_wheel(folder, name, {f"{name}/p{n // 50}/m{n}.py": [module(n)] for n in range(count)})


def _write_wheel(folder: Path, name: str, files: Mapping[str, Iterable[bytes]]) -> Path:
    info = f"{name}-1.0.dist-info"
    metadata = {
        f"{info}/METADATA": [f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n".encode()],
        f"{info}/WHEEL": [b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"],
    }
    wheel, rows = folder / f"{name}-1.0-py3-none-any.whl", []
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path, chunks in {**files, **metadata}.items():
            sha, size = hashlib.sha256(), 0
            with archive.open(path, "w", force_zip64=True) as stream:
                for chunk in chunks:
                    sha.update(chunk)
                    size += stream.write(chunk)
            rows.append(f"{path},sha256={encode_hash(sha.digest())},{size}\n")
        archive.writestr(f"{info}/RECORD", "".join(rows) + f"{info}/RECORD,,\n")
    return wheel
