"""Podman on a folder that holds an image's files. Each container gets an overlay of its own on it."""

import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.engine.model import ImageInfo, Outcome, Run
from imgbuild.engine.podman import Podman
from imgbuild.host.cache import scratch_dir
from imgbuild.host.files import atomic_file
from imgbuild.oci.model import Image


@dataclass(frozen=True)
class Rootfs:
    """A `Sandbox` for one image, whatever reference it is given."""

    podman: Podman
    folder: Path
    image: Image

    def describe(self) -> str:
        return self.podman.describe()

    def cli(self) -> list[str]:
        return self.podman.cli()

    def native_platform(self) -> str:
        return self.podman.native_platform()

    def has_gpu(self) -> bool:
        return self.podman.has_gpu()

    def inspect(self, reference: str) -> ImageInfo:
        image, diff_ids = self.image, tuple(layer.diff_id for layer in self.image.layers)
        return ImageInfo(image.id, image.id, image.platform, image.settings.get("config") or {}, diff_ids)

    def run(self, reference: str, run: Run) -> Outcome:
        """Podman drops such an overlay whenever the container stops, so what is sent is mounted instead.

        `receive` must therefore lie in a folder that was sent.
        """
        config = self.inspect(reference).config
        settings = ("container=podman", *(config.get("Env") or ()))
        env = dict(entry.partition("=")[::2] for entry in settings) | dict(run.env)
        options = ["--security-opt=label=disable", f"--workdir={config.get('WorkingDir') or '/'}"]
        with scratch_dir() as parcel:
            if run.send:
                _unpack(run.send, parcel)
            options += [f"--volume={path}:/{path.name}" for path in parcel.iterdir()]
            bare = replace(run, env=env, user=run.user or config.get("User"), send=None, receive=None)
            outcome = self.podman.run_on_folder(self.folder, bare, options)
            if run.receive and outcome.status == 0:
                result = parcel / run.receive[0].lstrip("/")
                with atomic_file(run.receive[1]) as stream, tarfile.open(fileobj=stream, mode="w") as tar:
                    tar.add(result, result.name)
        return outcome


def _unpack(parcel: Path, folder: Path) -> None:
    """Unpack a tar that imgbuild wrote, for any user in the container to read."""
    with tarfile.open(parcel) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)
    for path in folder.glob("*/**"):
        path.chmod(0o755)
