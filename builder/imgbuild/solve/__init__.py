"""From a spec to a lock that works, or to the reason why there is none."""

from imgbuild.solve.update import ensure_lock

__all__ = ["ensure_lock"]
