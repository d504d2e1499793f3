"""Stands in front of the compilers, so that they build for the image's hosts and not for this machine.

Usage: compilers.py SETTINGS PROGRAM ARGUMENT...

Many packages fix their list of architectures, or ask for the `native` one, and have no variable for it.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shlex
import shutil
import sys
from pathlib import Path

from job import Job

NVCC = Path("/usr/local/cuda/bin/nvcc")
_ANY_HOST = {
    # x86-64-v3, in words that GCC 9 knows too. Servers have had it since 2013.
    "x86_64": ["-march=x86-64", "-mavx2", "-mfma", "-mf16c", "-mbmi2"],
    "aarch64": ["-march=armv8.2-a"],
}
_GENCODE = ("-gencode", "--generate-code")
_ARCH = ("-arch", "--gpu-architecture")
# With these nvcc takes one architecture only, or the caller has said exactly what it wants.
_HANDS_OFF = re.compile(r"--?(ptx|cubin|E|preprocess|code|gpu-code|optf|options-file|version|V)(=.*)?")


def install_wrappers(job: Job, folder: Path, path: str) -> None:
    folder.mkdir(exist_ok=True)
    programs = {folder / name: shutil.which(name, path=path) for name in _names()}
    if NVCC.exists():
        # Builds call it by this path, and it finds the toolkit from the folder that it is in.
        programs[NVCC] = str(NVCC.rename(NVCC.with_name("nvcc.real")))
    settings = json.dumps({"gpus": job.gpus, "flags": job.flags})
    for wrapper, program in programs.items():
        if program:
            words = [sys.executable, "-ESB", __file__, settings, program]
            wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            wrapper.chmod(0o755)


def _names() -> list[str]:
    return [
        "cc",
        "c++",
        *(f"{start}{it}" for start in ("", f"{platform.machine()}-linux-gnu-") for it in ("gcc", "g++")),
    ]


def for_any_host(arguments: list[str], flags: dict[str, str]) -> list[str]:
    result = []
    for word in arguments:
        if word in ("-march=native", "-mcpu=native"):
            result += _ANY_HOST[platform.machine()]
        elif word != "-mtune=native":
            result.append(flags.get(word, word))
    return result


def for_gpus(arguments: list[str], gpus: list[int]) -> list[str]:
    """Drop the architectures that none of `gpus` needs, and name those where the package names none.

    None is added to a package's own list, since its kernels may not work on it.
    """
    if not gpus or any(map(_HANDS_OFF.fullmatch, arguments)):
        return arguments
    rest, listed, single = [], [], []
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        if option in _GENCODE:
            listed.append(value if equals else next(words, ""))
        elif option in _ARCH:
            single.append(value if equals else next(words, ""))
        else:
            rest.append(word)
    single = [it for it in single if it not in ("native", "all", "all-major")]
    if not listed and not single:
        listed = [f"arch=compute_{gpu},code=sm_{gpu}" for gpu in gpus]
    needed = {each for gpu in gpus for each in _best(listed, gpu)}
    kept = [it for it in listed if it in needed] or listed
    return [*rest, *(f"-arch={it}" for it in single), *(f"-gencode={it}" for it in kept)]


def _best(listed: list[str], gpu: int) -> list[str]:
    """Return the entries with the nearest machine code for a GPU, or else the nearest PTX."""

    def fit(entry: str) -> tuple[bool, int]:
        codes = re.findall(r"(sm|compute)_(\d+)([af]?)", entry.partition("code=")[2])
        return max(
            (
                (kind == "sm", int(number))
                for kind, number, suffix in codes
                if int(number) == gpu
                or (int(number) < gpu and suffix != "a" and (kind != "sm" or int(number) // 10 == gpu // 10))
            ),
            default=(False, 0),
        )

    best = max(map(fit, listed), default=(False, 0))
    return [entry for entry in listed if best[1] and fit(entry) == best]


if __name__ == "__main__":
    told, real, given = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3:]
    given = for_gpus(given, told["gpus"]) if real.endswith("nvcc.real") else given
    os.execv(real, [real, *for_any_host(given, told["flags"])])
