"""Finds what `docker login` or `podman login` saved."""

import base64
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import SurroundingsError
from imgbuild.net.credentials import Login
from imgbuild.oci.model import Json
from imgbuild.oci.reference import HUB, Reference

HUB_SERVER = "https://index.docker.io/v1/"
_HUB_HOSTS = ("index.docker.io", "registry-1.docker.io")
_HELPER_TIMEOUT = 120
"""Long enough to unlock a keychain."""


def docker_config_dir() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def find_login(reference: Reference) -> Login | None:
    for source, text in _configurations():
        try:
            if login := _login_in(json.loads(text or "{}"), reference):
                return login
        except (ValueError, AttributeError, TypeError, RecursionError):
            # The parser's own message could quote a secret.
            raise SurroundingsError(
                f"{source} is not a valid file of logins",
                f"Mend or remove it, then run `docker login {reference.registry}`.",
            ) from None
    return None


def _configurations() -> Iterator[tuple[str, str | bytes]]:
    if inline := os.environ.get("DOCKER_AUTH_CONFIG"):
        yield "DOCKER_AUTH_CONFIG", inline
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    files = (
        os.environ.get("REGISTRY_AUTH_FILE"),
        docker_config_dir() / "config.json",
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json"),
    )
    for file in files:
        if file and os.access(file, os.R_OK):
            yield str(file), Path(file).read_bytes().strip()


def _login_in(config: Json, reference: Reference) -> Login | None:
    helpers = {_scope(key): helper for key, helper in (config.get("credHelpers") or {}).items()}
    helper = helpers.get(reference.registry, config.get("credsStore"))
    server = HUB_SERVER if reference.registry == HUB else reference.registry
    if helper and (login := _ask_helper(helper, server)):
        return login

    # Podman allows a login for one namespace of a registry; the longest match wins.
    entries = {_scope(key): entry for key, entry in (config.get("auths") or {}).items() if entry}
    matches = [scope for scope in entries if f"{reference.name}/".startswith(f"{scope}/")]
    if not matches:
        return None
    entry = entries[max(matches, key=len)]
    username, password = entry.get("username", ""), entry.get("password", "")
    if entry.get("auth"):
        username, _, password = base64.b64decode(entry["auth"], validate=True).decode().partition(":")
    login = Login(username, password, entry.get("identitytoken", ""), entry.get("registrytoken", ""))
    return login if login != Login() else None


def _scope(key: str) -> str:
    """Normalise a key of a file of logins. Docker's keys may be URLs, whose path means nothing."""
    if "://" in key:
        key = key.partition("://")[2].partition("/")[0]
    return HUB if key in _HUB_HOSTS else key.rstrip("/")


def _ask_helper(helper: str, server: str) -> Login | None:
    program = f"docker-credential-{helper}"
    try:
        result = subprocess.run(
            [program, "get"], input=server, capture_output=True, text=True, timeout=_HELPER_TIMEOUT
        )
        if result.returncode == 0:
            answer = json.loads(result.stdout)
            username, secret = answer["Username"], answer["Secret"]
            if not secret:
                return None
            return Login(identity_token=secret) if username == "<token>" else Login(username, secret)
        if "credentials not found" in result.stdout + result.stderr:
            return None
        fault = f"exited with status {result.returncode}"
    except FileNotFoundError:
        fault = "is not on PATH"
    except subprocess.TimeoutExpired:
        fault = f"gave no answer in {_HELPER_TIMEOUT} s"
    except (ValueError, KeyError, TypeError):
        fault = "printed something other than a login"
    raise SurroundingsError(
        f"the credential helper {program} {fault}",
        f"Try `echo {server} | {program} get`, or take the helper out of Docker's config.json.",
    )
