"""`-p` for the embedded Podman, whose containers are on the host's network."""

import re
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from imgbuild.errors import BadInput, SurroundingsError


@contextmanager
def forwarding(ports: Sequence[str]) -> Iterator[None]:
    """Pass each host port on to the container's, where the two differ."""
    with ExitStack() as stack:
        for text in ports:
            match = re.fullmatch(r"(?:(?:([\d.]+):)?(\d{1,5}):)?(\d{1,5})(/tcp|/udp)?", text)
            if not match or max(int(match[2] or 0), int(match[3])) > 65535:
                raise BadInput(f"-p is {text!r}", "Write HOST_PORT:PORT, or IP:HOST_PORT:PORT.")
            if match[2] in (None, match[3]):
                continue
            if match[4] == "/udp":
                remedy = "Use one number on both sides, or install Docker or Podman."
                raise BadInput("the embedded Podman cannot move a UDP port", remedy)
            try:
                server = stack.enter_context(socket.create_server((match[1] or "", int(match[2]))))
            except OSError as error:
                raise SurroundingsError(
                    f"cannot listen for -p {text}: {error.strerror}", "Choose another port."
                ) from None
            stack.callback(server.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=_serve, args=(server, int(match[3])), daemon=True).start()
        yield


def _serve(server: socket.socket, port: int) -> None:
    with suppress(OSError):
        while True:
            threading.Thread(target=_connect, args=(server.accept()[0], port), daemon=True).start()


def _connect(client: socket.socket, port: int) -> None:
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as inner:
        answers = threading.Thread(target=_pump, args=(inner, client), daemon=True)
        answers.start()
        _pump(client, inner)
        answers.join()


def _pump(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
