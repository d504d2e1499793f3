"""The embedded Podman, mostly as a user who is not root and exists only in a private mount namespace."""

import gzip
import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from imgbuild.engine.embedded import PACKAGES
from imgbuild.fetch.conda import conda_environment
from support.cli import ROOT
from support.debian import debian_packages, debian_program
from support.engines import remove_storage, require_root
from support.environments import compiler

pytestmark = pytest.mark.engine

USER = 54321

# Python and the checkout may lie in root's home, so they are mounted where the user can read them.
AS_USER = """
mount -t tmpfs tools "$TOOLS"
for name in PYTHON PACKAGES SOURCE PODMAN; do
    mkdir "$TOOLS/$name"; mount --bind "$(printenv $name)" "$TOOLS/$name"
done
mkdir "$TOOLS/bin" "$TOOLS/etc" "$TOOLS/work"
ln -s /usr/bin/flock /bin/mkdir /bin/rm "$TOOLS/bin"
[ -z "$UIDMAP" ] || install -m 4755 "$UIDMAP"/usr/bin/new?idmap "$TOOLS/bin"
mount -t overlay etc -o "lowerdir=/etc,upperdir=$TOOLS/etc,workdir=$TOOLS/work" /etc
mount -t tmpfs run /run; mount -t tmpfs net /dev/net
[ -z "$TUN" ] || mknod -m "$TUN" /dev/net/tun c 10 200
for words in "link set lo up" "link add lan type bridge" "addr add 192.0.2.1/24 dev lan" "link set lan up"; do
    "$BUSYBOX" ip $words
done
# The resolver is on loopback, as systemd's is.
echo 53 > /proc/sys/net/ipv4/ip_unprivileged_port_start
echo nameserver 127.0.0.53 > "$RESOLVER"
ln -sf "$RESOLVER" /etc/resolv.conf
echo "tester:x:$ID:$ID::/nonexistent:/bin/sh" >> /etc/passwd
echo tester:3000000:65536 | tee /etc/subuid > /etc/subgid
exec setpriv --reuid "$ID" --regid "$ID" --clear-groups "$@"
"""

PROGRAM = """
import json, os, pty, subprocess, sys
from contextlib import ExitStack
from pathlib import Path
from imgbuild import errors
from imgbuild.engine import embedded, podman
from imgbuild.engine.model import Build, Run
from imgbuild.image.splice import file_of, write_spliced
from imgbuild.engine.discovery import find_engine
from imgbuild.context import Context
from imgbuild.oci.store import Store
from imgbuild.image.root_folder import RootFolder

embedded.conda_environment = lambda *_, **__: Path(sys.argv[1])
try:
    engine = find_engine()
except errors.SurroundingsError as error:
    sys.exit(print(json.dumps({"error": str(error)})))
try:
    store = Store(Path("store").absolute())
    image, podman._WORTH_MOVING, moved, move_in = store.get("given"), 1, [], podman.Storage._move_in
    podman.Storage._move_in = lambda *it: moved.append(move_in(*it)) or moved[-1]
    wheel = write_spliced(store, None, [file_of("/opt/venv/moved", b"moved")])
    history = [*image.settings["history"], {}] if "history" in image.settings else []
    image = store.put_image({**image.settings, "history": history}, [*image.layers, wheel])
    engine.load(store, image, "localhost/given")
    assert moved, "Podman unpacked it"
    owner = engine.run("localhost/given", Run(["sh", "-c", "stat -c %u:%g /opt/venv/moved"])).stdout
    assert owner.strip() == "0:0"
    engine.build(Build(Path("context"), "localhost/built", image.platform))
    outcome = engine.run("localhost/built", Run(["sh", "-c", "stat -c %u /owned /made; id -u"]))
    report = {
        "run": outcome.stdout.split(),
        "exported": engine.export("localhost/built", store).id == engine.inspect("localhost/built").id,
    }
    with ExitStack() as held:
        context = Context(found_engine=engine)
        context.store = store
        tree = RootFolder(context, held)
        shown = tree.showing(engine.export("localhost/built", store))
        again = shown.run("", Run(["sh", "-c", "stat -c %u /owned /made; id -u"]))
    assert (again.stdout, shown.folder.parent.exists()) == (outcome.stdout, False), again
    terminal = pty.openpty()[1]
    run = [*engine.cli(), "run", "--rm", "-it", "localhost/given", "sh", "-c", "test -t 1 && exit 6"]
    report["terminal"] = subprocess.run(run, stdin=terminal, stdout=terminal).returncode
    print(json.dumps(report))
finally:
    subprocess.run([*engine.cli(), "system", "migrate"], stdout=sys.stderr)
"""
UDP_ECHO = """
#include <netinet/in.h>
int main(void) {
    struct sockaddr_in address = {AF_INET, htons(8000)};
    struct sockaddr *it = (void *)&address;
    socklen_t size = sizeof address;
    char data[64];
    int server = socket(AF_INET, SOCK_DGRAM, 0);
    bind(server, it, size);
    for (;;) sendto(server, data, recvfrom(server, data, 64, 0, it, &size), 0, it, size);
}
"""
TRIAL = Path(__file__).with_name("network_trial.py").read_text()


