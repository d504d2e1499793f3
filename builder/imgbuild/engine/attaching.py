"""`imgbuild run`: its options, a network that means under Podman what it means to Docker, and signals."""

import errno
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from imgbuild.engine.failures import NoNetwork
from imgbuild.engine.gpus import Devices
from imgbuild.errors import BadInput
from imgbuild.host import process, progress
from imgbuild.host.process import GRACE, POLL

# Its input closes even if imgbuild is killed. With no container yet, the client must not go on to start one.
_WATCHDOG = 'read -r never; "$1" kill "$2" || kill -9 "$3"; exec "$1" rm --force --volumes "$2"'
_TUN = "/dev/net/tun"
_PORT = re.compile(
    r"(?:(?:\[?(?P<ip>[\da-f.:]*)\]?:)?(?P<outer>(?:\d{1,5}(?:-\d{1,5})?)?):)?"
    r"(?P<inner>\d{1,5}(?:-\d{1,5})?)(?:/(?P<protocol>tcp|udp))?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(\w+://)?(.*@)?(localhost|127[\d.]+|0\.0\.0\.0|\[::1\])(:\d+)?/?", re.IGNORECASE)
_REMEDIES = {
    errno.EADDRINUSE: "Stop what listens there, or choose another port.",
    errno.EACCES: "Ports below 1024 need root. Choose a higher one, as in -p 8080:80.",
}


@dataclass(frozen=True)
class RunOptions:
    volumes: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    env_files: tuple[Path, ...] = ()
    ports: tuple[str, ...] = ()
    user: str | None = None
    workdir: str | None = None
    shm_size: str | None = None
    devices: Devices | None = None
    """The GPUs to use. None means all that the engine has."""
    network: str | None = None
    """None is a network of the container's own."""
    host_devices: tuple[str, ...] = ()
    ulimits: tuple[str, ...] = ()
    ipc: str | None = None
    read_only: bool = False
    name: str | None = None
    detach: bool = False
    entrypoint: str | None = None

    def __post_init__(self) -> None:
        if self.shm_size and not re.fullmatch(r"(?i)\d+(\.\d+)? ?([kmgt]i?)?b?", self.shm_size):
            raise BadInput(f"--shm-size is {self.shm_size!r}", "Give a size such as 512m or 8g.")
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise BadInput(f"--workdir is {self.workdir!r}", "Give an absolute path in the image.")
        if self.name is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]+", self.name, re.ASCII):
            raise BadInput(f"--name is {self.name!r}", "Use two or more letters, digits, dots and hyphens.")
        if self.ipc is not None and not re.fullmatch(r"host|none|private|shareable|container:\S+", self.ipc):
            raise BadInput(f"--ipc is {self.ipc!r}", "Give host, private, shareable, none or container:NAME.")
        for limit in self.ulimits:
            if not re.fullmatch(r"[a-z]+=(-1|\d+)(:(-1|\d+))?", limit):
                raise BadInput(f"--ulimit is {limit!r}", "Write NAME=SOFT[:HARD], as in memlock=-1.")
        for path in self.env_files:
            if not path.is_file():
                raise BadInput(f"there is no file {path}", "--env-file names a file of NAME=VALUE lines.")
        for volume in self.volumes:
            if not re.fullmatch(r"([^:]+:)?/[^:]*(:[\w,=-]+)?", volume):
                raise BadInput(
                    f"-v is {volume!r}", "Write HOST_PATH:/PATH_IN_THE_IMAGE, then :ro if you like."
                )

    def absolute_volumes(self, *, make_folders: bool) -> Iterator[str]:
        """Do as a recent Docker does, on every engine: take a relative path, and make a missing folder."""
        for volume in self.volumes:
            source, colon, rest = volume.partition(":")
            if colon and source.startswith((".", "/", "~")):
                source = os.path.abspath(os.path.expanduser(source))
                if make_folders and not os.path.lexists(source):
                    os.makedirs(source)
            yield source + colon + rest

    def network_arguments(self) -> list[str]:
        network = [f"--network={self.network}"] if self.network else []
        return network + [f"--publish={port}" for port in self.ports]


def run_attached(program: str, name: str, arguments: Sequence[str], env: Mapping[str, str]) -> int:
    """Run `docker run` or `podman run` on this process's standard streams; return the container's status.

    A signal goes on to the container. Its first process ignores one that it has no handler for, so it is
    killed at the second signal, or after as long as `docker stop` waits.
    """
    terminal = ["--tty"] if os.isatty(0) and os.isatty(1) else []
    start = [program, "run", "--rm", "--interactive", "--pull=never", f"--name={name}", *terminal]
    # A client that reads a terminal must stay in its foreground, and there it hands on Ctrl-C by itself.
    is_typed_to = os.isatty(0) and not terminal
    quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        process.uninterrupted() as signals,
        subprocess.Popen([*start, *arguments], env=env, start_new_session=not os.isatty(0)) as client,
        process.child(["/bin/sh", "-c", _WATCHDOG, "sh", program, name, str(client.pid)], env=env, **quiet),
    ):
        while not signals and _is_running(client):
            pass
        if signals:
            # `timeout` sends each signal twice: to the process, and to its group.
            time.sleep(POLL)
            del signals[1:]
            deadline, number = time.monotonic() + GRACE, signals[0]
            send = [program, "kill", f"--signal={number:d}", name]
            is_sent = is_typed_to and number == signal.SIGINT
            while len(signals) < 2 and time.monotonic() < deadline and _is_running(client):
                # This fails until the container has started.
                is_sent = is_sent or process.run(send, env=env).status == 0
            if client.poll() is None:
                process.run([program, "kill", name], env=env)
                with suppress(subprocess.TimeoutExpired):
                    client.wait(GRACE)
                client.kill()
        if (status := client.wait()) < 0 or signals:
            process.run([program, "kill", name], env=env)
            process.run([program, "rm", "--force", "--volumes", name], env=env)
        signals.clear()
        return 128 - status if status < 0 else status


