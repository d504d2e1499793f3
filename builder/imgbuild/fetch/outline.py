"""What a source's files show of how it is built. Its setup.py is parsed, and never run."""

import ast
import configparser
import re
import warnings
from collections.abc import Iterator, Mapping
from datetime import date
from email.parser import HeaderParser
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel

from imgbuild.fetch.archives import Archive, BadArchive, read_archive
from imgbuild.fetch.recipes import BACK_ENDS, NVIDIA_INDEX
from imgbuild.host.files import MALFORMED
from imgbuild.spec.text import parse_toml

FORMAT = 1
_READ = {
    "PKG-INFO",
    "requires.txt",
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "CMakeLists.txt",
    "meson.build",
}
_NOT_BUILT = re.compile(r"(^|/)(tests?|testing|examples?|samples?|demos?|docs?|benchmarks?|tutorials?)/")
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".pyx", ".cu", ".rs")
_MAKES_EXTENSIONS = re.compile(r"ext_modules|ext-modules|cffi_modules|mypyc|rust_extensions")
_USES_CUDA = re.compile(r"CUDAExtension|CUDA_(HOME|ROOT|PATH)|CUDAToolkit|\bnvcc\b")


class Metadata(BaseModel):
    name: str
    version: str
    requires: list[str] = []
    """As Requires-Dist has them."""
    extras: list[str] = []
    python: str = ""


def core_metadata(text: str, requires_txt: str | None = None) -> Metadata:
    """Read METADATA, or PKG-INFO with the requires.txt of its egg-info."""
    found = _Texts({"METADATA": text, "requires.txt": requires_txt})
    fields = HeaderParser().parsestr(text)
    return Metadata(
        name=canonicalize_name(fields.get("Name", "").strip()),
        version=fields.get("Version", "").strip(),
        requires=[" ".join(line.split()) for line in found.requires or []],
        extras=fields.get_all("Provides-Extra", []),
        python=fields.get("Requires-Python", ""),
    )


def _is_binding(pkg_info: str) -> bool:
    """Tell whether every wheel must have these requirements, by PEP 643."""
    fields = HeaderParser().parsestr(pkg_info)
    dynamic = {field.lower() for field in fields.get_all("Dynamic", [])}
    return fields.get("Metadata-Version", "") >= "2.2" and "requires-dist" not in dynamic


def _project_metadata(project: Mapping[str, Any], published_version: str) -> Metadata | None:
    """Read pyproject.toml's [project], unless it leaves the requirements or the version to the back end."""
    version = project.get("version") or published_version
    if not version or {"dependencies", "optional-dependencies"} & set(project.get("dynamic", [])):
        return None
    extras = project.get("optional-dependencies", {})
    optional = [_under(extra, line) for extra, lines in extras.items() for line in lines]
    return Metadata(
        name=canonicalize_name(project["name"]),
        version=version,
        requires=[*project.get("dependencies", []), *optional],
        extras=list(extras),
        python=project.get("requires-python", ""),
    )


def _under(extra: str, line: str) -> str:
    requirement = Requirement(line)
    marker, requirement.marker = requirement.marker, None
    return f"{requirement} ; {f'({marker}) and ' if marker else ''}extra == '{extra}'"


class _Texts(Distribution):
    def __init__(self, texts: Mapping[str, str | None]) -> None:
        self._texts = texts

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: object) -> Path:
        raise FileNotFoundError(path)


class Outline(BaseModel):
    name: str = ""
    """Where any file states it."""
    static: Metadata | None = None
    """What every wheel of it will have."""
    published: Metadata | None = None
    """What it had on its publisher's machine."""
    build_requires: list[str] = []
    must_ask: bool = False
    """Whether only the back end knows all that the build requires."""
    imports: list[str] = []
    """The modules that setup.py always imports."""
    may_import: list[str] = []
    compiles: bool = False
    has_kernels: bool = False
    uses_cuda: bool = False
    uses_2to3: bool = False
    stub_for: str = ""
    """The index from which its build would only download a wheel."""
    written: date | None = None


def read_outline(path: Path, subdirectory: str) -> Outline:
    archive = read_archive(path, subdirectory, _READ.__contains__)
    texts = {name: text.decode("utf-8-sig", "replace") for name, text in archive.texts.items()}
    if not texts.keys() & {"pyproject.toml", "setup.py", "setup.cfg"}:
        raise BadArchive(f"has no pyproject.toml or setup.py{f' in {subdirectory}' if subdirectory else ''}")
    try:
        return _outline(archive, texts)
    except (configparser.Error, *MALFORMED) as error:
        reason = str(error).splitlines()[0]
        raise BadArchive(f"has a faulty pyproject.toml or setup.cfg ({reason})") from None


