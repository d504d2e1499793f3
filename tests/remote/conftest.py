import pytest

from support.images import Project

# With the variable set, the probe stays busy for as long as a test needs.
SPEC = """
tested_on: [H100]
user: app
probes:
  busy: 'test -z "$BUSY" || sleep 600'
  owner: 'test "$(id -u)" != 50000'
"""


@pytest.fixture(scope="package")
def built(podman, small_image, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("remote"), podman)
    project.spec("proven", SPEC)
    project("build", "proven")
    return project
