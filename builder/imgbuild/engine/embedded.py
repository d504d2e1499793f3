"""A Podman from conda-forge that lives in the cache, for hosts with no engine."""

import json
import os
import resource
import shlex
from pathlib import Path

from imgbuild import fetch
from imgbuild.engine.podman import Podman
from imgbuild.files import write_atomic
from imgbuild.paths import cache_dir

PACKAGES = ["podman >=5.8,<6", "runc >=1.2", "libsqlite", "isa-l"]


def is_set_up() -> bool:
    return (cache_dir() / "podman/bin/podman").exists()


def embedded_podman(home: Path | None = None) -> Podman:
    prefix = fetch.conda_environment("podman", PACKAGES)
    home = home or cache_dir("podman")
    q = lambda value: json.dumps(str(value), ensure_ascii=False)
    limits = [
        f"{n}={h}:{h}"
        for n, r in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC))
        for h in [resource.getrlimit(r)[1]]
    ]
    files = {
        ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
        "storage.conf": f'[storage]\ndriver = "overlay"\ngraphroot = {q(home / "storage")}\nrunroot = {q(home / "run/storage")}\n',
        "containers.conf": f"""[containers]
netns = "host"
log_driver = "none"
default_sysctls = []
default_ulimits = {json.dumps(limits)}
seccomp_profile = {q(prefix / "share/containers/seccomp.json")}
[network]
network_config_dir = {q(home / "networks")}
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
runtime = "runc"
conmon_path = [{q(prefix / "bin/conmon")}]
helper_binaries_dir = [{q(prefix / "lib/podman")}]
tmp_dir = {q(home / "run/libpod")}
[engine.runtimes]
runc = [{q(prefix / "bin/runc")}]
""",
        "bin/podman": f"""#!/bin/sh
export PODMAN_IGNORE_CGROUPSV1_WARNING=1 HOME={shlex.quote(str(home))}
export CONTAINERS_CONF="$HOME/containers.conf" CONTAINERS_STORAGE_CONF="$HOME/storage.conf" TMPDIR="$HOME/tmp" XDG_RUNTIME_DIR="$HOME/run"
exec {shlex.quote(str(prefix / "bin/podman"))} "$@"
""",
    }
    for name, text in files.items():
        if not (home / name).exists() or (home / name).read_text() != text:
            write_atomic(home / name, text)
    for name in ("tmp", "run"):
        (home / name).mkdir(exist_ok=True)
    (home / "bin/podman").chmod(0o755)
    return Podman(home / "bin/podman", "embedded")
