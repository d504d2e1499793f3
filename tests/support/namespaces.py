"""Servers in mount, network and process namespaces of their own. They reach nothing, and leave nothing."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from support.cli import COMMAND, ROOT
from support.debian import debian_program
from support.engines import remove_storage, require_root

ADDRESS = "192.0.2.1"
"""Cluster software wants one that is not loopback. It is on a bridge with no ports."""
REGISTRY = "127.0.0.1:5000"


@dataclass
class Isolated:
    folder: Path
    pid: int
    env: dict
    enters: list = field(default_factory=lambda: ["--net"])

    def command(self, *words, cwd=None):
        return [
            "nsenter",
            f"--target={self.pid}",
            *self.enters,
            f"--wd={cwd or self.folder}",
            *map(str, words),
        ]

    def environment(self, more=None):
        own = {name: it for name, it in os.environ.items() if not name.lower().endswith("_proxy")}
        return own | self.env | (more or {})

    def run(self, *words, status=0, cwd=None, env=None, stdin=""):
        options = {"env": self.environment(env), "input": stdin, "capture_output": True, "text": True}
        done = subprocess.run(self.command(*words, cwd=cwd), **options)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def imgbuild(self, *words, **options):
        return self.run(*COMMAND, *words, **options)

    def start_imgbuild(self, *words, env=None):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = self.command(*COMMAND, *words)
        return subprocess.Popen(command, env=self.environment(env), start_new_session=True, **streams)


@contextmanager
def isolated(folder, module, env, *arguments):
    """Run `serve(folder, *arguments)` of a module in there. All ends with the block, or this process."""
    require_root()
    tools = debian_program("busybox-static", "busybox"), debian_program("docker-registry", "docker-registry")
    code = f"from support import namespaces, {module}; namespaces.keep({module}.serve)"
    unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*unshare, sys.executable, "-c", code, *tools, folder, *arguments]
    variables = {**env, "PYTHONPATH": str(ROOT / "tests"), "HOME": str(folder), "GOGC": "400"}
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        try:
            if keeper.stdout.readline() != b"ready\n":
                logs = [f"{it.name}: {it.read_text()[-1500:]}" for it in folder.glob("*.log")]
                raise RuntimeError("\n".join([f"{module} did not start", *logs]))
            first = int(Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children").read_text())
            yield Isolated(folder, first, env)
        finally:
            keeper.communicate()
            remove_storage(folder)


def keep(serve):
    busybox, registry, folder, *arguments = map(Path, sys.argv[1:])
    os.chdir(folder)
    for words in (
        "link set lo up",
        "link add node type bridge",
        f"addr add {ADDRESS}/24 dev node",
        "link set node up",
    ):
        call(busybox, "ip", *words.split())
    for path in ("/run", "/var/log", "/var/lib"):
        call("mount", "-t", "tmpfs", "none", path)
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
    daemon(
        registry,
        "serve",
        write("registry.json", {"version": "0.1", "storage": storage, "http": {"addr": ":5000"}}),
    )
    serve(folder, busybox, *arguments)
    print("ready", flush=True)
    # As the first process, this one must reap the orphans. Everything else ends with it.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    sys.stdin.read()


def call(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr, **options)


def daemon(program, *words):
    with open(f"{Path(program).name}.log", "wb") as log:
        subprocess.Popen([program, *map(str, words)], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def write(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def eventually(holds, limit=180):
    deadline = time.monotonic() + limit
    while not (found := holds()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.3)
    return found


def succeeds(*words):
    return subprocess.run(words, capture_output=True).returncode == 0
