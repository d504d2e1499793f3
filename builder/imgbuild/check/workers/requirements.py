"""Compares what packages declare with what is installed, using the environment's own `packaging`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from glob import glob
from importlib import import_module
from typing import Any

from imgbuild.check.conventions import normalise
from imgbuild.check.packages import installed_packages


def unmet() -> list[list[str]] | None:
    """List the package, the name and the range of each unmet requirement. None if it cannot tell."""
    parser = _requirements_module()
    if parser is None:
        return None
    packages = installed_packages()
    versions = {package.name: package.version for package in packages}
    found = []
    for package in packages:
        for line in package.requires:
            # As for pip, a requirement or a version that cannot be parsed says nothing.
            with suppress(ValueError):
                requirement = parser.Requirement(line)
                if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                    continue
                version = versions.get(normalise(requirement.name))
                if version is None or not requirement.specifier.contains(version, prereleases=True):
                    found.append([package.name, normalise(requirement.name), str(requirement.specifier)])
    return found


def _requirements_module() -> Any:
    # An environment that uv made has no pip, but its Python carries one for ensurepip.
    sys.path += glob(f"{os.path.dirname(os.__file__)}/ensurepip/_bundled/pip-*.whl")
    sys.path += glob("/usr/share/python-wheels/pip-*.whl")
    for name in ("pip._vendor.packaging", "packaging"):
        with suppress(ImportError):
            return import_module(f"{name}.requirements")
    return None
