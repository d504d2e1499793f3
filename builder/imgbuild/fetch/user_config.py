"""Reads the settings that the user's pip, uv and conda have, from the places that their manuals name."""

import configparser
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from uv import find_uv_bin

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.settings import Index, IndexSettings
from imgbuild.host.cache import Folder
from imgbuild.host.credentials import Login, origin, read_netrc, split_login
from imgbuild.host.http import BUNDLE_VARIABLES, Network, environment_proxies
from imgbuild.host.process import run
from imgbuild.host.settings import read_settings
from imgbuild.lock import LockedFile
from imgbuild.spec.reading import read_yaml
from imgbuild.spec.text import parse_toml

CONDA_FORGE = "conda-forge"
# Anaconda's own packages do not mix with conda-forge's.
_NOT_CHANNELS = ("defaults", "nodefaults", "main", "r", "free")
_CONDARC_FILES = (
    "~/.mambarc",
    "~/.condarc",
    "~/.conda/.condarc",
    "~/.config/conda/.condarc",
    "/etc/conda/.condarc",
)


def index_settings(*, offline: bool = False) -> IndexSettings:
    """Read the user's settings for pip and uv.

    Variables win over files, and at the same level uv wins over pip.
    """
    pip_variables = _pip_variables()
    pip = _pip_files() | pip_variables
    uv = [_uv_variables(), *_uv_files()]

    defaults = [
        *_uv_indexes(uv[:1], "default"),
        *map(_as_index, pip_variables.get("index-url", "").split()),
        *_uv_indexes(uv[1:], "default"),
        *map(_as_index, pip.get("index-url", "").split()),
    ] or [Index(uvs_own_index())]
    extras = [*_uv_indexes(uv, "extra"), *map(_as_index, pip.get("extra-index-url", "").split())]
    extras, default = list(dict.fromkeys(index for index in extras if index != defaults[0])), defaults[0]
    if not default.is_local and not all(index.is_local for index in extras):
        # The first index that has a name supplies it, so the public one goes last however it is named.
        *extras, default = sorted([*extras, default], key=lambda index: is_public(index.url))
    find_links = [*_uv_indexes(uv, "flat"), *map(_as_index, pip.get("find-links", "").split())]
    insecure = [host for table in uv for host in table.get("allow-insecure-host", [])]
    client_cert = pip.get("client-cert") or os.environ.get("SSL_CLIENT_CERT")
    network = replace(
        _network(pip),
        client_certs=((_certificate(client_cert), None),) if client_cert else (),
        trusted_hosts=(*pip.get("trusted-host", "").split(), *(host.split("://")[-1] for host in insecure)),
    )
    return IndexSettings(
        default=default,
        offline=offline,
        extras=tuple(extras),
        find_links=tuple(dict.fromkeys(find_links)),
        others=(*defaults[1:], *_uv_indexes(uv, "explicit")),
        no_index=_is_true(pip.get("no-index")) or any(table.get("no-index") for table in uv),
        netrc=read_netrc(),
        network=network,
        timeout=_number("timeout", pip, IndexSettings.timeout),
        retries=int(_number("retries", pip, IndexSettings.retries)),
        asks_all=os.environ.get("UV_INDEX_STRATEGY", "").startswith("unsafe"),
    )


def pips_network() -> Network:
    """Read only the proxy and the CAs, which servers other than indexes may need too."""
    return _network(_pip_files() | _pip_variables())


def _network(pip: dict[str, str]) -> Network:
    authorities = filter(None, [pip.get("cert"), *map(os.environ.get, BUNDLE_VARIABLES)])
    return Network(
        environment_proxies(pip.get("proxy")), tuple(dict.fromkeys(map(_certificate, authorities)))
    )


@cache
def uvs_own_index() -> str:
    """Ask uv which index it uses when none is configured."""
    command = [find_uv_bin(), "pip", "compile", "-", "--python", sys.executable]
    command += ["--no-config", "--offline", "--no-header", "--emit-index-url", "--color=never"]
    # With no cache, uv would first start Python to ask about it.
    command.append(f"--cache-dir={Folder.UV.path()}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    result = run(command, env=env)
    if found := re.search(r"--index-url (\S+)", result.stdout):
        return found[1]
    raise SurroundingsError(
        f"uv does not name its default index: {result.stderr.strip()}", "Name an index in PIP_INDEX_URL."
    )


def is_public(url: str) -> bool:
    return origin(url) == origin(uvs_own_index())


def _pip_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith("PIP_") and value}
    return {_option(name.removeprefix("PIP_")): value for name, value in variables.items()}


