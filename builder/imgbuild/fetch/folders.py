"""A local folder as a source: which of its files count, and their hash.

They are what git does not ignore, and what the back end packs all the same. Other ignored data makes no lock
stale. A setup.py is parsed, and never run.
"""

import configparser
import hashlib
import io
import os
import posixpath
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from pathspec import GitIgnoreSpec

from imgbuild.errors import BadInput
from imgbuild.fetch.checkout import pack
from imgbuild.fetch.setup_script import SetupScript
from imgbuild.host.files import MALFORMED, sha256_of
from imgbuild.spec.finding import SUFFIXES, project_of
from imgbuild.spec.model import Address
from imgbuild.spec.packages import PROJECT_FILES
from imgbuild.spec.text import Invalid, parse_toml
from imgbuild.spec.walking import IGNORE_FILE, Entry, ignored_by, project_path, walk

# The build writes this file anew, and only a checkout that has been built in has it.
_VERSION_FILE = re.compile(r"""(?:version[-_]file|write_to)["']?\s*[=:]\s*["']([^"']+)""")
_JUNK = re.compile(r"__pycache__|.*\.egg-info|\.DS_Store|\.[tn]ox")
# A folder with one of these is a virtual environment or a cache.
_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta")
_ALWAYS_IGNORED = (".env", ".*_cache/", "node_modules/", "/bake.hcl", "/docker-bake.hcl")
_NOT_PACKAGES = re.compile(r"tests?|docs?|examples?|benchmarks?")
_SPEC = re.compile(rb"""(?m)^["']?((extends|packages|requirements)["']? *:|cuda["']? *: *["']?\d)""")


@dataclass
class _Packed:
    """The files that a back end packs although git ignores them, as .gitignore's patterns from the project.

    The back end makes the last choice, in its container. So a pattern may match too much, but not too little.
    """

    text: str
    """All of the project's settings."""
    back_end: str = ""
    module: str = ""
    inside: list[str] = field(default_factory=list)
    """These count only within an import package."""
    paths: list[str] = field(default_factory=list)
    """Globs that count anywhere."""

    @property
    def packs_tracked(self) -> bool:
        """Whether it asks git for its data files."""
        return self.back_end == "setuptools" and bool(re.search("setuptools[-_]scm", self.text))

    @property
    def written(self) -> list[str]:
        return ["*.pyc", *(f"**/{posixpath.normpath(it)}" for it in _VERSION_FILE.findall(self.text))]


def _read_packed(folder: Path) -> _Packed:
    def text_of(name: str) -> str:
        return (folder / name).read_text("utf-8-sig", "replace") if (folder / name).is_file() else ""

    texts = {name: text_of(name) for name in (*PROJECT_FILES, "MANIFEST.in")}
    packed = _Packed("\n".join(texts.values()))
    # Locking says what is wrong with a faulty file.
    try:
        _read(packed, texts)
    except (configparser.Error, *MALFORMED):
        return _Packed(packed.text)
    return packed


def _read(packed: _Packed, texts: dict[str, str]) -> None:
    pyproject = parse_toml(texts["pyproject.toml"])

    def at(path: str, default: Any = ()) -> Any:
        value: Any = pyproject
        for key in path.split("."):
            value = value.get(key, {})
        return value or default

    packed.back_end = re.split(r"[.:]", at("build-system.build-backend", "setuptools"))[0]
    names = ("tool.flit.module.name", "tool.uv.build-backend.module-name", "project.name", "tool.poetry.name")
    packed.module = next(_strings([at(it) for it in names]), "").replace("-", "_").partition(".")[0].lower()
    match packed.back_end:
        case "flit_core" | "pdm" | "uv_build":
            packed.inside += ["*"]
            keys = [
                "flit.external-data",
                "uv.build-backend.data",
                "pdm.build.includes",
                "pdm.build.wheel-data",
            ]
            packed.paths += _strings([at(f"tool.{it}") for it in keys])
        case "hatchling":
            for table in ("tool.hatch.build", "tool.hatch.build.targets.wheel"):
                artifacts = at(f"{table}.artifacts")
                packed.inside += ["*"] if at(f"{table}.ignore-vcs") else artifacts
                packed.paths += [it for it in artifacts if "/" in it.rstrip("/") and it[0] != "!"]
                for key in ("force-include", "shared-data", "shared-scripts"):
                    packed.paths += at(f"{table}.{key}")
        case "poetry":
            packed.paths += [it["path"] if isinstance(it, dict) else it for it in at("tool.poetry.include")]
        case "scikit_build_core" | "mesonpy":
            packed.paths += at("tool.scikit-build.sdist.include")
        case _:
            _read_setuptools(packed, texts, at("tool.setuptools", {}))


