"""Sends packages to every index but the default one.

uv can tie only a direct dependency to an index, and only by its exact name. So it is given, before every
other index, one on loopback that answers for the names that match and says 404 to the rest. That covers
patterns and the dependencies of dependencies, and no other server hears a private package's name. It also
makes imgbuild the one judge of an index's answers: uv can pass over a 401, a 403 or a sign-in page.
"""

import json
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import httpx

from imgbuild import fetch
from imgbuild.errors import ImgbuildError, SurroundingsError
from imgbuild.net.credentials import redact

_PASSED_ON = ("Accept-Ranges", "Content-Length", "Content-Range")


@dataclass
class Router:
    url: str
    failures: list[ImgbuildError] = field(default_factory=list)
    """Why the real index could not be read. uv sees only a status."""


@contextmanager
def routing(
    is_routed: Callable[[str], bool],
    files: Callable[[str], list[fetch.IndexFile]],
    settings: fetch.IndexSettings,
) -> Iterator[Router]:
    # It lends the user's credentials, so other users of this machine must not guess its address.
    token = secrets.token_hex(16)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            given, name, filename = (*unquote(self.path).strip("/").split("/"), "", "")[:3]
            try:
                if given != token or not is_routed(name):
                    return self.send_error(404)
                if not filename:
                    return self._page(name)
                listed = next((file for file in files(name) if file.filename == filename), None)
                self._file(listed.url) if listed else self.send_error(404)
            except ImgbuildError as error:
                self._fail(error)
            except (httpx.HTTPError, FileNotFoundError) as error:
                message = redact(f"cannot fetch {filename} ({error})")
                self._fail(SurroundingsError(message, "Check the network, and the index's credentials."))
            except ConnectionError:
                pass  # uv hangs up once it has read the metadata.

        do_HEAD = do_GET

        def _page(self, name: str) -> None:
            entries = [
                {
                    "filename": file.filename,
                    "url": quote(file.filename),
                    "hashes": {"sha256": file.sha256} if file.sha256 else {},
                    "requires-python": file.requires_python,
                    "yanked": file.yanked,
                }
                | ({"size": file.size} if file.size else {})
                | ({"upload-time": f"{file.uploaded}T00:00:00Z"} if file.uploaded else {})
                for file in files(name)
            ]
            body = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": entries}).encode()
            self._start(200, {"Content-Type": "application/vnd.pypi.simple.v1+json"})
            self.wfile.write(body)

        def _file(self, url: str) -> None:
            if url.startswith("file:"):
                with open(unquote(urlsplit(url).path), "rb") as stream:
                    self._start(200, {})
                    if self.command == "GET":
                        shutil.copyfileobj(stream, self.wfile)
                return
            headers = {"Accept-Encoding": "identity"}
            headers |= {"Range": self.headers["Range"]} if "Range" in self.headers else {}
            with client.stream(self.command, url, headers=headers) as response:
                if self.command == "GET":
                    response.raise_for_status()
                passed = {key: response.headers[key] for key in _PASSED_ON if key in response.headers}
                self._start(200 if response.is_error else response.status_code, passed)
                for chunk in response.iter_raw():
                    self.wfile.write(chunk)

        def _start(self, status: int, headers: dict[str, str]) -> None:
            self.send_response(status)
            for key, value in (headers | {"Cache-Control": "no-store"}).items():
                self.send_header(key, value)
            self.end_headers()

        def _fail(self, error: ImgbuildError) -> None:
            router.failures.append(error)
            with suppress(ConnectionError):
                self.send_error(424)  # A status that uv neither retries nor skips.

        def log_message(self, format: str, *args: object) -> None:
            pass

    with fetch.http_client(settings) as client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        router = Router(f"http://127.0.0.1:{server.server_port}/{token}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield router
        finally:
            server.shutdown()
