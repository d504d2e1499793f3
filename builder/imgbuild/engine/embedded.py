"""A Podman from conda-forge that lives in the cache, for hosts with no engine."""

import json
import os
import pwd
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from imgbuild.engine.failures import EngineError
from imgbuild.engine.podman import Podman, own_limits
from imgbuild.engine.storage import Storage
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.conda import conda_environment
from imgbuild.host import progress
from imgbuild.host.cache import Folder, cache_dir, not_ours
from imgbuild.host.files import Json, atomic_file

Mode = Literal["root", "rootless", "single-id"]
"""Which user IDs a container can have."""

_OWNERS = ("chown", "fchown", "lchown", "fchownat")
_SWITCHES = ("setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid", "setgroups")

# engine/storage.py writes the storage of this series.
# Podman links to SQLite without saying so. fuse-overlayfs is for where the kernel's overlay cannot work.
PACKAGES = ["podman >=5.8,<6", "runc >=1.2", "libsqlite", "fuse-overlayfs", "isa-l"]

_INSTALL = "Install Docker or Podman from your distribution"
_NO_NAMESPACES = (
    r"user namespaces|cannot clone|cannot re-?exec|failed to reexec|uid_map|cannot set up namespace"
)
_NOTICES = {
    "root": "As root, Podman also keeps a little state in /run and in /var/lib/containers/cache.",
    "rootless": "One idle Podman process stays behind, to hold its user namespace.",
    "single-id": "One idle Podman process stays behind, to hold its user namespace.\n"
    "warning: this user has no subordinate IDs, so containers run as root alone and every file that a build "
    "step makes belongs to root. To lift that, install uidmap and give the user ranges in /etc/subuid and "
    "/etc/subgid.",
}

_WRAPPER = """\
#!/bin/sh
# The embedded Podman, with its settings and storage in imgbuild's cache. imgbuild rewrites this file.
home={home} prefix={prefix} state={state}
[ ! -f "$HOME/.docker/config.json" ] || export DOCKER_CONFIG="${{DOCKER_CONFIG:-$HOME/.docker}}"
# Podman looks for its signature policy under HOME, and no setting moves it.
export HOME="$home" PATH="$home/helpers:$PATH" XDG_RUNTIME_DIR="$state/run" PODMAN_IGNORE_CGROUPSV1_WARNING=1
export CONTAINERS_CONF="$home/containers.conf" CONTAINERS_STORAGE_CONF="$home/storage.conf"
# In its own format, a build drops the image's HEALTHCHECK, SHELL and ONBUILD.
export BUILDAH_FORMAT="${{BUILDAH_FORMAT:-docker}}"
unset XDG_CONFIG_HOME XDG_DATA_HOME XDG_CACHE_HOME CONTAINER_HOST CONTAINER_CONNECTION
# Podman expects a reboot to empty its runtime folder.
read -r boot < /proc/sys/kernel/random/boot_id
if [ ! -d "$state/boot/$boot" ]; then
    mkdir -p "$state/boot" "$home/tmp"
    (
        flock 9
        [ ! -d "$state/boot/$boot" ] || exit 0
        rm -rf "$state/run"
        mkdir -m 700 "$state/run" "$state/boot/$boot"
    ) 9> "$state/boot/lock"
fi
# A container's terminal is handed over through a socket in TMPDIR, and the path of a socket must be short.
case "$1" in run | start | exec) [ ${{#home}} -lt 80 ] || export TMPDIR=/tmp ;; esac
# Builds take neither slirp4netns nor their seccomp profile from containers.conf.
case "$1 $2" in "image build" | "buildx build") shift ;; esac
if [ "$1" = build ]; then
    shift; set -- build --network=host --security-opt "seccomp=$home/seccomp.json" "$@"
fi
{user}exec "$prefix/bin/podman" "$@"
"""
_SINGLE_USER = """\
# Podman fails if it finds ranges for this name in /etc/subuid and cannot use them.
export USER=imgbuild-single-id
"""
_SLIRP = """\
#!/bin/sh
# Its sandbox holds only /etc and /run, and it must read the resolver's address. WSL keeps that elsewhere.
case $(command -p readlink -f /etc/resolv.conf) in
    /etc/* | /run/*) ;;
    *) for word; do shift; [ "$word" = --enable-sandbox ] || set -- "$@" "$word"; done ;;
esac
exec {prefix}/bin/slirp4netns "$@"
"""
_FORWARDER = r"""#!/bin/sh
# The path of its socket must be short. And 0.0.0.0 and :: each name one family of addresses, as in Docker.
cd {state}/run || exit
exec {prefix}/libexec/podman/rootlessport <<END
$(command -p sed -E -e 's/}}$/,"TmpDir":"."}}/' \
    -e 's/("host_ip":"0\.0\.0\.0"[^}}]*"(tcp|udp))"/\14"/g' -e 's/("host_ip":"::"[^}}]*"(tcp|udp))"/\16"/g')
END
"""


