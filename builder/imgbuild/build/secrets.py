"""Hands the host's mirrors, logins and CA bundle to a build, as secrets that no layer keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from imgbuild import fetch
from imgbuild.base import apt_mirror, apt_proxy_config
from imgbuild.files import scratch_dir
from imgbuild.render import Recipe


@contextmanager
def build_secrets(recipe: Recipe, *, bootstrapped: bool) -> Iterator[dict[str, Path]]:
    """Files by secret ID. A base that came from the host's Debian mirror keeps using that mirror."""
    base, settings = recipe.lock.base, fetch.index_settings()
    mirror = apt_mirror(base, from_host=bootstrapped) if base.apt else None
    if mirror and not mirror.archive.startswith("http"):
        mirror = None
    contents = {
        "ca": bundle.read_text() if (bundle := settings.ca_bundle()) else "",
        "pip": settings.pip_conf(recipe.spec.indexes),
        "apt": apt_proxy_config(),
        "apt-sources": mirror.sources(base) if mirror else "",
    }
    with scratch_dir() as folder:
        files = {name: folder / name for name, text in contents.items() if text}
        for name, path in files.items():
            path.write_text(contents[name])
        yield files
