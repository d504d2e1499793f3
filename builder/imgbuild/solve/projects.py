"""Whether a project's own files are for the image that is being solved, and what they say in vain."""

from collections.abc import Iterator

from packaging.markers import Marker

from imgbuild.errors import Refused
from imgbuild.solve.search import PYTHONS
from imgbuild.solve.target import Target
from imgbuild.spec.model import Spec, Support
from imgbuild.spec.projects.hosts import Host


def check_project_locks(spec: Spec, target: Target) -> None:
    """Refuse a Python or a platform that another tool's lock is not for. It may lack packages there."""
    locks = [it for it in spec.supports if it.is_lock]
    for lock in (it for it in locks if not _covers(it, target.platform, target.python)):
        fitting = [python for python in PYTHONS if all(_covers(it, target.platform, python) for it in locks)]
        if fitting:
            nearest = min(fitting, key=lambda it: abs(PYTHONS.index(it) - PYTHONS.index(target.python)))
            cause = (
                f"the project is locked for Python {', '.join(fitting)}, and the image has {target.python}"
            )
            raise Refused(cause, f"Put this into the spec:\n  python: {nearest}", origin=lock.origin)
        raise Refused(
            f"the project is not locked for {target.platform} with any Python that imgbuild has",
            "Lock it again for that platform, change `platforms`, or name its pyproject.toml instead.",
            origin=lock.origin,
        )


def project_notices(spec: Spec, python: str) -> Iterator[str]:
    for support in spec.supports:
        if python not in support.pythons:
            yield f"{support.origin}: the project does not allow Python {python}, which the image has"
    if spec.left_out:
        yield "\n  ".join(["these are left out of the project's files:", *spec.left_out])


def _covers(lock: Support, platform: str, python: str) -> bool:
    markers = Host(platform, python).markers()
    return python in lock.pythons and (
        not lock.environments or any(Marker(it).evaluate(markers) for it in lock.environments)
    )