def _read_setuptools(packed: _Packed, texts: dict[str, str], table: dict[str, Any]) -> None:
    for line in re.sub(r"\\\n|#.*", " ", texts["MANIFEST.in"]).splitlines():
        verb, *words = line.split() or [""]
        sign = "!" if "exclude" in verb or verb == "prune" else ""
        if verb == "include":
            packed.paths += words
        elif verb.startswith("recursive-"):
            packed.inside += [f"{sign}/{posixpath.normpath(f'{words[0]}/**/{it}')}" for it in words[1:]]
        elif verb.startswith("global-"):
            packed.inside += [f"{sign}**/{it}" for it in words]
        else:
            below = "/**" if verb in ("graft", "prune") else ""
            packed.inside += [f"{sign}/{posixpath.normpath(it + below)}" for it in words]

    config = configparser.ConfigParser(interpolation=None, strict=False)
    config.read_string(texts["setup.cfg"])
    script = SetupScript(texts["setup.py"].encode())

    def tables(key: str) -> Iterator[tuple[str, Any]]:
        yield from table.get(key.replace("_", "-"), {}).items()
        for name, text in config.items(f"options.{key}") if config.has_section(f"options.{key}") else ():
            yield name, re.findall(r"[^\s,]+", text)
        yield from dict(script.argument(key, None) or {}).items()

    packed.inside += ["*.py", "*.pyi", "py.typed"]
    if re.search(r"\bpackage_data\b", texts["setup.py"]) and script.argument("package_data", None) is None:
        packed.inside += ["*"]
    # With package_dir, a package's folder may have any name.
    is_renamed = any(dict(tables("package_dir"))) or "package_dir" in texts["setup.cfg"]
    for package, globs in tables("package_data"):
        start = "**" if is_renamed or package in ("", "*") else f"**/{package.replace('.', '/')}"
        packed.inside += [posixpath.normpath(f"{start}/{it}") for it in _strings(globs)]
    packed.paths += _strings([files for _, files in tables("data_files")])
    packed.paths += _strings([it.get("file") for it in table.get("dynamic", {}).values()])
    modules = [table.get("py-modules"), script.argument("py_modules", None)]
    packed.paths += [f"{start}{it}.py" for it in _strings(modules) for start in ("", "src/")]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)


def pack_folder(address: Address, stream: IO[bytes]) -> None:
    try:
        pack(_files(address).items(), stream)
    except Invalid as fault:
        raise BadInput(f"the package {address}: {fault.cause}", fault.remedy) from None


def local_sha256(address: Address) -> str:
    """Hash a local archive, or the tar that a folder would give."""
    if address.kind == "file":
        return sha256_of(address.path)
    hasher = _Hasher()
    pack_folder(address, cast(IO[bytes], hasher))
    return hasher.digest.hexdigest()


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return len(data)


