"""Repairs an image whose imports fail: add or constrain packages, build, probe, and keep what helps."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import yaml
from packaging.requirements import InvalidRequirement, Requirement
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
from imgbuild.solve.edits import Edits
from imgbuild.solve.problem import WheelReader
from imgbuild.solve.solver import Solver
from imgbuild.solve.target import Target, pinned_version
from imgbuild.solve.update import open_solver
from imgbuild.solve.uv import Failure
from imgbuild.spec import values
from imgbuild.spec.finding import is_read_only
from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import Spec
from imgbuild.spec.reading import with_entries
from imgbuild.spec.text import Invalid

_MOST_ROUNDS = 5
"""Of builds that look for constraints."""
_MOST_ADDITIONS = 10
"""Of builds that add what an import lacks. An import shows one missing module at a time."""
_MOST_RAISES = 14
"""Of builds that look for the newest releases that work. Seven suffice for a hundred releases."""

Added = Mapping[str, tuple[str, ...]]
"""More entries for a spec's `packages`, `apt` and `constraints`. A key with none is left out."""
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
    added: Added = field(default_factory=dict)
    tried: tuple[str, ...] = ()
    """A line for each attempt."""
    advice: str = ""
    """If only a part was fixed: the lines that did it, and the remedy for what is left."""

    @property
    def constraints(self) -> tuple[str, ...]:
        return self.added.get("constraints", ())

    def to_json(self) -> dict[str, object]:
        added = {key: self.added.get(key, ()) for key in ("constraints", "packages", "apt")}
        return self.built.to_json() | {"repair": {**added, "tried": self.tried, "advice": self.advice}}


class SpecRepair(NamedTuple):
    """As Repaired, before the image is built again."""

    spec: Spec
    added: Added
    tried: tuple[str, ...] = ()
    advice: str = ""


