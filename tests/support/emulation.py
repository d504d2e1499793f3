"""qemu, registered only inside a user namespace of the test's own. The host's handlers stay as they are."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from support.debian import debian_program
from support.engines import require_root
from support.namespaces import Isolated

# An ELF program for AArch64. With F, the kernel opens qemu now, and containers need no copy.
_MAGIC = r"\x7fELF\x02\x01\x01" + r"\x00" * 9 + r"\x02\x00\xb7\x00"
_MASK = r"\xff" * 7 + r"\x00" + r"\xff" * 8 + r"\xfe\xff\xff\xff"
_HANDLERS = "/proc/sys/fs/binfmt_misc"


@contextmanager
def own_handlers(folder, *, qemu):
    """A namespace with this machine's IDs and network, and with qemu as its one handler or with none."""
    require_root()
    keep = ["unshare", "--user", "--mount", "sh", "-c", "echo; read -r never"]
    with subprocess.Popen(keep, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        try:
            keeper.stdout.readline()
            for table in ("uid_map", "gid_map"):
                Path(f"/proc/{keeper.pid}/{table}").write_text("0 0 65536")
            env = {"IMGBUILD_ENGINE": "podman"}
            inside = Isolated(folder, keeper.pid, env, ["--user", "--mount"])
            inside.run("mount", "-t", "binfmt_misc", "none", _HANDLERS)
            if qemu:
                program = debian_program("qemu-user-static", "qemu-aarch64-static", "bookworm")
                rule = f":aarch64:M::{_MAGIC}:{_MASK}:{program}:F"
                inside.run("tee", f"{_HANDLERS}/register", stdin=rule)
            yield inside
        finally:
            keeper.communicate()
