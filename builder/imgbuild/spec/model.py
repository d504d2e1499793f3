"""A spec with its parents merged in and its values checked."""

import hashlib
import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from imgbuild.host.credentials import Login
from imgbuild.host.files import Json
from imgbuild.host.platforms import AMD64

DEFAULT_BASE = "debian:bookworm-slim"
DEFAULT_PLATFORM = AMD64.name


@dataclass(frozen=True)
class Origin:
    """Where a value was typed."""

    file: Path
    line: int

    def __str__(self) -> str:
        here = Path.cwd()
        file = self.file.relative_to(here) if self.file.is_relative_to(here) else self.file
        return f"{file}:{self.line}"


@dataclass(frozen=True)
class Address:
    """Where a package is, if not on an index. It stays in the spec, and a lock has only its digest."""

    kind: Literal["url", "git", "folder", "file"]
    location: str
    """A URL with no fragment, or a path from `start`."""
    start: Path | None = None
    """The folder of the file that names a path."""
    ref: str = ""
    subdirectory: str = ""
    sha256: str = ""
    spec_folder: Path | None = field(default=None, compare=False)
    """The folder of the spec that names a path, itself or through a file of requirements."""

    @property
    def path(self) -> Path:
        assert self.start
        return (self.start / self.location).resolve()

    @property
    def digest(self) -> str:
        """The same in every checkout."""
        parts = (self.kind, self.location, self.ref, self.subdirectory, self.sha256)
        return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:16]

    def __str__(self) -> str:
        text = self.location.partition("?")[0] if self.kind == "url" else self.location
        return f"git+{text}{f'@{self.ref}' if self.ref else ''}" if self.kind == "git" else text


@dataclass(frozen=True)
class Package:
    """One entry of `packages`, or one line of a `requirements` file."""

    name: str
    """Normalised as PEP 503 says."""
    requirement: str
    """PEP 508 text, with the normalised name. For a local wheel, `name==version`."""
    origin: Origin = field(compare=False)
    wheel: Path | None = None
    """The absolute path of a local wheel."""
    address: Address | None = None
    """`requirement` leaves it out. Until the lock is solved, an entry with no name has `unnamed(address)`."""
    hashes: tuple[str, ...] = field(default=(), compare=False)
    """The sha256 hashes of which its file must have one."""
    is_direct: bool = field(default=True, compare=False)
    """False for what a project's lock lists only because another package needs it."""
    closed_file: str = field(default="", compare=False)
    """The entry of `requirements` that lists it, if that file leaves the default index out."""
    no_deps: bool = False
    """Whether what it requires is left out, as by pip's --no-deps."""


def unnamed(address: Address) -> str:
    return f"unnamed-{address.digest}"


IndexRole = Literal["first", "extra", "links", "login", "none", "locked"]
"""A package comes from the first `first` that has it, or else from the default index. An `extra` index and a
page of `links` add to that. A `login` is here only for its credentials, and `none` is `--no-index`.
A `locked` one is where another tool's lock found a file, which any other index may have too."""


@dataclass(frozen=True)
class MoreIndex:
    """An index, or a page or folder of files, that a project's file names for all packages."""

    url: str
    role: IndexRole
    login: Login | None = field(default=None, compare=False, repr=False)
    closed_file: str = ""
    """The entry of `requirements` that names it, if that file leaves the default index out."""


@dataclass(frozen=True)
class Route:
    """The index from which a project's file takes a package on one platform."""

    name: str
    platform: str
    url: str
    """Empty for the default index."""
    hashes: tuple[str, ...] = ()
    """Those of the release, if the file is a lock."""


@dataclass(frozen=True)
class Support:
    """The Pythons and machines that a project's file is for."""

    origin: Origin
    pythons: tuple[str, ...]
    """Minor versions."""
    environments: tuple[str, ...] = ()
    """Markers, of which one must hold."""
    is_lock: bool = False
    """A lock says nothing of any other, while a list of ranges may still resolve there."""


@dataclass(frozen=True)
class StaleLock:
    """Another tool's lock, which no longer says what its pyproject.toml does."""

    origin: Origin
    reason: str
    command: str


