"""setup.cfg. setuptools' own reader imports what `attr:` names, so a test compares this one with it."""

import configparser
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.spec.model import Origin, Support
from imgbuild.spec.packages import COMMENT, existing_file, parse_package
from imgbuild.spec.projects.hosts import both, marked, pythons_in
from imgbuild.spec.projects.needs import Needs, Offer
from imgbuild.spec.projects.pyproject import by_name
from imgbuild.spec.text import Invalid, InvalidAt


class SetupCfg:
    def __init__(self, path: Path, needs: Needs) -> None:
        self.path, self.needs = path, needs
        parser = configparser.ConfigParser()
        try:
            parser.read_string(needs.read(path), path.name)
            self.metadata, self.options, self.extras = (
                by_name(parser[name]) if name in parser else {}
                for name in ("metadata", "options", "options.extras_require")
            )
        except configparser.Error as error:
            cause = f"this is not a valid setup.cfg: {error.message.splitlines()[0]}"
            raise InvalidAt(getattr(error, "lineno", 1), cause, "Fix that line.") from None
        pythons = re.sub(r"\s*\n\s*", ",", self.options.get("python-requires", "").strip())
        self.offer = Offer(pythons_in(pythons), tuple(self.extras))

    def read(self, chosen: Collection[str]) -> None:
        path, needs, options = self.path, self.needs, self.options
        if "install-requires" not in options and not chosen:
            remedy = "Name a requirements file, or list the project's folder under `packages`."
            raise Invalid(f"{path.name} has no install_requires, and so lists no dependencies", remedy)
        self.offer.check(chosen, path)
        needs.supports.append(Support(needs.origin(path, "^python.requires"), self.offer.pythons))
        if "dependency-links" in options:
            needs.leave_out(
                needs.origin(path, "^dependency.links"), "dependency_links, since pip too ignores them"
            )

        for extra in ("", *chosen):
            self._add(extra, {extra})

    def _add(self, extra: str, seen: set[str], marker: str = "") -> None:
        """Add one list, with the extras that it names through the project itself."""
        own = canonicalize_name(self.metadata.get("name", ""))
        value = self.extras.get(extra, "") if extra else self.options.get("install-requires", "")
        for line, origin in self._lines(value):
            with self.needs.noting(origin):
                if (package := parse_package(marked(line, marker), origin)).name != own:
                    self.needs.packages.append(package)
                    continue
                named = Requirement(package.requirement)
                for name in sorted(named.extras - seen):
                    self._add(name, {*seen, name}, both(named.marker))

    def _lines(self, value: str) -> Iterator[tuple[str, Origin]]:
        """As for setuptools, a value of one line is split at semicolons, and `file:` names files."""
        paths = [self.path]
        if value.startswith("file:"):
            names = value.removeprefix("file:").split(",")
            paths = [existing_file(name.strip(), self.path.parent).resolve() for name in names]
        for path in paths:
            text = value if path == self.path else self.needs.read(path) + "\n"
            for part in text.split("\n" if "\n" in text else ";"):
                if line := COMMENT.sub("", part).strip():
                    yield line, self.needs.origin(path, rf"(^|[ \t=]){re.escape(line)}[ \t]*($|[#;])")
