"""The smallest changes with which a spec resolves. Each one is found by locking the changed spec."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.check.nvidia import driver_suffices
from imgbuild.fetch.digest import named_libraries
from imgbuild.fetch.rules import PROJECTS, RENAMED, followers, is_framework
from imgbuild.host import progress
from imgbuild.lock import Lock, Stack
from imgbuild.solve.bundled import Bundle
from imgbuild.solve.edits import Edits, TryChange
from imgbuild.solve.problem import Problem
from imgbuild.solve.search import PYTHONS, is_a_year_older
from imgbuild.solve.target import Target, minor_of, starts_with
from imgbuild.solve.uv import Failure
from imgbuild.spec.model import Spec

_MOST_SERIES = 8
"""Of a package that the tables do not know. Each costs a resolution."""
_MOST_PYTHONS = 3
_MOST_WORK = 3000
"""As `PackageIndex.work` counts it: some 20 resolutions of a large project, or 100 of a small one."""
_STACK: dict[str, Any] = {"cuda": None, "cudnn": None}
_HOST: dict[str, Any] = {"gpus": (), "driver": None}
_GIVEN_UP: tuple[dict[str, Any], ...] = (
    {"as_of": None},
    _STACK,
    _HOST,
    {"optional_platforms": ()},
    {"as_of": None, **_STACK, **_HOST},
    {"as_of": None, **_STACK, "python": None},
)
"""The keys to do without, in turn, once the packages' ranges are gone."""


class Difference(NamedTuple):
    """A line of a spec that a lock is at odds with."""

    line: str
    """Where it is, and what it says."""
    instead: str
    name: str
    """The package or the key."""
    value: Any
    """The range or the key's value that agrees with the lock."""


def loosened(spec: Spec, try_change: TryChange) -> Iterator[tuple[Edits, Lock]]:
    """Give up more and more of a spec, and yield what resolves. Pins stay where they can."""
    unpinned = {package.name: "" for package in spec.packages}
    # An override may be all that lets the rest resolve.
    for overrides in dict.fromkeys((spec.overrides, ())):
        for keys in ({}, *(it for it in _GIVEN_UP if any(getattr(spec, key) for key in it))):
            edits = Edits(unpinned, keys={"constraints": (), "overrides": overrides, **keys})
            if isinstance(lock := try_change(edits), Lock):
                yield edits, lock


def differences(spec: Spec, edits: Edits, lock: Lock, platform: str) -> Iterator[Difference]:
    """Of what the edits set free, yield only what ended up outside the spec."""
    stack = _stack(lock, platform)
    target = Target(platform, Version(lock.base.glibc), stack.python)
    for key in ("packages", "constraints", "overrides"):
        for entry in target.applicable(getattr(spec, key)):
            requirement, version = Requirement(entry.requirement), stack.packages.get(entry.name)
            is_free = entry.name in edits.ranges if key == "packages" else key in edits.keys
            if not is_free or not version or entry.wheel or entry.address:
                continue
            if not requirement.specifier.contains(version, prereleases=True):
                extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
                instead = f"{entry.name}{extras}=={version}" + (f" in {key}" if key != "packages" else "")
                yield Difference(f"{entry.origin} ({entry.requirement})", instead, entry.name, f"=={version}")
    for key in edits.keys:
        if key == "python" and edits.keys[key] and not spec.python:
            yield Difference(key, f"python: {stack.python}", key, stack.python)
        elif key not in ("constraints", "overrides", "libraries") and getattr(spec, key):
            value = _agreeing(spec, key, stack) if key in (*_STACK, "driver", "python") else edits.keys[key]
            if value != getattr(spec, key):
                instead = f"{key}: {value}" if value else f"no `{key}`"
                yield Difference(f"{spec.origin(key)} ({spec.setting(key)})", instead, key, value)


def _stack(lock: Lock, platform: str) -> Stack:
    return lock.platforms.get(platform) or next(iter(lock.platforms.values()))


