import json
import os
import secrets
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from imgbuild.errors import SurroundingsError
from imgbuild.host.credentials import Login
from imgbuild.oci.logins import _network, find_login
from imgbuild.oci.reference import Reference
from imgbuild.oci.session import LoginNeeded, NoAnswer
from support.fronts import Reply, front
from support.registries import PASSWORD, USER, pull_image, push_image, resolve_digest, running_registry

LOGIN = {"username": USER, "password": PASSWORD}


@pytest.fixture(scope="module")
def locked():
    with running_registry(tls=True, password=True) as server:
        yield server


@pytest.fixture
def trusted(locked, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(locked.ca))


def save(config, variable="DOCKER_CONFIG", name="config.json"):
    file = Path(os.environ[variable], name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(config if isinstance(config, str) else json.dumps(config))


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Installs docker-credential-tests with the given shell body."""

    def install(body):
        program = tmp_path / "docker-credential-tests"
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


def test_tls_and_a_password_come_from_dockers_configuration(locked, repository, store, image, other_store):
    locked.client_env(Path(os.environ["DOCKER_CONFIG"]))
    push_image(store, image, f"{locked.host}/{repository}")
    assert pull_image(f"{locked.host}/{repository}", "linux/amd64", other_store) == image


def test_an_unknown_ca_is_refused_even_on_loopback(locked):
    with pytest.raises(SurroundingsError, match=r"certs\.d") as error:
        resolve_digest(f"{locked.host}/a")
    assert not isinstance(error.value, NoAnswer)


def test_a_missing_login_says_how_to_log_in(locked, trusted):
    with pytest.raises(LoginNeeded, match=f"docker login {locked.host}"):
        resolve_digest(f"{locked.host}/a")


def test_a_wrong_password_is_reported_and_not_shown(locked):
    locked.client_env(Path(os.environ["DOCKER_CONFIG"]), password="hunter2")
    with pytest.raises(SurroundingsError, match="refused the saved login") as error:
        resolve_digest(f"{locked.host}/a")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("key", ["credsStore", "credHelpers"])
def test_a_credential_helper_gives_the_login(locked, trusted, helper, repository, store, image, key):
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper(f"""[ "$1 $(cat)" = 'get {locked.host}' ] && echo '{answer}'""")
    save({key: "tests" if key == "credsStore" else {locked.host: "tests"}})
    assert push_image(store, image, f"{locked.host}/{repository}") == image.manifest.digest


def test_a_helper_with_nothing_saved_means_no_login(helper):
    helper("echo 'credentials not found in native keychain'; exit 1")
    save({"credsStore": "tests"})
    assert find_login(Reference.parse("lab.example/a")) is None


@pytest.mark.parametrize(
    ("body", "fault"), [(None, "not on PATH"), ("exit 7", "status 7"), ("echo hi", "printed")]
)
def test_a_broken_helper_is_named(helper, body, fault):
    if body:
        helper(body)
    save({"credsStore": "tests"})
    with pytest.raises(SurroundingsError, match=f"docker-credential-tests .*{fault}"):
        find_login(Reference.parse("lab.example/a"))


def test_podmans_logins_go_by_the_longest_namespace():
    auths = {"lab.example": {"username": "all"}, "lab.example/team": {"username": "team"}}
    save({"auths": auths}, "XDG_RUNTIME_DIR", "containers/auth.json")
    names = ["lab.example/team/a", "lab.example/teams", "lab.example.org/team"]
    assert [find_login(Reference.parse(name)) for name in names] == [Login("team"), Login("all"), None]


def test_docker_hubs_login_is_found_under_its_old_address():
    save({"auths": {"https://index.docker.io/v1/": LOGIN}})
    assert find_login(Reference.parse("debian")) == Login(USER, PASSWORD)


def test_a_broken_login_file_is_named_and_not_quoted():
    save('{"auths": hunter2')
    with pytest.raises(SurroundingsError, match=r"config\.json is not a valid") as error:
        find_login(Reference.parse("lab.example/a"))
    assert "hunter2" not in str(error.value)


class Tokens:
    """A token service, and the check that a registry makes of its tokens."""

    def __init__(self, server):
        self.valid, self.issued = set(), []
        self.realm = f"http://{server.host}/token"

    def __call__(self, request):
        offered = request.headers.get("Authorization", "")
        if request.path.startswith("/token"):
            form = parse_qs(request.body.decode()) or request.query
            if offered != f"Basic {Login(USER, PASSWORD).basic()}" and form.get("refresh_token") != [
                "refresh"
            ]:
                return Reply(401)
            self.issued.append(form)
            self.valid.add(token := secrets.token_hex())
            return Reply(200, body=json.dumps({"access_token": token, "expires_in": 300}).encode())
        if offered.removeprefix("Bearer ") not in self.valid:
            return Reply(401, {"WWW-Authenticate": f'Bearer realm="{self.realm}",service="tests"'})
        return None


@pytest.mark.parametrize("login", [LOGIN, {"identitytoken": "refresh"}])
def test_a_login_is_exchanged_once_for_a_bearer_token(shared_registry, repository, store, image, login):
    with front(shared_registry) as server:
        server.hook = tokens = Tokens(server)
        save({"auths": {server.host: login}})
        push_image(store, image, f"{server.host}/{repository}")
    (asked,) = tokens.issued
    assert (asked["scope"], asked["service"]) == ([f"repository:{repository}:pull,push"], ["tests"])


def test_a_token_that_expires_during_an_upload_is_renewed(shared_registry, repository, store, image):
    with front(shared_registry) as server:
        tokens = Tokens(server)

        def expire(request):
            if request.is_upload and len(request.body) > 1 << 20 and len(tokens.issued) == 1:
                tokens.valid.clear()
            return tokens(request)

        server.hook = expire
        save({"auths": {server.host: LOGIN}})
        push_image(store, image, f"{server.host}/{repository}")
    assert len(tokens.issued) == 2
    assert shared_registry.tags(repository) == {"latest": image.manifest.digest}


def test_credentials_follow_no_redirect_to_another_host(
    shared_registry, repository, store, image, other_store
):
    with front(shared_registry) as storage, front(shared_registry) as server:
        tokens = Tokens(server)

        def send_elsewhere(request):
            elsewhere = "/blobs/sha256" in request.path or request.is_upload
            moved = Reply(307, {"Location": f"http://{storage.host}{request.path}"})
            return tokens(request) or (moved if elsewhere else None)

        server.hook = send_elsewhere
        save({"auths": {server.host: LOGIN}})
        push_image(store, image, f"{server.host}/{repository}")
        assert pull_image(f"{server.host}/{repository}", "linux/amd64", other_store) == image
    assert {request.method for request in storage.requests} == {"HEAD", "PUT", "GET"}
    assert not any("Authorization" in request.headers for request in storage.requests)


def test_another_hosts_challenge_is_not_answered(shared_registry):
    with front(shared_registry) as other, front(shared_registry) as server:
        other.hook = Tokens(other)
        server.hook = lambda request: Reply(307, {"Location": f"http://{other.host}{request.path}"})
        save({"auths": {server.host: LOGIN}})
        with pytest.raises(SurroundingsError, match="401"):
            resolve_digest(f"{server.host}/a")
    assert [request.headers["Authorization"] for request in other.requests] == [None]


def test_a_token_service_cannot_pass_the_login_on(shared_registry):
    with front(shared_registry) as other, front(shared_registry) as server:
        tokens, moved = Tokens(server), Reply(307, {"Location": f"http://{other.host}/token"})
        server.hook = lambda request: moved if request.path.startswith("/token") else tokens(request)
        save({"auths": {server.host: {"identitytoken": "refresh"}}})
        with pytest.raises(SurroundingsError, match="307"):
            resolve_digest(f"{server.host}/a")
    assert other.requests == []


@pytest.fixture
def far_away(monkeypatch):
    """Treats the tests' servers as hosts out on the network."""
    for module in ("oci.logins", "host.http"):
        monkeypatch.setattr(f"imgbuild.{module}.is_loopback", lambda host: False)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_plain_http_needs_the_registry_to_be_listed(
    shared_registry, repository, store, image, far_away, monkeypatch
):
    with pytest.raises(SurroundingsError, match=f"IMGBUILD_INSECURE_REGISTRIES={shared_registry.host}"):
        push_image(store, image, f"{shared_registry.host}/{repository}")
    monkeypatch.setenv("IMGBUILD_INSECURE_REGISTRIES", shared_registry.host)
    assert push_image(store, image, f"{shared_registry.host}/{repository}") == image.manifest.digest


def test_no_login_goes_to_an_unlisted_plain_token_service(shared_registry, far_away, monkeypatch):
    with front(shared_registry) as other, front(shared_registry, Tokens(other)) as server:
        monkeypatch.setenv("IMGBUILD_INSECURE_REGISTRIES", server.host)
        save({"auths": {server.host: LOGIN}})
        with pytest.raises(SurroundingsError, match="not HTTPS"):
            resolve_digest(f"{server.host}/a")
    assert other.requests == []


def test_the_users_proxy_is_asked(locked, far_away, monkeypatch):
    with front(None, lambda request: Reply(403)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.host}")
        with pytest.raises(NoAnswer):
            resolve_digest(f"{locked.host}/a")
    assert [(request.method, request.path) for request in proxy.requests] == [("CONNECT", locked.host)]


def test_pips_ca_is_trusted_and_its_proxy_is_used_for_docker_hub_alone(locked, far_away, monkeypatch):
    monkeypatch.setenv("PIP_CERT", str(locked.ca))
    with front(None, lambda request: Reply(403)) as proxy:
        monkeypatch.setenv("PIP_PROXY", f"http://{proxy.host}")
        with pytest.raises(LoginNeeded):
            resolve_digest(f"{locked.host}/a")
        assert proxy.requests == []
        assert _network("docker.io").proxy_for("https://registry.example") == f"http://{proxy.host}"


def test_loopback_goes_past_the_proxy(shared_registry, repository, store, image, monkeypatch):
    with front(None, lambda request: Reply(403)) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"http://{proxy.host}")
        push_image(store, image, f"{shared_registry.host}/{repository}")
    assert proxy.requests == []
