"""What a project's files say about its image: its requirements, its Python, and how its code gets in."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from imgbuild.errors import BadInput
from imgbuild.solve.search import PYTHONS
from imgbuild.spec import limits, values
from imgbuild.spec.credentials import is_credential, is_secret_name, masked
from imgbuild.spec.projects.pyproject import Table, poetry_range
from imgbuild.spec.reading import read_yaml
from imgbuild.spec.text import Invalid, parse_toml, read_text, shown

# The image has its own Python and CUDA.
_NOT_FROM_APT = re.compile(
    r"python[\d.]*(-(pip|venv|dev|distutils|setuptools|wheel|is-python3))?|cuda-.*|lib(cudnn|nccl|cublas).*"
)
# A command that may have a password among its words, where no name marks it.
_MAY_LOG_IN = re.compile(
    r"(?i)token(?!iz)|secret|pass|pw|key|auth|log.?in|cred|licen[cs]e|netrc|user|\b(echo|printf)\b|\w:\S+@"
    r"|(?<!mkdir)\s-(?-i:[aupw])"
)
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


@dataclass
class Findings:
    """Paths start from `folder`, the project's."""

    folder: Path
    read: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """What could not be carried over."""
    keys: dict[str, Any] = field(default_factory=dict)
    """As the spec will have them."""
    hints: dict[str, str] = field(default_factory=dict)
    """The `cuda`, `cudnn`, `flavor` and `python` that the authors used. Each gives way to the packages."""
    preferred: dict[str, str] = field(default_factory=dict)
    """The versions of packages that a Dockerfile's base holds. They too give way."""
    torch_index: str = ""
    """PyTorch's own index, which is needed only if the default one lacks that build."""

    def add(self, key: str, *entries: str) -> None:
        self.keys[key] = list(dict.fromkeys([*self.keys.get(key, []), *entries]))

    def set(self, key: str, name: str, value: str) -> None:
        self.keys.setdefault(key, {})[name] = value

    def set_variable(self, key: str, name: str, value: str, where: str) -> None:
        """Set a variable or a label, unless it is a credential or awaits one."""
        if is_credential(name, value) or (not value and is_secret_name(name)):
            self.withhold(name, where)
        else:
            self.set(key, name, value)

    def withhold(self, name: str, where: str) -> None:
        self.left.append(f"{where}: {name}, which may be a secret; pass it with `imgbuild run -e`")

    def add_apt(self, name: str) -> None:
        if python := re.fullmatch(r"python(3\.\d+)", name):
            self.keys["python"] = python[1]
        if not _NOT_FROM_APT.fullmatch(name):
            try:
                # A version is that of another distribution.
                self.add("apt", values.apt_package(name.partition("=")[0]))
            except Invalid:
                self.left.append(f"the OS package {shown(name)}")

    def text_of(self, name: str) -> str:
        self.read.append(name)
        try:
            return read_text(self.folder / name, limits.REQUIREMENTS_BYTES)
        except Invalid as fault:
            raise BadInput(f"{name}: {fault.message}", fault.remedy) from None

    def yaml_of(self, name: str) -> dict[str, Any]:
        """Read a YAML map with every value as text, so that 3.10 stays 3.10."""
        self.read.append(name)
        document = read_yaml(self.folder / name)
        if not isinstance(document, dict):
            raise BadInput(f"{name} is not a map of keys", "Fix it, or move it away.")
        return document


def quoted(command: str) -> str:
    """Quote a command for the list of what is left. Of one that may log in, give only names and places."""
    text = masked(" ".join(command.split()))
    if _MAY_LOG_IN.search(re.sub(r"://\*+@", "", text)):
        names = re.findall(r"(?:\$\{?|(?<!\S)(?=\w+=))([A-Z][A-Z_]*)\b", text)
        program = re.findall(r"^[\w./*{-]+", text)
        places = re.findall(r"(?<=> )[~/]\S+|https?://[\w.*@-]+", text)
        text = " ".join(dict.fromkeys([*program, "...", *filter(is_secret_name, names), *places]))
    return text if len(text) <= 100 else f"{text[:97]}..."


def from_images(path: str) -> str:
    """Spell one of the project's paths as a spec in images/ names it."""
    return "/".join(["..", *(part for part in path.split("/") if part not in ("", "."))])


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
    best_first = sorted(PYTHONS, key=lambda it: abs(PYTHONS.index(it) - PYTHONS.index("3.11")))
    allowed = [it for it in best_first if any(f"{it}.{patch}" in limits for patch in range(30))]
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
