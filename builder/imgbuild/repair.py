"""Repairs an image whose imports fail: constrain packages, build, probe, and keep only what helps."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache
from itertools import pairwise
from typing import NamedTuple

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
from imgbuild.lock import Lock, write_lock
from imgbuild.probe.model import Check
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.problem import WheelReader
from imgbuild.solve.search import Edits
from imgbuild.solve.target import Target, pinned_version
from imgbuild.solve.update import try_lock
from imgbuild.solve.uv import Failure
from imgbuild.spec.finding import is_read_only
from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import Spec
from imgbuild.spec.reading import with_entries

_MOST_ROUNDS = 5

Trial = Callable[[Spec, Lock], Sequence[Check]]
"""Builds and probes a spec with a lock that is not on disk, and returns the checks."""


@dataclass(frozen=True)
class _Constraint:
    name: str
    version: Version
    """The newest that it admits."""
    user: str
    """The package whose day it goes back to, with its version."""

    def __str__(self) -> str:
        return f"{self.name}<={self.version}"


@dataclass(frozen=True)
class Repaired:
    built: Built
    """The repaired image, or else the one that failed."""
    constraints: tuple[str, ...] = ()
    """What was added to the spec."""
    tried: tuple[str, ...] = ()
    """A line for each attempt."""
    advice: str = ""
    """If constraints fixed only a part: those constraints, and the remedy for what is left."""

    def to_json(self) -> dict[str, object]:
        repair = {"constraints": self.constraints, "tried": self.tried, "advice": self.advice}
        return self.built.to_json() | {"repair": repair}


class SpecRepair(NamedTuple):
    """As Repaired, before the image is built again."""

    spec: Spec
    constraints: tuple[str, ...] = ()
    tried: tuple[str, ...] = ()
    advice: str = ""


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
    context = Context.of(engine)
    first = build_image(spec, context, options)

    def trial(changed: Spec, lock: Lock) -> Sequence[Check]:
        return _checks(build_trial(changed, lock, context, options))

    found = repair_spec(spec, first.recipe.lock, first.recipe.platform, _checks(first), trial, context)
    built = build_image(found.spec, context, options) if found.constraints else first
    return Repaired(built, found.constraints, found.tried, found.advice)


def repair_spec(
    spec: Spec, lock: Lock, platform: str, checks: Sequence[Check], trial: Trial, context: Context
) -> SpecRepair:
    """Look for constraints that fix the imports which fail in `checks`, and save them with their lock."""
    if not _failed_imports(checks):
        return SpecRepair(spec)
    search = _Search(spec, _State((), lock, checks), platform, trial, context)
    found = search.run()
    if found is None:
        tried = tuple(search.tried or ["no package in the traceback can be held back"])
        return SpecRepair(spec, tried=tried, advice=search.furthest.advice())
    constraints = tuple(map(str, found.constraints))
    return SpecRepair(_save(spec, constraints, found.lock), constraints, tuple(search.tried))


def _save(spec: Spec, constraints: Sequence[str], lock: Lock) -> Spec:
    """Edit the spec so that it is what `lock` was solved for, or leave both files as they are."""
    names = {Requirement(text).name for text in constraints}
    # A spec's own entry replaces its parent's for that package, which must go on applying.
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


def _checks(built: Built) -> Sequence[Check]:
    return built.receipt.checks if built.receipt else ()


def _failed(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.status == "failed"]


def _failed_imports(checks: Sequence[Check]) -> list[Check]:
    """List the failed imports, and any compiler that failed inside a package."""
    return [check for check in _failed(checks) if check.id.startswith("import.") or check.involved]


class _Suspects:
    """Which packages of a lock may have broken an import, and the release that each should go back to."""

    def __init__(self, index: PackageIndex, spec: Spec, lock: Lock, platform: str, context: Context) -> None:
        self._index, self._spec, self._lock, self._context = index, spec, lock, context
        self._stack = stack = lock.platforms[platform]
        self._target = Target(platform, Version(lock.base.glibc), stack.python)
        wheels = [it for it in stack.wheels if it.role in ("framework", "other")]
        self._locked = {it.name: Version(it.version) for it in (*wheels, *stack.sources)}
        self._listed = {it.name for it in wheels if it.source in ("index", "page")}
        self._listed |= {it.name for it in stack.sources if not it.address}
        entries = (*spec.packages, *spec.constraints, *spec.overrides)
        self._pinned = {it.name for it in entries if pinned_version(Requirement(it.requirement))}

    def in_traceback(self, involved: Sequence[str]) -> list[_Constraint]:
        """List single constraints, the likeliest first: an import breaks where old code meets new."""
        chain = self._chain(involved)
        pairs = [each for pair in pairwise(chain[::-1]) for each in (pair, pair[::-1])]
        widest = max((self._gap(*pair) for pair in pairs), default=timedelta())
        pairs.sort(key=lambda pair: 2 * self._gap(*pair) < widest)
        return list(self._constraints([*pairs, *((name, self._oldest(chain)) for name in chain[::-1])]))

    def looser(self, constraint: _Constraint) -> list[_Constraint]:
        """List those between this one and the locked release, the tightest first."""
        versions = self._index.versions(constraint.name, self._target.machine)
        return [
            replace(constraint, version=it)
            for it in versions
            if constraint.version < it < self._locked[constraint.name]
        ]

    def of_the_day(self, involved: Sequence[str]) -> tuple[list[_Constraint], list[_Constraint]]:
        """Solve as of the day of the traceback's oldest package, and constrain each that goes back.

        The first list has only what the traceback's packages need themselves. The most changed come first.
        Frameworks stay, since moving one moves CUDA.
        """
        chain = self._chain(involved)
        frameworks = [f"{name}=={it}" for name, it in self._stack.frameworks.items()]
        # The spec's other pins may need more than existed then.
        for user in dict.fromkeys([self._oldest(chain), *self._newest_pin()]) if chain else ():
            edits = Edits(constraints=frameworks, keys={"as_of": str(self._day(user) or date.max)})
            then = try_lock(self._spec, edits, self._lock, self._context)
            if isinstance(then, Failure):
                continue
            stack = then.platforms[self._target.platform]
            versions = {name: Version(it) for name, it in stack.packages.items()}
            constraints = [
                _Constraint(name, versions[name], f"{user} {self._locked[user]}")
                for name in sorted(self._listed)
                if name in versions and versions[name] < self._locked[name]
            ]
            constraints.sort(key=self._is_in_the_same_series)
            near = {*chain, *(need for name in chain for need in self._needs(name))}
            return [it for it in constraints if it.name in near], constraints
        return [], []

    def _is_in_the_same_series(self, constraint: _Constraint) -> bool:
        locked = self._locked[constraint.name].release
        depth = 1 if locked[0] else 2
        return locked[:depth] == constraint.version.release[:depth]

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

    def _day(self, name: str) -> date | None:
        return self._index.releases(name).get(self._locked[name]) if name in self._listed else None

    def _gap(self, name: str, user: str) -> timedelta:
        """Return how much later than its user a package is, if the spec lets it go back."""
        own, day = self._day(name), self._day(user)
        return own - day if own and day and name not in self._pinned else timedelta()

    def _needs(self, name: str) -> set[str]:
        releases = [self._locked[name]] if name in self._listed else []
        read = WheelReader(self._index).of_releases(name, releases, self._target).values()
        return {need.name for contents in read for _, need in declared(contents, self._target.markers)}

    def _constraints(self, pairs: Iterable[tuple[str, str]]) -> Iterator[_Constraint]:
        """Limit the first of each pair to the newest release of the second's day."""
        for name, user in dict.fromkeys(pairs):
            if self._gap(name, user) > timedelta() and (day := self._day(user)):
                days = self._index.releases(name)
                older = [it for it in days if it < self._locked[name] and not it.is_prerelease]
                if existed := [it for it in older if (days[it] or date.max) <= day]:
                    yield _Constraint(name, existed[-1], f"{user} {self._locked[user]}")


