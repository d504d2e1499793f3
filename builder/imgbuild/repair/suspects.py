"""Which packages may have broken an import, and the release that each should go back to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.frameworks.tables import is_framework
from imgbuild.lock.model import Lock
from imgbuild.solve.evidence.needs import declared
from imgbuild.solve.evidence.source import Evidence
from imgbuild.solve.index.packages import PackageIndex
from imgbuild.solve.index.target import Target
from imgbuild.solve.versions import pinned_version


@dataclass(frozen=True)
class Hold:
    name: str
    version: Version
    """The newest that existed on the user's day."""
    user: str
    """The package whose day that is, with its version."""
    gap: timedelta
    """How much later than its user the locked release is."""

    @property
    def constraint(self) -> str:
        return f"{self.name}<={self.version}"


class Suspects:
    def __init__(self, index: PackageIndex, lock: Lock, platform: str) -> None:
        self._index, self._evidence = index, Evidence(index)
        stack = lock.platforms[platform]
        self._target = Target(platform, Version(lock.base.glibc), stack.python)
        self._wheels = {it.name: it for it in stack.wheels if it.role in ("framework", "other")}
        entries = (*index.spec.packages, *index.spec.constraints, *index.spec.overrides)
        self._pinned = {it.name for it in entries if pinned_version(Requirement(it.requirement))}

    def in_traceback(self, involved: Sequence[str]) -> list[Hold]:
        """List single holds, the likeliest first: an import breaks where old code meets new."""
        chain = self._chain(involved)
        holds = [hold for pair in pairwise(chain[::-1]) for hold in self._holds([pair, pair[::-1]])]
        widest = max((hold.gap for hold in holds), default=timedelta())
        holds.sort(key=lambda hold: 2 * hold.gap < widest)
        return [*holds, *self._holds((name, self._oldest(chain)) for name in chain[::-1])]

    def dependencies(self, involved: Sequence[str], *, indirect: bool) -> list[Hold]:
        """List holds on all that the traceback's packages need, the most changed first.

        Frameworks stay, since moving one moves CUDA.
        """
        chain = self._chain(involved)
        names, waiting = set(chain), list(chain)
        while waiting:
            new = self._needs(waiting.pop()) - names
            names |= new
            waiting += new if indirect else ()
        self._index.prefetch(name for name in names if self._wheels[name].source == "index")
        holds = self._holds((name, self._oldest(chain)) for name in sorted(names) if not is_framework(name))
        return sorted(holds, key=self._same_series)

    def _same_series(self, hold: Hold) -> bool:
        locked = Version(self._wheels[hold.name].version).release
        depth = 1 if locked[0] else 2
        return locked[:depth] == hold.version.release[:depth]

    def _chain(self, involved: Sequence[str]) -> list[str]:
        """Keep the locked packages. Code that has no date is taken to be as old as the spec's newest pin."""
        chain = [name for name in involved if name in self._wheels]
        dated = sorted((day, name) for name in self._pinned & set(self._wheels) if (day := self._day(name)))
        is_own_code = not involved or involved[0] not in self._wheels or not self._day(involved[0])
        return list(dict.fromkeys([*(name for _, name in dated[-1:] if is_own_code), *chain]))

    def _oldest(self, names: Sequence[str]) -> str:
        return min(names, key=lambda name: self._day(name) or date.max)

    def _day(self, name: str) -> date | None:
        wheel = self._wheels[name]
        return self._index.releases(name).get(Version(wheel.version)) if wheel.source == "index" else None

    def _needs(self, name: str) -> set[str]:
        wheel = self._wheels[name]
        read = self._evidence.of_releases(
            name, [Version(wheel.version)] * (wheel.source == "index"), self._target
        )
        needs = (need for contents in read.values() for _, need in declared(contents, self._target.markers))
        return {need.name for need in needs} & set(self._wheels)

    def _holds(self, pairs: Iterable[Sequence[str]]) -> Iterator[Hold]:
        """Hold the first of each pair to the second's day, if it is later and the spec leaves it open."""
        for name, user in pairs:
            own, day = self._day(name), self._day(user)
            if name in self._pinned or not own or not day or own <= day:
                continue
            if version := self._release_of_the_day(name, day):
                yield Hold(name, version, f"{user} {self._wheels[user].version}", own - day)

    def _release_of_the_day(self, name: str, day: date) -> Version | None:
        """Find the newest release of that day, or failing that the first that installs on this Python."""
        days, locked = self._index.releases(name), Version(self._wheels[name].version)
        older = [it for it in reversed(days) if it < locked and not it.is_prerelease]
        existed = [it for it in older if (days[it] or date.max) <= day]
        usable = (it for it in (*existed, *older[::-1]) if self._index.best_file(name, it, self._target))
        return next(usable, None)
