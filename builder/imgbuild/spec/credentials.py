"""What counts as a credential."""

import os
import re

_NAMES = re.compile(
    r"(?:^|/)(?:[._]netrc|\.pypirc|\.envrc|\.pgpass|\.git-credentials|[^/]*\.env|\.env\.local"
    r"|\.aws/credentials|\.streamlit/secrets\.toml|huggingface/token|id_(?:rsa|dsa|ecdsa|ed25519))$"
)
_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n)+[A-Za-z0-9+/]{40}")
_READ_BYTES = 64 * 1024


def holds_credentials(name: str, entry: os.DirEntry[str]) -> bool:
    """Tell by its name and content whether a file must stay out of an image.

    `name` is the POSIX path below the walked folder. A folder or a link holds none itself.
    """
    if not entry.is_file(follow_symlinks=False):
        return False
    if _NAMES.search(name):
        return True
    try:
        with open(entry.path, "rb") as stream:
            return bool(_KEY.search(stream.read(_READ_BYTES)))
    except OSError:
        return False
