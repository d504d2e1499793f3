"""The SLSA statement, read back with other people's tools."""

import json
import os
import shutil
import subprocess

import pytest
from google.protobuf.json_format import ParseDict
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1.resource_descriptor import ResourceDescriptor
from in_toto_attestation.v1.statement import Statement
from in_toto_attestation.v1.statement_pb2 import Statement as StatementMessage

from imgbuild.build.provenance import note_provenance, provenance_of
from imgbuild.fetch.conda import conda_environment
from imgbuild.host.files import sha256_of
from imgbuild.oci.store import Store
from imgbuild.publish.attachments import PROVENANCE
from imgbuild.spec.loading import load_spec
from support.releases import STACK, compose_image, prove
from support.sources import commit, git

GIT = shutil.which("git")


@pytest.fixture(scope="session")
def oras(shared_cache):
    return conda_environment("oras", ["oras"]) / "bin/oras"


@pytest.fixture
def built(site):
    """An image of a clean checkout."""
    (site.folder / "bin/git").symlink_to(GIT)
    path = site.folder / "images/demo.yaml"
    image = prove(compose_image(spec=path), "sm_86")
    revision = commit(site.folder, {".gitignore": "/*\n!/images\n!/.gitignore\n"})
    git(site.folder, "remote", "add", "origin", "https://robot:hunter22@git.example/lab/gpu.git")
    note_provenance(Store(), load_spec(str(path)), image, {})
    return image, revision


def test_oras_finds_it_and_in_totos_own_types_accept_it(oras, site, built, tmp_path):
    image, revision = built
    (site.folder / "images/later").touch()
    digest = site.publish("--stage")["digest"]
    site.move_to("promoter")
    site.publish("--candidate", digest)

    def run(*words):
        return subprocess.check_output([oras, *words, "--plain-http"], env={"HOME": str(tmp_path)})

    found = json.loads(run("discover", f"{site.to}:demo", "--artifact-type", PROVENANCE, "--format=json"))
    (referrer,) = found.get("referrers") or found["manifests"]
    run("pull", referrer["reference"], "--output", tmp_path / "pulled")
    text = (tmp_path / "pulled/provenance.json").read_text()
    statement = json.loads(text)
    Statement.copy_from_pb(ParseDict(statement, StatementMessage())).validate()
    dependencies = ParseDict(statement["predicate"], Provenance()).build_definition.resolved_dependencies
    for dependency in dependencies:
        ResourceDescriptor.copy_from_pb(dependency).validate()

    assert statement["subject"] == [{"name": site.to, "digest": {"sha256": digest.partition(":")[2]}}]
    digests = {it.name: dict(it.digest) for it in dependencies}
    assert digests["source"] == {"gitCommit": revision}
    for name in ("images/demo.yaml", "images/demo.lock"):
        assert digests[name] == {"sha256": sha256_of(site.folder / name)}
    assert all(digests[file.filename] == {"sha256": file.sha256} for file in STACK.files)
    assert not [word for word in ("hunter22", "robot", str(tmp_path)) if word in text]

    (shown,) = site.verify()["provenance"]
    assert (shown["revision"], shown["dirty"], shown["spec"]) == (revision, False, "images/demo.yaml")
    assert f"https://git.example/lab/gpu.git at {revision}, clean" in site.run("verify", f"{site.to}:demo")[0]
    assert site.verify()["image_id"] == image.id


def test_the_tree_is_dirty_with_an_edit_a_new_file_or_an_ignored_spec(tmp_path, monkeypatch):
    def source(path="images/a.yaml"):
        return provenance_of(load_spec(str(tmp_path / path)), {})["source"]

    commit(tmp_path, {"images/a.yaml": "cuda: 12.1", ".gitignore": "b.yaml"})
    (tmp_path / "b.yaml").write_text("cuda: 12.1")
    assert (source()["dirty"], source()["url"], source("b.yaml")["dirty"]) == (False, None, True)
    (tmp_path / "new").touch()
    assert source()["dirty"]
    (tmp_path / "new").unlink()
    (tmp_path / "images/a.yaml").write_text("cuda: 12.4")
    assert source()["dirty"]
    for remote, url in (
        ("git@git.example:lab/gpu.git", "ssh://git.example/lab/gpu.git"),
        ("https://a:p@ss/w@git.example/gpu?token=x", "https://git.example/gpu"),
        (os.fspath(tmp_path), None),
    ):
        git(tmp_path, "config", "remote.origin.url", remote)
        assert source()["url"] == url
    monkeypatch.setenv("PATH", "")
    assert source() is None
