"""An image's settings, its labels, and when its user is created.

Each setting gives its Dockerfile line and its change to an OCI config, side by side.
"""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from imgbuild.errors import BadInput
from imgbuild.fetch.claims import newer_drivers, obstacle
from imgbuild.host.files import Json
from imgbuild.lock import Base, Stack
from imgbuild.spec.model import Healthcheck, Spec

# GKE mounts the driver under /usr/local/nvidia without refreshing the loader's cache.
DRIVER_PATH = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PARENT_LABEL = "imgbuild.parent"
_BASE = "org.opencontainers.image.base"
_VERSIONS = ("cuda", "cudnn", "python", "driver")
_ACCOUNT_COMMAND = re.compile(r"\b(useradd|adduser|groupadd|addgroup)\b((?:\\\n|[^;&|\n])*)")
_WORD = re.compile(r"""(?<!\S)-u(?=\d)|[^\s="'()\\]+""")
# Their values are not the name of the account.
_OTHER_OPTIONS = re.compile(r"-[a-z]*[cgGp]|--(comment|gecos|gid|groups|ingroup|password)")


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
    spec: Spec,
    base_user: str,
    paths: Setting,
    env: Mapping[str, str],
    labels: Mapping[str, str],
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
    final += [_healthcheck(spec.healthcheck)] if spec.healthcheck else []
    workdir = [_fixed(f"WORKDIR {quoted(spec.workdir)}", WorkingDir=spec.workdir)] if spec.workdir else []
    named = [Setting(f"ENV {pairs(env)}", lambda config: _with_variables(config, env))] if env else []
    return Config((paths, *named), tuple(workdir), tuple(final))


def _healthcheck(check: Healthcheck) -> Setting:
    kind, *words = check.command
    if kind == "NONE":
        return _fixed("HEALTHCHECK NONE", Healthcheck={"Test": [kind]})
    # A Dockerfile would read a list, a continued line or a here-document into any other line.
    if kind == "CMD-SHELL" and not re.fullmatch(r"(?!.*(<<|  |\\$))\w[ -~]*", " ".join(words)):
        kind, words = "CMD", ["/bin/sh", "-c", " ".join(words)]
    flags = [
        f"--{key.replace('_', '-')}={it // 1000}.{it % 1000:03}".rstrip("0").rstrip(".") + "s"
        for key, it in check.times.items()
    ]
    flags += [f"--retries={check.retries}"] if check.retries else []
    line = " ".join(["HEALTHCHECK", *flags, "CMD", array(words) if kind == "CMD" else " ".join(words)])
    numbers = {key.title().replace("_", ""): it * 10**6 for key, it in check.times.items()}
    numbers |= {"Retries": check.retries} if check.retries else {}
    return _fixed(line, Healthcheck={"Test": [kind, *words], **numbers})


def _fixed(line: str, **values: object) -> Setting:
    return Setting(line, lambda config: values)


def _adding(line: str, key: str, entries: Mapping[str, object]) -> Setting:
    return Setting(line, lambda config: {key: {**(config.get(key) or {}), **entries}})


def search_paths(first: Iterable[str], last: Iterable[str], *, with_driver: bool) -> Setting:
    """Put folders before and after the base's PATH, and the driver's before its LD_LIBRARY_PATH."""
    head, tail = "".join(f"{folder}:" for folder in first), "".join(f":{folder}" for folder in last)

    def changes(config: Json) -> Json:
        old = variables(config)
        new = {"PATH": f"{head}{old.get('PATH', _DEFAULT_PATH)}{tail}"}
        libraries = ":".join(filter(None, [DRIVER_PATH, old.get("LD_LIBRARY_PATH")]))
        return _with_variables(config, new | ({"LD_LIBRARY_PATH": libraries} if with_driver else {}))

    line = f'ENV PATH="{escaped(head)}${{PATH}}{escaped(tail)}"'
    driver = f' \\\n    LD_LIBRARY_PATH="{DRIVER_PATH}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
    return Setting(line + driver * with_driver, changes)


def variables(config: Json) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in config.get("Env") or [])


def _with_variables(config: Json, new: Mapping[str, str]) -> Json:
    return {"Env": [f"{name}={value}" for name, value in {**variables(config), **new}.items()]}


