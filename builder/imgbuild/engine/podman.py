"""Podman, through its command line: the user's, local or remote, or the embedded one."""

import json
import os
import re
import resource
import subprocess
import tarfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path

from imgbuild.engine import archive, gpus
from imgbuild.engine.attaching import RunOptions, podman_environment, podman_network
from imgbuild.engine.driver import Client, Driver, beyond_chains, image_info, send_lacking, unpacking
from imgbuild.engine.failures import engine_error
from imgbuild.engine.jobs import temporary_tag
from imgbuild.engine.model import Build, ImageInfo, Run, Work
from imgbuild.engine.storage import Storage
from imgbuild.errors import SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.cache import cache_in_use, scratch_dir, secret_dir
from imgbuild.host.files import Json, canonical_json
from imgbuild.host.process import Outcome
from imgbuild.host.tasks import CORES, run_tasks
from imgbuild.oci.compression import in_gzip
from imgbuild.oci.model import (
    CONFIG,
    DOCKER_CONFIG,
    DOCKER_MANIFEST,
    MANIFEST,
    Image,
    Layer,
    blob_name,
    layout_files,
)
from imgbuild.oci.reading import confined_to
from imgbuild.oci.store import Store
from imgbuild.oci.tars import GZIP_TYPES, TAR_TYPES, tree_entries, write_tar
from imgbuild.oci.unpacked import CAN_DESCRIBE, Unpacked

_PATIENCE = 60
_LITTLE = 1_000_000
_WORTH_MOVING = 16_000_000
_LAYOUT_NAME = re.compile(r"localhost(/[a-z0-9]+([-.][a-z0-9]+)*)+:latest")
# Linux allows 128 kB. Only a CA bundle is larger, and that is no secret.
_LARGEST_VARIABLE = 100_000


