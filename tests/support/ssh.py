"""A real SSH server on loopback, in front of an engine."""

import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

from imgbuild.fetch.conda import conda_environment
from support.engines import require_root
from support.namespaces import eventually
from support.registries import free_port


@contextmanager
def running_sshd(folder, engine_env):
    """Yield the variables under which `ssh://gpu-host` gets there. A login has `engine_env`."""
    require_root()
    tools, port = conda_environment("openssh", ["openssh"]), free_port()
    for name in ("host", "user"):
        subprocess.run(
            [tools / "bin/ssh-keygen", "-q", "-N", "", "-ted25519", "-f", folder / name], check=True
        )
    variables = " ".join(f'"{name}={value}"' for name, value in engine_env.items())
    files = {
        "sshd_config": f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\n"
        f"StrictModes no\nPidFile none\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPermitUserRC no\nSetEnv {variables}\n",
        "ssh_config": f"Host gpu-host\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\n"
        f"UserKnownHostsFile {folder}/known\n",
        "known": f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}",
        # The server needs an account of its own, and root's login must run none of this host's scripts.
        "passwd": f"root:*:0:0::{folder}:/bin/sh\nsshd:*:65534:65534::/:/bin/false\n",
        "bin/ssh": f'#!/bin/sh\nexec {shlex.join([str(tools / "bin/ssh"), f"-F{folder}/ssh_config"])} "$@"\n',
    }
    (folder / "bin").mkdir()
    for name, text in files.items():
        Path(folder, name).write_text(text)
    (folder / "bin/ssh").chmod(0o755)
    sshd = [next(tools.glob("*bin/sshd")), "-D", "-e", "-f", folder / "sshd_config"]
    # It also needs an empty folder at a fixed place. Only it sees these mounts.
    (folder / "var/empty").mkdir(parents=True)
    script = 'mount --bind "$0/passwd" /etc/passwd; mount -t overlay none "-o$1" /var; shift; exec "$@"'
    (folder / "work").mkdir()
    layers = f"lowerdir=/var,upperdir={folder}/var,workdir={folder}/work"
    mounted = ["unshare", "--mount", "sh", "-ec", script, folder, layers]
    with (folder / "log").open("wb") as log, subprocess.Popen([*mounted, *sshd], stderr=log) as server:
        try:
            eventually(lambda: "listening" in (folder / "log").read_text() or server.poll() is not None)
            assert server.poll() is None, (folder / "log").read_text()
            yield {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        finally:
            server.terminate()
