"""Access to a registry: what `docker login` or `podman login` saved, certificates, proxies and plain HTTP."""

import base64
import json
import os
import ssl
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

import httpx

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.user_config import pips_network
from imgbuild.host.credentials import Login
from imgbuild.host.files import Json
from imgbuild.host.http import BUNDLE_VARIABLES, Network, environment_proxies, is_loopback, open_client
from imgbuild.oci.reference import HUB, Reference

_HUB_SERVER = "https://index.docker.io/v1/"
_HUB_HOSTS = ("index.docker.io", "registry-1.docker.io")
_HELPER_TIMEOUT = 120
"""Long enough to unlock a keychain."""
INSECURE_VARIABLE = "IMGBUILD_INSECURE_REGISTRIES"
# A registry may take minutes to file a large layer after its last byte.
_TIMEOUT = httpx.Timeout(60, connect=10)
UPLOAD_TIMEOUT = httpx.Timeout(120, connect=10, read=600)


def _docker_config_dir() -> Path:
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
                f"Fix or remove it, then run `docker login {reference.registry}`.",
            ) from None
    return None


def _configurations() -> Iterator[tuple[str, str | bytes]]:
    if inline := os.environ.get("DOCKER_AUTH_CONFIG"):
        yield "DOCKER_AUTH_CONFIG", inline
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    files = (
        os.environ.get("REGISTRY_AUTH_FILE"),
        _docker_config_dir() / "config.json",
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json"),
    )
    for file in files:
        if file and os.access(file, os.R_OK):
            yield str(file), Path(file).read_bytes().strip()


def _login_in(config: Json, reference: Reference) -> Login | None:
    helpers = {_scope(key): helper for key, helper in (config.get("credHelpers") or {}).items()}
    helper = helpers.get(reference.registry, config.get("credsStore"))
    server = _HUB_SERVER if reference.registry == HUB else reference.registry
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
        # In this process's session, since a helper may ask the terminal for a passphrase.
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


def is_plain_allowed(host: str, insecure: Collection[str]) -> bool:
    """Tell whether HOST[:PORT] may be spoken to without TLS. `insecure` are those that the user lists."""
    return is_loopback(host) or host in insecure


def _certificate_dirs(host: str) -> list[Path]:
    roots = (
        Path("/etc/docker"),
        _docker_config_dir(),
        Path("/etc/containers"),
        Path.home() / ".config/containers",
    )
    return [folder for root in roots if os.access(folder := root / "certs.d" / host, os.R_OK)]


def registry_client(host: str) -> httpx.Client:
    return open_client(_network(host), _TIMEOUT)


def _network(host: str) -> Network:
    """Gather the proxies and certificates for a registry. As for the engines, loopback is never proxied.

    pip's CA counts too. Its proxy is the way out to the public index, and so is used for Docker Hub alone.
    """
    try:
        pip = pips_network()
    except BadInput:
        # A mistake in pip's configuration must not stop a publication.
        bundles = filter(None, map(os.environ.get, BUNDLE_VARIABLES))
        pip = Network(environment_proxies(), tuple(map(Path, bundles)))
    folders = _certificate_dirs(host)
    return Network(
        proxies={**(pip.proxies if host == HUB else {}), **environment_proxies()},
        authorities=(*pip.authorities, *(path for folder in folders for path in folder.glob("*.crt"))),
        client_certs=tuple(
            (it, it.with_suffix(".key")) for folder in folders for it in folder.glob("*.cert")
        ),
        proxies_loopback=False,
        error=SurroundingsError,
    )


def tool_environment(reference: Reference, private_folder: Path) -> dict[str, str]:
    """Return variables that give a Go program, such as cosign, this client's login and CAs."""
    auths = {}
    if login := find_login(reference):
        auths[_HUB_SERVER if reference.registry == HUB else reference.registry] = {
            "auth": login.basic() if login.user else "",
            "identitytoken": login.identity_token,
            "registrytoken": login.registry_token,
        }
    (private_folder / "config.json").write_text(json.dumps({"auths": auths}))
    authorities = _network(reference.registry).tls().get_ca_certs(binary_form=True)
    (private_folder / "ca.pem").write_text("".join(map(ssl.DER_cert_to_PEM_cert, authorities)))
    return {"DOCKER_CONFIG": str(private_folder), "SSL_CERT_FILE": str(private_folder / "ca.pem")}
