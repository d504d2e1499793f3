"""The address of conda-forge, or of the user's mirror of it."""

import os
from pathlib import Path
from typing import Any

from imgbuild.errors import BadInput
from imgbuild.fetch.settings import Index
from imgbuild.fetch.user_config import as_index
from imgbuild.lock.model import LockedFile
from imgbuild.settings import read_settings
from imgbuild.spec.reading import read_yaml

_NAME = "conda-forge"
_CONDARC_FILES = (
    "~/.mambarc",
    "~/.condarc",
    "~/.conda/.condarc",
    "~/.config/conda/.condarc",
    "/etc/conda/.condarc",
)


class ToolPackage(LockedFile):
    """A conda package for the host, which no lock holds."""

    subdir: str


def channel_index() -> Index:
    return as_index((read_settings().conda_channel or _from_conda() or _from_rattler()).rstrip("/") + "/")


def _from_conda() -> str | None:
    if alias := os.environ.get("CONDA_CHANNEL_ALIAS"):
        return f"{alias.rstrip('/')}/{_NAME}"
    for name in filter(None, (os.environ.get("CONDARC"), *_CONDARC_FILES)):
        path = Path(os.path.expanduser(name))
        if not os.path.isfile(path):
            continue
        try:
            if mirror := _mirror_in(read_yaml(path, typed=True) or {}):
                return os.path.expandvars(mirror)
        except (AttributeError, TypeError):
            raise BadInput(
                f"{path} is not a valid conda configuration", "Mend it, or set IMGBUILD_CONDA_CHANNEL."
            ) from None
    return None


def _mirror_in(condarc: dict[str, Any]) -> str | None:
    mirrors = [
        *((condarc.get("mirrored_channels") or {}).get(_NAME) or []),
        *(url for url in condarc.get("channels") or [] if url.rstrip("/").endswith(f"/{_NAME}")),
    ]
    if mirrors:
        return str(mirrors[0])
    root = (condarc.get("custom_channels") or {}).get(_NAME) or condarc.get("channel_alias")
    return f"{root.rstrip('/')}/{_NAME}" if root else None


def _from_rattler() -> str:
    from rattler import Channel, Config

    default = Channel(_NAME).base_url
    for original, mirrors in Config.load_from_default_locations("pixi").mirrors.items():
        if mirrors and default.startswith(original.rstrip("/") + "/"):
            return mirrors[0].rstrip("/") + default.removeprefix(original.rstrip("/"))
    return default