def is_set_up() -> bool:
    return _is_home(cache_dir() / Folder.PODMAN.folder)


def _is_home(folder: Path) -> bool:
    return (folder / "bin/podman").is_file() and wrapper_home(folder / "bin/podman") is not None


def wrapper_home(program: Path) -> Path | None:
    """Return the embedded Podman's folder, if a user has put its wrapper on PATH as `program`."""
    with program.open("rb") as stream:
        return program.resolve().parents[1] if stream.read(64) == _WRAPPER.encode()[:64] else None


def embedded_podman(home: Path | None = None, *, offline: bool = False) -> Podman:
    """Set it up, if need be, with its settings and storage in `home`: by default, in the cache."""
    if sys.platform != "linux":
        raise SurroundingsError(
            "the embedded Podman runs on Linux alone",
            "Install Docker Desktop, or Podman (`brew install podman`, `podman machine init --now`).",
        )
    home = (home or Folder.PODMAN.path()).resolve()
    if re.search(r'[:,"\\\n]', str(home)):
        raise SurroundingsError(
            f"Podman cannot mount images under {home}",
            "Set IMGBUILD_CACHE to a path with no colon, comma, quotation mark or backslash.",
        )
    # Another process may be writing the wrapper just now.
    is_used = any(path.name != "bin" or (path / "podman").exists() for path in home.glob("*"))
    if is_used and not _is_home(home):
        raise not_ours(home)
    prefix, mode = conda_environment("podman", PACKAGES, offline=offline), _current_mode()
    new = not (home / mode).exists()
    for name, text in _files(home, prefix, mode).items():
        _write(home / name, text)
    try:
        engine = _start(home, mode)
    except SurroundingsError as error:
        raise _cannot_start(error) from error
    if new:
        progress.say(f"Set up the embedded Podman in {home}. {_NOTICES[mode]}")
    return engine


def _start(home: Path, mode: Mode) -> Podman:
    """Start Podman. If the cache has moved, drop its list of containers, which holds the old paths."""
    storage = home / mode / "storage"
    try:
        return Podman(home / "bin/podman", storage=Storage(storage), single_id=mode == "single-id")
    except EngineError as error:
        databases = [*storage.glob("db.sql*"), *storage.glob("libpod/bolt_state.db")]
        if not databases or "database configuration mismatch" not in error.output:
            raise
        for database in databases:
            database.unlink(missing_ok=True)
        return _start(home, mode)


def _current_mode() -> Mode:
    if os.geteuid() == 0:
        return "root"
    mappable = shutil.which("newuidmap") and shutil.which("newgidmap")
    return "rootless" if mappable and _has_range("subuid") and _has_range("subgid") else "single-id"


def _has_range(table: str) -> bool:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    with suppress(OSError):
        return any(line.partition(":")[0] in names for line in Path("/etc", table).read_text().splitlines())
    return False


def single_id_profile(profile: Json) -> Json:
    """Make a seccomp profile under which calls that need a second ID do nothing, as dpkg needs."""
    faked = [name + width for name in (*_OWNERS, *_SWITCHES) for width in ("", "32")]
    rules = [{**rule, "names": [n for n in rule["names"] if n not in faked]} for rule in profile["syscalls"]]
    rules.append({"names": faked, "action": "SCMP_ACT_ERRNO", "errnoRet": 0})
    return {**profile, "syscalls": [rule for rule in rules if rule["names"]]}


