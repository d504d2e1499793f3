"""Runs a script that packs what it wrote as a layer. Engines export only whole images."""

import io
import tarfile
from collections.abc import Sequence
from pathlib import Path

from imgbuild import progress
from imgbuild.assembly.workspace import Workspace
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine import Run
from imgbuild.engine.jobs import layer_and_output
from imgbuild.layers.venv import PYTHON
from imgbuild.oci import Image, Layer
from imgbuild.recipe.folders import Files

_FOLDER = ".imgbuild-wiring"


def run_script(
    work: Workspace, image: Image, title: str, files: Files, arguments: Sequence[str]
) -> tuple[Layer, str]:
    """Run a script in an image. `arguments` are paths among `files`, the script's first."""
    sandbox, reference = work.sandbox(image)
    with progress.step(title), scratch_dir() as folder:
        write_parcel(folder / "files.tar", _FOLDER, files)
        result = f"/{_FOLDER}/layer.tar"
        command = [PYTHON, "-BE", *(f"/{_FOLDER}/{path}" for path in arguments), result]
        run = Run(command, send=folder / "files.tar")
        return layer_and_output(sandbox, work.store, reference, run, result, title.lower())


def write_parcel(tar: Path, folder: str, files: Files) -> None:
    """Write the tar that puts files into a folder at a container's root."""
    with tarfile.open(tar, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
                member.size = stream.seek(0, io.SEEK_END)
                stream.seek(0)
                archive.addfile(member, stream)
