"""Keeps the lock beside a spec up to date.

Only this file of the solver knows how images are made. It finds the base, and hands the rest a function that
describes a source.
"""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name

from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.fetch.evidence import Contents
from imgbuild.fetch.models import lock_models
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.files import Json
from imgbuild.image.apt_names import check_apt, named_in_archive
from imgbuild.image.assembly import description_of
from imgbuild.image.base import check_support, resolve_base
from imgbuild.image.builders import SourceBuild
from imgbuild.lock import (
    Base,
    Change,
    Lock,
    Source,
    Stack,
    existing_lock,
    lock_changes,
    published_lock,
    write_lock,
)
from imgbuild.solve.held_back import HeldBack
from imgbuild.solve.index import open_index
from imgbuild.solve.inherited import ReplacesTheStack, unpinned
from imgbuild.solve.pins import WORDS, Start, Status, Upgrade, lock_status, stale_project, wheels_named
from imgbuild.solve.planning import StandIns
from imgbuild.solve.solver import Solved, Solver
from imgbuild.solve.uv import Unsolvable
from imgbuild.spec.finding import is_read_only
from imgbuild.spec.model import Spec


@dataclass(frozen=True)
class Outcome:
    lock: Lock
    previous: Lock | None
    holds: tuple[HeldBack, ...] = ()
    notices: tuple[str, ...] = ()
    contents: tuple[Contents, ...] = ()

    @property
    def state(self) -> str:
        return (
            "written" if self.previous is None else "unchanged" if self.previous == self.lock else "updated"
        )

    @property
    def changes(self) -> list[Change]:
        return lock_changes(self.previous, self.lock) if self.previous else []


def ensure_lock(
    spec: Spec, *, locked: bool = False, offline: bool = False, context: Context | None = None
) -> Lock:
    """Return the spec's lock, which is written if it is missing and updated if the spec was edited.

    A fork's pins never follow its parent's here. That takes `update_lock`. An engine is asked for only
    if a source's metadata is not static.
    """
    if spec.stale_lock:
        raise stale_project(spec.stale_lock)
    context, status = context or Context(), lock_status(spec)
    command = f"`imgbuild lock {_argument(spec)}`"
    if status.lock and status.state in ("current", "parent-moved"):
        if status.state == "parent-moved":
            progress.warn(f"the parent of {spec.name} moved. Its own lock is kept until you run {command}.")
        return status.lock
    if locked or status.shipped_spec_changed:
        raise Refused(str(status), f"Run {command}, and review the change.")
    if offline or context.offline:
        raise SurroundingsError(f"{status.summary}, and locking needs the network", f"Run {command} first.")

    outcome = _relock(spec, context, status, Upgrade(), follow_parent=status.lock is None)
    progress.say(f"{'Updated' if status.lock else 'Wrote'} {spec.lock_path}")
    for change in outcome.changes:
        progress.say(f"  {change}")
    return outcome.lock


def update_lock(spec: Spec, upgrade: Upgrade, context: Context) -> Outcome:
    """Update a lock as `imgbuild lock` does: take the parent's present pins, and upgrade what is named."""
    if spec.stale_lock:
        raise stale_project(spec.stale_lock)
    status = lock_status(spec)
    moves_a_model = any(upgrade.frees_model(*it) for it in spec.models.items())
    if status.lock and status.state == "current" and not (upgrade.touches(status.lock) or moves_a_model):
        check_apt(spec, context)
        return Outcome(status.lock, status.lock)
    return _relock(spec, context, status, upgrade, follow_parent=True)


@contextmanager
def open_solver(spec: Spec, context: Context, start: Start | None = None) -> Iterator[Solver]:
    """Make the solver of a spec. With no `start`, it starts from the spec's own lock and its parent's."""
    start = start or Start(lock_status(spec).lock, parent_lock(spec, context), follow_parent=False)
    base = _base(spec, start, context)

    def describe(
        source: Source, platform: str, stack: Stack, stand_ins: StandIns | None, is_last_try: bool
    ) -> Json:
        build = SourceBuild(source, spec, base, platform, stack, stand_ins)
        return description_of(build, context, is_last_try)

    with open_index(spec, context.indexes) as index, scratch_dir() as folder:
        yield Solver(spec, base, start, index, folder, describe, partial(named_in_archive, base, context))


def solve_spec(spec: Spec, context: Context, start: Start, *, explain: bool = True) -> Outcome:
    """Solve a spec, and write nothing.

    Without `explain` the notices are only returned, and Unsolvable takes the place of a refusal.
    """

    def solve(spec: Spec, *, explain: bool) -> Solved:
        with open_solver(spec, context, start) as solver:
            return solver.solve(explain=explain)

    try:
        lock, holds, notices, contents = solve(spec, explain=explain and not spec.published)
    except Unsolvable:
        if not explain:
            raise
        try:
            with suppress(Unsolvable):
                solve(unpinned(spec), explain=False)
        except ReplacesTheStack as replaced:
            try:
                solve(spec, explain=True)
            except Refused as why:
                cause = f"{replaced.cause}\nThe reason: {why.cause}"
                raise Refused(cause, f"{replaced.remedy}\n{why.remedy}", origin=why.origin) from None
        lock, holds, notices, contents = solve(spec, explain=True)
    for notice in notices if explain else ():
        progress.warn(notice)
    return Outcome(lock, start.previous, holds, notices, contents)