class Podman(Driver):
    name = "podman"
    reads_zstd = True

    def __init__(self, program: Path, *, storage: Storage | None = None, single_id: bool = False) -> None:
        """`storage` is given for the embedded one."""
        version = _version(program)
        self.embedded, self._storage = storage is not None, storage
        self.is_local = not version.get("Server")
        self.single_id = single_id
        self._loaded: list[ImageInfo] = []
        """The image that a local Podman was given last. It serves only to count the next one's new layers."""
        self._version = version["Client" if self.is_local else "Server"]
        super().__init__(str(program.absolute()), Client(is_podman=True, is_local=self.is_local))

    def describe(self) -> str:
        kind = " (embedded)" if self.embedded else "" if self.is_local else " (remote)"
        return f"Podman {self._version['Version']}{kind}"

    def native_platform(self) -> str:
        return str(self._version["OsArch"])

    def cli(self) -> list[str]:
        return [self._program if self.embedded else "podman"]

    def build(self, build: Build) -> None:
        with _scratch(confidential=build.confidential) as (scratch, env):
            if not self.is_local:
                self._build(build, env)
                return
            # Podman copies a secret file into its storage, but a secret variable only into TMPDIR.
            files, options = dict(build.secrets), self._limits()
            for number, (name, path) in enumerate(build.secrets.items()):
                if build.confidential and path.stat().st_size < _LARGEST_VARIABLE:
                    env[f"IMGBUILD_SECRET_{number}"] = os.fsdecode(files.pop(name).read_bytes())
                    options.append(f"--secret=id={name},env=IMGBUILD_SECRET_{number}")
            self._build(replace(build, secrets=files), env, options, scratch)

    def load(self, store: Store, image: Image, tag: str, unpacked: Unpacked | None = None) -> None:
        last = self._look(tag)
        if last and last.id == image.id:
            return
        if self._look(image.id):
            self._tag(image.id, tag)
        else:
            # Mostly one of these has all but a little, and the others need no listing.
            lacking = beyond_chains(image, [last, *self._loaded])
            if _size(lacking) > _LITTLE:
                lacking = beyond_chains(image, self._images())
            image = _with_its_healthcheck(store, image)
            if not self.is_local:
                send_lacking(image, lacking, partial(self._send, store, image, tag))
                self._tag(image.id, tag)
            else:
                with unpacking("Podman", lacking, counted=False), ExitStack() as held:
                    if self._storage and CAN_DESCRIBE and _size(lacking) >= _WORTH_MOVING:
                        self._move_in(self._storage, store, image, unpacked or Unpacked(held), held)
                    self._pull_layout(store, image, tag)
                diff_ids = tuple(layer.diff_id for layer in image.layers)
                self._loaded = [ImageInfo(image.id, image.id, image.platform, {}, diff_ids)]
        self._drop_replaced(tag, last)

    def _move_in(
        self, storage: Storage, store: Store, image: Image, unpacked: Unpacked, held: ExitStack
    ) -> None:
        """Put each long run of wheels' layers into the storage, and have Podman pull what lies between."""
        layers = image.layers
        lacking = range(max(storage.held(layers), 1), len(layers))
        runs = [
            list(run) for is_ours, run in groupby(lacking, lambda n: confined_to(store, layers[n])) if is_ours
        ]
        runs = [run for run in runs if _size(layers[n] for n in run) >= _WORTH_MOVING]
        if not runs or not storage.is_on_the_disk_of(store.root):
            return
        packed = sorted((layers[n] for run in runs for n in run), key=lambda it: -it.blob.size)
        run_tasks(
            partial(unpacked.unpack, store), [it for it in packed if it not in unpacked], CORES, patience=None
        )

        def pull(count: int) -> None:
            first = store.put_image(
                {key: image.settings[key] for key in ("os", "architecture")}, layers[:count]
            )
            self._pull_layout(store, first, held.enter_context(temporary_tag(self)))

        for run in runs:
            if trees := list(takewhile(bool, (unpacked.take(layers[n]) for n in run))):
                if storage.held(layers) < run[0]:
                    pull(run[0])
                # If this fails, as across two mounts, the pull unpacks them.
                with suppress(OSError):
                    storage.add(layers[: run[0] + len(trees)], list(filter(None, trees)))
                # Without an image, nothing would remove them after an interruption.
                pull(run[0] + len(trees))

    def _pull_layout(self, store: Store, image: Image, tag: str) -> None:
        """Have Podman pull the image straight from the cache. Podman opens only the blobs that it lacks."""
        if not _LAYOUT_NAME.fullmatch(tag):
            with temporary_tag(self) as temporary:
                self._pull_layout(store, image, temporary)
                self._tag(image.id, tag)
            return
        with _scratch() as (scratch, env), cache_in_use() as lock:
            # Podman 4.3 names the image localhost/ and the layout's path, and Podman 5 after its entry.
            name = tag.removesuffix(":latest")
            path = name.removeprefix("localhost/")
            layout = scratch / path
            layout.mkdir(parents=True)
            (layout / "blobs").symlink_to(store.root.absolute() / "blobs")
            for filename, data in layout_files(image, name).items():
                (layout / filename).write_bytes(data)
            # An older Podman finds no manifest of Docker's by name.
            is_oci = image.manifest.media_type == MANIFEST
            source = f"oci:{path}:{name}" if is_oci else f"oci:{path}"
            # If this process is killed, Podman carries on, and `prune` must wait for it.
            self._output(f"loading {tag}", "pull", "--quiet", source, cwd=scratch, env=env, pass_fds=[lock])
        if not is_oci:
            self._tag(image.id, tag)

    def _images(self) -> list[ImageInfo]:
        handles = set(self._output("listing images", "images", "--quiet").split())
        if not handles:
            return []
        # An image may go between the two calls, and the others are still printed.
        listing = self._attempt("image", "inspect", *handles).stdout
        return [image_info(found) for found in json.loads(listing or "[]")]

    def _send(self, store: Store, image: Image, tag: str, layers: Sequence[Layer]) -> None:
        with unpacking("Podman", layers, counted=True) as advance, scratch_dir() as scratch:
            # The remote client sends only files, and would spool a stream to /var/tmp.
            with (scratch / "image.tar").open("wb") as tar:
                tar.writelines(archive.write_archive(store, image, tag, layers, advance))
            self._output(f"loading {tag}", "load", "--quiet", f"--input={scratch / 'image.tar'}")

    def export(self, reference: str, store: Store) -> Image:
        found = self._require(reference)
        with progress.step("Reading the image from Podman") as advance, _scratch() as (scratch, env):
            # Saving an image of Docker's format as a layout would rewrite its config.
            if self.is_local and (self._find(found.id) or {}).get("ManifestType") == MANIFEST:
                return self._export_layout(found, store, scratch, env)
            save = [self._program, "save", "--quiet", "--format=docker-archive", found.id]
            with (
                (scratch / "errors").open("wb") as errors,
                process.child(save, stdout=subprocess.PIPE, stderr=errors, env=env) as saving,
            ):
                assert saving.stdout
                if not saving.stdout.peek(1):  # type: ignore[attr-defined]
                    raise engine_error(f"saving {reference}", (scratch / "errors").read_text())
                return archive.read_archive(saving.stdout, store, found.diff_ids, advance)

    def _export_layout(self, found: ImageInfo, store: Store, layout: Path, env: dict[str, str]) -> Image:
        """Have Podman write the image as a layout.

        Podman skips a blob whose file is in the layout, so an empty file stands for each known layer.
        """
        known = {diff_id: layer for diff_id in found.diff_ids if (layer := store.recall(diff_id))}
        (layout / "blobs" / "sha256").mkdir(parents=True)
        for diff_id in known:
            (layout / blob_name(diff_id)).touch()
        save = ["save", "--quiet", "--format=oci-dir", "--uncompressed", "--output=.", found.id]
        self._output("saving an image", *save, cwd=layout, env=env)
        layers = [
            known.get(diff_id) or store.put_layer_file(layout / blob_name(diff_id), diff_id)
            for diff_id in found.diff_ids
        ]
        return store.put_config((layout / blob_name(found.id)).read_bytes(), layers)

    def pull(self, reference: str, insecure: Collection[str] = (), known: Image | None = None) -> None:
        with _scratch() as (_, env):
            self._pull(reference, insecure, env)

    def inspect(self, reference: str) -> ImageInfo | None:
        return self._look(reference)

    def remove(self, reference: str) -> None:
        self._output(f"removing {reference}", "rmi", "--ignore", "--", reference)

    def remove_work(self, work: Work) -> None:
        # A build's first container is named after its FROM. The later ones go with their images.
        containers = (work.container, f"{work.name}-working-container")
        self._output("removing containers", *self._client.remove(*containers))
        labelled = f"--filter=label={Work.LABEL}={work.name}"
        if handles := self._output("listing images", "images", "--all", "--quiet", labelled).split():
            self._output("removing images", "rmi", "--force", "--ignore", *dict.fromkeys(handles))

    def run_on_folder(self, folder: Path, image: ImageInfo, run: Run, options: Sequence[str]) -> Outcome:
        options = [*options, *self._container_options(image, run.user), "--rootfs"]
        return self._run(f"{folder}:O", run, options, "running the image")

    def as_root(self) -> list[str]:
        """Return what to put before a command of the host's, to give it the IDs of a container's root."""
        return [self._program, "unshare"] if os.geteuid() else []

    def has_gpu(self) -> bool:
        if self.is_local:
            return gpus.local_podman_has_gpu()
        info = json.loads(self._output("asking Podman for its devices", "info", "--format=json"))
        return gpus.lists_gpu(info["host"].get("discoveredDevices"))

    def _environment(self) -> dict[str, str]:
        return dict(os.environ)

    def _find(self, reference: str) -> Json | None:
        done = self._attempt("image", "inspect", reference)
        if done.status == 0:
            return dict(json.loads(done.stdout)[0])
        if re.search("image not known|no such (image|object)", done.stderr, re.IGNORECASE):
            return None
        raise engine_error(f"inspecting {reference}", done.stderr)

    def _container_options(self, image: ImageInfo, user: str | None) -> list[str]:
        if not self.single_id:
            return self._limits() + ([f"--user={user}"] if user else [])
        wanted = user or image.config.get("User") or "0"
        if set(wanted.split(":")) <= {"0", "root"}:
            return [*self._limits(), "--user=0:0"]
        progress.warn(
            f"with no subordinate IDs, the container runs as a root without privileges, not as {wanted}"
        )
        return [*self._limits(), "--user=0:0", "--cap-drop=all"]

    def _network(self, options: RunOptions) -> tuple[list[str], dict[str, str]]:
        return podman_network(options, local=self.is_local, embedded=self.embedded), podman_environment(
            options
        )

    def _limits(self) -> list[str]:
        return [f"--ulimit={limit}" for limit in own_limits()] if self.is_local else []


