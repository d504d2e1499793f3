"""Docker, with either image store. Its API serves for images, and its command line for all else."""

import hashlib
import json
import os
import re
import secrets
import socket
import tarfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound
from docker.tls import TLSConfig
from docker.utils import kwargs_from_env

from imgbuild.engine import archive, gpus
from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.driver import Client, Driver, beyond_chains, send_lacking, unpacking
from imgbuild.engine.failures import NotDocker, engine_error
from imgbuild.engine.jobs import temporary_tag
from imgbuild.engine.model import Build, ImageInfo, Work
from imgbuild.errors import SurroundingsError
from imgbuild.host import http, process, progress
from imgbuild.host.cache import Folder, read_sealed, scratch_dir, sealed
from imgbuild.host.credentials import redact
from imgbuild.host.files import MALFORMED, Json, write_atomic
from imgbuild.host.platforms import find_platform
from imgbuild.oci.compression import in_gzip
from imgbuild.oci.model import Descriptor, Image, Layer, digest_of
from imgbuild.oci.store import Store
from imgbuild.oci.tars import LAYER_TYPES
from imgbuild.oci.unpacked import Unpacked

_PATIENCE = 15
_TLS_HANDSHAKE = b"\x16"


class Docker(Driver):
    name = "docker"

    def __init__(self, program: str) -> None:
        """Connect to the daemon that `program` uses, as only it weighs DOCKER_HOST against its contexts."""
        context, host = _current_context(program)
        self._api, self._info = _connect(context, host)
        self._context = context["Name"]
        self._variables = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
        self._containerd = "io.containerd.snapshotter" in str(self._info.get("DriverStatus"))
        self.reads_zstd = not re.match(r"(1\d|20)\.", self._info["ServerVersion"])
        super().__init__(program, Client(is_podman=False, is_local=host.startswith("unix:"), info=self._info))

    def describe(self) -> str:
        store = "containerd" if self._containerd else "classic"
        return f"Docker {self._info['ServerVersion'].partition('+')[0]} ({store} store)"

    def native_platform(self) -> str:
        found = find_platform(machine := self._info["Architecture"])
        return found.name if found else f"linux/{machine}"

    def cli(self) -> list[str]:
        return ["docker"]

    def has_gpu(self) -> bool:
        return gpus.docker_has_gpu(self._info, local=self._client.is_local)

    def build(self, build: Build) -> None:
        # The builder named after the context is the daemon's own, and no other sees its images.
        buildkit = {
            "DOCKER_BUILDKIT": "1",
            "BUILDX_BUILDER": self._context,
            "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
        }
        self._build(build, self._environment() | buildkit)

    def load(self, store: Store, image: Image, tag: str, unpacked: Unpacked | None = None) -> None:
        image = image if self.reads_zstd else in_gzip(store, image)
        handle = image.manifest.digest if self._containerd else image.id
        noted = not self._containerd or _read_note(handle).get("blobs")
        last = self._look(tag)
        if noted and last and last.handle == handle:
            # Even tagging it again would wait for the daemon's disk.
            return

        def send(name: str) -> None:
            send_lacking(image, self._lacking(image), partial(self._send, store, image, name))

        if self._look(handle):
            self._tag(handle, tag)
        elif self._containerd and last:
            # Docker names an image before it unpacks it. Were the tag to move then, containerd could
            # collect the last image's snapshots while the new layers are being put on top of them.
            with temporary_tag(self) as temporary:
                send(temporary)
                self._tag(handle, tag)
        else:
            send(tag)
        if self._containerd:
            _write_note(handle, image.id, [layer.blob.digest for layer in image.layers])
        self._drop_replaced(tag, last)

    def _lacking(self, image: Image) -> Sequence[Layer]:
        with _explained("listing images"):
            handles = set(self._api.images(quiet=True))
        if self._containerd:
            # This store keeps blobs, and accepts an archive without those that it has.
            held = {digest for handle in handles for digest in _read_note(handle).get("blobs", ())}
            return [layer for layer in image.layers if layer.blob.digest not in held]
        # This one keeps chains of layers, and never opens the file of a layer whose chain it has.
        return beyond_chains(image, map(self._look, handles))

    def _send(self, store: Store, image: Image, tag: str, layers: Sequence[Layer]) -> None:
        with unpacking("Docker", layers, counted=True) as advance, _explained(f"loading {tag}"):
            content = archive.write_archive(store, image, tag, layers, advance)
            for message in self._api.load_image(content, quiet=True):
                said = message.get("error") or message.get("stream", "")
                if "error" in message or said.startswith("Error unpacking"):
                    if self._containerd:
                        # It records the image before it unpacks it.
                        with suppress(SurroundingsError):
                            self.remove(image.manifest.digest)
                    raise engine_error(f"loading {tag}", said)

    def export(self, reference: str, store: Store) -> Image:
        found, image = self._require(reference), None
        with progress.step("Reading the image from Docker") as advance:
            if self._containerd and self._client.is_local and any(map(store.recall, found.diff_ids)):
                image = self._pushed(found, store)
            if image is None:
                with self._saved(found) as stream:
                    image = archive.read_archive(stream, store, found.diff_ids, advance)
        if self._containerd and not _read_note(found.handle):
            _write_note(found.handle, image.id)
        return image

    def _pushed(self, found: ImageInfo, store: Store) -> Image | None:
        """Take only the new layers, by a push to a registry on loopback that claims the cache's blobs.

        None if the daemon cannot push here, as one in a VM cannot.
        """
        name = f"imgbuild-{secrets.token_hex(16)}"  # Other users must not guess it.
        with (
            _explained("saving an image"),
            scratch_dir() as folder,
            http.serving(_registry(name, store, folder)) as port,
            temporary_tag(self, f"127.0.0.1:{port}/{name}:latest") as tag,
        ):
            self._tag(found.handle, tag)
            messages = list(self._api.push(tag, stream=True, decode=True, auth_config={}))
            if any("error" in message for message in messages):
                return None
            manifest = json.loads((folder / "latest").read_bytes())
            blobs = [Descriptor.from_json(entry) for entry in manifest.get("layers", ())]
            is_readable = all(it.media_type in LAYER_TYPES for it in blobs)
            if len(blobs) != len(found.diff_ids) or not is_readable:
                return None

            def path(digest: str) -> Path:
                return folder / digest if (folder / digest).exists() else store.path(digest)

            def layer(blob: Descriptor, diff_id: str) -> Layer:
                return store.recall(diff_id) or store.put_layer_file(path(blob.digest), diff_id)

            return store.put_config(
                path(manifest["config"]["digest"]).read_bytes(), list(map(layer, blobs, found.diff_ids))
            )

    @contextmanager
    def _saved(self, found: ImageInfo) -> Iterator[IO[bytes]]:
        """Stream `docker save`. The SDK's own call gives no way to hang up early."""
        url = f"{self._api.base_url}/v{self._api.api_version}/images/{found.handle}/get"
        with _explained("saving an image"), self._api.get(url, stream=True) as response:
            if not response.ok:
                raise engine_error("saving an image", response.text)
            yield response.raw

    def pull(self, reference: str, insecure: Collection[str] = (), known: Image | None = None) -> None:
        # The client, unlike the SDK, knows every kind of credential store.
        self._pull(reference, insecure, self._environment())
        # This store fetches no layer that it has unpacked from another blob, and then cannot save the image.
        if known and self._containerd and not _read_note(known.manifest.digest):
            _write_note(known.manifest.digest, known.id)

    def inspect(self, reference: str) -> ImageInfo | None:
        found = self._look(reference)
        if found is None or not self._containerd:
            return found
        if not _read_note(found.handle):
            with self._saved(found) as stream:
                _write_note(found.handle, digest_of(archive.read_config(stream, found.diff_ids)))
        return replace(found, id=_read_note(found.handle)["config"])

    def remove(self, reference: str) -> None:
        with _explained(f"removing {reference}"), suppress(NotFound):
            self._api.remove_image(reference)

    def remove_work(self, work: Work) -> None:
        """Remove the work's container. BuildKit leaves neither containers nor images."""
        with _explained("removing a container"), suppress(NotFound):
            self._api.remove_container(work.container, force=True, v=True)

    def _environment(self) -> dict[str, str]:
        others = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")}
        return others | self._variables

    def _find(self, reference: str) -> Json | None:
        with _explained(f"inspecting {reference}"), suppress(NotFound):
            return dict(self._api.inspect_image(reference))
        return None

    def _container_options(self, image: ImageInfo, user: str | None) -> list[str]:
        return [f"--platform={image.platform}", *([f"--user={user}"] if user else [])]

    def _network(self, options: RunOptions) -> tuple[list[str], dict[str, str]]:
        return options.network_arguments(), self._environment()


