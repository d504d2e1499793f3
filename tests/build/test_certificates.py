"""Each TLS client in the image, against a server on loopback whose CA only the spec names."""

import json
import shutil
import ssl

import pytest
import trustme

from support.cli import ROOT
from support.indexes import serve_index
from support.sources import commit, git

pytestmark = pytest.mark.engine

_AIOHTTP = """
import aiohttp, asyncio, sys
async def get():
    async with aiohttp.ClientSession() as session:
        (await session.get(sys.argv[1])).raise_for_status()
asyncio.run(get())
"""
IN_EVERY_IMAGE = {
    "apt": "/usr/lib/apt/apt-helper -o Acquire::Retries=0 download-file $FILE /tmp/by-apt",
    "pip": "pip download -q --retries 0 --no-deps -d /tmp/by-pip -i $ROOT/simple demo",
    "urllib": "python -c 'import sys, urllib.request as it; it.urlopen(sys.argv[1])' $FILE",
    "requests": "python -c 'import sys, requests; requests.get(sys.argv[1]).raise_for_status()' $FILE",
}
OTHERS = {
    "curl": "curl -fsS -o /dev/null $FILE",
    "git": "git ls-remote $ROOT/files/tool.git",
    "uv": "echo demo | UV_HTTP_RETRIES=0 uv pip compile -q --no-cache --default-index $ROOT/simple -",
    "httpx": "python -c 'import sys, httpx; httpx.get(sys.argv[1]).raise_for_status()' $FILE",
    "aiohttp": f"python -c '{_AIOHTTP}' $FILE",
}


def trusting(project, name, index, clients, before=""):
    """The clients that get an answer."""
    script = f"ROOT={index.root}; FILE=$ROOT/files/demo-1.0-py3-none-any.whl; {before}\n"
    script += "".join(
        f"if ({line}) >/dev/null 2>&1; then echo {client}; fi\n" for client, line in clients.items()
    )
    return project("run", name, "--network", "host", "--", "sh", "-c", script).stdout.split()


@pytest.mark.parametrize(
    ("keys", "clients"),
    [
        pytest.param("packages: [requests]", IN_EVERY_IMAGE, id="few"),
        pytest.param(
            "packages: [requests, httpx, aiohttp, uv]\napt: [curl, git]\nuser: app",
            IN_EVERY_IMAGE | OTHERS,
            id="all",
            marks=pytest.mark.extended,
        ),
    ],
)
def test_each_client_trusts_the_specs_ca_and_no_other(project, tmp_path, keys, clients):
    with serve_index(tmp_path / "ours", tls=True) as ours, serve_index(tmp_path / "other", tls=True) as other:
        commit(tmp_path / "work", {"file": ""})
        for index in (ours, other):
            index.release("demo", "1.0", "2024-01-01")
            git(tmp_path, "clone", "--bare", "work", index.folder / "tool.git")
            git(index.folder / "tool.git", "update-server-info")
        spec = project.spec("trusting", f"certificates: [root.cer]\n{keys}")
        spec.with_name("root.cer").write_bytes(ssl.PEM_cert_to_DER_cert(ours.ca.read_text()))
        project.build("trusting")

        assert trusting(project, "trusting", ours, clients) == list(clients)
        assert trusting(project, "trusting", other, clients) == []
        # sudo, cron and sshd drop the image's variables. uv reads nothing else.
        bare = {name: it for name, it in clients.items() if name != "uv"}
        assert trusting(project, "trusting", ours, bare, "unset SSL_CERT_FILE REQUESTS_CA_BUNDLE") == list(
            bare
        )


@pytest.mark.extended
def test_the_companys_example_passes_only_with_its_certificate(project):
    shutil.copytree(ROOT / "examples/company-base", project.folder, dirs_exist_ok=True)
    project.spec("cu121-cudnn8-runtime")
    assert json.loads(project("build", "acme-base", "--json").stdout)["status"] == "passed"
    trustme.CA().cert_pem.write_to_path(project.folder / "images/certs/acme-root.crt")
    assert "spec.company-ca" in project("build", "acme-base", status=1).stdout
