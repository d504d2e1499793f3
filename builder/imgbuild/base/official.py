"""Docker Hub's Debian and Ubuntu images, whose facts are known without pulling them."""

import re

from imgbuild import progress
from imgbuild.base.distributions import DISTRIBUTIONS, SUPPORT_ENDED
from imgbuild.base.mirrors import apt_mirror
from imgbuild.errors import Refused
from imgbuild.lock.model import Base
from imgbuild.settings import Settings
from imgbuild.spec.model import DEFAULT_BASE

_OFFICIAL = re.compile(
    r"(?:docker\.io/)?(?:library/)?(?P<distro>debian|ubuntu):(?P<tag>[\w.]+)(?:-slim)?(?:@(?P<digest>.+))?"
)


def official_base(reference: str) -> Base | None:
    match = _OFFICIAL.fullmatch(reference)
    for release in DISTRIBUTIONS.values():
        if match and match["distro"] == release.distro and match["tag"] in (release.suite, release.version):
            return Base(
                reference=reference,
                digest=match["digest"],
                distro=release.distro,
                suite=release.suite,
                glibc=release.glibc,
                apt=True,
                python=release.python,
            )
    return None


def check_support(base: Base, settings: Settings | None = None) -> None:
    """Refuse a Debian release on which apt can only fail. A company's base or mirror may still serve it."""
    if base.distro != "debian" or base.suite not in SUPPORT_ENDED or not base.apt:
        return
    reason = f"support for Debian {base.suite} ended on {SUPPORT_ENDED[base.suite]}"
    if _OFFICIAL.fullmatch(base.reference) and not apt_mirror(base, from_host=False, settings=settings):
        raise Refused(
            f"cannot build on {base.reference}: {reason}, and its security archive is gone",
            f"Use `base: {DEFAULT_BASE}`, or name an archive that still serves it in IMGBUILD_APT_MIRROR.",
        )
    progress.warn(f"{reason}, so {base.reference} needs package sources of your own")


def can_bootstrap(reference: str) -> bool:
    """Tell whether the base may be bootstrapped.

    Only an unpinned Debian suite may be made from Debian's packages in place of the real image.
    """
    base = official_base(reference)
    return base is not None and base.distro == "debian" and base.digest is None


def suite_python(suite: str) -> str | None:
    return next((release.python for release in DISTRIBUTIONS.values() if release.suite == suite), None)
