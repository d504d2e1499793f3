"""The search of a build's layers for its passwords."""

import base64
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imgbuild.host.credentials import Login
from imgbuild.image.secrets import Leak, Secrets, refuse_leaks
from imgbuild.oci.store import Store
from support.layers import SETTINGS, member, symlink, tar_layer

PASSWORD = "s3cr/t p@ss+wörd?"
LOGIN = Login("builder", PASSWORD)


@pytest.fixture
def search(empty_cache):
    def search(*members, login=LOGIN, config=None):
        store = Store()
        start = store.put_image(SETTINGS, [tar_layer(store, member("usr/share/words", b"a password here"))])
        layers = [*start.layers, tar_layer(store, *members), tar_layer(store, member(".wh.kept", b""))]
        image = store.put_image({**SETTINGS, "config": config or {}}, layers)
        refuse_leaks(store, image, start, start, {login: "index.example"})

    return search


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    spell=st.sampled_from([str, quote, quote_plus, lambda text: quote(text, safe="")]),
    wrap=st.sampled_from([bytes, base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]),
    before=st.binary(max_size=80),
    after=st.binary(max_size=5),
    padding=st.sampled_from([0, (1 << 18) - 10, (1 << 18) - 60]),
)
def test_every_spelling_is_found_at_any_offset(search, spell, wrap, before, after, padding):
    with pytest.raises(Leak, match=r"index\.example is in /kept;") as caught:
        search(member("kept", bytes(padding) + wrap(before + spell(PASSWORD).encode() + after)))
    assert PASSWORD not in str(caught.value)


def test_names_links_and_settings_are_searched_too(search):
    encoded = quote(PASSWORD, safe="")
    for members, config in (
        ([member(f"cache/{encoded}/")], {}),
        ([symlink("link", PASSWORD)], {}),
        ([], {"Env": [f"INDEX=https://builder:{encoded}@index.example"]}),
    ):
        with pytest.raises(Leak) as caught:
            search(*members, config=config)
        assert encoded not in str(caught.value)


def test_the_layer_that_holds_it_leaves_the_cache(search):
    leaking = tar_layer(Store(), member("kept", PASSWORD.encode()))
    with pytest.raises(Leak):
        search(member("kept", PASSWORD.encode()))
    assert leaking.blob.digest not in Store().digests()


@pytest.mark.parametrize("password", ["pw", "password"])
def test_a_short_password_or_an_ordinary_word_counts_only_with_its_user(search, password):
    login = Login("builder", password)
    search(member("kept", f"builder and {password}".encode()), login=login)
    with pytest.raises(Leak):
        search(member("kept", f"Basic {login.basic()}".encode()), login=login)


def test_logins_come_from_the_secrets_and_the_proxies(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "me:proxy%2Fword@proxy.example:3128")
    secrets = Secrets({"pip": "index-url = https://a-long-token@index.example/simple", "ca": "text"})
    assert {(login.secret, host) for login, host in secrets.logins.items()} >= {
        ("a-long-token", "the password for index.example"),
        ("proxy/word", "the password for proxy.example:3128"),
    }
