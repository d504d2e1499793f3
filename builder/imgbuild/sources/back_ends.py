"""Which files a folder's build back end packs although git ignores them. Its setup.py is parsed, never run.

The back end makes the last choice, in its container. So a pattern may match too much, but not too little.
"""

import configparser
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgbuild.files import MALFORMED
from imgbuild.sources.outline import parse_script, setup_argument
from imgbuild.spec.text import parse_toml

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
# The build writes this file anew, and only a checkout that has been built in has it.
_VERSION_FILE = re.compile(r"""(?:version[-_]file|write_to)["']?\s*[=:]\s*["']([^"']+)""")


@dataclass
class Claims:
    """Patterns are as in .gitignore, and start from the project's folder."""

    text: str
    """All of the project's settings."""
    back_end: str = ""
    module: str = ""
    inside: list[str] = field(default_factory=list)
    """These count only within an import package."""
    paths: list[str] = field(default_factory=list)
    """Globs that count anywhere."""

    @property
    def packs_tracked(self) -> bool:
        """Whether it asks git for its data files."""
        return self.back_end == "setuptools" and bool(re.search("setuptools[-_]scm", self.text))

    @property
    def written(self) -> list[str]:
        return ["*.pyc", *(f"**/{posixpath.normpath(it)}" for it in _VERSION_FILE.findall(self.text))]


def read_claims(folder: Path) -> Claims:
    def text_of(name: str) -> str:
        return (folder / name).read_text("utf-8-sig", "replace") if (folder / name).is_file() else ""

    texts = {name: text_of(name) for name in (*PROJECT_FILES, "MANIFEST.in")}
    claims = Claims("\n".join(texts.values()))
    # Locking says what is wrong with a faulty file.
    try:
        _read(claims, texts)
    except (configparser.Error, *MALFORMED):
        return Claims(claims.text)
    return claims


def _read(claims: Claims, texts: dict[str, str]) -> None:
    pyproject = parse_toml(texts["pyproject.toml"])

    def at(path: str, default: Any = ()) -> Any:
        value: Any = pyproject
        for key in path.split("."):
            value = value.get(key, {})
        return value or default

    claims.back_end = re.split(r"[.:]", at("build-system.build-backend", "setuptools"))[0]
    names = ("tool.flit.module.name", "tool.uv.build-backend.module-name", "project.name", "tool.poetry.name")
    claims.module = next(_strings([at(it) for it in names]), "").replace("-", "_").partition(".")[0].lower()
    match claims.back_end:
        case "flit_core" | "pdm" | "uv_build":
            claims.inside += ["*"]
            keys = [
                "flit.external-data",
                "uv.build-backend.data",
                "pdm.build.includes",
                "pdm.build.wheel-data",
            ]
            claims.paths += _strings([at(f"tool.{it}") for it in keys])
        case "hatchling":
            for table in ("tool.hatch.build", "tool.hatch.build.targets.wheel"):
                artifacts = at(f"{table}.artifacts")
                claims.inside += ["*"] if at(f"{table}.ignore-vcs") else artifacts
                claims.paths += [it for it in artifacts if "/" in it.rstrip("/") and it[0] != "!"]
                for key in ("force-include", "shared-data", "shared-scripts"):
                    claims.paths += at(f"{table}.{key}")
        case "poetry":
            claims.paths += [it["path"] if isinstance(it, dict) else it for it in at("tool.poetry.include")]
        case "scikit_build_core" | "mesonpy":
            claims.paths += at("tool.scikit-build.sdist.include")
        case _:
            _read_setuptools(claims, texts, at("tool.setuptools", {}))


def _read_setuptools(claims: Claims, texts: dict[str, str], table: dict[str, Any]) -> None:
    for line in re.sub(r"\\\n|#.*", " ", texts["MANIFEST.in"]).splitlines():
        verb, *words = line.split() or [""]
        sign = "!" if "exclude" in verb or verb == "prune" else ""
        if verb == "include":
            claims.paths += words
        elif verb.startswith("recursive-"):
            claims.inside += [f"{sign}/{posixpath.normpath(f'{words[0]}/**/{it}')}" for it in words[1:]]
        elif verb.startswith("global-"):
            claims.inside += [f"{sign}**/{it}" for it in words]
        else:
            below = "/**" if verb in ("graft", "prune") else ""
            claims.inside += [f"{sign}/{posixpath.normpath(it + below)}" for it in words]

    config = configparser.ConfigParser(interpolation=None, strict=False)
    config.read_string(texts["setup.cfg"])
    script = parse_script(texts["setup.py"].encode())

    def tables(key: str) -> Iterator[tuple[str, Any]]:
        yield from table.get(key.replace("_", "-"), {}).items()
        for name, text in config.items(f"options.{key}") if config.has_section(f"options.{key}") else ():
            yield name, re.findall(r"[^\s,]+", text)
        yield from dict(setup_argument(script, key, None) or {}).items()

    claims.inside += ["*.py", "*.pyi", "py.typed"]
    if (
        re.search(r"\bpackage_data\b", texts["setup.py"])
        and setup_argument(script, "package_data", None) is None
    ):
        claims.inside += ["*"]
    # With package_dir, a package's folder may have any name.
    is_renamed = any(dict(tables("package_dir"))) or "package_dir" in texts["setup.cfg"]
    for package, globs in tables("package_data"):
        start = "**" if is_renamed or package in ("", "*") else f"**/{package.replace('.', '/')}"
        claims.inside += [posixpath.normpath(f"{start}/{it}") for it in _strings(globs)]
    claims.paths += _strings([files for _, files in tables("data_files")])
    claims.paths += _strings([it.get("file") for it in table.get("dynamic", {}).values()])
    modules = [table.get("py-modules"), setup_argument(script, "py_modules", None)]
    claims.paths += [f"{start}{it}.py" for it in _strings(modules) for start in ("", "src/")]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)
