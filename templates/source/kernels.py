"""Holds a built wheel to its GPUs, since a build that finds no GPU often leaves the kernels out."""

import re
import sys
import zipfile
from collections import Counter
from pathlib import Path

from job import NO_KERNELS, Failure, Job

sys.path.append("/usr/local/bin/imgbuild-check")

from imgbuild.check.elf import UNSUPPORTED, Container, is_native, read_containers, read_elf, verdict

_COMPILES_LATER = re.compile(
    rb"cpp_extension import .*\bload|cpp_extension\.load|load_inline|RawKernel|RawModule|SourceModule|nvrtc"
)


def check_kernels(job: Job, wheel: Path, folder: Path) -> None:
    containers: Counter[Container] = Counter()
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        for name in names:
            with archive.open(name) as stream:
                is_elf = stream.read(4) == b"\x7fELF"
            if is_elf and is_native(path := archive.extract(name, folder)):
                containers += read_containers(read_elf(path))
        if not containers and any(name.endswith(".cu") for name in names):
            scripts = (archive.read(name) for name in names if name.endswith(".py"))
            if any(map(_COMPILES_LATER.search, scripts)):
                print("warning: it has no GPU code yet, and compiles its kernels when it runs")
                return

    wanted = job.required_gpus or job.gpus
    lacking = [gpu for gpu in wanted if not containers or verdict(containers, gpu) == UNSUPPORTED]
    codes = {f"{'compute' if it.is_ptx else 'sm'}_{it.sm}{it.suffix}" for each in containers for it in each}
    has = f"code only for {', '.join(sorted(codes))}" if codes else "no GPU code at all"
    text = f"its wheel has {has}, and so none for {', '.join(f'sm_{gpu}' for gpu in lacking)}"
    if lacking == wanted or (lacking and job.required_gpus):
        raise Failure(NO_KERNELS, f"it has CUDA sources, but {text}")
    print(f"warning: {text}" if lacking else f"has code for {', '.join(sorted(codes))}")
