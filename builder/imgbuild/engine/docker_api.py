"""The connection to a Docker daemon."""

import hashlib
import json
import os
import re
import secrets
import socket
import subprocess
import tarfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException
from docker.tls import TLSConfig
from docker.utils import kwargs_from_env

from imgbuild.engine import process
from imgbuild.engine.archive import CHUNK
from imgbuild.engine.failures import NotDocker, engine_error
from imgbuild.engine.model import ImageHost
from imgbuild.engine.temporary import temporary_tag
from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import scratch_dir
from imgbuild.host.credentials import redact
from imgbuild.host.files import Json
from imgbuild.oci.model import Descriptor, Image, Layer
from imgbuild.oci.store import Store
from imgbuild.oci.tars import GZIP_TYPES, TAR_TYPES

_PATIENCE = 15


@dataclass(frozen=True)
class Daemon:
    """One daemon, as the SDK and the command line reach it."""

    api: Any
    """The SDK's low-level client."""
    program: str
    context: str
    variables: dict[str, str]
    """The DOCKER_ variables that chose it."""
    local: bool
    info: Json

    def environment(self) -> dict[str, str]:
        others = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")}
        return {**others, **self.variables}


def connect(program: str) -> Daemon:
    """Connect to the daemon that `program` would use, as only it weighs DOCKER_HOST against its contexts."""
    try:
        listing = process.output(
            "reading Docker's context", [program, "context", "inspect"], timeout=_PATIENCE
        )
        context = json.loads(listing)[0]
        host = context["Endpoints"]["docker"]["Host"]
    except (ValueError, LookupError, TypeError, subprocess.TimeoutExpired) as error:
        raise NotDocker(f"{program} is not Docker's client", "Try --engine podman.") from error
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
    variables = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    return Daemon(api, program, context["Name"], variables, host.startswith("unix:"), info)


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
def explained(doing: str) -> Iterator[None]:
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


# Takes an image's new layers out of Docker's containerd store. `docker save` would send every layer.
#
# Docker pushes the image to a registry on loopback, which says that it has each blob that the cache has.


_TLS_HANDSHAKE = b"\x16"


def pushed_image(
    engine: ImageHost, api: Any, handle: str, diff_ids: Sequence[str], store: Store
) -> Image | None:
    """Copy an image into the store. None if the daemon cannot push it here, as one in a VM cannot."""
    with scratch_dir() as folder, _registry(engine, store, folder) as repository:
        api.tag(handle, repository, "latest")
        messages = list(api.push(repository, "latest", stream=True, decode=True, auth_config={}))
        if any("error" in message for message in messages):
            return None
        manifest = json.loads((folder / "latest").read_bytes())
        blobs = [Descriptor.from_json(entry) for entry in manifest.get("layers", ())]
        if len(blobs) != len(diff_ids) or any(it.media_type not in (*GZIP_TYPES, *TAR_TYPES) for it in blobs):
            return None

        def path(digest: str) -> Path:
            return folder / digest if (folder / digest).exists() else store.path(digest)

        def layer(blob: Descriptor, diff_id: str) -> Layer:
            return store.recall(diff_id) or store.put_layer_file(path(blob.digest), diff_id)

        return store.put_config(
            path(manifest["config"]["digest"]).read_bytes(), list(map(layer, blobs, diff_ids))
        )


@contextmanager
def _registry(engine: ImageHost, store: Store, folder: Path) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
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
                return self._answer(200, {"Content-Length": str(path.stat().st_size)})
            return self._answer(200 if self.path == "/v2/" else 404, {})

        def do_POST(self) -> None:
            is_ours = self.path.startswith(f"/v2/{name}/")
            self._answer(202, {"Location": f"/v2/{name}/blobs/uploads/0"}) if is_ours else self._answer(
                404, {}
            )

        def do_PUT(self) -> None:
            if not self.path.startswith(f"/v2/{name}/") or "Content-Length" not in self.headers:
                return self._answer(404, {})
            sha, left, part = (
                hashlib.sha256(),
                int(self.headers["Content-Length"]),
                folder / secrets.token_hex(8),
            )
            with part.open("wb") as stream:
                while chunk := self.rfile.read(min(left, CHUNK)):
                    stream.write(chunk)
                    sha.update(chunk)
                    left -= len(chunk)
            digest = f"sha256:{sha.hexdigest()}"
            part.replace(folder / ("latest" if self.path.endswith("/manifests/latest") else digest))
            return self._answer(201, {"Docker-Content-Digest": digest})

        def _answer(self, status: int, headers: dict[str, str]) -> None:
            self.send_response(status)
            for key, value in ({"Content-Length": "0"} | headers).items():
                self.send_header(key, value)
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        temporary_tag(engine, server.server_port) as tag,
    ):
        repository = tag.removesuffix(":latest")
        name = repository.partition("/")[2]
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield repository
        finally:
            server.shutdown()
