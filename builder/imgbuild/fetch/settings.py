"""The user's indexes and network settings, and how to hand them to uv and pip."""

import hashlib
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import certifi

from imgbuild.host.cache import Folder
from imgbuild.host.credentials import Login, origin, with_login
from imgbuild.host.files import write_atomic
from imgbuild.host.http import Network
from imgbuild.spec.model import Spec

# uv's other variables would add packages or constraints of this machine's to a lock.
_UV_KEPT = re.compile(
    r"UV_(HTTP_\w+|CONCURRENT_\w+|NATIVE_TLS|SYSTEM_CERTS|KEYRING_PROVIDER|INDEX_STRATEGY|CACHE_DIR|OFFLINE)"
)


@dataclass(frozen=True)
class Index:
    url: str
    """Without credentials."""
    login: Login | None = None

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")


@dataclass(frozen=True)
class IndexSettings:
    default: Index
    offline: bool = False
    """Whether the command may use only the cache and local folders."""
    extras: tuple[Index, ...] = ()
    find_links: tuple[Index, ...] = ()
    others: tuple[Index, ...] = ()
    """Known only for their credentials, such as uv's explicit indexes."""
    no_index: bool = False
    netrc: Mapping[str, Login] = field(default_factory=dict)
    network: Network = field(default_factory=Network)
    timeout: float = 30.0
    retries: int = 4
    asks_all: bool = False
    """Whether a package's releases come from every index, and not from the first that has any."""
    wanted: tuple[str, ...] = ()
    """The packages that the spec names. An index that serves one of them is open to us."""
    findings: dict[str, bool] = field(default_factory=dict, compare=False, repr=False)
    """What has been found out about the indexes that answer 403."""
    pages: dict[str, list[Any]] = field(default_factory=dict, compare=False, repr=False)
    """The files of each project on the default index, as far as this command's solves have listed them."""

    def solving_indexes(self) -> tuple[Index, ...]:
        """List the indexes for a lock's files. A local folder's builds may exist on this machine only."""
        if self.no_index:
            return ()
        return (*(index for index in self.extras if not index.is_local), self.default)

    def for_spec(self, spec: Spec) -> "IndexSettings":
        """Add the credentials that a project's own files give, and the packages that it wants."""
        logins = (Index(it.url, it.login) for it in spec.more_indexes if it.login)
        wanted = tuple(it.name for it in spec.packages if it.is_direct and not it.address)
        return replace(self, others=(*self.others, *logins), wanted=wanted)

    def login_for(self, url: str) -> Login | None:
        """Return the credentials for that scheme, host and port, and never another's."""
        known = (self.default, *self.extras, *self.find_links, *self.others)
        same_host = [index for index in known if origin(index.url) == origin(url)]
        if holders := [index for index in same_host if index.login]:
            closest = max(holders, key=lambda index: len(os.path.commonpath([index.url, url])))
            if closest.login and (closest.login.password or origin(url)[1] not in self.netrc):
                return closest.login
        # netrc's `default` entry would otherwise go to any host that an index links to.
        return self.netrc.get(origin(url)[1]) or (self.netrc.get("default") if same_host else None)

    @cached_property
    def ca_bundle(self) -> Path | None:
        """One file with the system's authorities and the user's, for programs that take only one."""
        if not self.network.authorities:
            return None
        system = ssl.get_default_verify_paths().openssl_cafile
        files = [Path(system)] if os.path.isfile(system) else [Path(certifi.where())]
        for path in self.network.authorities:
            files += sorted(path.glob("*.[0-9]")) if path.is_dir() else [path]
        pattern = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
        found = (block for file in files if file.is_file() for block in pattern.findall(file.read_bytes()))
        content = b"\n".join(dict.fromkeys(found)) + b"\n"
        bundle = Folder.CERTIFICATES.path() / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
        if not bundle.exists() or bundle.read_bytes() != content:
            write_atomic(bundle, content)
        return bundle

    def network_environment(self) -> dict[str, str]:
        """Return the proxy and the certificates, as variables that most programs read."""
        variables: dict[str, str] = {}
        for scheme, value in self.network.proxies.items():
            variables[f"{scheme}_proxy"] = variables[f"{scheme.upper()}_PROXY"] = value
        if bundle := self.ca_bundle:
            variables["SSL_CERT_FILE"] = str(bundle)
        for certificate, _ in self.network.client_certs:
            variables["SSL_CLIENT_CERT"] = str(certificate)
        return variables

    def uv_arguments(self) -> list[str]:
        """Return the options for `uv pip compile`.

        They hold no credentials: any user can read a command line.
        """
        arguments = ["--no-config"]
        if self.no_index:  # Then these are all that the user has.
            arguments += ["--no-index", *(f"--find-links={links.url}" for links in self.find_links)]
        for name, index in self._named().items():
            arguments += ["--default-index" if index is self.default else "--index", f"{name}={index.url}"]
        for host in self.network.trusted_hosts:
            arguments += ["--allow-insecure-host", host]
        return arguments

    def uv_environment(self) -> dict[str, str]:
        """Return the whole environment to run uv in."""
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("UV_", "PIP_")) or _UV_KEPT.fullmatch(name)
        }
        variables |= self.network_environment()
        variables.setdefault("UV_HTTP_TIMEOUT", str(max(1, round(self.timeout))))
        variables.setdefault("UV_HTTP_RETRIES", str(min(self.retries, 3)))
        for name, index in self._named().items():
            if login := self.login_for(index.url):
                prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
                variables |= {f"{prefix}_USERNAME": login.user, f"{prefix}_PASSWORD": login.password}
        return variables

    def pip_conf(self, indexes: Mapping[str, str] | None = None) -> str:
        """Return a pip.conf for a build secret: it holds passwords, and no path of this machine.

        `indexes` is a spec's, and adds its addresses as extra indexes.
        """

        def remote(urls: list[str]) -> str:
            kept = (url for url in dict.fromkeys(urls) if not url.startswith("file:"))
            return " ".join(with_login(url, self.login_for(url)) for url in kept)

        options = {
            "index-url": remote([self.default.url]),
            "extra-index-url": remote([*(index.url for index in self.extras), *(indexes or {}).values()]),
            "find-links": remote([index.url for index in self.find_links]),
            "trusted-host": " ".join(self.network.trusted_hosts),
            "proxy": self.network.proxy_for(self.default.url) or "",
            "timeout": f"{self.timeout:g}",
        }
        return "[global]\n" + "".join(f"{key} = {value}\n" for key, value in options.items() if value)

    def _named(self) -> dict[str, Index]:
        return {f"user{number}": index for number, index in enumerate(self.solving_indexes())}
