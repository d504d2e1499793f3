"""An image's settings. Each one gives its Dockerfile line and its change to an OCI config, side by side."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from imgbuild.files import Json
from imgbuild.recipe.escaping import array, escaped, pairs, quoted
from imgbuild.spec.model import Spec

# GKE mounts the driver under /usr/local/nvidia without refreshing the loader's cache.
DRIVER_PATH = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Setting(NamedTuple):
    dockerfile: str
    changes: Callable[[Json], Json]
    """Takes the config so far, and returns the keys that the line sets."""


@dataclass(frozen=True)
class Config:
    """The settings, by where they stand among the spec's steps."""

    environment: tuple[Setting, ...]
    """First of all."""
    workdir: tuple[Setting, ...]
    """After the user is created, so that the folder is theirs."""
    final: tuple[Setting, ...]

    def apply(self, inherited: Json) -> Json:
        config = dict(inherited)
        for setting in (*self.environment, *self.workdir, *self.final):
            config |= setting.changes(config)
        return config


def make_config(
    spec: Spec, base_user: str, search_path: Sequence[str], env: Mapping[str, str], labels: Mapping[str, str]
) -> Config:
    user = spec.user or base_user or "root"
    final = [_adding("LABEL " + pairs(labels), "Labels", labels), _fixed(f"USER {escaped(user)}", User=user)]
    if spec.expose:
        ports: Json = {port: {} for port in spec.expose}
        final.append(_adding(f"EXPOSE {' '.join(ports)}", "ExposedPorts", ports))
    if spec.entrypoint is not None:
        # As in a Dockerfile, a new entrypoint drops the base's command.
        final.append(
            _fixed(f"ENTRYPOINT {array(spec.entrypoint)}", Entrypoint=list(spec.entrypoint), Cmd=None)
        )
    if spec.cmd is not None:
        final.append(_fixed(f"CMD {array(spec.cmd)}", Cmd=list(spec.cmd)))
    workdir = [_fixed(f"WORKDIR {quoted(spec.workdir)}", WorkingDir=spec.workdir)] if spec.workdir else []
    variables = Setting(f"ENV {pairs(env)}", lambda config: _with_variables(config, env))
    return Config((_search_paths(search_path), variables), tuple(workdir), tuple(final))


def _fixed(line: str, **values: object) -> Setting:
    return Setting(line, lambda config: values)


def _adding(line: str, key: str, entries: Mapping[str, object]) -> Setting:
    return Setting(line, lambda config: {key: {**(config.get(key) or {}), **entries}})


def _search_paths(folders: Iterable[str]) -> Setting:
    """Put folders before the base's PATH, and the driver's before its LD_LIBRARY_PATH."""
    path = ":".join(folders)

    def changes(config: Json) -> Json:
        old = _variables(config)
        libraries = ":".join(filter(None, [DRIVER_PATH, old.get("LD_LIBRARY_PATH")]))
        new = {"PATH": f"{path}:{old.get('PATH', _DEFAULT_PATH)}", "LD_LIBRARY_PATH": libraries}
        return _with_variables(config, new)

    line = (
        f'ENV PATH="{escaped(path)}:${{PATH}}" \\\n'
        f'    LD_LIBRARY_PATH="{DRIVER_PATH}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
    )
    return Setting(line, changes)


def _variables(config: Json) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in config.get("Env") or [])


def _with_variables(config: Json, new: Mapping[str, str]) -> Json:
    return {"Env": [f"{name}={value}" for name, value in {**_variables(config), **new}.items()]}
