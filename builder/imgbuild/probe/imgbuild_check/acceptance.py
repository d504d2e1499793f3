"""Applies a spec's `accept` to the checks."""

from __future__ import annotations

from typing import Mapping, Sequence

from imgbuild.nvidia.record import can_be_accepted

from .packages import normalise
from .results import FAILED, WARNING, Check, Finding, conclude


def apply_accept(checks: Sequence[Check], accept: Mapping[str, str], *, all_ran: bool) -> list[Check]:
    """Turn each accepted failure into a warning, and report the entries that match none."""

    def key(check: Check) -> str:
        tier, _, name = check.id.partition(".")
        return f"import.{normalise(name)}" if tier == "import" else check.id

    def judged(check: Check) -> Check:
        if check.status != FAILED or key(check) not in accept:
            return check
        if check.about_cuda or not can_be_accepted(check.id):
            return check._replace(summary=f"{check.summary}\n`accept` does not cover CUDA's own libraries")
        return check._replace(status=WARNING, accepted=accept[key(check)])

    ran = {key(check) for check in checks}
    failed = {key(check) for check in checks if check.status == FAILED}
    unused = [
        Finding(
            f"`accept` names {name}, which {'does not fail' if name in ran else 'is no check of this image'}",
            "Remove the entry, or correct its id.",
            status=WARNING,
        )
        for name in accept
        if name not in failed and (all_ran or name in ran)
    ]
    return [*map(judged, checks), *([conclude("accept.unused", unused, "")] if unused else [])]
