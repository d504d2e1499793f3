"""The rounds of a repair: hold packages back, build, probe, and keep only the holds that help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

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
from imgbuild.solve.index.packages import PackageIndex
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

    def to_json(self) -> dict[str, object]:
        return self.built.to_json() | {"repair": {"constraints": self.constraints, "tried": self.tried}}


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
    first = build_image(spec, engine, options)
    if not _failed_imports(first):
        return Repaired(first)
    rounds = _Rounds(first, engine, options)
    found = rounds.search()
    if found is None:
        return Repaired(first, tried=tuple(rounds.tried or ["no package in the traceback can be held back"]))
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


@dataclass
class _Rounds:
    first: Built
    engine: Engine | EngineSource
    options: Options
    tried: list[str] = field(default_factory=list)
    left: int = MOST_ROUNDS
    _seen: set[frozenset[str]] = field(default_factory=set)

    def search(self) -> _State | None:
        state, index = _State((), self.first), PackageIndex(self.first.recipe.spec)
        while self.left:
            recipe, failures = state.built.recipe, _failed_imports(state.built)
            suspects = Suspects(index, recipe.lock, recipe.platform)
            attempts = (
                self._try(state, holds) for holds in self._candidates(suspects, list(failures.values()))
            )
            trial = next(filter(None, attempts), None)
            if trial is None:
                return None
            after = _failed_imports(trial.built)
            if not self._is_worse(trial) and not after:
                return self._fewer(state, trial)
            # A hold that leaves the same error did nothing. One that gives a new error mended the first.
            if not set(map(_error, failures.values())) <= set(map(_error, after.values())):
                state = trial if after and not self._is_worse(trial) else state
        return None

    def _is_worse(self, trial: _State) -> bool:
        before = {check.id for check in _failed(self.first)}
        return any(
            it.id not in before and it.id not in _failed_imports(trial.built) for it in _failed(trial.built)
        )

    def _candidates(self, suspects: Suspects, failures: Sequence[Check]) -> Iterator[list[Hold]]:
        """Yield sets of holds from narrow to wide. The last round is kept for the widest."""
        chains = [(check.id.partition(".")[2], *check.involved) for check in failures]
        chains = [tuple(dict.fromkeys(chain)) for chain in chains]
        if self.left > 1:
            narrow = [suspects.in_traceback(chain) for chain in chains]
            for rank in range(2):
                yield [holds[rank] for holds in narrow if rank < len(holds)]
        for indirect in (False, True) if self.left > 1 else (True, False):
            yield [hold for chain in chains for hold in suspects.dependencies(chain, indirect=indirect)]
        yield [hold for chain in chains for hold in suspects.in_traceback(chain)[:1]]

    def _fewer(self, before: _State, found: _State) -> _State:
        """Spend the rounds that are left on halving the last round's holds."""
        needed, new = before, [hold for hold in found.holds if hold not in before.holds]
        while self.left and len(new) > 1:
            halves = new[: len(new) // 2], new[len(new) // 2 :]
            for half in halves:
                trial = self._try(needed, half) if self.left else None
                if trial and not _failed_imports(trial.built) and not self._is_worse(trial):
                    found, new = trial, half
                    break
            else:
                break
        return found

    def _try(self, state: _State, new: Sequence[Hold]) -> _State | None:
        """Build and probe with more holds. None, at no cost, if they were tried or do not resolve."""
        lowest = {hold.name: hold for hold in sorted(new, key=lambda hold: hold.version, reverse=True)}
        added = [hold for hold in dict.fromkeys(new) if lowest[hold.name] == hold]
        holds = (*(hold for hold in state.holds if hold.name not in lowest), *added)
        key = frozenset(hold.constraint for hold in holds)
        if not added or key in self._seen:
            return None
        self._seen.add(key)
        solved = self._solve(holds)
        if solved is None and len(added) > 1:
            # A hold that contradicts another package's requirement must not spoil the rest.
            holds = state.holds
            for hold in added:
                more = (*(it for it in holds if it.name != hold.name), hold)
                if attempt := self._solve(more):
                    holds, solved = more, attempt
        if solved is None:
            self.tried.append(f"{_listed(holds if holds != state.holds else added)}: does not resolve")
            return None
        self.left -= 1
        reasons = ", ".join(dict.fromkeys(hold.user for hold in holds))
        progress.say(
            f"Repair, round {MOST_ROUNDS - self.left}: {_listed(holds)}, as in the days of {reasons}"
        )
        try:
            built = build_trial(*solved, self.engine, self.options)
        except Refused as error:
            self.tried.append(f"{_listed(holds)}: {error.message.splitlines()[0]}")
            return _State(holds, state.built)
        failed = [*_failed_imports(built).values(), *_failed(built)]
        outcome = f"{failed[0].id}: {failed[0].summary.splitlines()[0]}" if failed else "every check passes"
        self.tried.append(f"{_listed(holds)}: {outcome}")
        return _State(holds, built)

    def _solve(self, holds: Sequence[Hold]) -> tuple[Spec, Lock] | None:
        recipe = self.first.recipe
        spec = with_holds(recipe.spec, [hold.constraint for hold in holds])
        lock = solve_again(spec, recipe.lock)
        return (spec, lock) if lock else None


def _listed(holds: Sequence[Hold]) -> str:
    return ", ".join(hold.constraint for hold in holds)
