"""What a project's own packaging and code say about its image: its name, its Python, and how it gets in."""

import configparser
import posixpath
import re
import shlex
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

from imgbuild.check.uses import follow_imports
from imgbuild.fetch.setup_script import SetupScript
from imgbuild.host import process
from imgbuild.project.findings import Findings, blaming, from_images
from imgbuild.solve.search import PYTHONS
from imgbuild.spec.projects.hosts import MINORS, USUAL_PYTHON, pythons_in
from imgbuild.spec.projects.needs import Offer
from imgbuild.spec.projects.reading import describe
from imgbuild.spec.text import parse_toml

_YEAR = timedelta(days=365)
_NOT_THE_PROGRAM = re.compile(r"(^|/)(docs?|tests?|examples?|benchmarks?|third.?party|v?env)/")
_STARTS = re.compile(r"(?!setup|conftest|noxfile|test)(scripts/)?\w+\.py|(src/)?\w+/__main__\.py")
SITE = "/opt/venv/lib/python/site-packages"
_COMPILES = re.compile(r"ext[-_]modules|\b(scikit_build_core|skbuild|mesonpy|maturin)\b")
_WRITES_IN_SETUP = re.compile(r"""open\(.*["']w[bt+]?["']|\.write_text\(|["']version_file["']|\bwrite_to\b""")
_WRITES_IN_SETTINGS = re.compile(r"(?m)^\s*([\w.]+\.)?(version[-_]file|write_to)\s*=")
_SECTIONS = "about|contents|features|getting started|install(ation)?|introduction|news|overview|updates?"


@dataclass(frozen=True)
class Packaging:
    """From pyproject.toml, setup.cfg and setup.py, which is parsed and never run."""

    name: str
    description: str
    pythons: tuple[str, ...]
    extras: tuple[str, ...]
    """With the dependency groups."""
    lists_in: str
    """The file that has its dependencies. It is setup.py if only a build can tell them."""
    has_commands: bool
    generates: bool
    """Whether its build makes files that its code may import, such as an extension or version.py."""
    settings: str
    """The text of setup.py and pyproject.toml."""


def read_packaging(found: Findings) -> Packaging:
    def text(name: str) -> str:
        return found.text_of(name) if (found.folder / name).is_file() else ""

    toml = text("pyproject.toml")
    with blaming("pyproject.toml"):
        pyproject = parse_toml(toml)
        offer = describe(found.folder / "pyproject.toml") if pyproject else Offer()
    project, poetry = pyproject.get("project", {}), pyproject.get("tool", {}).get("poetry", {})
    config = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error):  # It may be there only for a linter.
        config.read_string(text("setup.cfg"))
    setup = text("setup.py")
    script, settings = SetupScript(setup.encode()), f"{setup}\n{toml}"

    def stated(key: str, section: str = "metadata") -> str:
        value = config.get(section, key, fallback="") or script.argument(key, "")
        return value if isinstance(value, str) and not value.startswith(("file:", "attr:")) else ""

    if poetry or (project and "dependencies" not in project.get("dynamic", [])):
        lists_in = "pyproject.toml"
    elif config.has_option("options", "install_requires") and "install_requires" not in setup:
        lists_in = "setup.cfg"
    else:
        lists_in = "setup.py" if setup else "pyproject.toml" if project else ""
    in_setup = tuple(config["options.extras_require"]) if "options.extras_require" in config else ()
    pythons = offer.pythons if offer.pythons != MINORS else pythons_in(stated("python_requires", "options"))
    has_scripts = any(it.get(key) for it in (project, poetry) for key in ("scripts", "entry-points"))
    return Packaging(
        name=project.get("name") or poetry.get("name") or stated("name"),
        description=project.get("description") or poetry.get("description") or stated("description"),
        pythons=pythons,
        extras=(*offer.extras, *offer.groups, *(in_setup if lists_in == "setup.cfg" else ())),
        lists_in=lists_in,
        has_commands=has_scripts or config.has_section("options.entry_points") or "console_scripts" in setup,
        generates=bool(
            _COMPILES.search(settings) or _WRITES_IN_SETUP.search(setup) or _WRITES_IN_SETTINGS.search(toml)
        ),
        settings=settings,
    )


