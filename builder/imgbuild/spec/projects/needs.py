"""What a spec's `requirements` files say, gathered while they are read."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from imgbuild import progress
from imgbuild.errors import BadInput
from imgbuild.net.credentials import split_login
from imgbuild.spec import limits, values
from imgbuild.spec.model import IndexRole, MoreIndex, Origin, Package
from imgbuild.spec.problems import Invalid, SpecError, shown
from imgbuild.spec.text import InvalidAt, read_text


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

    def read(self, path: Path) -> str:
        if path not in self.files:
            if len(self.files) >= limits.REQUIREMENTS_FILES:
                message = f"this is over the limit of {limits.REQUIREMENTS_FILES} files"
                raise Invalid(message, "Join some of them.")
            with self.noting(Origin(path, 1), "requirements: "):
                self.files[path] = read_text(path, limits.REQUIREMENTS_BYTES)
        return self.files.setdefault(path, "")

    def add_index(self, place: str, role: IndexRole, folder: Path) -> None:
        """Add an index. A login in its address is used, and goes no further than this process."""
        if not re.match(r"\w+://", place):
            if not (path := folder / os.path.expanduser(place)).exists():
                # pip-compile writes its machine's own into the file, and pip passes over one that is missing.
                if role == "links":
                    progress.warn(f"there is no folder {shown(place)} of wheels here, so it is passed over")
                    return
                raise Invalid(f"there is no folder {shown(place)}", f"Paths start from {folder}.")
            place = path.resolve().as_uri()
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

    @contextmanager
    def noting(self, origin: Origin, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except Invalid as fault:
            place = Origin(origin.file, fault.line) if isinstance(fault, InvalidAt) else origin
            self.problems.append(SpecError(place, prefix + fault.message, fault.remedy))
