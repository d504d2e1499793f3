"""The rounds of a repair: hold packages back, build, probe, and keep only the holds that help."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache
from itertools import pairwise

import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.build.pipeline import Built, Options, build_image, build_trial
from imgbuild.context import Context
from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput, Refused
from imgbuild.fetch.digest import spec_digest
from imgbuild.fetch.evidence import declared
from imgbuild.host import progress
from imgbuild.host.files import rewrite
from imgbuild.image.recipe import Recipe
from imgbuild.lock import Lock, write_lock
from imgbuild.probe.model import Check
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.problem import Evidence
from imgbuild.solve.target import Target, pinned_version
from imgbuild.solve.update import solve_again
from imgbuild.solve.uv import Unsolvable, package_without_wheels
from imgbuild.spec.finding import is_read_only
from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import Package, Spec
from imgbuild.spec.reading import with_entries

# Writes a repair's constraints into the spec, and its lock beside it.


def with_holds(spec: Spec, constraints: Sequence[str]) -> Spec:
    origin = spec.origin("constraints")
    added = (Package(Requirement(text).name, text, origin) for text in constraints)
    return replace(spec, constraints=(*spec.constraints, *added))


def save_repair(spec: Spec, constraints: Sequence[str], lock: Lock) -> Spec:
    """Edit the spec so that it is what `lock` was solved for, or leave both files as they are."""
    names = {Requirement(text).name for text in constraints}
    # A spec's own entry replaces its parent's for that package, which must go on holding.
    inherited = [
        it.requirement for it in spec.constraints if it.name in names and it.origin.file != spec.path
    ]
    entries = [*inherited, *constraints]
    path = spec.path
    before = path.read_bytes()
    try:
        rewrite(path, with_entries(before, "constraints", entries))
        saved = load_spec(spec.path)
        if spec_digest(saved) != lock.spec_digest:
            raise BadInput("the spec is no longer the one that was repaired")
        write_lock(spec.lock_path, lock)
    except BaseException as error:
        if path.read_bytes() != before:
            rewrite(path, before)
        if not isinstance(error, BadInput | yaml.YAMLError | OSError):
            raise
        raise BadInput(
            f"the imports pass with more constraints, which cannot be written into {spec.path}",
            f"Add them yourself:\n  constraints: [{', '.join(entries)}]",
        ) from None
    return saved


# Which packages may have broken an import, and the release that each should go back to.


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
    def __init__(self, index: PackageIndex, recipe: Recipe, context: Context) -> None:
        self._index, self._recipe, self._context = index, recipe, context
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
                then = solve_again(replace(spec, as_of=day), recipe.lock, self._context)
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


MOST_ROUNDS = 5


@dataclass(frozen=True)
class Repaired:
    built: Built
    """The mended image, or else the one that failed."""
    constraints: tuple[str, ...] = ()
    """What was added to the spec."""
    tried: tuple[str, ...] = ()
    """A line for each attempt."""
    advice: str = ""
    """If holds mended only a part: those holds, and the remedy for what is left."""

    def to_json(self) -> dict[str, object]:
        repair = {"constraints": self.constraints, "tried": self.tried, "advice": self.advice}
        return self.built.to_json() | {"repair": repair}


def repair_image(spec: Spec, engine: Engine | Context, options: Options | None = None) -> Repaired:
    """Build, and if an import fails, look for older dependencies with which it passes.

    The spec and its lock change only if that succeeds.
    """
    options = options or Options()
    if options.locked or options.offline or not options.probe:
        raise BadInput(
            "--repair solves and probes again, which --locked, --offline and --no-probe forbid",
            "Leave those out.",
        )
    if is_read_only(spec):
        raise BadInput(
            f"{spec.name} is in the installed catalog, which is read-only",
            f"To repair it, fork it: `imgbuild new NAME --from {spec.name}`.",
        )
    engine = Context.of(engine, offline=options.offline)
    first = build_image(spec, engine, options)
    if not _failed_imports(first):
        return Repaired(first)
    rounds = _Rounds(first, engine, options)
    found = rounds.search()
    if found is None:
        tried = tuple(rounds.tried or ["no package in the traceback can be held back"])
        return Repaired(first, tried=tried, advice=rounds.furthest.advice())
    constraints = tuple(hold.constraint for hold in found.holds)
    saved = save_repair(spec, constraints, found.built.recipe.lock)
    return Repaired(build_image(saved, engine, options), constraints, tuple(rounds.tried))


def _failed(built: Built) -> list[Check]:
    return [check for check in (built.receipt.checks if built.receipt else ()) if check.status == "failed"]


def _failed_imports(built: Built) -> dict[str, Check]:
    """Return the failed imports, and any compiler that failed inside a package."""
    return {check.id: check for check in _failed(built) if check.id.startswith("import.") or check.involved}


def _error(check: Check) -> tuple[object, ...]:
    """Reduce a failure to what stays the same while it is the same fault: the error, without versions."""
    return check.id, check.summary.partition(" (raised in ")[0]


@dataclass(frozen=True)
class _State:
    holds: tuple[Hold, ...]
    built: Built

    def plus(self, new: Sequence[Hold]) -> tuple[Hold, ...]:
        """Return its holds with the new ones, and of several on one package only the tightest."""
        tightest: dict[str, Hold] = {}
        for hold in (*self.holds, *new):
            tightest[hold.name] = min(hold, tightest.get(hold.name, hold), key=lambda it: it.version)
        return tuple(tightest.values())

    def advice(self) -> str:
        if not self.holds:
            return ""
        listed = ", ".join(hold.constraint for hold in self.holds)
        left = (f"{it.id}: {it.summary}\n{it.remedy}".strip() for it in _failed_imports(self.built).values())
        return "\n".join([f"It got furthest with:\n  constraints: [{listed}]\nThat leaves:", *left])


class _Rounds:
    def __init__(self, first: Built, engine: Context, options: Options) -> None:
        self._first, self._engine, self._options = first, engine, options
        self._left = MOST_ROUNDS
        self._built: set[frozenset[str]] = {frozenset()}
        self._solve = cache(self._solved)
        self.tried: list[str] = []
        self.furthest = _State((), first)

    def search(self) -> _State | None:
        index = PackageIndex(self._first.recipe.spec)
        while self._left:
            state = self.furthest
            failures = list(_failed_imports(state.built).values())
            candidates = self._candidates(state, Suspects(index, state.built.recipe, self._engine), failures)
            trial = next(filter(None, (self._try(state.plus(holds)) for holds in candidates)), None)
            if trial is None:
                break
            if self._has_mended_all(trial):
                return self._fewer(state, trial)
            # A hold that leaves the same error did nothing. One that gives a new error mended the first.
            remaining = set(map(_error, _failed_imports(trial.built).values()))
            if not self._is_worse(trial) and not remaining.issuperset(map(_error, failures)):
                self.furthest = trial
        return None

    def _has_mended_all(self, trial: _State) -> bool:
        return not _failed_imports(trial.built) and not self._is_worse(trial)

    def _is_worse(self, trial: _State) -> bool:
        before = {check.id for check in _failed(self._first)} | set(_failed_imports(trial.built))
        return any(check.id not in before for check in _failed(trial.built))

    def _candidates(
        self, state: _State, suspects: Suspects, failures: Sequence[Check]
    ) -> Iterator[list[Hold]]:
        """Yield sets of holds from narrow to wide. The last round starts with the widest."""
        chains = [tuple(dict.fromkeys([it.id.partition(".")[2], *it.involved])) for it in failures]

        def narrow() -> Iterator[list[Hold]]:
            ranked = [suspects.in_traceback(chain) for chain in chains]
            for rank in range(2):
                chosen: list[Hold] = []
                for hold in dict.fromkeys(holds[rank] for holds in ranked if rank < len(holds)):
                    chosen += self._loosened(state.plus(chosen), hold, suspects)
                yield chosen

        def wide() -> Iterator[list[Hold]]:
            found = [suspects.of_the_day(chain) for chain in chains]
            for width in (0, 1) if self._left > 1 else (1, 0):
                yield [hold for each in found for hold in each[width]]

        for stage in (narrow, wide) if self._left > 1 else (wide, narrow):
            yield from stage()

    def _loosened(self, others: tuple[Hold, ...], hold: Hold, suspects: Suspects) -> list[Hold]:
        """Return the hold, or else the tightest on that package that the other requirements allow."""
        rest = [it for it in others if it.name != hold.name]

        def resolves(candidate: Hold) -> bool:
            return isinstance(self._solve((*rest, candidate)), Lock)

        if resolves(hold):
            return [hold]
        # Costs no round, and tells the user what stands in the likeliest hold's way.
        self._try((*rest, hold))
        looser = suspects.looser(hold)
        return looser[bisect_left(looser, True, key=resolves) :][:1] or [hold]

    def _fewer(self, before: _State, found: _State) -> _State:
        """Spend the rounds that are left on halving the last round's holds."""
        new = [hold for hold in found.holds if hold not in before.holds]
        while len(new) > 1:
            for half in (new[: len(new) // 2], new[len(new) // 2 :]):
                trial = self._try(before.plus(half)) if self._left else None
                if trial and self._has_mended_all(trial):
                    found, new = trial, half
                    break
            else:
                break
        return found

    def _try(self, holds: tuple[Hold, ...]) -> _State | None:
        """Build and probe with these holds. None, and no round, if they were tried or cannot be built."""
        key = frozenset(hold.constraint for hold in holds)
        if key in self._built:
            return None
        self._built.add(key)
        lock, listed = self._solve(holds), ", ".join(hold.constraint for hold in holds)
        if not isinstance(lock, Lock):
            self.tried.append(f"{listed}: does not resolve. {lock}")
            return None
        users = ", ".join(dict.fromkeys(hold.user for hold in holds))
        progress.say(f"Repair, round {MOST_ROUNDS - self._left + 1}: {listed}, for {users}")
        try:
            built = build_trial(self._spec(holds), lock, self._engine, self._options)
        except Refused as error:
            self.tried.append(f"{listed}: {error.message.splitlines()[0]}")
            return None
        self._left -= 1
        failed = [*_failed_imports(built).values(), *_failed(built)]
        outcome = f"{failed[0].id}: {failed[0].summary.splitlines()[0]}" if failed else "every check passes"
        self.tried.append(f"{listed}: {outcome}")
        return _State(holds, built)

    def _spec(self, holds: Sequence[Hold]) -> Spec:
        return with_holds(self._first.recipe.spec, [hold.constraint for hold in holds])

    def _solved(self, holds: tuple[Hold, ...]) -> Lock | str:
        """Return the lock, or in a line why there is none."""
        try:
            return solve_again(self._spec(holds), self._first.recipe.lock, self._engine)
        except Unsolvable as failure:
            name = package_without_wheels(str(failure))
            return f"{name} has no wheel." if name else str(failure).partition("\n")[0][:300]
