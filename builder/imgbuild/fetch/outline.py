"""What a source's files show of how it is built. Its setup.py is parsed, and never run."""

import configparser
import re
import sys
from collections.abc import Mapping
from datetime import date
from email.parser import HeaderParser
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel

from imgbuild.fetch.archives import Archive, BadArchive, read_archive
from imgbuild.fetch.recipes import BACK_ENDS, NVIDIA_INDEX
from imgbuild.fetch.setup_script import SetupScript
from imgbuild.host.files import MALFORMED
from imgbuild.spec.text import parse_toml

FORMAT = 3
_SETTINGS = ("pyproject.toml", "setup.py", "setup.cfg")
_READ = {*_SETTINGS, "PKG-INFO", "requires.txt", "CMakeLists.txt", "meson.build", ".gitmodules"}
_NOT_BUILT = re.compile(r"(^|/)(tests?|testing|examples?|samples?|demos?|docs?|benchmarks?|tutorials?)/")
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".pyx", ".cu", ".rs")
_MAKES_EXTENSIONS = re.compile(r"ext_modules|ext-modules|cffi_modules|mypyc|rust_extensions")
_USES_CUDA = re.compile(r"CUDAExtension|CUDA_(HOME|ROOT|PATH)|CUDAToolkit|\bnvcc\b")
_MAY_COMPILE = re.compile(
    r"(?i)ext.modules|extension|nvcc|cmake|build_ext|hatch\.build.*hooks|poetry\.build|build\.py"
)
_CHANGES_METADATA = re.compile(r"egg_info|distclass|_scm|pbr")
_REQUIREMENTS = ("install_requires", "extras_require", "python_requires")
# What gives a setup.py the same answer on every machine.
_STEADY = re.compile(
    r"(os\.path|os\.(curdir|pardir|sep|getcwd|listdir|walk)|pathlib|io|codecs|glob|re|json|configparser"
    r"|itertools|functools|collections|typing|textwrap|setuptools|distutils\.core|warnings)(\..*)?"
)
# Neither these nor the standard library know the stack, unless they start a program or other code.
_BUILD_TOOLS = {
    "setuptools",
    "distutils",
    "pkg_resources",
    "packaging",
    "wheel",
    "versioneer",
    "setuptools_scm",
}
_ASKS_AROUND = {"subprocess", "importlib", "ctypes", "shutil"}
# No build requirement but these is known to leave the metadata alone.
_PLAIN_TOOLS = {"setuptools", "wheel", "torch", "numpy", "cython", "ninja", "packaging", "pybind11"}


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


def _stated_metadata(script: SetupScript, config: configparser.ConfigParser) -> Metadata | None:
    """Read setup.py and setup.cfg, if they spell all of it out."""

    def value(section: str, key: str, default: Any) -> Any:
        return script.argument(key, config.get(section, key, fallback=default))

    def listed(lines: str | list[str]) -> list[str]:
        return re.findall(r"(?m)^\s*([^#\s].*?)(?: +#.*)?$", lines) if isinstance(lines, str) else [*lines]

    section = "options.extras_require"
    extras = script.argument("extras_require", dict(config[section]) if section in config else {})
    name, version = value("metadata", "name", None), value("metadata", "version", "0.0.0")
    requires, python = value("options", "install_requires", []), value("options", "python_requires", "")
    # A colon starts attr:, file: or an extra's marker. On one line of setup.cfg, a semicolon parts a list.
    if None in (name, version, requires, python, extras) or ":" in "".join([str(version), *extras]):
        return None
    if any(";" in it and "\n" not in it for it in (requires, *extras.values()) if isinstance(it, str)):
        return None
    try:
        return Metadata(
            name=canonicalize_name(name),
            version=str(version),
            requires=[
                *(str(Requirement(line)) for line in listed(requires)),
                *(_under(extra, line) for extra, lines in extras.items() for line in listed(lines)),
            ],
            extras=list(extras),
            python=python,
        )
    except (InvalidRequirement, TypeError):
        return None  # setuptools was more lenient once.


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
    follows_stack: bool = False
    """Whether its requirements or its version may depend on the torch or the CUDA at hand."""
    build_requires: list[str] = []
    must_ask: bool = False
    """Whether only the back end knows all that the build requires."""
    imports: list[str] = []
    """The modules that setup.py always imports."""
    may_import: list[str] = []
    compiles: bool = False
    has_kernels: bool = False
    gpu_code: list[str] = []
    """What its kernels are compiled to, if it has a fixed list."""
    uses_cuda: bool = False
    needs_rust: bool = False
    absent_submodules: list[str] = []
    """Those that its build names, if none has been checked out."""
    uses_2to3: bool = False
    stub_for: str = ""
    """The index from which its build would only download a wheel."""
    written: date | None = None