def _files(home: Path, prefix: Path, mode: Mode) -> dict[str, str]:
    # Files unpacked with one mapping of IDs have the wrong owners under another.
    state = home / mode
    seccomp = json.loads((prefix / "share/containers/seccomp.json").read_bytes())
    settings: dict[str, dict[str, object]] = {
        "containers": {
            # A bridge would need firewall rules on the host. conda-forge's Podman brings slirp4netns.
            "netns": "slirp4netns",
            "default_sysctls": [],
            "default_ulimits": own_limits(),
            "log_driver": "k8s-file",
            "seccomp_profile": home / "seccomp.json",
        },
        "network": {"network_backend": "netavark", "network_config_dir": state / "networks"},
        "engine": {
            "cgroup_manager": "cgroupfs",
            "conmon_path": [prefix / "bin/conmon"],
            "events_logger": "none",
            "helper_binaries_dir": [home / "helpers", prefix / "lib/podman", prefix / "bin"],
            "image_copy_tmp_dir": home / "tmp",
            "lock_type": "file",
            # The usual 10.0.2.0/24 would hide real hosts in many a cloud's network.
            "network_cmd_options": ["cidr=10.88.213.0/24", "enable_ipv6=false"],
            "runtime": prefix / "bin/runc",
            "tmp_dir": state / "run/libpod",
        },
    }
    storage: dict[str, dict[str, object]] = {
        "storage": {"driver": "overlay", "graphroot": state / "storage", "runroot": state / "run/containers"},
        "storage.options.overlay": {
            "skip_mount_home": "true",
            "ignore_chown_errors": str(mode == "single-id").lower(),
        },
    }
    paths = {"home": home, "prefix": prefix, "state": state}
    quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
    return {
        # First, since it marks the folder as imgbuild's.
        "bin/podman": _WRAPPER.format(**quoted, user=_SINGLE_USER if mode == "single-id" else ""),
        "containers.conf": _toml(settings),
        "storage.conf": _toml(storage),
        "seccomp.json": json.dumps(single_id_profile(seccomp) if mode == "single-id" else seccomp),
        ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}\n',
        ".config/containers/registries.conf.d/hub.conf": 'unqualified-search-registries = ["docker.io"]\n',
        "helpers/fuse-overlayfs": f'#!/bin/sh\nexec {quoted["prefix"]}/bin/fuse-overlayfs "$@"\n',
        # Podman inflates layers through any pigz on PATH, and igzip is quicker than its own code.
        "helpers/pigz": f'#!/bin/sh\nexec {quoted["prefix"]}/bin/igzip "$@"\n',
        "helpers/slirp4netns": _SLIRP.format(**quoted),
        "helpers/rootlessport": _FORWARDER.format(**quoted),
    }


def _toml(tables: dict[str, dict[str, object]]) -> str:
    """Write settings as TOML. JSON's strings and lists are TOML's too."""
    lines = []
    for table, values in tables.items():
        lines.append(f"[{table}]")
        lines += [
            f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}" for key, value in values.items()
        ]
    return "\n".join(lines) + "\n"


def _write(path: Path, text: str) -> None:
    if not path.exists() or path.read_bytes() != text.encode():
        with atomic_file(path) as stream:
            stream.write(text.encode())
            if text.startswith("#!"):
                os.fchmod(stream.fileno(), 0o755)


def _cannot_start(error: SurroundingsError) -> SurroundingsError:
    if isinstance(error, EngineError) and re.search(_NO_NAMESPACES, error.output):
        return SurroundingsError(
            f"the embedded Podman needs user namespaces, which this user is denied; {error.message}",
            f"{_INSTALL}, or allow them with sysctl: see user.max_user_namespaces, "
            "kernel.unprivileged_userns_clone and, on Ubuntu, kernel.apparmor_restrict_unprivileged_userns.",
        )
    return SurroundingsError(
        f"the embedded Podman cannot work here; {error.message}",
        error.remedy
        or f"{_INSTALL}. The embedded one needs IMGBUILD_CACHE on a local disk and, inside a container, "
        "that the container is privileged.",
    )
