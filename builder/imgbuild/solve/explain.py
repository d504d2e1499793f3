"""Words a refusal: the cause, then the changes that resolve."""

import re

from imgbuild.errors import Refused
from imgbuild.solve.findings import diagnose
from imgbuild.solve.hints import hints
from imgbuild.solve.problem import Problem
from imgbuild.solve.suggest import Offer, offers
from imgbuild.solve.uv import Resolution, Unsolvable, resolve

_MOST_SUSPECTS = 6


def refusal(problem: Problem, failure: Unsolvable) -> Refused:
    try:
        free = resolve(problem.request(), problem.target, problem.index)
        plain = ""
    except Unsolvable as unaided:
        free, plain = Resolution({}, {}), str(unaided)
    finding = diagnose(problem, free, plain or str(failure))
    movable = [name for name in finding.roots if name not in problem.local][:_MOST_SUSPECTS]
    found = offers(problem, movable, python_matters=bool(re.search(r"Python|\bcp3", f"{plain} {failure}")))

    where = finding.rows[0][0] if finding.rows else problem.spec.origin("packages")
    own = [origin for origin, _, _ in finding.rows if origin.file == problem.spec.path]
    widths = [max((len(str(row[column])) for row in finding.rows), default=0) for column in (0, 1)]
    lines = [f"{max(own, key=lambda origin: origin.line, default=where)}: {finding.heading}"]
    lines += [f"  {at!s:{widths[0]}}  {who:{widths[1]}}  {what}".rstrip() for at, who, what in finding.rows]
    lines += [f"  {line}" for line in _shortened(finding.detail)]
    remedy = [*hints(problem, finding.roots, finding.detail), *_listed(found)]
    return Refused("\n".join(lines), "\n".join(remedy) or "Remove or change one of these lines.")


def _listed(found: list[Offer]) -> list[str]:
    opening = {1: "This resolves:", 2: "Either of these resolves:"}.get(len(found), "Any of these resolves:")
    return [opening, *(f"  {offer}" for offer in found)] if found else []


def _shortened(detail: str) -> list[str]:
    lines = [line if len(line) < 400 else f"{line[:400]} ..." for line in detail.splitlines()]
    return lines if len(lines) <= 12 else [*lines[:5], "...", *lines[-5:]]
