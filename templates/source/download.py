"""Fetches a locked file with pip's own settings. `pip download` would run an archive's setup.py.

Usage: download.py SHA256 TARGET URL
       download.py SHA256 TARGET NAME [PIP OPTION]...

With a name, the file is the one on the index that is called as TARGET is.
"""

from __future__ import annotations

import hashlib
import importlib
import sys
from pathlib import Path


def download(target: Path, what: str, arguments: list[str]) -> None:
    # pip-tools uses the same three calls.
    command = importlib.import_module("pip._internal.commands").create_command("download")
    options, _ = command.parse_args(["--no-cache-dir", *arguments])
    session = command._build_session(options)
    urls = [what]
    if "://" not in what:
        finder = command._build_package_finder(options, session, ignore_requires_python=True)
        links = (candidate.link for candidate in finder.find_all_candidates(what))
        urls = [link.url_without_fragment for link in links if link.filename == target.name]
    if not urls:
        sys.exit(f"error: no index has {target.name}")
    response = session.get(urls[0], stream=True, headers={"Accept-Encoding": "identity"})
    if not response.ok:
        sys.exit(f"error: cannot fetch {target.name}: the server answered {response.status_code}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as stream:
        while chunk := response.raw.read(1 << 20):
            stream.write(chunk)


if __name__ == "__main__":
    path = Path(sys.argv[2])
    download(path, sys.argv[3], sys.argv[4:])
    if hashlib.sha256(path.read_bytes()).hexdigest() != sys.argv[1]:
        sys.exit(f"error: {path.name} does not match the sha256 hash in the lock")
