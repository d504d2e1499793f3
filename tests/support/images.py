"""Small images, built by imgbuild."""

import hashlib
import json
import re
import textwrap
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

from imgbuild.check.elf import read_containers, read_elf
from imgbuild.oci.reading import member_path, read_files, read_layer
from imgbuild.oci.store import Store
from support.caches import copy_stages
from support.cli import imgbuild

SMALL = "cuda: 12.1\ncudnn: none\nlibraries: [cudart]\n"
"""A real stack of under 1 MB."""
_NOT_SOLVED = {"apt", "copy", "labels", "probes", "run", "template", "user", "workdir"}


@dataclass
class Project:
    """A user's repository, and the engine that they use. Calling it runs imgbuild there."""

    folder: Path
    running: object = None
    env: dict = field(default_factory=dict)
    small_lock: Path | None = None
    """Given to each spec that asks for no more than the small stack, which saves solving that again."""

    def spec(self, name, text=""):
        """Write a spec. One without `extends` or `cuda` gets the small stack."""
        text = textwrap.dedent(text)
        path = self.folder / "images" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if "extends:" in text or "cuda:" in text else SMALL + text)
        if self.small_lock and set(re.findall(r"(?m)^(\w+):", text)) <= _NOT_SOLVED:
            path.with_suffix(".lock").write_bytes(self.small_lock.read_bytes())
        return path

    def environment(self):
        return {**(self.running.env if self.running else {}), **self.env}

    def __call__(self, *args, env=None, **options):
        return imgbuild(*args, cwd=self.folder, env={**self.environment(), **(env or {})}, **options)

    def build(self, name, *args, **options):
        """Build without probing, and return the image of record."""
        result = json.loads(self("build", name, "--no-probe", "--json", *args, **options).stdout)
        image = Store().get(result["image"])
        assert image.id == result["image_id"]
        return image

    def shell(self, name, script):
        return self("run", name, "--", "sh", "-ec", script).stdout


@dataclass(frozen=True)
class SmallImage:
    name: str
    tag: str
    project: Project
    result: dict
    """What `build --json` printed."""


@pytest.fixture(scope="session")
def small_image(podman, run_cache, tmp_path_factory):
    """Built and probed on the `podman` fixture. It also keeps the os stage's layers in that engine.

    The first process of a run makes the base and the os stage, and the others take them from it.
    """
    project, first = Project(tmp_path_factory.mktemp("small"), podman), Store(run_cache / "first-stages")
    project.spec("small")
    with FileLock(run_cache / "first-stages.lock") as lock:
        if first.tags():
            lock.release()
        copy_stages(first, Store())
        # With a hash seed of its own, so that a test that builds it again compares two.
        result = json.loads(project("build", "small", "--json", fresh=True).stdout)
        copy_stages(Store(), first)
    return SmallImage("small", result["image"], project, result)


@pytest.fixture
def project(tmp_path, podman, small_image):
    return Project(tmp_path / "project", podman, small_lock=small_image.project.folder / "images/small.lock")


def file_tree(image):
    """Each path in an image, with its type, mode, owner, and its link's target or its content's hash."""
    tree = {}
    for layer in image.layers:
        for member, content in _members(layer):
            path = member_path(member.name)
            folder, _, name = path.rpartition("/")
            if name.startswith(".wh."):
                gone = f"{folder}/" if name == ".wh..wh..opq" else f"{folder}/{name[4:]}/"
                tree = {key: value for key, value in tree.items() if not key.startswith(gone)}
                tree.pop(f"{folder}/{name[4:]}", None)
            elif member.islnk():
                tree[path] = tree[member_path(member.linkname)]
            else:
                mode = 0o777 if member.issym() else member.mode & 0o7777
                tree[path] = (member.type, mode, member.uid, member.gid, content)
    return tree


@cache
def _members(layer):
    with read_layer(Store(), layer) as archive:
        return [
            (
                it,
                hashlib.file_digest(archive.extractfile(it), "sha256").hexdigest()
                if it.isreg()
                else it.linkname,
            )
            for it in archive
        ]


def architectures_in(image, path, scratch):
    """The architectures that one of an image's binaries has code for, as numbers."""
    copy = scratch / Path(path).name
    copy.write_bytes(read_files(Store(), image, [path])[path])
    return {code.sm for each in read_containers(read_elf(str(copy))) for code in each}
