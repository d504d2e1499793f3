"""The rounds of a repair: hold packages back, build, probe, and keep only the holds that help."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from imgbuild import progress
from imgbuild.build import Built, Options, build_image
from imgbuild.build.pipeline import build_trial
from imgbuild.engine import Engine
from imgbuild.engine.discovery import EngineSource
from imgbuild.errors import BadInput, Refused
from imgbuild.lock.model import Lock
from imgbuild.probe.model import Check
from imgbuild.repair.saving import save_repair, with_holds
from imgbuild.repair.suspects import Hold, Suspects
from imgbuild.solve.index import uv_messages
from imgbuild.solve.index.packages import PackageIndex
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.locks.update import solve_again
from imgbuild.spec import is_read_only
from imgbuild.spec.model import Spec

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


def repair_image(spec: Spec, engine: Engine | EngineSource, options: Options | None = None) -> Repaired:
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
    engine = engine if isinstance(engine, EngineSource) else EngineSource(engine=engine)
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
    def __init__(self, first: Built, engine: EngineSource, options: Options) -> None:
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
            name = uv_messages.package_without_wheels(str(failure))
            return f"{name} has no wheel." if name else str(failure).partition("\n")[0][:300]
