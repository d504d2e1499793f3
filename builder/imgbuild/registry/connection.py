"""Whom to trust: CA bundles, certs.d, proxies, and where plain HTTP is allowed."""

import json
import os
import ssl
from pathlib import Path

import httpx

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.user_config import pips_network
from imgbuild.net.connections import BUNDLE_VARIABLES, Network, environment_proxies, is_loopback, open_client
from imgbuild.oci.reference import HUB, Reference
from imgbuild.registry.logins import HUB_SERVER, docker_config_dir, find_login
from imgbuild.settings import read_settings

INSECURE_VARIABLE = "IMGBUILD_INSECURE_REGISTRIES"
# A registry may take minutes to file a large layer after its last byte.
_TIMEOUT = httpx.Timeout(60, connect=10)
UPLOAD_TIMEOUT = httpx.Timeout(120, connect=10, read=600)


def is_plain_allowed(host: str) -> bool:
    """Tell whether HOST[:PORT] may be spoken to without TLS."""
    listed = read_settings().insecure_registries.replace(",", " ").split()
    return is_loopback(host) or host in listed


def _certificate_dirs(host: str) -> list[Path]:
    roots = (
        Path("/etc/docker"),
        docker_config_dir(),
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
        auths[HUB_SERVER if reference.registry == HUB else reference.registry] = {
            "auth": login.basic() if login.user else "",
            "identitytoken": login.identity_token,
            "registrytoken": login.registry_token,
        }
    (private_folder / "config.json").write_text(json.dumps({"auths": auths}))
    authorities = _network(reference.registry).tls().get_ca_certs(binary_form=True)
    (private_folder / "ca.pem").write_text("".join(map(ssl.DER_cert_to_PEM_cert, authorities)))
    return {"DOCKER_CONFIG": str(private_folder), "SSL_CERT_FILE": str(private_folder / "ca.pem")}
