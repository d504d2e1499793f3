"""Where a wheel's files go in the image. No path holds a Python version."""

import re

ROOT = "/opt/venv"
PYTHON = f"{ROOT}/bin/python"
SITE_PACKAGES = f"{ROOT}/lib/python/site-packages"

# A folder entry in a layer would replace the link, so files are put where the link leads.
_LINKS = (
    (re.compile(rf"^{ROOT}/lib64(?=/)"), f"{ROOT}/lib"),
    (re.compile(rf"^{ROOT}/lib/python3\.\d+t?(?=/)"), f"{ROOT}/lib/python"),
    (re.compile(rf"^{ROOT}/include/site/python3\.\d+t?(?=/)"), f"{ROOT}/include/site/python"),
)
_OWN = re.compile(
    rf"{ROOT}/((pyvenv\.cfg|bin/python(3(\.\d+)?)?)(/.*)?"
    r"|bin|include|lib|lib64|(lib|include/site)/python(3\.\d+t?)?|lib/python/site-packages)"
)


def scheme(distribution: str) -> dict[str, str]:
    return {
        "purelib": SITE_PACKAGES,
        "platlib": SITE_PACKAGES,
        "scripts": f"{ROOT}/bin",
        "headers": f"{ROOT}/include/site/python/{distribution}",
        "data": ROOT,
    }


def real_path(path: str) -> str:
    for link, target in _LINKS:
        path = link.sub(target, path)
    return path


def is_own(path: str) -> bool:
    """Tell whether a file at `path` would replace a part of the venv itself."""
    return _OWN.fullmatch(path) is not None
