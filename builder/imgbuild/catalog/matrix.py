"""Which images CI should build, and on which runners it should probe them."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import imgbuild
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.nvidia.gpus import gpu_architecture
from imgbuild.oci.model import Json
from imgbuild.paths import shipped
from imgbuild.recipe.claims import claimed_gpus
from imgbuild.solve import ensure_lock
from imgbuild.spec.model import Spec

_RUNNER_ARCHITECTURES = {"amd64": "x64", "arm64": "arm64"}


def ci_matrix(specs: Sequence[Spec], changed_since: str | None = None, runners: Sequence[str] = ()) -> Json:
    """List the images to build, in the shape of a GitHub Actions `strategy.matrix`.

    `runners` names the GPUs that there are runners for. An image with no `tested_on` gets one that it serves.
    """
    # For a branch's first push GitHub names a revision of zeros.
    if changed_since and changed_since.strip("0"):
        changed = _changed_files(changed_since)
        specs = [
            spec
            for spec in specs
            if any(file.is_relative_to(path) for path in _inputs(spec) for file in changed)
        ]
    return {"include": [_entry(spec, list(map(gpu_architecture, runners))) for spec in specs]}


def _entry(spec: Spec, offered: Sequence[str]) -> Json:
    architectures = list(dict.fromkeys(map(gpu_architecture, spec.tested_on)))
    runners = [
        ["self-hosted", _RUNNER_ARCHITECTURES[platform.split("/")[1]], "gpu", *wanted]
        for platform in spec.platforms
        for wanted in [[architecture] for architecture in architectures] or [_served(spec, platform, offered)]
    ]
    return {
        "name": spec.name,
        "platforms": list(spec.platforms),
        "tested_on": architectures,
        "runners": runners,
    }


def _served(spec: Spec, platform: str, offered: Sequence[str]) -> list[str]:
    if not offered:
        return []
    claimed = claimed_gpus(ensure_lock(spec, locked=True).platforms[platform])
    # With none, the job waits for a runner that could prove the image.
    return [next((it for it in offered if it in claimed), claimed[-1] if claimed else offered[0])]


def _inputs(spec: Spec) -> Iterator[Path]:
    """Return the files and folders whose change can change the image."""
    paths = [spec.path, spec.lock_path, shipped("templates"), Path(imgbuild.__file__).parent]
    paths += [package.wheel or package.origin.file for package in spec.packages]
    paths += spec.requirement_files
    paths += [it.address.path for it in spec.packages if it.address and it.address.start]
    paths += [copy.source for copy in spec.copy]
    if spec.template:
        paths.append(spec.template)
    yield from (path.resolve() for path in paths)
    if spec.parent:
        yield from _inputs(spec.parent)


def _changed_files(revision: str) -> list[Path]:
    """List the files that differ between `revision` and the working tree, untracked ones included."""
    root = Path(_git("rev-parse", "--show-toplevel").rstrip("\n"))
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    names = _git("-C", str(root), "diff", "--name-only", "--no-renames", "-z", commit, "--")
    names += _git("-C", str(root), "ls-files", "--others", "--exclude-standard", "-z")
    return [(root / name).resolve() for name in names.split("\0") if name]


def _git(*arguments: str) -> str:
    try:
        result = subprocess.run(["git", *arguments], capture_output=True)
    except FileNotFoundError:
        raise SurroundingsError("--changed-since needs git", "Install it.") from None
    if result.returncode:
        raise BadInput(
            f"cannot compare with that revision: git says {os.fsdecode(result.stderr).strip()!r}",
            "Run this in a git repository that has the revision; in CI, fetch the whole history.",
        )
    return os.fsdecode(result.stdout)