def _outline(archive: Archive, texts: dict[str, str]) -> Outline:
    pyproject = parse_toml(texts.get("pyproject.toml", ""))
    project, system, tool = (pyproject.get(key, {}) for key in ("project", "build-system", "tool"))
    config = configparser.ConfigParser(interpolation=None, strict=False)
    config.read_string(texts.get("setup.cfg", ""))
    script = parse_script(archive.texts.get("setup.py", b""))

    published = static = None
    if "PKG-INFO" in texts:
        lists = (name for name in sorted(texts, key=len) if name.endswith(".egg-info/requires.txt"))
        published = core_metadata(texts["PKG-INFO"], texts.get(next(lists, "")))
        static = published if _is_binding(texts["PKG-INFO"]) else None
    if "name" in project:
        static = static or _project_metadata(project, published.version if published else "")

    back_end = re.split(r"[.:]", system.get("build-backend", "setuptools"))[0]
    early = setup_argument(script, "setup_requires", [])
    requires = [*system.get("requires", ["setuptools>=40.8", "wheel"]), *BACK_ENDS.get(back_end, ())]
    requires += ["wheel"] if back_end == "setuptools" else []
    requires += [early] if isinstance(early, str) else early or []
    requires += re.findall(r"(?m)^\s*(\w[^#\n]*)", config.get("options", "setup_requires", fallback=""))

    built = [name for name in archive.files if not _NOT_BUILT.search(name)]
    steering = "\n".join(text for name, text in texts.items() if "/" not in name and name != "PKG-INFO")
    has_code = any(name.endswith(_COMPILED) for name in built)
    stated = published.name if published else project.get("name") or tool.get("poetry", {}).get("name")
    always = set(_modules(node for node in script.body if isinstance(node, ast.Import | ast.ImportFrom)))
    return Outline(
        name=stated
        or config.get("metadata", "name", fallback="")
        or setup_argument(script, "name", "")
        or "",
        static=static,
        published=published,
        build_requires=[str(Requirement(line)) for line in requires],
        must_ask=early is None or back_end not in BACK_ENDS or "backend-path" in system,
        imports=sorted(always),
        may_import=sorted(set(_modules(ast.walk(script))) - always),
        compiles=has_code or bool(_MAKES_EXTENSIONS.search(steering)),
        has_kernels=any(name.endswith(".cu") for name in built),
        uses_cuda=has_code and bool(_USES_CUDA.search(steering)),
        uses_2to3=bool(re.search(r"""use_2to3["'\] ]*[=:] *(True|1)""", steering)),
        stub_for=_stub_for(back_end, tool, stated or "", steering),
        # Back ends that came with pyproject.toml give every file one fixed time.
        written=None if system or archive.newest.year < 2000 else archive.newest,
    )


def _stub_for(back_end: str, tool: dict[str, Any], name: str, steering: str) -> str:
    if back_end in ("wheel_stub", "nvidia_stub"):
        address = str(tool.get("wheel_stub", {}).get("index_url", "")).rstrip("/")
        return address if re.fullmatch(r"https?://[\w.:/-]+", address) else NVIDIA_INDEX
    # Before wheel-stub, these had a setup.py that ran pip, or only printed the address.
    is_nvidias = re.fullmatch(r"tensorrt.*-(libs|bindings)|nvidia-.*", name)
    return NVIDIA_INDEX if is_nvidias and re.search(r"pypi\.(ngc\.)?nvidia\.com|ERROR\.txt", steering) else ""


def parse_script(script: bytes) -> ast.Module:
    """Parse setup.py. What this Python cannot parse is left to the image's."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(script)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def setup_argument(script: ast.Module, name: str, default: Any) -> Any:
    """Return a keyword argument of setup(), or None if it is computed."""
    for call in (node for node in ast.walk(script) if isinstance(node, ast.Call)):
        for keyword in call.keywords if ast.unparse(call.func).endswith("setup") else ():
            if keyword.arg == name:
                try:
                    return ast.literal_eval(keyword.value)
                except ValueError:
                    return None
    return default


def _modules(nodes: Iterator[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
