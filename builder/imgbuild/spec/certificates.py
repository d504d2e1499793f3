"""The `certificates` key."""

import re
import ssl
from pathlib import Path

from imgbuild.spec.packages import existing_file
from imgbuild.spec.text import Invalid, shown

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]+)-----END CERTIFICATE-----")


def read_certificates(text: str, folder: Path) -> list[str]:
    """Return the certificates in a file, each as PEM. Whatever else it holds, such as a key, is left."""
    data = existing_file(text, folder).read_bytes()
    # PowerShell writes UTF-16.
    bodies = [b"".join(it.split()).decode() for it in _PEM.findall(data.replace(b"\0", b""))]
    try:
        found = [ssl.PEM_cert_to_DER_cert(f"{ssl.PEM_HEADER}{it}{ssl.PEM_FOOTER}") for it in bodies] or [data]
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(found))
    except (ValueError, ssl.SSLError):
        raise Invalid(
            f"{shown(text)} holds no certificate, or a damaged one",
            "Give the CA's certificate as PEM or DER. `openssl pkcs7 -print_certs` converts a .p7b file.",
        ) from None
    return list(map(ssl.DER_cert_to_PEM_cert, found))
