"""Ordinary Dockerfiles, given every advantage that does not change what they are."""

import os
import shutil
import time
from pathlib import Path

import uv

from benchmarks.sites import OS_TAG, Release, Site, timed
from benchmarks.traffic import watching
from imgbuild.engine.podman import own_limits
from imgbuild.lock import Wheel

_UV = "/inputs/tools/uv pip install --no-cache --python /opt/venv/bin/python --compile-bytecode"
INSTALLERS = {
    "pip": "/opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check --compile",
    "uv": _UV,
    "tuned": _UV,
}
"""`tuned` also gives the heavy packages a layer of their own, and uses the engine's registry cache."""

_HEAVY = 8_000_000
_BUILDKIT = {"DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}


def release_baseline(site: Site, installer: str, wheels: dict[Wheel, Path]) -> Release:
    context, tag = site.folder / "context", f"{site.repository}:{installer}"
    is_tuned, is_podman = installer == "tuned", site.engine.name == "podman"
    (context / "tools").mkdir(parents=True, exist_ok=True)
    shutil.copy(uv.find_uv_bin(), context / "tools" / "uv")
    for wheel, path in wheels.items():
        folder = context / ("light" if is_tuned and wheel.size < _HEAVY else "heavy")
        folder.mkdir(exist_ok=True)
        if not (folder / path.name).exists():
            os.link(path, folder / path.name)

    def build(command: str, *options: str) -> None:
        lines = [f"FROM {OS_TAG}"]
        for name in filter(lambda name: (context / name).exists(), ("heavy", "light")):
            # Podman would hash what a step mounts, which a Dockerfile that downloads does not pay for.
            mounts = [f"--mount=type=bind,source={it},target=/inputs/{it}" for it in ("tools", name)]
            files = [f"/inputs/{name}/{path.name}" for path in sorted((context / name).iterdir())]
            lines.append(" ".join(["RUN", *([] if is_podman else mounts), command, *files]))
        (context / "Dockerfile").write_text("\n".join(lines))
        own = ["--layers", "--pull=never", "--tls-verify=false", f"--volume={context}:/inputs:ro"]
        own += [f"--ulimit={limit}" for limit in own_limits()]
        words = [*site.engine.cli(), "build", "--quiet", "--network=none", *(own if is_podman else [])]
        timed([*words, *options, str(context)], site.env | _BUILDKIT, site.folder)

    options, pushes = [f"--tag={tag}"], is_tuned and "containerd" in site.engine.describe()
    if is_tuned and is_podman:
        options += [f"--cache-{way}={site.repository}-cache" for way in ("from", "to")]
    elif is_tuned:
        options += [f"--cache-from={tag}", "--build-arg=BUILDKIT_INLINE_CACHE=1"]
    if pushes:
        options.append("--output=type=image,push=true,unpack=false")
    if not is_podman:
        # BuildKit copies its context. A Dockerfile that downloads pays no such cost, so that is not timed.
        build("true")
    os.sync()
    with watching(site.registry) as traffic:
        began = time.perf_counter()
        build(f"{INSTALLERS[installer]} --no-index --no-deps", *options)
        if not pushes:
            site.transfer("push", tag)
        pushed = time.perf_counter() - began
        started = site.start(tag)
    return Release(pushed, started, traffic, site.registry.tags("benchmark")[installer])
