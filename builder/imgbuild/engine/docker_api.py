"""The connection to a Docker daemon."""

import json
import os
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException
from docker.tls import TLSConfig
from docker.utils import kwargs_from_env

from imgbuild.engine import process
from imgbuild.engine.failures import NotDocker, engine_error
from imgbuild.errors import SurroundingsError
from imgbuild.net.credentials import redact
from imgbuild.oci.model import Json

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