def read_outline(path: Path, subdirectory: str) -> Outline:
    archive = read_archive(path, subdirectory, _READ.__contains__)
    texts = {name: text.decode("utf-8-sig", "replace") for name, text in archive.texts.items()}
    if not texts.keys() & set(_SETTINGS):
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
    script = SetupScript(archive.texts.get("setup.py", b""))

    back_end = re.split(r"[.:]", system.get("build-backend", "setuptools"))[0]
    is_hidden = script.has_hidden_arguments and "setup_requires" in texts.get("setup.py", "")
    early = script.argument("setup_requires", None if is_hidden else [])
    requires = [*system.get("requires", ["setuptools>=40.8", "wheel"]), *BACK_ENDS.get(back_end, ())]
    requires += ["wheel"] if back_end == "setuptools" else []
    requires += [early] if isinstance(early, str) else early or []
    requires += re.findall(r"(?m)^\s*(\w[^#\n]*)", config.get("options", "setup_requires", fallback=""))
    build = tool.get("hatch", {}).get("build", {})
    hooks = build.get("hooks", {}) | build.get("targets", {}).get("wheel", {}).get("hooks", {})
    requires += [line for hook in hooks.values() for line in hook.get("dependencies", [])]
    # A hook's own code may name more, and a build may want the project's requirements too.
    has_own_hook = "custom" in hooks or "require-runtime-" in texts.get("pyproject.toml", "")
    names = {canonicalize_name(Requirement(line).name) for line in requires}
    is_usual = back_end in BACK_ENDS and "backend-path" not in system
    steering = "\n".join(
        text for name, text in texts.items() if "/" not in name and name not in ("PKG-INFO", ".gitmodules")
    )

    published, static = _published(texts, script, back_end if is_usual else "")
    is_plain = back_end == "setuptools" and is_usual and early is not None and names <= _PLAIN_TOOLS
    if "name" in project:
        static = static or _project_metadata(project, published.version if published else "")
    elif is_plain and not (script.has_hidden_arguments or _CHANGES_METADATA.search(steering)):
        static = static or _stated_metadata(script, config)

    built = [name for name in archive.files if not _NOT_BUILT.search(name)]
    has_code = any(name.endswith(_COMPILED) for name in built)
    # Many a repository has kernels that its own package does not build.
    may_compile = (
        not is_usual or BACK_ENDS[back_end] or script.has_hidden_arguments or _MAY_COMPILE.search(steering)
    )
    has_rust = any(name.endswith("Cargo.toml") for name in built) and not re.search(
        r"optional *= *[Tt]rue *[,)]", steering
    )
    stated = published.name if published else project.get("name") or tool.get("poetry", {}).get("name")
    return Outline(
        name=stated or config.get("metadata", "name", fallback="") or script.argument("name", "") or "",
        static=static,
        published=published,
        build_requires=[str(Requirement(line)) for line in requires],
        follows_stack=not (is_usual and back_end == "setuptools") or _follows_stack(script),
        must_ask=early is None or has_own_hook or not is_usual,
        imports=sorted(script.imports),
        may_import=sorted(script.may_import),
        compiles=has_code or bool(_MAKES_EXTENSIONS.search(steering)),
        has_kernels=bool(may_compile) and any(name.endswith(".cu") for name in built),
        gpu_code=script.gpu_code,
        needs_rust=has_rust
        and bool(names & {"maturin", "setuptools-rust"} or "setuptools_rust" in script.imports),
        absent_submodules=_absent_submodules(archive, texts.get(".gitmodules", ""), steering)
        if has_code
        else [],
        uses_cuda=has_code and bool(may_compile and _USES_CUDA.search(steering)),
        uses_2to3=bool(re.search(r"""use_2to3["'\] ]*[=:] *(True|1)""", steering)),
        stub_for=_stub_for(back_end, tool, stated or "", steering),
        # Back ends that came with pyproject.toml give every file one fixed time.
        written=None if system or archive.newest.year < 2000 else archive.newest,
    )


def _published(
    texts: dict[str, str], script: SetupScript, back_end: str
) -> tuple[Metadata | None, Metadata | None]:
    """Return an archive's own metadata, and then the same again if every machine would get it."""
    if "PKG-INFO" not in texts:
        return None, None
    name = core_metadata(texts["PKG-INFO"]).name
    folders = (path.removesuffix("/PKG-INFO") for path in sorted(texts, key=len))
    egg_infos = (it for it in folders if canonicalize_name(Path(it).name) == f"{name}-egg-info")
    egg_info = next(egg_infos, None)
    published = core_metadata(texts["PKG-INFO"], texts.get(f"{egg_info}/requires.txt"))
    # Where pyproject.toml names these, no code of the project's has a say.
    is_steady = back_end in ("poetry", "flit_core")
    if back_end == "setuptools" and script.is_understood:
        # distutils wrote no egg-info, and recorded no requirements.
        may_require = re.search("_require|dependencies", "".join(texts.get(it, "") for it in _SETTINGS))
        is_whole = egg_info or not (may_require or script.has_hidden_arguments)
        is_steady = bool(is_whole) and all(map(_STEADY.fullmatch, script.influences(_REQUIREMENTS)))
    return published, published if is_steady or _is_binding(texts["PKG-INFO"]) else None


def _absent_submodules(archive: Archive, listing: str, steering: str) -> list[str]:
    paths = re.findall(r"(?m)^\s*path\s*=\s*(.+?)\s*$", listing)
    if any(name.startswith(f"{path}/") for path in paths for name in archive.files):
        return []
    return [path for path in paths if path in steering]


def _follows_stack(script: SetupScript) -> bool:
    modules = {path.partition(".")[0] for path in script.influences([*_REQUIREMENTS, "version"])}
    unaware = {*_BUILD_TOOLS, *sys.stdlib_module_names, "exec", "locals"} - _ASKS_AROUND
    return not (script.is_understood and modules <= unaware)


def _stub_for(back_end: str, tool: dict[str, Any], name: str, steering: str) -> str:
    if back_end in ("wheel_stub", "nvidia_stub"):
        address = str(tool.get("wheel_stub", {}).get("index_url", "")).rstrip("/")
        return address if re.fullmatch(r"https?://[\w.:/-]+", address) else NVIDIA_INDEX
    # Before wheel-stub, these had a setup.py that ran pip, or only printed the address.
    is_nvidias = re.fullmatch(r"tensorrt.*-(libs|bindings)|nvidia-.*", name)
    return NVIDIA_INDEX if is_nvidias and re.search(r"pypi\.(ngc\.)?nvidia\.com|ERROR\.txt", steering) else ""
