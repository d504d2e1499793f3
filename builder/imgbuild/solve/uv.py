"""Runs uv, which does all the resolving."""

import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
from imgbuild.lock import Wheel
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.target import Target

# Reads uv's messages, which are English and no interface. pyproject.toml caps uv's version for this.


def missing_extras(warnings: str) -> frozenset[tuple[str, str]]:
    """List each package and extra that was asked for and does not exist."""
    return frozenset(re.findall(r"`([a-z0-9-]+)[= ][^`]*` does not have an extra named `([^`]+)`", warnings))


def without_warnings(text: str) -> str:
    return re.sub(r"(?m)^warning:.*\n", "", text).strip()


def is_conflict(text: str) -> bool:
    """Tell whether uv failed because nothing fits, and not because an index could not be read."""
    return "No solution found" in text and not re.search(r"\b40[13] (Unauthorized|Forbidden)", text)


def reasoning(text: str) -> str:
    """Extract uv's reasoning, without its markers, or hints about flags that our users do not pass."""
    text = re.sub(r"\{[^{}]*\}", "", text.partition("\n")[2])
    lines = (re.sub(r"^\W*(cause: )?", "", line) for line in text.splitlines())
    return "\n".join(line for line in lines if line and not (line.startswith("hint") and "`--" in line))


def unknown_package(reasons: str) -> str | None:
    return _first(r"(\S+) was not found in the package registry", reasons)


def unknown_release(reasons: str) -> str | None:
    return _first(r"there is no version of (\S+)", reasons)


def package_without_wheels(reasons: str) -> str | None:
    return _first(r"([a-z0-9-]+)\S* ha(?:s|ve) no (?:usable )?wheels", reasons)


def packages_without_wheels(reasons: str) -> set[str]:
    return set(re.findall(r"([a-z0-9][a-z0-9-]*)\S*\s+ha(?:s|ve) no (?:usable )?wheels", reasons))


def tried_wheels_of(name: str, reasons: str) -> bool:
    """Tell whether some of a package's releases had a wheel, and were ruled out by what they require."""
    return re.search(rf"(?<![\w-]){re.escape(name)}([\[<>=!~]\S*)?\s+depends? on", reasons) is not None


def package_without_dates(messages: str) -> str | None:
    filename = _first(r"([\w.]+)-\S+ is missing an upload date", messages)
    return filename and canonicalize_name(filename)


def python_requirement(reasons: str) -> tuple[str, str] | None:
    """Find a release that needs a newer Python, and the range that it needs."""
    match = re.search(r"(\S+) depends on Python(>=[\d.]+)", reasons)
    return (match[1], match[2]) if match else None


def mentions_python(reasons: str) -> bool:
    return re.search(r"Python|\bcp3", reasons) is not None


def _first(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


class Unsolvable(Exception):
    """There is no solution. The text is uv's reasoning, or a rule's."""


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
    """Releases that may not suit the locked torch, and that nothing better could replace."""
    archives: frozenset[str] = frozenset()
    """The packages whose releases without a wheel may be built from source."""


@dataclass(frozen=True)
class Resolution:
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
        found, queue = set(), [name]
        while queue:
            if (current := queue.pop()) not in found:
                found.add(current)
                queue += self.needed_by.get(current, ())
        return found


def removal(name: str) -> str:
    """Spell the override that makes every package do without that one."""
    return f"{name} ; python_version < '0'"


def resolve(request: Request, target: Target, index: PackageIndex) -> Resolution:
    if request.archives:
        return index.archives.resolve(request, target)
    return resolve_among(request, (), target, index)


def resolve_among(
    request: Request, folders: Iterable[Path], target: Target, index: PackageIndex
) -> Resolution:
    """Resolve with the wheels of the indexes and of these folders. uv is never allowed to build."""
    if not request.requirements:
        return Resolution({}, {})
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
        options += [f"--exclude-newer-package={name}=false" for name in request.undated]
    output, warnings = _compile(inputs, "resolved.txt", options, target, index)

    versions, needed_by = {}, {}
    for name, version, notes in re.findall(r"^([a-z0-9-]+)(?:==(\S+)| @ \S+)(.*)", output, re.MULTILINE):
        if not version and name not in request.local:
            raise Unsolvable(
                f"A package requires {name} from an address. List {name} @ ADDRESS in `packages`."
            )
        versions[name] = Version(version or request.local[name].name.split("-")[1])
        needed_by[name] = notes.partition("# via ")[2].split(", ")
    return Resolution(
        versions,
        {name: tuple(user for user in users if user in versions) for name, users in needed_by.items()},
        missing_extras(warnings),
    )


def choose_files(
    versions: Mapping[str, Version], target: Target, index: PackageIndex
) -> dict[str, IndexFile]:
    """Return the one file of each release that suits the target best."""

    def best(filenames: Iterable[str]) -> str:
        return max(filenames, key=lambda name: target.preference(name) or (-sys.maxsize, ()))

    def listed(name: str, filename: str) -> IndexFile:
        return next((it for it in index.files(name) if it.filename == filename), IndexFile(filename, ""))

    new = {name: version for name, version in versions.items() if (name, version, target) not in index.chosen}
    # uv would download each of these for its hash, and keep none.
    chosen = {name: listed(name, best(filenames)) for name, filenames in index.unhashed(new).items()}
    rest = [f"{name}==={version}" for name, version in new.items() if name not in chosen]
    # uv has these pages in its cache.
    output = (
        _compile({"requirements.in": rest}, "pylock.toml", ["--no-deps"], target, index)[0] if rest else ""
    )
    for package in tomllib.loads(output).get("packages", []):
        files = {file.filename: file for file in map(_pylock_file, package["wheels"])}
        name, filename = package["name"], best(files)
        # uv knows these only through the router, or by a path from its own folder.
        is_indirect = index.is_routed(name) or not files[filename].url.startswith("http")
        chosen[name] = listed(name, filename) if is_indirect else files[filename]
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
    environment = index.listings.default.uv_environment()
    environment.setdefault("UV_CACHE_DIR", str(Folder.UV.path()))
    command = [find_uv_bin(), "pip", "compile", "requirements.in", "--output-file", output, *options]
    command += ["--python", sys.executable, "--no-python-downloads", "--python-version", target.python]
    command += ["--python-platform", target.uv_platform, "--only-binary", ":all:"]
    command += ["--no-header", "--color", "never"]
    if index.router:
        command += ["--index", index.router.url, "--index-strategy", "first-index"]
        direct = ",".join(filter(None, [environment.get("no_proxy"), "127.0.0.1"]))
        environment |= {"no_proxy": direct, "NO_PROXY": direct}

    with scratch_dir() as folder:
        for name, lines in inputs.items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        result = subprocess.run(
            command + index.listings.default.uv_arguments(),
            cwd=folder,
            env=environment | {"UV_NO_WRAP": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode == 0:
            return (folder / output).read_text(encoding="utf-8"), result.stderr

    if index.router and index.router.failures:
        raise index.router.failures[0]
    if undated := package_without_dates(result.stderr):
        raise Refused(
            f"{index.spec.origin('as_of')}: `as_of` needs upload times, and the index has none for {undated}",
            f"Pin {undated} with ==, use an index that has them, or use `constraints` instead.",
        )
    text = without_warnings(redact(result.stderr))
    if is_conflict(text):
        raise Unsolvable(reasoning(text))
    raise SurroundingsError(
        f"uv could not read the packages' metadata\n{text}",
        "Check the network, and the index, proxy and credentials in your pip or uv configuration.",
    )