@dataclass(frozen=True)
class SourceSettings:
    """One package's entry under `source`."""

    env: dict[str, str] = field(default_factory=dict)
    apt: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    cuda: bool | None = None
    timeout: int | None = None
    takes_wheel: bool = False
    """Whether a wheel will do, as for the settings in a project's own file."""


SEVERITIES = ("low", "medium", "high", "critical")
UNSCANNED = "unscanned"
"""The name of the exception for packages that no advisories cover."""


@dataclass(frozen=True)
class Exemption:
    """One entry under `vulnerability_exceptions`."""

    reason: str
    until: str
    """The last day on which it holds, as YYYY-MM-DD."""
    justification: str = ""
    """OpenVEX's word for why the image is not affected, if it is not."""


@dataclass(frozen=True)
class Copy:
    source: Path
    """Absolute, and inside the project of the spec that named it."""
    target: str


@dataclass(frozen=True)
class ModelRequest:
    """One entry under `models`."""

    location: str
    """A repository's name on the hub, or a URL."""
    revision: str = "main"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    to: str = ""
    """A URL's file, or a repository's folder. Empty for Hugging Face's cache."""
    trust_remote_code: bool = False
    license: str = ""

    @property
    def is_url(self) -> bool:
        return "://" in self.location

    @property
    def version(self) -> str:
        """A digest of what is asked for, which a lock holds in place of an address."""
        return hashlib.sha256(f"{self.location}\0{self.revision}".encode()).hexdigest()[:16]

    @property
    def selection(self) -> str:
        """A digest of what else its entry in a lock follows from."""
        chosen = (sorted(self.include), sorted(self.exclude), sorted(self.aliases), self.license)
        return hashlib.sha256(json.dumps(chosen).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Healthcheck:
    command: tuple[str, ...]
    """As an image's config has it: CMD and words, CMD-SHELL and a line, or NONE."""
    times: dict[str, int] = field(default_factory=dict)
    """The `interval`, `timeout` and `start_period` that are set, in milliseconds."""
    retries: int = 0


@dataclass(frozen=True)
class Pin:
    """A published parent, as a lock holds it."""

    reference: str
    """As the spec names it."""
    digest: str
    documents: str
    """A digest of the attachments that the child inherits from. The image's own does not cover them."""

    def __str__(self) -> str:
        return f"{self.reference.partition('@')[0]}@{self.digest}"


@dataclass(frozen=True)
class Published:
    """The published image that a spec, or one of its ancestors, extends."""

    pin: Pin
    lock: str = field(compare=False, repr=False)
    configs: dict[str, Json] = field(compare=False, repr=False)
    inventories: dict[str, Json] = field(compare=False, repr=False)
    """Both are by platform."""
    private: tuple[str, ...]
    """The patterns of the packages that it takes from indexes of its own."""
    origin: Origin = field(compare=False)
    parcel: Path | None = field(compare=False)
    """The zip with its `probe_files`."""
    apt: tuple[str, ...] = ()


class Section(NamedTuple):
    """Steps that are run, and cached, together: first some copies, then entries of `setup` or of `run`."""

    copies: range
    setup: range = range(0)
    run: tuple[str, ...] = ()


@dataclass(frozen=True)
class Spec:
    name: str
    path: Path
    parent: "Spec | None" = None
    published: Published | None = None
    description: str = ""
    base: str = DEFAULT_BASE
    python: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    """A version as typed, "none", or None to follow the packages."""
    flavor: Literal["runtime", "devel"] = "runtime"
    libraries: tuple[str, ...] | None = None
    """None is the default set."""
    packages: tuple[Package, ...] = ()
    constraints: tuple[Package, ...] = ()
    overrides: tuple[Package, ...] = ()
    as_of: str | None = None
    """A day, as YYYY-MM-DD."""
    indexes: dict[str, str] = field(default_factory=dict)
    source: dict[str, SourceSettings] = field(default_factory=dict)
    more_indexes: tuple[MoreIndex, ...] = ()
    requirement_files: tuple[Path, ...] = field(default=(), compare=False)
    """Every file that was read for `requirements`."""
    stale_lock: StaleLock | None = field(default=None, compare=False)
    left_out: tuple[str, ...] = field(default=(), compare=False)
    """What those files say that has no effect, each as "FILE:LINE: what, and why"."""
    routes: tuple[Route, ...] = ()
    supports: tuple[Support, ...] = ()
    cutoffs: dict[str, str] = field(default_factory=dict)
    """For a package, the day that takes the place of `as_of`. An empty one sets no limit."""
    only_binary: tuple[str, ...] = ()
    """Patterns for the packages that must not be built from an index's source archives."""
    apt: tuple[str, ...] = ()
    omit: tuple[str, ...] = ()
    """The OS packages that are not added for the stack, or `compilers` or `verbs` for all of those."""
    conda: tuple[str, ...] = ()
    """Match specs, as typed."""
    gpus: tuple[str, ...] = ()
    tested_on: tuple[str, ...] = ()
    driver: str | None = None
    platforms: tuple[str, ...] = (DEFAULT_PLATFORM,)
    optional_platforms: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    search_path: tuple[str, ...] = ()
    """The `path` key."""
    library_paths: tuple[str, ...] = ()
    certificates: tuple[str, ...] = ()
    """Each as PEM."""
    certificate_files: tuple[Path, ...] = field(default=(), compare=False)
    labels: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    workdir: str | None = None
    expose: tuple[str, ...] = ()
    """Each as NUMBER/PROTOCOL."""
    models: dict[str, ModelRequest] = field(default_factory=dict)
    """By their names in the lock, and in their checks."""
    secrets: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    setup_files: tuple[dict[str, Path], ...] = ()
    """For each step of `setup`, the project's files that it names, by the word that does."""
    copy: tuple[Copy, ...] = ()
    run: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    healthcheck: Healthcheck | None = None
    probes: dict[str, str] = field(default_factory=dict)
    service_probes: dict[str, str] = field(default_factory=dict)
    probe_files: tuple[Copy, ...] = ()
    """Each target is a path from the working folder."""
    imports: tuple[str, ...] = ()
    accept: dict[str, str] = field(default_factory=dict)
    """The reason for each check's id."""
    vulnerability_gate: str = "none"
    vulnerability_exceptions: dict[str, Exemption] = field(default_factory=dict)
    template: Path | None = None
    origins: dict[str, Origin] = field(default_factory=dict, compare=False)
    """For each key that is set, the line whose value won."""

    @property
    def all_platforms(self) -> tuple[str, ...]:
        """Those that are locked, and can be built."""
        return tuple(dict.fromkeys((*self.platforms, *self.optional_platforms)))

    @property
    def runs_steps(self) -> bool:
        """Whether an engine must build on the whole image."""
        return bool(self.setup or self.run or self.template)

    def sections(self, done: "Spec | None" = None) -> list[Section]:
        """List the steps in order, a parent's before its child's. A template's block has the last section.

        `done` is the parent, if the image is built on that one's.
        """
        sections, before = [], done or Spec("", self.path)
        copied = len(before.copy)
        for each in (*reversed(() if self.template or done else self.ancestors), self):
            if setup := range(len(before.setup), len(each.setup)):
                sections.append(Section(range(copied, len(before.copy)), setup))
                copied = len(before.copy)
            if run := each.run[len(before.run) :]:
                sections.append(Section(range(copied, len(each.copy)), run=run))
                copied = len(each.copy)
            before = each
        rest = range(copied, len(self.copy))
        return sections if sections and sections[-1].run and not rest else [*sections, Section(rest)]

    @property
    def ancestors(self) -> tuple["Spec", ...]:
        return (self.parent, *self.parent.ancestors) if self.parent else ()

    @property
    def typed(self) -> str:
        """What to type for it in a shell. A spec outside an images folder is found only by its path."""
        return self.name if self.path.parent.name == "images" else shlex.quote(str(self.path))

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    def origin(self, key: str) -> Origin:
        return self.origins.get(key, Origin(self.path, 1))

    def setting(self, key: str) -> str:
        """Return a key with its value, which is text or a list of texts, for a message."""
        value = getattr(self, key)
        return f"{key}: {value if isinstance(value, str) else ', '.join(value)}"
