"""Whom to trust: CA bundles, certs.d, proxies, and where plain HTTP is allowed."""

import ipaddress
import json
import os
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from imgbuild.errors import SurroundingsError
from imgbuild.registry.logins import HUB_SERVER, docker_config_dir, find_login
from imgbuild.registry.reference import HUB, Reference

INSECURE_VARIABLE = "IMGBUILD_INSECURE_REGISTRIES"
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# A registry may take minutes to file a large layer after its last byte.
_TIMEOUT = httpx.Timeout(60, connect=10)
UPLOAD_TIMEOUT = httpx.Timeout(120, connect=10, read=600)


def is_plain_allowed(host: str) -> bool:
    """Whether HOST[:PORT] may be spoken to without TLS."""
    listed = os.environ.get(INSECURE_VARIABLE, "").replace(",", " ").split()
    return _is_loopback(host) or host in listed


def _certificate_dirs(host: str) -> list[Path]:
    roots = (
        Path("/etc/docker"),
        docker_config_dir(),
        Path("/etc/containers"),
        Path.home() / ".config/containers",
    )
    return [folder for root in roots if os.access(folder := root / "certs.d" / host, os.R_OK)]


def open_client(host: str) -> httpx.Client:
    """Like the engines, this never sends loopback traffic through a proxy."""
    try:
        return httpx.Client(verify=_tls_context(host), trust_env=not _is_loopback(host), timeout=_TIMEOUT)
    except (ValueError, ImportError, httpx.InvalidURL):
        raise SurroundingsError(
            "the proxy settings cannot be used",
            "HTTPS_PROXY, HTTP_PROXY and ALL_PROXY must be http:// or https:// addresses.",
        ) from None


def tool_environment(reference: Reference, private_folder: Path) -> dict[str, str]:
    """Variables that give a Go program, such as cosign, the login and the CAs that this client finds."""
    auths = {}
    if login := find_login(reference):
        auths[HUB_SERVER if reference.registry == HUB else reference.registry] = {
            "auth": login.basic().removeprefix("Basic ") if login.username else "",
            "identitytoken": login.identity_token,
            "registrytoken": login.registry_token,
        }
    (private_folder / "config.json").write_text(json.dumps({"auths": auths}))
    authorities = _tls_context(reference.registry).get_ca_certs(binary_form=True)
    (private_folder / "ca.pem").write_text("".join(map(ssl.DER_cert_to_PEM_cert, authorities)))
    return {"DOCKER_CONFIG": str(private_folder), "SSL_CERT_FILE": str(private_folder / "ca.pem")}


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _tls_context(host: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    bundles = {os.environ.get(name) for name in _BUNDLE_VARIABLES} - {ssl.get_default_verify_paths().cafile}
    files = [Path(bundle) for bundle in bundles if bundle]
    if not context.get_ca_certs():
        import certifi

        files.append(Path(certifi.where()))
    for folder in _certificate_dirs(host):
        files += [*folder.glob("*.crt"), *folder.glob("*.cert")]
    for file in files:
        try:
            if file.suffix == ".cert":
                context.load_cert_chain(file, file.with_suffix(".key"))
            else:
                context.load_verify_locations(file)
        except OSError as error:
            raise SurroundingsError(
                f"cannot use the certificate {file}: {error.strerror}", "Replace it with a readable PEM file."
            ) from None
    return context
