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
import sysconfig
from pathlib import Path
from typing import Sequence

from job import Job

NVCC = Path("/usr/local/cuda/bin/nvcc")
_ANY_HOST = {
    # x86-64-v3, in words that GCC 9 knows too. Servers have had it since 2013.
    "x86_64": ["-march=x86-64", "-mavx2", "-mfma", "-mf16c", "-mbmi2"],
    "aarch64": ["-march=armv8.2-a"],
}
_DRAFTS = {"0x": "11", "1y": "14", "1z": "17", "2a": "20", "2b": "23"}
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
    settings = json.dumps(
        {"gpus": job.gpus, "required": job.required_gpus, "flags": job.flags, "standard": _torchs_standard()}
    )
    for wrapper, program in programs.items():
        if program:
            words = [sys.executable, "-ESB", __file__, settings, program]
            wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            wrapper.chmod(0o755)


def _torchs_standard() -> int:
    """Return the C++ that torch's headers need, as 17. torch asks for it only if a package asks for none."""
    path = Path(sysconfig.get_path("purelib"), "torch/utils/cpp_extension.py")
    return max(
        map(int, re.findall(r"-std=c\+\+(\d\d)", path.read_text("utf-8") if path.exists() else "")), default=0
    )


def for_torch(arguments: list[str], standard: int) -> list[str]:
    """Raise the C++ standard of a file that is compiled against torch."""
    if not any("/torch/include" in word or word.endswith(".rsp") for word in arguments):
        return arguments

    def raised(word: str) -> str:
        match = re.fullmatch(r"((?:--?std=)?(?:c|gnu)\+\+)(\w\w)", word)
        return f"{match[1]}{standard}" if match and _DRAFTS.get(match[2], match[2]) < str(standard) else word

    return list(map(raised, arguments))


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


def for_gpus(arguments: list[str], gpus: list[int], required: Sequence[int] = ()) -> list[str]:
    """Drop the architectures that none of `gpus` needs, and name those where the package names none.

    Its kernels may not work on a GPU that its own list lacks. So that gains only those which are `required`,
    and newer than one that it has.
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
    own = [int(it) for it in re.findall(r"_(\d+)\b", " ".join([*listed, *single]))]
    served = [*listed, *(f"code=[{it},{it.replace('sm', 'compute')}]" for it in single)]
    newer = (gpu for gpu in required if own and gpu > min(own) and not _best(served, gpu))
    listed += [f"arch=compute_{gpu},code=sm_{gpu}" for gpu in newer]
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
    given = for_gpus(given, told["gpus"], told["required"]) if real.endswith("nvcc.real") else given
    os.execv(real, [real, *for_any_host(for_torch(given, told["standard"]), told["flags"])])
