"""Runs a script that packs what it wrote as a layer. Engines export only whole images."""

import io
import tarfile
from collections.abc import Sequence

from imgbuild.assembly.workspace import Workspace
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine import Run, layer_from_container
from imgbuild.layers.venv import PYTHON
from imgbuild.oci import Layer
from imgbuild.recipe.folders import Files

_FOLDER = ".imgbuild-wiring"


def run_script(work: Workspace, reference: str, title: str, files: Files, arguments: Sequence[str]) -> Layer:
    """Run a script in an image of the engine's. `arguments` are paths among `files`, the script's first."""
    with scratch_dir() as folder:
        with tarfile.open(folder / "files.tar", "w") as archive:
            for path, content in files.items():
                assert isinstance(content, bytes)
                member = tarfile.TarInfo(f"{_FOLDER}/{path}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        result = f"/{_FOLDER}/layer.tar"
        command = [PYTHON, "-BE", *(f"/{_FOLDER}/{path}" for path in arguments), result]
        run = Run(command, send=folder / "files.tar")
        return layer_from_container(work.engine, work.store, reference, run, result, title.lower())