def _current_context(program: str) -> tuple[Json, str]:
    done = process.run([program, "context", "inspect"], timeout=_PATIENCE)
    if done.status and not done.timed_out:
        raise engine_error("reading Docker's context", done.stderr or done.stdout)
    try:
        context = json.loads(done.stdout)[0]
        return context, context["Endpoints"]["docker"]["Host"]
    except MALFORMED as error:
        raise NotDocker(f"{program} is not Docker's client", "Try --engine podman.") from error


def _connect(context: Json, host: str) -> tuple[Any, Json]:
    """Return the SDK's low-level client, and what the daemon says of itself."""
    try:
        tls = kwargs_from_env().get("tls") if context["Name"] == "default" else _tls(context)
        api = docker.APIClient(host, tls=tls or False, timeout=_PATIENCE, use_ssh_client=True)
        info = api.info()
        parts = [part["Name"] for part in api.version().get("Components", ())]
    except (DockerException, requests.RequestException) as error:
        raise _no_answer(host, error) from error
    if "Podman Engine" in parts:
        raise NotDocker(f"Podman answers at {host}, not Docker", "Use --engine podman.")
    # Unpacking a large image takes minutes, with no word from the daemon.
    api.timeout = None  # type: ignore[assignment]
    return api, info


def _tls(context: Json) -> TLSConfig | None:
    folder = Path(context["Storage"]["TLSPath"]) / "docker"
    if not folder.is_dir():
        return None
    ca, certificate, key = (folder / name for name in ("ca.pem", "cert.pem", "key.pem"))
    return TLSConfig(
        client_cert=(str(certificate), str(key)) if certificate.exists() else None,
        ca_cert=str(ca) if ca.exists() else None,
        verify=not context["Endpoints"]["docker"].get("SkipTLSVerify"),
    )


