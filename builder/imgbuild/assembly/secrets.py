"""Hands the host's mirrors, logins and CA bundle to a build, as secrets that no layer keeps."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from imgbuild.assembly.workspace import Workspace
from imgbuild.base import apt_mirror, apt_proxy_config
from imgbuild.cache.scratch import secret_dir
from imgbuild.engine.process import proxy_variables
from imgbuild.net.credentials import Login, origin

_LOGIN = re.compile(r"://(?P<user>[^/\s:]*)(?::(?P<password>[^/\s]*))?@(?P<host>[\w.:\[\]-]+)")


@dataclass(frozen=True)
class Secrets:
    contents: dict[str, str]
    """By secret ID."""
    others: dict[Login, str] = field(default_factory=dict)
    """The logins in a project's own files, which no step is given but which may be copied."""

    @property
    def logins(self) -> dict[Login, str]:
        """Each login that a step can read, in a secret or in a proxy variable, with its host."""
        proxies = (f"://{address.rpartition('://')[2]}" for address in proxy_variables().values())
        matches = _LOGIN.finditer("\n".join([*self.contents.values(), *proxies]))
        return {
            Login(unquote(it["user"]), unquote(it["password"] or "")): it["host"] for it in matches
        } | self.others

    @contextmanager
    def files(self) -> Iterator[dict[str, Path]]:
        with secret_dir() as folder:
            for name, text in self.contents.items():
                (folder / name).write_text(text)
            yield {name: folder / name for name in self.contents}


def build_secrets(work: Workspace, *, bootstrapped: bool) -> Secrets:
    """Gather the secrets for a build's steps.

    A base that came from the host's Debian mirror keeps using that mirror.
    """
    base, settings = work.recipe.lock.base, work.indexes
    mirror = apt_mirror(base, from_host=bootstrapped, settings=work.settings) if base.apt else None
    if mirror and not mirror.archive.startswith("http"):
        mirror = None
    contents = {
        "ca": bundle.read_text() if (bundle := settings.ca_bundle()) else "",
        "pip": settings.pip_conf(work.recipe.spec.indexes),
        "apt": apt_proxy_config(),
        "apt-sources": mirror.sources(base) if mirror else "",
    }
    own = {it.login: origin(it.url)[1] for it in work.recipe.spec.more_indexes if it.login}
    return Secrets({name: text for name, text in contents.items() if text}, own)
