"""Words a refusal: the cause, then the changes that resolve."""

from typing import NamedTuple

from imgbuild.errors import Refused
from imgbuild.solve.explain.causes import Cause, diagnose
from imgbuild.solve.explain.hints import hints
from imgbuild.solve.explain.suggestions import Suggestion, suggest
from imgbuild.solve.index import uv_messages
from imgbuild.solve.index.uv import Resolution, Unsolvable, resolve
from imgbuild.solve.search.problem import Problem

_MOST_SUSPECTS = 6


class Diagnosis(NamedTuple):
    cause: Cause
    reasons: str
    """All that uv and the rules said."""


def find_cause(problem: Problem, failure: Unsolvable) -> Diagnosis:
    try:
        free = resolve(problem.request(), problem.target, problem.index)
        plain = ""
    except Unsolvable as unaided:
        free, plain = Resolution({}, {}), str(unaided)
    return Diagnosis(diagnose(problem, free, plain or str(failure)), f"{plain} {failure}")


def cause_lines(cause: Cause) -> list[str]:
    widths = [max((len(str(row[column])) for row in cause.rows), default=0) for column in (0, 1)]
    rows = [f"  {at!s:{widths[0]}}  {who:{widths[1]}}  {what}".rstrip() for at, who, what in cause.rows]
    return [*rows, *(f"  {line}" for line in _shortened(cause.detail))]


def refusal(problem: Problem, failure: Unsolvable, *, offers: bool = True) -> Refused:
    cause, reasons = find_cause(problem, failure)
    movable = [name for name in cause.roots if name not in problem.local][:_MOST_SUSPECTS]
    found = suggest(problem, movable, python_matters=uv_messages.mentions_python(reasons)) if offers else []

    where = cause.rows[0][0] if cause.rows else problem.spec.origin("packages")
    own = [origin for origin, _, _ in cause.rows if origin.file == problem.spec.path]
    heading = f"{max(own, key=lambda origin: origin.line, default=where)}: {cause.heading}"
    remedy = [*hints(problem, cause.roots, cause.detail), *_listed(found)]
    if any(origin.file.suffix == ".lock" or origin.file.match("pylock*") for origin, _, _ in cause.rows):
        remedy.append("Make the change in pyproject.toml, then lock again with uv or Poetry.")
    return Refused(
        "\n".join([heading, *cause_lines(cause)]), "\n".join(remedy) or "Remove or change one of these lines."
    )


def _listed(found: list[Suggestion]) -> list[str]:
    opening = {1: "This resolves:", 2: "Either of these resolves:"}.get(len(found), "Any of these resolves:")
    return [opening, *(f"  {suggestion}" for suggestion in found)] if found else []


def _shortened(detail: str) -> list[str]:
    lines = [line if len(line) < 400 else f"{line[:400]} ..." for line in detail.splitlines()]
    return lines if len(lines) <= 12 else [*lines[:5], "...", *lines[-5:]]
