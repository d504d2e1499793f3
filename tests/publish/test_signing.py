"""With the real cosign, keys made here, and no public service."""

import base64
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from imgbuild.build.provenance import note_provenance
from imgbuild.context import Context
from imgbuild.errors import Refused
from imgbuild.host.files import sha256_of
from imgbuild.oci.referrers import Artifact, attach
from imgbuild.oci.store import Store
from imgbuild.publish.attachments import PROVENANCE, SBOM, SCAN, VEX
from imgbuild.publish.parents import Parents
from imgbuild.publish.signing import find_cosign
from imgbuild.spec.loading import load_spec
from support.fronts import Reply, front
from support.releases import compose_image, prove
from support.sources import commit

GIT = shutil.which("git")
IDENTITY, ISSUER = "release@lab.example", "https://login.lab.example"


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("ours", "theirs"):
        command = [find_cosign(), "generate-key-pair", f"--output-key-prefix={name}"]
        subprocess.run(
            command, cwd=folder, env={"COSIGN_PASSWORD": "sesame"}, check=True, capture_output=True
        )
    return folder


@pytest.fixture(autouse=True)
def only_loopback(keys, site, monkeypatch):
    """Anything that cosign sent beyond loopback would stop at this proxy."""
    with front(None, lambda request: Reply(403)) as proxy:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://{proxy.host}")
        monkeypatch.setenv("HOME", str(site.folder))
        monkeypatch.setenv("COSIGN_PASSWORD", "sesame")
        yield
    assert proxy.requests == []


@pytest.fixture
def signed(site, keys):
    def publish():
        image = prove(compose_image(), "sm_86")
        site.publish("--sign", "--key", keys / "ours.key")
        return image

    return site.filled_by("signed", publish)


def test_cosign_itself_verifies_the_image_and_its_receipt(site, keys, signed):
    (receipt,) = site.attachments(signed, "receipt.json")
    references = [f"{site.to}:demo", f"{site.to}@{receipt.manifest(signed.manifest).digest}"]
    command = [find_cosign(), "verify", "--insecure-ignore-tlog", *references, "--key"]
    assert subprocess.run([*command, keys / "ours.pub"], capture_output=True).returncode == 0
    assert subprocess.run([*command, keys / "theirs.pub"], capture_output=True).returncode != 0


def test_verify_takes_the_right_key_only(site, keys, signed):
    assert site.verify("--key", keys / "ours.pub")["checks"]["signature"]["status"] == "passed"
    assert site.verify("--key", keys / "theirs.pub", status=1)["checks"]["signature"]["status"] == "failed"


def test_only_another_key_signs_a_signed_image_again(site, keys):
    prove(compose_image(), "sm_86")

    def signs(key):
        return "Signing" in site.run("publish", "demo", "--to", site.to, "--sign", "--key", keys / key)[1]

    assert (signs("ours.key"), signs("ours.key"), signs("theirs.key")) == (True, False, True)


def test_an_unsigned_receipt_does_not_count_under_a_key(site, keys, signed):
    site.report(signed, "sm_90")
    verdict = site.verify("--key", keys / "ours.pub")
    assert (verdict["passed_on"], verdict["checks"]["signature"]["status"]) == ({"sm_86": "A10G"}, "warning")


def test_an_unsigned_image_fails_under_a_key(site, keys):
    prove(compose_image(), "sm_86")
    site.publish()
    assert "not signed" in site.verify("--key", keys / "ours.pub", status=1)["checks"]["signature"]["summary"]


def test_no_tag_moves_if_signing_fails(site, keys, monkeypatch):
    prove(compose_image(), "sm_86")
    monkeypatch.setenv("COSIGN_PASSWORD", "wrong")
    assert "COSIGN_PASSWORD" in site.refusal("--sign", "--key", keys / "ours.key", status=2)
    assert site.tags() == {}