def repair_image(spec: Spec, engine: Engine | Context, options: Options | None = None) -> Repaired:
    """Build, and if an import fails, add what it lacks, or look for older dependencies with which it passes.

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
    built = build_image(found.spec, context, options) if found.added else first
    return Repaired(built, found.added, found.tried, found.advice)


def repair_spec(
    spec: Spec, lock: Lock, platform: str, checks: Sequence[Check], trial: Trial, context: Context
) -> SpecRepair:
    """Look for the lines that fix the imports which fail in `checks`, and save them with their lock."""
    if not _failed_imports(checks):
        return SpecRepair(spec, {})
    with open_solver(spec, context) as solver:
        search = _Search(spec, _State(_Change(), lock, checks), platform, trial, solver)
        found = search.run()
    if found is None:
        tried = tuple(search.tried or ["no package in the traceback can be held back"])
        return SpecRepair(spec, {}, tried, search.furthest.advice())
    return SpecRepair(_save(spec, found.change.added, found.lock), found.change.added, tuple(search.tried))


def spec_lines(added: Added) -> str:
    return "\n".join(f"  {key}: [{', '.join(entries)}]" for key, entries in added.items())


def _save(spec: Spec, added: Added, lock: Lock) -> Spec:
    """Edit the spec so that it is what `lock` was solved for, or leave both files as they are."""
    names = {Requirement(text).name for text in added.get("constraints", ())}
    # A spec's own entry replaces its parent's for that package, which must go on applying.
    if inherited := [it for it in spec.constraints if it.name in names and it.origin.file != spec.path]:
        added = {**added, "constraints": (*(it.requirement for it in inherited), *added["constraints"])}
    path = spec.path
    before = after = path.read_bytes()
    try:
        for key, entries in added.items():
            after = with_entries(after, key, entries)
        rewrite(path, after)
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
            f"the imports pass with more lines, which cannot be written into {spec.path}",
            f"Add them yourself:\n{spec_lines(added)}",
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

    def __init__(self, solver: Solver, spec: Spec, state: "_State", platform: str) -> None:
        self._solver, self._index, self._state, lock = solver, solver.index, state, state.lock
        self._edits = state.change.edits(spec)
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
        name, index = constraint.name, self._index
        locked = self._locked.get(name)
        return [
            replace(constraint, version=it)
            for it in index.versions(name, self._target.machine)
            if constraint.version < it and (locked is None or it < locked)
            if it in index.releases(name) and index.best_file(name, it, self._target)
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
            keys = {"as_of": str(self._day(user) or date.max)}
            edits = replace(self._edits, constraints=[*self._edits.constraints, *frameworks], keys=keys)
            then = self._solver.try_change(edits, self._state.lock)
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
class _Change:
    packages: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    constraints: tuple[_Constraint, ...] = ()

    def __str__(self) -> str:
        return ", ".join(entry for entries in self.added.values() for entry in entries)

    @property
    def added(self) -> Added:
        entries = {"packages": self.packages, "apt": self.apt, "constraints": self.constraints}
        return {key: tuple(map(str, each)) for key, each in entries.items() if each}

    def edits(self, spec: Spec) -> Edits:
        constraints = tuple(map(str, self.constraints))
        return Edits(constraints=constraints, packages=self.packages, keys={"apt": (*spec.apt, *self.apt)})

    def plus(self, new: Sequence[_Constraint]) -> "_Change":
        """Add constraints, and of several on one package keep only the tightest."""
        tightest: dict[str, _Constraint] = {}
        for each in (*self.constraints, *new):
            tightest[each.name] = min(each, tightest.get(each.name, each), key=lambda it: it.version)
        return replace(self, constraints=tuple(tightest.values()))

    def with_only(self, constraint: _Constraint) -> "_Change":
        """Make this the one constraint on its package."""
        by_name = {it.name: it for it in (*self.constraints, constraint)}
        return replace(self, constraints=tuple(by_name.values()))


@dataclass(frozen=True)
class _State:
    change: _Change
    lock: Lock
    checks: Sequence[Check]

    def advice(self) -> str:
        if not self.change.added:
            return ""
        left = (f"{it.id}: {it.summary}\n{it.remedy}".strip() for it in _failed_imports(self.checks))
        return "\n".join(["It got furthest with:", spec_lines(self.change.added), "That leaves:", *left])


def _with_what_is_lacking(state: _State, spec: Spec) -> _Change:
    """Add what the failed checks name. The image's own code has a say in that, so only plain names count."""
    packages, apt = list(state.change.packages), list(state.change.apt)
    for check in _failed(state.checks):
        for text in check.packages:
            with suppress(InvalidRequirement):
                requirement = Requirement(text)
                is_named = any(it.name == requirement.name for it in spec.packages)
                packages += [] if requirement.url or requirement.marker or is_named else [text]
        for text in check.apt:
            with suppress(Invalid):
                apt += [] if text in spec.apt else [values.apt_package(text)]
    return replace(state.change, packages=tuple(dict.fromkeys(packages)), apt=tuple(dict.fromkeys(apt)))


