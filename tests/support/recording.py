"""The real index's metadata as it once was, served on loopback, so that a new release fails no test.

IMGBUILD_TEST_INDEX=live uses the real index instead. `record` also writes what the tests asked for; delete
the recording first, or its pages stay as they are. Only a file whose metadata was read keeps its true hash.
What the solver read from wheels by range requests is recorded as its result, and put into the cache.
"""

import base64
import hashlib
import json
import lzma
import os
import re
import zipfile
from contextlib import contextmanager
from email.parser import BytesHeaderParser
from pathlib import Path
from urllib.parse import unquote

import pytest

from imgbuild.fetch import run_time
from imgbuild.fetch.evidence import RemoteFile, cache_path
from imgbuild.fetch.indexes import project_files
from imgbuild.fetch.listing import http_client
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.cache import read_sealed, sealed
from imgbuild.migrations import migrate_contents
from support.indexes import serve_index

RECORDING = Path(__file__).parents[1] / "solve/index.json.xz"
MODE = os.environ.get("IMGBUILD_TEST_INDEX", "replay")

# Source archives, and the wheels for Linux and the Pythons that the tests ask for.
_KEPT = re.compile(
    r"\.tar\.gz$|-(cp31[1-3]-cp31[1-3]|cp31[1-3]-none|cp3\d+-abi3|[\w.]*py3\d*-none)-(any|.*manylinux.*(x86_64|aarch64))\.whl$"
)
_FIELDS = ("Metadata-Version", "Name", "Version", "Requires-Python", "Requires-Dist", "Provides-Extra")
_KEEP_FOR_THE_RUN = {"Cache-Control": "max-age=86400"}


class Recording:
    def __init__(self):
        empty = {"pages": {}, "metadata": {}, "hashes": {}, "files": {}, "contents": [], "run_time": []}
        self.data = json.loads(lzma.decompress(RECORDING.read_bytes())) if RECORDING.exists() else empty
        self.real = index_settings() if MODE == "record" else None
        self.listed = {}

    def answer(self, handler):
        kind, name, filename = (*unquote(handler.path).strip("/").split("/"), "")[:3]
        if kind == "simple":
            files = [self.entry(name, *row) for row in self.page(name)]
            page = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": files}).encode()
            headers = {"Content-Type": "application/vnd.pypi.simple.v1+json", **_KEEP_FOR_THE_RUN}
            return handler.answer(200, page, headers) if files else handler.answer(404)
        if "Range" in handler.headers:
            return self.pass_on(handler, name, filename) if self.real else handler.answer(404)
        table, key = (
            ("metadata", filename.removesuffix(".metadata"))
            if filename.endswith(".metadata")
            else ("files", filename)
        )
        if self.real and key not in self.data[table]:
            self.record_file(name, key, whole=table == "files")
        if key not in self.data[table]:
            return handler.answer(404)
        found = self.data[table][key]
        return handler.answer(
            200, found.encode() if table == "metadata" else base64.b64decode(found), _KEEP_FOR_THE_RUN
        )

    def pass_on(self, handler, name, filename):
        with http_client(self.real) as client:
            part = client.get(
                self.real_files(name)[filename].url, headers={"Range": handler.headers["Range"]}
            )
        return handler.answer(
            part.status_code, part.content, {"Content-Range": part.headers["Content-Range"]}
        )

    def fill_cache(self):
        for name, filename, thorough, contents in self.data["contents"]:
            cache_path(self.sha256(name, filename), thorough).write_bytes(sealed(migrate_contents(contents)))
        for name, filename, needs in self.data["run_time"]:
            run_time.cache_path(self.sha256(name, filename)).write_bytes(sealed(needs))

    def record_cache(self):
        files = [(name, file) for name in sorted(self.listed) for file in self.listed[name].values()]
        self.data["contents"] = [
            [name, file.filename, thorough, read_sealed(path)]
            for name, file in files
            for thorough in (False, True)
            if file.filename.endswith(".whl") and (path := cache_path(file.sha256, thorough)).exists()
        ]
        read = ((name, file.filename, run_time.cache_path(file.sha256)) for name, file in files)
        self.data["run_time"] = [[name, it, read_sealed(path)] for name, it, path in read if path.exists()]

    def entry(self, name, filename, size, requires_python, yanked, uploaded):
        return {
            "upload-time": f"{uploaded}T00:00:00Z",
            "filename": filename,
            "url": f"/files/{name}/{filename}",
            "hashes": {"sha256": self.sha256(name, filename)},
            "size": size,
            "requires-python": requires_python,
            "yanked": yanked,
            "core-metadata": filename.endswith(".whl"),
        }

    def sha256(self, name, filename):
        if self.real:
            return self.real_files(name)[filename].sha256
        return self.data["hashes"].get(filename) or hashlib.sha256(filename.encode()).hexdigest()

    def page(self, name):
        if self.real and name not in self.data["pages"]:
            kept = (file for file in self.real_files(name).values() if _KEPT.search(file.filename))
            self.data["pages"][name] = [
                [it.filename, it.size, it.requires_python, it.yanked, str(it.uploaded)] for it in kept
            ]
        return self.data["pages"].get(name, [])

    def real_files(self, name):
        if name not in self.listed:
            self.listed[name] = {file.filename: file for file in project_files(name, self.real)}
        return self.listed[name]

    def record_file(self, name, filename, *, whole):
        file = self.real_files(name)[filename]
        self.data["hashes"][filename] = file.sha256
        with http_client(self.real) as client:
            if whole:
                self.data["files"][filename] = base64.b64encode(client.get(file.url).content).decode()
                return
            with zipfile.ZipFile(RemoteFile(file, client, self.real)) as wheel:
                text = wheel.read(
                    next(it for it in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", it))
                )
        headers = BytesHeaderParser().parsebytes(text)
        self.data["metadata"][filename] = "".join(
            f"{key}: {value}\n" for key in _FIELDS for value in headers.get_all(key, [])
        )


@contextmanager
def recorded_index(folder):
    """Yield the variables that make the recording the only index."""
    if MODE == "live":
        yield {}
        return
    recording = Recording()
    recording.fill_cache()
    with serve_index(folder, intercept=recording.answer) as index:
        yield index.env
    if MODE == "record":
        recording.record_cache()
        RECORDING.write_bytes(lzma.compress(json.dumps(recording.data, sort_keys=True).encode()))


@pytest.fixture(scope="session")
def recording(shared_cache, tmp_path_factory):
    with recorded_index(tmp_path_factory.mktemp("recording")) as variables:
        yield variables


@pytest.fixture
def real_index(recording, monkeypatch):
    """The only index, with real releases' metadata."""
    for name, value in recording.items():
        monkeypatch.setenv(name, value)
