"""The network of `imgbuild run` under Podman, made to mean what it means to Docker."""

import errno
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from ipaddress import ip_address

from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.failures import NoNetwork
from imgbuild.engine.process import proxy_variables
from imgbuild.errors import BadInput
from imgbuild.host import progress

TUN = "/dev/net/tun"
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


def podman_network(options: RunOptions, *, local: bool, embedded: bool) -> list[str]:
    """Return the arguments that give a container a network of its own, with only the named ports open."""
    if options.network not in (None, "bridge", "default"):
        return [f"--network={options.network}", *(f"--publish={port}" for port in options.ports)]
    if embedded:
        _require_tun()
    ports = _settled(options.ports) if local else options.ports
    # A user's containers.conf may put every container on the host's network.
    return [f"--network={'slirp4netns' if embedded else 'private'}", *(f"--publish={port}" for port in ports)]


def podman_environment(options: RunOptions) -> dict[str, str]:
    """Podman, unlike Docker, hands on the proxy variables. One on loopback would cut the container off."""
    proxies = {} if options.network in ("host", "none") else proxy_variables()
    names = [name for name, it in proxies.items() if name.lower() != "no_proxy" and _LOOPBACK.fullmatch(it)]
    if names:
        progress.say(
            f"The container does not get {', '.join(names)}: "
            "only --network host reaches a proxy on this host's loopback."
        )
    return {name: value for name, value in os.environ.items() if name not in names}


def _require_tun() -> None:
    try:
        os.close(os.open(TUN, os.O_RDWR))
    except OSError as error:
        raise NoNetwork(
            f"the container cannot have a network of its own: {TUN}: {error.strerror}",
            f"Run `sudo modprobe tun && sudo chmod 666 {TUN}`; a container needs `--device {TUN}`.\n"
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
