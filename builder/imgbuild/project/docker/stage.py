"""What one stage of a Dockerfile holds so far, and where each of its files came from."""

import copy
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from imgbuild.project.docker.shell import Command, Variables, joined
from imgbuild.project.findings import Findings
from imgbuild.spec import limits
from imgbuild.spec.text import Invalid, read_text

Request = Callable[[Findings], None]
"""An installation, which counts only if its result reaches the last stage."""

VENV = "/opt/venv"
SITE_PACKAGES = f"{VENV}/lib/python/site-packages"
SYSTEM_FOLDERS = re.compile(
    r"/|/(tmp|opt|srv|home|root|etc|var|mnt|var/tmp|usr/src)|(/usr(/local)?)?(/(s?bin|lib|lib64|share|include))?"
    r"|(/usr)?/lib/\w+-linux-gnu"
)
_USUAL_PYTHONS = (
    r"/opt/conda|\S*?/\.?(venv|virtualenvs/[^/]+|pyenv|(mini|ana|micro)?(conda|forge|mamba)(forge)?\d?)"
)


@dataclass(frozen=True)
class Clone:
    url: str
    ref: str = ""
    subdirectory: str = ""


@dataclass(frozen=True)
class Text:
    """A file that the Dockerfile spells out."""

    content: str


@dataclass(frozen=True)
class Built:
    """Wheels, or an exported lock. To install them is to install what they were made from."""

    requests: tuple[Request, ...]


@dataclass(frozen=True)
class Missing:
    """What the Dockerfile has there, and our image has not."""


Source = Path | Clone | Text | Built | Missing


@dataclass(frozen=True, eq=False)
class Placed:
    target: str
    source: Source
    where: str
    is_copy: bool = False
    """Whether `copy` must bring it. Otherwise a step makes it, or it is only mounted."""
    excludes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Step:
    """A command for which the spec has no key."""

    command: Command
    where: str
    reason: str = ""
    """Why it cannot be kept, if that is plain already."""


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


@dataclass(eq=False)
class Stage:
    name: str
    base: str
    """The image that it, or its first ancestor, starts from."""
    where: str
    env: Variables = field(default_factory=Variables)
    variables: Variables = field(default_factory=Variables)
    """What a line sees: of an ARG and an ENV with one name, the later."""
    set_at: dict[str, str] = field(default_factory=dict)
    """The line of each ENV."""
    labels: dict[str, tuple[str, str]] = field(default_factory=dict)
    ports: list[tuple[str, str]] = field(default_factory=list)
    workdir: str = "/"
    user: str = "root"
    is_bash: bool = False
    commands: dict[str, tuple[list[str], str]] = field(default_factory=dict)
    """`cmd`, `entrypoint` and `healthcheck`, each with its line."""
    health_flags: dict[str, str] = field(default_factory=dict)
    history: list[Placed | Step] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    pythons: list[str] = field(default_factory=list)
    """The folders of its environments."""
    python_base: str = ""
    """The base of the stage that its environment was copied from."""
    folders: list[str] = field(default_factory=list)
    workdirs: list[str] = field(default_factory=list)
    installed_clones: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    routine: list[str] = field(default_factory=list)
    """The lines that do something which our image does by itself."""
    has_gaps: bool = False
    """Whether something that may have brought programs is left out."""
    triggers: list[tuple[str, int]] = field(default_factory=list)
    ancestors: list["Stage"] = field(default_factory=list)

    def child(self, name: str, where: str) -> "Stage":
        own = {key: copy.copy(value) for key, value in vars(self).items()}
        return replace(Stage(**own), name=name, where=where, triggers=[], ancestors=[*self.ancestors, self])

    def set_env(self, name: str, value: str, where: str) -> None:
        self.env.assign(name, value)
        self.variables.assign(name, value)
        self.set_at[name] = where

    @property
    def is_root(self) -> bool:
        return self.user.partition(":")[0] in ("root", "0")

    @property
    def home(self) -> str:
        name = self.user.partition(":")[0]
        own = f"/home/user{name}" if name.isdigit() else f"/home/{name}"
        return str(self.env.get("HOME") or ("/root" if self.is_root else own))

    @property
    def placed(self) -> list[Placed]:
        return [it for it in self.history if isinstance(it, Placed)]

    @property
    def steps(self) -> list[Step]:
        return [it for it in self.history if isinstance(it, Step)]

    def providers(self, path: str) -> Iterator[tuple[Placed, Source]]:
        """Yield whatever has put something at a path, the latest first."""
        for placed in reversed(self.placed):
            if is_within(path, placed.target):
                inside, source = posixpath.relpath(path, placed.target), placed.source
                if isinstance(source, Clone):
                    subdirectory = joined(f"/{source.subdirectory}", inside)[1:]
                    yield placed, replace(source, subdirectory=subdirectory)
                elif not isinstance(source, Path):
                    yield placed, source
                elif (source / inside).exists():
                    yield placed, source / inside

    def find(self, path: str) -> Source | None:
        return next((source for _, source in self.providers(path)), None)

    def is_folder(self, path: str) -> bool:
        found = self.find(path)
        return (
            bool(SYSTEM_FOLDERS.fullmatch(path))
            or (isinstance(found, Path) and found.is_dir())
            or any(is_within(it, path) for it in (*self.folders, *self.workdirs))
            or any(is_within(it.target, path) and it.target != path for it in self.placed)
        )

    def exists(self, path: str) -> bool | None:
        """None if only a build can tell."""
        if isinstance(self.find(path), Path | Text) or self.is_folder(path):
            return True
        folder = posixpath.dirname(path)
        is_copied = isinstance(self.find(folder), Path) or folder == self.workdir
        is_named = any(posixpath.basename(path) in it.command.text for it in self.steps)
        return False if is_copied and not is_named and not self.find(path) else None

    def text_at(self, path: str) -> str | None:
        found = self.find(path)
        try:
            if isinstance(found, Path) and found.is_file():
                return read_text(found, limits.REQUIREMENTS_BYTES)
        except Invalid:
            return None
        return found.content if isinstance(found, Text) else None

    def python_folder(self, path: str) -> str | None:
        """Return the environment that holds a path."""
        known = "".join(f"{re.escape(it)}|" for it in self.pythons)
        found = re.match(rf"({known}{_USUAL_PYTHONS})(/(envs|versions)/[^/]+)?(?=/|$)", path)
        return found[0] if found else None

    def relocated(self, word: str) -> str:
        """Name a program or a file of Python as our image does. Any other word stays."""
        if re.fullmatch(r"(/usr(/local)?/bin/|/bin/)?(python|pip)(3(\.\d+)?)?", word) and word != "python3":
            return "python" if "python" in word else "pip"
        if found := re.fullmatch(r"/\S*/python[\d.*]+/(site|dist)-packages(/.*)?", word):
            return SITE_PACKAGES + (found[2] or "")
        folder, _, program = word.rpartition("/")
        if folder.endswith("/bin") and not isinstance(self.find(word), Path | Text):
            home = joined(self.workdir, folder.removesuffix("/bin") or "/")
            if self.python_folder(home) == home:
                return self.relocated(program)
        return word
