"""A server on loopback that answers as Hugging Face's hub does, and can be made to fail."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

import pytest

from imgbuild.host.http import Handler, serving

TOKEN = "hf_" + "Qz7" * 12
_IN_LFS = (".safetensors", ".bin", ".h5", ".onnx", ".gguf")


@dataclass
class Hub:
    url: str = ""
    cache: object = None
    commits: dict = field(default_factory=dict)
    """For each repository, the files by commit, the newest last."""
    renamed: dict = field(default_factory=dict)
    gated: set = field(default_factory=set)
    files: dict = field(default_factory=dict)
    """Plain files by path. Large ones are served from here too, under another host's name."""
    cut_after: int | None = None
    """The bytes after which a download ends, as does every later one at once."""
    sent: list = field(default_factory=list)
    """Each download's path, first byte and Authorization header."""

    @property
    def env(self):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(self.cache), "HF_TOKEN": ""}

    def commit(self, name, files):
        commit = hashlib.sha1(repr(sorted((k, hashlib.sha1(v).digest()) for k, v in files.items())).encode())
        self.commits.setdefault(name, {})[commit.hexdigest()] = files
        return commit.hexdigest()


def _listed(path, content):
    entry = {"type": "file", "path": path, "size": len(content)}
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    git = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    return entry | {"oid": git} | ({"lfs": lfs} if path.endswith(_IN_LFS) else {})


class _Handler(Handler):
    hub: Hub

    def do_GET(self):
        hub, path = self.hub, unquote(self.path.partition("?")[0])
        if path in hub.files:
            return self._send(hub.files[path])
        asked = re.fullmatch(r"(?:/api/models)?/(.+?)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        name = hub.renamed.get(asked[1], asked[1])
        if name not in hub.commits:
            return self._error(401, "RepoNotFound")
        commit = [*hub.commits[name]][-1] if asked[3] in (None, "main") else asked[3]
        if (files := hub.commits[name].get(commit)) is None:
            return self._error(404, "RevisionNotFound")
        if asked[2] == "tree":
            return self._json([_listed(*it) for it in files.items()])
        if asked[2] != "resolve":
            about = {"id": name, "sha": commit, "tags": ["license:mit"], "library_name": "transformers"}
            return self._json(about | {"siblings": [{"rfilename": it} for it in files]})
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._error(401, "GatedRepo")
        if asked[4] not in files:
            return self._error(404, "EntryNotFound")
        content = files[asked[4]]
        facts = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if not asked[4].endswith(_IN_LFS) or self.command == "HEAD":
            return self._send(content, facts)
        hub.files.setdefault(place := f"/cdn/{commit}/{asked[4]}", content)
        return self.answer(302, {"Location": hub.url.replace("127.0.0.1", "localhost") + place})

    do_HEAD = do_GET

    def _send(self, content, headers=None):
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        headers = {"Content-Length": str(len(content) - start), **(headers or {})}
        headers |= {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        self.answer(206 if start else 200, headers)
        if self.command == "GET":
            self.hub.sent.append((self.path, start, self.headers["Authorization"]))
            self.wfile.write(content[start : self.hub.cut_after])

    def _json(self, value):
        self.answer(200, {"Content-Type": "application/json"})
        self.wfile.write(json.dumps(value).encode())

    def _error(self, status, code):
        self.answer(status, {"X-Error-Code": code, "Content-Length": "0"})


@pytest.fixture
def hub(tmp_path):
    state = Hub(cache=tmp_path / "huggingface")
    with serving(type("Handler", (_Handler,), {"hub": state})) as port:
        state.url = f"http://127.0.0.1:{port}"
        yield state
