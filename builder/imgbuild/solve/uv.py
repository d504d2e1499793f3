"""Runs uv, which does all the resolving, and reads what it says.

Its messages are English and no interface. They are parsed only here, and pyproject.toml caps its version.
"""

import re
import sys
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.listing import IndexFile
from imgbuild.host.cache import Folder, scratch_dir
from imgbuild.host.credentials import redact
from imgbuild.host.process import run
from imgbuild.lock import Wheel
from imgbuild.solve.index import PackageIndex, best_of
from imgbuild.solve.target import ENDED_PYTHONS, Target
from imgbuild.spec.projects.needs import ANY_PRE_RELEASE

_NAME = r"[a-z0-9][a-z0-9-]*"
_NO_WHEELS = r"ha(?:s|ve) no (?:usable )?wheels"


@dataclass(frozen=True)
class Failure:
    """Why there is no solution. It is empty if the tables alone rule every pairing out."""

    text: str = ""
    """uv's reasoning, or a rule's. It is only ever shown."""
    names: frozenset[str] = frozenset()
    """Every package that it is about is among these."""
    heading: str = ""
    """The cause in one line, where a rule knows it."""
    unknown_package: str = ""
    unknown_release: str = ""
    no_wheel: str = ""
    """The first package that has no wheel where it is wanted."""
    lack_wheels: frozenset[str] = frozenset()
    """All the packages of which some release has none."""
    conflicting: frozenset[str] = frozenset()
    """The packages of which some release has a wheel, and was ruled out by what it requires."""
    newer_python: tuple[str, str] | None = None
    """A release that needs a newer Python, and the range that it needs."""
    is_about_python: bool = False
    is_about_stack: bool = False
    """Whether a wheel was built for another CUDA, cuDNN or framework than the stack has."""

    @property
    def is_missing(self) -> bool:
        return bool(self.unknown_package or self.unknown_release or self.no_wheel)

    def after(self, rule: "Failure") -> "Failure":
        """Put before this failure the rule that led to it."""
        return replace(
            self,
            text=f"{rule.text}\n{self.text}".strip(),
            heading=rule.heading or self.heading,
            names=rule.names | self.names,
            is_about_stack=rule.is_about_stack or self.is_about_stack,
        )