class _Search:
    """Looks for a change with which the imports pass. Each call of `trial` is one round."""

    def __init__(self, spec: Spec, first: _State, platform: str, trial: Trial, solver: Solver) -> None:
        self._spec, self._platform, self._trial, self._solver = spec, platform, trial, solver
        self._first = self.furthest = first
        self._rounds = self._additions = 0
        self._seen: set[frozenset[str]] = {frozenset()}
        self._solve = cache(self._solved)
        self.tried: list[str] = []

    @property
    def _left(self) -> int:
        return _MOST_ROUNDS - self._rounds + self._additions

    def run(self) -> _State | None:
        while trial := self._adding(state := self.furthest) or self._constraining(state):
            if self._has_fixed_all(trial):
                return self._newest(self._fewer(state, trial))
            # A change that leaves the same error did nothing. One that gives a new error fixed the first.
            remaining = {(it.id, it.cause) for it in _failed_imports(trial.checks)}
            has_fixed_one = any((it.id, it.cause) not in remaining for it in _failed_imports(state.checks))
            if has_fixed_one and not self._is_worse(trial):
                self.furthest = trial
        return None

    def _adding(self, state: _State) -> _State | None:
        change = _with_what_is_lacking(state, self._spec)
        trial = self._try(change) if self._additions < _MOST_ADDITIONS else None
        self._additions += bool(trial)
        return trial

    def _constraining(self, state: _State) -> _State | None:
        suspects = _Suspects(self._solver, self._spec, state, self._platform)
        candidates = self._candidates(state, suspects, _failed_imports(state.checks)) if self._left else ()
        return next(filter(None, (self._try(state.change.plus(each)) for each in candidates)), None)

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
                    chosen += self._loosened(state.change.plus(chosen), constraint, suspects)
                yield chosen

        def wide() -> Iterator[list[_Constraint]]:
            found = [suspects.of_the_day(chain) for chain in chains]
            for width in (0, 1) if self._left > 1 else (1, 0):
                yield [it for each in found for it in each[width]]

        for stage in (narrow, wide) if self._left > 1 else (wide, narrow):
            yield from stage()

    def _loosened(self, others: _Change, constraint: _Constraint, suspects: _Suspects) -> list[_Constraint]:
        """Return the constraint, or else the tightest on that package that the other requirements allow."""

        def resolves(candidate: _Constraint) -> bool:
            return isinstance(self._solve(others.with_only(candidate)), Lock)

        if resolves(constraint):
            return [constraint]
        # Costs no round, and tells the user what stands in the likeliest constraint's way.
        self._try(others.with_only(constraint))
        looser = suspects.looser(constraint)
        return looser[bisect_left(looser, True, key=resolves) :][:1] or [constraint]

    def _fewer(self, before: _State, found: _State) -> _State:
        """Spend the rounds that are left on halving the last round's constraints."""
        new = [it for it in found.change.constraints if it not in before.change.constraints]
        while len(new) > 1:
            for half in (new[: len(new) // 2], new[len(new) // 2 :]):
                trial = self._try(before.change.plus(half)) if self._left else None
                if trial and self._has_fixed_all(trial):
                    found, new = trial, half
                    break
            else:
                break
        return found

    def _newest(self, found: _State) -> _State:
        """Raise each constraint, by bisection, to the newest release with which the checks still pass."""
        suspects = _Suspects(self._solver, self._spec, self._first, self._platform)
        last_round = self._rounds + _MOST_RAISES
        for constraint in found.change.constraints:
            looser = suspects.looser(constraint)
            while looser and self._rounds < last_round:
                middle = len(looser) // 2
                trial = self._try(found.change.with_only(looser[middle]))
                if trial and self._has_fixed_all(trial):
                    found, looser = trial, looser[middle + 1 :]
                else:
                    looser = looser[:middle]
        return found

    def _try(self, change: _Change) -> _State | None:
        """Build and probe with a change. None, and no round, if it was tried or cannot be built."""
        key = frozenset(entry for entries in change.added.values() for entry in entries)
        if key in self._seen:
            return None
        self._seen.add(key)
        lock = self._solve(change)
        if isinstance(lock, Failure):
            why = f"{lock.no_wheel} has no wheel." if lock.no_wheel else lock.text.partition("\n")[0][:300]
            self.tried.append(f"{change}: does not resolve. {why}")
            return None
        users = ", ".join(dict.fromkeys(it.user for it in change.constraints))
        progress.say(f"Repair, round {self._rounds + 1}: {change}" + (f", for {users}" if users else ""))
        try:
            checks = self._trial(change.edits(self._spec).applied_to(self._spec), lock)
        except Refused as error:
            self.tried.append(f"{change}: {error.message.splitlines()[0]}")
            return None
        self._rounds += 1
        failed = _failed_imports(checks) or _failed(checks)
        outcome = f"{failed[0].id}: {failed[0].summary.splitlines()[0]}" if failed else "every check passes"
        self.tried.append(f"{change}: {outcome}")
        return _State(change, lock, checks)

    def _solved(self, change: _Change) -> Lock | Failure:
        return self._solver.try_change(change.edits(self._spec), self._first.lock)
