"""Runs an image from a folder into which its layers are unpacked, so that no engine has to load it."""

import json
import os
import secrets
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from imgbuild.context import Context
from imgbuild.engine.embedded import embedded_podman
from imgbuild.engine.model import Sandbox
from imgbuild.engine.podman import Podman, Rootfs
from imgbuild.errors import SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.cache import disk_full
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import DamagedLayer
from imgbuild.oci.unpacked import Unpacked


class RootFolder:
    """It follows each image that a build runs something in. It is made on first use, and goes with `held`."""

    def __init__(self, context: Context, held: ExitStack, *, gpus: bool = True) -> None:
        self._store, self._context, self._held = context.store, context, held
        self._wants_gpus = gpus
        self._root: Path | None = None
        self._stacked: tuple[Layer, ...] = ()
        self._gave_up = False

    @property
    def unpacked(self) -> Unpacked | None:
        """Where splicing may leave a layer's files for this folder."""
        return self._unpacked if self._podman and not self._gave_up else None

    def showing(self, image: Image) -> Sandbox | None:
        """Unpack what the folder lacks of an image. None means that only an engine can run it."""
        if not self._podman or self._gave_up:
            return None
        stacked, self._stacked = self._stacked, ()
        if not (self._root and stacked and image.layers[: len(stacked)] == stacked):
            self._root, stacked = self._unpacked.new_folder(), ()
            self._root.mkdir()
            self._root.chmod(0o755)
        if failure := self._apply(self._podman, self._root, image.layers[len(stacked) :]):
            if not self._store.verify(image):
                raise DamagedLayer
            if "No space left" in failure or "quota exceeded" in failure:
                raise disk_full(self._root)
            self._gave_up = True
            _give_up(f"its layers cannot be unpacked without one: {failure}")
            return None
        self._stacked = image.layers
        return Rootfs(self._podman, self._root, image)

    def _apply(self, podman: Podman, root: Path, layers: tuple[Layer, ...]) -> str | None:
        if not layers:
            return None
        jobs, size = [], 0
        for layer in layers:
            if ready := self._unpacked.take(layer):
                jobs.append({"folder": str(ready.root)})
            else:
                blob, size = self._store.path(layer.blob.digest), size + layer.blob.size
                jobs.append({"folder": str(self._unpacked.new_folder()), "blob": str(blob)})
        self._unpacked.other_bytes += sum(layer.blob.size for layer in layers)
        listing = root.with_name(f"{secrets.token_hex(4)}.json")
        listing.write_text(json.dumps(jobs))
        command = [*podman.as_root(), sys.executable, "-P", "-m", "imgbuild.image.applying", str(root)]
        title = f"Stacking {len(layers)} layer{'s' * (len(layers) > 1)}"
        with progress.step(f"{title} ({progress.format_size(size)} to unpack)"), listing.open("rb") as stdin:
            env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            result = process.run(command, stdin=stdin, env=env)
        return result.stderr.strip().rpartition("\n")[2] or "it was killed" if result.status else None

    @cached_property
    def _unpacked(self) -> Unpacked:
        """Some files belong to subordinate IDs."""
        assert self._podman
        return Unpacked(self._held, self._podman.as_root())

    @cached_property
    def _podman(self) -> Podman | None:
        return podman_aside(self._context, gpus=self._wants_gpus, builds=False)


def podman_aside(context: Context, *, gpus: bool, builds: bool) -> Podman | None:
    """Find a local Podman to run an image that is to stay out of the engine, or say why there is none.

    If it `builds`, it must load the image, and only the embedded one does that without unpacking it.
    """
    engine = context.engine_if_present()
    if isinstance(engine, Podman) and (engine.embedded or (engine.is_local and not builds)):
        podman = engine
    else:
        try:
            podman = embedded_podman(offline=context.offline)
        except SurroundingsError as error:
            if engine is None:
                raise
            _give_up(error.message)
            return None
    if set(":,") & set(str(context.store.root.resolve())):
        _give_up("Podman cannot mount a path with a colon or a comma")
    elif builds and podman.single_id and engine not in (None, podman):
        _give_up("without subordinate IDs, the embedded Podman would give every file of the steps to root")
    elif gpus and engine and engine.has_gpu() and not podman.has_gpu():
        _give_up(f"only {engine.describe()} can give a container the GPU")
    else:
        return podman
    return None


def _give_up(reason: str) -> None:
    progress.say(f"The image goes into the engine until its probes end, since {reason}")