def _as_index(location: str, folder: Path | None = None) -> Index:
    if not re.match(r"\w+://|file:", location):
        return Index(((folder or Path.cwd()) / os.path.expanduser(location)).absolute().as_uri())
    return Index(*split_login(location))


def _option(name: str) -> str:
    name = name.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(name, name)


def _config_folders() -> tuple[list[Path], Path]:
    system = [Path(folder) for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    return system, Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


def _pip_files() -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return {}
    system, user = _config_folders()
    home = Path(os.path.expanduser("~"))
    macos = "Library/Application Support/pip"
    folders = [*(folder / "pip" for folder in system), Path("/etc"), Path("/", macos)]
    if not os.path.exists(chosen):
        folders += [home / ".pip", user / "pip", home / macos]
    folders += [Path(sys.prefix), Path(os.environ.get("VIRTUAL_ENV") or sys.prefix)]

    parser = configparser.RawConfigParser()
    for file in [*(folder / "pip.conf" for folder in folders), Path(chosen)]:
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):
            # The parser's own message quotes the line, which may hold a password.
            raise BadInput(
                f"{file} is not a valid pip configuration", "`pip config list` says why."
            ) from None
    sections = (section for section in ("global", "download", "install") if parser.has_section(section))
    return {_option(name): value for section in sections for name, value in parser.items(section)}


def _uv_variables() -> dict[str, Any]:
    """Return the variables, in the shape of a uv.toml."""

    def entry(text: str, default: bool) -> dict[str, Any]:
        named = re.match(r"([\w.-]+)=(.*)", text)
        return {"name": named and named[1], "url": named[2] if named else text, "default": default}

    def words(name: str) -> list[str]:
        return os.environ.get(name, "").split()

    return {
        "index": [
            *(entry(text, True) for text in words("UV_DEFAULT_INDEX") + words("UV_INDEX_URL")),
            *(entry(text, False) for text in words("UV_INDEX") + words("UV_EXTRA_INDEX_URL")),
        ],
        "find-links": [link for link in os.environ.get("UV_FIND_LINKS", "").split(",") if link],
        "allow-insecure-host": words("UV_INSECURE_HOST"),
    }


def _uv_files() -> list[dict[str, Any]]:
    """Return the project's, the user's and the system's settings, in that order, each with its `folder`."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return _uv_tables(Path(chosen))
    if _is_true(os.environ.get("UV_NO_CONFIG")):
        return []
    system, user = _config_folders()
    project = [
        folder / name
        for folder in (Path.cwd(), *Path.cwd().parents)
        for name in ("uv.toml", "pyproject.toml")
    ]
    levels = (project, [user / "uv/uv.toml"], [folder / "uv/uv.toml" for folder in (*system, Path("/etc"))])
    return [table for files in levels for table in next(filter(None, map(_uv_tables, files)), [])]


def _uv_tables(file: Path) -> list[dict[str, Any]]:
    try:
        table = parse_toml(file.read_text(encoding="utf-8-sig"))
    except OSError:
        return []
    except ValueError as error:
        if file.name == "pyproject.toml":
            return []  # As for uv, a broken project nearby is no reason to stop.
        raise BadInput(f"{file}: {error}", "Fix it, or set UV_NO_CONFIG=1.") from None
    if file.name == "pyproject.toml":
        table = table.get("tool", {}).get("uv")
    if table is None:
        return []
    return [{**part, "folder": file.absolute().parent} for part in (table.get("pip", {}), table)]


def _uv_indexes(tables: list[dict[str, Any]], wanted: str) -> list[Index]:
    """List the indexes of one kind: default, extra, flat or explicit."""
    found = []
    for table in tables:
        try:
            entries = [
                *table.get("index", []),
                *([{"url": table["index-url"], "default": True}] if "index-url" in table else []),
                *({"url": url} for url in table.get("extra-index-url", [])),
                *({"url": url, "format": "flat"} for url in table.get("find-links", [])),
            ]
            found += [_uv_index(entry, table.get("folder")) for entry in entries if _kind(entry) == wanted]
        except (AttributeError, KeyError, TypeError):
            raise BadInput(
                f"uv's configuration in {table.get('folder')} has an index that cannot be read",
                "Give each [[index]] table a `url`, or set UV_NO_CONFIG=1.",
            ) from None
    return found


def _kind(entry: dict[str, Any]) -> str:
    if entry.get("format") == "flat":
        return "flat"
    return next((kind for kind in ("explicit", "default") if entry.get(kind)), "extra")


def _uv_index(entry: dict[str, Any], folder: Path | None) -> Index:
    index = _as_index(entry["url"], folder)
    prefix = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", (entry.get("name") or "").upper())
    user, password = (os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not user and not password:
        return index
    return Index(index.url, Login(user or (index.login.user if index.login else ""), password))


def _certificate(location: str) -> Path:
    path = Path(os.path.expanduser(location)).absolute()
    if not path.exists():
        raise BadInput(
            f"the certificate file {path} does not exist",
            "Fix `cert` or `client-cert` in pip's configuration, or the SSL_* or *_CA_BUNDLE variable.",
        )
    return path


def _number(option: str, pip: dict[str, str], default: float) -> float:
    text = os.environ.get(f"UV_HTTP_{option.upper()}") or pip.get(option)
    if text and not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        raise BadInput(f"pip's or uv's {option} is {text!r}, which is not a number", "Fix that setting.")
    return float(text) if text else default


def _is_true(text: str | None) -> bool:
    return (text or "").lower() in ("1", "true", "yes", "on", "y", "t")


class ToolPackage(LockedFile):
    """A conda package for the host, which no lock holds."""

    subdir: str
    channel: str


def channel_index(name: str = CONDA_FORGE) -> Index:
    """Return the address of a conda channel, or of the user's mirror of it."""
    mirror = read_settings().conda_channel if name == CONDA_FORGE else None
    return _as_index((mirror or _from_conda(name) or _from_rattler(name)).rstrip("/") + "/")


