import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

from imgbuild.cli.app import app
from imgbuild.errors import ImgbuildError
from imgbuild.oci.reference import Reference
from imgbuild.oci.referrers import attach, list_referrers, read_artifact
from imgbuild.oci.repository import Repository
from imgbuild.publish.attachments import receipt_artifact
from support.fronts import front
from support.releases import make_receipt

_published = {}


@dataclass
class Site:
    """A project with the spec `demo`, and a repository behind a front that records its requests."""

    folder: Path
    server: object
    repository: str
    monkeypatch: object

    @property
    def to(self):
        return f"{self.server.host}/{self.repository}"

    def write_spec(self, text="", name="demo"):
        (self.folder / "images").mkdir(exist_ok=True)
        (self.folder / "images" / f"{name}.yaml").write_text(f"cuda: 12.1\n{text}\n")

    def run(self, *arguments, status=0):
        """The CLI in this process, which saves a second a call. Returns stdout, then stderr."""
        result = CliRunner().invoke(app, list(map(str, arguments)))
        if isinstance(result.exception, ImgbuildError):
            assert result.exception.exit_code == status, result.exception
            return result.stdout, result.stderr + str(result.exception)
        if result.exception and not isinstance(result.exception, SystemExit):
            raise result.exception
        assert result.exit_code == status, result.output
        return result.stdout, result.stderr

    def publish(self, *options):
        return json.loads(self.run("publish", "demo", "--to", self.to, "--json", *options)[0])

    def refusal(self, *options, status=1):
        return self.run("publish", "demo", "--to", self.to, *options, status=status)[1]

    def verify(self, *options, status=0, tag="demo"):
        """The verdict, with its checks by ID."""
        verdict = json.loads(self.run("verify", f"{self.to}:{tag}", "--json", *options, status=status)[0])
        return verdict | {"checks": {check["id"]: check for check in verdict["checks"]}}

    def tags(self):
        """Without those that hold attachments and signatures."""
        tags = self.server.registry.tags(self.repository)
        return {tag: digest for tag, digest in tags.items() if not tag.startswith("sha256-")}

    def client(self):
        return Repository(Reference.parse(self.to), push=True)

    def report(self, image, gpu, *, failed=None, made_for=None):
        """Attaches a receipt, as `probe REF` on a GPU host does."""
        receipt = make_receipt(made_for or image.id, gpu, failed=failed)
        with self.client() as client:
            attach(client, image.manifest, [receipt_artifact(receipt)])

    def attachments(self, image, filename):
        with self.client() as client:
            found = [
                read_artifact(client, image.manifest, it) for _, it in list_referrers(client, image.manifest)
            ]
        return [artifact for artifact in found if artifact.filename == filename]

    def replace_attachment(self, image, old, new):
        """Attaches `new`, and deletes `old`. Either may be None."""
        with self.client() as client:
            attach(client, image.manifest, [new] if new else [])
            if old:
                url = f"{client.path}/manifests/{old.manifest(image.manifest).digest}"
                assert client.session.send("DELETE", url).is_success

    def filled_by(self, name, publish):
        """Gives the repository what `publish()` puts there, and returns what that does.

        It runs once for each `name`. Later tests get a copy of the registry's links to the blobs.
        """
        folder = self.server.registry.folder / "data/docker/registry/v2/repositories"
        kept = folder / "kept" / name
        if kept in _published:
            shutil.copytree(kept, folder / self.repository)
        else:
            made = publish()
            shutil.copytree(folder / self.repository, kept)
            _published[kept] = made
        return _published[kept]

    def move_to(self, machine):
        self.monkeypatch.setenv("IMGBUILD_CACHE", str(self.folder / machine))


@pytest.fixture
def site(tmp_path, shared_registry, repository, no_logins, short_pauses, monkeypatch):
    """Its machine has no engine and no GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMGBUILD_ENGINE", "podman")
    monkeypatch.setattr("imgbuild.oci.referrers._WAIT_FACTOR", 0)
    monkeypatch.setattr("imgbuild.publish.verifying._KERNEL_MODULE", tmp_path / "none")
    (tmp_path / "bin").mkdir()
    with monkeypatch.context() as patch, front(shared_registry) as server:
        patch.setenv("PATH", str(tmp_path / "bin"))
        site = Site(tmp_path, server, repository, patch)
        site.move_to("builder")
        site.write_spec()
        yield site
