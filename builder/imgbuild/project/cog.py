"""Reads Cog's cog.yaml."""

import re
import shlex

from imgbuild.project.dockerfiles import add_pip_install
from imgbuild.project.findings import Findings, from_images, quoted


def read_cog(found: Findings, name: str) -> None:
    document = found.yaml_of(name)
    build = dict(document.get("build") or {})
    for key, own in (("cuda", "cuda"), ("python_version", "python"), ("cudnn", "cudnn")):
        if key in build:
            found.keys[own] = _minor(build.pop(key))
    for package in build.pop("system_packages", None) or ():
        found.add_apt(package)
    _add_pip_lines(found, build.pop("python_packages", None) or [], name)
    if requirements := build.pop("python_requirements", None):
        found.add("requirements", from_images(requirements))
    for step in build.pop("run", None) or ():
        command = step if isinstance(step, str) else step.get("command", "")
        if re.fullmatch(r"pip3? install [^&;|]*", command):
            add_pip_install(found, shlex.split(command)[2:], name)
        else:
            found.left.append(f"{name}: the step {quoted(command)}")
    found.left += [f"{name}: build.{key}" for key in build if key != "gpu"]
    found.keys["workdir"] = "/src"
    if "predict" in document:
        found.add("packages", "cog")
        found.left.append(f"{name}: Cog's server for {document['predict']}; set `cmd` to start one")


def _add_pip_lines(found: Findings, lines: list[str], where: str) -> None:
    options = [word for line in lines if line.startswith("-") for word in line.split()]
    plain = [re.sub(r"^file:(?!/)", "", line) for line in lines if not line.startswith("-")]
    if any(option.endswith(("index-url", "-i")) for option in options):
        # Such a line is for all packages, and most of them are on the default index too.
        special = [line for line in plain if "+" in line and "://" not in line]
        add_pip_install(found, [*options, *special], where)
        options = []
    add_pip_install(found, [*(word.removeprefix("file:") for word in options), *plain], where)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2]).removesuffix(".*")
