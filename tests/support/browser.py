"""Debian's Chromium, unpacked in the cache and driven over WebDriver."""

import os
import re
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

from support.debian import debian_packages
from support.registries import free_port

_PACKAGES = ["chromium-headless-shell", "chromium-driver", "chromium-common"]
_FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1400,1000"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, client):
        self.client = client

    def call(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def script(self, source):
        return self.call("execute/sync", script=source, args=[])

    def click(self, selector):
        self.call(f"{self._element(selector)}/click")

    def type(self, selector, text):
        self.call(f"{self._element(selector)}/value", text=text)

    def _element(self, selector):
        (handle,) = self.call("element", using="css selector", value=selector).values()
        return f"element/{handle}"


def _unpack():
    """Chromium, with the libraries that this host lacks."""
    plan = subprocess.check_output(
        ["apt-get", "install", "-s", "--no-install-recommends", *_PACKAGES], text=True
    )
    names = sorted(re.findall(r"^Inst (lib\S+)", plan, re.MULTILINE))
    # A batch's names make one folder name, which has a limit.
    roots = [debian_packages(names[start : start + 10]) for start in range(0, len(names), 10)]
    return debian_packages(_PACKAGES), [
        folder for root in roots for folder in root.glob("**/lib/*-linux-gnu")
    ]


@contextmanager
def running_browser(home):
    root, libraries = _unpack()
    folders = [root / "usr/lib/chromium", *libraries, *(it / "pulseaudio" for it in libraries)]
    environment = {"HOME": str(home), "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))}
    port = free_port()
    driver = subprocess.Popen([root / "usr/bin/chromedriver", f"--port={port}", "--silent"], env=environment)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:
            while driver.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("status")
                    break
                time.sleep(0.05)
            options = {"binary": str(root / "usr/lib/chromium/chromium-headless-shell"), "args": _FLAGS}
            browser = Browser(client)
            session = browser.call("session", capabilities={"alwaysMatch": {"goog:chromeOptions": options}})
            address = client.base_url = f"http://127.0.0.1:{port}/session/{session['sessionId']}"
            try:
                yield browser
            finally:
                client.delete(address)
    finally:
        driver.terminate()
        driver.wait()
