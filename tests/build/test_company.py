"""A company's own base, firewall and air gap."""

import gzip
import json
import os
import subprocess

import pytest

from imgbuild.context import Context
from imgbuild.engine.jobs import loaded, temporary_tag
from imgbuild.engine.model import Build
from imgbuild.image.base import base_image
from imgbuild.oci.store import Store
from support.caches import copy_cache
from support.cli import COMMAND
from support.engines import remove_storage, require_root
from support.firewall import PASSWORD, firewall
from support.locks import BOOKWORM
from support.registries import push_image
from support.wheels import make_wheel

pytestmark = pytest.mark.engine


@pytest.mark.extended
def test_a_private_base_without_apt_keeps_its_user_environment_and_certificates(
    project, secure_registry, tmp_path, monkeypatch
):
    engine, store = project.running.engine, Store()
    with loaded(engine, store, base_image(BOOKWORM, "linux/amd64", Context(found_engine=engine))) as debian:
        (tmp_path / "Dockerfile").write_text(
            f"FROM {debian}\n"
            "RUN rm /usr/bin/apt* /usr/lib/*/libstdc++* && useradd service && mkdir -p /etc/ssl/certs"
            " && echo acme-root > /etc/ssl/certs/ca-certificates.crt\n"
            "ENV SITE=acme PATH=/acme/bin:$PATH LD_LIBRARY_PATH=/usr/local/lib\n"
            "USER service\n"
        )
        with temporary_tag(engine) as tag:
            engine.build(Build(tmp_path, tag, "linux/amd64"))
            base = engine.export(tag, store)
    monkeypatch.setenv("DOCKER_CONFIG", secure_registry.client_env(tmp_path / "docker")["DOCKER_CONFIG"])
    push_image(store, base, f"{secure_registry.host}/acme/base:1")

    spec = project.spec("on-acme", f"base: {secure_registry.host}/acme/base:1\npython: 3.10\npackages: [six]")
    assert json.loads(project("build", "on-acme", "--json").stdout)["status"] == "passed"
    assert base.manifest.digest in spec.with_suffix(".lock").read_text()
    script = """
        id -un; echo $SITE $LD_LIBRARY_PATH; echo $PATH | grep -o /acme/bin
        python -c 'import ssl, six, sys; print(sys.version_info[:2])'
        cat $(python -c 'import ssl; print(ssl.get_default_verify_paths().cafile)')
    """
    assert project.shell("on-acme", script).splitlines() == [
        "service",
        "acme /usr/local/nvidia/lib:/usr/local/nvidia/lib64:/usr/local/lib",
        "/acme/bin",
        "(3, 10)",
        "acme-root",
    ]


def test_behind_a_firewall_no_secret_or_address_is_kept(project, tmp_path):
    with firewall(tmp_path) as company:
        make_wheel(company.wheels, "acme-core")
        make_wheel(company.wheels, "acme-extra")
        spec = project.spec(
            "walled",
            f"""
            packages: [acme-core]
            indexes: {{acme-core: {company.index_url}}}
            apt: [hello, hostname]
            run: [pip install --no-cache-dir acme-extra]
            """,
        )
        project.env = company.env
        result = project("build", "walled")
        assert "Debian" in company.clients  # apt

    assert project.shell("walled", "hello; python -c 'import acme_core, acme_extra'") == "Hello, world!\n"
    store = Store()
    image = store.get("localhost/imgbuild/walled:latest")
    places = {
        "log": (result.stdout + result.stderr).encode(),
        "lock": spec.with_suffix(".lock").read_bytes(),
        "config and history": store.path(image.id).read_bytes(),
        "receipt": project("probe", "walled", "--json").stdout.encode(),
        **{
            layer.diff_id: gzip.decompress(store.path(layer.blob.digest).read_bytes())
            for layer in image.layers
        },
    }
    secrets = [PASSWORD, *company.addresses, company.ca_text.splitlines()[1]]
    assert [
        (name, secret) for name, data in places.items() for secret in secrets if secret.encode() in data
    ] == []


@pytest.mark.extended
def test_a_fetched_cache_builds_on_another_machine_with_no_network(project, tmp_path, shared_cache):
    require_root()
    project.spec("carried", "apt: [hello]\npackages: [six==1.16.0]")
    project("fetch", "carried")

    carried = copy_cache(shared_cache, tmp_path / "other machine", portable=True)
    Store(carried / "oci").untag("localhost/imgbuild/carried:latest")

    # With no engine on the other machine, the embedded Podman is installed from the cache too.
    env = {**os.environ, "IMGBUILD_CACHE": str(carried), "IMGBUILD_ENGINE": "podman"}
    command = ["unshare", "--net", *COMMAND, "build", "carried", "--offline", "--json"]
    result = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True)
    remove_storage(carried)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["status"] == "passed"


def test_offline_names_what_is_missing(project):
    project.spec("unfetched", "apt: [sl]")
    project("lock", "unfetched")
    assert "imgbuild fetch unfetched" in project("build", "unfetched", "--offline", status=3).stderr
