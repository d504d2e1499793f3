"""Joins the packages of a spec's `conda` to the image: to its Python, its programs and its loader."""

from __future__ import annotations

import json
import re
import shutil
import sys
from pathlib import Path

from changes import Changes
from refresh import HOME, ldconfig

PREFIX = Path("/opt/conda-env")
_PYTHON = "python{}.{}".format(*sys.version_info)
_SITE = PREFIX / "lib" / _PYTHON / "site-packages"
_LOADER_CONFIG = Path("/etc/ld.so.conf.d")
_SYSTEM_PROGRAMS = "/usr/sbin:/usr/bin:/sbin:/bin"
_CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
# Each with how the names of its symbol versions start. A newer release has all of an older one's.
_COMPILERS_LIBRARIES = {"libgcc_s.so.1": "GCC", "libgomp.so.1": "GOMP", "libstdc++.so.6": "GLIBCXX"}


def join_conda(changes: Changes, named: list[str]) -> None:
    """`named` are the packages that the spec asks for."""
    changes.write(PREFIX / "conda-meta/named", "".join(f"{name}\n" for name in named))
    ldconfig("-X")
    system = dict(reversed(re.findall(r"\t(\S+) \(.*\) => (.+)", ldconfig("-p"))))
    _lend_python(changes, system)
    _put_first(changes, named)
    _register(changes, system)
    # conda's OpenSSL has a bundle of its own, which lacks a company's CA.
    bundle = next((Path(it) for it in _CA_BUNDLES if Path(it).exists()), None)
    if bundle and (PREFIX / "ssl/cacert.pem").exists():
        _relink(changes, PREFIX / "ssl/cacert.pem", bundle)


def _lend_python(changes: Changes, system: dict[str, str]) -> None:
    # conda's scripts start with these paths. Through a link, Python would not find its venv.
    for name in ("python", "python3", _PYTHON):
        changes.write(PREFIX / "bin" / name, '#!/bin/sh\nexec /opt/venv/bin/python "$@"\n', 0o755)
    embedded = Path("/opt/python/lib", f"lib{_PYTHON}.so.1.0")
    if embedded.exists():
        changes.link(PREFIX / "lib" / embedded.name, embedded)
    if not _SITE.is_dir():
        return
    lines = f"import site; site.addsitedir({str(_SITE)!r})\n"
    if (PREFIX / "lib/libssl.so.3").exists() and any(_SITE.rglob("*.so")):
        # The first copy that a process loads serves all of it, and `import ssl` may come first. The
        # system's programs keep the system's, and so its updates.
        crypto = _newest(_copies("libcrypto.so.3", system), "OPENSSL")
        for library in (crypto, crypto.with_name("libssl.so.3")):
            lines += f"import _ctypes, os; _ctypes.dlopen({str(library)!r}, os.RTLD_LOCAL)\n"
    changes.write(Path("/opt/venv/lib/python/site-packages/imgbuild-conda.pth"), lines)


def _put_first(changes: Changes, named: list[str]) -> None:
    """conda's folder is last on PATH. Only a package that was asked for goes before the system's program."""
    for path in sorted(PREFIX.glob("conda-meta/*.json")):
        record = json.loads(path.read_text())
        for file in map(Path, record["files"] if record["name"] in named else ()):
            if file.parent == Path("bin") and shutil.which(file.name, path=_SYSTEM_PROGRAMS):
                changes.link(Path("/usr/local/bin", file.name), PREFIX / file)


def _register(changes: Changes, system: dict[str, str]) -> None:
    """Offer conda's libraries after the system's, but make one copy of the compilers' serve every program.

    Wheels take those from the system, and conda's modules from beside them. With two, the order of the
    imports would decide whether the newer symbols are there.
    """
    folder = HOME / "conda-lib"
    for name, tag in _COMPILERS_LIBRARIES.items():
        if (PREFIX / "lib" / name).exists():
            copies = _copies(name, system)
            newest = _newest(copies, tag).resolve()
            changes.link(folder / name, newest)
            for copy in copies:
                if copy.parts[1] == "opt" and copy.resolve() != newest:
                    _relink(changes, copy, newest)
    changes.write(_LOADER_CONFIG / "00-imgbuild-conda.conf", f"{folder}\n")
    # Without a line of their own, the loader's usual folders would come after conda's.
    changes.write(
        _LOADER_CONFIG / "zz-imgbuild-conda.conf", f"/lib64\n/usr/lib64\n/lib\n/usr/lib\n{PREFIX}/lib\n"
    )


def _copies(name: str, system: dict[str, str]) -> list[Path]:
    paths = [
        *([Path(system[name])] if name in system else []),
        PREFIX / "lib" / name,
        Path("/opt/python/lib", name),
    ]
    return [path for path in paths if path.exists()]


def _newest(copies: list[Path], tag: str) -> Path:
    def last_version(path: Path) -> list[int]:
        found = re.findall(rb"\0%b_(\d+(?:\.\d+)+)(?=\0)" % tag.encode(), path.read_bytes())
        return max(([int(part) for part in it.split(b".")] for it in found), default=[])

    return max(copies, key=last_version)


def _relink(changes: Changes, path: Path, target: Path) -> None:
    path.unlink()
    changes.link(path, target)
