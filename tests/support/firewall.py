"""A company on loopback: an index and an apt mirror, with a password and a private CA, and a proxy."""

import select
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from imgbuild.host.settings import read_settings
from imgbuild.image.bootstrap import private_apt
from support.indexes import USER, serve_index
from support.locks import BOOKWORM

PASSWORD = "hunter2-firewall"


@dataclass
class Company:
    wheels: Path
    index_url: str
    env: dict
    addresses: list
    ca_text: str
    clients: set
    """The programs that came through the proxy, by the first word of their User-Agent."""


class Tunnel(BaseHTTPRequestHandler):
    """Connects to the company's one server, and to nothing else."""

    def do_CONNECT(self):
        if self.path != self.server.target:
            return self.send_error(403)
        host, port = self.server.target.split(":")
        self.server.clients.add(self.headers.get("User-Agent", "").split(" ")[0])
        with socket.create_connection((host, int(port))) as far, suppress(OSError):
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while ready := select.select(list(other), [], [], 60)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    break
                other[ready[0]].sendall(data)
        return None

    def log_message(self, *args):
        pass


def _mirror_debian(work, target):
    """The signed lists, and the package `hello`, where an archive keeps them."""
    apt = private_apt(BOOKWORM, "amd64", work, read_settings())
    apt("install", "--download-only", "--yes", "hello")
    for path in (work / "lists").glob("*_dists_bookworm*"):
        name = target / "dists" / path.name.partition("_dists_")[2].replace("_", "/")
        name.parent.mkdir(parents=True, exist_ok=True)
        with name.with_suffix("").open("wb") as stream:
            subprocess.run(["/usr/lib/apt/apt-helper", "cat-file", path], stdout=stream, check=True)
    shutil.copytree(work / "archives", target / "pool/main/h/hello")


@contextmanager
def firewall(folder):
    with (
        serve_index(folder / "company", tls=True, password=PASSWORD) as index,
        ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as proxy,
    ):
        wanted = ["cuda-toolkit==12.1.1", "nvidia-cuda-runtime-cu12==12.1.105"]
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", index.folder]
        subprocess.run([*download, *wanted], check=True, capture_output=True)
        _mirror_debian(folder / "apt", index.folder / "debian")

        proxy.target, proxy.clients = index.root.removeprefix("https://"), set()
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        proxy_address = f"127.0.0.1:{proxy.server_port}"
        env = {
            **index.env,
            "https_proxy": f"http://{USER}:{PASSWORD}@{proxy_address}",
            "no_proxy": "",
            "IMGBUILD_APT_MIRROR": f"https://{USER}:{PASSWORD}@{proxy.target}/files/debian",
            "IMGBUILD_APT_SECURITY_MIRROR": "none",
        }
        try:
            addresses = [proxy.target, proxy_address]
            yield Company(index.folder, index.url, env, addresses, index.ca.read_text(), proxy.clients)
        finally:
            proxy.shutdown()
