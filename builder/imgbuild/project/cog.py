"""Reads Cog's cog.yaml, as the Dockerfile that Cog would make of it."""

import re
from functools import partial

from imgbuild.project.docker.copies import ignore_rules
from imgbuild.project.docker.instructions import Reader
from imgbuild.project.docker.stage import Placed
from imgbuild.project.dockerfiles import add_stage
from imgbuild.project.findings import Findings
from imgbuild.project.installs import add_install
from imgbuild.spec.projects.pip_files import parse_line
from imgbuild.spec.projects.pip_options import Install

_HINTS = {"cuda": "cuda", "cudnn": "cudnn", "python_version": "python"}
_HOME = "/src"


def read_cog(found: Findings, name: str) -> None:
    document = found.yaml_of(name)
    build, folder = dict(document.pop("build", None) or {}), (found.folder / name).parent
    for key, own in _HINTS.items():
        if version := re.match(r"\d+(\.\d+)?", build.pop(key, "")):
            found.hints[own] = version[0]
    reader = Reader(found, name, folder, where=name)
    reader.start("python")
    stage = reader.stage
    stage.apt += (it for line in build.pop("system_packages", None) or () for it in line.split())
    for variable, _, value in (it.partition("=") for it in document.pop("environment", None) or ()):
        stage.set_env(variable, value, name)

    installs = [parse_line(it) for it in build.pop("python_packages", None) or ()]
    if file := build.pop("python_requirements", None):
        installs.append(Install(files=[(folder / file).relative_to(found.folder).as_posix()]))
    stage.requests += (partial(add_install, install=it, where=name) for it in installs)
    for step in (*(build.pop("pre_install", None) or ()), *(build.pop("run", None) or ())):
        has_secret = isinstance(step, dict) and bool(step.get("mounts"))
        reader.shell(step["command"] if isinstance(step, dict) else step, "it may read a secret" * has_secret)
    stage.history.append(Placed(_HOME, folder, name, is_copy=True))
    stage.workdir = _HOME
    add_stage(found, stage, ignore_rules(found, name, folder))

    version = build.pop("sdk_version", "")
    for key in ("run", "predict", "train"):
        if entry := document.pop(key, None):
            add_install(found, Install(requirements=[f"cog=={version}" if version else "cog"]), name)
            found.left.append(f"{name}: Cog's server for {entry}; set `cmd` to start one")
    unused = [*(f"build.{key}" for key in build if key != "gpu"), *document]
    found.left += [f"{name}: `{key}`, which only Cog has a use for" for key in unused]
