"""Reads an image through Debian 13's SOCI 0.4.1, which indexes only a layer's first gzip member.

As a program, this is the part that runs in new mount, network and process namespaces.
"""

import fcntl
import hashlib
import json
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from imgbuild.oci.store import Store
from support.debian import debian_packages, debian_program
from support.registries import push_image, running_registry

_SNAPSHOTTER = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock"
_SIOCSIFFLAGS, _UP = 0x8914, 1


def read_lazily(tag):
    """The hash of each file of the image under that tag in the cache, and how many layers were lazy."""
    root = debian_packages(["soci-snapshotter", "containerd"], "trixie")
    debian_program("docker-registry", "docker-registry")
    namespaces = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"PATH": f"{root}/usr/bin:{env['PATH']}", "PYTHONPATH": str(Path(__file__).parents[1])}
    return json.loads(subprocess.check_output([*namespaces, sys.executable, "-P", __file__, tag], env=env))


def _run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)


def _serve(address, *command):
    server = subprocess.Popen(command, stdout=sys.stderr)
    while not os.path.exists(address):
        assert server.poll() is None
        time.sleep(0.05)


def _main(tag):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP))
    for folder in ("/run", "/var/lib"):
        _run("mount", "-t", "tmpfs", "fresh", folder)
    Path("/run/containerd.toml").write_text(
        'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
        f'[proxy_plugins.soci]\ntype = "snapshot"\naddress = "{_SNAPSHOTTER}"\n'
    )
    # Of a registry that it takes for local, the snapshotter asks partly with TLS and partly without.
    Path("/run/hosts").write_text("127.0.0.1 localhost registry.test\n")
    _run("mount", "--bind", "/run/hosts", "/etc/hosts")
    with running_registry(tls=True, parent="/run") as registry:
        os.environ["SSL_CERT_FILE"] = str(registry.ca)
        reference = f"registry.test:{registry.port}/lazy:latest"
        push_image(Store(), Store().get(tag), f"{registry.host}/lazy")
        _serve(_SNAPSHOTTER, "soci-snapshotter-grpc", "-log-level=warn")
        _serve("/run/containerd/containerd.sock", "containerd", "-l=error", "-c=/run/containerd.toml")
        subprocess.run(["ctr", "content", "fetch", reference], check=True, stdout=subprocess.DEVNULL)
        _run("soci", "create", "--min-layer-size=0", reference)
        _run("soci", "push", "--quiet", reference)
        _run("ctr", "images", "rm", "--sync", reference)
        _run("soci", "image", "rpull", reference)
        mount = Path("/run/image")
        mount.mkdir()
        _run("ctr", "images", "mount", "--snapshotter=soci", reference, mount)
        files = {
            f"/{path.relative_to(mount)}": hashlib.sha256(path.read_bytes()).hexdigest()
            for path in mount.rglob("*")
            if not path.is_symlink() and path.is_file()
        }
        mounts = Path("/proc/mounts").read_text().splitlines()
        lazy = sum(" fuse" in line and "/var/lib/soci" in line for line in mounts)
    print(json.dumps({"files": files, "lazy_layers": lazy}))


if __name__ == "__main__":
    _main(sys.argv[1])