class Unsolvable(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


@dataclass(frozen=True)
class Request:
    requirements: tuple[str, ...]
    constraints: tuple[str, ...] = ()
    local: Mapping[str, Path] = field(default_factory=dict)
    """Wheel files that stand for their packages, whatever the indexes have."""
    preferred: Mapping[str, str] = field(default_factory=dict)
    """Versions to keep unless something conflicts with them."""
    overrides: tuple[str, ...] = ()
    as_of: str | None = None
    undated: tuple[str, ...] = ()
    """The packages that `as_of` does not apply to."""
    tolerated: tuple[str, ...] = ()
    """Releases that may not suit the others, and that nothing better could replace."""
    archives: frozenset[str] = frozenset()
    """The packages whose releases without a wheel may be built from source."""
    no_deps: tuple[str, ...] = ()
    """The packages whose own requirements are left out."""

    def constrained(self, *constraints: str) -> "Request":
        return replace(self, constraints=(*self.constraints, *constraints))

    def tolerating(self, release: str) -> "Request":
        return replace(self, tolerated=(*self.tolerated, release))

    def requiring(self, *requirements: str) -> "Request":
        return replace(self, requirements=(*self.requirements, *requirements))


@dataclass(frozen=True)
class Resolution:
    request: Request
    versions: Mapping[str, Version]
    needed_by: Mapping[str, tuple[str, ...]]
    missing_extras: frozenset[tuple[str, str]] = frozenset()
    sources: frozenset[str] = frozenset()
    """The packages whose release is a source archive on an index."""

    @property
    def pins(self) -> dict[str, str]:
        return {name: str(version) for name, version in self.versions.items()}

    def roots(self, name: str) -> set[str]:
        """Return the package, and everything that needs it at any depth."""
        return reachable([name], self.needed_by)


def reachable(names: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    """Return these names, and all that the edges lead to from them."""
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += edges.get(name, ())
    return found


def removal(name: str) -> str:
    """Spell the override that makes every package do without that one."""
    return f"{name} ; python_version < '0'"


def resolve(request: Request, folders: Iterable[Path], target: Target, index: PackageIndex) -> Resolution:
    """Resolve with the wheels of the indexes and of these folders. uv is never allowed to build."""
    if not request.requirements:
        return Resolution(request, {}, {})
    asked = [*(Requirement(it).name for it in request.requirements), *request.local]
    inputs = {
        "requirements.in": [
            *request.requirements,
            *(f"{name} @ {path.as_uri()}" for name, path in request.local.items()),
        ],
        "constraints.in": request.constraints,
        # An override would remove what is asked for by name too.
        "overrides.in": [it for it in request.overrides if it not in map(removal, asked)],
        "resolved.txt": [f"{name}=={version}" for name, version in request.preferred.items()],
    }
    options = ["--constraints", "constraints.in", "--overrides", "overrides.in", "--annotation-style", "line"]
    options += [f"--find-links={folder.as_uri()}" for folder in folders]
    if request.as_of:
        options += ["--exclude-newer", f"{request.as_of}T23:59:59.999Z"]
    early = (it.removesuffix(ANY_PRE_RELEASE) for it in request.constraints if it.endswith(ANY_PRE_RELEASE))
    options += [f"--prerelease-package={name}=allow" for name in early]
    cutoffs = index.spec.cutoffs | dict.fromkeys(request.undated, "")
    for name, day in cutoffs.items():
        options += [f"--exclude-newer-package={name}={f'{day}T23:59:59.999Z' if day else 'false'}"]
    if request.no_deps:
        # For a file, uv heeds only an entry that has the version.
        own = {name: f'\nversion = "{path.name.split("-")[1]}"' for name, path in request.local.items()}
        inputs["uv.toml"] = [
            f'[[dependency-metadata]]\nname = "{it}"{own.get(it, "")}' for it in request.no_deps
        ]
        options += ["--config-file", "uv.toml"]
    output, warnings = _compile(inputs, "resolved.txt", options, target, index)

    versions, needed_by = {}, {}
    for name, version, notes in re.findall(r"^([a-z0-9-]+)(?:==(\S+)| @ \S+)(.*)", output, re.MULTILINE):
        if not version and name not in request.local:
            text = f"A package requires {name} from an address. List {name} @ ADDRESS in `packages`."
            raise Unsolvable(Failure(text, frozenset([name])))
        versions[name] = Version(version or request.local[name].name.split("-")[1])
        needed_by[name] = notes.partition("# via ")[2].split(", ")
    return Resolution(
        request,
        versions,
        {name: tuple(user for user in users if user in versions) for name, users in needed_by.items()},
        frozenset(re.findall(r"`([a-z0-9-]+)[= ][^`]*` does not have an extra named `([^`]+)`", warnings)),
    )


def choose_files(
    versions: Mapping[str, Version], target: Target, index: PackageIndex
) -> dict[str, IndexFile]:
    """Return the one file of each release that suits the target best.

    uv lists the files, since it has these pages in its cache. Fetching them again takes four times as long.
    """

    def best(wheels: list[IndexFile]) -> IndexFile:
        return best_of(wheels, target) or wheels[0]

    new = {name: version for name, version in versions.items() if (name, version, target) not in index.chosen}
    # uv would download each of these for its hash, and keep none.
    chosen = {name: best(index.wheels(name, new[name])) for name in index.unhashed(new)}
    rest = [f"{name}==={version}" for name, version in new.items() if name not in chosen]
    output = (
        _compile({"requirements.in": rest}, "pylock.toml", ["--no-deps"], target, index)[0] if rest else ""
    )
    for package in tomllib.loads(output).get("packages", []):
        name, file = package["name"], best([_pylock_file(it) for it in package["wheels"]])
        # uv knows these only through the router, or by a path from its own folder.
        if index.is_routed(name) or not file.url.startswith("http"):
            listed = (it for it in index.files(name) if it.filename == file.filename)
            file = next(listed, IndexFile(file.filename, ""))
        chosen[name] = file
    index.chosen.update({(name, new[name], target): file for name, file in chosen.items()})
    return {name: index.chosen[name, version, target] for name, version in versions.items()}


def _pylock_file(entry: Mapping[str, Any]) -> IndexFile:
    url = entry.get("url") or entry["path"]
    return IndexFile(
        entry.get("name") or Path(unquote(urlsplit(url).path)).name,
        url,
        entry.get("hashes", {}).get("sha256", "").lower() or None,
        entry.get("size"),
        uploaded=entry["upload-time"].date() if "upload-time" in entry else None,
    )


def choose_wheels(versions: Mapping[str, Version], target: Target, index: PackageIndex) -> list[Wheel]:
    return [
        Wheel(
            name=name, version=str(versions[name]), filename=file.filename, size=file.size, sha256=file.sha256
        )
        if file.size and file.sha256 and not file.is_flat
        else index.wheel(name, file.filename)
        for name, file in choose_files(versions, target, index).items()
    ]


def _compile(
    inputs: Mapping[str, Sequence[str]], output: str, options: list[str], target: Target, index: PackageIndex
) -> tuple[str, str]:
    """Return uv's output and its warnings. It is asked nothing twice."""
    key = (*((name, *lines) for name, lines in inputs.items()), *options, target)
    if key not in index.answers:
        try:
            index.answers[key] = _run(inputs, output, options, target, index)
        except Unsolvable as error:
            index.answers[key] = error
    if isinstance(answer := index.answers[key], Exception):
        raise answer
    return answer


def _run(
    inputs: Mapping[str, Sequence[str]], output: str, options: list[str], target: Target, index: PackageIndex
) -> tuple[str, str]:
    environment = index.listings.default.uv_environment()
    environment.setdefault("UV_CACHE_DIR", str(Folder.UV.path()))
    command = [find_uv_bin(), "pip", "compile", "requirements.in", "--output-file", output, *options]
    command += ["--python", sys.executable, "--no-python-downloads"]
    command += ["--python-version", ENDED_PYTHONS.get(target.python, target.python)]
    command += ["--python-platform", target.uv_platform, "--only-binary", ":all:"]
    command += ["--no-header", "--color", "never"]
    if index.router:
        command += ["--index", index.router.url, "--index-strategy", "first-index"]
        direct = ",".join(filter(None, [environment.get("no_proxy"), "127.0.0.1"]))
        environment |= {"no_proxy": direct, "NO_PROXY": direct}

    # An offer may have met a fault and gone on. That one explains no later failure.
    known_failures = len(index.router.failures) if index.router else 0
    with scratch_dir() as folder:
        for name, lines in inputs.items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        command += index.listings.default.uv_arguments()
        result = run(command, cwd=folder, env=environment | {"UV_NO_WRAP": "1"})
        answer = (folder / output).read_text(encoding="utf-8") if result.status == 0 else ""
    # A conflict shows, as a rule, halfway through.
    size = answer.count("# via") if answer else max(index.runs, default=0) // 2
    index.runs.append(max(size, len(inputs["requirements.in"])))
    if result.status == 0:
        return answer, result.stderr

    if index.router and (failures := index.router.failures[known_failures:]):
        raise failures[0]
    if match := re.search(r"([\w.]+)-\S+ is missing an upload date", result.stderr):
        undated = canonicalize_name(match[1])
        raise Refused(
            f"`as_of` needs upload times, and the index has none for {undated}",
            f"Pin {undated} with ==, use an index that has them, or use `constraints` instead.",
            origin=index.spec.origin("as_of"),
        )
    text = re.sub(r"(?m)^warning:.*\n", "", redact(result.stderr)).strip()
    if "No solution found" in text and not re.search(r"\b40[13] (Unauthorized|Forbidden)", text):
        raise Unsolvable(_failure(text))
    raise SurroundingsError(
        f"uv could not read the packages' metadata\n{text}",
        "Check the network, and the index, proxy and credentials in your pip or uv configuration.",
    )


def _failure(message: str) -> Failure:
    """Parse uv's reasoning. Its markers go, and so do its hints about flags that our users do not pass."""
    body = re.sub(r"\{[^{}]*\}", "", message.partition("\n")[2])
    lines = (re.sub(r"^\W*(cause: )?", "", line) for line in body.splitlines())
    text = "\n".join(line for line in lines if line and not (line.startswith("hint") and "`--" in line))

    def first(pattern: str) -> Any:
        return next(iter(re.findall(pattern, text)), "")

    return Failure(
        text,
        names=frozenset(re.findall(_NAME, text)),
        unknown_package=first(r"(\S+) was not found in the package registry"),
        unknown_release=first(r"there is no version of (\S+)"),
        no_wheel=first(rf"({_NAME})\S* {_NO_WHEELS}"),
        lack_wheels=frozenset(re.findall(rf"({_NAME})\S*\s+{_NO_WHEELS}", text)),
        conflicting=frozenset(re.findall(rf"(?<![\w-])({_NAME})(?:[\[<>=!~]\S*)?\s+depends? on", text)),
        newer_python=first(r"(\S+) depends on Python(>=[\d.]+)") or None,
        is_about_python=bool(first(r"Python|\bcp3")),
    )
