"""Finds out by solving which fixes a spec can take, and what holds the others back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from imgbuild.advisories.policy import PYPI, OsvPackage, Report, Vulnerability
from imgbuild.advisories.records import public_version
from imgbuild.advisories.scanning import Database, OsvScanner
from imgbuild.context import Context
from imgbuild.errors import ImgbuildError, Refused, SurroundingsError
from imgbuild.host import progress
from imgbuild.lock import Lock, write_lock
from imgbuild.solve.edits import Edits
from imgbuild.solve.pins import lock_status
from imgbuild.solve.solver import Solver
from imgbuild.solve.suggestions import differences, loosened
from imgbuild.solve.update import Outcome, ensure_lock, open_solver, require_writable
from imgbuild.solve.uv import Failure
from imgbuild.spec.finding import is_read_only
from imgbuild.spec.model import Spec

# A fixed release may have advisories of its own.
_MOST_ROUNDS = 4


def with_remedies(report: Report, spec: Spec | None, context: Context) -> Report:
    """Say for each finding what to do. With no spec, only whether a fix exists can be told."""
    lock = None
    # The findings stand without a lock, and without solving.
    with suppress(ImgbuildError):
        lock = lock_status(spec).lock if spec else None
    findings = [it.model_copy(update=_plain_remedy(it, spec, lock)) for it in report.findings]
    if spec and any(_is_for_the_lock(it, lock) for it in findings):
        try:
            if context.offline:
                raise SurroundingsError("solving needs the package index, which --offline forbids")
            lock = ensure_lock(spec, locked=True)
            with progress.step("Solving for the fixes"), open_solver(spec, context) as solver:
                findings = _Fixer(spec, lock, solver).judge(findings)
        except ImgbuildError as error:
            progress.warn(f"cannot tell which fixes {spec.name} can take: {error}")
    return report.model_copy(update={"findings": tuple(findings)})


def upgrade_vulnerable(
    spec: Spec, database: Database | None = None, *, context: Context | None = None
) -> tuple[Outcome, list[Vulnerability]]:
    """Move the lock to the first releases with the fixes that fit. Also return the findings that stay."""
    require_writable(spec)
    context = context or Context()
    before = ensure_lock(spec, context=context)
    with open_solver(spec, context) as solver:
        fixer, scanner = _Fixer(spec, before, solver), OsvScanner(database, context)
        for _ in range(_MOST_ROUNDS):
            start = fixer.lock
            findings, _ = scanner.scan(_locked_packages(start), solver.index)
            left = [it for it in fixer.judge(findings) if not it.fits]
            if fixer.lock == start:
                break
        # The lock must be that of the spec as it is written, which keeps these pins.
        after = solver.try_change(Edits(), fixer.lock) if fixer.lock != before else before
    if isinstance(after, Failure):
        raise Refused(f"{spec.name} no longer resolves: {after.text}", "Run `imgbuild lock` for the reason.")
    if after != before:
        write_lock(spec.lock_path, after)
    return Outcome(after, before), left


def _locked_packages(lock: Lock) -> list[OsvPackage]:
    pins = {pin for stack in lock.platforms.values() for pin in stack.packages.items()}
    return [
        OsvPackage(ecosystem=PYPI, name=name, version=public_version(it) or it) for name, it in sorted(pins)
    ]


def _is_for_the_lock(finding: Vulnerability, lock: Lock | None) -> bool:
    is_locked = bool(lock and _versions(lock, finding.package.name))
    return bool(finding.fixed) and finding.package.ecosystem == PYPI and is_locked


def _plain_remedy(finding: Vulnerability, spec: Spec | None, lock: Lock | None) -> dict[str, object]:
    if finding.is_malware:
        return {"remedy": "Take the package out, and treat every host that ran it as compromised."}
    if not finding.is_fixable:
        return {}
    if spec is None:
        return {
            "remedy": "Its publisher must rebuild it. Scan its spec to learn whether that can take the fix."
        }
    fork = f"Run `imgbuild new NAME --from {spec.typed}`, and work on NAME. " * is_read_only(spec)
    if finding.package.ecosystem == PYPI and lock and not _versions(lock, finding.package.name):
        wanted = f">={finding.fixed}" if finding.fixed else f">{finding.last_affected}"
        step = f"run: [pip install '{finding.package.name}{wanted}']"
        return {"remedy": f"No lock pins it: the os stage or a step installs it. {fork}Add `{step}`."}
    if finding.package.ecosystem == PYPI:
        command = f"imgbuild lock {'NAME' if fork else spec.typed} --upgrade-vulnerable"
        return {"remedy": f"{fork}`{command}` takes the fix, if it fits."}
    if finding.package.family == "Ubuntu" and "esm" in str(finding.fixed):
        return {
            "fits": False,
            "remedy": "Only Ubuntu Pro has the fix. Move to a newer base, or drop the package.",
        }
    installed = finding.package.installed_as
    if pins := [it for it in spec.apt if "=" in it and it.partition("=")[0].partition(":")[0] in installed]:
        held = tuple(f"{spec.origin('apt')} ({pin})" for pin in pins)
        return {
            "fits": False,
            "held_by": held,
            "remedy": f"Drop that version, then run `imgbuild build {spec.typed} --refresh-os`.",
        }
    return {"fits": True, "remedy": f"imgbuild build {spec.typed} --refresh-os"}


class _Fixer:
    """Takes one package's fixes after another, each on top of those before."""

    def __init__(self, spec: Spec, lock: Lock, solver: Solver) -> None:
        self.lock, self._spec, self._written = lock, spec, lock
        self._solver = solver
        self._ranges: list[str] = []

    def judge(self, findings: Sequence[Vulnerability]) -> list[Vulnerability]:
        by_package = defaultdict(list)
        for finding in findings:
            if _is_for_the_lock(finding, self.lock):
                by_package[finding.package.name].append(finding)
        verdicts = {
            id(it): verdict
            for name, group in by_package.items()
            for it, verdict in self._package(name, group)
        }
        return [it.model_copy(update=verdicts.get(id(it))) for it in findings]

    def _package(
        self, name: str, findings: list[Vulnerability]
    ) -> Iterator[tuple[Vulnerability, dict[str, object]]]:
        """Try for all of a package's fixes, then for all but the latest, and so on."""
        typed, waiting = self._spec.typed, []
        versions = _versions(self._written, name) | _versions(self.lock, name)
        for finding in findings:
            if any(map(finding.affects, versions)):
                waiting.append(finding)
            else:
                yield finding, {"fits": True, "remedy": f"imgbuild build {typed}"}
        command = f"imgbuild lock {typed} --upgrade-vulnerable"
        if is_read_only(self._spec):
            command = f"imgbuild new NAME --from {typed} && imgbuild lock NAME --upgrade-vulnerable"
        while waiting and (obstacle := self._take(name, waiting)):
            latest = max(Version(str(it.fixed)) for it in waiting)
            yield from (
                (it, {"fits": False, **obstacle}) for it in waiting if Version(str(it.fixed)) == latest
            )
            waiting = [it for it in waiting if Version(str(it.fixed)) != latest]
        yield from ((it, {"fits": True, "remedy": command}) for it in waiting)

    def _take(self, name: str, findings: Sequence[Vulnerability]) -> dict[str, object] | None:
        """Move to a release that has none of these findings, or else say what stands in the way."""
        spec, locked = self._spec, _versions(self.lock, name)
        if own := next((it for it in spec.packages if it.name == name and (it.wheel or it.address)), None):
            return {
                "held_by": (f"{own.origin} ({own.address or own.requirement})",),
                "remedy": "Name a later release there.",
            }
        least = min(map(Version, locked), default=Version("0"))
        later = [it for it in self._solver.index.releases(name) if it >= least and not it.is_prerelease]
        clear = [it for it in later if not any(finding.affects(str(it)) for finding in findings)]
        if not clear:
            return {"remedy": "The index has no release with the fix."}
        gaps = "".join(f",!={it.public}" for it in later if it > clear[0] and it not in clear)
        allowed, first = f"{name}>={clear[0].public}{gaps}", (name, clear[0])
        if any(finding.affects(it) for finding in findings for it in locked):
            found = self._nearest(Edits(), allowed, first)
            if isinstance(found, Failure):
                return self._obstacle(allowed, first, found)
            self.lock = found
        self._ranges.append(allowed)
        return None

    def _obstacle(self, allowed: str, first: tuple[str, Version], failure: Failure) -> dict[str, object]:
        """Loosen the spec until the fix fits. Pins stay where they can, so what moves is what held it."""
        spec = self._spec
        for edits, lock in loosened(spec, lambda edits: self._nearest(edits, allowed, first)):
            if not (lines := list(differences(spec, edits, lock, spec.platforms[0]))):
                return {"remedy": "It fits only without another package's fix, or a hash that a file lists."}
            instead = ", ".join(dict.fromkeys(it.instead for it in lines))
            return {"held_by": tuple(it.line for it in lines), "remedy": f"This resolves: {instead}"}
        reason = " ".join(failure.text.split())[:300]
        return {"remedy": f"No release with the fix installs beside the other packages: {reason}"}

    def _nearest(self, edits: Edits, allowed: str, first: tuple[str, Version]) -> Lock | Failure:
        """Solve within a range, and at its first release if that resolves too."""

        def attempt(constraint: str) -> Lock | Failure:
            constrained = replace(edits, constraints=[*self._ranges, constraint])
            return self._solver.try_change(constrained, self.lock)

        # The range goes first, since an exact pin would pass `as_of` by.
        found, (name, version) = attempt(allowed), first
        if isinstance(found, Failure) or _versions(found, name) == {str(version)}:
            return found
        nearest = attempt(f"{name}=={version.public}")
        return nearest if isinstance(nearest, Lock) else found


def _versions(lock: Lock, name: str) -> set[str]:
    return {stack.packages[name] for stack in lock.platforms.values() if name in stack.packages}