def run_detached(program: str, name: str | None, arguments: Sequence[str], env: Mapping[str, str]) -> int:
    """Start a container and print its ID. It stays after its end, as Docker's does, so that its log does."""
    start = [program, "run", "--detach", "--pull=never", *([f"--name={name}"] if name else []), *arguments]
    return subprocess.run(start, env=env, stdin=subprocess.DEVNULL).returncode


def _is_running(client: "subprocess.Popen[bytes]") -> bool:
    with suppress(subprocess.TimeoutExpired):
        client.wait(POLL)
    return client.returncode is None


def podman_network(options: RunOptions, *, local: bool, embedded: bool) -> list[str]:
    """Return the arguments that give a container a network of its own, with only the named ports open."""
    if options.network not in (None, "bridge", "default"):
        return options.network_arguments()
    if embedded:
        _require_tun()
    ports = _settled(options.ports) if local else options.ports
    # A user's containers.conf may put every container on the host's network.
    return [f"--network={'slirp4netns' if embedded else 'private'}", *(f"--publish={port}" for port in ports)]


def podman_environment(options: RunOptions) -> dict[str, str]:
    """Podman, unlike Docker, hands on the proxy variables. One on loopback would cut the container off."""
    proxies = {} if options.network in ("host", "none") else process.proxy_variables()
    names = [name for name, it in proxies.items() if name.lower() != "no_proxy" and _LOOPBACK.fullmatch(it)]
    if names:
        progress.say(
            f"The container does not get {', '.join(names)}: "
            "only --network host reaches a proxy on this host's loopback."
        )
    return {name: value for name, value in os.environ.items() if name not in names}


def _require_tun() -> None:
    try:
        os.close(os.open(_TUN, os.O_RDWR))
    except OSError as error:
        raise NoNetwork(
            f"the container cannot have a network of its own: {_TUN}: {error.strerror}",
            f"Run `sudo modprobe tun && sudo chmod 666 {_TUN}`; a container needs `--device {_TUN}`.\n"
            "Or pass --network none, or --network host, which opens every port that the command listens on.",
        ) from None


def _settled(ports: Sequence[str]) -> Iterator[str]:
    """Find each port free on the host, and choose those that are left open. Podman takes fewer forms."""
    with ExitStack() as held:
        for text in dict.fromkeys(ports):
            ip, protocol, pairs = _parse(text)
            for choices, inner in pairs:
                outer = _reserve(held, ip, choices, protocol, text)
                # Podman reads a plain 0.0.0.0 as IPv6 too.
                host = (
                    "[::ffff:0.0.0.0]:" if ip == "0.0.0.0" else f"[{ip}]:" if ":" in ip else ip and f"{ip}:"
                )
                if list(choices) != [outer]:
                    progress.say(
                        f"Port {inner}/{protocol} is published on port {outer} of {ip or 'this host'}."
                    )
                yield f"{host}{outer}:{inner}/{protocol}"


def _parse(text: str) -> tuple[str, str, list[tuple[Sequence[int], int]]]:
    """Return the address, the protocol, and each port of the container after the host's that may serve it."""
    short = text.lower()
    if "=" in short:
        fields = dict(field.partition("=")[::2] for field in short.split(","))
        short = f"{fields.get('published', '')}:{fields.get('target')}/{fields.get('protocol', 'tcp')}"
    try:
        if not (match := _PORT.fullmatch(short)):
            raise ValueError
        ip = str(ip_address(match["ip"])) if match["ip"] else ""
        outer, inner = _numbers(match["outer"] or "0"), _numbers(match["inner"])
        if 0 in inner:
            raise ValueError
        anywhere = len(inner) == 1 or list(outer) == [0]
        choices: list[Sequence[int]] = [outer] * len(inner) if anywhere else [[it] for it in outer]
        return ip, match["protocol"] or "tcp", list(zip(choices, inner, strict=True))
    except ValueError:
        raise BadInput(
            f"-p is {text!r}",
            "Write [[IP:]HOST_PORT:]PORT[/udp], with ports from 1 to 65535, or ranges of the same length.",
        ) from None


def _numbers(text: str) -> range:
    first, _, last = text.partition("-")
    if not int(first) <= int(last or first) <= 65535:
        raise ValueError
    return range(int(first), int(last or first) + 1)


def _reserve(held: ExitStack, ip: str, choices: Sequence[int], protocol: str, text: str) -> int:
    both = not ip and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in ip else socket.AF_INET
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    for port in choices:
        try:
            with ExitStack() as attempt:
                server = attempt.enter_context(socket.socket(family, kind))
                if family == socket.AF_INET6:
                    server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not both)
                # The closed connections of the last run must not count.
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, protocol == "tcp")
                server.bind((ip, port))
                if protocol == "tcp":
                    server.listen()
                held.push(attempt.pop_all())
                return int(server.getsockname()[1])
        except OSError as error:
            failure = error
    raise NoNetwork(
        f"cannot listen on port {port} for -p {text}: {failure.strerror}",
        _REMEDIES.get(
            failure.errno or 0, "Name an address that this host has, and fewer ports than `ulimit -n`."
        ),
    )
