"""Package indexes on loopback."""

import base64
import hashlib
import json
import os
import re
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import pytest
import trustme
from packaging.utils import canonicalize_name

from support.sources import make_archive
from support.wheels import make_wheel

USER = "builder"


@dataclass
class Index:
    """Serves `folder`: its wheels and archives as an index at `url`, and every file under `root`/files/."""

    folder: Path
    root: str = ""
    password: str | None = None
    ca: Path | None = None
    client_cert: Path | None = None
    html: bool = False
    """Answer in HTML even to a client that prefers JSON."""
    hashes: bool = True
    ranges: bool = True
    requests: list = field(default_factory=list)
    """Each request's path and headers."""
    days: dict = field(default_factory=dict)
    """The upload day of each file that has one, by its name."""
    intercept: object = None
    """A function of the request's handler, which returns true if it has answered."""

    @property
    def url(self):
        return f"{self.root}/simple"

    def release(self, name, version, day, files=None, **options):
        """Add a wheel that was uploaded on that day."""
        wheel = make_wheel(self.folder, name, version, files, **options)
        self.days[wheel.name] = day
        return wheel

    def archive(self, name, version, day=None, files=None, **options):
        """Add a source archive."""
        path = make_archive(self.folder, name, version, files, **options)
        self.days |= {path.name: day} if day else {}
        return path

    @property
    def login_url(self):
        return (
            self.url.replace("://", f"://{USER}:{quote(self.password, safe='')}@")
            if self.password
            else self.url
        )

    @property
    def env(self):
        """Variables that make this the only index of pip, uv and imgbuild."""
        cleared = ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX_URL")
        return {
            **{name: "" for name in cleared if name in os.environ},
            "PIP_CONFIG_FILE": os.devnull,
            "UV_NO_CONFIG": "1",
            "PIP_INDEX_URL": self.login_url,
            "UV_DEFAULT_INDEX": self.login_url,
            **({"PIP_CERT": str(self.ca)} if self.ca else {}),
            **({"PIP_CLIENT_CERT": str(self.client_cert)} if self.client_cert else {}),
        }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        index = self.server.index
        index.requests.append((self.path, self.headers))
        if index.intercept and index.intercept(self):
            return
        login = base64.b64encode(f"{USER}:{index.password}".encode()).decode()
        # A proxy's clients send the whole address.
        kind, _, name = unquote(re.sub(r"^http://[^/]+|\?.*", "", self.path)).strip("/").partition("/")
        if index.password and self.headers["Authorization"] != f"Basic {login}":
            self.answer(401, headers={"WWW-Authenticate": 'Basic realm="index"'})
        elif kind == "simple":
            self.list_project(index, name)
        elif kind == "files" and ".." not in name and (index.folder / name).is_file():
            self.send_file(index, (index.folder / name).read_bytes())
        else:
            self.answer(404)

    do_HEAD = do_GET

    def list_project(self, index, name):
        offered = (path for pattern in ("*.whl", "*.tar.gz") for path in index.folder.glob(pattern))
        wheels = [path for path in offered if canonicalize_name(path.name.split("-")[0]) == name]
        files = [
            {
                "filename": path.name,
                "url": f"../../files/{quote(path.name)}",
                "hashes": {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()} if index.hashes else {},
                "size": path.stat().st_size,
            }
            | ({"upload-time": f"{index.days[path.name]}T12:00:00Z"} if path.name in index.days else {})
            for path in sorted(wheels)
        ]
        if not files:
            self.answer(404)
        elif index.html or "json" not in self.headers.get("Accept", ""):
            links = ""
            for file in files:
                fragment = f"#sha256={file['hashes']['sha256']}" if index.hashes else ""
                links += f'<a href="{file["url"]}{fragment}">{file["filename"]}</a>\n'
            self.answer(200, f"<!DOCTYPE html>\n{links}".encode(), {"Content-Type": "text/html"})
        else:
            page = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": files})
            self.answer(200, page.encode(), {"Content-Type": "application/vnd.pypi.simple.v1+json"})

    def send_file(self, index, data):
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")) if index.ranges else None
        if not wanted:
            return self.answer(200, data, {"Accept-Ranges": "bytes"} if index.ranges else {})
        first = int(wanted[1]) if wanted[1] else max(0, len(data) - int(wanted[2]))
        part = data[first : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        if not part:
            return self.answer(416)
        return self.answer(206, part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"})

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "Cache-Control": "no-store",
            **(headers or {}),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True

    def handle(self):
        with suppress(OSError):  # Clients hang up, and refuse certificates.
            super().handle()

    def log_message(self, *args):
        pass


@contextmanager
def serve_index(folder, *, tls=False, password=None, client_cert=False, **options):
    """Yield an Index. With `tls`, its own CA's certificate is at `.ca`, beside the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    index = Index(folder, password=password, **options)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.index = index
        index.root = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            context = _certificates(index, client_cert)
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield index
        finally:
            server.shutdown()


def _certificates(index, client_cert):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    index.ca = index.folder.with_name(f"{index.folder.name}-ca.pem")
    authority.cert_pem.write_to_path(index.ca)
    if client_cert:
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
        index.client_cert = index.folder.with_name(f"{index.folder.name}-client.pem")
        authority.issue_cert("builder.example").private_key_and_cert_chain_pem.write_to_path(
            index.client_cert
        )
    return context


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An empty index that is the only one configured. Put wheels in its `folder`."""
    with serve_index(tmp_path / "index") as served:
        for name, value in served.env.items():
            monkeypatch.setenv(name, value)
        yield served


@pytest.fixture
def served(tmp_path):
    """An index beside the real one, for a spec's `indexes`."""
    with serve_index(tmp_path / "served") as index:
        yield index
