"""Lays out one layer of models in a folder. Each file is checked by its hash.

Usage: fetch.py PLAN.json FOLDER
"""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import sys
from pathlib import Path
from urllib.parse import quote

HUB = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
TOKEN = Path("/run/secrets/HF_TOKEN")


def download(file: dict[str, str], target: Path) -> None:
    # pip's copy, which knows proxies and netrc, and sends a token to no other host.
    requests = importlib.import_module("pip._vendor.requests")
    url = (
        f"{HUB}/{file['from']}/resolve/{file['commit']}/{quote(file['name'])}"
        if file["commit"]
        else file["from"]
    )
    token = TOKEN.read_text().strip() if TOKEN.exists() and url.startswith(f"{HUB}/") else ""
    headers = {"Accept-Encoding": "identity", **({"Authorization": f"Bearer {token}"} if token else {})}
    response, digest = requests.get(url, headers=headers, stream=True, timeout=60), hashlib.sha256()
    if not response.ok:
        hint = " A gated model needs --secret id=HF_TOKEN." if response.status_code in (401, 403) else ""
        sys.exit(f"error: cannot fetch {file['name']}: the server answered {response.status_code}.{hint}")
    with target.open("wb") as stream:
        for chunk in response.iter_content(1 << 20):
            digest.update(chunk)
            stream.write(chunk)
    if digest.hexdigest() != file["sha256"]:
        sys.exit(f"error: {file['name']} does not match the sha256 hash in the lock")


def place(path: str) -> Path:
    target = Path(sys.argv[2] + path)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


if __name__ == "__main__":
    os.umask(0o022)
    plan = json.loads(Path(sys.argv[1]).read_bytes())
    for entry in plan["files"]:
        download(entry, place(entry["path"]))
    for name, text in plan["texts"].items():
        place(name).write_text(text)
    for name, text in plan["links"].items():
        place(name).symlink_to(text)