@dataclass(frozen=True)
class Rootfs:
    """A `Sandbox` on a folder that holds one image's files. Each container gets its own overlay on it."""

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
        image = self.inspect(reference)
        config = image.config
        settings = ("container=podman", *(config.get("Env") or ()))
        env = dict(entry.partition("=")[::2] for entry in settings) | dict(run.env)
        options = ["--security-opt=label=disable", f"--workdir={config.get('WorkingDir') or '/'}"]
        with scratch_dir() as parcel:
            if run.send:
                _unpack(run.send, parcel)
            options += [f"--volume={path}:/{path.name}" for path in parcel.iterdir()]
            bare = replace(run, env=env, user=run.user or config.get("User"), send=None, receive=None)
            outcome = self.podman.run_on_folder(self.folder, image, bare, options)
            if run.receive and outcome.status == 0:
                result = parcel / run.receive[0].lstrip("/")
                write_tar(run.receive[1], tree_entries(result, result.name))
        return outcome


def _size(layers: Iterable[Layer]) -> int:
    return sum(layer.blob.size for layer in layers)


def _unpack(parcel: Path, folder: Path) -> None:
    """Unpack a tar that imgbuild wrote, for any user in the container to read."""
    with tarfile.open(parcel) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)
    for path in folder.glob("*/**"):
        path.chmod(0o755)