def _files(address: Address) -> dict[str, Path | bytes]:
    assert address.start
    top, spec_folder = address.path, address.spec_folder or address.start
    tree, choice = project_path(top, spec_folder), _Choice(top, address.subdirectory, spec_folder)
    settings = [path for name in PROJECT_FILES[:2] if (path := choice.project / name).exists()]
    if (
        settings
        and all(ignored_by(tree, path) for path in settings)
        and (rules := ignored_by(tree, settings[0]))
    ):
        raise Invalid(
            f"its {settings[0].name} is left out by {rules.path}",
            "A package is built from what that file keeps. Take out the line that matches.",
        )

    def is_unread(name: str, entry: Entry) -> bool:
        """Many a .dockerignore lists the README or *.toml, without which a back end fails or misbuilds."""
        if name in PROJECT_FILES:
            return not entry.is_file()
        kind = re.fullmatch(r"(readme|licen)[^/]*", name.lower())
        return not (kind and kind[1] in choice.packed.text.lower() and entry.is_file())

    found = dict(walk(tree, skips=choice.skips) + walk(top, skips=is_unread))
    files: dict[str, Path | bytes] = {}
    for name, entry in found.items():
        path = Path(entry.path)
        if entry.is_file(follow_symlinks=False):
            files[name] = path
        elif entry.is_symlink():
            # A link that stays in the folder is kept. One to a file that is not packed gives that file.
            real = Path(os.path.realpath(path))
            if real.is_relative_to(top) and not os.path.isabs(os.readlink(path)):
                is_lost = real.is_file() and os.path.relpath(real, top) not in found
                if not (is_lost and choice.in_package(name)):
                    files[name] = path
                    continue
            if not (real.is_file() and any(map(real.is_relative_to, (top, project_of(spec_folder))))):
                raise Invalid(
                    f"{path} is a link that leads out of it",
                    f"Put the files themselves there, or list the link in {top / IGNORE_FILE}.",
                )
            if not ignored_by(tree, real):
                files[name] = real
    return files | choice.manifest(files)


class _Folder(NamedTuple):
    patterns: list[tuple[str, GitIgnoreSpec]]
    """The .gitignore files that apply, each with its own folder, the nearest first."""
    is_ignored: bool = False
    in_package: bool = False