def test_signing_works_behind_tls_and_a_password(site, keys, secure_registry, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", secure_registry.client_env(site.folder / "docker")["DOCKER_CONFIG"])
    prove(compose_image(), "sm_86")
    site.run("publish", "demo", "--to", f"{secure_registry.host}/gpu", "--sign", "--key", keys / "ours.key")
    assert (
        "are signed by"
        in site.run("verify", f"{secure_registry.host}/gpu:demo", "--key", keys / "ours.pub")[0]
    )


@pytest.fixture
def wrap_cosign(site):
    """Puts a script in place of cosign, in which $real is the real one."""
    real = find_cosign()

    def wrap(body):
        program = site.folder / "bin/cosign"
        program.write_text(f"#!/bin/bash\nreal='{real}' PATH=/usr/bin:/bin\n{body}\n")
        program.chmod(0o755)
        site.monkeypatch.setattr("imgbuild.publish.signing.find_cosign", lambda: str(program))

    return wrap


def test_a_cosign_that_hides_its_flags_as_3_1_does_still_writes_the_tag(site, keys, wrap_cosign):
    wrap_cosign(
        """set -o pipefail
        [[ $* = *--help* ]] || exec "$real" "$@"
        "$real" "$@" | grep -v -e new-bundle-format -e use-signing-config"""
    )
    image = prove(compose_image(), "sm_86")
    site.publish("--sign", "--key", keys / "ours.key")
    assert f"{image.manifest.digest.replace(':', '-')}.sig" in site.server.registry.tags(site.repository)
    site.report(image, "sm_90")
    assert site.verify("--key", keys / "ours.pub")["checks"]["signature"]["status"] == "warning"


def test_no_tag_moves_if_cosign_writes_no_signature_tag(site, keys, wrap_cosign):
    wrap_cosign("exit 0")
    prove(compose_image(), "sm_86")
    assert "which Podman and cosign 2 need" in site.refusal("--sign", "--key", keys / "ours.key", status=3)
    assert site.tags() == {}


def write_certificates(folder, public_key):
    """A private CA, and its certificate for IDENTITY in the shape that Sigstore's CA issues."""
    secret, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    authority = x509.Name.from_rfc4514_string("CN=tests")
    issuer = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.1"), ISSUER.encode())
    usage = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CODE_SIGNING])
    for file, subject, key, extensions in (
        ("ca.pem", authority, secret.public_key(), [x509.BasicConstraints(True, None)]),
        (
            "ours.pem",
            x509.Name([]),
            public_key,
            [x509.SubjectAlternativeName([x509.RFC822Name(IDENTITY)]), usage, issuer],
        ),
    ):
        builder = x509.CertificateBuilder(authority, subject, key, 1, now - timedelta(1), now + timedelta(1))
        for extension in extensions:
            builder = builder.add_extension(extension, critical=extension is extensions[0])
        (folder / file).write_bytes(
            builder.sign(secret, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        )


def test_verify_takes_the_right_identity_only(site, keys):
    write_certificates(site.folder, serialization.load_pem_public_key((keys / "ours.pub").read_bytes()))
    prove(compose_image(), "sm_86")
    site.publish("--sign", "--key", keys / "ours.key", "--certificate", "ours.pem")
    options = ["--ca", "ca.pem", "--issuer", ISSUER, "--identity"]
    assert site.verify(*options, IDENTITY)["checks"]["signature"]["status"] == "passed"
    assert site.verify(*options, "other@lab.example", status=1)["checks"]["signature"]["status"] == "failed"


def test_a_promotion_signs_the_provenance_and_the_sbom_and_cosign_reads_the_attestation(site, keys):
    prove(compose_image(), "sm_86")
    digest = site.publish("--stage")["digest"]
    site.move_to("promoter")
    site.publish("--candidate", digest, "--sign", "--key", keys / "ours.key")
    verdict = site.verify("--key", keys / "ours.pub")
    assert (verdict["checks"]["signature"]["status"], len(verdict["provenance"])) == ("passed", 1)
    site.run("sbom", f"{site.to}:demo", "--key", keys / "ours.pub")
    assert (
        "no SBOM that is signed"
        in site.run("sbom", f"{site.to}:demo", "--key", keys / "theirs.pub", status=1)[1]
    )

    def attested(key):
        options = [
            "--type=slsaprovenance1",
            f"--key={keys / key}",
            "--insecure-ignore-tlog",
            "--allow-http-registry",
        ]
        return subprocess.run(
            [find_cosign(), "verify-attestation", *options, f"{site.to}:demo"], capture_output=True
        )

    statement = json.loads(base64.b64decode(json.loads(attested("ours.pub").stdout)["payload"]))
    assert statement["predicate"]["buildDefinition"]["externalParameters"]["name"] == "demo"
    assert attested("theirs.pub").returncode


@pytest.fixture
def staged(site):
    """A candidate from a clean checkout, which has earlier commits with another spec and another file."""
    (site.folder / "bin/git").symlink_to(GIT)
    commits = [commit(site.folder, {".gitignore": "/*\n!/images\n!/.gitignore\n", "images/app.py": "1"})]
    site.write_spec("copy: {app.py: /srv/app.py}")
    commits.append(commit(site.folder, {}))
    (site.folder / "images/app.py").write_text("2")
    image = prove(compose_image(), "sm_86")
    commits.append(commit(site.folder, {}))
    stage(site, image)
    return image, commits


def stage(site, image):
    site.move_to("builder")
    note_provenance(Store(), load_spec("demo"), image, {})
    site.publish("--stage")
    site.move_to("promoter")


def edited(artifact, old, new):
    assert old.encode() in artifact.data
    return replace(artifact, data=artifact.data.replace(old.encode(), new.encode()))


def attested_commits(site, keys):
    options = ["--type=slsaprovenance1", "--insecure-ignore-tlog", "--allow-http-registry"]
    command = [find_cosign(), "verify-attestation", *options, f"--key={keys / 'ours.pub'}", f"{site.to}:demo"]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    payloads = (base64.b64decode(json.loads(line)["payload"]).decode() for line in lines)
    return [re.findall(r'"gitCommit": ?"(\w+)"', payload) for payload in payloads]


def test_a_second_statement_is_refused_until_the_builder_stages_again(site, keys, staged):
    (image, commits), sign = staged, ["--sign", "--key", keys / "ours.key"]
    (statement,) = site.attachments(image, "provenance.json")
    site.replace_attachment(image, None, edited(statement, commits[-1], "f" * 40))
    before = site.server.registry.tags(site.repository)
    assert "it has 2 provenance statements" in site.refusal(*sign)
    assert site.server.registry.tags(site.repository) == before

    later = commit(site.folder, {"images/notes": ""})
    for _ in range(2):
        stage(site, image)
    assert len(site.attachments(image, "provenance.json")) == 3
    commit(site.folder, {"images/demo.yaml": "# Ours\n" + (site.folder / "images/demo.yaml").read_text()})
    site.publish(*sign)
    assert attested_commits(site, keys) == [[later]]
    for options in ([], ["--key", keys / "ours.pub"]):
        verdict = site.verify(*options)
        assert [it["revision"] for it in verdict["provenance"]] == [later]
    assert verdict["checks"]["signature"]["status"] == "passed"


def test_nothing_is_signed_if_an_attachment_was_replaced_doubled_or_removed(site, keys, staged):
    image, commits = staged
    names = ("provenance.json", "sbom.cdx.json", "lock.json", "stack.json")
    statement, sbom, lock, stack = (site.attachments(image, name)[0] for name in names)
    lock_file = sha256_of(site.folder / "images/demo.lock")
    cases = [
        (statement, None, "no provenance statements"),
        (statement, edited(statement, commits[2], "f" * 40), "which this checkout lacks"),
        (statement, edited(statement, commits[2], commits[1]), "whose 'images/app.py' is not the image's"),
        (statement, edited(statement, commits[2], commits[0]), "is not the image's"),
        (statement, edited(statement, image.manifest.digest[7:], "0" * 64), "does not agree"),
        (statement, edited(statement, "a" * 64, "0" * 64), "does not agree"),
        (statement, edited(statement, lock_file, "0" * 64), "does not agree"),
        (statement, edited(statement, "amd64", "arm64"), "does not agree"),
        (sbom, None, "lacks its lock, its stack.json or its SBOM"),
        (sbom, edited(sbom, "2.36-9", "2.99"), "sbom.cdx.json that is attached"),
        (None, edited(sbom, "2.36-9", "2.99"), "sbom.cdx.json that is attached"),
        (lock, edited(lock, "a" * 64, "0" * 64), "lock.json that is attached"),
        (None, edited(stack, "525.60.13", "450.80.02"), "stack.json that is attached"),
    ]
    for old, new, said in cases:
        site.replace_attachment(image, old, new)
        assert said in site.refusal("--sign", "--key", keys / "ours.key")
        site.replace_attachment(image, new, old)
    assert [it for it in site.server.registry.tags(site.repository) if "." in it or it == "demo"] == []


def test_a_promoter_signs_neither_a_strangers_attachment_nor_a_commit_it_cannot_see(site, keys, staged):
    image, _ = staged
    strays = [Artifact(kind, "stray.json", b"{}") for kind in (PROVENANCE, SBOM, SCAN, VEX)]
    with site.client() as client:
        digests = attach(client, image.manifest, strays)
    shutil.rmtree(site.folder / ".git")
    site.publish("--sign", "--key", keys / "ours.key")
    assert attested_commits(site, keys) == [[]]
    tags = site.server.registry.tags(site.repository)
    assert [it for it in digests if f"{it.replace(':', '-')}.sig" in tags] == []


def test_a_parent_must_be_signed_with_the_key_that_the_child_names(site, keys, signed):
    def new_child(key):
        shutil.copy(keys / key, site.folder / "images/platform.pub")
        (site.folder / "images/child.yaml").write_text(f"extends: {site.to}:demo\nextends_key: platform.pub")
        return load_spec("child", Parents(Context()))

    assert new_child("ours.pub").published.pin.digest == site.tags()["demo"]
    with pytest.raises(Refused, match="not signed by"):
        new_child("theirs.pub")
    (site.folder / "images/child.yaml").write_text(f"extends: {site.to}:demo")
    assert "not signed by" in site.run("lock", "child", "--key", keys / "theirs.pub", status=1)[1]


def test_both_forms_are_signed_with_their_receipts_and_their_provenance(site, keys):
    prove(compose_image(), "sm_86")
    done = site.publish("--compression", "both", "--sign", "--key", keys / "ours.key")
    for digest in (done["digest"], done["forms"][1]["digest"]):
        verify = ["verify", f"{site.to}@{digest}", "--json", "--require-gpu", "--key"]
        verdict = json.loads(site.run(*verify, keys / "ours.pub")[0])
        assert (verdict["checks"][0]["status"], len(verdict["provenance"])) == ("passed", 1)
    site.run(*verify, keys / "theirs.pub", status=1)
