"""Makes the spec's `certificates` trusted by the system's store, and by the copies that Python has."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from changes import Changes

BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
"""The image's variables name this one, on any base."""
_OTHER_BUNDLES = ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
# Each distribution's tool makes the bundle anew from its folder.
_ANCHORS = ("/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors", "/usr/local/share/ca-certificates")
_COPIES = ("certifi/cacert.pem", "pip/_vendor/certifi/cacert.pem", "botocore/cacert.pem")


def trust(changes: Changes, certificates: list[Path], site: Path) -> None:
    """A parent's certificates count too, since its child may bring a new copy of certifi."""
    anchors = Path(next((it for it in _ANCHORS if Path(it).is_dir()), _ANCHORS[-1]))
    if not (certificates or any(anchors.glob("imgbuild-*.crt"))):
        return
    bundle = next((Path(it) for it in (BUNDLE, *_OTHER_BUNDLES) if Path(it).exists()), BUNDLE).resolve()
    for certificate in certificates:
        anchor, known = anchors / certificate.name, bundle.read_bytes() if bundle.exists() else b""
        if not anchor.exists():
            changes.write(anchor, certificate.read_bytes())
            changes.write(bundle, known + certificate.read_bytes())
            _link_by_hash(changes, anchor)
    changes.link(BUNDLE, bundle)
    for copy in (site / it for it in _COPIES if (site / it).is_file() and not (site / it).is_symlink()):
        copy.unlink()
        changes.link(copy, BUNDLE)


def _link_by_hash(changes: Changes, anchor: Path) -> None:
    """Some programs look only into the folder, for the hash of the issuer's name."""
    if shutil.which("openssl"):
        name = subprocess.check_output(["openssl", "x509", "-noout", "-hash", "-in", str(anchor)], text=True)
        links = (BUNDLE.with_name(f"{name.strip()}.{number}") for number in range(100))
        changes.link(next(it for it in links if not it.is_symlink()), anchor)
