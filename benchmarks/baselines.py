"""Ordinary Dockerfiles, given every advantage that does not change what they are."""

import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import uv

from benchmarks.sites import OS_TAG, Release, Site
from benchmarks.traffic import watching
from imgbuild.engine import Build
from imgbuild.spec.model import DEFAULT_PLATFORM

INSTALLERS = {
    "pip": "/opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check --compile",
    "uv": "/inputs/uv pip install --no-cache --python /opt/venv/bin/python --compile-bytecode",
}
_DOCKERFILE = f"FROM {OS_TAG}\nRUN --mount=type=bind,source=inputs,target=/inputs {{command}}\n"


def release_baseline(site: Site, installer: str, wheels: Iterable[Path]) -> Release:
    inputs, tag = site.folder / "context" / "inputs", f"{site.repository}:{installer}"
    if not inputs.exists():
        inputs.mkdir(parents=True)
        shutil.copy(uv.find_uv_bin(), inputs / "uv")
    for wheel in wheels:
        if not (inputs / wheel.name).exists():
            os.link(wheel, inputs / wheel.name)

    def build(command: str, tag: str) -> None:
        (inputs.parent / "Dockerfile").write_text(_DOCKERFILE.format(command=command))
        site.engine.build(Build(inputs.parent, tag, DEFAULT_PLATFORM, network=False))

    # BuildKit copies its context. A Dockerfile that downloads pays no such cost, so that is not timed.
    build("true", "localhost/benchmark/context:latest")
    os.sync()
    with watching(site.registry) as traffic:
        began = time.perf_counter()
        build(f"{INSTALLERS[installer]} --no-index --no-deps /inputs/*.whl", tag)
        site.start(tag)
        built = time.perf_counter() - began
        push = site.transfer("push", tag)
    return Release(built, push.seconds, traffic, site.registry.tags("benchmark")[installer])