def _agreeing(spec: Spec, key: str, stack: Stack) -> str | None:
    """Return the key's own value if it agrees with the stack, or else the plainest one that does."""
    typed: str = getattr(spec, key)
    if key == "driver":
        floors = [stack.driver, *([stack.ptx_driver] if spec.gpus and stack.ptx_driver else [])]
        return next((str(Version(it).major) for it in floors if not driver_suffices(typed, it)), typed)
    if (locked := getattr(stack, key)) is None or (typed != "none" and starts_with(Version(locked), typed)):
        return typed
    if key != "cudnn":
        return str(minor_of(locked))
    major = str(Version(locked).major)
    return str(locked) if typed.partition(".")[0] == major else major


def suggest(
    problem: Problem, suspects: Sequence[str], python_matters: bool, bundle: Bundle | None = None
) -> list[str]:
    """List the offers. The likeliest are tried first, and once there is one, only so much work is done."""
    spec, trials = problem.spec, _Trials(problem, suspects)
    keys = [key for key in (*_STACK, "driver") if getattr(spec, key)]
    stack_keys = [key for key in keys if key in _STACK]
    frameworks = [name for name in problem.requirements if is_framework(name) and name in problem.direct]

    if bundle and (near := list(trials.around(bundle))):
        return _spelt(problem, near)

    jobs = [side(name) for name in suspects for side in (trials.renamed, trials.below, trials.above)]
    jobs += [trials.freeing([key]) for key in keys]
    jobs += [trials.freeing(stack_keys)] if len(stack_keys) > 1 else []
    limits = [trials.without(key) for key in ("constraints", "overrides", "as_of") if getattr(spec, key)]
    # Of a project's lock, one pin is the likeliest fault.
    jobs = [*jobs, *limits] if all(it.is_direct for it in spec.constraints) else [*limits, *jobs]
    jobs += [trials.python()] if python_matters else []
    found = [offer for job in jobs for offer in trials.while_affordable(job)]

    # A driver is seldom the user's to change, so a stack that it runs is offered too.
    tied = list(dict.fromkeys([*suspects, *frameworks]))
    for together in (suspects, [*suspects, *stack_keys], [*tied, *stack_keys]):
        if all(it.name == "driver" for offer in found for it in offer):
            found += trials.freeing(together)
    found = found or list(trials.freeing([*tied, *keys])) or list(trials.loosest())
    return _spelt(problem, found)


def _spelt(problem: Problem, found: list["Offer"]) -> list[str]:
    offers = [dict.fromkeys(it.instead for it in offer) for offer in found]
    if problem.spec.python not in (None, problem.target.python):
        # The spec's is too old, and these were tried on the oldest that there is.
        for offer in offers:
            if not any(line.startswith("python: ") for line in offer):
                offer[f"python: {problem.target.python}"] = None
    # An offer that has another within it is not the nearest.
    nearest = (it for it in offers if not any(other.keys() < it.keys() for other in offers))
    return list(dict.fromkeys(" and ".join(it) for it in nearest))


Offer = list[Difference]


def _moving(name: str, specifier: str, staying: Sequence[str]) -> Edits:
    """Give a package another range. Those that follow it move too, as torchvision does with torch."""
    return Edits({name: specifier, **{other: "" for other in followers(name) if other not in staying}})


