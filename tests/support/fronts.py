"""A server in front of a real registry, to watch requests, inject faults, and add what it lacks."""

import http.client
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from imgbuild.oci.model import INDEX, digest_of

DROP = object()
"""A hook's answer that cuts the connection."""


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def query(self):
        return parse_qs(urlsplit(self.path).query)

    @property
    def is_upload(self):
        return self.method == "PUT" and "/blobs/uploads/" in self.path


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class Front(ThreadingHTTPServer):
    """`hook(request)` returns a Reply, DROP, or None to pass the request on."""

    def __init__(self, registry, hook):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.registry, self.hook = registry, hook
        self.host = f"127.0.0.1:{self.server_port}"
        self.requests = []

    def forward(self, request):
        connection = http.client.HTTPConnection(self.registry.host)
        headers = {name: ", ".join(request.headers.get_all(name)) for name in request.headers}
        try:
            connection.request(request.method, request.path, request.body, headers)
            response = connection.getresponse()
            return Reply(response.status, dict(response.headers), response.read())
        except (OSError, http.client.HTTPException):
            return DROP
        finally:
            connection.close()

    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""

    def pulls(self):
        """The GETs of manifests, each of which Docker Hub would count as a pull."""
        return [it.path for it in self.requests if it.method == "GET" and "/manifests/" in it.path]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":  # a TLS hello
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:size]
            if size == 0:
                del self.headers["Transfer-Encoding"]
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        reply = self.server.hook(request) or self.server.forward(request)
        if reply is DROP:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        headers = {"Content-Length": len(reply.body), **reply.headers}
        headers.pop("Transfer-Encoding", None)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
            self.close_connection |= len(reply.body) < int(headers["Content-Length"])

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = answer

    def log_message(self, *arguments):
        pass


@contextmanager
def front(registry, hook=lambda request: None):
    with Front(registry, hook) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def add_referrers_api(server, page_size=2):
    """Answers as a registry of the distribution specification 1.1 does, in pages."""
    referrers = {}

    def hook(request):
        if found := re.search(r"/referrers/([^?]+)", request.path):
            start = int(request.query.get("from", [0])[0])
            entries = list(referrers.get(found[1], {}).values())
            headers = {"Content-Type": INDEX}
            if start + page_size < len(entries):
                headers["Link"] = f'<{urlsplit(request.path).path}?from={start + page_size}>; rel="next"'
            index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": entries[start : start + page_size]}
            return Reply(200, headers, json.dumps(index).encode())
        reply = server.forward(request)
        if request.method == "PUT" and "/manifests/" in request.path:
            with suppress(KeyError):
                manifest, digest = json.loads(request.body), digest_of(request.body)
                entry = {key: manifest[key] for key in ("mediaType", "artifactType")}
                entry["annotations"] = manifest.get("annotations", {})
                subject = reply.headers["OCI-Subject"] = manifest["subject"]["digest"]
                referrers.setdefault(subject, {})[digest] = {
                    **entry,
                    "digest": digest,
                    "size": len(request.body),
                }
        return reply

    server.hook = hook
