"""One entry of `requirements`: which kind of file it names, and which extras and groups."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from packaging.utils import canonicalize_name

from imgbuild.host.credentials import redact
from imgbuild.host.files import MALFORMED
from imgbuild.spec.model import Origin
from imgbuild.spec.packages import existing_file
from imgbuild.spec.projects.locks import Pylock, UvLock
from imgbuild.spec.projects.needs import Needs, Offer
from imgbuild.spec.projects.pip_files import parse_line, read_pip_file, use_options, with_variables
from imgbuild.spec.projects.pipenv import Pipfile
from imgbuild.spec.projects.pyproject import Pyproject
from imgbuild.spec.projects.setup_cfg import SetupCfg
from imgbuild.spec.text import Invalid, InvalidAt

_CHOICE = re.compile(r"(.*(?:\.toml|\.lock|\.cfg|Pipfile))\s*(?:\[([^]]*)\]|:([\w.:-]+))")


class _Reader(Protocol):
    @property
    def offer(self) -> Offer: ...

    def read(self, chosen: Collection[str]) -> None: ...


def read_requirements(entry: str, named_at: Origin, needs: Needs) -> None:
    """Read an entry, which is a file, pip's options, or a file with options after it."""
    name, *options = re.split(r"(?:^|\s+)(?=--[a-z]|-[fi]\s)", entry, maxsplit=1)
    known = len(needs.packages)
    if name:
        _read_file(name, named_at, needs)
    for text in options:
        with needs.noting(named_at, "requirements"):
            if redact(plain := re.sub(r"(?:[\w.-]+:)?\$\{\w+\}@|\$\{\w+\}:", "", text)) != plain:
                remedy = "Write the password as ${VARIABLE}, or put the login in ~/.netrc."
                raise Invalid("an index's address must hold no password, since specs are committed", remedy)
            install = parse_line(with_variables(text))
            if name and install.no_deps:
                needs.packages[known:] = [replace(it, no_deps=True) for it in needs.packages[known:]]
                install.no_deps = False
            use_options(install, named_at, needs)


def _read_file(entry: str, named_at: Origin, needs: Needs) -> None:
    choice = _CHOICE.fullmatch(entry)
    names = re.findall(r"[\w.-]+", choice[2] or choice[3] or "") if choice else []
    chosen = list(map(canonicalize_name, names))
    origin = named_at
    try:
        path = existing_file(choice[1] if choice else entry, named_at.file.parent).resolve()
        origin = Origin(path, 1)
        with _well_formed():
            if reader := _reader(path, needs):
                reader.read(chosen)
            else:
                read_pip_file(path, needs)
    except Invalid as fault:
        with needs.noting(origin if isinstance(fault, InvalidAt) else named_at, "requirements"):
            raise


def describe(path: Path) -> Offer:
    """Say which Pythons a file allows, and which extras and groups it has. Raises Invalid."""
    with _well_formed():
        reader = _reader(path.resolve(), Needs([]))
        return reader.offer if reader else Offer()


def _reader(path: Path, needs: Needs) -> _Reader | None:
    """Return None for a requirements file."""
    if path.name == "uv.lock":
        return UvLock(path, needs)
    if path.match("pylock*.toml"):
        return Pylock(path, needs)
    if path.name in ("Pipfile", "Pipfile.lock"):
        return Pipfile(path, needs)
    if path.suffix == ".cfg":
        return SetupCfg(path, needs)
    if path.suffix in (".py", ".yml", ".yaml") or path.name == "pdm.lock":
        remedy = "For a setup.py, list its folder under `packages`. For others, try `imgbuild init`."
        raise Invalid(f"{path.name} is not a kind of file that `requirements` reads", remedy)
    if path.suffix != ".toml" and path.name != "poetry.lock":
        return None
    project = Pyproject(path, needs) if path.suffix == ".toml" else None
    if project and not _is_poetrys(project):
        return project
    # poetry-core is slow to import.
    from imgbuild.spec.projects.poetry import PoetryLock, PoetryProject

    return PoetryProject(project) if project else PoetryLock(path, needs)


def _is_poetrys(project: Pyproject) -> bool:
    """A project that has moved to uv may have kept Poetry's tables."""
    has_moved = project.uv and "dependencies" in project.project
    return "poetry" in project.tool and not has_moved


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except Invalid:
        raise
    except (*MALFORMED, AssertionError) as error:
        message = f"an entry is missing or has the wrong type ({' '.join(redact(str(error)).split())[:200]})"
        raise InvalidAt(1, message, "Check the file with the tool that it belongs to.") from None
