"""Tries the embedded Podman's network, and prints what it found. test_embedded.py gives it a namespace."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from imgbuild.engine import embedded
from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.discovery import find_engine
from imgbuild.errors import SurroundingsError
from imgbuild.oci.store import Store

HOST, IMAGE = "192.0.2.1", "localhost/given"
PORTS = (
    "8001:8000",
    "127.0.0.1:8002:8000",
    "[::1]:8003:8000",
    "0.0.0.0:8004:8000",
    "[::]:8005:8000",
    f"{HOST}:8006-8007:8000-8001",
    "127.0.0.1:8008:8000/udp",
)
SERVE = "busybox httpd -p 8000; busybox httpd -p 8001; exec udp-echo"
# Port 9001 is on the host's loopback alone. The container's gateway and its resolver stand for the host.
FETCH = f"""
get() {{ busybox timeout 5 busybox wget -qO- "$@"; }}
get -Y off http://{HOST}:9000/by-address; get -Y off http://server.test:9000/by-name
get http://far.test/by-proxy
for it in 127.0.0.1 10.88.213.2 10.88.213.3 host.containers.internal; do get -Y off http://$it:9001/$it; done
[ -z "$https_proxy" ] || get http://far.test/with-a-dead-proxy
"""
reached = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        reached.append(self.path.rpartition("/")[2])
        self.send_response(200)
        self.end_headers()


def resolve(server):
    """Answer each question for an IPv4 address with HOST."""
    while True:
        query, asker = server.recvfrom(512)
        record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(HOST) if query[-3] == 1 else b""
        head = query[:2] + b"\x81\x80\0\1\0" + bytes([bool(record)]) + bytes(4)
        server.sendto(head + query[12:] + record, asker)


def open_at(port):
    found = []
    for address in ("127.0.0.1", "127.0.0.2", HOST, "::1"):
        with suppress(OSError), socket.create_connection((address, port), 20) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            found += [address] * connection.recv(4).startswith(b"HTTP")
    return found


def answers_udp():
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(1)
        client.sendto(b"datagram", ("127.0.0.1", 8008))
        with suppress(OSError):
            return client.recv(512) == b"datagram"
    return False


def helpers():
    """The processes of this network namespace that serve a container."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "ns/net").readlink() == Path("/proc/self/ns/net").readlink():
                found.append((process / "comm").read_text().strip())
    return [name for name in found if name in ("slirp4netns", "rootlessport", "conmon")]


def wait_for(holds):
    deadline = time.monotonic() + 60
    while not (found := holds()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def trial(engine):
    def attach(script, **options):
        return engine.attach(IMAGE, ["sh", "-c", script], gpu=False, options=RunOptions(**options))

    try:
        attach("true")
    except SurroundingsError as error:
        return {"error": error.message, "with no network": attach("true", network="none")}
    if not (client := os.fork()):
        os._exit(attach(SERVE, ports=PORTS))
    report = {"udp": wait_for(answers_udp), "open": {port: open_at(port) for port in range(8000, 8008)}}
    report["helpers"] = "slirp4netns" in helpers()
    os.kill(client, signal.SIGKILL)
    wait_for(lambda: not helpers() and not subprocess.check_output([*engine.cli(), "ps", "-aq"]))
    report["left after a kill"] = helpers() + open_at(8001)

    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind(("127.0.0.53", 53))
    threading.Thread(target=resolve, args=[resolver], daemon=True).start()
    for address in ((HOST, 9000), ("127.0.0.1", 9001)):
        threading.Thread(target=HTTPServer(address, Handler).serve_forever, daemon=True).start()
    os.environ.update(http_proxy=f"http://{HOST}:9000", https_proxy="http://localhost:9001")
    attach(FETCH)
    try:
        attach("true", ports=("9000:80",))
    except SurroundingsError as error:
        report["in use"] = error.message
    return report | {"reached": reached}


if __name__ == "__main__":
    embedded.conda_environment = lambda *_, **__: Path(sys.argv[1])
    podman, store = find_engine(), Store(Path("store").absolute())
    try:
        podman.load(store, store.get("given"), IMAGE)
        print(json.dumps(trial(podman)))
    finally:
        subprocess.run([*podman.cli(), "rm", "--all", "--force", "--time=0"], stdout=sys.stderr)
        subprocess.run([*podman.cli(), "system", "migrate"], stdout=sys.stderr)
