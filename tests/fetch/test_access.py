"""Passwords, proxies and certificates."""

import base64
import subprocess
import sys

import pytest
from uv import find_uv_bin

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.credentials import redact
from imgbuild.spec.model import Spec
from support.indexes import USER, serve_index

PASSWORD = "s3cret/p@ss%41"


@pytest.fixture
def private(tmp_path, configure):
    with serve_index(tmp_path / "private", password=PASSWORD) as index:
        configure(PIP_INDEX_URL=index.url)
        yield index


def test_a_password_comes_from_the_indexs_address(private, publish, configure):
    configure(PIP_INDEX_URL=private.login_url)
    assert fetch_file(publish(private.folder), None, index_settings()).is_file()


def test_a_password_comes_from_netrc(private, publish, tmp_path):
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}\n")
    assert fetch_file(publish(private.folder), None, index_settings()).is_file()


def test_a_specs_index_gets_the_password_configured_for_its_server(
    private, index, publish, configure, tmp_path
):
    (tmp_path / "uv.toml").write_text(
        f'[[index]]\nname = "my-corp"\nurl = "{private.url}"\nexplicit = true\n'
    )
    configure(UV_NO_CONFIG=None, UV_INDEX_MY_CORP_USERNAME=USER, UV_INDEX_MY_CORP_PASSWORD=PASSWORD)
    spec = Spec("app", tmp_path / "app.yaml", indexes={"tool": private.url})
    assert fetch_file(publish(private.folder), spec, index_settings()).is_file()


def test_a_refused_password_is_explained_but_not_shown(private, publish, configure):
    configure(PIP_INDEX_URL=private.url.replace("://", "://me:wrong-word@"))
    with pytest.raises(SurroundingsError, match=r"(?s)401.*refused the credentials") as caught:
        fetch_file(publish(private.folder), None, index_settings())
    assert "wrong-word" not in str(caught.value)
    assert len(private.requests) == 1


@pytest.mark.parametrize("netrc", [False, True])
def test_a_redirect_takes_no_password_to_another_server(private, publish, configure, tmp_path, netrc):
    if netrc:
        (tmp_path / ".netrc").write_text(f"default login {USER} password {PASSWORD}\n")
    else:
        configure(PIP_INDEX_URL=private.login_url)
    with serve_index(private.folder) as storage:
        private.intercept = lambda request: (
            "/files/" in request.path
            and request.answer(302, headers={"Location": storage.root + request.path})
        )
        fetch_file(publish(private.folder), None, index_settings())
    assert [headers["Authorization"] for _, headers in storage.requests] == [None]


def test_redact_knows_every_spelling_of_a_configured_password(private, configure):
    configure(PIP_INDEX_URL=private.login_url)
    index_settings()
    basic = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    text = f"{PASSWORD} {basic} https://a:b@host/x?sig=1 https://host/t/token/conda-forge"
    assert redact(text) == "**** **** https://****@host/x?**** https://host/t/****/conda-forge"


def test_a_malformed_address_is_refused_without_its_password(configure):
    configure(PIP_INDEX_URL="https://me:raw/word@host.example/simple")
    with pytest.raises(BadInput, match="percent-encode") as caught:
        index_settings()
    assert "raw" not in str(caught.value)


@pytest.mark.parametrize("variable", ["PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_TRUSTED_HOST"])
def test_a_private_ca_works_once_it_is_named(publish, configure, tmp_path, variable):
    with serve_index(tmp_path / "index", tls=True) as index:
        configure(PIP_INDEX_URL=index.url)
        with pytest.raises(SurroundingsError, match="For a private CA"):
            fetch_file(publish(index.folder), None, index_settings())
        configure(**{variable: "127.0.0.1" if "HOST" in variable else index.ca})
        assert fetch_file(publish(index.folder), None, index_settings()).is_file()


def test_a_client_certificate_is_presented(publish, configure, tmp_path):
    with serve_index(tmp_path / "index", tls=True, client_cert=True) as index:
        configure(**index.env | {"PIP_CLIENT_CERT": None})
        with pytest.raises(SurroundingsError):
            fetch_file(publish(index.folder), None, index_settings())
        configure(**index.env)
        assert fetch_file(publish(index.folder), None, index_settings()).is_file()


@pytest.mark.parametrize("variable", ["PIP_PROXY", "http_proxy", "ALL_PROXY"])
def test_a_proxy_is_used_unless_the_host_is_exempt(index, publish, configure, variable):
    with serve_index(index.folder) as proxy:
        configure(**{variable: proxy.root.replace("://", "://me:word@")})
        fetch_file(publish(index.folder), None, index_settings())
        assert {headers["Proxy-Authorization"] for _, headers in proxy.requests} == {"Basic bWU6d29yZA=="}
        assert not index.requests

        configure(NO_PROXY="127.0.0.1")
        fetch_file(publish(index.folder, "other"), None, index_settings())
        assert len(proxy.requests) == len(index.requests) == 2


@pytest.fixture
def firewalled(publish, configure, tmp_path):
    with serve_index(tmp_path / "index", tls=True, password=PASSWORD) as index:
        publish(index.folder, version="2.0")
        configure(PIP_INDEX_URL=index.login_url, PIP_CERT=index.ca)
        yield index


def test_uv_gets_the_users_index_and_nothing_of_this_machine(firewalled, publish, configure, tmp_path):
    publish(tmp_path / "local/tool", version="3.0")
    (tmp_path / "caps.txt").write_text("tool<2")
    (tmp_path / "uv.toml").write_text('constraint-dependencies = ["tool<2"]')
    configure(
        PIP_EXTRA_INDEX_URL=(tmp_path / "local").as_uri(),
        UV_INDEX=(tmp_path / "local").as_uri(),
        UV_FIND_LINKS=tmp_path / "local/tool",
        UV_CONSTRAINT=tmp_path / "caps.txt",
        UV_NO_CONFIG=None,
    )
    settings = index_settings()
    command = [find_uv_bin(), "pip", "compile", "-", "--python", sys.executable, *settings.uv_arguments()]
    result = subprocess.run(
        command, input="tool", env=settings.uv_environment(), capture_output=True, text=True
    )
    assert "tool==2.0" in result.stdout, result.stderr
    assert "s3cret" not in f"{command} {settings}"


def test_pip_works_with_the_build_secret(firewalled, configure, tmp_path):
    configure(PIP_FIND_LINKS=tmp_path)
    settings = index_settings()
    assert str(tmp_path) not in settings.pip_conf()
    (tmp_path / "secret").write_text(settings.pip_conf())
    configure(PIP_INDEX_URL=None, PIP_CONFIG_FILE=tmp_path / "secret", PIP_CERT=settings.ca_bundle)
    # The machine's own pip.conf may name more indexes; naming ours in their place keeps this on loopback.
    configure(PIP_EXTRA_INDEX_URL=tmp_path.as_uri(), PIP_DISABLE_PIP_VERSION_CHECK=1)
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "tool"], check=True)
    assert (tmp_path / "tool-2.0-py3-none-any.whl").is_file()