def _no_answer(host: str, error: Exception) -> SurroundingsError:
    host, reason = redact(host), str(error)
    if "Permission denied" in reason:
        return SurroundingsError(
            f"this user may not use the Docker daemon at {host}",
            "Join the docker group (`sudo usermod -aG docker $USER`, then log in again), "
            "or use --engine podman.",
        )
    if "paramiko" in reason:
        return SurroundingsError(
            f"reaching Docker at {host} needs paramiko", "Install `docker[ssh]` in imgbuild's environment."
        )
    detail = f" ({redact(reason)})" if "TLS" in reason or "SSL" in reason else ""
    return SurroundingsError(
        f"no Docker daemon answers at {host}{detail}",
        "Start it (`sudo systemctl start docker`, or Docker Desktop), or use --engine podman.",
    )


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    """Turn the SDK's exceptions into imgbuild's."""
    try:
        yield
    except APIError as error:
        raise engine_error(doing, str(error.explanation or error)) from error
    except (requests.RequestException, urllib3.exceptions.HTTPError, tarfile.TarError) as error:
        raise SurroundingsError(
            f"{doing} failed because Docker broke off the connection",
            "Check that the daemon is running and that its disk is not full, then run the command again.",
        ) from error
    except DockerException as error:
        raise engine_error(doing, str(error)) from error


def _registry(name: str, store: Store, folder: Path) -> type[http.Handler]:
    """Make a registry with one repository, which has the store's blobs and puts others into `folder`."""
    empty = {"Content-Length": "0"}

    class Handler(http.Handler):
        def handle(self) -> None:
            # Docker tries TLS first, and goes on to plain HTTP only if that is what answers.
            if self.connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                self.connection.recv(1 << 16)
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def do_HEAD(self) -> None:
            asked = re.fullmatch(rf"/v2/{name}/blobs/(sha256:[0-9a-f]{{64}})", self.path)
            if asked and (path := store.path(asked[1])).exists():
                return self.answer(200, {"Content-Length": str(path.stat().st_size)})
            return self.answer(200 if self.path == "/v2/" else 404, empty)

        def do_POST(self) -> None:
            if not self.path.startswith(f"/v2/{name}/"):
                return self.answer(404, empty)
            return self.answer(202, empty | {"Location": f"/v2/{name}/blobs/uploads/0"})

        def do_PUT(self) -> None:
            if not self.path.startswith(f"/v2/{name}/") or "Content-Length" not in self.headers:
                return self.answer(404, empty)
            sha, left = hashlib.sha256(), int(self.headers["Content-Length"])
            part = folder / secrets.token_hex(8)
            with part.open("wb") as stream:
                while chunk := self.rfile.read(min(left, archive.CHUNK)):
                    stream.write(chunk)
                    sha.update(chunk)
                    left -= len(chunk)
            digest = f"sha256:{sha.hexdigest()}"
            part.replace(folder / ("latest" if self.path.endswith("/manifests/latest") else digest))
            return self.answer(201, empty | {"Docker-Content-Digest": digest})

    return Handler


def _note(handle: str) -> Path:
    """The containerd store names an image by its manifest, and tells neither its ID nor its blobs.

    A note holds both. They follow from the manifest, so it is true of every daemon, for ever.
    """
    return Folder.DOCKER.path() / f"{handle.removeprefix('sha256:')}.json"


def _read_note(handle: str) -> Json:
    return read_sealed(_note(handle)) or {}


def _write_note(handle: str, config: str, blobs: Sequence[str] = ()) -> None:
    write_atomic(_note(handle), sealed({"config": config, "blobs": blobs}))
