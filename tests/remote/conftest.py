import json

import pytest

from support.images import Project
from support.sources import write_tree

# With the variable set, the probe stays busy for as long as a test needs.
SPEC = """
tested_on: [H100]
user: app
probes:
  busy: 'test -z "$BUSY" || sleep 600'
  owner: 'test "$(id -u)" != 50000'
"""
SERVICE = """
tested_on: [H100]
cmd: [sh, -c, 'trap "exit 0" TERM; python -m http.server 8123 -d /opt/imgbuild & wait']
healthcheck: {command: [python, -c, "import socket; socket.create_connection(('localhost', 8123))"]}
service_probes: {answers: python tests/ask.py}
probe_files: [../tests/]
"""
ASK = "import urllib.request as it; assert b'cuda' in it.urlopen('http://localhost:8123/stack.json').read()"


@pytest.fixture(scope="package")
def built(podman, small_image, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("remote"), podman)
    project.spec("proven", SPEC)
    project("build", "proven")
    return project


@pytest.fixture(scope="package")
def serving(built):
    """Adds an image with a service. Call it with a receipt's text to demand that the service passed."""
    write_tree(built.folder, {"tests/ask.py": ASK})
    built.spec("serving", SERVICE)
    built("build", "serving")

    def check(printed):
        passed = {it["id"] for it in json.loads(printed)["checks"] if it["status"] == "passed"}
        assert {"service.starts", "service.answers", "service.stops"} <= passed

    return check
