"""What a spec's `requirements` files say, gathered while they are read."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from imgbuild.errors import BadInput
from imgbuild.host.credentials import split_login
from imgbuild.spec import limits, values
from imgbuild.spec.model import IndexRole, MoreIndex, Origin, Package, StaleLock
from imgbuild.spec.text import Invalid, SpecError, gathering, read_text, shown


@dataclass
class Needs:
    problems: list[SpecError]
    packages: list[Package] = field(default_factory=list)
    constraints: list[Package] = field(default_factory=list)
    overrides: list[Package] = field(default_factory=list)
    indexes: dict[str, str] = field(default_factory=dict)
    more_indexes: list[MoreIndex] = field(default_factory=list)
    from_source: list[str] = field(default_factory=list)
    files: dict[Path, str] = field(default_factory=dict)
    """The text of each file that was read."""
    included: set[tuple[Path, bool]] = field(default_factory=set)
    """The requirements files that were read, each with whether as constraints."""
    is_closed: bool = False
    """Whether the entry that is being read names an index in place of the default one, or no index."""
    stale_lock: StaleLock | None = None
    left_out: list[str] = field(default_factory=list)

    @contextmanager
    def reading_entry(self, entry: str) -> Iterator[None]:
        """Mark the packages and indexes of one entry of `requirements`, if it turns out to be closed."""
        packages, indexes, self.is_closed = len(self.packages), len(self.more_indexes), False
        yield
        if self.is_closed:
            own = self.more_indexes[indexes:]
            if any(it.role == "none" for it in own):
                own = [replace(it, role="login") if it.role in ("first", "extra") else it for it in own]
            self.more_indexes[indexes:] = [replace(it, closed_file=entry) for it in own]
            self.packages[packages:] = [replace(it, closed_file=entry) for it in self.packages[packages:]]

    def read(self, path: Path) -> str:
        if path not in self.files:
            if len(self.files) >= limits.REQUIREMENTS_FILES:
                message = f"this is over the limit of {limits.REQUIREMENTS_FILES} files"
                raise Invalid(message, "Join some of them.")
            with self.noting(Origin(path, 1), "requirements"):
                self.files[path] = read_text(path, limits.REQUIREMENTS_BYTES)
        return self.files.setdefault(path, "")

    def add_index(self, place: str, role: IndexRole, folder: Path) -> None:
        """Add an index. A login in its address is used, and goes no further than this process."""
        is_path = not re.match(r"\w+://|file:", place)
        if is_path or place.startswith("file:"):
            path = folder / (os.path.expanduser(place) if is_path else unquote(urlsplit(place).path))
            if not os.access(path, os.R_OK):
                raise Invalid(
                    f"there is no folder {shown(place)} that can be read",
                    f"Paths start from {folder}. If it was another machine's, remove the line.",
                )
            place = place if place.startswith("file://") else path.resolve().as_uri()
        try:
            url, login = split_login(place)
        except BadInput:
            raise Invalid(
                "an index's address is not a URL", "In a password, percent-encode / # and ?."
            ) from None
        self.more_indexes.append(MoreIndex(values.index_url(url), role, login))

    def route(self, name: str, place: str, folder: Path) -> None:
        """Send one package to an index."""
        self.add_index(place, "login", folder)
        self.indexes[name] = self.more_indexes[-1].url

    def noting(self, origin: Origin, key: str = "") -> AbstractContextManager[None]:
        return gathering(self.problems, origin, key)