@pytest.fixture(scope="module")
def given(maker, shared_cache, tmp_path_factory):
    """A store with one image, which has servers and a file of another owner."""
    folder = tmp_path_factory.mktemp("given")
    subprocess.run([compiler(), "-xc", "-o", folder / "echo", "-"], input=UDP_ECHO, text=True, check=True)
    programs = {"bin/busybox": debian_program("busybox-static", "busybox"), "bin/udp-echo": folder / "echo"}
    own = type(maker)(folder / "store")
    servers = own.layer({name: path.read_bytes() for name, path in programs.items()})
    own.store.tag("given", own.image(servers, own.layer({"owned": b""}, owner=42)))
    return own.store.root


@pytest.fixture
def as_user(given):
    require_root()
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    tools, home = folder / "tools", folder / "home"
    cache = home / ("a long cache with spaces " + "x" * 100)
    for path in (tools, cache, home / "context"):
        path.mkdir(parents=True)
    busybox = debian_program("busybox-static", "busybox")
    shutil.copytree(given, home / "store")
    steps = "FROM localhost/given\nRUN echo > /made && chown 43:43 /made\nUSER 44\n"
    (home / "context/Dockerfile").write_text(steps)
    subprocess.run(["chown", "-R", f"{USER}:{USER}", folder], check=True)

    def as_user(
        *, uidmap=False, within=(), program=PROGRAM, user=USER, tun="666", resolver="/run/resolv.conf"
    ):
        mounts = {
            "ID": str(user),
            "BUSYBOX": busybox,
            "TUN": tun,
            "RESOLVER": resolver,
            "TOOLS": tools,
            "PYTHON": sys.base_prefix,
            "PACKAGES": site.getsitepackages()[0],
            "SOURCE": ROOT / "builder",
            "PODMAN": conda_environment("podman", PACKAGES),
            "UIDMAP": debian_packages(["uidmap"]) if uidmap else "",
        }
        variables = {
            "PATH": tools / "bin",
            "HOME": home,
            "USER": "tester",
            "IMGBUILD_CACHE": cache,
            "PYTHONHOME": tools / "PYTHON",
            "PYTHONPATH": f"{tools}/SOURCE:{tools}/PACKAGES",
            "LD_LIBRARY_PATH": tools / "PYTHON/lib",
        }
        python = (
            tools / "PYTHON" / Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve())
        )
        command = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        command += [python, "-B", "-c", program, tools / "PODMAN"]
        result = subprocess.run(
            ["unshare", "--mount", "--net", "sh", "-ec", AS_USER, "sh", *within, *command],
            cwd=home,
            env={**os.environ, **mounts},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        assert {path.name for path in home.iterdir()} == {cache.name, "context", "store"}
        return json.loads(result.stdout), result.stderr

    yield as_user
    remove_storage(folder)


def test_with_subordinate_ids_owners_and_users_are_real(as_user):
    report, said = as_user(uidmap=True)
    assert report == {"run": ["42", "43", "44"], "exported": True, "terminal": 6}, said
    assert "warning:" not in said


def test_with_ranges_but_no_uidmap_everything_is_roots_and_the_user_is_told(as_user):
    report, said = as_user()
    assert report == {"run": ["0", "0", "0"], "exported": True, "terminal": 6}, said
    assert "install uidmap" in said
    assert "not as 44" in said


@pytest.mark.parametrize(
    "who",
    [
        {"user": 0, "resolver": "/dev/net/resolv.conf"},
        {},
        pytest.param({"uidmap": True}, marks=pytest.mark.extended),
    ],
)
def test_run_opens_only_the_named_ports_and_reaches_out(as_user, who):
    report, said = as_user(program=TRIAL, **who)
    assert report == {
        "open": {
            "8000": [],
            "8001": ["127.0.0.1", "127.0.0.2", "192.0.2.1", "::1"],
            "8002": ["127.0.0.1"],
            "8003": ["::1"],
            "8004": ["127.0.0.1", "127.0.0.2", "192.0.2.1"],
            "8005": ["::1"],
            "8006": ["192.0.2.1"],
            "8007": ["192.0.2.1"],
        },
        "udp": True,
        "helpers": True,
        "reached": ["by-address", "by-name", "by-proxy"],
        "in use": "cannot listen on port 9000 for -p 9000:80: Address already in use",
        "left after a kill": [],
    }, said
    assert "does not get https_proxy" in said


@pytest.mark.parametrize("tun", ["", "600"])
def test_with_no_tun_device_the_hosts_network_never_stands_in(as_user, tun):
    report, _ = as_user(program=TRIAL, tun=tun)
    assert report["error"].startswith("the container cannot have a network of its own: /dev/net/tun")
    assert report["with no network"] == 0


def test_with_no_user_namespaces_the_error_says_what_to_do(as_user):
    # Each user namespace has a limit of its own, so this changes nothing on the host.
    limit = (
        'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --inh-caps=-all --ambient-caps=-all "$@"'
    )
    report, _ = as_user(within=["unshare", "--map-current-user", "--keep-caps", "sh", "-ec", limit, "sh"])
    assert "needs user namespaces" in report["error"]
    assert "Install Docker or Podman" in report["error"]


def test_the_inflater_reads_gzip_members_that_straddle_its_buffer(podman):
    inflater = Path(podman.engine.cli()[0]).parents[1] / "helpers/pigz"
    rest = [b"one", b"", b"two" * 50, b"three"]
    for short in range(20, 130):
        parts = [bytes((1 << 20) - 230 + short), *rest]
        stream = b"".join(gzip.compress(part, 0 if index % 2 == 0 else 6) for index, part in enumerate(parts))
        assert subprocess.run([inflater, "-d"], input=stream, capture_output=True).stdout == b"".join(parts)
