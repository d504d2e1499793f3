"""Lists the image's Python and OS packages with their licences, for the SBOM."""

from __future__ import annotations

import csv
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

_FIELDS = ("name", "version", "architecture", "source", "license", "sha256", "size")
_HASHES = Path("/opt/imgbuild/deb-hashes.txt")
_DPKG = (
    "${db:Status-Status}\t${Package}\t${Version}\t${Architecture}\t"
    "${source:Package}\t${source:Version}\t${Installed-Size}\n"
)
_RPM = "%{NAME}\t%{EVR}\t%{ARCH}\t%{SOURCERPM}\t%{LICENSE}\t\t%{SIZE}\n"


def inventory() -> dict[str, object]:
    release = _os_release()
    wheels = {found.metadata["Name"]: found for found in metadata.distributions()}
    return {
        "distro": {"id": release.get("ID", "linux"), "version": release.get("VERSION_ID", "")},
        "os": [dict(zip(_FIELDS, row)) for row in sorted(_os_packages())],
        "wheels": [
            {
                "name": name,
                "version": found.version,
                "license": _wheel_license(found),
                "size": _size(found),
                "requires": [re.sub(r"@ *\S+", "", line) for line in found.requires or ()],
            }
            for name, found in sorted(wheels.items())
        ],
    }


def _os_release() -> dict[str, str]:
    """The `platform` module reads this file only from Python 3.10 on."""
    paths = (Path(folder, "os-release") for folder in ("/etc", "/usr/lib"))
    text = next((path.read_text("utf-8") for path in paths if path.exists()), "")
    return dict(re.findall(r"""(?m)^(ID|VERSION_ID)=["']?([\w.~^-]+)""", text))


def _size(found: metadata.Distribution) -> int:
    """Leave out the files that each installer writes in its own way."""
    rows = (row for row in csv.reader((found.read_text("RECORD") or "").splitlines()) if len(row) == 3)
    own = re.compile(r"[^/]+\.dist-info/|(\.\./)+bin/|.*\.pyc$")
    return sum(int(size) for path, _, size in rows if size.isdecimal() and not own.match(path))


def _wheel_license(found: metadata.Distribution) -> str:
    [expression] = found.metadata.get_all("License-Expression") or [""]
    stated = (found.metadata.get_all("License") or [""])[0].strip()
    # Many wheels put the licence's whole text in this field.
    if "\n" in stated or stated == "UNKNOWN":
        stated = ""
    classifiers = found.metadata.get_all("Classifier") or []
    classified = [line.split(" :: ")[-1] for line in classifiers if line.startswith("License ::")]
    return str(expression or stated or ", ".join(classified))


def _os_packages() -> list[list[str]]:
    if shutil.which("dpkg-query"):
        rows = _rows("dpkg-query", "--show", "--showformat", _DPKG)
        hashes = dict(line.split() for line in _HASHES.read_text().splitlines()) if _HASHES.exists() else {}
        return [
            [
                *(name, version, architecture),
                source if source_version == version else f"{source} ({source_version})",
                *(_debian_license(name), hashes.get(f"{name}={version}", ""), str(int(kib or 0) << 10)),
            ]
            for status, name, version, architecture, source, source_version, kib in rows
            if status == "installed"
        ]
    return _rows("rpm", "--query", "--all", "--queryformat", _RPM) if shutil.which("rpm") else []


def _rows(*command: str) -> list[list[str]]:
    return [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]


def _debian_license(package: str) -> str:
    path = Path("/usr/share/doc", package, "copyright")
    text = path.read_text(errors="replace") if path.exists() else ""
    # Copyright files that predate the machine-readable format at least point to a common licence.
    names = re.findall(r"^License: *(\S.*?) *$", text, re.MULTILINE)
    return ", ".join(dict.fromkeys(names or re.findall(r"/common-licenses/([\w.+-]*\w)", text)))
