"""conda channels of tiny packages, on loopback."""

import hashlib
import io
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.indexes import serve_index

BUILT_AT = "/opt/where-it-was-built" + "_" * 40
PYTHON = ("python >=3.11,<3.12.0a0", "python_abi 3.11.* *_cp311")


@dataclass
class Channels:
    """Every channel's name leads to a folder of `server`."""

    server: object
    condarc: Path

    @property
    def alias(self):
        return f"{self.server.root}/files"

    def configure(self, *names):
        self.condarc.write_text(json.dumps({"channel_alias": self.alias, "channels": names}))

    def create(self, channel):
        for subdir in ("linux-64", "linux-aarch64", "noarch"):
            index = self.server.folder / channel / subdir / "repodata.json"
            index.parent.mkdir(parents=True, exist_ok=True)
            if not index.exists():
                index.write_text(json.dumps({"info": {"subdir": subdir}, "packages": {}}))

    def add(self, name, version="1.0", depends=(), files=None, *, channel="conda-forge", **fields):
        """Add a package. Without `files`, it has a program that prints its name, version and prefix."""
        record = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": "linux-64"}
        record |= {"depends": list(depends), **fields}
        files = {f"bin/{name}": f"#!/bin/sh\necho {name} {version} {BUILT_AT}\n"} if files is None else files
        members = {path: it.encode() if isinstance(it, str) else it for path, it in files.items()}
        paths = [
            {"_path": path, "path_type": "hardlink"}
            | ({"prefix_placeholder": BUILT_AT, "file_mode": "text"} if BUILT_AT.encode() in data else {})
            for path, data in members.items()
            if not path.startswith("info/")
        ]
        members["info/index.json"] = json.dumps(record).encode()
        members["info/paths.json"] = json.dumps({"paths_version": 1, "paths": paths}).encode()

        self.create(channel)
        path = self.server.folder / channel / record["subdir"] / f"{name}-{version}-{record['build']}.tar.bz2"
        with tarfile.open(path, "w:bz2") as archive:
            for member_name, data in members.items():
                member = tarfile.TarInfo(member_name)
                member.size, member.mode = len(data), 0o755 if member_name.startswith("bin/") else 0o644
                member.mtime = 1_700_000_000
                archive.addfile(member, io.BytesIO(data))
        index = json.loads(path.with_name("repodata.json").read_text())
        measured = {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        index["packages"][path.name] = record | measured
        path.with_name("repodata.json").write_text(json.dumps(index))
        return path

    def module(self, name, version="1.0", depends=(), files=None, *, project=None, requires=(), **fields):
        """Add a Python package, whose name to pip is `project`. It is for Python 3.11 unless it is noarch."""
        module = (project or name).replace("-", "_")
        is_pure = fields.get("noarch") == "python"
        site = "site-packages" if is_pure else "lib/python3.11/site-packages"
        metadata = f"Metadata-Version: 2.1\nName: {project or name}\nVersion: {version}\n"
        info = f"{module}-{version}.dist-info"
        own = {
            f"{site}/{module}/__init__.py": f"VERSION = {version!r}\n",
            f"{site}/{info}/METADATA": metadata + "".join(f"Requires-Dist: {it}\n" for it in requires),
            f"{site}/{info}/RECORD": f"{module}/__init__.py,,\n",
        }
        depends = [*depends, *(["python >=3.8"] if is_pure else PYTHON)]
        fields |= {"subdir": "noarch"} if is_pure else {}
        return self.add(name, version, depends, own | (files or {}), **fields)


@pytest.fixture
def channels(tmp_path, monkeypatch):
    """A conda-forge with nothing in it, and settings that send every other channel to the same server."""
    with serve_index(tmp_path / "channels") as server:
        served = Channels(server, tmp_path / "condarc")
        served.create("conda-forge")
        served.configure()
        for name in ("IMGBUILD_CONDA_CHANNEL", "CONDA_CHANNEL_ALIAS", "CONDA_CHANNELS"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("CONDARC", str(served.condarc))
        yield served
