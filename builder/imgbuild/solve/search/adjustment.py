"""A change to a request whose resolution cannot stand."""

from dataclasses import dataclass, replace

from imgbuild.solve.index.uv import Request


@dataclass(frozen=True)
class Adjustment:
    options: list[Request]
    """Tried in order. With none, there is no solution."""
    reason: str = ""


def constrained(request: Request, *constraints: str) -> Request:
    return replace(request, constraints=(*request.constraints, *constraints))
