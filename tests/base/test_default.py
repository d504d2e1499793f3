"""A build as most users run it: on the default base, pulled from a registry."""

import json

import pytest

from imgbuild.context import Context
from imgbuild.image.base import base_image
from imgbuild.image.bootstrap import apt_mirror
from imgbuild.lock import read_lock
from imgbuild.oci.store import Store
from support.fronts import front
from support.locks import BOOKWORM
from support.registries import push_image

pytestmark = pytest.mark.engine


def test_the_default_base_is_pinned_pulled_and_built_on(project, registry):
    context = Context(found_engine=project.running.engine)
    debian = base_image(BOOKWORM, "linux/amd64", context)
    # Debian's own packages, without the label that tells how they were put together.
    config = {key: value for key, value in debian.settings["config"].items() if key != "Labels"}
    base = context.store.put_image({**debian.settings, "config": config}, debian.layers)
    push_image(context.store, base, f"{registry.host}/library/debian:bookworm-slim")
    mirror = apt_mirror(BOOKWORM, context.settings, from_host=True)
    spec = project.spec("pulled")
    spec.with_suffix(".lock").unlink()

    with front(registry) as hub:
        project.env = {
            "IMGBUILD_BASE_SOURCE": "",
            "IMGBUILD_BASE_MIRROR": hub.host,
            "IMGBUILD_APT_MIRROR": mirror.archive,
            "IMGBUILD_APT_SECURITY_MIRROR": mirror.security or "none",
        }
        built = json.loads(project("build", "pulled", "--json").stdout)
    image = Store().get(built["image"])
    assert any(request.path.startswith("/v2/library/debian/manifests/") for request in hub.requests)
    assert (built["status"], image.layers[0]) == ("passed", base.layers[0])
    assert read_lock(spec.with_suffix(".lock")).base.digest == base.manifest.digest
    assert image.labels["org.opencontainers.image.base.digest"] == base.manifest.digest
    assert image.labels["imgbuild.base.source"] == "pull"
