"""A Python project's requirements, its Python, and how its own code gets into the image."""

import re

from packaging.specifiers import SpecifierSet

from imgbuild.errors import BadInput
from imgbuild.solve.search.validate import PYTHONS
from imgbuild.spec.problems import Invalid
from imgbuild.spec.projects.poetry import poetry_range
from imgbuild.spec.projects.pyproject import Table
from imgbuild.spec.text import parse_toml
from imgbuild.starting.findings import Findings, from_images

# The most exact comes first.
_REQUIREMENTS = (
    "uv.lock",
    "pylock.toml",
    "poetry.lock",
    "requirements.txt",
    "requirements/base.txt",
    "requirements/prod.txt",
    "pyproject.toml",
)


def read_pyproject(found: Findings) -> Table:
    try:
        return (
            parse_toml(found.text_of("pyproject.toml")) if (found.folder / "pyproject.toml").is_file() else {}
        )
    except Invalid as fault:
        raise BadInput(f"pyproject.toml: {fault.message}", fault.remedy) from None


def project_name(pyproject: Table) -> str:
    return str(pyproject.get("project", {}).get("name") or _poetry(pyproject).get("name", ""))


def add_requirements(found: Findings, pyproject: Table) -> None:
    project = pyproject.get("project", {})
    is_static = _poetry(pyproject) or (project and "dependencies" not in project.get("dynamic", []))
    for name in _REQUIREMENTS:
        if (found.folder / name).is_file() and (is_static or name != "pyproject.toml"):
            found.read.append(name)
            found.add("requirements", from_images(name))
            break
    else:
        if project or (found.folder / "setup.py").is_file():
            found.read.append("pyproject.toml" if project else "setup.py")
            found.add("packages", "..")
    if optional := [*project.get("optional-dependencies", {}), *pyproject.get("dependency-groups", {})]:
        found.left.append(f"the extras and groups {', '.join(optional)}; add one as 'FILE[{optional[0]}]'")


def choose_python(found: Findings, pyproject: Table) -> None:
    """Take the project's Python, or else the base's own if it allows that."""
    pinned = (
        re.match(r"\D*(3\.\d+)", found.text_of(".python-version"))
        if (found.folder / ".python-version").is_file()
        else None
    )
    wanted = found.keys.pop("python", None) or (pinned and pinned[1])
    stated = pyproject.get("project", {}).get("requires-python")
    limits = SpecifierSet(
        stated or poetry_range(_poetry(pyproject).get("dependencies", {}).get("python", ""))
    )
    allowed = [it for it in ("3.11", *PYTHONS) if any(f"{it}.{patch}" in limits for patch in range(30))]
    chosen = wanted if wanted in allowed else next(iter(allowed), "3.11")
    if (wanted and wanted != chosen) or not allowed:
        found.left.append(f"Python {wanted or limits}; the image has {chosen}")
    found.keys |= {"python": chosen} if chosen != "3.11" else {}


def add_code(found: Findings, pyproject: Table) -> None:
    """Copy the project. It is also installed if it has commands or compiles, which copying cannot give."""
    keys, folder = found.keys, found.folder
    module = re.sub(r"[-.]", "_", project_name(pyproject)).lower()
    source = "src" if (folder / "src" / module / "__init__.py").is_file() else ""
    project = pyproject.get("project", {})
    has_commands = any(project.get(key) or _poetry(pyproject).get(key) for key in ("scripts", "entry-points"))
    has_own_build = (folder / "setup.py").is_file() and b"ext_modules" in (folder / "setup.py").read_bytes()
    is_installed = any(re.fullmatch(r"\.\.(\[.*)?", it) for it in keys.get("packages", []))
    if not is_installed and (has_commands or has_own_build):
        found.add("packages", "..")
        is_installed = True

    if not any(name.endswith(".py") or (folder / name[3:]).is_dir() for name in keys.get("copy", {})):
        found.set("copy", "..", keys.setdefault("workdir", "/app"))
    if home := keys["copy"].get(".."):
        # Each other copy into that folder was only there for a Dockerfile's cache.
        same = [
            name
            for name, target in keys["copy"].items()
            if name.count("/") == 1
            and target.rstrip("/") in (home.rstrip("/"), f"{home.rstrip('/')}{name[2:]}")
        ]
        keys["copy"] = {
            name: it for name, it in keys["copy"].items() if name not in same or (folder / name[3:]).is_dir()
        }
        if module and (folder / source / module / "__init__.py").is_file() and not is_installed:
            keys.setdefault("env", {}).setdefault(
                "PYTHONPATH", f"{home.rstrip('/')}/{source}".rstrip("/") or "/"
            )
            found.add("imports", module)


def _poetry(pyproject: Table) -> Table:
    return dict(pyproject.get("tool", {}).get("poetry", {}))
