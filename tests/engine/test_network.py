"""-p, read as Docker reads it. test_embedded.py has the containers."""

import socket

import pytest

from imgbuild.engine.attaching import RunOptions, podman_network
from imgbuild.errors import BadInput, SurroundingsError


def published(*ports):
    arguments = podman_network(RunOptions(ports=ports), local=True, embedded=False)
    return [it.removeprefix("--publish=") for it in arguments if it.startswith("--publish=")]


@pytest.mark.parametrize("text", ["80", ":80", "0:80", "::80", "80/TCP", "target=80"])
def test_a_port_that_is_left_open_is_chosen_and_told(capsys, text):
    ((outer, inner),) = (it.split(":") for it in published(text))
    assert (int(outer) > 1023, inner) == (True, "80/tcp")
    assert f"Port 80/tcp is published on port {outer} of this host" in capsys.readouterr().err


def test_a_range_on_the_host_gives_a_port_that_is_free():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (found,) = published(f"127.0.0.1:{port}-{port + 20}:80")
        assert port < int(found.split(":")[1]) <= port + 20
        with pytest.raises(SurroundingsError, match=f"port {port} .* already in use"):
            published(f"published={port},target=80")
    with pytest.raises(SurroundingsError, match="already in use"):
        published(f"127.0.0.1:{port}:80", f"127.0.0.1:{port}:81")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0",
        "http",
        "70000:80",
        "80:70000",
        "9-8",
        "1-3:1-2",
        "1:1-2",
        "localhost:80:80",
        "1.2.3:80:80",
        "80/x",
    ],
)
def test_what_names_no_port(text):
    with pytest.raises(BadInput, match="-p is"):
        published(text)


def test_a_users_podman_gets_the_hosts_network_only_when_asked():
    assert podman_network(RunOptions(), local=False, embedded=False)[0] == "--network=private"
    assert podman_network(RunOptions(network="host"), local=True, embedded=True) == ["--network=host"]
