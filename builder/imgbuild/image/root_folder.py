"""Runs an image from a folder into which its layers are unpacked, so that no engine has to load it."""

import json
import os
import secrets
import sys
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from imgbuild.context import Context
from imgbuild.engine.embedded import embedded_podman
from imgbuild.engine.model import Sandbox
from imgbuild.engine.podman import Podman, Rootfs
from imgbuild.errors import SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.cache import disk_full, scratch_dir
from imgbuild.host.tasks import run_tasks
from imgbuild.image.splice import SITE_PACKAGES, Unpacked
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import DamagedLayer

_REMOVERS = 8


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
            self._give_up(f"its layers cannot be unpacked without one: {failure}")
            return None
        self._stacked = image.layers
        return Rootfs(self._podman, self._root, image)

    def _apply(self, podman: Podman, root: Path, layers: tuple[Layer, ...]) -> str | None:
        if not layers:
            return None
        jobs, size = [], 0
        for layer in layers:
            if ready := self._unpacked.take(layer):
                jobs.append({"folder": str(ready)})
            else:
                blob, size = self._store.path(layer.blob.digest), size + layer.blob.size
                jobs.append({"folder": str(self._unpacked.new_folder()), "blob": str(blob)})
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
        home = self._held.enter_context(scratch_dir())
        # The files must inherit neither a group nor an access list from a shared cache.
        os.chown(home, -1, os.getegid())
        home.chmod(0o700)
        with suppress(OSError):
            os.removexattr(home, "system.posix_acl_default")
        assert self._podman
        self._held.callback(self._remove, self._podman, home)
        return Unpacked(home)

    def _remove(self, podman: Podman, home: Path) -> None:
        """Remove the files as a container's root, since some belong to subordinate IDs.

        Removing waits for the disk more than for a core, so the packages go side by side.
        """
        packages = [
            str(it)
            for it in home.glob(f"*{SITE_PACKAGES}/*")
            if it.parent.resolve().is_relative_to(home.resolve())
        ]
        shares = [share for number in range(_REMOVERS) if (share := packages[number::_REMOVERS])]
        command = [*podman.as_root(), "rm", "-rf", "--"]
        run_tasks(lambda share: process.run([*command, *share]), shares, _REMOVERS, patience=None)
        process.run([*command, str(home)])

    @cached_property
    def _podman(self) -> Podman | None:
        engine = self._context.engine_if_present()
        try:
            is_local = isinstance(engine, Podman) and engine.is_local
            podman = (
                engine
                if isinstance(engine, Podman) and is_local
                else embedded_podman(offline=self._context.offline)
            )
        except SurroundingsError as error:
            if engine is None:
                raise
            self._give_up(error.message)
            return None
        if set(":,") & set(str(self._store.root.resolve())):
            self._give_up("Podman cannot mount a path with a colon or a comma")
        elif self._wants_gpus and engine and engine.has_gpu() and not podman.has_gpu():
            self._give_up(f"only {engine.describe()} can give a container the GPU")
        return podman

    def _give_up(self, reason: str) -> None:
        self._gave_up = True
        progress.say(f"The image goes into the engine until its probes end, since {reason}")
