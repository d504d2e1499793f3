import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgbuild.errors import BadInput
from imgbuild.host.settings import read_settings
from imgbuild.oci.logins import is_plain_allowed
from imgbuild.oci.reference import Reference

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("debian", ("docker.io", "library/debian", None, None)),
        ("debian:12", ("docker.io", "library/debian", "12", None)),
        ("acme/gpu", ("docker.io", "acme/gpu", None, None)),
        ("index.docker.io/debian", ("docker.io", "library/debian", None, None)),
        ("localhost/gpu", ("localhost", "gpu", None, None)),
        ("Cluster/gpu", ("Cluster", "gpu", None, None)),
        ("host:5000/a/b__c--d:V_1.0", ("host:5000", "a/b__c--d", "V_1.0", None)),
        (f"[::1]:5000/a:b@{DIGEST}", ("[::1]:5000", "a", "b", DIGEST)),
    ],
)
def test_references_read_as_docker_reads_them(text, parts):
    assert Reference.parse(text) == Reference(*parts)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "h.io/Upper",
        "h.io/a/../b",
        "h.io/",
        "h.io/a:",
        "h.io/a:-x",
        "h.io/a@sha256:12",
        "h.io:99999/a",
        "a\n",
    ],
)
def test_a_malformed_reference_is_bad_input(text):
    with pytest.raises(BadInput, match="not an image reference"):
        Reference.parse(text)


@pytest.mark.parametrize("text", ["https://me:hunter2@h.io/a", "me:hunter2@h.io/a"])
def test_a_password_in_a_reference_is_not_repeated(text):
    with pytest.raises(BadInput) as error:
        Reference.parse(text)
    assert "hunter2" not in str(error.value)


@given(st.text("ab.:/@-_A1", max_size=12))
def test_whatever_parses_prints_as_the_same_reference(text):
    try:
        reference = Reference.parse(text)
    except BadInput:
        return
    assert Reference.parse(str(reference)) == reference


def test_plain_http_is_for_loopback_and_listed_registries_only(monkeypatch):
    monkeypatch.setenv("IMGBUILD_INSECURE_REGISTRIES", "lab.example:5000, other.example")
    allowed = ["localhost:1", "127.0.0.2", "[::1]:5", "lab.example:5000", "other.example"]
    refused = ["lab.example", "localhost.example", "127.0.0.1.example", "10.0.0.1", "docker.io"]
    assert [it for it in allowed + refused if is_plain_allowed(it, read_settings().insecure_hosts)] == allowed