def standard_labels(spec: Spec, base: Base, stack: Stack) -> dict[str, str]:
    """Make the labels that the spec and the lock give, as a plain Dockerfile build has them."""
    version = f"cuda{stack.cuda}" + (f"-cudnn{stack.cudnn}" if stack.cudnn else "")
    labels = {
        "org.opencontainers.image.title": spec.name,
        "org.opencontainers.image.description": spec.description,
        "org.opencontainers.image.version": version,
        f"{_BASE}.name": base.reference,
        f"{_BASE}.digest": base.digest,
        "com.nvidia.cudnn.version": stack.cudnn,
    }
    if spec.published:
        pin = spec.published.pin
        labels |= {f"{_BASE}.name": pin.reference.partition("@")[0], f"{_BASE}.digest": pin.digest}
        labels[PARENT_LABEL] = str(pin)
    own = _stack_labels(stack.model_dump(include=set(_VERSIONS)), stack.gpus, stack.frameworks)
    labels["imgbuild.gpu-drivers"] = ",".join(f"{gpu}={it}" for gpu, it in newer_drivers(stack).items())
    return {name: value for name, value in labels.items() if value} | own


def measured_labels(stack: Stack, facts: Json) -> dict[str, str]:
    """Make the `imgbuild.*` labels from what the probe read in the built files."""
    gpus = [gpu for gpu, code in facts["gpus"].items() if code != "unsupported" and not obstacle(stack, gpu)]
    installed = facts["packages"]
    return _stack_labels(
        facts, gpus, {name: installed[name] for name in stack.frameworks if name in installed}
    )


def _stack_labels(versions: Json, gpus: Iterable[str], frameworks: Mapping[str, str]) -> dict[str, str]:
    values = {key: versions[key] for key in _VERSIONS}
    values["gpus"] = ",".join(gpus)
    values["frameworks"] = ",".join(f"{name}=={version}" for name, version in frameworks.items())
    return {f"imgbuild.{key}": value for key, value in values.items() if value}


class UserSteps(NamedTuple):
    """The arguments of add_user.py, at the place where it runs."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def user_steps(spec: Spec) -> UserSteps:
    """Decide when the spec's `user` is created: before its steps, by one of them, or after them."""
    if not spec.user:
        return UserSteps()
    commands = [match for step in (*spec.setup, *spec.run) for match in _ACCOUNT_COMMAND.finditer(step)]
    additions = [match[2] for match in commands if "user" in match[1]]
    if any(_names(arguments, spec.user.partition(":")[0]) for arguments in additions):
        return UserSteps()
    # A variable may hold this user's name, and useradd fails for an account that exists.
    if any(re.search(r"[$`]", arguments) for arguments in additions):
        return UserSteps(after=(spec.user,))
    ids = sorted({word for match in commands for word in _WORD.findall(match[2]) if word.isdecimal()})
    workdir = [spec.workdir] if spec.workdir else []
    return UserSteps(before=(*(f"--taken={number}" for number in ids), spec.user, *workdir))


def _names(arguments: str, user: str) -> bool:
    words = ["", *_WORD.findall(arguments)]
    return any(word == user and not _OTHER_OPTIONS.fullmatch(option) for option, word in pairwise(words))


def _one_line(text: object) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f]", str(text)):
        raise BadInput(
            f"a Dockerfile cannot hold the line break or control character in {text!r}",
            "Put the value on one line, or ship it as a file with `copy`.",
        )
    return str(text)


def escaped(text: object) -> str:
    """Escape text for use between double quotes in ENV, LABEL and WORKDIR."""
    return re.sub(r'[\\"$]', r"\\\g<0>", _one_line(text))


def quoted(text: object) -> str:
    return f'"{escaped(text)}"'


def word(text: object) -> str:
    """Escape an element of COPY's array, which is expanded as an unquoted word after its JSON is read."""
    return re.sub(r"""[\\"'$]""", r"\\\g<0>", _one_line(text))


def array(items: Iterable[str]) -> str:
    return json.dumps(list(items), ensure_ascii=False)


def shell(text: object) -> str:
    return shlex.quote(_one_line(text))


def pairs(values: Mapping[str, str]) -> str:
    def key(name: str) -> str:
        return name if re.fullmatch(r"\w[\w./-]*", name, re.ASCII) else quoted(name)

    return " \\\n    ".join(f"{key(name)}={quoted(value)}" for name, value in values.items())


FILTERS: dict[str, Callable[..., str]] = {f.__name__: f for f in (escaped, quoted, word, array, shell, pairs)}
"""The template's filters, which keep users' text as text in a Dockerfile."""