@dataclass(frozen=True)
class _State:
    constraints: tuple[_Constraint, ...]
    lock: Lock
    checks: Sequence[Check]

    def plus(self, new: Sequence[_Constraint]) -> tuple[_Constraint, ...]:
        """Return its constraints with the new ones, and of several on one package only the tightest."""
        tightest: dict[str, _Constraint] = {}
        for each in (*self.constraints, *new):
            tightest[each.name] = min(each, tightest.get(each.name, each), key=lambda it: it.version)
        return tuple(tightest.values())

    def advice(self) -> str:
        if not self.constraints:
            return ""
        listed = ", ".join(map(str, self.constraints))
        left = (f"{it.id}: {it.summary}\n{it.remedy}".strip() for it in _failed_imports(self.checks))
        return "\n".join([f"It got furthest with:\n  constraints: [{listed}]\nThat leaves:", *left])


class _Search:
    """Looks for constraints with which the imports pass. Each call of `trial` is one round."""

    def __init__(self, spec: Spec, first: _State, platform: str, trial: Trial, context: Context) -> None:
        self._spec, self._platform, self._trial, self._context = spec, platform, trial, context
        self._first = self.furthest = first
        self._left = _MOST_ROUNDS
        self._seen: set[frozenset[str]] = {frozenset()}
        self._solve = cache(self._solved)
        self.tried: list[str] = []

    def run(self) -> _State | None:
        index = PackageIndex(self._spec, self._context.indexes)
        while self._left:
            state = self.furthest
            failures = _failed_imports(state.checks)
            spec = _edits(state.constraints).applied_to(self._spec)
            suspects = _Suspects(index, spec, state.lock, self._platform, self._context)
            candidates = self._candidates(state, suspects, failures)
            trial = next(filter(None, (self._try(state.plus(each)) for each in candidates)), None)
            if trial is None:
                break
            if self._has_fixed_all(trial):
                return self._fewer(state, trial)
            # A constraint that leaves the same error did nothing. One that gives a new error fixed the first.
            remaining = {(it.id, it.cause) for it in _failed_imports(trial.checks)}
            if not self._is_worse(trial) and any((it.id, it.cause) not in remaining for it in failures):
                self.furthest = trial
        return None

    def _has_fixed_all(self, trial: _State) -> bool:
        return not _failed_imports(trial.checks) and not self._is_worse(trial)

    def _is_worse(self, trial: _State) -> bool:
        before = {check.id for check in (*_failed(self._first.checks), *_failed_imports(trial.checks))}
        return any(check.id not in before for check in _failed(trial.checks))

    def _candidates(
        self, state: _State, suspects: _Suspects, failures: Sequence[Check]
    ) -> Iterator[list[_Constraint]]:
        """Yield sets of constraints from narrow to wide. The last round starts with the widest."""
        chains = [tuple(dict.fromkeys([it.id.partition(".")[2], *it.involved])) for it in failures]

        def narrow() -> Iterator[list[_Constraint]]:
            ranked = [suspects.in_traceback(chain) for chain in chains]
            for rank in range(2):
                chosen: list[_Constraint] = []
                for constraint in dict.fromkeys(each[rank] for each in ranked if rank < len(each)):
                    chosen += self._loosened(state.plus(chosen), constraint, suspects)
                yield chosen

        def wide() -> Iterator[list[_Constraint]]:
            found = [suspects.of_the_day(chain) for chain in chains]
            for width in (0, 1) if self._left > 1 else (1, 0):
                yield [it for each in found for it in each[width]]

        for stage in (narrow, wide) if self._left > 1 else (wide, narrow):
            yield from stage()

    def _loosened(
        self, others: tuple[_Constraint, ...], constraint: _Constraint, suspects: _Suspects
    ) -> list[_Constraint]:
        """Return the constraint, or else the tightest on that package that the other requirements allow."""
        rest = [it for it in others if it.name != constraint.name]

        def resolves(candidate: _Constraint) -> bool:
            return isinstance(self._solve((*rest, candidate)), Lock)

        if resolves(constraint):
            return [constraint]
        # Costs no round, and tells the user what stands in the likeliest constraint's way.
        self._try((*rest, constraint))
        looser = suspects.looser(constraint)
        return looser[bisect_left(looser, True, key=resolves) :][:1] or [constraint]

    def _fewer(self, before: _State, found: _State) -> _State:
        """Spend the rounds that are left on halving the last round's constraints."""
        new = [it for it in found.constraints if it not in before.constraints]
        while len(new) > 1:
            for half in (new[: len(new) // 2], new[len(new) // 2 :]):
                trial = self._try(before.plus(half)) if self._left else None
                if trial and self._has_fixed_all(trial):
                    found, new = trial, half
                    break
            else:
                break
        return found

    def _try(self, constraints: tuple[_Constraint, ...]) -> _State | None:
        """Build and probe with these. None, and no round, if they were tried or cannot be built."""
        key = frozenset(map(str, constraints))
        if key in self._seen:
            return None
        self._seen.add(key)
        lock, listed = self._solve(constraints), ", ".join(map(str, constraints))
        if isinstance(lock, Failure):
            why = f"{lock.no_wheel} has no wheel." if lock.no_wheel else lock.text.partition("\n")[0][:300]
            self.tried.append(f"{listed}: does not resolve. {why}")
            return None
        users = ", ".join(dict.fromkeys(it.user for it in constraints))
        progress.say(f"Repair, round {_MOST_ROUNDS - self._left + 1}: {listed}, for {users}")
        try:
            checks = self._trial(_edits(constraints).applied_to(self._spec), lock)
        except Refused as error:
            self.tried.append(f"{listed}: {error.message.splitlines()[0]}")
            return None
        self._left -= 1
        failed = _failed_imports(checks) or _failed(checks)
        outcome = f"{failed[0].id}: {failed[0].summary.splitlines()[0]}" if failed else "every check passes"
        self.tried.append(f"{listed}: {outcome}")
        return _State(constraints, lock, checks)

    def _solved(self, constraints: tuple[_Constraint, ...]) -> Lock | Failure:
        return try_lock(self._spec, _edits(constraints), self._first.lock, self._context)


def _edits(constraints: Sequence[_Constraint]) -> Edits:
    return Edits(constraints=tuple(map(str, constraints)))