def update_locks(specs: Sequence[Spec], upgrade: Upgrade, context: Context) -> Iterator[tuple[Spec, Outcome]]:
    """Update several locks.

    Parents go first. One refusal does not stop the rest: all are raised together at the end.
    """
    _check_names(specs, upgrade)
    refusals = []
    for spec in _parents_first(specs):
        try:
            yield spec, update_lock(spec, upgrade, context)
        except Refused as error:
            refusals.append(error)
    if refusals:
        raise refusals[0] if len(refusals) == 1 else Refused("\n\n".join(map(str, refusals)))


def _parents_first(specs: Sequence[Spec]) -> list[Spec]:
    chosen = {spec.path: spec for spec in specs}
    paths = dict.fromkeys(it.path for spec in specs for it in (*reversed(spec.ancestors), spec))
    return [chosen[path] for path in paths if path in chosen]


def _check_names(specs: Sequence[Spec], upgrade: Upgrade) -> None:
    models = {
        it.lower() for spec in specs for name, each in spec.models.items() for it in (name, each.location)
    }
    words = [word for word in upgrade.packages if word.lower() not in models]
    for word in words:
        if not re.fullmatch(r"[\w./-]+", word):
            raise BadInput(
                f"--upgrade-package takes a name, not {word!r}", "A version range goes in the spec."
            )
    locks = [existing_lock(spec) for spec in specs] if upgrade.packages else []
    known = {*WORDS, *(package.name for spec in specs for package in spec.packages)}
    for stack in (stack for lock in filter(None, locks) for stack in lock.platforms.values()):
        conda = (name for package in stack.conda_env for name in (package.name, *dict(package.provides)))
        known |= {*stack.packages, *map(canonicalize_name, conda)}
    for word in words:
        if all(locks) and not wheels_named(word) & known:
            close = difflib.get_close_matches(word, known | models, n=1)
            raise BadInput(
                f"there is no {word} to upgrade in {specs[0].name if len(specs) == 1 else 'these images'}",
                f"Did you mean {close[0]}?" if close else "`imgbuild show SPEC` lists an image's packages.",
            )


def require_writable(spec: Spec) -> None:
    if is_read_only(spec):
        raise BadInput(
            f"{spec.name} is in the installed catalog, which is read-only",
            f"To change a pin, fork it: `imgbuild new NAME --from {spec.name}`.",
        )


def _relock(
    spec: Spec, context: Context, status: Status, upgrade: Upgrade, *, follow_parent: bool
) -> Outcome:
    require_writable(spec)
    check_apt(spec, context)
    # A published parent is in the image as it is, so its pins always lead.
    start = Start(status.lock, parent_lock(spec, context), upgrade, follow_parent or bool(spec.published))
    with progress.step(f"Locking {spec.name}"):
        start = replace(start, models=lock_models(spec, start.pinned_model, lambda: context.indexes))
        if (
            status.lock
            and (status.only_models or status.state == "current")
            and not upgrade.touches(status.lock)
        ):
            outcome = Outcome(start.finished(spec, status.lock), status.lock)
        else:
            outcome = solve_spec(spec, context, start)
    if outcome.lock != status.lock:
        write_lock(spec.lock_path, outcome.lock)
    return outcome


def _base(spec: Spec, start: Start, context: Context) -> Base:
    if spec.published:
        return published_lock(spec.published).base
    pinned = start.pinned_base(spec.base)
    try:
        if pinned and not (start.upgrade.everything or start.upgrade.names("base")):
            check_support(pinned, context.settings)
            return pinned
        base = resolve_base(spec.base, spec.all_platforms, context)
    except Refused as error:
        raise Refused(error.cause, error.remedy, origin=spec.origin("base")) from None
    if pinned and not base.digest:
        progress.warn(f"no registry gave a digest for {spec.base}, so its pin stays")
        return pinned
    return base


def parent_lock(spec: Spec, context: Context) -> Lock | None:
    published = published_lock(spec.published) if spec.published else None
    if spec.parent is None:
        return published
    status = lock_status(spec.parent)
    if status.lock and spec.published and status.lock.built_on != spec.published.pin:
        return published  # The fork has yet to follow its parent to another release.
    if status.state in ("current", "parent-moved"):
        return status.lock
    try:
        return ensure_lock(spec.parent, context=context)
    except Refused:
        if status.shipped_spec_changed:
            raise
        return status.lock  # The fork may override whatever keeps its parent from resolving.


def _argument(spec: Spec) -> str:
    return str(spec.path.relative_to(Path.cwd()) if spec.path.is_relative_to(Path.cwd()) else spec.path)
