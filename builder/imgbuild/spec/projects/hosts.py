"""The machines and Pythons that an image can have, on which a project's markers are tried."""

from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet

from imgbuild.host.platforms import PLATFORMS
from imgbuild.spec.packages import split_marker

MINORS = tuple(f"3.{minor}" for minor in range(8, 16))
USUAL_PYTHON = "3.11"
LATE_PATCH = 30
"""Stands for a patch release that is as new as any project asks for."""


class Host(NamedTuple):
    platform: str
    python: str

    def markers(self, patch: int = LATE_PATCH) -> dict[str, str]:
        return {
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": PLATFORMS[self.platform].machine,
            "platform_release": "",
            "platform_version": "",
            "platform_python_implementation": "CPython",
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.{patch}",
            "python_version": self.python,
            "python_full_version": f"{self.python}.{patch}",
        }


HOSTS = tuple(Host(platform, python) for platform in PLATFORMS for python in MINORS)


@cache
def hosts_of(marker: str) -> tuple[Host, ...]:
    parsed = Marker(marker) if marker.strip() else None
    return tuple(host for host in HOSTS if not parsed or parsed.evaluate(host.markers()))


def marker_for(hosts: Collection[Host]) -> str:
    """Spell a marker that holds on just these hosts, of which there is at least one."""
    if len(set(hosts)) == len(HOSTS):
        return ""
    return " or ".join(
        f"(platform_machine == '{PLATFORMS[it.platform].machine}' and python_version == '{it.python}')"
        for it in HOSTS
        if it in hosts
    )


def both(*markers: object) -> str:
    given = [str(marker) for marker in markers if marker]
    return given[0] if len(given) == 1 else " and ".join(f"({marker})" for marker in given)


def pythons_in(allowed: str | Callable[[str], bool]) -> tuple[str, ...]:
    """List the minor versions of which a range, or a test, allows some release."""
    allows = SpecifierSet(allowed).contains if isinstance(allowed, str) else allowed
    return tuple(it for it in MINORS if any(allows(f"{it}.{patch}") for patch in range(LATE_PATCH + 1)))


def marked(line: str, marker: str) -> str:
    """Add a marker to a requirement, which may have one of its own."""
    if not marker:
        return line
    text, *own = split_marker(line)
    return f"{text} ; {both(*own, marker)}"
