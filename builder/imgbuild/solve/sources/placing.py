"""Turns the entries that name a place into ones that uv can take: each a local wheel, or a stand-in."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from imgbuild.errors import ImgbuildError, Refused, SurroundingsError
from imgbuild.frameworks.tables import is_framework
from imgbuild.solve.explain.refusal import refusal
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.result.stack import make_stack
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.sources import places
from imgbuild.solve.sources.candidates import Candidate
from imgbuild.solve.sources.planning import Against, Planner
from imgbuild.solve.sources.searching import search_with_sources
from imgbuild.solve.sources.stand_ins import stand_in_fields, write_stand_in
from imgbuild.spec.model import Package


class Placing:
    """Reads each place once, whatever the number of platforms."""

    def __init__(self, planner: Planner, folder: Path) -> None:
        self._planner, self._folder = planner, folder
        self._candidates: dict[Package, Candidate] = {}
        self.faults: dict[Package, ImgbuildError] = {}

    def placed(self, problem: Problem) -> Problem:
        """Return the problem with no addresses. An entry that cannot be had moves to `faults`."""
        planner, sources = self._planner, {}
        planner.places = {
            name: places.Place(places.wheel_at(name, it, "local"), it) for name, it in problem.local.items()
        }
        for package in problem.packages:
            if (address := package.address) and package not in self.faults:
                kept = planner.kept.files.values()
                with self._noting(package):
                    if places.is_wheel(address):
                        planner.places[package.name] = places.remote_wheel(
                            package, address, kept, planner.index
                        )
                    else:
                        known = self._candidates.get(package)
                        sources[package] = known or places.placed_source(
                            package, address, kept, planner.index
                        )
        planner.index.archives.placed |= {candidate.source.name for candidate in sources.values()}

        # Static ones go first, since the others may need them in order to be built.
        waiting = sorted(sources, key=lambda it: not (sources[it].metadata or sources[it].outline.static))
        waiting = [it for it in waiting if not self._settle(it, sources[it], None)]
        if waiting:
            against = self._first_pass(problem, [sources[it] for it in waiting])
            problem = replace(problem, preferred={**against.stack.packages, **problem.preferred})
            for package in waiting:
                self._settle(package, sources[package], against)
        return self._with_wheels(problem)

    def _settle(self, package: Package, candidate: Candidate, against: Against | None) -> bool:
        """Get a source's metadata, and tell whether that is over. It may have to wait for a solved stack."""
        planner = self._planner
        with self._noting(package):
            candidate = candidate if candidate.metadata else planner.describe(candidate, against)
            if not candidate.metadata:
                return False
            candidate = self._candidates[package] = places.with_identity(candidate, package, planner.index)
            source, fields = candidate.source, stand_in_fields(candidate, planner.index.archives.placed)
            wheel = write_stand_in(self._folder / source.address, source.name, source.version, fields)
            planner.places[source.name] = places.Place(candidate, wheel)
        return True

    def _first_pass(self, problem: Problem, waiting: list[Candidate]) -> Against:
        """Solve without the sources whose setup.py needs the stack, or else with the frameworks alone."""
        problem = self._with_wheels(problem)
        origin = problem.spec.origin("packages")
        torch = [Package("torch", "torch", origin)] if any(it.needs_torch for it in waiting) else []
        frameworks = [package for package in problem.spec.packages if is_framework(package.name)]
        for packages in (problem.spec.packages, frameworks):
            trial = replace(problem, spec=replace(problem.spec, packages=(*packages, *torch)))
            trial, solution = search_with_sources(trial)
            if not isinstance(solution, Unsolvable):
                return Against(make_stack(trial, solution, self._planner), solution, problem.target)
            failure = solution
        raise refusal(trial, failure)

    def _with_wheels(self, problem: Problem) -> Problem:
        def entries() -> Iterator[Package]:
            for package in problem.spec.packages:
                name = self._candidates[package].source.name if package in self._candidates else package.name
                if not package.address:
                    yield package
                elif (
                    name in self._planner.places
                    and package in problem.packages
                    and package not in self.faults
                ):
                    requirement = Requirement(package.requirement)
                    requirement.name = name
                    wheel = self._planner.places[name].wheel
                    yield Package(
                        name, str(requirement), package.origin, wheel, closed_file=package.closed_file
                    )

        return replace(problem, spec=replace(problem.spec, packages=tuple(entries())))

    @contextmanager
    def _noting(self, package: Package) -> Iterator[None]:
        try:
            yield
        except ImgbuildError as error:
            kind = Refused if isinstance(error, Refused) else SurroundingsError
            message = re.sub(r"^\S+:\d+: ", "", error.message)
            self.faults[package] = kind(f"{package.origin}: {message}", error.remedy)