def _version(program: Path) -> Json:
    """Raise unless Podman answers. This opens its storage, and is much quicker than `podman info`."""
    with suppress(ValueError, OSError):
        done = process.run([program, "version", "--format=json"], timeout=_PATIENCE)
        if done.status and not done.timed_out:
            raise engine_error("starting Podman", done.stderr or done.stdout)
        return dict(json.loads(done.stdout))
    raise SurroundingsError(f"{program} does not answer", "Try `podman info`.")


def _with_its_healthcheck(store: Store, image: Image) -> Image:
    """Give an image a manifest of Docker's, since Podman reads a HEALTHCHECK under no other. The ID stays."""
    if not (image.settings.get("config") or {}).get("Healthcheck"):
        return image
    # Docker's manifest has no name for zstd.
    image, types = in_gzip(store, image), dict((GZIP_TYPES, TAR_TYPES, (CONFIG, DOCKER_CONFIG)))
    blobs = [image.config, *(layer.blob for layer in image.layers)]
    config, *layers = (
        replace(it, media_type=types.get(it.media_type, it.media_type)).to_json() for it in blobs
    )
    manifest = {"schemaVersion": 2, "mediaType": DOCKER_MANIFEST, "config": config, "layers": layers}
    return replace(image, manifest=store.put(DOCKER_MANIFEST, [canonical_json(manifest)]))


def own_limits() -> list[str]:
    """Return this process's hard limits. Podman's defaults are above what many hosts allow."""
    files, processes = (
        resource.getrlimit(kind)[1] for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC)
    )
    # Podman 4 lowers its own limit to the number of process IDs, and may not be allowed to raise it again.
    with suppress(OSError):
        most = int(Path("/proc/sys/kernel/pid_max").read_text())
        processes = most if processes < 0 else min(processes, most)
    return [f"nofile={files}:{files}", f"nproc={processes}:{processes}"]


@contextmanager
def _scratch(*, confidential: bool = False) -> Iterator[tuple[Path, dict[str, str]]]:
    """Lend a folder for Podman's temporary files, which are large and outlast an interruption."""
    with secret_dir(large=True) if confidential else scratch_dir() as folder:
        yield folder, {**os.environ, "TMPDIR": str(folder)}