class _Trials:
    def __init__(self, problem: Problem, suspects: Sequence[str]) -> None:
        self._problem, self._spec, self._suspects = problem, problem.spec, suspects
        self._first_work, self._has_offer = problem.index.work, False

    def _is_spent(self) -> bool:
        return self._problem.index.work - self._first_work > _MOST_WORK * (1 if self._has_offer else 2)

    def while_affordable(self, job: Iterator[Offer]) -> Iterator[Offer]:
        while not self._is_spent() and (offer := next(job, None)):
            self._has_offer = True
            yield offer

    def renamed(self, name: str) -> Iterator[Offer]:
        """Suggest the name that has the wheels, for one such as `pytorch`."""
        for other in RENAMED.get(name, ()):
            if self._try(Edits(packages=[other], without=[name])):
                yield [Difference(name, f"{other} in place of {name}", name, other)]
                return

    def below(self, name: str) -> Iterator[Offer]:
        """Suggest the newest release under the spec's range."""
        first, _ = self._range(name)
        if older := [version for version in self._problem.versions(name) if first and version < first]:
            edits = replace(_moving(name, f"<={older[-1]}", self._suspects), raising=name)
            yield from self._offer(edits, self._try(edits))

    def above(self, name: str) -> Iterator[Offer]:
        """Suggest the newest patch of the first series over the spec's range that resolves."""
        _, last = self._range(name)
        newer = [version for version in self._problem.versions(name) if last and version > last]
        if not newer:
            return
        # A follower that is a suspect too has offers of its own, so it moves only if nothing else helps.
        for staying in dict.fromkeys([tuple(self._suspects), *([] if self._has_offer else [()])]):
            if best := self._try(edits := _moving(name, f">={newer[0]}", staying)):
                break
        if not best:
            return
        newest = self._version(best, name).release[:2]
        series = list(dict.fromkeys(each.release[:2] for each in newer if each.release[:2] < newest))
        nearer = (
            self._try(_moving(name, f">={newer[0]},=={'.'.join(map(str, each))}.*", staying))
            for each in (series if name in PROJECTS else series[:_MOST_SERIES])
            if not self._is_spent()
        )
        yield from self._offer(edits, next(filter(None, nearer), best))

    def _range(self, name: str) -> tuple[Version | None, Version | None]:
        """Return the ends of what the spec admits, or what it typed if the index has no such release."""
        specifiers = (each for each in self._problem.requirements[name].specifier if each.operator != "===")
        typed = sorted(Version(each.version.removesuffix(".*")) for each in specifiers)
        versions = self._problem.wanted_versions(name) or typed
        return (versions[0], versions[-1]) if versions else (None, None)

    def freeing(self, names: Sequence[str]) -> Iterator[Offer]:
        """Suggest what resolves with these packages given no range, and these keys left out."""
        keys: dict[str, object] = {key: None for key in (*_STACK, "driver") if key in names}
        if "cudnn" in keys and self._spec.cudnn != "none":
            # Another cuDNN is a nearer change than none.
            keys["libraries"] = (*named_libraries(self._spec), "cudnn")
        if names:
            edits = Edits({name: "" for name in names if name not in keys}, keys=keys)
            yield from self._offer(edits, self._try(edits))

    def around(self, bundle: Bundle) -> Iterator[Offer]:
        """Suggest that torch with the CUDA inside it, and the first torch that takes NVIDIA's wheels."""
        problem = self._problem
        yield from self._on_its_python(bundle.torch, Edits(keys=_STACK))
        later = (it for it in problem.versions("torch") if it > bundle.torch)
        series = {it.release[:2]: it for it in later}
        for torch in (it for it in series.values() if not Bundle.of(problem, it)):
            ranges = dict.fromkeys(problem.requirements, "") | {"torch": f"=={torch}"}
            if offers := list(self._on_its_python(torch, Edits(ranges, [f"torch=={torch}"], _STACK))):
                yield from offers
                return

    def _on_its_python(self, torch: Version, edits: Edits) -> Iterator[Offer]:
        """Try a change on the nearest Pythons for which that torch has a wheel."""
        index, target = self._problem.index, self._problem.target
        usable = (it for it in self._pythons() if index.best_file("torch", torch, replace(target, python=it)))
        for python in islice(usable, _MOST_PYTHONS):
            moved = (
                edits if python == target.python else replace(edits, keys={**edits.keys, "python": python})
            )
            if not self._is_spent() and (offers := list(self._offer(moved, self._try(moved)))):
                yield from offers
                return

    def _pythons(self) -> list[str]:
        own = Version(self._problem.target.python).minor
        return sorted(PYTHONS, key=lambda each: abs(Version(each).minor - own))

    def loosest(self) -> Iterator[Offer]:
        """The last resort, which has an allowance of its own."""
        index = self._problem.index
        limit = index.work + _MOST_WORK

        def try_change(edits: Edits) -> Lock | Failure:
            return self._problem.try_change(edits) if index.work <= limit else Failure()

        for edits, lock in loosened(self._spec, try_change):
            if offers := list(self._offer(edits, lock)):
                yield from offers
                return

    def python(self) -> Iterator[Offer]:
        for python in self._pythons()[1:]:
            found = None if self._is_spent() else self._try(Edits(keys={"python": python}))
            if found and not self._reaches_far_back(found):
                yield [Difference("python", f"python: {python}", "python", python)]
                return

    def _reaches_far_back(self, found: Lock) -> bool:
        """Tell whether a package that the spec leaves open resolves only to a release from years ago."""
        problem, locked = self._problem, _stack(found, self._problem.target.platform).packages
        return any(
            is_a_year_older(problem, name, Version(locked[name]), release)
            for name in self._suspects
            if name in locked
            for release in problem.index.releases(name)
            if release in problem.requirements[name].specifier
            if not release.is_prerelease and problem.existed(name, release)
        )

    def without(self, key: str) -> Iterator[Offer]:
        """Suggest dropping `as_of`, or one entry of `constraints` or `overrides`."""

        def resolves(value: object) -> bool:
            return self._try(Edits(keys={key: value})) is not None

        if key == "as_of":
            yield from [[Difference(key, "no as_of, or a later day", key, None)]] if resolves(None) else []
        elif lock := self._try(edits := Edits(keys={key: ()})):
            entries = getattr(self._spec, key)
            moved = {it.name for it in differences(self._spec, edits, lock, self._problem.target.platform)}
            suspects = [it for it in entries if it.name in moved] or entries
            if not all(it.is_direct for it in suspects):  # A project's lock has them.
                yield from self._offer(edits, lock)
                return
            for entry in suspects[:_MOST_SERIES]:
                if len(entries) == 1 or resolves(tuple(it for it in entries if it is not entry)):
                    yield [Difference(key, f"no {entry.requirement} in {key}", entry.name, None)]

    def _try(self, edits: Edits) -> Lock | None:
        tried = [*(name + it for name, it in edits.ranges.items() if it), *edits.keys, *edits.ranges]
        progress.doing(f"looking for a change that resolves: {next(iter(tried), 'another name')}")
        if edits.ranges:
            # What a project's lock only brought along moves when the project is locked again.
            brought = dict.fromkeys(self._problem.requirements.keys() - self._problem.direct, "")
            own = tuple(it for it in edits.keys.get("constraints", self._spec.constraints) if it.is_direct)
            edits = replace(
                edits, ranges={**brought, **edits.ranges}, keys={**edits.keys, "constraints": own}
            )
        found = self._problem.try_change(edits)
        return found if isinstance(found, Lock) else None

    def _version(self, lock: Lock, name: str) -> Version:
        return Version(_stack(lock, self._problem.target.platform).packages.get(name, "0"))

    def _offer(self, edits: Edits, lock: Lock | None) -> Iterator[Offer]:
        """Turn a lock into lines. Where the trial left a key out, they are locked again as printed."""
        offer = list(differences(self._spec, edits, lock, self._problem.target.platform)) if lock else []
        if offer and edits.keys and not self._try(self._as_printed(offer, edits)):
            return
        if offer:
            yield offer

    def _as_printed(self, offer: Offer, edits: Edits) -> Edits:
        keys = {it.name: it.value for it in offer if it.name in edits.keys}
        ranges = {it.name: it.value for it in offer if it.name not in keys}
        for key in ("constraints", "overrides"):
            keys[key] = tuple(
                replace(it, requirement=it.name + ranges[it.name]) if it.name in ranges else it
                for it in getattr(self._spec, key)
            )
        return Edits(ranges, keys=keys)