class _Choice:
    """Decides on each path as the walk comes to it, so that a folder of ignored data is never entered."""

    def __init__(self, top: Path, subdirectory: str, spec_folder: Path) -> None:
        self.top, self.project, self._spec_folder = top, top / subdirectory, str(spec_folder)
        self._start = subdirectory and f"{subdirectory}/"
        self._repository = next((it for it in (top, *top.parents) if (it / ".git").exists()), None)
        self.packed = packed = _read_packed(self.project)
        self._paths = [posixpath.normpath(it).lstrip("/") for it in packed.paths]
        self._inside, self._written = _patterns(packed.inside), _patterns(packed.written)
        self._named = _patterns(f"/{it}" for it in self._paths)

        outputs = [f"/{it}/" for it in ("build", "dist") if not (top / it / "__init__.py").exists()]
        patterns = [(f"{top}/", _patterns([*_ALWAYS_IGNORED, *outputs]))]
        for folder in reversed((top, *top.parents)):
            if folder.is_relative_to(self._repository or top):
                patterns = _with_gitignore(patterns, str(folder).rstrip("/"))
        # A package in an ignored folder is none of that repository's business.
        own = [(at, it) for at, it in patterns if at == f"{top}/" or not it.match_file(f"{top}/"[len(at) :])]
        self._folders = {"": _Folder(own)}

    def in_package(self, name: str) -> bool:
        return self._folders[posixpath.dirname(name)].in_package

    def skips(self, name: str, entry: Entry) -> bool:
        above, is_folder = self._folders[posixpath.dirname(name)], entry.is_dir(follow_symlinks=False)
        if _JUNK.fullmatch(entry.name) or (
            is_folder and any(os.path.lexists(f"{entry.path}/{it}") for it in _MARKS)
        ):
            return True
        path, inner = entry.path + "/" * entry.is_dir(), name.removeprefix(self._start)
        verdicts = (it.check_file(path[len(at) :]).include for at, it in above.patterns)
        is_ignored = above.is_ignored or next((it for it in verdicts if it is not None), False)
        if not is_folder:
            is_wanted = not is_ignored or name in self._tracked or self._is_claimed(inner, above)
            return not is_wanted or self._is_imgbuilds(entry.path, above)

        in_package = above.in_package or (
            not above.is_ignored
            and not _NOT_PACKAGES.fullmatch(inner.partition("/")[0])
            and (
                os.path.exists(f"{path}__init__.py")
                or inner.removeprefix("src/").lower() == self.packed.module
                or (inner.startswith("src/") and not is_ignored)
            )
        )
        # hatchling reads no .gitignore below the project's own.
        is_read = not (in_package and self.packed.back_end == "hatchling")
        patterns = _with_gitignore(above.patterns, entry.path) if is_read else above.patterns
        self._folders[name] = _Folder(patterns, is_ignored, in_package)
        return is_ignored and not (in_package or name in self._tracked or self._is_named_within(f"{inner}/"))

    def _is_claimed(self, name: str, above: _Folder) -> bool:
        # Poetry asks git what is ignored, and so with no repository packs it all.
        packs_all = self.packed.back_end == "poetry" and not self._tracked
        is_inside = above.in_package and (packs_all or self._inside.match_file(name))
        return (is_inside or self._named.match_file(name)) and not self._written.match_file(name)

    def _is_named_within(self, folder: str) -> bool:
        starts = (re.split(r"[*?[]", f"{it}/")[0] for it in self._paths)
        return any(start and (start.startswith(folder) or folder.startswith(start)) for start in starts)

    def _is_imgbuilds(self, file: str, above: _Folder) -> bool:
        """Tell whether a file is a lock or a spec. A lock cannot hold its own hash."""
        if not file.endswith((".lock", *SUFFIXES)):
            return False
        path = Path(file)
        is_own = str(path.parent) == self._spec_folder
        if path.suffix == ".lock":
            specs = filter(Path.is_file, map(path.with_suffix, SUFFIXES))
            return any(is_own or not above.in_package or _SPEC.search(it.read_bytes()) for it in specs)
        may_be_spec = path.parent.name == "images" and path.is_file() and not above.in_package
        return may_be_spec and (is_own or bool(_SPEC.search(path.read_bytes())))

    @cached_property
    def _tracked(self) -> set[str]:
        """The files that git tracks, and their folders. If git cannot tell, it tells no back end either."""
        if not self._repository:
            return set()
        # A repository's settings may name a program to watch it with.
        places = [f"--git-dir={self._repository / '.git'}", f"--work-tree={self._repository}"]
        command = ["git", "-c", "core.fsmonitor=", *places, "ls-files", "-z", "--recurse-submodules"]
        env = {name: it for name, it in os.environ.items() if not name.startswith("GIT_")}
        tracked = set()
        with suppress(OSError):
            listed = subprocess.run(command, cwd=self.top, env=env, capture_output=True).stdout
            for name in os.fsdecode(listed).split("\0"):
                while name and name not in tracked:
                    tracked.add(name)
                    name = posixpath.dirname(name)
        return tracked

    def manifest(self, names: Iterable[str]) -> dict[str, bytes]:
        """Name in MANIFEST.in the data files that setuptools-scm would learn of from git."""
        tracked = self._tracked if self.packed.packs_tracked else ()
        others = (it for it in names if not it.endswith((".py", ".pyi", "/py.typed")))
        data = sorted(it for it in others if it in tracked and self.in_package(it))
        globs = (re.sub(r"[^\w./-]", "?", it.removeprefix(self._start)) for it in data)
        path = self.project / "MANIFEST.in"
        text = "".join(f"include {it}\n" for it in globs).encode()
        return (
            {f"{self._start}{path.name}": text + (path.read_bytes() if path.is_file() else b"")}
            if data
            else {}
        )


def _with_gitignore(above: list[tuple[str, GitIgnoreSpec]], folder: str) -> list[tuple[str, GitIgnoreSpec]]:
    if not os.path.isfile(path := f"{folder}/.gitignore"):
        return above
    return [(f"{folder}/", _patterns(Path(path).read_text("utf-8-sig", "replace").splitlines())), *above]


def _patterns(lines: Iterable[str]) -> GitIgnoreSpec:
    """As git does, pass over a line that is no pattern."""
    patterns: list[Any] = []
    for line in lines:
        with suppress(ValueError, re.error):
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)