def conda_channels() -> list[str]:
    """Name the channels that the user's conda asks, in its order. conda-forge is always among them."""
    names = (channel_name(it) for it in _listed_channels())
    return [it for it in dict.fromkeys([*names, CONDA_FORGE]) if it not in _NOT_CHANNELS]


def channel_name(entry: str) -> str:
    """Name a channel. Of an address, that is the last part, with its label if it has one."""
    last = re.search(r"[^/]+(/label/[^/]+)?$", entry.rstrip("/"))
    return last[0] if last and ("://" in entry or entry.startswith("/")) else entry


def _listed_channels() -> list[str]:
    listed = [it.strip() for it in os.environ.get("CONDA_CHANNELS", "").split(",") if it.strip()]
    return [
        os.path.expandvars(it) for it in (*listed, *(it for rc in _condarcs() for it in rc.channels or ()))
    ]


class _Condarc(BaseModel):
    channels: list[str] | None = None
    mirrored_channels: dict[str, list[str] | None] | None = None
    custom_channels: dict[str, str] | None = None
    channel_alias: str | None = None


def _condarcs() -> Iterator[_Condarc]:
    for name in filter(None, (os.environ.get("CONDARC"), *_CONDARC_FILES)):
        path = Path(os.path.expanduser(name))
        try:
            if os.path.isfile(path):
                yield _Condarc.model_validate(read_yaml(path, typed=True) or {})
        except ValidationError:
            raise BadInput(
                f"{path} is not a valid conda configuration", "Fix it, or set IMGBUILD_CONDA_CHANNEL."
            ) from None


def _from_conda(name: str) -> str | None:
    def addresses(channels: list[str]) -> list[str]:
        return [it for it in channels if it != name and channel_name(it) == name]

    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    if alias and name == CONDA_FORGE:
        return f"{alias.rstrip('/')}/{name}"
    for condarc in _condarcs():
        root = (condarc.custom_channels or {}).get(name.partition("/")[0])
        mirrors = [
            *((condarc.mirrored_channels or {}).get(name) or []),
            *addresses(condarc.channels or []),
            *([f"{root.rstrip('/')}/{name}"] if root else []),
        ]
        if mirrors:
            return os.path.expandvars(mirrors[0])
        alias = alias or condarc.channel_alias
    default = alias and os.path.expandvars(f"{alias.rstrip('/')}/{name}")
    return next(iter(addresses(_listed_channels())), default)


def _from_rattler(name: str) -> str:
    from rattler import Channel, Config

    default = Channel(name).base_url
    for original, mirrors in Config.load_from_default_locations("pixi").mirrors.items():
        if mirrors and default.startswith(original.rstrip("/") + "/"):
            return mirrors[0].rstrip("/") + default.removeprefix(original.rstrip("/"))
    return default
