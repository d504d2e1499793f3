"""setup.cfg. setuptools' own reader imports what `attr:` names, so a test compares this one with it."""

import configparser
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from imgbuild.spec.model import Origin, Support
from imgbuild.spec.packages import COMMENT, existing_file, parse_package
from imgbuild.spec.projects.hosts import pythons_in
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

        own = canonicalize_name(self.metadata.get("name", ""))
        wanted = ["", *chosen]
        for extra in wanted:
            value = self.extras.get(extra, "") if extra else options.get("install-requires", "")
            for line, origin in self._lines(value):
                with needs.noting(origin):
                    if (package := parse_package(line, origin)).name != own:
                        needs.packages.append(package)
                    else:
                        named = re.findall(r"[\w.-]+", "".join(re.findall(r"\[(.*?)\]", line)))
                        wanted += [it for it in map(canonicalize_name, named) if it not in wanted]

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
