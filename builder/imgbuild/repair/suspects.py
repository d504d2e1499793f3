"""Which packages may have broken an import, and the release that each should go back to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import pairwise

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.engine.discovery import EngineSource
from imgbuild.recipe.model import Recipe
from imgbuild.repair.saving import with_holds
from imgbuild.solve.evidence.needs import declared
from imgbuild.solve.evidence.source import Evidence
from imgbuild.solve.index.packages import PackageIndex
from imgbuild.solve.index.target import Target
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.locks.update import solve_again
from imgbuild.solve.versions import pinned_version


@dataclass(frozen=True)
class Hold:
    name: str
    version: Version
    """The newest that it admits."""
    user: str
    """The package whose day it goes back to, with its version."""

    @property
    def constraint(self) -> str:
        return f"{self.name}<={self.version}"


class Suspects:
    def __init__(self, index: PackageIndex, recipe: Recipe, engines: EngineSource) -> None:
        self._index, self._recipe, self._engines = index, recipe, engines
        self._target = Target(recipe.platform, Version(recipe.lock.base.glibc), recipe.stack.python)
        wheels = [it for it in recipe.stack.wheels if it.role in ("framework", "other")]
        self._locked = {it.name: Version(it.version) for it in (*wheels, *recipe.stack.sources)}
        self._listed = {it.name for it in wheels if it.source in ("index", "page")}
        self._listed |= {it.name for it in recipe.stack.sources if not it.address}
        entries = (*recipe.spec.packages, *recipe.spec.constraints, *recipe.spec.overrides)
        self._pinned = {it.name for it in entries if pinned_version(Requirement(it.requirement))}

    def in_traceback(self, involved: Sequence[str]) -> list[Hold]:
        """List single holds, the likeliest first: an import breaks where old code meets new."""
        chain = self._chain(involved)
        pairs = [each for pair in pairwise(chain[::-1]) for each in (pair, pair[::-1])]
        widest = max((self._gap(*pair) for pair in pairs), default=timedelta())
        pairs.sort(key=lambda pair: 2 * self._gap(*pair) < widest)
        return list(self._holds([*pairs, *((name, self._oldest(chain)) for name in chain[::-1])]))

    def looser(self, hold: Hold) -> list[Hold]:
        """List the holds between this one and the locked release, the tightest first."""
        versions = self._index.versions(hold.name, self._target.machine)
        return [replace(hold, version=it) for it in versions if hold.version < it < self._version(hold.name)]

    def of_the_day(self, involved: Sequence[str]) -> tuple[list[Hold], list[Hold]]:
        """Solve as of the day of the traceback's oldest package, and list a hold for each that goes back.

        The first list has only what the traceback's packages need themselves. The most changed come first.
        Frameworks stay, since moving one moves CUDA.
        """
        chain, recipe = self._chain(involved), self._recipe
        spec = with_holds(recipe.spec, [f"{name}=={it}" for name, it in recipe.stack.frameworks.items()])
        # The spec's other pins may need more than existed then.
        for user in dict.fromkeys([self._oldest(chain), *self._newest_pin()]) if chain else ():
            try:
                day = str(self._day(user) or date.max)
                then = solve_again(replace(spec, as_of=day), recipe.lock, self._engines)
            except Unsolvable:
                continue
            versions = {name: Version(it) for name, it in then.platforms[recipe.platform].packages.items()}
            holds = [
                Hold(name, versions[name], f"{user} {self._version(user)}")
                for name in sorted(self._listed)
                if name in versions and versions[name] < self._version(name)
            ]
            holds.sort(key=self._is_in_the_same_series)
            near = {*chain, *(need for name in chain for need in self._needs(name))}
            return [hold for hold in holds if hold.name in near], holds
        return [], []

    def _is_in_the_same_series(self, hold: Hold) -> bool:
        locked = self._version(hold.name).release
        depth = 1 if locked[0] else 2
        return locked[:depth] == hold.version.release[:depth]

    def _chain(self, involved: Sequence[str]) -> list[str]:
        """Keep the locked packages. Code that has no date is taken to be as old as the spec's newest pin."""
        chain = [name for name in involved if name in self._locked]
        is_dated = involved[0] in self._locked and self._day(involved[0])
        return list(dict.fromkeys([*([] if is_dated else self._newest_pin()), *chain]))

    def _newest_pin(self) -> list[str]:
        dated = sorted((day, name) for name in self._pinned & set(self._locked) if (day := self._day(name)))
        return [name for _, name in dated[-1:]]

    def _oldest(self, names: Sequence[str]) -> str:
        return min(names, key=lambda name: self._day(name) or date.max)

    def _version(self, name: str) -> Version:
        return self._locked[name]

    def _day(self, name: str) -> date | None:
        return self._index.releases(name).get(self._version(name)) if name in self._listed else None

    def _gap(self, name: str, user: str) -> timedelta:
        """Return how much later than its user a package is, if the spec lets it go back."""
        own, day = self._day(name), self._day(user)
        return own - day if own and day and name not in self._pinned else timedelta()

    def _needs(self, name: str) -> set[str]:
        releases = [self._version(name)] if name in self._listed else []
        read = Evidence(self._index).of_releases(name, releases, self._target).values()
        return {need.name for contents in read for _, need in declared(contents, self._target.markers)}

    def _holds(self, pairs: Iterable[tuple[str, str]]) -> Iterator[Hold]:
        """Hold the first of each pair to the newest release of the second's day."""
        for name, user in dict.fromkeys(pairs):
            if self._gap(name, user) > timedelta() and (day := self._day(user)):
                days = self._index.releases(name)
                older = [it for it in days if it < self._version(name) and not it.is_prerelease]
                if existed := [it for it in older if (days[it] or date.max) <= day]:
                    yield Hold(name, existed[-1], f"{user} {self._version(user)}")
