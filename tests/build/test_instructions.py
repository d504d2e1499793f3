"""Each instruction that a template may hold reaches the image's config, on every engine."""

import pytest

from imgbuild.context import Context
from imgbuild.image.base import base_image
from imgbuild.oci.reading import read_files
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository, read_images
from imgbuild.oci.store import Store
from support.engines import ENGINES
from support.images import Project
from support.locks import BOOKWORM
from support.registries import push_image

pytestmark = pytest.mark.engine

LINES = """
MAINTAINER The Team <team@example.com>
SHELL ["/bin/bash", "-c"]
RUN echo "$0" > /shell
healthcheck --interval=90s --timeout=5s --start-period=1m --retries=4 \\
    CMD test -e /shell
ONBUILD RUN touch /triggered
STOPSIGNAL SIGINT
VOLUME /data /models
EXPOSE 80 53/UDP 9000-9001
ARG WORD=built
ENV SAID=$WORD
WORKDIR /srv
USER 1000:1000
CMD echo $SAID
"""
EXPECTED = {
    "Shell": ["/bin/bash", "-c"],
    "Healthcheck": {
        "Test": ["CMD-SHELL", "test -e /shell"],
        "Interval": 90 * 10**9,
        "Timeout": 5 * 10**9,
        "StartPeriod": 60 * 10**9,
        "Retries": 4,
    },
    "OnBuild": ["RUN touch /triggered"],
    "StopSignal": "SIGINT",
    "Volumes": {"/data": {}, "/models": {}},
    "ExposedPorts": {"80/tcp": {}, "53/udp": {}, "9000/tcp": {}, "9001/tcp": {}},
    "WorkingDir": "/srv",
    "User": "1000:1000",
    "Cmd": ["/bin/bash", "-c", "echo $SAID"],
}


def templated(project, name, keys="", **blocks):
    text = "".join(f"{{% block {block} %}}\n{lines}\n{{% endblock %}}\n" for block, lines in blocks.items())
    spec = project.spec(name, f"template: {name}.j2\n{keys}")
    spec.with_suffix(".j2").write_text('{% extends "Dockerfile.j2" %}\n' + text)


def settings(image):
    return {key: value for key, value in image.settings["config"].items() if key not in ("Env", "Labels")}


@pytest.mark.parametrize(
    "fixture", ["podman", *(pytest.param(it, marks=pytest.mark.extended) for it in ENGINES[1:])]
)
def test_every_instruction_reaches_the_config_and_the_engine(request, tmp_path, small_image, fixture):
    project, name = Project(tmp_path, request.getfixturevalue(fixture)), fixture.replace("_", "-")
    templated(project, name, image_end=LINES)
    image = project.build(name)
    assert settings(image) == EXPECTED
    assert image.settings["author"] == "The Team <team@example.com>"
    assert read_files(Store(), image, ["/shell"]) == {"/shell": b"/bin/bash\n"}


@pytest.mark.extended
def test_they_survive_publishing_and_being_a_base(project, registry, small_image):
    store, base = Store(), Reference.parse(f"{registry.host}/base:one")
    plain = base_image(BOOKWORM, "linux/amd64", Context(found_engine=project.running.engine))
    inherited = {key: EXPECTED[key] for key in ("Shell", "Healthcheck", "StopSignal", "Volumes")}
    config = plain.settings["config"] | inherited | {"OnBuild": EXPECTED["OnBuild"]}
    push_image(store, store.put_image(plain.settings | {"config": config}, plain.layers), base)
    templated(project, "parent", f"base: {base}\n", os_end="EXPOSE 1-2", image_end="ENTRYPOINT exec env")
    project.spec("child", "extends: parent\n")
    project("build", "child")
    project("publish", "child", "--to", f"{registry.host}/gpu", "--allow-no-gpu")
    with Repository(Reference.parse(f"{registry.host}/gpu")) as repository:
        [published] = read_images(repository, repository.require_manifest("child"))
    assert settings(published) == inherited | {
        "ExposedPorts": {"1/tcp": {}, "2/tcp": {}},
        "Entrypoint": ["/bin/bash", "-c", "exec env"],
        "User": "root",
    }
    assert read_files(store, published, ["/triggered"]) == {"/triggered": b""}