def title(found: Findings) -> str:
    """Return the README's first heading without its markup, unless that only starts a section."""
    readme = next(
        (it for it in sorted(found.folder.glob("[Rr][Ee][Aa][Dd][Mm][Ee].md")) if it.is_file()), None
    )
    head = readme.read_text(encoding="utf-8-sig", errors="replace")[:5000] if readme else ""
    heading = re.search(r"(?m)^#{1,2} +(.+)|<h1[^>]*>(.+)</h1>", head.partition("```")[0])
    linked = re.sub(r"<[^>]*>|!\[[^]]*\]\([^)]*\)|[*`]", " ", heading[1] or heading[2]) if heading else ""
    text = " ".join(re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", linked).split())
    return "" if re.match(rf"(?i)\W*({_SECTIONS})\W*(:|$)", text) else text


def dormant_since(found: Findings) -> date | None:
    """Return the day of the last commit to the code or to the files that were read, if over a year ago."""
    command = ["git", "--no-pager", "log", "-1", "--no-show-signature", "--format=%cs", "--", "*.py"]
    with suppress(FileNotFoundError, ValueError):
        day = date.fromisoformat(process.run([*command, *found.read], cwd=found.folder).stdout.strip())
        return day if date.today() - day > _YEAR else None
    return None


def stated_python(found: Findings) -> str | None:
    if "python" in found.hints or not (found.folder / ".python-version").is_file():
        return found.hints.pop("python", None)
    pinned = re.search(r"(?m)^[^#\d\n]*(3\.\d+)", found.text_of(".python-version"))
    return pinned[1] if pinned else None


def fitting_pythons(found: Findings, packaging: Packaging, wanted: str | None, day: date | None) -> list[str]:
    """List the Pythons that the project allows, the nearest to the authors' first."""
    # Python 3.N came in October 2011 + N, and most packages had wheels for it a year later.
    usual = min(_minor(USUAL_PYTHON), (day - 1.75 * _YEAR).year - 2011) if day else _minor(USUAL_PYTHON)
    offered = pythons_near(wanted or f"3.{usual}")
    allowed = [it for it in offered if it in packaging.pythons]
    nearest = allowed or offered
    if (wanted and wanted != nearest[0]) or not allowed:
        why = "the project's metadata rules out" if wanted in PYTHONS else "imgbuild does not offer"
        what = f"Python {wanted}" if wanted else "the project's Python"
        found.left.append(f"{what}, which {why}; the image has {nearest[0]}")
    return nearest


def pythons_near(python: str) -> list[str]:
    """List those that imgbuild offers, the nearest first, and of two as near the older."""
    return sorted(PYTHONS, key=lambda it: abs(_minor(it) - _minor(python)))


def _minor(python: str) -> int:
    return int(python.split(".")[1])


def imported_modules(found: Findings) -> Counter[str]:
    """Count the files of the project's program that always import each module."""
    codes = _program(found).values()
    return Counter(name for code in codes for name in set(re.findall(r"(?m)^(?:from|import) (\w+)", code)))


def needed_modules(found: Findings) -> set[str]:
    """List the modules from elsewhere without which one of the project's scripts does not start."""
    program = _program(found)
    names = follow_imports(program, filter(_STARTS.fullmatch, program))[1]
    # A script may put any of the project's folders on its path.
    own = {part.removesuffix(".py") for path in program for part in path.split("/")}
    own |= {path.name for path in found.folder.iterdir()}
    return names - own - sys.stdlib_module_names


def _program(found: Findings) -> dict[str, str]:
    paths = (path for depth in range(5) for path in found.folder.glob("[!.]*/" * depth + "*.py"))
    named = {path.relative_to(found.folder).as_posix(): path for path in paths if path.is_file()}
    return {
        name: it.read_text(errors="replace")
        for name, it in named.items()
        if not _NOT_THE_PROGRAM.search(name)
    }


def add_code(found: Findings, packaging: Packaging, *, copies: bool, installs: bool) -> None:
    """Copy the project. It is also installed for its commands and built files, which a copy lacks."""
    keys, folder = found.keys, found.folder
    if installs and (packaging.has_commands or packaging.generates) and not found.installs_itself:
        found.add("packages", "..")
    if copies:
        found.set("copy", "..", keys.setdefault("workdir", "/app"))

    names = [re.sub(r"[-.]", "_", it).lower() for it in (packaging.name, folder.name) if packaging.name]
    places = ((source, name) for name in names for source in ("src", ""))
    source, module = next((it for it in places if folder.joinpath(*it, "__init__.py").is_file()), ("", ""))
    home = keys.get("copy", {}).get("..")
    if isinstance(home, str) and module and not found.installs_itself:
        keys.setdefault("env", {}).setdefault("PYTHONPATH", f"{home.rstrip('/')}/{source}".rstrip("/") or "/")
        found.add("imports", module)
    if packaging.generates and found.installs_itself:
        _add_built_files(found, folder / source / module if module else _built_package(folder, packaging))


def _built_package(folder: Path, packaging: Packaging) -> Path | None:
    """Find a package that is not named for its project, by a version file or an extension that it gets."""
    for package in sorted(it.parent for it in folder.glob("*/__init__.py")):
        version = rf"""["']{re.escape(package.name)}["', /]+_*version_*\.py"""
        extension = rf"""Extension\(\s*(name *= *)?["']{re.escape(package.name)}\."""
        if re.search(f"{version}|{extension}", packaging.settings):
            return package
    return None


def _add_built_files(found: Findings, package: Path | None) -> None:
    """Give a copy that hides the installed package what `pip install -e` would leave in it."""
    keys = found.keys
    if not package or (package.parent != found.folder and "PYTHONPATH" not in keys.get("env", {})):
        return
    path = from_images(package.relative_to(found.folder).as_posix())
    for source, target in keys.get("copy", {}).items():
        if f"{path}/".startswith(f"{source}/"):
            copy = posixpath.normpath(posixpath.join(target, posixpath.relpath(path, source)))
            step = shlex.join(["cp", "-RT", f"{SITE}/{package.name}", copy])
            keys["run"] = [step, *keys.get("run", ())]
